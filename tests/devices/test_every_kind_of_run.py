"""Every kind of run is fitted, resumed, used, saved, verified and exported on the GPU, and moves between devices."""

import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
import transformers  # noqa: F401  it looks for timm when it is imported, which must be before timm is replaced
from kinds_of_run import KINDS
from torch import nn

from wide_stoch_pac import fit, load, verify
from wide_stoch_pac.base.runtime import seeded_global_generators
from wide_stoch_pac.features import backbones
from wide_stoch_pac.fitting.checkpoints import Checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:The network almost never predicts")


@pytest.fixture(autouse=True)
def timm(monkeypatch):
    """A timm that has one model, built at random."""

    def create_model(name, **options):
        with seeded_global_generators(torch.Generator().manual_seed(0)):
            model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        model.pretrained_cfg = {"input_size": (3, 12, 12), "mean": (0.5,) * 3, "std": (0.2,) * 3}
        return model

    monkeypatch.setitem(
        sys.modules, "timm", SimpleNamespace(create_model=create_model, list_pretrained=lambda: ["tiny"])
    )
    yield
    backbones._fetch.cache_clear()


class Interrupting(Checkpoints):
    """Interrupts a fit whenever a stage has written its first checkpoint, and fails if any work is done twice."""

    def __init__(self, folder):
        super().__init__(folder, every=0)
        self.states = set()

    def _write(self, file, *contents):
        first = not file.exists()
        super()._write(file, *contents)
        state = file.name, file.read_bytes()
        assert state not in self.states, f"{file.name} was not resumed"
        self.states.add(state)
        if first:
            raise KeyboardInterrupt


def fit_in_pieces(kind, folder):
    store = Interrupting(folder)
    with pytest.raises(KeyboardInterrupt):
        fit(kind.x, kind.y, checkpoint=store, **kind.options)
    while True:
        with suppress(KeyboardInterrupt):
            return fit(kind.x, kind.y, checkpoint=store, resume=True, **kind.options)


def assert_verifies(folder, run, kind, device):
    found = verify(folder, kind.x, kind.y, device=device, draws=kind.options.get("draws"), **kind.own)
    assert found.passed and found.certificate is not None, str(found)
    if run.drawn is not None:  # its mistakes are counted again, not sampled
        assert found.certificate.bound == pytest.approx(run.certificate.bound, rel=1e-6)


def assert_same_predictor(first, second, x):
    torch.testing.assert_close(first.features(x).cpu(), second.features(x).cpu(), atol=1e-3, rtol=1e-3)
    if not first.classes:
        np.testing.assert_allclose(first.predict_interval(x), second.predict_interval(x), atol=1e-4)
    elif first.drawn is not None:
        assert np.array_equal(first.predict(x), second.predict(x))
        np.testing.assert_allclose(first.predict_proba(x), second.predict_proba(x), atol=1e-4)


# Each of these has the stages and the state of a kind that is resumed, and differs in what no checkpoint holds.
RESUMED_LIKE_ANOTHER = {
    *("normal prior", "uniform prior", "mirrored prior", "weighted, for each class", "thirty classes", "table"),
    *("fixed, deep and learnt", "frozen", "abstention and sets", "table, fixed", "bytes", "pictures"),
    *("NumPy behind a backbone", "transformers backbone", "a map that holds a tensor", "a map in NumPy"),
    *("a module as the map", "module, with top-2", "cnn, randomised", "LSTM"),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_run_on_the_gpu(gpu, name, tmp_path):
    kind, folder = KINDS[name], tmp_path / "run"
    run = fit(kind.x, kind.y, **kind.options)
    assert run.net.device.type == "cuda" and run.features(kind.x).is_cuda
    if name in RESUMED_LIKE_ANOTHER:
        again = fit(kind.x, kind.y, **kind.options)
    else:
        again = fit_in_pieces(kind, tmp_path / "checkpoint")
    assert (again.certificate, again.history) == (run.certificate, run.history)
    torch.testing.assert_close(again.net.tensors(), run.net.tensors(), rtol=0, atol=0)

    run.save(folder)
    there, here = (load(folder, device=device, **kind.own) for device in ("cuda", "cpu"))
    assert (there.net.device.type, here.net.device.type) == ("cuda", "cpu")
    assert there.certificate == here.certificate == run.certificate
    assert np.array_equal(there.predict(kind.x, seed=1), run.predict(kind.x, seed=1))
    assert_same_predictor(run, here, kind.x)
    for device in ("cuda", "cpu"):
        assert_verifies(folder, run, kind, device)

    if kind.exported:
        run.export(tmp_path / "model.onnx", x=kind.x)  # which refuses a file that disagrees with the run
    if kind.exported and isinstance(kind.x, np.ndarray):
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        (labels,) = session.run(["label"], {session.get_inputs()[0].name: kind.x})
        assert np.array_equal(labels.astype(int), run.predict(kind.x))  # a run that may decline has them as text


# Every kind is verified on both devices above. These are one of each way to certify, and of each kind of network.
FROM_THE_CPU = [
    *("randomised, two classes", "whole-weight sampler", "learnt prior", "randomised, with costs", "fixed", "shaped"),
    *("groups and a recall", "a number", "compression", "texts", "backbone", "cnn", "embedding"),
]


@pytest.mark.parametrize("name", FROM_THE_CPU)
def test_a_run_from_the_cpu_verifies_on_the_gpu(gpu, name, tmp_path):
    kind = KINDS[name]
    run = fit(kind.x, kind.y, device="cpu", **kind.options)
    assert run.net.device.type == "cpu"
    run.save(tmp_path)
    assert_verifies(tmp_path, run, kind, "cuda")
