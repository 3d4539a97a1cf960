"""Runs as users have saved them. The files in tests/format_3 must never be regenerated."""

import json
from pathlib import Path

import pytest
from test_format_2 import ORDERS, PIXELS, Y

from wide_stoch_pac import load, verify


@pytest.mark.parametrize(("name", "x"), [("table", ORDERS), ("pictures", PIXELS), ("checksums", ORDERS)])
def test_it_opens_whole_and_its_split_is_that_of_its_data(name, x):
    folder = Path(__file__).parents[1] / "format_3" / name
    stated, run = json.loads((folder / "certificate.json").read_text()), load(folder)
    assert stated["format_version"] == 3 and run.certificate.bound == pytest.approx(stated["bound"], abs=1e-10)
    again = run.to_json() if name == "checksums" else run.record.to_json()
    assert json.dumps(again | {"bound": stated["bound"]}) == json.dumps(stated)
    verification = verify(folder, x, Y, draws=1000)
    assert verification.certificate is not None and verification.checks[0].passed is (name == "checksums" or None)
    assert [check.passed for check in verification.checks if check.name == "split's hash"] == [True]
