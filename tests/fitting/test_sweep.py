"""`sweep` in one process: its table, its folder, and what a pick owes."""

import copy
import functools
import json
import math
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from joblib import parallel_config
from scipy.stats import beta
from torch import nn

from wide_stoch_pac import fit, load, sweep, verify
from wide_stoch_pac.bounds.inequalities import catoni
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.fitting.sweep_digests import content_digest
from wide_stoch_pac.fitting.sweep_grid import grid_points
from wide_stoch_pac.fitting.sweep_picking import picked_from
from wide_stoch_pac.guarantees import Error, Recall

X, Y = toy_clusters(200)
SMALL = {"epochs": 2, "draws": 1000}
FIXED = {"predictor": "fixed", "prior": "normal", "width": 8, "epochs": 2, "networks": 2}


def said(pick):
    return " ".join(repr(pick).split())


class Started(list):
    """A callback that counts the runs that begin, and interrupts one."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def __call__(self, epoch):
        if epoch.epoch == 1:
            self.append(torch.get_num_threads())
            if len(self) == self.stop_at:
                raise KeyboardInterrupt


def test_each_row_is_the_run_that_fit_makes(tmp_path):
    table = sweep(X, Y, grid={"width": [4, 8], "seed": range(2)}, out=tmp_path, **SMALL)
    assert isinstance(table, pd.DataFrame)
    assert table[["width", "seed"]].values.tolist() == [[4, 0], [4, 1], [8, 0], [8, 1]]
    row, found = table.iloc[3], fit(X, Y, width=8, seed=1, **SMALL).certificate
    assert [row.bound, row.loss, row.kl] == pytest.approx([found.bound, found.sampled_loss, found.kl], rel=1e-4)
    assert (row.m, row.N, row.K, row.K_if_picked) == (200, 1000, 1, 4) and row.seconds > 0
    assert table.failure.isna().all() and table.doubts.isna().all()
    assert load(row.run).certificate.bound == row.bound and verify(row.run, X, Y, draws=1000)
    assert pd.read_csv(tmp_path / "sweep.csv").bound.tolist() == pytest.approx(table.bound.tolist(), 1e-12)

    pick = table[table.width == 4].best()  # a part of the table still pays for the whole
    own = load(pick.run).certificate
    assert pick.options["width"] == 4 and pick.confidence == 0.965 and "K = 4 and δ′ = 0.01/4" in repr(pick)
    assert pick.bound == pytest.approx(replace(own, delta=0.025 / 4, delta_prime=0.01 / 4).bound)
    assert table.best().bound == table.bound_if_picked.min() < table.best(runs=100).bound
    with pytest.raises(ValueError, match="at least 4"):
        table.best(runs=2)

    (ax,) = table.plot_bound("width").axes
    assert ax.collections[0].get_offsets().tolist() == table[["width", "bound"]].values.tolist()
    assert ax.lines[0].get_ydata().tolist() == table.groupby("width").bound.median().tolist()


def test_an_interrupted_sweep_carries_on_and_a_grown_grid_reuses_it(tmp_path):
    def run(started, **grid):
        return sweep(X, Y, grid=grid, out=tmp_path, callback=started, **SMALL)

    with pytest.raises(KeyboardInterrupt):
        run(Started(stop_at=3), width=[4, 5, 6])
    first = run(started := Started(), width=[4, 5, 6])
    assert len(started) == 1
    grown = run(started := Started(), seed=[0, 1], width=np.arange(4, 7))
    assert len(started) == 3 and grown.seconds[:3].tolist() == first.seconds.tolist()

    Path(first.run[0], "weights.safetensors").write_bytes(b"")
    shutil.rmtree(first.run[1])
    shutil.copytree(first.run[2], first.run[1])
    with pytest.warns(UserWarning, match="not as the sweep saved it"), pytest.warns(match="3 more from earlier"):
        again = run(started := Started(), width=[4, 5, 6])
    assert len(started) == 2 and again.bound.tolist() == first.bound.tolist() and set(again.K_if_picked) == {6}


def test_a_folder_is_never_reused_for_other_data_or_options(tmp_path):
    def run(x=X, y=Y, out=tmp_path / "sweep", **options):
        return sweep(x, y, grid={"width": [4]}, out=out, **SMALL | options)

    with pytest.warns(match="1 of the 1 runs failed"):
        run(y=Y[:5])  # which leaves the folder free
    first = run(confidence=0.9)
    with pytest.warns(match="1 more from earlier"):
        second = run(epochs=3)
    assert second.run[0] != first.run[0] and (second.best().runs, second.best().confidence) == (2, 0.9325)
    assert "mean over the 2 runs" in repr(second.best()) and second.best(runs=5).confidence == 0.913
    assert (first.best().runs, first.best().confidence) == (2, 0.9325) and first.best().bound > first.bound[0]
    for x, y in ((X + 1e-6, Y), (X, Y[::-1])):
        with pytest.raises(FileExistsError, match="other data"):
            run(x, y)
    with pytest.raises(FileExistsError, match=r"no sweep\.json"):
        run(out=tmp_path)
    listing = json.loads((file := tmp_path / "sweep/sweep.json").read_text())
    listing["runs"][first.key[0]]["folder"] = f"../{first.key[0][:8]}"
    for text in ("{", json.dumps(listing)):
        file.write_text(text)
        with pytest.raises(ValueError, match="damaged"):
            run()


def test_the_same_rows_are_known_in_any_container(tmp_path):
    np.savez(tmp_path / "toy.npz", x=X, y=Y)
    np.save(tmp_path / "x.npy", X)
    started, mapped = Started(), np.load(tmp_path / "x.npy", mmap_mode="r")
    for data in ((tmp_path / "toy.npz",), (X, Y), (mapped, Y), (torch.tensor(X), torch.tensor(Y))):
        table = sweep(*data, grid={"width": [4]}, out=tmp_path / "sweep", callback=started, **SMALL)
    assert len(started) == 1 and table.failure[0] is None


def test_a_run_leaves_the_users_modules_as_their_keys_know_them():
    model, features = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)), nn.Linear(X.shape[1], 4)
    options = SMALL | {"model": model, "features": features, "prior": "normal"}
    first = sweep(X, Y, grid={"pretrained": [False, True]}, **options)
    assert first.failure.isna().all()
    assert [point.key for point in grid_points({"pretrained": [False, True]}, options)] == first.key.tolist()


def test_paying_for_more_runs_than_were_made_shares_the_sampling_among_them_all():
    table = sweep(X, Y, grid={"seed": [0]}, width=4, prior_candidates=100, **SMALL)
    assert table.best(paid=100).bound == replace(table.best().own, delta_prime=0.01 / 100).bound


def test_a_wrapper_is_known_by_its_own_code():
    wrappers = [functools.wraps(nn.functional.relu)(each) for each in (lambda t: t.relu(), lambda t: t.cos())]
    assert len(set(map(content_digest, wrappers))) == 2


def test_failures_stop_nothing_and_are_paid_for():
    with pytest.warns(match="2 of the 3 runs failed"):
        table = sweep(X, Y, grid={"lr": [1e6, -1, 0.1]}, width=4, **SMALL)
    assert "diverged" in table.failure[0] and "positive" in table.failure[1]
    assert table.bound.notna().tolist() == [False, False, True] and table.best().prior_candidates == 3
    with pytest.raises(ValueError, match="none of these runs"):
        table[:2].best()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"grid": {"widht": [4]}}, "did you mean 'width'"),
        ({"grid": [{"width": [4]}, {"sede": [1]}]}, "did you mean 'seed'"),
        ({"grid": {"width": [4]}, "epoch": 1}, "did you mean 'epochs'"),
        ({"grid": {"width": [4]}, "lr": 0}, "positive"),
        ({"grid": {"width": [4]}, "width": 5}, "both on the grid"),
        ({"grid": {"activation": "relu"}}, "list of values"),
        ({"grid": {"width": []}}, "no value"),
        ({"grid": {}}, "must map options"),
        ({"grid": {"width": [4]}, "resume": True}, "takes no resume"),
        ({"grid": {"width": [4]}, "n_jobs": 0}, "number of jobs"),
        ({"grid": {"width": [4]}, "threads": 0}, "threads"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        sweep(X, Y, out=tmp_path / "sweep", **arguments)
    assert not list(tmp_path.iterdir())


def test_every_kind_of_certificate_pays_as_a_smaller_delta_would():
    grid = [
        {name: [value] for name, value in options.items()}
        for options in (
            FIXED | {"per_class": True, "prior_candidates": 2**70},
            {"method": "compression"},
            SMALL | {"width": 4, "inequality": "catoni", "guarantees": [Recall(1)]},
            SMALL | {"width": 4, "inequality": lambda *figures: catoni(*figures), "guarantees": [Recall(1)]},
        )
    ]
    table = sweep(X, Y, grid=grid)
    picks = [table.pick(place) for place in range(4)]
    assert ["taken on trust" in said(pick) for pick in picks] == [False, False, False, True]
    with pytest.warns(match="differ in their guarantees"):
        table.best()
    for pick in picks[:3]:
        divided = replace(pick.own, delta=0.025 / 4, delta_prime=0.01 / 4).statements
        assert pick.guarantees.bound.tolist() == pytest.approx([each.bound for each in divided])
    assert picks[3].statements == picks[2].statements and table.K_if_picked.tolist() == [2**72, 4, 4, 4]
    assert table["worst class"][0] == max(picks[0].own.class_bounds.values())
    assert table["recall (1)"][2] == picks[2].own.statements[1].bound


def test_a_picked_threshold_keeps_the_count_that_it_was_allowed():
    found = fit(X, Y, guarantees=[Recall(1, at_least=0.6)], **FIXED).certificate
    place, claim = next((place, each) for place, each in enumerate(found.claims) if each.role == "target")
    level = math.exp(found._log_level(claim.share))
    allowed = max(k for k in range(claim.rows) if beta.isf(level, k + 1, claim.rows - k) <= 0.4)
    tied = replace(found, claims=tuple(replace(each, count=0) if each is claim else each for each in found.claims))
    floor = 1 - beta.isf(level / 1000, allowed + 1, claim.rows - allowed)
    assert picked_from(tied, 1000)[place].bound == pytest.approx(floor, abs=1e-6)
    assert replace(tied, prior_candidates=1000).statements[place].bound > floor + 0.05  # a new K alone claims too much


def test_tables_with_groups_text_numbers_and_modules(plants, tmp_path):
    plants["plot"] = np.arange(150) // 2
    words = [f"the plant grew {['well', 'badly'][label % 2]} on day {day}" for day, label in enumerate(Y)]
    quick = {"width": 4, "epochs": 1, "prior_epochs": 2, "networks": 1, "predictor": "fixed"}
    cases = [
        (plants, "kind", quick | {"groups": "plot", "guarantees": [Error(by="soil")]}, "error (soil=clay)"),
        (plants[["height", "shade"]], "shade", quick | {"task": "regression"}, "measured mean width"),
        (words, Y % 2, {"method": "compression"}, "bound"),
        (X, Y, SMALL | {"model": nn.Linear(X.shape[1], 3), "prior": "normal"}, "kl"),
    ]
    for place, (x, y, options, column) in enumerate(cases):
        with warnings.catch_warnings(action="ignore"):
            table = sweep(x, y, grid={"seed": [1]}, out=tmp_path / str(place), **options)
        assert table.failure.tolist() == [None] and table[column].notna().all()
        assert table.best().statements == table.best().own.statements
        assert ("a random row of a new group" in said(table.best())) == ("groups" in options)


def test_doubts_reach_the_table_and_warn_once_and_threads_are_put_back():
    before, started = torch.get_num_threads(), Started()
    with parallel_config(backend="threading"), pytest.warns(match="may be void") as caught:
        options = SMALL | {"width": 4, "callback": started, "n_jobs": 2, "threads": before + 1}
        table = sweep(X[:20].repeat(5, axis=0), Y[:20].repeat(5), grid={"seed": range(3)}, **options)
    assert len(caught) == 1 and table.doubts.notna().all() and "may be void" in repr(table.best())
    with ThreadPoolExecutor(1) as later:
        assert started == [before + 1] * 3 and later.submit(torch.get_num_threads).result() == before


def test_keys_tell_apart_what_a_saved_run_calls_custom(tmp_path):
    def key(**options):
        return grid_points({"seed": [0]}, options)[0].key

    def defined(source):
        exec(f"class Net(nn.Module):\n  def forward(self, x): return {source}", found := {"nn": nn, "__name__": "mine"})
        return found["Net"]

    assert key(model=nn.Linear(3, 2)) == key(model=nn.Linear(3, 2)) != key(model=nn.Linear(3, 2, bias=False))
    assert key(model=nn.Linear(3, 2), pretrained=True) != key(model=nn.Linear(3, 2), pretrained=True)
    assert key(model=defined("x.relu()")) == key(model=defined("x.relu()")) != key(model=defined("x.tanh()"))
    named = [eval("lambda t: t.x", {"__name__": "mine", "x": x}) for x in (1, 2)]  # an attribute is no variable
    assert key(activation=named[0]) == key(activation=named[1])
    assert key(groups=np.arange(4)) != key(groups=np.arange(4) // 2) and key(cache="here") == key()
    digests = set()
    for content in (b"one", b"two"):
        (tmp_path / "picture.png").write_bytes(content)
        digests |= {content_digest(tmp_path), key(backbone=str(tmp_path))}
    assert len(digests) == 4


def test_objects_on_one_grid_never_merge():
    frozen = copy.deepcopy(model := nn.Linear(3, 2)).requires_grad_(False)
    for pretrained in (False, True):
        one, other = (grid_points({"model": [each]}, {"pretrained": pretrained})[0] for each in (model, frozen))
        assert one.key != other.key
    points = grid_points([{"model": [model, copy.deepcopy(model)]}, {"model": [model], "seed": [0]}], {})
    assert len({point.key for point in points}) == len(points) == 2


def test_code_that_cannot_be_followed_is_never_reused(tmp_path):
    (mine := ModuleType("mine")).f = torch.tanh

    def importing(t):
        from torch import tanh

        return tanh(t)

    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.trace(lambda t: t.tanh(), torch.ones(1))
    for function in (importing, scripted, functools.cache(lambda t: t.tanh()), lambda t: mine.f(t)):
        assert content_digest(function) is None
    assert all(map(content_digest, (torch.tanh, np.tanh, nn.functional.gelu, nn.GELU(), Recall(1), lambda t: -t)))
    for mine.f in (torch.tanh, torch.relu):
        with pytest.warns(UserWarning) as caught:
            table = sweep(X, Y, grid={"activation": [function]}, width=4, out=tmp_path, **SMALL)
        assert "An edit to activation" in str(caught[0].message)
    assert table.kl[0] == pytest.approx(fit(X, Y, activation=function, width=4, **SMALL).certificate.kl, 1e-4)
    assert table.best().runs == 2


def test_the_best_regression_has_the_narrowest_intervals():
    options = {"task": "regression", "width": 8, "epochs": 1, "networks": 1, "prior_candidates": 2}
    with warnings.catch_warnings(action="ignore"):
        table = sweep(X, 3 * X[:, 0], grid={"prior_epochs": [1, 40]}, **options)
    widths = table["measured mean width"]
    assert widths[1] < widths[0] and table.best().options["prior_epochs"] == 40
    table._picks[table.key[0]].__dict__["statements"] = (replace(table.pick(0).statements[0], bound=0.0),)
    assert table.best().options["prior_epochs"] == 40  # even if the other has the lower bound
    assert f"mean width was {widths[1]:.4g}" in said(table.best()) and "pick with paid=2" in said(table.best())

    paid = table.best(paid=2)
    assert 2 * paid.prior_candidates == 2 * paid.own.prior_candidates == table.best().prior_candidates
    assert all(each.met for each in paid.statements) and "not met" not in said(paid)
    assert table.pick(1, runs=6, paid=2).statements == table.pick(1, runs=3).statements
    for wrong, cause in (({"row": 1, "paid": 3}, "prior_candidates=2"), ({"row": 2}, "0 rows")):
        with pytest.raises(ValueError, match=cause):
            table.pick(**wrong)


def test_a_pick_says_that_the_error_missed_its_target():
    with pytest.warns(match="target was not met"):
        table = sweep(X, Y, grid={"seed": [0]}, guarantees=[Error(at_most=0.001)], **FIXED)
    assert "A target was not met. The aim was that its answer is wrong in at most 0.1%" in said(table.best())


def test_a_saved_sweep_is_carried_on_and_counted(tmp_path):
    """The folder is a fixture of format 1 of sweep.json. Never make it again."""
    folder, x = shutil.copytree(Path(__file__).parents[1] / "format_3/sweep", tmp_path / "sweep"), np.arange(80.0) % 7
    x, saved = x.reshape(40, 2), pd.read_csv(folder / "sweep.csv")
    options = {"width": 2, "epochs": 1, "draws": 40, "natural_duplicates": True, "device": "cpu"}
    with pytest.warns(match="1 more from earlier"):
        table = sweep(x, x[:, 0] > 2, grid={"seed": [1]}, out=folder, callback=pytest.fail, **options)
    assert table.bound[0] == pytest.approx(saved.bound[1]) and table.best().runs == 2
