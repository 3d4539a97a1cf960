"""Pictures mean the same to training and to prediction, and a folder's classes are the user's."""

import numpy as np
import pytest
from PIL import Image
from torch import nn
from torch.utils.data import Subset

from wide_stoch_pac import certify, stochastic
from wide_stoch_pac.data.inputs import as_examples
from wide_stoch_pac.data.preprocessing import Preprocessor
from wide_stoch_pac.pictures.folders import read_pictures


def noise(seed, side=8):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(side, side), dtype=np.uint8))


def test_a_palette_means_the_same_in_a_dataset_and_in_a_list():
    pictures = [noise(seed).convert("P") for seed in range(3)]
    for picture in pictures:
        picture.putpalette([255 - level for level in range(256) for _ in range(3)])
    dataset = Subset([(picture, 0) for picture in pictures], range(3))
    now, released = Preprocessor.fixed(as_examples(dataset)[0], "none"), Preprocessor((8, 8), "none")
    stored = np.stack(pictures).reshape(3, 64) / 255
    for route in (dataset, pictures):
        assert np.allclose(now(route)[:, :64], 1 - stored, atol=1e-6)
        assert np.allclose(released(route), stored)


def fill(root, outer, side=8):
    for seed, folder in enumerate(root / first / second for first in outer for second in ("cat", "dog")):
        folder.mkdir(parents=True)
        for index in range(4):
            noise(4 * seed + index, side).save(folder / f"{index}.png")


@pytest.mark.parametrize(
    "parts", ["seg_train seg_test", "TrainData TestData", "trainset testset", "TRAINING-SET2 other", "imgtrain imgval"]
)
def test_the_parts_of_a_data_set_do_not_pass_for_classes(tmp_path, parts):
    fill(tmp_path, parts.split())
    with pytest.raises(ValueError, match=f"look like the parts of a data set.*pass .*{parts.split()[0]}"):
        read_pictures(tmp_path)


def test_other_outer_folders_are_the_classes(tmp_path):
    for name in ("flat/train_images", "flat/testImages", "words/trainer", "words/contest", "words/strain"):
        (tmp_path / name).mkdir(parents=True)
        noise(0).save(tmp_path / name / "0.png")
    with pytest.raises(ValueError, match="look like the parts of a data set"):
        read_pictures(tmp_path / "flat")
    assert len(set(read_pictures(tmp_path / "words")[1])) == 3
    fill(tmp_path / "nested", ["day", "night"])
    with pytest.warns(UserWarning, match="Took the outer folders"):
        assert set(read_pictures(tmp_path / "nested")[1]) == {"day", "night"}


def test_certify_keeps_the_size_of_pictures_for_a_module(tmp_path):
    fill(tmp_path, ["all"], side=80)
    net = stochastic(nn.Sequential(nn.Flatten(), nn.Linear(6400, 2)))
    assert certify(net, tmp_path / "all", predictor="fixed").preprocessor.shape == (80, 80)
