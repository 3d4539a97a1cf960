"""Small data and runs that many tests share, and the work that they need not repeat."""

import gc
import sys
from functools import cache

import numpy as np
import pandas as pd
import pytest

from scripts.shared_data import shared
from wide_stoch_pac.cli.flags import main


def pytest_configure():
    gc.set_threshold(50_000)  # torch brings a million objects, and Python's default walks them again and again


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()


def keep_torchs_onnx_registry():
    """Torch parses its whole library of ONNX functions for every trace. If it moves that code, this does nothing."""
    registry = getattr(sys.modules.get("torch.onnx._internal.exporter._registration"), "ONNXRegistry", None)
    if (build := getattr(registry, "from_torchlib", None)) and not hasattr(build, "cache_info"):
        registry.from_torchlib = staticmethod(cache(build))


def pytest_runtest_setup(item):
    keep_torchs_onnx_registry()
    if item.get_closest_marker("gpu"):
        import torch  # the process that only hands out the tests has no need of it

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@cache
def packaged_mnist():
    from wide_stoch_pac.data import datasets

    return shared(datasets._packaged_mnist)


@pytest.fixture
def mnist_read_once(monkeypatch):
    monkeypatch.setattr("wide_stoch_pac.data.datasets._packaged_mnist", packaged_mnist())


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, mnist_read_once):
    """Runs the command line in an empty folder, and returns (status, standard output, standard error)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def plants():
    """A table with numbers, categories, gaps and string labels."""
    rng = np.random.RandomState(0)
    kind = rng.choice(["fern", "moss", "=1+1"], 150)
    height = np.round(np.select([kind == "fern", kind == "moss"], [40, 5], 20) + rng.normal(0, 4, 150), 2)
    height[rng.rand(150) < 0.05] = np.nan
    soil = np.where(rng.rand(150) < 0.8, np.where(kind == "moss", "tourbé", "loam"), "clay")
    return pd.DataFrame({"height": height, "soil": soil, "shade": np.round(rng.rand(150), 3), "kind": kind})


@pytest.fixture
def as_mapped(tmp_path, monkeypatch):
    """Gives an array as a mapped file. From then on anything above `large` bytes is streamed, in small blocks."""
    from wide_stoch_pac.base import mapped

    def give(x, mode="r", large=100):
        monkeypatch.setattr(mapped, "LARGE", large)
        monkeypatch.setattr(mapped, "BLOCK", 4 * large)
        np.save(path := tmp_path / f"mapped-{len(list(tmp_path.iterdir()))}.npy", x)
        return np.load(path, mmap_mode=mode)

    return give
