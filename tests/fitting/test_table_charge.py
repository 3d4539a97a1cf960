"""The charge for tuning follows a table. A synthetic table stands in for the public ones, which no test may need."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta
from sklearn.preprocessing import StandardScaler

from wide_stoch_pac import CertifiedClassifier, fit, verify
from wide_stoch_pac.bounds.family import TUNED_ON_TABLES
from wide_stoch_pac.bounds.statements import round_up
from wide_stoch_pac.data import known_sets as known
from wide_stoch_pac.experiments.public_tables import TUNING

QUICK = {"prior_epochs": 2, "epochs": 1, "width": 20}


def measurements(seed):
    x = pd.DataFrame(np.random.default_rng(seed).normal(size=(120, 5))).add_prefix("x")
    return x, (x.x0 > 0).to_numpy()


@pytest.fixture
def tuned(monkeypatch):
    x, y = measurements(0)
    monkeypatch.setattr(known, "_known", lambda name=None: {"synthetic": known.table_signatures(x)})
    return x, y


def test_every_tuning_table_has_signatures():
    stored = known._known("table_signatures.npz")
    assert set(stored) == set(TUNING) and min(map(len, stored.values())) > 50


def test_the_prior_for_tables_pays_in_any_container(tuned):
    x, y = tuned
    for guise in (x, x.iloc[:, ::-1].astype(str), x.to_numpy(np.float32)):
        assert fit(guise, y, predictor="fixed", **QUICK).certificate.prior_candidates == TUNED_ON_TABLES
    model = CertifiedClassifier(preprocessor=StandardScaler(), predictor="fixed", **QUICK).fit(x, y)
    assert model.certificate_.prior_candidates == TUNED_ON_TABLES


def test_other_priors_and_other_tables_pay_nothing(tuned):
    assert fit(*tuned, draws=1000, **QUICK).certificate.prior_candidates == 1
    assert fit(*measurements(1), predictor="fixed", **QUICK).certificate.prior_candidates == 1


def test_a_waiver_is_named_by_the_summary_and_by_verify(tuned, tmp_path):
    run = fit(*tuned, predictor="fixed", charge_tuning=False, **QUICK)
    assert run.certificate.prior_candidates == 1
    assert "the synthetic table" in " ".join(run.summary().split())
    run.save(tmp_path / "run")
    assert "does not allow for the tries" in " ".join(str(verify(tmp_path / "run", *tuned)).split())


def test_the_figure_without_the_charge_is_shown_and_the_charge_is_blamed(tuned):
    run = fit(*tuned, predictor="fixed", prior_candidates=2, **QUICK | {"prior_epochs": 30})
    found = run.certificate
    uncharged = beta.isf(0.9 * 0.035 / 2, found.errors + 1, found.m - found.errors)
    assert found.argument == "prior" and f"would be {round_up(uncharged)} without that" in run.summary()
    assert "defaults were tuned on this data" in run.summary() and "more rows" not in run.summary()
