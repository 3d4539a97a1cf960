"""The moments of an activation, against stored and arbitrary-precision values."""

import json
import math
from pathlib import Path

import mpmath
import pytest
import torch

from wide_stoch_pac.network.activations import gaussian_moments, third_moment
from wide_stoch_pac.network.moments import RELU, SIN, Activation, normal_cdf, safe_sqrt, standard_score

REFERENCE = json.loads((Path(__file__).parents[1] / "reference_values.json").read_text())["gaussian_moments"]
CLOSED_FORMS = [case for case in REFERENCE if case["activation"] in ("relu", "sin")]
DTYPES = [torch.float32, torch.float64]


def label(case):
    return f"{case['activation']}({case['mean']},{case['std']})"


def arguments(case, dtype):
    return torch.tensor(case["mean"], dtype=dtype), torch.tensor(case["std"], dtype=dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-10)])
@pytest.mark.parametrize("case", CLOSED_FORMS, ids=label)
def test_reference_values(case, dtype, tolerance):
    """In float32, rounding the inputs alone moves a tail moment by about t² units in the last place."""
    first, variance = gaussian_moments(case["activation"], *arguments(case, dtype))
    assert first.dtype == variance.dtype == dtype
    assert first.item() == pytest.approx(case["E_phi"], rel=tolerance, abs=1e-34)
    assert variance.item() + first.item() ** 2 == pytest.approx(case["E_phi2"], rel=tolerance, abs=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-9)])
@pytest.mark.parametrize("case", REFERENCE, ids=label)
def test_third_moment_reference_values(case, dtype, tolerance):
    name = case["activation"]
    found = third_moment(name if case in CLOSED_FORMS else getattr(torch, name), *arguments(case, dtype))
    assert found.dtype == dtype
    assert found.item() == pytest.approx(case["E_abs_phi3"], rel=tolerance, abs=0)


@mpmath.workdps(100)
def precise(name, b, a):
    b, a = mpmath.mpf(b), mpmath.mpf(a)
    if name == "sin":
        first, second = mpmath.exp(-a * a / 2) * mpmath.sin(b), (1 - mpmath.exp(-2 * a * a) * mpmath.cos(2 * b)) / 2
    else:
        density, mass = mpmath.npdf(b / a), mpmath.ncdf(b / a)
        first, second = a * density + b * mass, a * b * density + (a * a + b * b) * mass
    return float(first), float(second - first**2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-7), (torch.float64, 1e-9)])
@pytest.mark.parametrize("name", ["relu", "sin"])
@pytest.mark.parametrize("std", [1e-6, 1e-2, 1, 30])
@pytest.mark.parametrize("t", [-12, -8, -5, -1, 0, 1e-3, 3, 39, 41, 1e4, 1e7])
def test_mean_and_variance_keep_their_digits_in_both_tails(name, t, std, dtype, tolerance):
    b, a = torch.tensor([t * std, std], dtype=dtype)
    found = [part.item() for part in gaussian_moments(name, b, a)]
    assert found == pytest.approx(precise(name, b.item(), a.item()), rel=tolerance, abs=torch.finfo(dtype).tiny)


@pytest.mark.parametrize("activation", [RELU, SIN], ids=["relu", "sin"])
def test_the_networks_float32_moments_are_accurate_on_the_scale_of_the_noise(activation):
    b, a = torch.linspace(-60, 60, 4801), torch.tensor([[1e-3], [1.0], [5.0]])
    first, variance = activation.moments(b, a)
    true_first, true_variance = activation.moments(b.double(), a.double())
    assert (variance >= 0).all()
    assert ((first - true_first).abs() <= 1e-6 * (a + true_first.abs())).all()
    assert ((variance - true_variance).abs() <= 1e-6 * a * a).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [RELU, SIN], ids=["relu", "sin"])
@pytest.mark.parametrize("variance", [0, 1e-44, 1e-38, 1e-20, 1e-310])
def test_vanishing_variance_has_finite_gradients(activation, variance, dtype):
    b = torch.tensor([-1e6, -1, -1e-20, 0, 1e-25, 1e-19, 1, 1e6], dtype=dtype, requires_grad=True)
    v = torch.full_like(b, variance, requires_grad=True)
    first, spread = activation.moments(b, safe_sqrt(v))
    torch.testing.assert_close(first, activation.function(b), rtol=1e-6, atol=1e-9)
    assert ((spread >= 0) & (spread <= 2 * v)).all()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad((first + spread).sum(), (b, v)))


@pytest.mark.parametrize("name", ["relu", "sin"])
def test_gradients_match_finite_differences(name):
    b = torch.tensor([-3, -0.4, 0, 0.4, 3, 100], dtype=torch.float64, requires_grad=True)
    a = torch.tensor([[0.3], [2.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda b, a: (*gaussian_moments(name, b, a), third_moment(name, b, a)), (b, a))


def test_third_moment_by_quadrature_is_differentiable():
    b, a = (torch.tensor(values, dtype=torch.float64, requires_grad=True) for values in ([-1, 0, 2], [0.5, 1, 3]))
    assert torch.autograd.gradcheck(lambda b, a: third_moment(torch.tanh, b, a), (b, a))


@pytest.mark.parametrize("function", [torch.relu, torch.sin, torch.tanh])
def test_third_moment_without_noise(function):
    b = torch.linspace(-4, 4, 17, dtype=torch.float64)
    torch.testing.assert_close(third_moment(function, b, 0.0), function(b).abs() ** 3, rtol=1e-12, atol=2e-10)


def test_third_moment_by_quadrature_follows_a_sharp_bend():
    with mpmath.workdps(20):
        lost = 2 * mpmath.quad(lambda y: (1 - mpmath.tanh(y) ** 3) * mpmath.npdf(y, 0, 100), [0, 1, 5, 40])
    found = third_moment(torch.tanh, torch.zeros((), dtype=torch.float64), 100)
    assert found.item() == pytest.approx(1 - float(lost), abs=1e-8)


def test_an_activation_of_ones_own():
    identity = Activation(lambda y: y, lambda mean, std: (mean, std * std))
    assert [part.item() for part in gaussian_moments(identity, 2.0, 3.0)] == [2, 9]
    assert third_moment(identity, 0.0, 1.0).item() == pytest.approx(2 * math.sqrt(2 / math.pi))


def test_shapes_and_dtypes():
    first, variance = gaussian_moments("relu", torch.arange(3), torch.ones(2, 1, dtype=torch.int64))
    assert first.shape == variance.shape == (2, 3) and first.dtype == torch.float32
    assert third_moment(torch.tanh, torch.zeros(2, 3), 1).shape == (2, 3)
    assert third_moment("sin", torch.zeros(0, 3), 1).shape == (0, 3)


def test_a_python_float_is_not_rounded_to_float32():
    first, _ = gaussian_moments("relu", torch.zeros(1, dtype=torch.float64), 0.1)
    assert first.item() == pytest.approx(0.1 / math.sqrt(2 * math.pi), rel=1e-15, abs=0)


@pytest.mark.parametrize("name", ["relu", "sin"])
@pytest.mark.parametrize(("mean", "std"), [(math.nan, 1.0), (1.0, math.nan), (-1.0, math.nan)])
def test_nan_is_never_hidden(name, mean, std):
    assert all(part.isnan() for part in (*gaussian_moments(name, mean, std), third_moment(name, mean, std)))
    assert standard_score(torch.tensor(mean), torch.tensor(std)).isnan()
    assert safe_sqrt(torch.tensor(math.nan)).isnan()


def test_normal_cdf_in_the_left_tail():
    for t in (-30, -10, -1):
        found = normal_cdf(torch.tensor(t, dtype=torch.float64)).item()
        assert found == pytest.approx(float(mpmath.ncdf(t)), rel=1e-12, abs=0)


@pytest.mark.parametrize("function", [gaussian_moments, third_moment])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (("rleu", 0.0, 1.0), "unknown activation 'rleu'; choose from relu"),
        ((3, 0.0, 1.0), "activation must be"),
        (("relu", 0.0, -1.0), "std must not be negative"),
        (("relu", torch.zeros(2), torch.ones(3)), "must broadcast"),
    ],
)
def test_bad_arguments(function, bad, message):
    with pytest.raises(ValueError, match=message):
        function(*bad)
