"""The same data, by any container, dtype and route, gives the same features, fingerprint, K and refusals."""

import copy
import io
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from wide_stoch_pac import StochasticNet, certify, fit, load, verify
from wide_stoch_pac.data.array_files import read_npz
from wide_stoch_pac.data.datasets import toy_clusters

QUICK = {"prior": "learnt", "width": 4, "prior_epochs": 2, "epochs": 1, "draws": 40}


def through_npz(x):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "x.npz"), x=x)
        return read_npz(Path(folder, "x.npz"), labelled=False).x


def containers(x):
    dataset = TensorDataset(torch.tensor(x))
    return [x, np.asfortranarray(x), torch.tensor(x), through_npz(x), dataset, DataLoader(dataset, 7, shuffle=True)]


def routes(run, folder):
    """The run's network after each way of moving it."""

    def twin(state):
        inputs, width, classes = run.net.sizes
        net = StochasticNet(inputs, width, classes, seed=9, bias=True)
        net.load_state_dict(state)
        return net

    torch.save(run.net.state_dict(), file := io.BytesIO())
    return [
        run.net,
        copy.copy(run.net),
        copy.deepcopy(run.net).double(),
        pickle.loads(pickle.dumps(run)).net,
        twin(torch.load(io.BytesIO(file.getvalue()), weights_only=True)),
        twin(safetensors.torch.load(safetensors.torch.save(run.net.state_dict()))),
        load(folder).net,
    ]


def assert_all_alike(trainable, others, y, k):
    """Any of `trainable` gives one run, which reads all of them, and the `others`, alike."""
    runs = [fit(x, y, prior_candidates=k, **QUICK) for x in trainable]
    first, everything = runs[0], [*trainable, *others]
    expected, held_out = first.features(trainable[0]), np.delete(np.arange(len(y)), first.prior_rows)
    for run in runs:
        assert (
            run.certificate == first.certificate
            and run.facts.data.exact_fingerprint == first.facts.data.exact_fingerprint
        )
    with tempfile.TemporaryDirectory() as folder:
        runs[-1].save(folder)
        for run in (first, load(folder), pickle.loads(pickle.dumps(runs[-1]))):
            assert all(torch.equal(run.features(x), expected) for x in everything)
        assert all(verify(folder, x, y, draws=40).certificate is not None for x in everything)
        nets = routes(runs[-1], folder)
    for net in nets:
        assert certify(net, expected[held_out], y[held_out], draws=40).certificate == first.certificate
        with pytest.raises(ValueError, match=f"the prior has seen {len(first.prior_rows)} of"):
            certify(net, expected, y)
    for x, net in zip(everything, nets * len(everything), strict=False):
        with pytest.raises(ValueError, match=f"the prior has seen {len(first.prior_rows)} of"):
            certify(net, x, y)


@pytest.mark.parametrize(("colour", "k"), [(False, 1), (True, 2**80 - 1)])
def test_pictures(colour, k):
    rng = np.random.RandomState(0)
    last = rng.randint(256, size=(30, 6, 7, 3) if colour else (30, 6, 7)).astype(np.uint8)
    first = last.transpose(0, 3, 1, 2) if colour else last
    trainable = [
        first.astype(np.float32) / 255,
        first / 255,
        [Image.fromarray(each) for each in last],
        *containers(last),
    ]
    assert_all_alike([*trainable, first], [first.astype(np.int64), last / 255], np.arange(30) % 2, k)


@pytest.mark.parametrize(("columns", "offset", "k"), [(13, 0, 1), (2, 10**9, 9)])
def test_rows_of_numbers(columns, offset, k):
    rng = np.random.RandomState(0)
    x = offset + rng.randint(300, 3000, size=(30, columns))
    frame = pd.DataFrame(x, columns=[f"c{i}" for i in rng.permutation(columns)])
    dtypes = [np.float64, np.int32, np.uint32, object, *([] if offset else [np.float32, np.int16])]
    trainable = [*containers(x), x.tolist(), *map(x.astype, dtypes), frame.astype(float), frame]
    assert_all_alike(trainable, [], np.arange(30) % 2, k)


def test_a_table_in_any_column_order():
    rng = np.random.RandomState(0)
    frame = pd.DataFrame({"b": rng.randn(30), "c": rng.choice(["x", "y"], 30), "a": rng.randint(99, size=30)})
    y, shuffled = np.arange(30) % 2, frame[["a", "c", "b"]]
    text = pd.read_csv(io.StringIO(shuffled.to_csv(index=False)), dtype=str)
    run = fit(frame, y, **QUICK)
    assert fit(shuffled, y, **QUICK).facts.data.fingerprint == run.facts.data.fingerprint
    with tempfile.TemporaryDirectory() as folder:
        run.save(folder)
        for x in (shuffled, text, shuffled.assign(extra=1), shuffled.convert_dtypes()):
            assert torch.equal(run.features(x), run.features(frame)) and verify(folder, x, y, draws=40)


def test_floats_on_the_other_scale_are_refused():
    pixels, y = np.random.RandomState(0).randint(256, size=(30, 5, 5)).astype(float), np.arange(30) % 2
    for trained, given_later in ((pixels / 255, pixels), (pixels, pixels / 255)):
        with pytest.raises(ValueError, match="trained on pictures from 0 to"):
            fit(trained, y, **QUICK).predict(given_later)


def test_masks_and_counts_are_not_taken_for_bytes():
    counts, y = np.random.RandomState(0).randint(3, size=(30, 5, 5)), np.arange(30) % 2
    for values in (counts, counts % 2):
        forms = [values.astype(dtype) for dtype in (np.uint8, np.int64, np.float32)]
        forms.append(torch.tensor(values).to(torch.uint16))
        for trained in forms:
            run = fit(trained, y, features="none", width=4, epochs=0, draws=1)
            assert all(np.array_equal(run.features(x), values.reshape(30, -1)) for x in forms)


def test_flattened_pictures_and_stacked_timestamps_keep_their_meaning():
    flat, y = np.random.RandomState(0).randint(256, size=(30, 64)).astype(np.uint8), np.arange(30) % 2
    for trained, other in ((flat, flat / 255), (flat / 255, flat)):
        run = fit(trained, y, **QUICK)
        assert torch.allclose(run.features(other), run.features(trained), atol=1e-5)
    stacked = 1.7e9 + np.arange(60.0).reshape(30, 2, 1)
    run = fit(stacked, y, features="none", **QUICK)
    assert run.facts.data.duplicates == 0 and len(run.features(stacked).unique(dim=0)) == 30


def test_a_run_that_version_0_1_would_misread_is_of_format_2():
    pixels, y = np.random.RandomState(0).randint(256, size=(30, 6, 6, 3)).astype(np.uint8), np.arange(30) % 2
    rows = pixels[:, 0, 0].astype(float)
    inputs = pixels[..., 0], pixels / 255, pixels[..., 0] / 255, rows
    assert [fit(x, y, width=4, epochs=1, draws=40).to_json()["format_version"] for x in inputs] == [2, 2, 1, 1]


def test_refusals_give_advice_that_works():
    x, y = toy_clusters(30)
    with pytest.raises(ValueError, match=r"pass y\.argmax\(1\)"):
        fit(x, np.eye(3)[y])
    dataset = TensorDataset(torch.tensor(x), torch.tensor(y))
    with pytest.raises(ValueError, match=r"pass its \.dataset"):
        fit(DataLoader(dataset, sampler=WeightedRandomSampler([1.0] * 30, 60)))
