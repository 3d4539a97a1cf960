"""The shaped posterior's law: what is charged is what is drawn."""

import copy
import math
import pickle
from dataclasses import replace

import pytest
import torch
from torch.distributions import MultivariateNormal, kl_divergence
from torch.nn.functional import normalize

from wide_stoch_pac.certification.samplers import exact_kl, sample_loss
from wide_stoch_pac.network.provenance import Recipe
from wide_stoch_pac.network.restoring import prior_agrees, restore
from wide_stoch_pac.network.shaped.net import ShapedNet
from wide_stoch_pac.network.shaped.weights import ShapedWeights, choose_rank, count_bases
from wide_stoch_pac.network.stochastic import StochasticNet
from wide_stoch_pac.network.weights import GaussianWeights

SHAPES = {"own bases": (3, False), "shared basis": (4, True), "contrast": (2, None)}
BODIES = {
    "none": {"hidden": "none"},
    "none with a bias": {"hidden": "none", "bias": True},
    "frozen": {"hidden": "frozen", "activation": "abs", "direct": 0.5, "bias": True},
    "stochastic": {"bias": True, "train_std": True},
}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def bend(weights, generator):
    """Move the means, and give the factor directions that are neither orthogonal nor of unit length."""
    weights.requires_grad_(False)
    weights.mean += 0.5 * torch.randn(weights.mean.shape, generator=generator)
    weights.directions += 0.9 * normalize(torch.randn(weights.directions.shape, generator=generator), dim=2)
    weights.stds *= torch.tensor([0.2, 2.5]) + 0.2 * torch.rand(weights.stds.shape, generator=generator)
    return weights


def bent_weights(classes, shared):
    generator = seeded()
    return bend(ShapedWeights(torch.randn(classes, 5, generator=generator), 0.3, 2, shared), generator)


def bent_net(body, classes=3, shared=None):
    net = ShapedNet(4, 6, classes, rank=2, shared=shared, seed=3, **BODIES[body]).requires_grad_(False)
    bend(net.head, seeded())
    return net


def dense_laws(weights):
    """The posterior and the prior of the flattened matrix, from the factor written out in full."""
    (classes, width), std = weights.mean.shape, weights.prior_std.double()
    directions, eye = weights.directions.double(), torch.eye(width, dtype=torch.float64)
    factors = eye + directions.mT @ torch.diag_embed(weights.stds.double() - 1) @ directions
    if classes == 2:
        both = torch.full((2, 2), 0.5, dtype=torch.float64)
        factor = torch.kron(both, eye) + torch.kron(torch.eye(2) - both, factors[0])
    else:
        factor = torch.block_diag(*factors)
    prior = MultivariateNormal(weights.prior_mean.double().flatten(), std**2 * torch.eye(classes * width).double())
    return MultivariateNormal(weights.mean.double().flatten(), std**2 * factor @ factor.T), prior


def assert_centred(gaps):
    """The mean over the first axis is zero, within five standard errors."""
    assert (gaps.mean(0).abs() <= 5 * gaps.std(0) / math.sqrt(len(gaps))).all()


def assert_moments(draws, mean, covariance):
    apart = (draws - mean).double()
    assert_centred(apart)
    assert_centred(apart[..., :, None] * apart[..., None, :] - covariance)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_kl_and_the_density_ratio_are_those_of_the_dense_law(shape):
    weights = bent_weights(*SHAPES[shape])
    posterior, prior = dense_laws(weights)
    assert weights.kl(torch.float64).item() == pytest.approx(kl_divergence(posterior, prior).item(), rel=1e-11)
    values, log_ratio = weights.realise(torch.randn(weights.mean.shape, generator=seeded(1)))
    expected = posterior.log_prob(values.flatten()) - prior.log_prob(values.flatten())
    assert values.dtype == torch.float64 and log_ratio == pytest.approx(expected.item(), rel=1e-10)


@pytest.mark.parametrize("shape", SHAPES)
def test_both_ways_to_draw_follow_the_dense_law(shape):
    weights, generator = bent_weights(*SHAPES[shape]), seeded(2)
    posterior, _ = dense_laws(weights)
    draws = torch.stack([weights.sample(generator).flatten() for _ in range(1500)])
    assert_moments(draws, posterior.mean, posterior.covariance_matrix)
    realised, _ = weights.realise(torch.randn(weights.mean.shape, generator=seeded(2)))
    torch.testing.assert_close(realised.flatten().float(), draws[0])


@pytest.mark.parametrize("kind", [GaussianWeights, ShapedWeights])
def test_a_tiny_prior_std_does_not_round_the_density_ratio_down(kind):
    assert abs(kind(torch.ones(3, 50), 1e-20).realise(torch.randn(3, 50, generator=seeded()))[1]) < 1e-9


@pytest.mark.parametrize(
    "body, classes, shared",
    [
        ("none", 2, None),
        ("none with a bias", 4, True),
        ("frozen", 3, False),
        *(("stochastic", *s) for s in SHAPES.values()),
    ],
)
def test_the_moments_are_those_of_whole_weight_draws_and_of_fresh_ones(body, classes, shared):
    net, generator = bent_net(body, classes, shared), seeded(4)
    x = torch.randn(2, 4, generator=generator)
    M, Q = net.gaussian(x)
    assert_moments(torch.stack([net.draw(generator)(x) for _ in range(300)]), M, Q)
    assert_moments(net(x.repeat(30_000, 1), generator).view(-1, 2, classes), M, Q)


@pytest.mark.parametrize("classes, shared", SHAPES.values())
@pytest.mark.parametrize("body", BODIES)
def test_the_certificate_samples_the_loss_of_the_dense_law(body, classes, shared):
    """The reference draws the head from torch.distributions, so it shares no arithmetic with the sampler."""
    net, generator, draws = bent_net(body, classes, shared), seeded(5), 40_000
    x = torch.randn(1, 4, generator=generator)
    if net.layers:
        features = net.layers[0](x.expand(draws, -1), generator).relu()
    else:
        features = net.draw(generator)[: net.fixed_stages()](x).expand(draws, -1)
    features = torch.cat([features, torch.ones(draws, int(net.has_bias))], 1).double()
    posterior, _ = dense_laws(net.head)
    noise = torch.randn(draws, net.head.mean.numel(), generator=generator).double()
    heads = (posterior.mean + noise @ posterior.scale_tril.T).view(draws, classes, -1)
    winners = (heads @ features[:, :, None])[:, :, 0].argmax(1)
    for label in range(classes):
        expected = (winners != label).double().mean().item()
        loss, n = sample_loss(net, x, torch.tensor([label]), draws=draws)
        assert abs(loss - expected) <= 5 * math.sqrt(2 * expected * (1 - expected) / n) + 5 / n


def test_the_sampled_std_survives_a_direction_that_is_almost_shut():
    net = ShapedNet(300, 1, 3, hidden="none", rank=1).requires_grad_(False)
    x = torch.randn(1, 300, generator=seeded())
    net.head.directions += normalize(x)
    net.head.stds.fill_(2e-4)
    P, change = net.head.directions[0].double(), net.head.stds[0].double() - 1
    expected = (x.double() + x.double() @ P.T * change @ P).norm() / math.sqrt(300)
    assert net.laws()[0](x)[1][0, 0].item() == pytest.approx(expected.item(), rel=1e-5)


def rebuilt(net, tensors=None, **changes):
    return restore(
        replace(net.architecture(), **changes), net.tensors() | (tensors or {}), net.activation, net.provenance.recipe
    )


@pytest.mark.parametrize("classes, shared", SHAPES.values())
@pytest.mark.parametrize("body", BODIES)
def test_a_network_survives_being_stored_copied_and_pickled(body, classes, shared):
    net, x = bent_net(body, classes, shared), torch.randn(5, 4, generator=seeded())
    loaded = ShapedNet(4, 6, classes, rank=2, shared=shared, **BODIES[body])
    loaded.load_state_dict(net.state_dict())
    for twin in (rebuilt(net), copy.deepcopy(net), pickle.loads(pickle.dumps(net)), loaded):
        assert twin.provenance == net.provenance and twin.architecture() == net.architecture() and prior_agrees(twin)
        assert exact_kl(twin) == exact_kl(net) and torch.equal(twin(x, seeded()), net(x, seeded()))


TWICE = torch.eye(4)[0].expand(3, 2, 4)


@pytest.mark.parametrize(
    "directions, stds",
    [(TWICE, 0.5), (TWICE, 0.50001), (TWICE, 0.1), (0 * TWICE, 0.0), (0 * TWICE, -1.0), (1e6 * TWICE, [0.5, 1.5])],
    ids=["singular", "nearly singular", "indefinite", "zero std", "negative std", "huge terms that cancel"],
)
def test_an_unsound_factor_is_refused_everywhere(directions, stds):
    net = bent_net("none")
    net.head.directions.copy_(directions)
    net.head.stds.copy_(torch.tensor(stds))
    for use in (rebuilt, exact_kl, lambda net: net.head.realise(torch.zeros(3, 4))):
        with pytest.raises(ValueError, match=r"singular|not finite"):
            use(net)


@pytest.mark.parametrize(
    "tensors, changes",
    [
        ({"posterior.head.stds": torch.ones(1, 2)}, {}),
        ({"posterior.head.directions": torch.zeros(2, 2, 11)}, {}),
        ({"posterior.head.directions": torch.zeros(2, 11)}, {}),
        ({"posterior.head.mean": torch.zeros(1, 11)}, {}),
        ({"posterior.head.stds": torch.full((3, 2), math.nan)}, {}),
        ({"prior.head.std": torch.ones(11)}, {}),
        ({"prior.frozen.weight": torch.zeros(6, 5)}, {}),
        ({"posterior.extra": torch.zeros(1)}, {}),
        ({}, {"direct": 0.0}),
        ({}, {"direct": -0.5}),
        ({}, {"bias": False}),
        ({}, {"hidden": "none"}),
        ({}, {"posterior": "diagonal"}),
        ({}, {"posterior": "round"}),
    ],
)
def test_tensors_that_do_not_fit_their_description_are_refused(tensors, changes):
    with pytest.raises(ValueError):
        rebuilt(bent_net("frozen"), tensors, **changes)


@pytest.mark.parametrize("body", BODIES)
def test_any_change_to_the_prior_is_found(body):
    net = bent_net(body)
    for name, value in net.tensors().items():
        if name.startswith("prior."):
            moved = rebuilt(net, {name: value + 0.001})
            assert prior_agrees(moved) is False and moved.prior_digest() != net.prior_digest(), name


@pytest.mark.parametrize("width", [6, (5, 6)])
def test_a_network_made_from_a_prior_has_its_law_and_its_past(width):
    paper, x = StochasticNet(4, width, 3, bias=True, seed=2), torch.randn(5, 4, generator=seeded())
    paper.seal(replace(paper.provenance, recipe=Recipe("learnt")))
    paper.seen, paper.prior_candidates = torch.tensor([3, 9]), 12
    with torch.no_grad():
        expected = paper.gaussian(x, seeded())
        paper.layers[0].weight.mean += 1  # the posterior, which must be left behind
    net = ShapedNet.from_prior(paper)
    torch.testing.assert_close(net.gaussian(x, seeded()), expected)
    assert exact_kl(net) == 0 and (net.seen.tolist(), net.prior_candidates) == ([3, 9], 12)
    assert net.recipe == {"name": "learnt"} and net.provenance.seal.prior == net.prior_digest()
    paper.layers[0].weight.prior_mean += 1
    with pytest.raises(ValueError, match="has changed"):
        ShapedNet.from_prior(paper)


@pytest.mark.parametrize("classes", [2, 10, 32, 33, 1000])
@pytest.mark.parametrize("features", [3, 4000, 200_000])
def test_the_directions_never_take_more_than_32_megabytes(classes, features):
    bases = count_bases(classes)
    assert 0 < 4 * choose_rank(classes, features, bases) * features * bases <= 2**25


@pytest.mark.parametrize(
    "options, message",
    [
        ({"hidden": "warm"}, "unknown hidden"),
        ({"direct": 1.0}, "needs hidden='frozen'"),
        ({"hidden": "frozen", "direct": math.nan}, "direct must be"),
        ({"hidden": "frozen", "width": (4, 4)}, "one hidden layer"),
        ({"hidden": "none", "train_std": True}, "train_std"),
        ({"hidden": "none", "classes": 1}, "classes"),
        ({"rank": -1}, "rank"),
        ({"hidden": "none", "inputs": 5000, "rank": 5000}, "would fit"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ShapedNet(**{"inputs": 3, "width": 4, "classes": 3} | options)
