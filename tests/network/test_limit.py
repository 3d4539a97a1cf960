"""B, its bound, the finite-width correction and the distance moved, against routes that share no code with them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from wide_stoch_pac.network.gaussian_limit import b_bound, estimate_b, finite_width_correction
from wide_stoch_pac.network.lazy_training import lazy_radius, squared_distances
from wide_stoch_pac.network.priors import NormalPrior
from wide_stoch_pac.network.stochastic import StochasticNet

FUNCTIONS = [b_bound, estimate_b, finite_width_correction]
X = torch.tensor([[1.0, -2.0, 0.5], [0.1, 0.3, -0.2]])


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def shaken(width, classes, activation="relu", bias=False, seed=0):
    """A network whose means and stds are all different, with some stds negative."""
    net, generator = StochasticNet(3, width, classes, activation, seed=seed, bias=bias, train_std=True), seeded(seed)
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.7 * torch.randn(parameter.shape, generator=generator)
    return net.requires_grad_(False)


def absolute_moment(phi, mean, std, power):
    def integrand(z):
        return abs(phi(mean + std * z)) ** power * math.exp(-z * z / 2) / math.sqrt(2 * math.pi)

    return integrate.quad(integrand, -10, 10, points=[np.clip(-mean / std, -9, 9)], limit=300)[0]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("name", "phi"), [("relu", lambda y: max(y, 0)), ("sin", math.sin)])
def test_bound_is_the_formula_of_prop_1(name, phi, bias):
    net, x = shaken(5, 3, name, bias), X[0].numpy()
    hidden, outgoing = net.layers[0], net.layers[1].weight
    mean = hidden.weight.mean.numpy() @ x / math.sqrt(3) + (hidden.bias.mean.numpy() if bias else 0)
    variance = hidden.weight.std.numpy() ** 2 @ x**2 / 3 + (hidden.bias.std.numpy() ** 2 if bias else 0)
    laws = list(zip(mean.tolist(), np.sqrt(variance).tolist(), strict=True))
    second, third = (np.array([absolute_moment(phi, *law, power) for law in laws]) for power in (2, 3))
    m, s = outgoing.mean.abs().numpy(), outgoing.std.abs().numpy()
    H, theta = ((2 * s**3 + 8 * m**3) * third).sum() / 5, (second * s.min(0) ** 2).mean()
    assert b_bound(net, X)[0].item() == pytest.approx(math.sqrt(3) * H / theta**1.5, rel=1e-4)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(1e-3, 1)), min_size=2, max_size=4), st.floats(-20, 20))
def test_one_weight_inequality_holds_for_any_law_of_the_node(atoms, m):
    phi, mass = np.array(atoms).T
    mass, z = mass / mass.sum(), np.linspace(-9, 9, 1801)
    left = stats.norm.pdf(z) * 0.01 @ np.abs(z[:, None] * phi + m * (phi - mass @ phi)) ** 3 @ mass
    assert left <= (2 + 8 * abs(m) ** 3) * (mass @ np.abs(phi) ** 3) + 1e-300


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(3, 40), st.integers(2, 5), st.sampled_from(["relu", "sin"]), st.booleans(), st.integers(0, 1000))
def test_b_lies_between_its_floor_and_its_bound(width, classes, activation, bias, seed):
    net = shaken(width, classes, activation, bias, seed)
    value, error = estimate_b(net, X, draws=2000, generator=seeded(seed))
    assert (value + 5 * error >= classes**1.5).all()
    assert (value <= b_bound(net, X)).all()


@pytest.mark.parametrize("classes", [2, 5])
def test_estimate_has_the_known_value_without_outgoing_means(classes):
    """With centred ReLU nodes, B = E|Φ|³/(EΦ²)^(3/2) · E‖ζ‖³, whatever each output's std."""
    net = StochasticNet(3, 50, classes, train_std=True).requires_grad_(False)
    for weights in net.weights().values():
        weights.mean.zero_()
    net.layers[1].weight.std *= torch.arange(1.0, classes + 1)[:, None]
    value, error = estimate_b(net, X, draws=4000, generator=seeded())
    exact = 4 / math.sqrt(math.pi) * stats.chi(classes).moment(3)
    assert ((value - exact).abs() < 4 * error).all() and (error < 0.02 * exact).all()


def test_estimate_matches_whitened_outputs_of_a_network_with_one_node():
    net, draws = shaken(1, 3, "sin"), 200_000
    M, Q = net.gaussian(X[:1])
    cubes = ((net(X[:1].expand(draws, -1), seeded(1)) - M) @ torch.linalg.inv(torch.linalg.cholesky(Q[0])).T).norm(
        dim=1
    ) ** 3
    value, error = estimate_b(net, X[:1], draws=draws, generator=seeded(2))
    assert abs(value.item() - cubes.mean().item()) < 4 * math.sqrt(2) * error.item()
    assert error.item() == pytest.approx(cubes.std().item() / math.sqrt(draws), rel=0.1)


def test_estimate_is_reproducible_and_leaves_the_global_stream_alone():
    net, before = shaken(10, 2), torch.get_rng_state()
    first, second = (estimate_b(net, X, draws=10, generator=seeded())[0] for _ in range(2))
    assert torch.equal(first, second) and torch.equal(before, torch.get_rng_state())


def test_correction_uses_the_proved_constant_unless_told_otherwise():
    net = shaken(100, 16)
    torch.testing.assert_close(finite_width_correction(net, X), 100 * b_bound(net, X) / 10)
    torch.testing.assert_close(finite_width_correction(net, X, kappa=4), 8 * b_bound(net, X) / 10)


def test_shared_and_separate_stds_agree_and_relu_ignores_scale():
    shared, separate = (StochasticNet(3, 30, 4, train_std=flag) for flag in (False, True))
    for x in (X, 1e-15 * X, 1e15 * X, X.double()):
        torch.testing.assert_close(b_bound(shared, x), b_bound(separate, X), rtol=1e-5, atol=0)


def test_gradient_matches_finite_differences():
    net = shaken(6, 2).double()
    assert torch.autograd.gradcheck(lambda x: b_bound(net, x), X.double().requires_grad_())


def test_blank_rows_are_infinite_and_do_not_spoil_the_others():
    net, x = shaken(10, 2), torch.stack([X[0], torch.zeros(3)])
    for result in (b_bound(net, x), finite_width_correction(net, x), *estimate_b(net, x, generator=seeded())):
        assert result[0].isfinite() and result[1] == math.inf


def test_no_rows_give_no_values():
    net = shaken(10, 2)
    assert b_bound(net, X[:0]).shape == estimate_b(net, X[:0])[0].shape == (0,)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_deep_networks_are_refused(function):
    with pytest.raises(ValueError, match="one hidden layer, not 2"):
        function(StochasticNet(3, (5, 5), 2), X)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("x", "message"), [(X[0], "shape"), (X[:, :2], "shape"), (X * math.nan, "not finite")])
def test_bad_inputs_are_refused(function, x, message):
    with pytest.raises(ValueError, match=message):
        function(shaken(5, 2), x)


@pytest.mark.parametrize("kappa", [0, -1, math.nan, math.inf])
def test_bad_kappa_is_refused(kappa):
    with pytest.raises(ValueError, match="kappa"):
        finite_width_correction(shaken(5, 2), X, kappa=kappa)


@pytest.mark.parametrize("draws", [1, 2.5, True])
def test_bad_draws_are_refused(draws):
    with pytest.raises(ValueError, match="draws"):
        estimate_b(shaken(5, 2), X, draws=draws)


def test_each_node_is_charged_for_its_own_weights():
    net = StochasticNet(3, 4, 2, train_std=True).requires_grad_(False)
    incoming, outgoing = net.weights().values()
    incoming.mean[1, 2] += 2
    outgoing.mean[0, 1] -= 1
    outgoing.std[1, 3] = -0.5  # only a std's size matters
    assert squared_distances(net).tolist() == pytest.approx([0, 5, 0, 0.25], abs=1e-5)


@pytest.mark.parametrize("options", [{"width": (4, 4)}, {"width": 4, "bias": True}])
def test_the_distance_is_refused_where_it_is_no_sum_over_nodes(options):
    with pytest.raises(ValueError, match="one hidden layer and no biases"):
        squared_distances(StochasticNet(3, classes=2, **options))


@pytest.mark.parametrize("scale", [1, (0.5, 3)])
def test_lemma_6_is_exact_for_the_means_and_has_room_for_the_stds(scale):
    net = StochasticNet(3, 4, 2, prior=NormalPrior(scale=scale), train_std=True).requires_grad_(False)
    net.layers[1].weight.mean[0, :2] += torch.tensor([3, 4])
    assert lazy_radius(net) == pytest.approx(5, rel=1e-6)
    for part in net.weights().values():
        part.std *= 3 * torch.rand(part.std.shape, generator=seeded())
    assert 5**2 < squared_distances(net).sum() < lazy_radius(net) ** 2
