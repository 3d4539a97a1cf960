"""A certificate as a list of statements, and as the dataclass that released programs know."""

import json
import math
import pickle
from dataclasses import asdict, fields, replace

import pytest
from scipy.stats import beta

from wide_stoch_pac import Certificate, FixedCertificate
from wide_stoch_pac._released.certificates import ChosenCertificate, ChosenPerClassCertificate, PerClassCertificate
from wide_stoch_pac.bounds.statements import Tally
from wide_stoch_pac.certification.arguments import ARGUMENTS, read_certificate

FIGURES = {"sampled_loss": 0.03, "draws": 4000, "kl": 3.0, "m": 400}
CLASSES = {"tally": Tally((90, 30, 0), (3400, 600, 0)), "classes": ("a", "b", "absent")}
KEYS = ["bound", "sampled_loss", "draws", "kl", "m", "delta", "delta_prime", "prior_candidates", "format_version"]
FIXED = FixedCertificate(
    tally=Tally((9, 3, 0), (340, 60, 0)), classes=CLASSES["classes"], log_ratio=0.0, per_class=True
)


@pytest.mark.parametrize(("certificate", "passes"), [(Certificate(**FIGURES, **CLASSES), 10), (FIXED, 1)])
def test_statements_hold_their_rows_and_counts_and_share_all_of_delta(certificate, passes):
    found = [(each.among, each.rows, each.count / passes, each.measured) for each in certificate.statements]
    assert found == [(None, 400, 12, 0.03), ("a", 340, 9, 9 / 340), ("b", 60, 3, 0.05), ("absent", 0, 0, None)]
    assert [each.share for each in certificate.statements] == pytest.approx([1 / 3, 2 / 9, 2 / 9, 2 / 9])
    assert [each.bound for each in certificate.statements] == [certificate.bound, *certificate.ceilings[:2], 1]
    assert ARGUMENTS[certificate.predictor].certificate is type(certificate)
    assert read_certificate(json.loads(json.dumps(certificate.to_json()))) == certificate


def test_each_statement_about_one_network_follows_from_its_own_fields():
    for each in FIXED.statements[:3]:
        assert each.bound == pytest.approx(beta.isf(each.share * 0.035 / 2, each.count + 1, each.rows - each.count))


def test_a_lone_statement_has_the_whole_of_delta():
    for certificate in (Certificate(**FIGURES), replace(FIXED, per_class=False)):
        (overall,) = certificate.statements
        assert (overall.share, overall.bound) == (1, certificate.bound)
        assert (certificate.class_bounds, certificate.balanced_bound) == ({}, None)


@pytest.mark.parametrize(
    ("more", "message"),
    [({"classes": ("a", "b")}, "needs their tally"), ({"inequality": "custom"}, "needs its answers")],
)
def test_half_of_a_choice_is_refused(more, message):
    with pytest.raises(ValueError, match=message):
        Certificate(**FIGURES, **more)


def test_a_record_of_an_unknown_argument_is_refused():
    with pytest.raises(ValueError, match="unknown predictor 'majority'"):
        read_certificate(Certificate(**FIGURES).to_json() | {"format_version": 2, "predictor": "majority"})


@pytest.mark.parametrize(
    ("kind", "more", "keys"),
    [
        (Certificate, {}, []),
        (PerClassCertificate, CLASSES, ["tally", "classes", "ceilings"]),
        (ChosenCertificate, {"inequality": "catoni"}, ["inequality", "own"]),
        (
            ChosenPerClassCertificate,
            CLASSES | {"inequality": "catoni"},
            ["tally", "classes", "ceilings", "inequality", "own"],
        ),
    ],
)
def test_a_certificate_is_what_the_released_class_with_its_fields_was(kind, more, keys):
    new, old = Certificate(**FIGURES, **more), kind(**FIGURES, **more)
    assert new == old == pickle.loads(pickle.dumps(old)) and hash(new) == hash(old) and old != replace(new, kl=4.0)
    assert list(asdict(new)) == [part.name for part in fields(kind)] == KEYS + keys and asdict(new) == asdict(old)
    assert replace(new, kl=math.pi) == replace(old, kl=math.pi) == Certificate(**FIGURES | {"kl": math.pi}, **more)
    for other in (PerClassCertificate, ChosenCertificate, ChosenPerClassCertificate):
        assert isinstance(new, other) == issubclass(kind, other) and not isinstance(FIXED, other)
