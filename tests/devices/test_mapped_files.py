"""A run on a mapped file is the run in memory, bit for bit, and a GPU is sent only batches of its rows."""

import numpy as np
import pytest
from kinds_of_run import FIXED, KINDS, LABELS, MANY_ROWS, Kind

from wide_stoch_pac import fit, verify
from wide_stoch_pac.base.streaming import StreamedRows
from wide_stoch_pac.guarantees import Recall

pytestmark = pytest.mark.filterwarnings("ignore:The network almost never predicts")

GROUPED = FIXED | {"prior_epochs": 2, "groups": np.arange(300) // 2, "guarantees": [Recall(0, at_least=0.2)]}
ALL_KINDS = KINDS | {"groups": Kind(MANY_ROWS, GROUPED, np.tile(LABELS, 5))}


def assert_same_run(kind, device, folder, as_mapped):
    expected = fit(kind.x, kind.y, device=device, **kind.options)
    answers, x = expected.predict(kind.x, seed=0), as_mapped(kind.x)
    run = fit(x, kind.y, device=device, checkpoint=folder / "checkpoint", **kind.options)
    assert isinstance(rows := run.features(x), StreamedRows) and rows[:2].device.type == device
    assert run.to_json() == expected.to_json() and (run.predict(x, seed=0) == answers).all()
    run.save(folder / "run")
    found = verify(folder / "run", x, kind.y, device=device, draws=kind.options.get("draws"), **kind.own)
    assert found and found.certificate is not None, str(found)


@pytest.mark.parametrize(
    "name", ["shaped", "no hidden layer", "bytes, distorted", "a number, data-free", "compression"]
)
def test_on_the_cpu(name, tmp_path, as_mapped):
    assert_same_run(ALL_KINDS[name], "cpu", tmp_path, as_mapped)


@pytest.mark.parametrize("name", ["whole-weight sampler", "groups", "frozen", "a map in NumPy", "perceptron, shaped"])
def test_on_a_gpu(name, gpu, tmp_path, as_mapped):
    assert_same_run(ALL_KINDS[name], "cuda", tmp_path, as_mapped)
