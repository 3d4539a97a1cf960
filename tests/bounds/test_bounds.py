"""kl, its inverse and the certificate, against arbitrary-precision arithmetic."""

import dataclasses
import decimal
import json
import math
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

from wide_stoch_pac.bounds.certificate import Certificate
from wide_stoch_pac.bounds.pac_bayes import binary_kl, complexity, gaussian_kl, kl_inverse
from wide_stoch_pac.bounds.statements import round_up

REFERENCE = json.loads((Path(__file__).parents[1] / "reference_values.json").read_text())["kl_inverse"]
FIELDS = {"sampled_loss": 0.07, "draws": 150_000, "kl": 3000.0, "m": 60_000}

repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=300)
small = st.floats(-323, 0).map(lambda power: 10**power)
near_zero = st.floats(-17, 0).map(lambda power: 10**power)
rates = st.floats(0, 1) | small | near_zero | near_zero.map(lambda gap: 1 - gap)
budgets = st.floats(0, 50) | small | near_zero | st.floats(min_value=0)


def plain_kl(u, v):
    u, v = mpmath.mpf(u), mpmath.mpf(v)
    return sum(0 if a == 0 else mpmath.inf if b == 0 else a * mpmath.log(a / b) for a, b in ((u, v), (1 - u, 1 - v)))


true_kl = mpmath.workdps(700)(plain_kl)  # enough digits to resolve the square of a subnormal


@mpmath.workdps(40)
def true_inverse(u, c):
    """A value at most 2⁻⁸⁰ below kl⁻¹(u | c)."""
    low, high = mpmath.mpf(u), mpmath.mpf(1)
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if plain_kl(u, middle) <= c else (low, middle)
    return low


@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: f"{case['u']}-{case['c']}")
def test_kl_inverse_reference_values(case):
    excess = Fraction(kl_inverse(case["u"], case["c"])) - Fraction(case["value"])
    assert -Fraction(1, 10**30) <= excess <= Fraction(1, 10**9)  # the reference is rounded to 30 digits


@repeatable
@given(rates, budgets)
@example(5e-324, 5e-324)
@example(5e-324, 0.1)
@example(0.5, 5e-324)
@example(0.5, 1e-24)
@example(1 - 2**-53, 1e-17)
@example(0.0, 745.0)
@example(0.3, math.inf)
@example(1.0, 0.0)
def test_kl_inverse_is_never_below_the_truth_and_within_1e_9(u, c):
    v = kl_inverse(u, c)
    assert u <= v <= 1
    assert v == 1 or true_kl(u, v) >= c
    assert v - 1e-9 <= u or true_kl(u, v - 1e-9) <= c


@repeatable
@given(rates, rates, budgets, budgets)
def test_kl_inverse_is_monotone_to_within_its_last_interval(u1, u2, c1, c2):
    (u1, u2), (c1, c2) = sorted((u1, u2)), sorted((c1, c2))
    assert kl_inverse(u1, c1) <= min(kl_inverse(u2, c1), kl_inverse(u1, c2)) + 2e-15


@repeatable
@given(rates)
def test_kl_inverse_with_no_budget_or_an_infinite_one(u):
    assert kl_inverse(u, 0) == u
    assert kl_inverse(u, math.inf) == 1


@repeatable
@given(rates, rates)
def test_binary_kl(u, v):
    assert binary_kl(u, u) == 0
    assert binary_kl(u, v) == pytest.approx(float(true_kl(u, v)), rel=1e-11, abs=1e-14 * abs(u - v) + 1e-320)


@pytest.mark.parametrize("kind", [np.float32, np.float64, torch.tensor])
def test_scalars_of_any_kind_are_computed_in_float64(kind):
    u, c = kind(0.1), kind(0.3)
    assert kl_inverse(u, c) == kl_inverse(float(u), float(c))
    assert type(binary_kl(u, c)) is float and binary_kl(u, c) == binary_kl(float(u), float(c))


@pytest.mark.parametrize("bad", [math.nan, -1e-300, -math.inf, "0.1", None, 1j])
@pytest.mark.parametrize("function", [kl_inverse, binary_kl])
def test_bad_numbers_are_refused(function, bad):
    for arguments in [(bad, 0.1), (0.1, bad), (1 + 2**-52, 0.1)]:
        with pytest.raises(ValueError, match="must be a number in"):
            function(*arguments)


@repeatable
@given(rates, st.integers(0, 12))
def test_round_up_gives_the_least_decimal_that_is_still_a_bound(bound, digits):
    text = round_up(bound, digits)
    assert float(text) >= bound > Fraction(text) - Fraction(1, 10**digits)
    assert text.replace(".", "").isdigit() and len(text.partition(".")[2]) == digits


def test_round_up_examples():
    assert [round_up(b) for b in (0, 1, 0.1, 0.99991, 5e-324)] == ["0.0000", "1.0000", "0.1000", "1.0000", "0.0001"]
    assert round_up(math.nextafter(0.25, 1)) == "0.2501"
    assert round_up(np.float32(0.1)) == "0.1001"  # which is 0.10000000149…


@pytest.mark.parametrize("arguments", [(math.nan,), (math.inf,), (0.1, -1), (0.1, 2.5)])
def test_round_up_refuses(arguments):
    with pytest.raises(ValueError, match="must be"):
        round_up(*arguments)


def test_the_callers_decimal_context_changes_nothing():
    with decimal.localcontext(decimal.Context(prec=2, rounding=decimal.ROUND_DOWN)):
        assert round_up(0.17734) == "0.1774"
        assert Certificate(**FIELDS).confidence == 0.965


@pytest.mark.parametrize("std_shape", [(), (4,), (3, 1), (3, 4)])
@pytest.mark.parametrize("prior_std_shape", [(), (3, 1), (3, 4)])
@pytest.mark.parametrize("mean_shape", [(3, 4), (4,)])
def test_gaussian_kl_counts_a_shared_std_once_for_each_weight(std_shape, prior_std_shape, mean_shape):
    rng = np.random.default_rng(0)
    shapes = mean_shape, std_shape, (3, 4), prior_std_shape
    mean, std, prior_mean, prior_std = (torch.tensor(rng.uniform(0.2, 3, shape)) for shape in shapes)
    expected = kl_divergence(Normal(mean, std), Normal(prior_mean, prior_std)).sum()
    torch.testing.assert_close(gaussian_kl(mean, std, prior_mean, prior_std), expected)


def test_complexity():
    assert complexity(10_000, 0.02, 3) == pytest.approx(math.log(30_000))
    assert complexity(8, 5e-324, 2**2000) == pytest.approx((1 + 1.5 + 1074 + 2000) * math.log(2))
    for arguments in [(0, 0.1), (8, 0), (8, 1), (8, math.nan), (8, 0.1, 0.5)]:
        with pytest.raises(ValueError, match="need m"):
            complexity(*arguments)


@settings(repeatable, max_examples=15)
@given(
    loss=st.floats(0, 1),
    draws=st.integers(1, 10**9),
    kl=st.floats(0, 1e4),
    m=st.integers(8, 10**7),
    delta=st.floats(1e-9, 0.4),
    delta_prime=st.floats(1e-9, 0.4),
    k=st.integers(1, 2**64),
)
@example(loss=0.0676, draws=150_000, kl=2942.0, m=60_000, delta=0.025, delta_prime=0.01, k=1)
@example(loss=0.2, draws=1000, kl=5.0, m=500, delta=0.1, delta_prime=0.001, k=64)
def test_certificate_is_equation_10(loss, draws, kl, m, delta, delta_prime, k):
    found = Certificate(
        sampled_loss=loss, draws=draws, kl=kl, m=m, delta=delta, delta_prime=delta_prime, prior_candidates=k
    )
    with mpmath.workdps(40):
        inner = true_inverse(loss, mpmath.log(2 / mpmath.mpf(delta_prime)) / draws)
        truth = true_inverse(inner, (kl + mpmath.log(2 * k * mpmath.sqrt(m) / delta)) / m)
    assert truth <= found.bound <= truth + 1e-9


@pytest.mark.parametrize(
    "worse",
    [
        {"sampled_loss": 0.08},
        {"draws": 1000},
        {"kl": 3001},
        {"m": 59_999},
        {"delta": 0.02},
        {"delta_prime": 0.005},
        {"prior_candidates": 2},
    ],
)
def test_every_field_is_charged(worse):
    base = Certificate(**FIELDS)
    assert dataclasses.replace(base, **worse).bound > base.bound


def test_certificate_holds_plain_numbers():
    given = {"sampled_loss": np.float32(0.07), "draws": np.int64(1000), "kl": np.float32(3000.1), "m": np.int32(60_000)}
    found, plain = Certificate(**given), Certificate(**{name: value.item() for name, value in given.items()})
    assert json.loads(json.dumps(dataclasses.asdict(found))) == dataclasses.asdict(plain)


def test_the_bound_cannot_be_set():
    with pytest.raises(TypeError):
        Certificate(bound=0.01, **FIELDS)
    with pytest.raises(dataclasses.FrozenInstanceError):
        Certificate(**FIELDS).bound = 0.01


BAD_FIELDS = {
    "sampled_loss": [-0.1, 1.1, math.nan, "0.1"],
    "draws": [0, 1.5, True, None],
    "kl": [-1, math.nan, math.inf, "3", 10**400],
    "m": [7, 100.0],
    "delta": [0, 1, math.nan, 0.995, "0.1"],
    "delta_prime": [0, 1, math.nan, 0.98],
    "prior_candidates": [0, 0.5],
}


@pytest.mark.parametrize("name", BAD_FIELDS)
def test_certificate_refuses_bad_fields(name):
    for value in BAD_FIELDS[name]:
        with pytest.raises(ValueError, match=name):
            Certificate(**FIELDS | {name: value})


def test_bounds_need_neither_torch_nor_numpy():
    code = "import sys, wide_stoch_pac.bounds.pac_bayes; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "[]"
