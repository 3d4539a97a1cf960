"""Runs that version 0.2 made from tall pictures, under three Pillows. Their files must never be regenerated."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from wide_stoch_pac import fit, load, verify
from wide_stoch_pac.pictures.decoding import UNRECORDED_RESIZING, Framing
from wide_stoch_pac.runs.resizing import with_its_resizing

SIZES = [(40, 12), (12, 40), (1000, 9), (30, 22)] * 3
X = [np.random.RandomState(row).randint(256, size=(*size, 3)).astype(np.uint8) for row, size in enumerate(SIZES)]
Y = [0, 1, 1] * 4
OPTIONS = {"picture_size": 6, "colour": False, "features": "none", "predictor": "fixed", "width": 4, "epochs": 1}


@pytest.mark.parametrize("pillow", ["10", "12.3", "13"])
def test_a_run_verifies_and_computes_what_it_did_under_the_pillow_that_made_it(pillow, tmp_path):
    folder = Path(__file__).parent / "released_runs" / f"pillow_{pillow}"
    run = load(folder)
    assert verify(folder, X, Y).certificate == run.certificate and not verify(folder, X[::-1], Y)
    with pytest.raises(ValueError, match="not the pictures"):
        with_its_resizing(run, X[::-1], Y)

    with_its_resizing(run, X, Y).save(tmp_path)
    again = load(tmp_path)
    assert again.preprocessor.framing.resizing.endswith(pillow) and verify(tmp_path, X, Y)
    assert np.array_equal(again.features(X), np.load(folder.with_name(f"pillow_{pillow}.npy")))
    assert (run.to_json()["format_version"], again.to_json()["format_version"]) == (2, 3)


def test_version_0_2_would_misread_a_new_run_and_its_pickles_read_as_it_did():
    assert fit(X, Y, **OPTIONS, prior="normal").to_json()["format_version"] == 3
    old = Framing((6, 6), False)
    assert pickle.loads(pickle.dumps(old)) == old
    del vars(old)["resizing"]
    assert pickle.loads(pickle.dumps(old)).resizing == UNRECORDED_RESIZING
