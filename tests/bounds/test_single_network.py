"""The certificates for one network and for each class: their arithmetic, their coverage and their records."""

import json
import math
import pickle
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
from scipy.stats import beta, binom

from wide_stoch_pac.bounds.certificate import Certificate
from wide_stoch_pac.bounds.fixed_certificate import FixedCertificate
from wide_stoch_pac.bounds.single_network import draw_charge
from wide_stoch_pac.bounds.statements import Tally, mismatched_keys

TALLY = Tally((9, 3, 0), (300, 60, 0))


def scipy_limit(k, m, level):
    return pytest.approx(beta.isf(level, k + 1, m - k), abs=1e-9)


@pytest.mark.parametrize(
    ("options", "level"),
    [
        ({"log_ratio": -3.0}, 0.035 / 2),
        ({"log_ratio": 0.01}, 0.035 / 6 / math.e),
        ({"log_ratio": 7.2, "networks": 16, "draw": 5, "prior_candidates": 2**70}, 0.035 / 90 / math.e**8 / 2**74),
        ({"log_ratio": 0.0, "networks": 16, "prior_competes": True}, 0.0035 / 2 / 16),
        ({"log_ratio": 0, "networks": 16, "prior_competes": True, "argument": "prior", "prior_candidates": 5}, 0.0063),
    ],
)
def test_every_charge_reaches_the_level(options, level):
    plain = FixedCertificate(tally=TALLY, **options)
    assert (plain.errors, plain.m, plain.confidence, plain.class_bounds) == (12, 360, 0.965, {})
    assert plain.bound == scipy_limit(12, 360, level)
    shared = FixedCertificate(tally=TALLY, per_class=True, classes=("a", "b", "absent"), **options)
    assert shared.bound == scipy_limit(12, 360, level / 3)
    each = level * 2 / 9
    assert shared.class_bounds == {"a": scipy_limit(9, 300, each), "b": scipy_limit(3, 60, each), "absent": 1}
    assert shared.balanced_bound == pytest.approx(np.mean(list(shared.class_bounds.values())))


def test_the_levels_add_up_to_the_stated_chance_of_failure():
    assert 0.999 < sum(math.exp(c - draw_charge(c)) for c in range(5000)) <= 1
    draw = FixedCertificate(tally=TALLY, log_ratio=0.0, networks=4, prior_competes=True, per_class=True)
    spent = [math.exp(c.log_level) + 3 * math.exp(c.class_log_level) for c in (draw, replace(draw, argument="prior"))]
    assert 4 * spent[0] * math.exp(draw_charge(0.0)) + spent[1] == pytest.approx(0.035)


def chance_of_failure(guessers, m, **options):
    """The exact chance that the best of some coin-flipping classifiers is certified below one half, at δ = .2."""
    certificates = (
        FixedCertificate(tally=Tally((k,), (m,)), delta=0.1, delta_prime=0.1, **options) for k in range(m + 1)
    )
    first_safe = next(certificate.errors for certificate in certificates if certificate.bound >= 0.5)
    return 1 - binom.sf(first_safe - 1, m, 0.5) ** guessers


@pytest.mark.parametrize(("guessers", "m", "unpaid"), [(2, 50, 0.29), (20, 200, 0.97), (10**6, 2000, 0.99)])
def test_coverage_needs_the_density_ratio(guessers, m, unpaid):
    assert chance_of_failure(guessers, m, log_ratio=math.log(guessers)) <= 0.2
    assert chance_of_failure(guessers, m, log_ratio=0.0, argument="prior", prior_competes=True) > unpaid


def test_coverage_where_it_is_nearly_tight():
    assert 0.16 < chance_of_failure(1, 2000, log_ratio=0.0, argument="prior", prior_competes=True) <= 0.18
    assert 0.08 < chance_of_failure(16, 2000, log_ratio=0.0, networks=16) <= 0.1  # w_0 is a half
    assert chance_of_failure(16, 2000, log_ratio=0.0, networks=1) > 0.7


def test_the_classes_hold_together():
    rng, trials = np.random.RandomState(0), 800
    shares, errors = np.array([0.4, 0.3, 0.15, 0.1, 0.05]), np.array([0.1, 0.2, 0.3, 0.4, 0.5])
    terms = {"log_ratio": 0.0, "argument": "prior", "prior_competes": True, "delta": 0.1, "delta_prime": 0.1}
    together = unshared = 0
    for _ in range(trials):
        rows = rng.multinomial(1500, shares)
        wrong = rng.binomial(rows, errors)
        certificate = FixedCertificate(
            tally=Tally(tuple(wrong.tolist()), tuple(rows.tolist())), per_class=True, **terms
        )
        together += certificate.bound < shares @ errors or (certificate.ceilings < errors).any()
        unshared += (beta.isf(0.18, wrong + 1, rows - wrong) < errors).any()
    assert 0.08 < together / trials < 0.18 + 3 * math.sqrt(0.18 * 0.82 / trials) < unshared / trials


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"log_ratio": math.nan}, "log_ratio"),
        ({"log_ratio": -math.inf}, "log_ratio"),
        ({"argument": "prior"}, "prior_competes"),
        ({"argument": "prior", "prior_competes": True, "log_ratio": 1.0}, "log_ratio"),
        ({"argument": "best"}, "argument"),
        ({"draw": 4, "networks": 4}, "below networks"),
        ({"networks": 0}, "networks"),
        ({"prior_candidates": 0.5}, "prior_candidates"),
        ({"per_class": "no"}, "per_class"),
        ({"classes": ("a", "b")}, "3 different labels"),
        ({"classes": ("a", "b", "a")}, "3 different labels"),
        ({"tally": Tally((0, 0), (0, 0))}, "examples"),
        ({"delta": 0.995}, "no confidence"),
    ],
)
def test_nonsense_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        FixedCertificate(**{"tally": TALLY, "log_ratio": 0.0} | options)


def randomised(sampler, passes=100):
    tally = Tally((9 * passes, 3 * passes, 0), (300 * passes, 60 * passes, 7 * passes))
    draws = passes * 367 if sampler == "fresh" else passes
    whole = Certificate(sampled_loss=tally.rate, draws=draws, kl=3.0, m=367, prior_candidates=4)
    return whole, replace(whole, tally=tally, classes=("a", "b", "c"))


@pytest.mark.parametrize(("sampler", "terms"), [("fresh", 6000), ("weights", 100)])
def test_each_randomised_bound_is_eq_10_at_its_share(sampler, terms):
    whole, shared = randomised(sampler)
    rare = replace(whole, sampled_loss=0.05, draws=terms, m=60, delta=0.025 * 2 / 9, delta_prime=0.01 * 2 / 9)
    assert shared.bound == pytest.approx(replace(whole, delta=0.025 / 3, delta_prime=0.01 / 3).bound, abs=1e-12)
    assert shared.class_bounds["b"] == pytest.approx(rare.bound, abs=1e-12)
    assert (shared.class_bounds["c"], shared.class_rows, shared.confidence) == (1, (300, 60, 7), 0.965)
    for edit in ({"sampled_loss": 0.01}, {"draws": 10**9}, {"m": 368}):
        with pytest.raises(ValueError, match="tally"):
            replace(shared, **edit)


@pytest.mark.parametrize(
    "certificate",
    [
        FixedCertificate(tally=TALLY, log_ratio=np.float32(2.5), networks=np.int64(4), prior_candidates=2**200),
        FixedCertificate(tally=TALLY, log_ratio=1.0, per_class=np.True_, classes=tuple(np.array([7, 8, 9]))),
        randomised("fresh")[1],
    ],
)
def test_a_record_gives_back_the_certificate_and_cannot_state_a_bound(certificate):
    record = json.loads(json.dumps(certificate.to_json(), allow_nan=False))
    assert type(certificate).from_json(record) == certificate == pickle.loads(pickle.dumps(certificate))
    assert record["format_version"] == certificate.format_version == 2 and not mismatched_keys(
        record, certificate.to_json()
    )
    for key, value in {"bound": 0.01, "confidence": 0.99, "class_bounds": [0, 0, 0], "balanced_bound": 0}.items():
        edited = record | {key: value}
        assert mismatched_keys(edited, type(certificate).from_json(edited).to_json()) == [key]
    with pytest.raises(FrozenInstanceError):
        certificate.bound = 0.0
