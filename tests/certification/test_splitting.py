"""The prior's rows are a fresh random choice for each sample, and the same choice however a sample is held."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.tree import DecisionTreeClassifier
from wide_stoch_pac.certification.blindness import split_rows

from wide_stoch_pac import certify, fit, load, verify
from wide_stoch_pac.certification.splitting import POSITIONAL_SPLITS, RECENT_SPLITS, seeded_split, split_examples

QUICK = {"prior": "learnt", "width": 4, "prior_epochs": 1, "epochs": 0, "draws": 100}
RNG = np.random.RandomState(0)
X, Y = RNG.randint(1000, size=(60, 3)) / 8, RNG.randint(2, size=60)
PIXELS = RNG.randint(256, size=(60, 9, 9)).astype(np.uint8)


def sorted_sample(rng):
    return rng.normal(size=(285, 1)), np.sort(rng.random(285) < 0.3)


def test_the_certified_rows_of_a_sorted_file_are_an_independent_sample():
    rng, samples, counts = np.random.default_rng(0), 1000, []
    for x, y in (sorted_sample(rng) for _ in range(samples)):
        counts.append(y[certified := split_examples(x, y, 0.35)[1]].sum())
    law = stats.binom(len(certified), 0.3)
    edges = law.ppf([0.025, 0.2, 0.4, 0.6, 0.8, 0.975])
    found = np.bincount(np.searchsorted(edges, counts), minlength=len(edges) + 1)
    assert stats.chisquare(found, samples * np.diff([0, *law.cdf(edges), 1])).pvalue > 1e-3


def test_certificates_on_sorted_noise_stay_above_the_bayes_error():
    rng, runs = np.random.default_rng(1), 12
    bounds = [fit(*sorted_sample(rng), predictor="fixed", prior_epochs=20).certificate.bound for _ in range(runs)]
    assert sum(bound < 0.3 for bound in bounds) <= stats.binom.isf(1e-3, runs, 0.035)


def test_the_split_follows_the_seed_and_every_value():
    other_x, other_y = X.copy(), Y.copy()
    other_x[7, 1], other_y[7] = -1, 1 - Y[7]
    splits = [split_examples(*arguments)[0] for arguments in [(X, Y, 0.5), (other_x, Y, 0.5), (X, other_y, 0.5)]]
    assert len({tuple(rows) for rows in [*splits, split_examples(X, Y, 0.5, seed=1)[0]]}) == 4


@pytest.mark.parametrize(
    ("x", "same", "labels"),
    [
        (X, torch.tensor(X).float(), torch.tensor(Y)),
        (X, X.tolist(), np.where(Y, "no", "yes")),
        (X, pd.DataFrame(X, columns=list("abc"))[list("cab")], pd.Series(Y == 1)),
        (X, pd.DataFrame(X).map("{:.4f}".format), Y),
        (PIXELS, PIXELS / 255, Y),
        (PIXELS, PIXELS[..., None], Y),
        (PIXELS, list(map(Image.fromarray, PIXELS)), Y),
    ],
)
def test_another_container_or_spelling_gets_the_same_split(x, same, labels):
    assert np.array_equal(fit(x, Y, **QUICK).prior_rows, fit(same, labels, **QUICK).prior_rows)


def test_a_file_gets_the_split_of_its_frame(cli, plants):
    plants.to_csv("plants.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    flags = ["--prior=learnt", "--width=4", "--prior-epochs=1", "--epochs=0", "--draws=100", "--out=run"]
    assert cli("train", "plants.csv", "--label=kind", *flags)[0] == 0
    assert np.array_equal(load("run").prior_rows, fit(plants, "kind", **QUICK).prior_rows)


def test_split_examples_gives_the_rows_that_fit_takes():
    assert np.array_equal(split_examples(X, Y, 0.4)[0], fit(X, Y, prior_fraction=0.4, **QUICK).prior_rows)


def test_verify_refuses_a_split_that_another_hash_seeded(monkeypatch, tmp_path):
    monkeypatch.setattr("wide_stoch_pac.runs.tasks.hash_for_split", lambda x, labels: "chosen by hand")
    fit(X, Y, **QUICK).save(tmp_path)
    monkeypatch.undo()
    assert [check.name for check in verify(tmp_path, X, Y, draws=100).checks if check.passed is False] == [
        "split's hash"
    ]


def test_only_a_run_with_the_old_split_is_said_to_depend_on_the_rows_order():
    old = load(Path(__file__).parents[1] / "format_2/table")
    assert "sorted or grouped" in " ".join(old.summary().split()) and old.to_json()["format_version"] == 2
    assert "sorted or grouped" not in " ".join(fit(X, Y, **QUICK).summary().split())


@pytest.fixture
def forget_split_rows():
    yield
    POSITIONAL_SPLITS.clear()


def test_a_feature_that_was_fitted_on_the_released_splits_rows_is_not_certified_on_them(forget_split_rows):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 4)), rng.integers(2, size=300)
    with pytest.warns(UserWarning, match="same process"):
        own = split_rows(300, 0.5, 0)[0]
    memorised = np.c_[x, DecisionTreeClassifier(random_state=0).fit(x[own], y[own]).predict(x)]
    with pytest.warns(UserWarning, match="called split_rows"):
        run = fit(memorised, y, prior="learnt", prior_fraction=0.5, predictor="fixed", prior_epochs=20)
    assert np.array_equal(run.prior_rows, own) and run.certificate.bound > 0.45
    assert "sorted or grouped" in " ".join(run.summary().split())


@pytest.mark.parametrize("source", ["prior_rows", "split_examples", "an earlier release", "another seed"])
def test_a_feature_that_was_fitted_on_an_earlier_split_is_doubted(source, forget_split_rows):
    rng = np.random.default_rng(0)
    options = {"prior_fraction": 0.5, "predictor": "fixed", "prior_epochs": 20, "epochs": 1, "networks": 1}
    x, y = rng.normal(size=(400, 4)), rng.integers(2, size=400)
    if source == "prior_rows":
        own = (first := fit(x, y, **options)).prior_rows
        assert not first.doubts
    elif source == "another seed":
        with pytest.warns(UserWarning, match="split_rows"):
            own = split_rows(400, 0.5, 7)[0]
    else:
        own = split_examples(x, y, 0.5)[0] if source == "split_examples" else seeded_split(400, 0.5, 0, None)[0]
    memorised = np.c_[x, DecisionTreeClassifier(random_state=0).fit(x[own], y[own]).predict(x)]
    with pytest.warns(UserWarning, match="an earlier split"):
        run = fit(memorised, y, **options)
    assert run.certificate.bound < 0.5 and [doubt.topic for doubt in run.doubts] == ["earlier split"]
    assert not fit(np.c_[x, y + rng.normal(size=400)], y, **options).doubts


@pytest.mark.filterwarnings("ignore:The network almost never")
def test_the_split_of_a_loaded_run_is_remembered_for_a_data_free_prior_too(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 4)), rng.integers(2, size=400)
    fit(x, y, prior_fraction=0.5, **QUICK).save(tmp_path)
    RECENT_SPLITS.clear()
    own = load(tmp_path).prior_rows
    memorised = np.c_[x, 10 * DecisionTreeClassifier(random_state=0).fit(x[own], y[own]).predict(x) - 5]
    with pytest.warns(UserWarning, match="an earlier split"):
        fit(memorised, y, prior="normal", width=50, epochs=10, draws=400)


def test_certifying_an_old_runs_network_again_keeps_the_notice_of_its_split(forget_split_rows):
    with pytest.warns(UserWarning, match="split_rows"):
        others = split_rows(60, 0.5, 0)[1]
        old = fit(X, Y, prior_fraction=0.5, **QUICK)
    with pytest.warns(UserWarning, match="positions alone"):
        again = certify(old.net, old.features(X[others]), Y[others], draws=100)
    assert "sorted or grouped" in " ".join(again.summary().split())


def test_the_released_split_warns_and_gives_its_old_rows(forget_split_rows):
    folder = Path(__file__).parents[1] / "format_2/table"
    run, recipe = load(folder), json.loads((folder / "certificate.json").read_bytes())["prior"]
    with pytest.warns(UserWarning, match="split_examples"):
        rows = split_rows(len(run.prior_rows) + run.certificate.m, recipe["fraction"], recipe["seed"])[0]
    assert np.array_equal(rows, run.prior_rows)
