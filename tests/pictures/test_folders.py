"""Folders as people lay them out, archives as libraries name them, and DataLoaders as people build them."""

import os
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, TensorDataset, default_collate

from wide_stoch_pac.data.array_files import read_npz
from wide_stoch_pac.data.inputs import as_examples
from wide_stoch_pac.data.paths import read_folder
from wide_stoch_pac.pictures.folders import find_pictures, read_pictures

pytestmark = pytest.mark.filterwarnings("error")


def lay_out(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 6)).save(root / name, "PNG")
    return root


def relative(pictures, root):
    return [Path(name).relative_to(root).as_posix() for name in pictures.names]


@pytest.mark.parametrize(
    ("names", "y", "y_test"),
    [
        (["b/1.png", "a/x/y/2.JPG", "a/3"], "a a b", None),
        (["train/a/1.png", "train/b/1.png"], "a b", None),
        (["Train/a/1.png", "Train/b/1.png", "val/a/1.png", "Test/b/1.png"], "a b", "b"),
        (["train/a/1.png", "train/b/1.png", "test/1.png", "valid/a/1.png"], "a b", "a"),
        (["pets/pets/train/a/1.png", "pets/pets/train/b/1.png", "pets/pets/val/b/1.png"], "a b", "b"),
        (["pets/a/1.png", "pets/b/1.png"], "a b", None),
        (["bus/1.png", "train/1.png"], "bus train", None),
        (["bus/red/1.png", "train/steam/1.png", "train/diesel/1.png"], "bus train train", None),
    ],
)
def test_layouts(tmp_path, names, y, y_test):
    data = read_folder(lay_out(tmp_path, *names))
    assert data.y.tolist() == y.split() and len(data.x) == len(data.y)
    assert data.y_test is None if y_test is None else data.y_test.tolist() == y_test.split()
    assert read_pictures(tmp_path, held_out=True)[1].tolist() == (y_test or y).split()
    assert sorted(relative(find_pictures(tmp_path), tmp_path)) == sorted(names)


@pytest.mark.parametrize("names", [["1.png", "2.png"], ["train/1.png", "test/1.png"]])
def test_pictures_without_classes_are_refused_for_training(tmp_path, names):
    with pytest.raises(ValueError, match="have no classes; put them in a sub-folder"):
        read_folder(lay_out(tmp_path, *names))


def test_the_order_and_the_names_owe_nothing_to_the_file_system(tmp_path):
    names = ["Z/10.png", "Z/2.png", "Z/B.png", "Z/a.png", "f/1.png", "e\u0301/1.png"]
    pictures, y = read_pictures(lay_out(tmp_path, *names[::-1]))
    assert relative(pictures, tmp_path) == names and y.tolist() == [*"ZZZZf", "\u00e9"]


def test_litter_is_passed_over_and_anything_else_is_named(tmp_path):
    lay_out(tmp_path, "a/1.png", "b/1.png", "a/._1.png", "a/Thumbs.db", "__MACOSX/a/1.png", ".cache/1.png")
    os.symlink(tmp_path, tmp_path / "a" / "loop")
    assert read_folder(tmp_path).y.tolist() == ["a", "b"]
    lay_out(tmp_path, "cover.png", "a/2.heic")
    (tmp_path / "README").write_text("Pets")
    (tmp_path / "c").mkdir()
    with pytest.warns(UserWarning) as said:
        assert read_folder(tmp_path).y.tolist() == ["a", "b"]
    text = " ".join(str(each.message) for each in said)
    assert all(word in text for word in ("README", "Convert .heic", "cover.png", str(tmp_path / "c") + "."))


def test_a_folder_beside_the_parts_is_named(tmp_path):
    with pytest.warns(UserWarning, match="lie beside .*extra"):
        read_folder(lay_out(tmp_path, "train/a/1.png", "train/b/1.png", "val/a/1.png", "extra/a/1.png"))


def test_a_bad_test_part_does_not_stop_training(tmp_path):
    lay_out(tmp_path, "train/a/1.png", "train/b/1.png", "test/a/1.png")
    (tmp_path / "test/a/1.png").write_bytes(b"")
    with pytest.warns(UserWarning, match="Left out the test pictures.*it is empty"):
        assert read_folder(tmp_path).x_test is None


def test_paths_that_cannot_be_used(tmp_path):
    (tmp_path / "a.csv").write_text("a,b")
    for path, message in ((tmp_path, "holds no pictures, only a.csv"), (tmp_path / "b", "no file or folder")):
        with pytest.raises(FileNotFoundError, match=message):
            as_examples(path)
    with pytest.raises(ValueError, match="read a table into a DataFrame"):
        as_examples(tmp_path / "a.csv")
    with pytest.raises(ValueError, match="pass a list of its files"):
        as_examples(tmp_path, [0, 1])


def test_listed_files_keep_their_order(tmp_path):
    files = [lay_out(tmp_path, name) / name for name in ("b.png", "a.png")]
    names = list(map(str, files))
    for given in (files, names, iter(files), np.array(names), pd.Series(names, index=[5, 3])):
        assert as_examples(given)[0].names == names


@pytest.mark.parametrize("pattern", ["{}", "{}.GZ", "{} (1).gz", "{0}/{0}", "raw/{}", "MNIST/raw/{}"])
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_idx_files_as_they_are_found(tmp_path, pattern, case):
    contents = {
        "train-images-idx3-ubyte": struct.pack(">4I", 0x803, 2, 1, 1) + bytes([0, 255]),
        "train-labels-idx1-ubyte": struct.pack(">2I", 0x801, 2) + bytes([7, 3]),
    }
    for name, content in contents.items():
        (file := tmp_path / pattern.format(case(name))).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    x, y = as_examples(tmp_path)
    assert x.tolist() == [[[0]], [[1]]] and y.tolist() == [7, 3]


X, Y = torch.arange(120.0).view(10, 3, 4), torch.arange(10) % 3


@pytest.mark.parametrize("names", ["x_train y_train x_test y_test", "X_train Y_train X_test Y_test",
                                   "train_images train_labels test_images test_labels"])  # fmt: skip
def test_archives_under_other_names(tmp_path, names):
    np.savez(file := tmp_path / "a.npz", **dict(zip(names.split(), (X, Y[:, None], X[:2], [b"a", b"b"]), strict=True)))
    data = read_npz(file)
    assert np.array_equal(data.x, X) and np.array_equal(data.y, Y) and data.y_test.tolist() == ["a", "b"]
    assert torch.equal(as_examples(file)[0], X) and len(as_examples(file, held_out=True)[0]) == 2
    with pytest.warns(UserWarning, match="Read the test examples"):
        assert np.array_equal(read_npz(file, labelled=False).x, X[:2])


def test_an_archive_with_two_candidates_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, train_images=X, y=Y)
    with pytest.raises(ValueError, match="both 'x_train' and 'train_images'"):
        read_npz(tmp_path / "a.npz")


def test_ordinary_loaders_give_each_row_once():
    dataset = TensorDataset(X, Y)
    loaders = [
        DataLoader(dataset, 4, shuffle=True, drop_last=True),
        DataLoader(dataset, None),
        DataLoader(dataset, batch_sampler=BatchSampler(SequentialSampler(dataset), 3, False)),
        DataLoader(dataset, batch_sampler=[[9, 8, 7], [*range(7)]]),
        DataLoader(dataset, 4, collate_fn=lambda items: tuple(map(torch.stack, zip(*items, strict=True)))),
        DataLoader([{"label": y, "image": x} for x, y in zip(X, Y, strict=True)], 4),
    ]
    for loader in loaders:
        x, y = as_examples(loader)
        assert torch.equal(x, X) and np.array_equal(y, Y)
    assert torch.equal(as_examples(DataLoader(dataset, 2, sampler=[7, 1, 4]))[0], X[[1, 4, 7]])
    with pytest.raises(ValueError, match="repeats or weights rows"):
        as_examples(DataLoader(dataset, sampler=[1, 1, 2]))


def test_a_collate_function_cannot_mix_examples():
    def centred(items):
        x, y = default_collate(items)
        return x - x.mean(), y

    assert torch.equal(as_examples(DataLoader(TensorDataset(X, Y), 5, collate_fn=centred))[0], X - X.mean((1, 2), True))
