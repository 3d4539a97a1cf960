import sys
import types

import numpy as np
import pytest
from PIL import Image

from wide_stoch_pac.data.array_files import CIFAR_CLASSES
from wide_stoch_pac.data.datasets import load_dataset

IMAGES = np.random.RandomState(0).randint(256, size=(30, 32, 32, 3)).astype("u1")
LABELS = np.arange(30) % 10
PARTS = {"train": slice(20), "test": slice(20, None)}


def write_pngs(root, parts=PARTS, names=CIFAR_CLASSES):
    for part, rows in parts.items():
        for index in range(30)[rows]:
            folder = root / part / names[LABELS[index]]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(IMAGES[index]).save(folder / f"{index}.png")
    return root


@pytest.fixture
def torchvision(tmp_path, monkeypatch):
    """A mock in place of torchvision, which notes how it was called."""

    def read(root, train, download):
        print("Downloading")
        mock.calls.add((root, download))
        rows = PARTS["train" if train else "test"]
        return types.SimpleNamespace(data=IMAGES[rows], targets=LABELS[rows].tolist())

    mock = types.SimpleNamespace(CIFAR10=read, calls=set())
    monkeypatch.setitem(sys.modules, "torchvision.datasets", mock)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return mock


@pytest.mark.parametrize("names", [CIFAR_CLASSES, "0123456789", list(map(str.title, CIFAR_CLASSES))])
def test_pngs_keep_their_pixels_and_labels(tmp_path, names):
    write_pngs(tmp_path, names=names)
    (tmp_path / "train" / names[3] / "._3.png").write_bytes(b"metadata left by macOS")
    (tmp_path / "train" / names[3] / "notes.txt").write_text("not a picture")
    data = load_dataset("cifar-10", data_dir=tmp_path)
    assert data.x.shape == (20, 3, 32, 32) and data.x.dtype == np.float32 and data.y.dtype == np.int64
    for x, y, rows in ((data.x, data.y, PARTS["train"]), (data.x_test, data.y_test, PARTS["test"])):
        restored = np.rint(255 * x).astype("u1").transpose(0, 2, 3, 1)
        expected = zip(map(np.ndarray.tobytes, IMAGES[rows]), LABELS[rows], strict=True)
        assert set(zip(map(np.ndarray.tobytes, restored), y, strict=True)) == set(expected)
    assert (np.diff(data.y) < 0).any()


def test_class_folders_alone_are_a_training_part(tmp_path):
    data = load_dataset("cifar-10", data_dir=write_pngs(tmp_path) / "train")
    assert len(data.x) == 20 and data.x_test is None


def test_download_and_pngs_give_the_same_arrays(tmp_path, torchvision, capsys):
    fetched, read = load_dataset("cifar-10"), load_dataset("cifar-10", data_dir=write_pngs(tmp_path))
    assert all(np.array_equal(array, vars(read)[name]) for name, array in vars(fetched).items())
    assert torchvision.calls == {(str(tmp_path / "cache/wide_stoch_pac"), True)} and not capsys.readouterr().out


@pytest.mark.parametrize("inner", ["", "cifar-10-batches-py"])
def test_batches_in_data_dir_are_never_downloaded(tmp_path, torchvision, inner):
    (tmp_path / "cifar-10-batches-py").mkdir()
    assert len(load_dataset("cifar-10", data_dir=tmp_path / inner).x_test) == 10
    assert torchvision.calls == {(str(tmp_path), False)}


def test_failures_of_torchvision_say_what_to_do(tmp_path, torchvision):
    def fail(root, train, download):
        raise RuntimeError("Dataset not found or corrupted.")

    torchvision.CIFAR10 = fail
    with pytest.raises(OSError, match=r"could not download CIFAR-10.*--data-dir"):
        load_dataset("cifar-10")
    (tmp_path / "cifar-10-batches-py").mkdir()
    with pytest.raises(ValueError, match="checksums"):
        load_dataset("cifar-10", data_dir=tmp_path)


def test_a_damaged_cifar_100_is_not_called_cifar_10(tmp_path, torchvision):
    def fail(*_, **__):
        raise RuntimeError("Dataset not found or corrupted")

    for label in range(100):
        (folder := tmp_path / "train" / str(label)).mkdir(parents=True)
        Image.new("RGB", (64, 32)).save(folder / "0.png")
    with pytest.raises(ValueError, match="is not from CIFAR: it is 64 × 32"):
        load_dataset("cifar-100", data_dir=tmp_path)
    torchvision.CIFAR100 = fail
    (tmp_path / "cifar-100-python").mkdir()
    with pytest.raises(ValueError, match="cifar-100-python is incomplete"):
        load_dataset("cifar-100", data_dir=tmp_path)


def test_bad_folders_are_named(tmp_path):
    def refused(error, match, folder=tmp_path):
        with pytest.raises(error, match=match):
            load_dataset("cifar-10", data_dir=folder)

    refused(OSError, "not a folder", tmp_path / "absent")
    refused(OSError, "must hold cifar-10-batches-py")
    odd = write_pngs(tmp_path) / "test/frog/26.png"
    Image.new("RGB", (64, 32)).save(odd)
    refused(ValueError, r"26\.png is not from CIFAR: it is 64 × 32")
    odd.write_bytes((tmp_path / "test/cat/23.png").read_bytes()[:200])
    refused(ValueError, r"26\.png is not a readable PNG")
    odd.unlink()
    refused(OSError, "frog holds no PNG files")
