"""Each inequality against exact arithmetic, and against the chance of failure that it allows itself."""

import math
import pickle
from dataclasses import replace

import mpmath
import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import binom

from wide_stoch_pac.base.names import BUILT_IN, resolve
from wide_stoch_pac.bounds.certificate import Certificate
from wide_stoch_pac.bounds.chosen_inequality import apply_inequality
from wide_stoch_pac.bounds.inequalities import CATONI_GRID, catoni, least_possible
from wide_stoch_pac.bounds.pac_bayes import kl_inverse
from wide_stoch_pac.bounds.statements import Tally

INEQUALITIES = {name: resolve("inequality", name) for name in BUILT_IN["inequality"]}
POINTS = [(0.0, 0.0, 8), (0.0, 3.0, 10**6), (0.02, 50.0, 500), (0.3, 4000.0, 60_000), (0.9, 1.0, 100), (1.0, 0.0, 50)]
PROBLEMS = [(50, 1, 0.5), (200, 20, 0.5), (200, 10**6, 0.5), (400, 1000, 0.1), (2000, 10**9, 0.03)]  # m, H, error


def failure(ceiling, m, count, error, delta=0.2):
    """The exact chance of too low a ceiling, for the best of `count` classifiers that err independently."""
    too_low = [k for k in range(math.ceil(m * error)) if ceiling(k / m, math.log(count), m, delta) < error]
    return -math.expm1(count * math.log1p(-binom.cdf(max(too_low, default=-1), m, error)))


@pytest.mark.parametrize("name", INEQUALITIES)
def test_coverage_holds_and_would_not_without_the_kl(name):
    inequality = INEQUALITIES[name]
    assert all(failure(inequality, *problem) <= 0.2 for problem in PROBLEMS)
    assert failure(lambda loss, kl, m, delta: inequality(loss, 0.0, m, delta), 200, 10**6, 0.5) > 0.9


@pytest.mark.parametrize("name", INEQUALITIES)
def test_coverage_holds_when_the_choice_is_among_priors(name):
    def charged(k):
        return lambda loss, kl, m, delta: apply_inequality(name, loss, 0.0, m, delta, k)

    assert failure(charged(10**6), 200, 10**6, 0.5) <= 0.2 < failure(charged(1), 200, 10**6, 0.5)


@pytest.mark.parametrize("name", INEQUALITIES)
def test_coverage_holds_with_a_sampled_loss(name):
    """With a few draws on many rows, the sampling step carries the whole bound."""
    draws, chances = 30, binom.pmf(np.arange(31), 30, 0.3)
    found = [Certificate(sampled_loss=k / draws, draws=draws, kl=0, m=10**7, delta_prime=0.2) for k in range(31)]
    assert chances @ [each.with_inequality(name).bound < 0.3 for each in found] <= 0.2
    assert chances @ [INEQUALITIES[name](each.sampled_loss, 0, each.m, 0.025) < 0.3 for each in found] > 0.4


@pytest.mark.parametrize(("loss", "kl", "m"), POINTS)
def test_values_are_just_above_the_exact_ones(loss, kl, m):
    with mpmath.workdps(50):
        half = (kl + mpmath.log(2 * mpmath.sqrt(m) / 0.025)) / (2 * m)
        penalty, rates = (kl + mpmath.log(mpmath.mpf(64) / 0.025)) / m, map(mpmath.mpf, CATONI_GRID)
        exact = {
            "mcallester": loss + mpmath.sqrt(half),
            "quadratic": loss + 2 * half + 2 * mpmath.sqrt(half * (loss + half)),
            "catoni": min((1 - mpmath.exp(-c * loss - penalty)) / (1 - mpmath.exp(-c)) for c in rates),
        }
    for name, value in exact.items():
        assert 0 <= INEQUALITIES[name](loss, kl, m, 0.025) - min(value, 1) < 1e-11
    assert INEQUALITIES["kl"](loss, kl, m, 0.025) <= min(exact["mcallester"], exact["quadratic"])


@pytest.mark.parametrize(("loss", "kl", "m"), POINTS[2:5])
def test_catoni_pays_for_its_grid(loss, kl, m):
    """Its infimum over all rates is kl⁻¹, so it must lie just above kl⁻¹ at the penalty that includes log 64."""
    penalty = (kl + math.log(64 / 0.025)) / m
    free = minimize_scalar(lambda c: math.expm1(-c * loss - penalty) / math.expm1(-c), bounds=(1e-3, 50)).fun
    assert free == pytest.approx(kl_inverse(loss, penalty), abs=1e-8)
    assert free <= catoni(loss, kl, m, 0.025) <= free + 0.01 * (free - loss)
    assert (len(CATONI_GRID), CATONI_GRID[0], CATONI_GRID[-4]) == (64, 2**-10, 32)  # saved runs depend on it


@pytest.mark.parametrize(("m", "count", "error"), PROBLEMS[:4])
def test_anything_below_the_least_possible_fails_too_often(m, count, error):
    for k in (0, m // 20):
        least = least_possible(k / m, math.log(count) + 1e-12, m, 0.2)
        chances = [-math.expm1(count * math.log1p(-binom.cdf(k, m, v))) for v in (least, least + 1e-6)]
        assert chances[1] < 0.2 < chances[0]
    assert all(
        least_possible(*point, 0.025) < each(*point, 0.025) for point in POINTS for each in INEQUALITIES.values()
    )


@pytest.mark.parametrize("name", ["mcallester", "catoni", "quadratic"])
def test_each_class_gets_the_certificate_of_its_own_rows(name):
    tally = Tally((900, 600, 0), (90_000, 9_500, 500))
    whole = Certificate(sampled_loss=tally.rate, draws=100_000, kl=5.0, m=1000, prior_candidates=3)
    shared = replace(whole, tally=tally, inequality=name)
    alone = replace(whole, sampled_loss=600 / 9_500, draws=9_500, m=95, delta=0.025 * 2 / 9, delta_prime=0.01 * 2 / 9)
    assert shared.ceilings[1:] == pytest.approx((alone.with_inequality(name).bound, 1))
    assert shared.bound == pytest.approx(replace(whole, delta=0.025 / 3, delta_prime=0.01 / 3, inequality=name).bound)


PLAIN = Certificate(sampled_loss=0.1, draws=10_000, kl=20.0, m=1000, prior_candidates=2**2000)


@pytest.mark.parametrize("answer", [math.nan, -math.inf, None, "0.9", True, 0.9j, [0.9], np.ones(2), 0.05, 0.5])
def test_nonsense_from_an_inequality_is_refused(answer):
    with pytest.raises(ValueError, match="the inequality gave"):
        PLAIN.with_inequality(lambda *_: answer)


@pytest.mark.parametrize("answer", [math.inf, 10**400, 1, np.float32(3), torch.tensor(1.5)])
def test_a_vacuous_answer_is_one_and_the_function_is_not_kept(answer):
    assert pickle.loads(pickle.dumps(PLAIN.with_inequality(lambda *_: answer))).bound == 1


@pytest.mark.parametrize("bad", [(math.nan, 1, 9, 0.1), (0, -1, 9, 0.1), (0, 1, 7, 0.1), (0, 1, 9, 0), (2, 1, 9, 0.1)])
def test_bad_arguments_are_refused(bad):
    for inequality in INEQUALITIES.values():
        with pytest.raises(ValueError, match="must"):
            inequality(*bad)
