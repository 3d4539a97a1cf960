"""Tensors of every kind are read as their numbers, and a Dataset that repeats its items raises a doubt."""

import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, SubsetRandomSampler
from torchvision.datasets import ImageFolder

from wide_stoch_pac import fit
from wide_stoch_pac.data.inputs import as_examples

X, Y = torch.arange(48.0).view(12, 4) % 3, torch.arange(12) % 2
KINDS = {
    "half": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "uint16": lambda x: x.to(torch.uint16),
    "sparse": torch.Tensor.to_sparse,
    "quantised": lambda x: torch.quantize_per_tensor(x.float(), 0.5, 3, torch.quint8),
    "gradient": lambda x: 1 * x.float().clone().requires_grad_(),
}


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tensor_in_every_container(kind):
    convert = KINDS[kind]
    pairs = [(convert(x), convert(y)) for x, y in zip(X, Y, strict=True)]
    for given in (convert(X), [x for x, _ in pairs], Subset(pairs, range(12)), DataLoader(pairs, 5)):
        x, y = as_examples(given, exact=True)
        assert torch.equal(x.float(), X) and not x.requires_grad
        assert y is None or np.array_equal(y, Y)


def test_a_tensor_without_numbers_is_refused():
    with pytest.raises(ValueError, match="meta or a nested"):
        as_examples(X.to("meta"))


class Jittered(Dataset):
    def __init__(self, data=None):
        self.data, self.noise = data, torch.Generator().manual_seed(0)

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return torch.randn(4, generator=self.noise), row % 2


def said_of(dataset, **how):
    with warnings.catch_warnings(record=True, action="always") as caught:
        as_examples(dataset, **how)
    return " ".join(str(each.message) for each in caught)


def test_repeated_items_are_counted_however_they_are_joined(tmp_path):
    (tmp_path / "a").mkdir()
    for name in "123":
        Image.new("L", (6, 6)).save(tmp_path / "a" / f"{name}.png")
    one = Jittered()
    repeating = {
        "12 of its 24": Jittered(X) + Jittered(X.clone()),
        "3 of its 6": ImageFolder(tmp_path) + ImageFolder(str(tmp_path), transform=lambda x: x.rotate(9)),
        "1 of its 3": DataLoader(one, sampler=SubsetRandomSampler([1, 5, 1])),
        "1 of its 2": Subset({"a": (X[0], 0), "b": (X[1], 1)}, ["b", "b"]),
        "2 of its 14": DataLoader(Subset(one, torch.tensor([0, -1])) + one),
    }
    for count, dataset in repeating.items():
        assert count in said_of(dataset) and not said_of(dataset, labelled=False)
    for dataset in (one + Jittered(), Jittered(X) + Jittered(X + 1), Subset(one, [0, 1]) + Subset(one, [2])):
        assert not said_of(dataset)


def test_a_dataset_that_is_joined_to_itself_is_in_the_headline():
    with pytest.warns(UserWarning, match="24 of its 36"):
        run = fit(ConcatDataset([Jittered()] * 3), width=4, epochs=1, draws=40)
    assert run.summary().startswith("This certificate may be void, because the Dataset gives")
