"""Fitting a shaped posterior: it finds the optimum, leaves the prior alone, and cannot certify noise."""

import math

import pytest
import torch
from scipy.optimize import minimize

from wide_stoch_pac.bounds.binomial import binomial_limit
from wide_stoch_pac.bounds.pac_bayes import complexity
from wide_stoch_pac.certification.samplers import exact_kl, mistakes, sample_certificate, sample_loss
from wide_stoch_pac.network.restoring import prior_agrees
from wide_stoch_pac.network.shaped.net import ShapedNet
from wide_stoch_pac.network.stochastic import StochasticNet
from wide_stoch_pac.training.objectives import CrossEntropy, Objective, invkl
from wide_stoch_pac.training.shaped_fit import HeadProblem, Sample, Shape, update_shape, value_and_gradient
from wide_stoch_pac.training.shaped_trainer import ShapedTrainer, shaped_loss
from wide_stoch_pac.training.trainer import DivergenceError, Trainer

BODIES = {
    "none": {"hidden": "none", "bias": True},
    "frozen": {"hidden": "frozen", "activation": "abs", "direct": 1.0},
    "stochastic": {"prior": "mirrored"},
}


def clusters(rows, classes, inputs=8, apart=4.0):
    """Clusters that share a large offset, which is the kind of direction that shaping removes."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.nn.functional.normalize(torch.randn(classes, inputs, generator=generator)) * apart
    labels = torch.arange(rows) % classes
    return centres[labels] + torch.randn(rows, inputs, generator=generator) + 2, labels


def trained(x, labels, body="none", net_options=None, **options):
    net = ShapedNet(x.shape[1], 20, int(labels.max()) + 1, **BODIES[body] | (net_options or {}))
    return net, list(ShapedTrainer(net, x, labels, **options))


@pytest.mark.parametrize("body, classes", [("none", 2), ("frozen", 4), ("stochastic", 4)])
def test_training_moves_the_posterior_alone_and_reports_the_real_loss(body, classes):
    x, labels = clusters(300, classes)
    net, history = trained(x, labels, body, epochs=4)
    assert prior_agrees(net) and net.prior_digest() == net.provenance.seal.prior
    assert history[-1].kl == pytest.approx(exact_kl(net))
    diagonal = Trainer(StochasticNet(8, 20, classes, prior="mirrored"), x, labels, epochs=40)
    assert history[-1].bound < list(diagonal)[-1].bound
    assert net.head.stds.min() < 0.5 and all(part.kl() > 0 for part in net.weights().values())
    loss, n = sample_loss(net, x, labels, draws=30_000)
    for gaussian in (history[-1].loss, shaped_loss(net, x, labels)):
        assert abs(gaussian - loss) < 5 * math.sqrt(loss / n)


def test_it_reaches_the_optimum_that_scipy_finds_over_dense_covariances():
    x, labels = clusters(400, 2, inputs=4, apart=3.0)
    signed = (x * (2 * labels[:, None] - 1)).double()

    def bound(point):
        mean, factor = point[:4], point[4:].view(4, 4)
        loss = torch.special.ndtr(-(signed @ mean) / (signed @ factor).norm(dim=1)).mean()
        kl = (point.square().sum() - 4) / 2 - factor.slogdet().logabsdet
        return invkl(loss, (kl + complexity(400, 0.025)) / 400)

    start = torch.cat([torch.linalg.lstsq(signed, torch.ones(400).double()).solution, torch.eye(4).flatten()])
    best = minimize(lambda point: [v.numpy() for v in value_and_gradient(bound, torch.tensor(point))], start, jac=True)
    _, history = trained(x, labels, net_options={"bias": False})
    assert history[-1].bound == pytest.approx(best.fun, rel=0.002)


def test_each_richer_shape_gives_a_lower_bound():
    x, labels = clusters(500, 4)
    means, shared, own = (
        trained(x, labels, net_options=o, epochs=6)[1][-1].bound for o in ({"rank": 0}, {"shared": True}, {})
    )
    assert own < shared < means


def test_a_sample_of_the_rows_stands_for_them_all():
    x, labels = clusters(12_000, 3, apart=5.0)
    net, history = trained(x, labels, batch_size=600, epochs=5)
    assert history[-1].loss == pytest.approx(shaped_loss(net, x, labels), rel=0.05)


@pytest.mark.parametrize("classes", [2, 3])
def test_random_labels_are_never_certified(classes):
    """With more features than rows the labels can be learnt by heart, and the true error is that of a guess."""
    for seed in range(2):
        generator = torch.Generator().manual_seed(seed)
        x, labels = torch.randn(40, 120, generator=generator), torch.randint(classes, (40,), generator=generator)
        by_heart = Objective(lambda loss, penalty: loss + 0.03 * penalty)
        for objective in ("invkl", by_heart):
            net, _ = trained(x, labels, objective=objective, epochs=3, seed=seed, net_options={"rank": 40})
            certificate = sample_certificate(net, x, labels, draws=20_000)
            assert certificate.bound >= 1 - 1 / classes
            head, ratio = net.head.realise(torch.randn(net.head.mean.shape, generator=generator))
            errors, c = int(mistakes(net.assemble({"head": head})(x), labels).sum()), max(0, math.ceil(ratio))
            assert binomial_limit(errors, 40, math.log(0.035 / (c + 1) / (c + 2)) - c) >= 1 - 1 / classes
        assert certificate.sampled_loss < 0.1


def test_a_run_that_is_resumed_during_its_opening_is_the_unbroken_one():
    (x, labels), stop = clusters(700, 2), 1
    first, second = (
        ShapedTrainer(ShapedNet(8, 1, 2, hidden="none"), x, labels, epochs=12, batch_size=350) for _ in range(2)
    )
    for epoch in first:
        if epoch.epoch == stop:
            with torch.no_grad():
                for name, value in second.state().items():
                    value.copy_(first.state()[name])
            second.generator.set_state(first.generator.get_state())
            second.history = list(first.history)
    assert list(second) == first.history[stop:]
    assert all(torch.equal(value, second.net.tensors()[name]) for name, value in first.net.tensors().items())


@pytest.mark.parametrize("body", ["none", "stochastic"])
def test_class_weights_protect_a_rare_class(body):
    x, labels = clusters(1600, 2, apart=1.0)
    kept = (labels == 0) | (torch.arange(1600) < 100)
    x, labels, weights = x[kept], labels[kept], torch.tensor([1.0, 16.0])
    plain, _ = trained(x, labels, body, epochs=3)
    weighted, history = trained(x, labels, body, epochs=3, class_weights=weights)
    rare, common = (
        [shaped_loss(net, x[labels == c], labels[labels == c]) for net in (plain, weighted)] for c in (1, 0)
    )
    assert rare[1] < rare[0] / 1.5
    assert shaped_loss(weighted, x, labels, weights) == pytest.approx((rare[1] + common[1]) / 2, rel=1e-5)
    assert history[-1].loss == pytest.approx((rare[1] + common[1]) / 2, rel=0.1)


def test_many_classes_share_a_basis_and_are_all_learnt():
    x, labels = clusters(800, 40, inputs=12, apart=12.0)
    net, history = trained(x, labels, epochs=3)
    assert net.head.directions.shape == (1, 13, 13) and history[-1].bound < 0.8
    assert max(shaped_loss(net, x[labels == c], labels[labels == c]) for c in range(40)) < 0.9


def test_blank_rows_and_the_scale_of_the_features_do_no_harm():
    x, labels = clusters(200, 3)
    x[:5] = 0
    small, large = (trained(x * scale, labels, net_options={"bias": False}, epochs=5)[1] for scale in (1e-6, 1e6))
    assert small[-1].bound == pytest.approx(large[-1].bound, rel=0.01) and small[-1].bound < 0.5


def test_features_that_are_not_finite_stop_training():
    x, labels = clusters(50, 3)
    x[7, 2] = math.nan
    with pytest.raises(DivergenceError):
        trained(x, labels)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_work_of_a_step_runs_on_the_meta_device(classes):
    """Meta tensors have no values, so a read by the host fails, and so does mixing in a CPU tensor."""
    net = ShapedNet(8, 20, classes, rank=4, bias=True).to("meta")
    x, labels = torch.empty(30, 8, device="meta"), torch.empty(30, dtype=torch.int64, device="meta")
    with torch.no_grad():
        sample, shape = Sample(*net.feature_moments(x), labels, x[:, 0]), Shape(net.head.directions, net.head.stds)
        problem = HeadProblem(sample, net.head.mean, net.head.prior_mean, shape)
        slopes = value_and_gradient(lambda point: problem.objective(point, x[0, 0], False), problem.start())
        updated = update_shape(shape, sample.features, x[:, :classes], 0.5)
        found = [*slopes, updated.directions, net.kl(), net(x), *net.gaussian(x), net.draw()(x)]
    assert all(value.is_meta for value in found)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"lr": 2.0}, "lr"),
        ({"batch_size": 0}, "batch_size"),
        ({"class_weights": torch.ones(2)}, "class_weights"),
        ({"class_weights": torch.zeros(3)}, "class_weights"),
        ({"objective": Objective(invkl, CrossEntropy())}, "0-1 loss"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        trained(*clusters(30, 3), **options)
