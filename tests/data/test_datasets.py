import gzip
import shutil
import struct
import subprocess
import sys
import types
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

from wide_stoch_pac.data import datasets
from wide_stoch_pac.data.array_files import read_idx, read_idx_folder, read_npz
from wide_stoch_pac.data.datasets import load_dataset, toy_clusters

CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}
IMAGES = np.random.RandomState(0).randint(256, size=(10, 28, 28)).astype("u1")
LABELS = np.arange(10, dtype="u1")


def idx_bytes(array):
    header = struct.pack(f">2xBB{array.ndim}I", CODES[array.dtype.str[1:]], array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_folder(folder, parts=("train", "t10k"), suffix="", images=IMAGES, labels=LABELS):
    folder.mkdir(parents=True, exist_ok=True)
    pack = gzip.compress if suffix else bytes
    for part in parts:
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(images)))
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(labels)))
    return folder


def refused(error, match, call, *args, **options):
    with pytest.raises(error, match=match) as caught:
        call(*args, **options)
    assert "\n" not in str(caught.value)


def test_import_needs_neither_torch_nor_torchvision():
    code = "import sys, wide_stoch_pac.data.datasets; sys.exit(len({'torch', 'torchvision'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(datasets.__file__).parents[1]).returncode == 0


def test_packaged_mnist():
    data = load_dataset("mnist")
    assert data.x.shape == (60_000, 28, 28) and data.x_test.shape == (10_000, 28, 28)
    assert data.x.dtype == np.float32 and data.y.dtype == data.y_test.dtype == np.int64
    assert (data.x.min(), data.x.max()) == (0, 1)
    assert data.y[:5].tolist() == [5, 0, 4, 1, 9] and data.y_test[:5].tolist() == [7, 2, 1, 0, 4]
    assert data.x.flags.writeable and data.y.flags.writeable


def test_altered_package_data_fails_its_checksum(tmp_path, monkeypatch):
    write_folder(tmp_path / "mnist", suffix=".gz")
    shutil.copy(resources.files("wide_stoch_pac") / "mnist" / "MD5SUMS", tmp_path / "mnist")
    monkeypatch.setattr(datasets, "resources", types.SimpleNamespace(files=lambda _: tmp_path))
    refused(ValueError, "checksum; reinstall", load_dataset, "mnist")


@pytest.mark.parametrize("parts", [("train",), ("train", "t10k")])
def test_binary_labels(tmp_path, parts):
    data = load_dataset("binary-mnist", data_dir=write_folder(tmp_path, parts))
    assert data.y.tolist() == [0] * 5 + [1] * 5 and data.y.dtype == np.int64
    assert np.array_equal(data.y_test, data.y) if "t10k" in parts else data.y_test is None


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [("mnist", "."), ("mnist", "MNIST/raw"), ("fashion-mnist", "raw"), ("fashion-mnist", "FashionMNIST/raw")],
)
def test_data_dir_layouts(tmp_path, name, layout, suffix):
    write_folder(tmp_path / layout, suffix=suffix)
    data = load_dataset(name, data_dir=str(tmp_path))
    assert np.array_equal(data.x, (IMAGES / 255).astype(np.float32)) and np.array_equal(data.y_test, LABELS)


def test_bad_names_and_folders(tmp_path):
    refused(ValueError, "'cifar'.*binary-mnist, mnist, fashion-mnist, toy", load_dataset, "cifar")
    refused(OSError, "not a folder", load_dataset, "mnist", data_dir=tmp_path / "absent")
    refused(OSError, "train-images-idx3-ubyte", load_dataset, "fashion-mnist", data_dir=tmp_path)
    refused(ValueError, "not MNIST", load_dataset, "mnist", data_dir=write_folder(tmp_path, images=IMAGES[:, :9]))


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Puts a mock in place of torchvision, on a machine with no system copy of Fashion-MNIST."""
    mock = types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, "torchvision.datasets", mock)
    monkeypatch.setattr(datasets, "_SYSTEM_FASHION", tmp_path / "system")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return mock


def test_system_fashion_mnist_needs_no_download(tmp_path, download):
    write_folder(tmp_path / "system", suffix=".gz")
    assert len(load_dataset("fashion-mnist").x) == 10


def test_download_goes_to_the_cache_in_silence(tmp_path, download, capsys):
    def fetch(root, download):
        print("Downloading")
        for suffix in ("", ".gz"):
            write_folder(Path(root, "FashionMNIST", "raw"), suffix=suffix)

    download.FashionMNIST = fetch
    assert len(load_dataset("fashion-mnist").x_test) == 10
    assert (tmp_path / "cache/wide_stoch_pac/FashionMNIST/raw").is_dir() and not capsys.readouterr().out


def test_failed_download_says_what_to_do(download):
    def fetch(root, download):
        raise RuntimeError("Error downloading:\nno route")

    download.FashionMNIST = fetch
    refused(OSError, "could not download.*--data-dir", load_dataset, "fashion-mnist")


def test_toy():
    data = load_dataset("toy")
    assert data.x.shape == data.x_test.shape == (3000, 4) and data.x.dtype == np.float32
    assert np.allclose(np.linalg.norm(data.x, axis=1), 1) and set(data.y) == {0, 1, 2}
    assert np.array_equal(data.x, load_dataset("toy").x)
    assert len(np.unique(np.concatenate([data.x, data.x_test]), axis=0)) == 6000
    refused(ValueError, "at least 1", toy_clusters, 0)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("dtype", CODES)
def test_idx_round_trip(tmp_path, dtype, pack):
    array = np.arange(-12, 12).reshape(2, 3, 4).astype(dtype)
    (tmp_path / "a").write_bytes(pack(idx_bytes(array)))
    result = read_idx(tmp_path / "a")
    assert np.array_equal(result, array) and result.dtype == array.dtype and result.flags.writeable


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_truncation_of_an_idx_file_is_refused(tmp_path, pack):
    content = pack(idx_bytes(IMAGES[:2, :2, :2]))
    for damaged in [*(content[:size] for size in range(len(content))), content + b"x", b"<html>not found</html>"]:
        (tmp_path / "a").write_bytes(damaged)
        refused(ValueError, "truncated|not an IDX file", read_idx, tmp_path / "a")


def test_idx_folder_variants(tmp_path):
    write_folder(tmp_path, ("emnist-train", "emnist-test"), images=IMAGES.astype("f8"))
    (tmp_path / "._emnist-train-images-idx3-ubyte").write_bytes(b"metadata left by macOS")
    data = read_idx_folder(tmp_path)
    assert np.array_equal(data.x_test, IMAGES) and data.x.dtype == np.float32  # only bytes are scaled
    refused(ValueError, "one data set", read_idx_folder, write_folder(tmp_path))


def test_inconsistent_idx_folders(tmp_path):
    refused(ValueError, "one label each", read_idx_folder, write_folder(tmp_path, labels=LABELS[:9]))
    refused(ValueError, "integers", read_idx_folder, write_folder(tmp_path, labels=LABELS.astype("f4")))
    write_folder(tmp_path)
    refused(ValueError, "test images", read_idx_folder, write_folder(tmp_path, ["t10k"], images=IMAGES[:, :9]))
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    refused(OSError, "no file of labels", read_idx_folder, tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_round_trip(tmp_path, save):
    save(tmp_path / "a.npz", x=IMAGES, y=list("abcdefghij"), x_test=IMAGES[:1], y_test=["a"], notes=np.array([None]))
    data = read_npz(tmp_path / "a.npz")
    assert np.array_equal(data.x, IMAGES) and data.y[2] == "c" and data.y_test.tolist() == ["a"]
    save(tmp_path / "a.npz", x=IMAGES)
    assert read_npz(tmp_path / "a.npz", labelled=False).y is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "no array 'x'"),
        ({"X": IMAGES, "y": LABELS}, r"no array 'x', only \['X', 'y'\]"),
        ({"x": IMAGES}, "no array 'y'"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES}, "no array 'y_test'"),
        ({"x": IMAGES, "y": LABELS, "y_test": LABELS}, "no array 'x_test'"),
        ({"x": IMAGES, "y": LABELS[1:]}, "one label each"),
        ({"x": IMAGES, "y": np.eye(10)}, "one label each"),
        ({"x": 1.0, "y": 1}, "real numbers"),
        ({"x": ["a"], "y": [1]}, "real numbers"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES[:, 0], "y_test": LABELS}, "same shape"),
    ],
)
def test_bad_npz_content(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    refused(ValueError, message, read_npz, tmp_path / "a.npz")


def test_a_damaged_list_of_arrays_does_not_lose_the_test_set(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=[[1.0]], y=[0], x_test=[[2.0]], y_test=[1])
    content = bytearray(path.read_bytes())
    content[content.rindex(b"y.npy") - 13] ^= 1  # the length of its comment, in the archive's directory
    path.write_bytes(content)
    refused(ValueError, "not whole", read_npz, path)


def test_npz_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    np.savez(tmp_path / "a.npz", x=[[1.0]], y=np.array([Marker()]))
    refused(ValueError, "Python objects", read_npz, tmp_path / "a.npz")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_npz(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, x=IMAGES, y=LABELS)
    content = path.read_bytes()
    flipped = content[:2000] + bytes([content[2000] ^ 1]) + content[2001:]
    for damaged in [*(content[:size] for size in range(0, len(content), 397)), flipped]:
        path.write_bytes(damaged)
        refused(ValueError, "truncated or damaged|not an .npz", read_npz, path)
    refused(OSError, "absent.npz", read_npz, tmp_path / "absent.npz")
