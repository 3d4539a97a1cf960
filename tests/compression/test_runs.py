"""Runs that are certified by compression: fitting, refusals, and what `verify` catches."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from wide_stoch_pac import CertifiedClassifier, certify, fit, load, verify
from wide_stoch_pac.bounds.family import FAMILY_CHARGE
from wide_stoch_pac.certification import by_compression
from wide_stoch_pac.certification.splitting import split_examples
from wide_stoch_pac.compression import certificate
from wide_stoch_pac.compression import pick_to_learn as chapter
from wide_stoch_pac.data.datasets import load_dataset, toy_clusters
from wide_stoch_pac.fitting import compression
from wide_stoch_pac.fitting.plan import plan_fit
from wide_stoch_pac.guarantees import Recall

X, Y = toy_clusters(300)


def compress(x=X, y=Y, **options):
    return fit(x, y, method="compression", device="cpu", **options)


def failed(run, folder, x=X, y=Y):
    run.save(folder / "run")
    return [check.name for check in verify(folder / "run", x, y).checks if check.passed is False]


def test_the_bound_holds_and_every_other_row_is_right():
    run, new = compress(), toy_clusters(20_000, seed=1)
    others = np.setdiff1d(np.arange(300), run.net.picked)
    assert (run.predict(X[others]) == Y[others]).all() and run.error(*new) < run.certificate.bound < 0.2
    probabilities = run.predict_proba(new[0])
    assert (probabilities.argmax(1) == run.predict(new[0])).all()
    assert probabilities.max(1).mean() < 1 - run.error(*new) + 0.02
    assert "prior" not in run.summary().replace("prior_candidates", "") and "private" in run.summary()


@pytest.mark.parametrize("x", [X, np.round(X), pd.DataFrame(X)], ids=["plain", "copies and ties", "table"])
def test_the_order_of_the_rows_changes_nothing(x, tmp_path):
    order = np.random.default_rng(0).permutation(300)
    shuffled = x.iloc[order] if isinstance(x, pd.DataFrame) else x[order]
    first, second = (compress(*data, natural_duplicates=True) for data in ((x, Y), (shuffled, Y[order])))
    assert first.certificate == second.certificate
    assert all(map(torch.equal, first.drawn.buffers(), second.drawn.buffers()))
    assert failed(second, tmp_path, shuffled, Y[order]) == []


def test_the_limit_on_rows_is_met_before_any_picking_and_no_estimate_passes_it(monkeypatch, tmp_path):
    monkeypatch.setattr(certificate, "_MOST_ROWS", 250)
    compress(groups=np.arange(300) // 3).report(tmp_path / "report.html")  # what counts is the 100 groups
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "(2 times as many)" in page and "(4 times as many)" not in page
    monkeypatch.setattr(compression, "_pick", lambda *_: pytest.fail("rows were picked"))
    with pytest.raises(ValueError, match="at most 250 examples, not 300"):
        compress()


def test_only_one_row_of_each_group_can_be_picked(tmp_path):
    run = compress(groups=np.arange(300) // 3)
    assert run.certificate.m == 100 and set(run.net.picked.tolist()) <= set(run.picked)
    assert failed(run, tmp_path) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"guarantees": [Recall(0)]}, "overall error"),
        ({"per_class": True}, "overall error"),
        ({"class_weight": "balanced"}, "overall error"),
        ({"task": "regression"}, "not numbers"),
        ({"prior": "learnt"}, "no prior"),
        ({"search": {"width": [1200]}}, "infinitely wide"),
        ({"model": torch.nn.Linear(4, 3)}, "network of its own"),
        ({"predictor": "randomised"}, "one fixed network"),
    ],
)
def test_what_the_theorem_does_not_cover_is_refused_with_the_way_forward(options, cause):
    with pytest.raises(ValueError, match=f"{cause}.*pac-bayes"):
        compress(**options)


def test_a_feature_that_was_fitted_on_an_earlier_split_raises_a_doubt():
    x, y = toy_clusters(301)[0], np.random.default_rng(0).integers(2, size=301)
    known = split_examples(x, y, 0.5)[0]
    assert not compress(x, y).doubts
    x[known, 3] = 9 * y[known] - 4.5
    with pytest.warns(UserWarning, match="earlier split"):
        compress(x, y)


def test_other_refusals():
    with pytest.raises(ValueError, match="ridge must lie"):
        compress(search={"ridge": [0.1, 1e-9]})
    with pytest.raises(ValueError, match="sets none aside"):
        CertifiedClassifier(method="compression", preprocessor=StandardScaler()).fit(X, Y)
    with pytest.raises(ValueError, match="no random weights"):
        certify(compress().net, X, Y)


def test_it_stops_early_where_the_picks_would_not_fit(monkeypatch):
    monkeypatch.setattr(compression, "most_picks", lambda *_: 100)
    with pytest.raises(ValueError, match=r"stopped after picking 51 of the 300 rows.* 100 that fit"):
        compress(y=np.random.default_rng(0).integers(10, size=300))
    assert compress().certificate.picked < 100


def test_our_tuning_is_charged_and_a_preset_gives_only_its_features(mnist_read_once):
    mnist = load_dataset("mnist")
    for options, tries in (({}, [2**20]), ({"preset": "tightest"}, [2 * FAMILY_CHARGE] * 2)):
        plan = plan_fit(mnist.x[:200], mnist.y[:200], {"method": "compression", **options})
        assert [each.settings.prior_candidates for each in plan.candidates] == tries


def mildest_first(leads, picked, honest=chapter.next_block):
    return honest(torch.where(leads > chapter.MARGIN, leads, -1 / (1 + leads.abs())), picked)


def stopping_early(leads, picked, honest=chapter.next_block):
    return honest(leads, picked) if len(picked) < 8 else []


def another_first_row(leads, picked, honest=chapter.next_block):
    return honest(leads, picked) if picked else [5]


def two_at_a_time(leads, picked, honest=chapter.next_block):
    return [*(first := honest(leads, picked)), *honest(leads, [*picked, *first])]


@pytest.mark.parametrize("forged", [mildest_first, stopping_early, another_first_row, two_at_a_time])
def test_rows_that_were_chosen_in_another_way_are_refused(forged, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(chapter, "next_block", forged)
        patch.setattr(compression, "check_picking_ended", lambda *_: None)
        run = compress()
    assert failed(run, tmp_path) == ["picks"]


def test_edits_are_refused(tmp_path):
    run = compress()
    edited = replace(run, certificate=replace(run.certificate, picked=run.certificate.picked - 1))
    assert failed(edited, tmp_path / "count") == ["record"]

    run.net.picked[-1] = int(np.setdiff1d(np.flatnonzero(run.net.labels[-1].item() == Y), run.net.picked)[0])
    assert failed(run, tmp_path / "row") == ["picks"]
    run.drawn[0].coefficients[3, 0] += 1e-4
    with pytest.raises(ValueError, match="has changed"):
        run.save(tmp_path / "coefficient")


def test_a_network_that_fits_other_rows_than_the_picked_is_refused(tmp_path):
    run = compress(bias=False)
    run.drawn[0].rows[:] = run.drawn[0].rows.flip(1)  # which leaves the kernel among them as it was
    assert failed(run, tmp_path) == ["network"]


def test_only_a_close_call_may_go_the_other_way():
    leads, ranks = torch.tensor([-0.5, -0.5 + 1e-6, -0.4999, -0.5], dtype=torch.float64), np.arange(4)
    blocks = [1], [2], [3], [], [0, 1]
    assert [by_compression._is_close_call(leads, [0], each, 1, ranks, 1e-5) for each in blocks] == [True, *[False] * 4]


def test_another_machines_rounding_of_tied_rows_does_not_fail_a_run(tmp_path):
    rng = np.random.default_rng(0)
    codes, noise = rng.integers(3, size=(400, 4)), torch.from_numpy(1 + 2e-7 * rng.standard_normal(12)).float()
    x, y = np.eye(3)[codes].reshape(400, 12), codes[:, :2].sum(1) % 2
    compress(x, y, features=torch.tanh, natural_duplicates=True).save(tmp_path / "run")
    found = verify(tmp_path / "run", x, y, features=lambda rows: rows.tanh() * noise)
    assert found and "can confirm those" in str(found).partition("Verified")[2]


def test_the_network_is_refused_as_a_feature_map_of_its_own_rows(tmp_path):
    (run := compress(features="centre")).save(tmp_path / "run")
    for network in (run.drawn, run.module(), load(tmp_path / "run").module()):
        with pytest.raises(ValueError, match="trained on some of these rows"):
            compress(features=network)


def test_the_estimator_and_the_command(cli, tmp_path):
    run = compress()
    assert CertifiedClassifier(method="compression").fit(X, Y).bound_ == run.certificate.bound
    np.savez(tmp_path / "toy.npz", x=X, y=Y)
    flags = "--method=compression", "--search=ridge=0.1,1", "--out=run", "--export=m.onnx", "--report=r.html"
    assert cli("train", "toy.npz", *flags)[0] == 0 and "number of rows that it picked" in Path("r.html").read_text()
    status, said, _ = cli("verify", "run", "--data", "toy.npz")
    assert status == 0 and "a replay of the picks" in said


def test_the_saved_run_of_format_3_opens_whole():
    folder = Path(__file__).parents[1] / "format_3/compression"
    stated, run = json.loads((folder / "certificate.json").read_text()), load(folder)
    assert run.to_json() == stated | {"bound": pytest.approx(stated["bound"], abs=1e-10)}
    assert verify(folder, X, Y).certificate == run.certificate
    assert (run.predict(X) == Y).mean() > 0.95
