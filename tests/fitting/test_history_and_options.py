"""The plot, the search's frame, the warnings about unused options, and the scale-free surrogate."""

import math
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from wide_stoch_pac import CertifiedClassifier, StochasticNet, certify, fit, load
from wide_stoch_pac.bounds.inequalities import quadratic
from wide_stoch_pac.bounds.statements import round_up
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.experiments.tables import _EXPERIMENTS
from wide_stoch_pac.fitting import posterior, search
from wide_stoch_pac.fitting.defaults import fill_defaults, with_preset
from wide_stoch_pac.fitting.settings import Settings
from wide_stoch_pac.fitting.table_input import ARRAYS
from wide_stoch_pac.fitting.unused_options import unused_options
from wide_stoch_pac.training.surrogate_unit import scale_free
from wide_stoch_pac.training.trainer import Trainer

X, Y = toy_clusters(200)
SMALL = {"width": 16, "epochs": 3, "draws": 2000}
FIXED = {"width": 16, "epochs": 2, "predictor": "fixed", "networks": 2}
SHAPED = {"posterior": "shaped", "epochs": 2, "draws": 2000}
TESTS = Path(__file__).parents[1]


def drawn(run):
    """The values of every line and the widths of every bar, by panel."""
    plt.close(figure := run.plot())
    assert round_up(run.certificate.bound) in figure.get_suptitle()
    return {
        ax.get_label(): [list(line.get_ydata()) for line in ax.lines] or [bar.get_width() for bar in ax.patches]
        for ax in figure.axes
    }


@pytest.mark.parametrize(
    ("options", "curves"),
    [
        (SMALL, 0),
        (SMALL | {"prior": "learnt", "prior_epochs": 4, "per_class": True, "inequality": lambda *_: 0.99}, 1),
        (FIXED | {"width": 40, "prior_epochs": 12, "per_class": True}, 3),
        (SHAPED | {"hidden": "none", "inequality": "catoni"}, 0),
    ],
)
def test_the_plot_shows_the_runs_own_figures_after_loading_too(options, curves, tmp_path):
    (run := fit(X, Y, **options)).save(tmp_path / "run")
    panels = drawn(again := load(tmp_path / "run"))
    assert again.prior_history == run.prior_history and len(run.prior_history) == curves
    assert panels["prior"] == [list(curve.losses) for curve in run.prior_history]
    assert all(curve.losses[-1] < curve.losses[0] for curve in run.prior_history)
    assert (panels["posterior"][0], panels["kl"]) == ([e.loss for e in run.history], [[e.kl for e in run.history]])
    assert sum(panels["bound"][:-1]) == pytest.approx(run.certificate.bound) == panels["bound"][-1]
    assert sorted(panels.get("classes", [])[:3]) == sorted(getattr(run.certificate, "ceilings", ()))


def test_runs_with_less_history_are_plotted_and_labels_stay_text():
    labels = np.array([r"$\frac{$", "_b", "c\n"])[Y]
    figure = certify(StochasticNet(4, 8, 3), X, labels, predictor="fixed", per_class=True).plot()
    assert figure._repr_mimebundle_()["image/png"].startswith(b"\x89PNG") and not plt.fignum_exists(figure.number)
    old = load(TESTS / "format_1/run")
    assert drawn(old)["kl"] == [[epoch.kl for epoch in old.history]] and old.search.empty and not old.prior_history


def test_a_search_keeps_every_candidate(tmp_path):
    options = {"epochs": 3, "draws": 2000, "prior": "learnt", "prior_epochs": 3, "inequality": "quadratic"}
    with pytest.warns(UserWarning, match="2 of the search's 4 candidates diverged"):
        run = fit(X, Y, search={"lr": [1e30, 0.03], "width": [(4, 4), 16]}, **options)
    frame, m = run.search, run.certificate.m
    assert list(zip(frame.lr, frame.width, strict=True)) == [(1e30, (4, 4)), (1e30, 16), (0.03, (4, 4)), (0.03, 16)]
    assert list(frame.outcome[:2]) == ["diverged"] * 2 and frame.gaussian_bound[:2].isna().all()
    best = frame.loc[frame.gaussian_bound.idxmin()]
    assert (best.outcome, best.kl, best.m) == ("chosen", run.certificate.kl, m) and "beaten" in set(frame.outcome)
    assert best.gaussian_bound == quadratic(best.gaussian_loss, best.kl + math.log(2), m, 0.025)
    assert run.prior_history == fit(X, Y, width=best.width, **options).prior_history
    run.save(tmp_path / "run")
    pd.testing.assert_frame_equal(load(tmp_path / "run").search, frame)
    run.report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("diverged") == 2


def test_a_trial_of_feature_maps_keeps_the_scores_on_its_sample(monkeypatch):
    monkeypatch.setattr(search, "_TRIAL_ROWS", 50)
    run = fit(X, Y, hidden="none", search={"features": ["none", "centre"]}, **SHAPED)
    assert list(run.search.m) == [50, 50] and run.certificate.m == 200
    assert list(run.search.features[run.search.outcome == "chosen"]) == [run.facts.settings["features"]]


def test_a_resumed_run_has_the_priors_whole_history(tmp_path):
    def interrupt(epoch):
        raise KeyboardInterrupt

    options = SMALL | {"prior": "learnt", "prior_epochs": 3, "checkpoint": tmp_path / "kept"}
    with pytest.raises(KeyboardInterrupt):
        fit(X, Y, callback=interrupt, **options)
    assert fit(X, Y, resume=True, **options).prior_history == fit(X, Y, **options).prior_history


NONE, FROZEN = SHAPED | {"hidden": "none"}, SHAPED | {"hidden": "frozen", "width": 16}


@pytest.mark.parametrize(
    ("base", "option", "idle"),
    [
        (SMALL, {"scale": 4}, True),
        (SMALL | {"activation": "abs", "train_std": True, "width": (8, 8)}, {"scale": (2, 4, 0.5)}, True),
        (SMALL | {"activation": "sign", "bias": True}, {"scale": 4}, True),
        (SMALL | {"activation": "erf", "bias": True}, {"scale": (1, 4)}, True),
        (SMALL | {"objective": "quad"}, {"scale": 4}, True),
        (SMALL | {"posterior": "shaped"}, {"scale": 4}, True),
        (SMALL | {"bias": True}, {"scale": 4}, False),
        (SMALL | {"activation": "erf"}, {"scale": 4}, False),
        (SMALL | {"schedule": "paper", "lr": 0.01}, {"scale": 4}, False),
        (SMALL | {"objective": "quad", "surrogate_scale": 2}, {"scale": 4}, False),
        (SMALL | {"prior": "learnt", "bias": False, "prior_epochs": 2}, {"scale": 4}, False),
        (SMALL, {"ratio": 4}, False),
        *((NONE, option, True) for option in ({"width": 7}, {"activation": "sin"}, {"prior": "uniform"}, {"ratio": 4})),
        (FROZEN, {"ratio": 4}, True),
        (FROZEN, {"scale": 4}, True),
        (FROZEN | {"direct": 0.5}, {"ratio": 4}, False),
        (FIXED | {"prior": "normal"}, {"draws": 5}, True),
        (FIXED | {"prior": "normal"}, {"sampler": "weights"}, True),
        *(
            (SMALL | {"epochs": 0}, option, True)
            for option in ({"lr": 1}, {"class_weight": {0: 9}}, {"train_std": True})
        ),
        (SMALL, {"class_weight": {0: 9}}, False),
    ],
)
def test_an_option_is_called_unused_exactly_when_it_changes_nothing(base, option, idle):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        without, given = (fit(X, Y, **base | more).certificate.bound for more in ({}, option))
    said = [str(each.message).split()[0] for each in caught if "has no effect" in str(each.message)]
    assert said == list(option) * idle
    assert (given == pytest.approx(without, abs=1e-5)) == idle


def test_certify_the_estimator_and_a_search_say_so_too():
    with pytest.warns(UserWarning, match="class_weight has no effect"):
        certify(StochasticNet(4, 8, 3), X, Y, class_weight="balanced", draws=200)
    with pytest.warns(UserWarning, match="scale has no effect.*still multiplies K"):
        CertifiedClassifier(prior="normal", search={"scale": [1, 2]}, **SMALL).fit(X, Y)


def test_no_preset_or_stored_row_has_an_unused_option():
    rows = [row for make in _EXPERIMENTS.values() for row in make()]
    calls = [{"preset": name, "prior": prior} for name in ("best", "tightest") for prior in (None, "learnt")]
    calls += [call | {"predictor": "fixed"} for call in calls] + [row.options for row in rows]
    for options in calls:
        for x, classes in ((torch.zeros(9, 28, 28), 2), (torch.zeros(9, 3, 32, 32), 10)):
            asked = Settings(**options)
            given = {name: value for name, value in options.items() if value is not None}
            grid = [fill_defaults(point, ARRAYS, x) for point in with_preset(asked, given, x, classes)[0].candidates()]
            assert not list(unused_options(asked, grid)), options


@pytest.mark.parametrize("classes", [2, 3])
def test_a_baseline_does_not_depend_on_the_inputs_scale(classes):
    def kl(factor, **options):
        return fit(factor * X, Y % classes, objective="mcall", **SMALL | options).certificate.kl

    assert kl(1 / 64) == pytest.approx(kl(1), rel=1e-4)
    assert kl(1 / 64, surrogate_scale=1) != pytest.approx(kl(1, surrogate_scale=1), rel=0.1)


@pytest.mark.parametrize("options", [{"features": "paper"}, {"surrogate_scale": math.log(1e5)}])
def test_the_papers_setting_and_a_given_divisor_take_the_raw_scores(options):
    run, net = fit(X, Y, objective="quad", **SMALL | options), StochasticNet(4, 16, 3)
    *_, last = Trainer(net, run.features(X), torch.as_tensor(Y), objective="quad", epochs=3)
    assert last.kl == pytest.approx(run.history[-1].kl, rel=1e-6)


def test_a_model_has_its_history_plot_and_warnings(tmp_path, monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    options = {"model": model, "objective": "quad", "inequality": "catoni", "epochs": 2, "draws": 400, "scale": 0.1}
    units = []
    monkeypatch.setattr(posterior, "scale_free", lambda *given: units.append(scale_free(*given).loss.unit) or given[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no effect")
        run = fit(X, Y, prior_epochs=3, search={"lr": [0.01, 0.03]}, **options)
        assert not units  # a learnt prior's scores are logits already
        assert not drawn(fit(X, Y, prior="normal", **options))["prior"] and len(units) == 1
    assert len(drawn(run)["prior"][0]) == 3 and len(run.search) == 2 and run.certificate.inequality == "catoni"
    run.report(tmp_path / "report.html")
    assert "its last layer reads 8." in " ".join((tmp_path / "report.html").read_text().split())
