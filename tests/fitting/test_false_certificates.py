"""Honest mistakes that would give a certificate which is too low, or which misleads."""

import copy
import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.preprocessing import FunctionTransformer
from torch import nn

from wide_stoch_pac import CertifiedClassifier, StochasticNet, certify, fit, load, verify
from wide_stoch_pac.certification.leakage import freeze_prior
from wide_stoch_pac.data.datasets import load_dataset, toy_clusters
from wide_stoch_pac.saved.checksums import reseal
from wide_stoch_pac.training.trainer import Trainer

SMALL = {"width": 16, "epochs": 3, "draws": 1000}
LEARNT = SMALL | {"prior": "learnt", "prior_epochs": 5}
X, Y = toy_clusters(200)
PIXELS = np.random.RandomState(0).randint(256, size=(200, 6, 6)).astype(np.uint8)
COINS = np.random.RandomState(1).randint(2, size=200)


class Album(torch.utils.data.Dataset):
    def __len__(self):
        return len(COINS)

    def __getitem__(self, i):
        return Image.fromarray(PIXELS[i]), int(COINS[i])


def test_pictures_that_the_prior_saw_are_refused_as_bytes():
    run = fit(Album(), **LEARNT)
    for pictures in (PIXELS, PIXELS.astype(float), PIXELS * (1 / 255), PIXELS[:, None], PIXELS.reshape(200, -1)):
        with pytest.raises(ValueError, match="the prior has seen 70 of these rows"):
            certify(run.net, pictures, COINS)


@pytest.mark.filterwarnings("ignore:.*could not be compared")
@pytest.mark.parametrize("with_labels", [False, True])
def test_a_frame_that_the_prior_saw_is_refused_as_an_array(with_labels):
    frame, net = pd.DataFrame(X, columns=list("zyxw")), StochasticNet(4, 8, 3)
    freeze_prior(net, (frame.assign(kind=np.array(list("abc"))[Y]) if with_labels else frame).iloc[:50])
    with pytest.raises(ValueError, match="the prior has seen 50 of these rows"):
        certify(net, X, Y)
    assert certify(net, X[50:], Y[50:], draws=150).certificate.m == 150


def test_declared_rows_are_known_in_another_order_and_among_other_columns():
    frame, net = pd.DataFrame(X, columns=list("zyxw")), StochasticNet(4, 8, 3)
    with pytest.raises(ValueError, match="cannot encode"):
        freeze_prior(net, frame.assign(when=pd.Timestamp(0)))
    assert net.recipe["name"] == "normal"
    freeze_prior(net, frame.assign(id=range(200), kind=Y).sort_index(axis=1).iloc[:50])
    with pytest.raises(ValueError, match="the prior has seen 50 of these rows"):
        certify(net, X, Y)


def test_a_rescaled_copy_of_fits_data_is_known_by_its_labels():
    with pytest.raises(ValueError, match="in another form"):
        certify(fit(X, COINS, **LEARNT).net, (X - X.mean(0)) / X.std(0), COINS)


def test_another_activation_or_feature_map_is_not_served(tmp_path):
    scale = nn.Linear(4, 4)
    nn.init.eye_(scale.weight)
    run = fit(X, Y, activation=nn.PReLU(init=-2), features=scale, **SMALL)
    run.save(tmp_path / "run")
    assert load(tmp_path / "run", activation=nn.PReLU(init=-2), features=scale).record == run.record
    with pytest.raises(ValueError, match="activation has changed"):
        load(tmp_path / "run", activation=nn.PReLU(), features=scale)
    scale.weight.data.neg_()
    for call in (lambda: run.predict(X), lambda: load(tmp_path / "run", activation=nn.PReLU(init=-2), features=scale)):
        with pytest.raises(ValueError, match="not the one that was certified"):
            call()


def test_averaged_state_dicts_keep_their_provenance():
    net, twin = fit(X, Y, prior_candidates=7, **SMALL).net, StochasticNet(4, 16, 3)
    twin.load_state_dict({name: torch.stack([value] * 4).mean(0) for name, value in net.state_dict().items()})
    assert certify(twin, X, Y, draws=200).certificate.prior_candidates == 7


def test_rows_that_cannot_be_compared_are_said_to_be_so():
    net = StochasticNet(2, 8, 3)
    freeze_prior(net, X[:50])
    with pytest.warns(UserWarning, match="could not be compared"):
        assert "could not be compared" in certify(net, X[:, :2], Y, draws=200).summary()


@pytest.mark.filterwarnings("ignore:.*duplicates")
@pytest.mark.parametrize("patterns", [4, 50])
def test_the_priors_rows_are_refused_even_when_every_pattern_recurs(patterns, tmp_path):
    rng = np.random.RandomState(0)
    x, y = rng.randn(patterns, 5)[rng.randint(patterns, size=1000)], rng.randint(2, size=1000)
    fit(x, y, **LEARNT).save(tmp_path / "run")
    run = load(tmp_path / "run")
    held_out = np.delete(np.arange(1000), run.prior_rows)
    for rows in (np.arange(1000), run.prior_rows, [*held_out, run.prior_rows[0]]):
        with pytest.raises(ValueError, match="the prior has seen"):
            certify(run.net, run.features(x[rows]), y[rows])
    assert certify(run.net, run.features(x[held_out[::-1]]), y[held_out[::-1]], draws=1).certificate.m == len(held_out)
    new = certify(run.net, run.features(x[:300]), rng.randint(2, size=300), unseen=True, draws=1)
    assert "the user's statement" in new.summary()

    record = {name: value for name, value in run.to_json().items() if name != "seen"}  # as version 0.1 saved it
    (tmp_path / "run/certificate.json").write_text(json.dumps(record))
    reseal(tmp_path / "run")
    with pytest.raises(ValueError, match="without a full record"):
        certify(load(tmp_path / "run").net, run.features(x), y)


def random_prior(sizes, bias, rng):
    return {str(i): (np.random.standard_normal((sizes[i + 1], sizes[i])), 1.0) for i in range(2)}


def test_k_and_the_seen_rows_travel_in_a_state_dict():
    net, twin = fit(X, Y, prior_candidates=2**20, **SMALL).net, StochasticNet(4, 16, 3)
    twin.load_state_dict(net.state_dict())
    assert certify(twin, X, Y, draws=200).certificate.prior_candidates == 2**20

    np.random.seed(0)
    net, twin, piecemeal = (StochasticNet(4, 16, 3, prior=random_prior) for _ in range(3))
    freeze_prior(net, X[:50])
    twin.load_state_dict(net.state_dict())
    with pytest.raises(ValueError, match="has seen 50"):
        certify(twin, X, Y)
    piecemeal.layers.load_state_dict(net.layers.state_dict())
    with pytest.raises(ValueError, match="prior has been replaced"):
        certify(piecemeal, X, Y)


def test_a_subclass_cannot_change_what_is_certified_or_what_predicts():
    class Dropping(StochasticNet):
        def forward(self, x, generator=None):
            return nn.functional.dropout(super().forward(x, generator), 0.9, self.training)

        def kl(self, dtype=None):
            return super().kl(dtype) / 1000

    trained, net = fit(X, Y, **SMALL | {"epochs": 100}), Dropping(4, 16, 3)
    net.load_state_dict(trained.net.state_dict())
    with pytest.warns(UserWarning, match="covers run.predict, and not that call"):
        run = certify(net, X, Y, draws=1000)
    assert run.certificate == trained.certificate and "not that call" in run.summary()
    assert (run.predict(X, seed=0) == trained.predict(X, seed=0)).all()
    assert "not that call" not in certify(net.eval(), X, Y, draws=200).summary()


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: lambda y: module(y)], ids=["module", "closure"])
def test_a_slope_trained_on_the_certified_rows_is_refused(wrap):
    prelu = nn.PReLU()
    net, x, y = StochasticNet(4, 16, 3, wrap(prelu)), torch.tensor(X), torch.tensor(Y)
    assert "custom activation" in certify(net, x, y, draws=200).summary()
    nn.functional.cross_entropy(net(x, torch.Generator().manual_seed(0)), y).backward()
    torch.optim.Adam(prelu.parameters(), lr=0.01).step()
    with pytest.raises(ValueError, match="activation has changed"):
        certify(net, x, y)
    freeze_prior(net, x)
    assert certify(net, *toy_clusters(100, seed=1), draws=100).certificate.kl == 0


def test_probing_a_feature_map_changes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(ValueError, match="feature map"):
        fit(X, Y, features=lambda rows: model(rows), **SMALL)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_feature_map_that_learns_too_slowly_to_show_is_refused():
    class Creeping(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, rows):
            self.mean = self.mean.lerp(rows.mean(0), 1e-7)
            return rows - self.mean

    with pytest.raises(ValueError, match="learns from the examples"):
        fit(X, Y, features=Creeping(), **SMALL)


@pytest.mark.parametrize(
    "step",
    [
        lambda frame: frame.fillna(frame.mean()),
        lambda frame: frame.ffill(),
        lambda frame: frame.interpolate(),
        lambda frame: frame.fillna(0).clip(upper=frame.quantile(0.999), axis=1),
    ],
)
def test_a_preprocessor_that_fills_from_other_rows_is_refused(step):
    frame = pd.DataFrame(X.astype(float)).mask(np.random.RandomState(3).rand(*X.shape) < 0.03)
    frame[4] = 1.7e9 + 1e4 * np.arange(len(X))  # one huge column must not hide the others
    options = {"width": 16, "epochs": 3, "prior_epochs": 3, "draws": 200}
    with pytest.raises(ValueError, match="alone and among others"):
        CertifiedClassifier(preprocessor=FunctionTransformer(step), **options).fit(frame, Y)
    sound = CertifiedClassifier(preprocessor=FunctionTransformer(lambda rows: rows.fillna(0)), **options).fit(frame, Y)
    assert "The preprocessor learnt nothing from the certified rows" in sound.run_.summary()


def test_repeated_rows_are_in_the_summary_and_the_verdict(tmp_path):
    x, y = np.tile(X[:20], (50, 1)), np.tile(COINS[:20], 50)
    with pytest.warns(UserWarning, match="duplicates"):
        run = fit(x, y, **SMALL)
    run.save(tmp_path / "run")
    for text in (run.summary(), str(verify(tmp_path / "run")), str(verify(tmp_path / "run", x, y, draws=1000))):
        assert "980 of the 1,000 rows are duplicates" in text and "void" in text


@pytest.mark.filterwarnings("error:.*duplicates")
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_large_numbers_keep_their_digits(dtype, tmp_path):
    y = np.arange(300) % 3
    seconds = (1_700_000_000 + 20 * y[:, None] + np.stack([np.arange(300) % 17, np.arange(300) // 17], 1)).astype(dtype)
    bare, framed = (fit(rows, y, **LEARNT | {"prior_epochs": 60}) for rows in (seconds, pd.DataFrame(seconds)))
    assert bare.certificate == framed.certificate and bare.certificate.bound < 0.5
    other = seconds.copy()
    other[0, 0] += 1
    for name, run in (("bare", bare), ("framed", framed)):
        run.save(tmp_path / name)
        assert verify(tmp_path / name, seconds, y, draws=1000) and not verify(tmp_path / name, other, y)


def test_the_charge_for_tuning_follows_the_data(cli):
    mnist, quick = load_dataset("mnist"), {"width": 2, "epochs": 0, "draws": 1}
    rows = np.random.RandomState(0).permutation(60_000)[:300]
    x, y = mnist.x[rows], mnist.y[rows]
    pixels = np.round(255 * x).astype(np.uint8)
    padded, numbered = np.pad(x, [(0, 0), (2, 2), (2, 2)]), pd.DataFrame(pixels.reshape(300, -1)).reset_index()
    for given in (x, pixels, (x[:, None] - 0.1307) / 0.3081, np.stack([padded] * 3, 1), numbered):
        assert fit(given, y, prior="mirrored", prior_candidates=3, **quick).certificate.prior_candidates == 3 * 2**20
    run = certify(StochasticNet(784, 2, 10), x, y, draws=1)
    assert certify(run.net, x, y, draws=1).charges == run.charges and run.certificate.prior_candidates == 2**20
    model = CertifiedClassifier(
        preprocessor=FunctionTransformer(lambda rows: rows[:, 400:410]), prior_epochs=1, **quick
    )
    assert model.fit(x.reshape(300, -1), y).certificate_.prior_candidates == 2**20
    waived = fit(x, y, prior="mirrored", charge_tuning=False, **quick)
    assert waived.certificate.prior_candidates == 1 and "our tuning on MNIST" in waived.summary()

    Path("digits").mkdir()
    for name, array in (("images-idx3", pixels), ("labels-idx1", y.astype(np.uint8))):
        header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
        Path(f"digits/train-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    record = json.loads(cli("train", "digits", "--width", 2, "--epochs", 0, "--draws", 1, "--json")[1])
    assert record["prior_candidates"] == 2**20


@pytest.mark.parametrize(("grid", "priors"), [({}, 1), ({"width": [4, 6]}, 2)])
def test_a_search_builds_no_more_priors_than_it_pays_for(grid, priors):
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        return random_prior(*arguments)

    np.random.seed(0)
    run = fit(X, Y, prior=counted, search={"lr": [0.05, 0.1], **grid, "train_std": [False, True]}, epochs=2, draws=200)
    assert len(calls) == run.certificate.prior_candidates == priors


def test_an_estimate_does_not_reuse_the_certificates_noise():
    runs = [fit(X, Y, **SMALL | {"seed": seed}) for seed in range(4)]
    assert any(run.error(X, Y, draws=1000, seed=seed) != run.certificate.sampled_loss for seed, run in enumerate(runs))


def test_advice_to_try_again_names_its_price():
    y = np.arange(400) % 40
    with pytest.warns(UserWarning, match="makes the bound allow for the choice"):
        fit(np.random.RandomState(0).randn(400, 3), y, width=20, epochs=0, draws=1)


def test_a_hand_trained_network_keeps_its_own_scale_of_bytes():
    net, x = StochasticNet(36, 8, 2, bias=True), torch.tensor(PIXELS).flatten(1).float()
    list(Trainer(net, x, torch.tensor(COINS), epochs=2))
    run = certify(net, PIXELS, COINS, features="none", draws=200)
    assert torch.equal(run.features(PIXELS), x) and torch.allclose(run.features(Album()), x)
