"""Every extension keeps the same contract, and the extra activations have the moments that they claim."""

import csv
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from wide_stoch_pac import StochasticNet, fit, gaussian_moments, load, verify
from wide_stoch_pac.base.names import BUILT_IN, name_of
from wide_stoch_pac.cli.flags import main
from wide_stoch_pac.network.activations import ERF, LEAKY_RELU, SIGN, TANH, by_quadrature, leaky_relu
from wide_stoch_pac.network.moments import RELU, SIN

COMMON = {"width": 24, "epochs": 6, "batch_size": 60, "draws": 2400, "device": "cpu"}


def own_prior(sizes, bias, rng):
    """A std for each input in the first layer, and outgoing means of zero."""
    p, n, q = sizes
    return {"0": (rng.standard_normal((n, p)), np.linspace(0.5, 1.5, p)), "1": (np.zeros((q, n)), 1.0)}


def frozen_module():
    """Left in training mode, where its dropout would make two calls disagree."""
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(0.5), torch.nn.AvgPool1d(4)).requires_grad_(False)


NAMED = {f"{option}-{name}": {option: name} for option in ("activation", "features") for name in BUILT_IN[option]}
WITH_FLAGS = {
    **{name: NAMED[name] for name in ("activation-sin", "features-deskew")},  # one flag passes on every name alike
    "bias": {"bias": True},
    "train-std": {"train_std": True},
    "two-layers": {"width": (24, 16)},
    "three-layers": {"width": (24, 16, 20)},
    "uniform": {"prior": "uniform"},
    "mirrored": {"prior": "mirrored"},
    "ratio-per-layer": {"prior": "mirrored", "ratio": (1.0, 3.0)},
    "scale-per-layer": {"activation": "erf", "scale": (2.0, 0.5)},
    "search": {"prior": "mirrored", "search": {"ratio": [1.0, (1.0, 3.0)], "lr": [0.05, 0.1]}},
    "together": {
        "width": (24, 16),
        "activation": "leaky_relu",
        "bias": True,
        "train_std": True,
        "prior": "mirrored",
        "ratio": (1.0, 2.0, 3.0),
    },
}
VARIANTS = {
    **NAMED,
    **WITH_FLAGS,
    "plain-function": {"activation": torch.nn.functional.gelu},
    "step-function": {"activation": lambda y: (y > 0).to(y.dtype) - 0.5},
    "other-slope": {"activation": leaky_relu(0.2)},
    "own-prior": {"prior": own_prior},
    "frozen-module": {"features": frozen_module()},
}


@pytest.fixture(scope="module")
def data():
    """Noisy 16 × 16 images of stripes, in three directions."""
    rng = np.random.RandomState(0)
    rows, columns = np.mgrid[:16, :16]
    y = rng.randint(3, size=300)
    stripes = np.sin(0.9 * np.stack([rows, columns, (rows + columns) / 1.5])) > 0
    return (0.8 * stripes[y] + rng.uniform(0, 0.2, (300, 16, 16))).astype(np.float32), y


def check_took_effect(run, options):
    """The options show in the network itself, and not only in the record of the settings."""
    net, saved = run.net, run.to_json()
    assert list(net.sizes[1:-1]) == np.atleast_1d((COMMON | options)["width"]).tolist()
    assert saved["network"]["activation"] == name_of("activation", options.get("activation", "relu"))
    assert saved["preprocessing"]["features"] == name_of("features", options.get("features", "centre"))
    assert saved["prior"]["name"] == name_of("prior", options.get("prior", "normal"))
    assert len(net.weights()) == len(net.layers) * (1 + options.get("bias", False))
    for part in net.weights().values():
        assert (part.mean != part.prior_mean).any()
        assert bool((part.std != part.prior_std).any()) == options.get("train_std", False)
    for name in {"ratio", "scale"} & options.keys():
        assert saved["prior"][name] == list(options[name])
    assert run.certificate.prior_candidates == len(options.get("search", {}).get("ratio", [None]))


@pytest.mark.parametrize("name", VARIANTS)
def test_contract(name, data, tmp_path):
    (x, y), options = data, VARIANTS[name]
    own = {key: options[key] for key in ("features", "activation") if not isinstance(options.get(key, ""), str)}
    run = fit(x, y, **COMMON | options)
    check_took_effect(run, options)
    assert run.certificate.sampled_loss < 0.55  # guessing gives 2/3, with a standard error of 0.01
    assert run.certificate.sampled_loss < run.certificate.bound < 1

    run.save(tmp_path / "run")
    loaded = load(tmp_path / "run", device="cpu", **own)
    check_took_effect(loaded, options)
    assert loaded.certificate == run.certificate
    for rule in ("sample", "vote"):
        assert np.array_equal(*(each.predict(x[:60], rule, seed=1, votes=3) for each in (loaded, run)))

    report = verify(tmp_path / "run", x, y, draws=6000, device="cpu", **own)
    assert report.passed, str(report)
    outcomes = {check.name: check.passed for check in report.checks}
    assert outcomes["loss"] is True
    assert outcomes["prior"] is (None if name == "own-prior" else True)
    if own:
        with pytest.raises(ValueError, match="custom"):
            load(tmp_path / "run")


def flags(options):
    def spell(value, separator):
        return separator.join(map(str, value)) if isinstance(value, tuple) else str(value)

    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name == "search":
            for option, values in value.items():
                yield from (flag, f"{option}={','.join(spell(item, '/') for item in values)}")
        else:
            yield from [flag] if value is True else [flag, spell(value, ",")]


@pytest.mark.filterwarnings("ignore:The network almost never predicts")
@pytest.mark.parametrize("name", WITH_FLAGS)
def test_contract_on_the_command_line(name, data, tmp_path, capsys):
    """The flags make the very run that the options make. That such a run learns is part of the contract above."""
    (x, y), options, brief = (part[:120] for part in data), WITH_FLAGS[name], {"epochs": 1, "draws": 240}
    file, folder = str(tmp_path / "stripes.npz"), str(tmp_path / "run")
    np.savez(file, x=x, y=y)
    assert main(["train", file, "--out", folder, "--json", *flags(COMMON | brief | options)]) == 0
    run = load(folder, device="cpu")
    check_took_effect(run, options)
    assert json.loads(capsys.readouterr().out)["bound"] == run.certificate.bound
    assert run.certificate == fit(x, y, **COMMON | brief | options).certificate

    assert main(["predict", folder, file, "--seed", "1", "--device", "cpu"]) == 0
    _, *printed = csv.reader(capsys.readouterr().out.splitlines())
    assert [int(label) for (label,) in printed] == run.predict(x, seed=1).tolist()

    assert main(["verify", folder, "--data", file, "--draws", "6000", "--device", "cpu"]) == 0
    assert "Verified" in capsys.readouterr().out


ACTIVATIONS = {"erf": ERF, "sign": SIGN, "leaky_relu": LEAKY_RELU, "abs": leaky_relu(-1), "tanh": TANH}
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)


@pytest.mark.parametrize("name", ["erf", "sign"])
def test_reference_moments(name):
    rows = json.loads((Path(__file__).parents[1] / "reference_values.json").read_text())["gaussian_moments"]
    columns = [[row[key] for key in ("mean", "std", "E_phi", "E_phi2")] for row in rows if row["activation"] == name]
    mean, std, first, second = torch.tensor(columns, dtype=torch.float64).T
    ours, variance = gaussian_moments(name, mean, std)
    torch.testing.assert_close((ours, variance + ours**2), (first, second), atol=1e-15, rtol=0)


@each_activation
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.floats(-1e4, 1e4, width=32), st.floats(0, 1e4, width=32))
def test_variances_are_not_negative_and_gradients_are_finite(activation, mean, std):
    arguments = torch.tensor([mean], requires_grad=True), torch.tensor([std], requires_grad=True)
    first, variance = activation.moments(*arguments)
    assert first.isfinite() and 0 <= variance.item() < math.inf
    assert all(part.isfinite() for part in torch.autograd.grad(first + variance, arguments))


@each_activation
def test_no_noise_gives_the_function_itself(activation):
    mean, std = torch.tensor([[-2.0, 0.0, 0.5]], requires_grad=True), torch.zeros(1, 1, requires_grad=True)
    first, variance = activation.moments(mean, std)
    torch.testing.assert_close(first, activation.function(mean))
    assert not variance.any()
    assert all(part.isfinite().all() for part in torch.autograd.grad((first + variance).sum(), (mean, std)))


@each_activation
def test_runs_on_the_meta_device(activation):
    mean, std = (torch.empty(5, columns, device="meta", requires_grad=True) for columns in (7, 1))
    first, variance = activation.moments(mean, std)
    (first + variance).sum().backward()
    assert first.is_meta and first.shape == variance.shape == mean.grad.shape == (5, 7) and std.grad.shape == (5, 1)


@each_activation
def test_survives_pickling(activation):
    assert pickle.loads(pickle.dumps(activation)) == activation


@pytest.mark.parametrize("exact", [SIN, ERF], ids=["sin", "erf"])
@pytest.mark.parametrize("std", [0.0, 1e-10, 1e-5, 0.1, 1.0, 5.0])
def test_quadrature_matches_exact_moments_and_their_gradients(exact, std):
    def evaluate(activation):
        mean = torch.linspace(-4, 4, 300, dtype=torch.float64, requires_grad=True)  # more than one block
        stds = torch.full_like(mean, std, requires_grad=True)
        first, variance = activation.moments(mean, stds)
        return first, variance, *torch.autograd.grad((first + 2 * variance).sum(), (mean, stds))

    torch.testing.assert_close(evaluate(by_quadrature(exact.function)), evaluate(exact), atol=1e-9, rtol=1e-9)


def test_quadrature_keeps_nothing_large_for_the_backward_pass():
    mean, kept = torch.zeros(50, 120, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        by_quadrature(torch.tanh, nodes=301).moments(mean, torch.ones(50, 1))
    assert 0 < sum(kept) < 20 * mean.numel()


def test_quadrature_leaves_its_arguments_alone_if_the_function_works_in_place():
    mean, std = torch.tensor([-1.0, 0.3]), torch.ones(1)
    found = by_quadrature(torch.nn.ReLU(inplace=True)).moments(mean, std)
    assert mean[0] == -1
    torch.testing.assert_close(found, RELU.moments(mean, std), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "function",
    [math.tanh, torch.sum, torch.log, lambda y: y.softmax(-1), lambda y: y - y.mean(0), lambda y: y > 0],
    ids=["scalar", "sum", "not-finite", "mixes-nodes", "mixes-examples", "boolean"],
)
def test_unfit_functions_are_refused(function):
    with pytest.raises(ValueError, match="an activation must"):
        StochasticNet(3, 4, 2, function)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="nodes"):
        by_quadrature(torch.tanh, nodes=2)
    with pytest.raises(ValueError, match="slope"):
        leaky_relu(math.nan)
    with pytest.raises(ValueError, match="even width"):
        StochasticNet(3, 5, 2, prior="mirrored")
