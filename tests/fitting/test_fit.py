"""fit, certify and Run, as a user calls them."""

import dataclasses
import inspect
import math

import numpy as np
import pytest
import torch
from PIL import Image

from wide_stoch_pac import Activation, StochasticNet, certify, fit, kl_inverse
from wide_stoch_pac.data.datasets import load_dataset, toy_clusters
from wide_stoch_pac.network.moments import RELU
from wide_stoch_pac.training.learnt_prior import LearntPrior
from wide_stoch_pac.training.trainer import DivergenceError

SMALL = {"width": 20, "epochs": 15, "draws": 3000}
X, Y = toy_clusters(200)
IMAGES = np.random.RandomState(0).randint(256, size=(40, 6, 6)).astype(np.uint8)


@pytest.fixture(scope="module")
def run():
    return fit(X, Y, **SMALL)


def spoilt(value):
    x = X.copy()
    x[3, 1] = value
    return x


def test_bound_follows_from_the_fields():
    c = fit(X, Y, **SMALL | {"draws": 3001}, delta=0.05, delta_prime=0.02, prior_candidates=7).certificate
    loss = kl_inverse(c.sampled_loss, math.log(2 / 0.02) / 3200)
    assert (c.m, c.draws) == (200, 3200)
    assert c.bound == pytest.approx(kl_inverse(loss, (c.kl + math.log(2 * 7 * 200**0.5 / 0.05)) / 200), abs=1e-10)
    with pytest.raises(dataclasses.FrozenInstanceError):
        c.bound = 0


def test_the_seed_alone_decides_the_result(run):
    torch.manual_seed(123)
    before = torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):
        assert fit(X, Y, **SMALL).certificate == run.certificate
    assert torch.equal(torch.get_rng_state(), before)
    assert fit(X, Y, **SMALL, seed=1).certificate != run.certificate


@pytest.mark.parametrize(
    "form",
    [
        lambda: (torch.tensor(X, requires_grad=True), torch.tensor(Y)),
        lambda: (X.astype(np.float64).tolist(), Y.tolist()),
        lambda: (np.asfortranarray(X), Y.astype(float)),
        lambda: (X, np.array(["a", "b", "c"])[Y]),
        lambda: (X, 10 * Y - 5),
        lambda: (torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)),),
    ],
)
def test_every_form_of_the_data_gives_one_result(run, form):
    assert fit(*form(), **SMALL).certificate == run.certificate


def test_a_dataset_of_pil_images():
    class Pictures(torch.utils.data.Dataset):
        def __len__(self):
            return len(IMAGES)

        def __getitem__(self, i):
            return Image.fromarray(IMAGES[i]), i % 2

    run = fit(Pictures(), **SMALL)
    assert run.certificate == fit(IMAGES.astype(np.float32) / 255, np.arange(40) % 2, **SMALL).certificate
    assert run.predict(Pictures()).shape == (40,)


def test_images_are_centred_and_rows_left_alone(run):
    rows = IMAGES.reshape(40, -1) / 255
    centred = fit(IMAGES, np.arange(40) % 2, **SMALL).features(IMAGES)
    np.testing.assert_allclose(centred, rows - rows.mean(1, keepdims=True), atol=1e-6)
    np.testing.assert_array_equal(run.features(X), X)


@pytest.mark.parametrize(
    ("x", "y", "options", "cause"),
    [
        (X[:, 0], Y, {}, "shape"),
        (X, Y[:-1], {}, "199 labels"),
        (X, Y[:, None], {}, "flat sequence"),
        (X, None, {}, "no labels"),
        (spoilt(np.nan), Y, {}, "example 3 holds NaN"),
        (spoilt(np.inf), Y, {}, "infinite"),
        (X[:7], Y[:7], {}, "at least 8"),
        (X, 0 * Y, {}, "one class"),
        (X, Y + 0.5, {}, "look like a measurement"),
        (X, Y, {"classes": [0, 1]}, "label 2 is not among"),
        (X, Y, {"delta": 0}, "delta"),
        (X, Y, {"delta": math.nan}, "delta"),
        (X, Y, {"delta_prime": 1}, "delta_prime"),
        (X, Y, {"delta": 0.6, "delta_prime": 0.6}, "no confidence"),
        (X, Y, {"prior_candidates": 0.5}, "prior_candidates"),
        (X, Y, {"draws": 0}, "draws"),
        (X, Y, {"lr": -1}, "lr"),
        (X, Y, {"width": 10**6}, "would fit"),
        (X, Y, {"classes": range(1001)}, "at most 1,000"),
        (X, Y, {"augment": 2}, "learnt"),
        (X, Y, {"surrogate_scale": 2}, "no effect"),
        (X, Y, {"preset": "best"}, "for images"),
        (X, Y, {"device": "cuda:99"}, "not available"),
        *(
            (X, Y, {name: "nonesuch"}, f"unknown {name} 'nonesuch'")
            for name in ("objective", "activation", "prior", "features", "schedule", "sampler", "preset", "device")
        ),
    ],
)
def test_bad_input_is_refused_in_one_line_before_training(x, y, options, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        fit(x, y, **SMALL | options, progress=lambda *_: pytest.fail("training started"))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("options", [{"lr": 1e4}, {"lr": 1e30}, {"lr": 1e9, "schedule": "paper", "objective": "quad"}])
def test_divergence_is_an_error(options):
    with pytest.raises(DivergenceError, match="diverged"):
        fit(X, Y, **SMALL, **options)


@pytest.mark.parametrize("objective", ["invkl", "mcall", "lbd", "quad"])
@pytest.mark.parametrize("schedule", ["fast", "paper", "paper-steps"])
def test_every_objective_and_schedule_descends(objective, schedule):
    x, y = X[Y < 2], Y[Y < 2]
    lr = {"fast": None, "paper": 0.01, "paper-steps": 0.3}[schedule]
    history = fit(x, y, **SMALL, objective=objective, schedule=schedule, lr=lr).history
    assert history[-1].bound < history[0].bound


@pytest.mark.parametrize("classes", [100, 1000])
def test_many_classes(classes):
    y = np.arange(2000) % classes
    x = np.random.RandomState(0).normal(size=(classes, 16))[y] + np.random.RandomState(1).normal(size=(2000, 16)) / 9
    run = fit(x, y, width=50, epochs=5, draws=2000)
    assert run.history[-1].loss < run.history[0].loss and run.predict(x[:3]).shape == (3,)


def test_duplicates_are_warned_of():
    with pytest.warns(UserWarning, match="200 of the 400 rows are duplicates"):
        fit(np.tile(X, (2, 1)), np.tile(Y, 2), **SMALL)


def test_a_search_is_charged_and_sampled_once():
    stages = []
    grid = {"ratio": [0.5, 1, 30], "lr": [0.05, 0.1]}
    run = fit(X, Y, **SMALL, search=grid, prior_candidates=5, progress=lambda s, a, b: a == b and stages.append(s))
    assert run.certificate.prior_candidates == 15 and run.net.recipe["ratio"] != 30
    assert stages == ["posterior"] * 6 + ["certificate"]


def test_a_preset_is_never_free():
    images = np.random.RandomState(0).rand(20, 28, 28)
    run = fit(images, np.arange(20) % 2, preset="best", prior_candidates=1, width=10, epochs=1, draws=20)
    assert run.certificate.prior_candidates >= 2**64


def test_predictions_draw_new_noise_for_each_row_and_call(run):
    doubtful = np.tile([[0, 0, 0, 1.0]], (300, 1))
    first = run.predict(doubtful)
    assert len(set(first)) > 1 and (first != run.predict(doubtful)).any()
    assert (run.predict(doubtful, seed=1) == run.predict(doubtful, seed=1)).all()
    assert run.predict(X[:0]).shape == (0,)
    with pytest.raises(ValueError, match="unknown rule 'mean'"):
        run.predict(X, rule="mean")


def test_frames_are_matched_by_name(plants):
    run = fit(plants, "kind", **SMALL)
    assert run.net.recipe["name"] == "learnt" and run.certificate.m == len(plants) - len(run.prior_rows)
    assert (run.predict(plants.iloc[:, ::-1], seed=0) == run.predict(plants, seed=0)).all()
    with pytest.raises(ValueError, match="soil"):
        run.predict(plants.drop(columns="soil"))


def test_certify_keeps_its_own_copy(tmp_path):
    net = StochasticNet(4, 20, 3)
    run = certify(net, X, Y, draws=200)
    with torch.no_grad():
        net.layers[0].weight.mean += 1
        assert run.net.kl() == 0
        run.net.layers[0].weight.mean += 1
    with pytest.raises(ValueError, match="changed since it was certified"):
        run.save(tmp_path / "run")


def test_certify_refuses_a_diverged_or_mismatched_network():
    net = StochasticNet(4, 20, 3)
    with pytest.raises(ValueError, match="takes 4 inputs"):
        certify(net, X[:, :3], Y)
    with torch.no_grad():
        net.layers[1].weight.mean[0, 0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        certify(net, X, Y)


def test_fit_shows_its_options():
    assert inspect.signature(fit).parameters["width"].default == 1200
    with pytest.raises(TypeError, match="did you mean 'epochs'"):
        fit(X, Y, epoch=3)


def test_certify_remembers_what_the_prior_cost():
    run = fit(X, Y, search={"ratio": [1, 2]}, prior_candidates=5, **SMALL)
    assert certify(run.net, X, Y, draws=200).certificate.prior_candidates == 10


def test_a_search_survives_a_diverging_candidate():
    with pytest.warns(UserWarning, match="1 of the search's 2 candidates diverged"):
        assert fit(X, Y, search={"lr": [1e30, 0.1]}, **SMALL).details["settings"]["lr"] == 0.1


def test_labels_left_among_the_features_are_refused(plants):
    with pytest.raises(ValueError, match="also among the features"):
        fit(plants, plants.kind, **SMALL)


def test_no_digit_is_lost_under_eq_6(mnist_read_once):
    """Without the blurred start, this prior leaves two digits unlearnt."""
    data = load_dataset("mnist")
    run = fit(data.x[:20_000], data.y[:20_000], width=300, epochs=4, draws=1, seed=1)
    right = run.predict(data.x_test, seed=0) == data.y_test
    assert min(right[data.y_test == digit].mean() for digit in range(10)) > 0.5


def test_resuming_under_another_split_is_refused(tmp_path):
    def interrupt(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(X, Y, prior=LearntPrior(fraction=0.9), checkpoint=tmp_path, callback=interrupt, **SMALL)
    with pytest.raises(ValueError, match="other rows, features or prior"):
        fit(X, Y, prior=LearntPrior(fraction=0.4), checkpoint=tmp_path, resume=True, **SMALL)


def test_an_activation_that_mixes_examples_is_refused():
    with pytest.raises(ValueError, match="from that entry alone"):
        fit(X, Y, activation=Activation(lambda y: y - y.mean(0), RELU.moments), **SMALL)


@pytest.mark.parametrize("k", [np.int32(4097), np.int64(2**44 + 1)])
def test_a_numpy_count_of_priors_does_not_overflow(k):
    net = fit(X, Y, prior_candidates=2**20, **SMALL).net
    assert certify(net, X, Y, draws=200, prior_candidates=k).certificate.prior_candidates == int(k) * 2**20
    images, small = np.random.RandomState(0).rand(20, 28, 28), {"width": 10, "epochs": 1, "draws": 20}
    run = fit(images, np.arange(20) % 2, preset="best", prior_candidates=k, **small)
    assert run.certificate.prior_candidates == int(k) * 2**193
