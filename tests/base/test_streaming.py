"""Whatever form a mapped file has, it gives the run that its numbers give in memory, and it is never held whole."""

import errno
import gc
import json
import os
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from wide_stoch_pac import fit, verify
from wide_stoch_pac.base import mapped
from wide_stoch_pac.base.streaming import column_means, tensor_of
from wide_stoch_pac.data.inputs import as_examples
from wide_stoch_pac.tables import scaling

pytestmark = pytest.mark.filterwarnings("ignore:The network almost never predicts")

RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=90)
X = (RNG.normal(size=(90, 7)) + Y[:, None]).astype(np.float32)
PIXELS = (RNG.integers(200, size=(90, 6, 5, 3)) + 50 * Y[:, None, None, None]).astype(np.uint8)
QUICK = {"width": 6, "epochs": 1, "draws": 1, "device": "cpu"}
FIXED = {"width": 6, "epochs": 1, "predictor": "fixed", "networks": 1, "prior_epochs": 1, "device": "cpu"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize(
    ("x", "view", "options"),
    [
        (X.astype(np.float16), np.s_[:], FIXED),
        (X.astype(np.float64) / 3, np.s_[:], QUICK),
        (X.astype(">f4"), np.s_[:, 1::2], QUICK),
        (np.asfortranarray(X), np.s_[:], QUICK),
        (PIXELS, np.s_[:], FIXED | {"prior": "learnt", "features": "none"}),
    ],
    ids=["float16", "float64", "some big-endian columns", "by columns", "bytes with the channels last"],
)
def test_any_dtype_and_layout_gives_the_run_in_memory_and_is_not_written_to(x, view, options, as_mapped):
    expected, given = fit(x[view], Y, **options), as_mapped(x, "r+")
    assert fit(given[view], Y, **options).to_json() == expected.to_json()
    assert np.array_equal(np.load(given.filename), x)


def test_changes_to_a_copy_on_write_mapping_are_kept(as_mapped):
    expected, x = fit(2 * X, Y, **QUICK), as_mapped(X, "c")
    x *= 2
    assert fit(x, Y, **QUICK).certificate == expected.certificate and np.array_equal(x, 2 * X)


def test_a_bad_value_is_named_by_its_row_and_a_bad_row_is_refused(as_mapped):
    with pytest.raises(ValueError, match="example 71 holds NaN"):
        fit(as_mapped(np.where(np.arange(90)[:, None] == 71, np.nan, X)), Y, **QUICK)
    for row in (90, -91):
        with pytest.raises(IndexError):
            tensor_of(as_mapped(X))[[0, row]]


def test_a_file_that_changes_after_it_was_hashed_gives_no_certificate(as_mapped, tmp_path):
    x = as_mapped(X)
    fit(x, Y, **QUICK).save(tmp_path / "run")

    def change(*_):
        np.load(x.filename, mmap_mode="r+")[50, 3] += 1

    with pytest.raises(ValueError, match="changed while it was in use"):
        verify(tmp_path / "run", x, Y, draws=1, progress=change)
    with pytest.raises(ValueError, match="changed while it was in use"):
        fit(x, Y, callback=change, **QUICK)


@on_linux
def test_temporary_files_go_in_tmpdir_and_leave_nothing_behind(as_mapped, tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    x, during = as_mapped(X), []
    fit(x, Y, callback=lambda _: during.append(Path("/proc/self/maps").read_text()), **FIXED)
    gc.collect()
    assert str(folder) in during[0] and str(folder) not in Path("/proc/self/maps").read_text()
    assert not list(folder.iterdir())


def test_a_full_disk_is_an_error_that_says_what_to_do(as_mapped, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(OSError, match="No space left on device; set TMPDIR"):
        fit(as_mapped(X), Y, features="centre", **QUICK)


class LargestTensor(TorchFunctionMode):
    """Notes the largest tensor that torch makes in memory."""

    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and mapped.mapping_of(result) is None:
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def resident_bytes(path):
    found = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    return 1024 * sum(map(int, found))


@pytest.mark.parametrize("options", [QUICK | {"width": 256}, FIXED], ids=["randomised", "fixed"])
def test_allocations_do_not_grow_with_the_file(options, as_mapped, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "BLOCK_CELLS", 2**16)
    fit(X, Y, **options)  # which imports all that is needed
    rng, found = np.random.default_rng(0), []
    x, y = as_mapped(rng.random((4400, 1024), np.float32) - 0.5, large=2**20), rng.integers(2, size=4400)
    for rows in (2200, 4400):
        tracemalloc.start()  # which sees NumPy's arrays, and not torch's
        try:
            with LargestTensor() as largest:
                fit(x[:rows], y[:rows], **options).save(tmp_path / str(rows))
                assert verify(tmp_path / str(rows), x[:rows], y[:rows], draws=1, device="cpu")
            found.append((largest.size, tracemalloc.get_traced_memory()[1]))
        finally:
            tracemalloc.stop()
    assert (np.diff(found, axis=0) < x[2200:].nbytes / 2).all()
    assert sys.platform != "linux" or resident_bytes(x.filename) == 0


@pytest.mark.parametrize("columns", [1, 7, 32, 33, 63, 64, 77, 131])
def test_the_means_of_streamed_columns_are_torchs_own(columns, as_mapped):
    x = np.random.default_rng(0).random((700, columns), np.float32)
    assert torch.equal(column_means(tensor_of(as_mapped(x, large=2000))), torch.from_numpy(x).mean(0))


def test_the_command_maps_a_folder_of_npy_files_and_unpacks_a_large_archive(cli, monkeypatch):
    arrays = {"x": np.asfortranarray(X), "y": Y, "site": np.arange(90) // 2}
    np.savez_compressed("data.npz", **arrays)
    Path("data").mkdir()
    for name, values in arrays.items():
        np.save(f"data/{name}.npy", values)
    flags = "--width=6", "--epochs=1", "--draws=1", "--groups=site", "--json"
    expected = json.loads(cli("train", "data.npz", *flags)[1])["bound"]
    monkeypatch.setattr(mapped, "LARGE", 100)
    monkeypatch.setattr(mapped, "BLOCK", 400)
    monkeypatch.setattr(mapped, "usable_memory", lambda: 4000)
    assert json.loads(cli("train", "data", "--out=run", *flags)[1])["bound"] == expected
    for data in ("data", "data.npz"):
        status, said, _ = cli("verify", "run", "--data", data, "--draws=1")
        assert status == 0 and "groups are the data's" in said
    assert len(cli("predict", "run", "data/x.npy")[1].splitlines()) == 91
    assert "name a folder that holds the examples' file and y.npy" in cli("train", "data/x.npy")[2]
    Path("data/x.npy").write_bytes(Path("data/x.npy").read_bytes()[:-4])
    status, _, said = cli("train", "data")
    assert status == 2 and "x.npy" in said and "truncated or damaged" in said


@pytest.mark.filterwarnings("ignore:Left out the files")
def test_npy_files_beside_classes_of_texts_do_not_hide_them(tmp_path):
    np.save(tmp_path / "x_train.npy", X)
    np.save(tmp_path / "y_train.npy", Y)
    for name, rows in (("ham", len(X)), ("spam", 2)):  # one sub-folder is no set of classes
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.txt").write_text(name)
        assert len(as_examples(tmp_path)[0]) == rows
