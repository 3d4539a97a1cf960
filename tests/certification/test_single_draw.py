"""The draw, its density ratio and its count."""

import copy
import hashlib
import math
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.stats import norm
from torch import nn

from wide_stoch_pac.bounds.statements import Tally
from wide_stoch_pac.certification.counting import evaluate_network, tally_agrees, with_allowance
from wide_stoch_pac.certification.single_draw import certify_best_draw, draw_faults, redraw
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.network.model import Elementwise
from wide_stoch_pac.network.restoring import restore
from wide_stoch_pac.network.shaped.net import ShapedNet
from wide_stoch_pac.network.stochastic import StochasticNet
from wide_stoch_pac.training.trainer import Trainer

X, LABELS = map(torch.as_tensor, toy_clusters(600))


@pytest.fixture(scope="module")
def trained():
    net = StochasticNet(4, 30, 3, bias=True, train_std=True)
    list(Trainer(net, X, LABELS, epochs=15))
    return net


@pytest.fixture
def net(trained):
    return copy.deepcopy(trained)


def by_numpy(net, networks, draw):
    """The documented recipe, with SciPy's densities."""
    tensors, digest = {name: value.numpy() for name, value in net.tensors().items()}, hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}:{','.join(map(str, tensors[name].shape))}:".encode() + tensors[name].tobytes())
    seed = hashlib.sha256(f"network:{digest.hexdigest()}:{networks}:{draw}".encode()).digest()
    stream, values, noises, rho = np.random.RandomState(np.frombuffer(seed, "<u4")), {}, {}, 0.0
    for name in sorted(net.weights()):
        q, p = ([tensors[f"{law}.{name}.{r}"].astype(float) for r in ("mean", "std")] for law in ("posterior", "prior"))
        noises[name] = stream.standard_normal(q[0].shape)
        values[name] = q[0] + q[1] * noises[name]
        rho += (norm.logpdf(values[name], *q) - norm.logpdf(values[name], *p)).sum()
    return values, noises, rho


def test_numpy_alone_repeats_the_draw_its_ratio_and_its_count(net):
    winner = certify_best_draw(net, X, LABELS, per_class=True, classes=("a", "b", "c"))
    claim = winner.certificate
    w, _, rho = by_numpy(net, 16, claim.draw)
    assert claim.log_ratio == pytest.approx(rho, abs=1e-8) and list(claim.class_bounds) == ["a", "b", "c"]
    assert np.array_equal(winner.network[0].weight, (w["0"] / 2).astype("f4"))
    scores = np.maximum(X.numpy() @ w["0"].T / 2 + w["0.bias"], 0) @ w["1"].T / math.sqrt(30) + w["1.bias"]
    confusion = np.zeros((3, 3), int)
    np.add.at(confusion, (LABELS.numpy(), scores.argmax(1)), 1)
    assert np.array_equal(winner.confusion, confusion) and 0 <= claim.errors - (600 - confusion.trace()) <= 1
    assert claim.tally.predictions == tuple(confusion.sum(1))


def test_the_ratio_averages_to_the_kl(net):
    claim = certify_best_draw(net, X, LABELS, networks=1).certificate
    ratios = np.array([redraw(net, replace(claim, networks=300, draw=j))[1] for j in range(300)])
    assert abs(ratios.mean() - net.kl().item()) < 4 * ratios.std() / math.sqrt(300)


def test_the_draw_survives_saving_and_ignores_precision_and_global_seeds(net):
    winner = certify_best_draw(net, X, LABELS)
    saved = safetensors.torch.load(safetensors.torch.save(net.tensors()))
    torch.manual_seed(5)
    loaded = restore(net.architecture(), saved, net.activation, net.provenance.recipe)
    assert certify_best_draw(loaded, X, LABELS).certificate == winner.certificate
    assert certify_best_draw(net.double(), X.double(), LABELS).certificate == winner.certificate
    assert net.layers[0].weight.mean.dtype == torch.float64, "the caller's network was changed"


def exact_claims(net, claim, x, labels):
    for draw in range(claim.networks):
        network, rho = redraw(net, replace(claim, draw=draw))
        yield replace(claim, draw=draw, log_ratio=rho, tally=evaluate_network(network, x, labels).tally())


def test_the_lowest_bound_wins(net):
    claim = certify_best_draw(net, X, LABELS).certificate
    assert claim.bound == min(other.bound for other in exact_claims(net, claim, X, LABELS))


def test_class_weights_choose_the_winner(net):
    for index, weights in enumerate(np.eye(3)):
        claim = certify_best_draw(net, X, LABELS, per_class=True, class_weights=weights).certificate
        assert claim.ceilings[index] == min(other.ceilings[index] for other in exact_claims(net, claim, X, LABELS))
    with pytest.raises(ValueError, match="class_weights"):
        certify_best_draw(net, X, LABELS, class_weights=[1, math.nan, 1])


def test_screening_finds_a_good_draw_on_sorted_rows_and_counts_them_all(net):
    x, labels = map(torch.as_tensor, toy_clusters(20_000, seed=1))
    x, labels = x[labels.argsort()], labels.sort().values
    claim = certify_best_draw(net, x, labels).certificate
    others = list(exact_claims(net, claim, x, labels))
    assert claim == others[claim.draw] and claim.bound <= sorted(other.bound for other in others)[2]


def test_a_good_prior_wins_without_noise_and_a_bad_one_loses(net):
    assert certify_best_draw(net, X, LABELS, prior_competes=True).certificate.argument == "posterior"
    law = {name: (part.mean.detach(), part.std.detach().abs()) for name, part in net.weights().items()}
    learnt = StochasticNet(4, 30, 3, prior=lambda *_: law, bias=True)
    x, labels = map(torch.as_tensor, toy_clusters(600, seed=1))
    winner = certify_best_draw(learnt, x, labels, prior_competes=True)
    assert (winner.certificate.argument, winner.certificate.log_ratio) == ("prior", 0)
    assert torch.equal(winner.network[0].weight, law["0"][0] / 2)
    assert not draw_faults(learnt, winner.certificate, winner.network.state_dict())
    assert draw_faults(net, winner.certificate, winner.network.state_dict())


def test_a_posterior_steered_against_its_noise_is_refused(net):
    honest = certify_best_draw(net, X, LABELS)
    _, noises, _ = by_numpy(net, 16, honest.certificate.draw)
    rho = 0.0
    for name, part in net.weights().items():
        noise = torch.from_numpy(noises[name])
        part.mean.data -= (part.std.detach().abs() * noise).float()
        rho += part.realise(noise)[1]
    assert rho < honest.certificate.log_ratio - 20, "steering would have paid"
    assert draw_faults(net, replace(honest.certificate, log_ratio=rho))


def test_edits_are_found_and_a_last_digit_is_not(net):
    winner = certify_best_draw(net, X, LABELS)
    claim, weights = winner.certificate, winner.network.state_dict()
    assert not draw_faults(net, claim, weights | {"0.weight": weights["0.weight"].nextafter(torch.tensor(9.0))})
    for edited in (weights["0.weight"] * 1.00001, weights["0.weight"].T, weights["0.weight"] * math.nan):
        assert draw_faults(net, claim, weights | {"0.weight": edited})
    assert draw_faults(net, claim, {"0.weight": weights["0.weight"]})
    assert draw_faults(net, replace(claim, log_ratio=claim.log_ratio - 0.01))
    assert draw_faults(net, replace(claim, networks=claim.draw + 1 if claim.draw < 15 else 17), weights)


def test_an_edited_count_is_found(net):
    labels = torch.where(torch.arange(600) < 30, (LABELS + 1) % 3, LABELS)
    winner = certify_best_draw(net, X, labels)
    tally, (a, b, c), rows = winner.certificate.tally, *vars(winner.certificate.tally).values()
    assert tally_agrees(evaluate_network(winner.network, X * (1 + 1e-7), labels), tally)
    for edited in ((a - 1, b, c), (a - 1, b + 1, c)):
        assert not tally_agrees(evaluate_network(winner.network, X, labels), Tally(edited, rows))
    assert not tally_agrees(evaluate_network(winner.network, X[1:], labels[1:]), tally)


@pytest.mark.parametrize(("role", "value"), [("std", 0.0), ("std", math.inf), ("mean", math.nan)])
def test_a_degenerate_posterior_is_never_certified(net, role, value):
    getattr(net.layers[0].weight, role).data[0, 0] = value
    with pytest.raises(ValueError, match="density ratio"):
        certify_best_draw(net, X, LABELS)
    assert certify_best_draw(net, X, LABELS, prior_competes=True).certificate.argument == "prior"


def test_a_layer_with_next_to_no_noise_cannot_lower_the_ratio():
    rng = np.random.RandomState(0)
    law = {"0": (rng.normal(size=(6, 4)), 1e-20), "1": (rng.normal(size=(3, 6)), 1.0)}
    claim = certify_best_draw(StochasticNet(4, 6, 3, prior=lambda *_: law), X, LABELS).certificate
    assert abs(claim.log_ratio) < 1e-9


def dense(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows, dtype=torch.float32)
    return layer


@pytest.mark.parametrize("activation", [nn.ReLU(), Elementwise(torch.sign), Elementwise(torch.tanh)])
def test_what_float32_could_get_wrong_is_a_mistake(activation):
    network = nn.Sequential(dense([2, 2, -2], [0, -2, 0]), activation, dense([1, 0], [0, 1]))
    doubtful = [[0, 0, 0], [1e8, 1, 1e8], [math.nan, 1, 0], [math.inf, 1, 0], [3e38, 3e38, 0], [0, 1e-44, 0]]
    evaluation = evaluate_network(network, torch.tensor([[0, 1, 0], *doubtful]), torch.zeros(7, dtype=torch.long))
    assert (evaluation.clearance > 1).tolist() == [True] + [False] * 6


def test_a_row_at_the_edge_of_the_margin_may_be_counted_either_way():
    evaluation = evaluate_network(
        nn.Sequential(dense([1, 0], [0, 1])), torch.tensor([[1 + 5.3e-5, 1.0]]), torch.tensor([0])
    )
    assert evaluation.clearance.item() == pytest.approx(1, abs=0.02)
    assert all(tally_agrees(evaluation, Tally((k, 0), (1, 0))) for k in (0, 1))


def test_a_module_without_a_rule_is_refused():
    with pytest.raises(TypeError, match="LayerNorm"):
        evaluate_network(nn.Sequential(nn.LayerNorm(4)), X, LABELS)


@pytest.mark.parametrize("activation", ["relu", "sign", "sin", "erf"])
@pytest.mark.parametrize("offset", [0.0, 1e4])
def test_the_allowance_covers_the_crudest_float32_sums(activation, offset):
    """One term at a time is the least accurate order. All-positive weights let its errors build up."""
    net, generator = StochasticNet(2000, (40, 40), 3, activation, bias=True), torch.Generator().manual_seed(0)
    values = {name: part.sample(generator).detach() for name, part in net.weights().items()}
    values["0"][:20].abs_()
    network, x = net.assemble(values), offset + torch.rand(30, 2000, generator=generator)
    crude = x
    for stage in network:
        if isinstance(stage, nn.Linear):
            terms = crude.numpy()[:, None] * stage.weight.numpy()
            crude = torch.from_numpy(terms.cumsum(-1, dtype="f4")[..., -1]) + stage.bias
        else:
            crude = stage(crude)
    scores, allowance = with_allowance(network.double(), x.double(), torch.zeros(()))
    assert ((crude - scores).abs() <= allowance).all()


@pytest.mark.parametrize(("hidden", "direct"), [("none", 0.0), ("frozen", 0.0), ("frozen", 0.5), ("stochastic", 0.0)])
def test_a_shaped_posterior_is_drawn_counted_and_checked(hidden, direct):
    net = ShapedNet(4, 20, 3, hidden=hidden, direct=direct, rank=2, bias=True)
    winner = certify_best_draw(net, X, LABELS)
    claim = winner.certificate
    assert claim.bound == min(other.bound for other in exact_claims(net, claim, X, LABELS))
    assert 0 <= claim.errors - (winner.network(X).argmax(1) != LABELS).sum() <= 1
    assert claim.log_ratio == pytest.approx(0, abs=1e-9), "an untrained posterior is its prior"
    loaded = restore(net.architecture(), net.tensors(), net.activation, net.provenance.recipe)
    assert not draw_faults(loaded, claim, winner.network.state_dict())
