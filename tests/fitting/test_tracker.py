"""What `fit(tracker=…)` hears, against what the run itself records."""

from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from torch import nn

from wide_stoch_pac import fit
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.guarantees import Recall

X, Y = toy_clusters(200)
SMALL = {"width": 8, "epochs": 2, "draws": 400}


def tracked(x=X, y=Y, **options):
    events = []
    run = fit(x, y, tracker=events.append, **options)
    assert events[-1].flat() == {"certificate/step": 1, "certificate/bound": run.certificate.bound}
    return run, events, [stage for stage, _ in groupby(event.stage for event in events)]


def of(events, stage, metric):
    return [event.metrics[metric] for event in events if event.stage == stage]


def prior_losses(run):
    return [loss for curve in run.facts.journal.prior for loss in curve.losses]


@pytest.mark.parametrize("options", [{"width": 8}, {"model": nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))}])
def test_a_learnt_prior_is_heard_and_the_callback_still_hears_only_the_posterior(options):
    epochs, options = [], options | {"prior": "learnt", "prior_epochs": 3, "epochs": 2, "draws": 400}
    run, events, stages = tracked(callback=epochs.append, **options)
    assert stages == ["prior", "posterior", "sampling", "certificate"]
    assert of(events, "prior", "loss") == pytest.approx(prior_losses(run), rel=1e-5)
    assert of(events, "posterior", "kl") == [epoch.kl for epoch in run.history]
    assert epochs == list(run.history) and run.certificate == fit(X, Y, **options).certificate


@pytest.mark.parametrize("options", [{"guarantees": [Recall(0, at_least=0.5)]}, {"task": "regression"}])
def test_the_prior_of_a_table_is_heard(options):
    y = X.sum(1) if "task" in options else Y > 0
    run, events, stages = tracked(pd.DataFrame(X), y, predictor="fixed", **options)
    assert stages[0] == "prior" and of(events, "prior", "loss") == pytest.approx(prior_losses(run), rel=1e-5)
    steps = [event.step for event in events if event.stage == "prior"]
    assert steps == sorted(set(steps)) and steps[-1] <= events[0].steps


def test_each_step_of_a_search_names_its_candidate():
    run, events, _ = tracked(search={"width": [4, 8], "lr": [0.01, 0.1]}, epochs=1, draws=400)
    grid = [{"width": width, "lr": lr} for width in (4, 8) for lr in (0.01, 0.1)]
    for stage in ("posterior", "search"):
        assert [event.candidate for event in events if event.stage == stage] == grid
    assert events[-1].candidate == grid[np.argmin(of(events, "search", "gaussian_bound"))]
    assert events[-1].candidate["width"] == run.net.sizes[1]


def test_compression_reports_its_picks():
    run, events, stages = tracked(method="compression")
    assert stages == ["picking", "certificate"] and events[-2].step == run.net.sizes[1]
    assert of(events, "picking", "undecided")[-1] == 0 < of(events, "picking", "undecided")[0]


def test_features_are_heard_and_a_fit_inside_the_tracker_is_not():
    events = []

    def tracker(event):
        events.append(event)
        if event.stage == "posterior":
            fit(X, Y, **SMALL)

    fit(*toy_clusters(3000), features=lambda x: 2 * x, tracker=tracker, **SMALL)
    assert [(e.step, e.steps) for e in events if e.stage == "features"][-1] == (3000, 3000)
    assert [event.step for event in events if event.stage == "posterior"] == [1, 2]
