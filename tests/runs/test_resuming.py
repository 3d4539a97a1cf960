"""Each long stage carries on from where it was stopped, to the run that an unbroken fit gives."""

import shutil

import numpy as np
import pytest
import torch

from wide_stoch_pac import fit
from wide_stoch_pac.base import stages
from wide_stoch_pac.base.stages import followed_by, map_rows, tracked
from wide_stoch_pac.certification import samplers
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.fitting.checkpoints import Checkpoints
from wide_stoch_pac.fitting.pipeline import Monitor

X, Y = toy_clusters(600)
SMALL = {"width": 8, "epochs": 1}


def stop_at(stage, calls):
    seen = []

    def progress(now, done, total):
        seen.extend([done] * (now == stage))
        if len(seen) == calls:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize(
    ("stage", "calls", "options"),
    [
        ("prior", 30, {"predictor": "fixed", "prior_epochs": 9, "width": 40, "epochs": 1, "networks": 1}),
        ("certificate", 7, SMALL | {"draws": 3000}),
        ("certificate", 7, SMALL | {"draws": 10, "sampler": "weights"}),
        ("posterior", 3, SMALL | {"draws": 1, "epochs": 2, "search": {"ratio": [1, 2]}}),
    ],
)
def test_a_stage_carries_on(tmp_path, monkeypatch, stage, calls, options):
    monkeypatch.setattr(samplers, "block_rows", lambda net: 250)
    heard, resumed = [], []
    unbroken = fit(X, Y, progress=lambda *now: heard.append(now), **options)
    with pytest.raises(KeyboardInterrupt):
        fit(X, Y, progress=stop_at(stage, calls), checkpoint=Checkpoints(tmp_path, every=0), **options)
    run = fit(X, Y, progress=lambda *now: resumed.append(now), checkpoint=tmp_path, resume=True, **options)
    assert run.to_json() == unbroken.to_json() and not tmp_path.exists()
    assert resumed == heard[-len(resumed) :] and len(resumed) <= len(heard) - calls + 1


def test_a_tables_prior_reports_every_step_of_its_members():
    heard = []
    options = {"predictor": "fixed", "prior_epochs": 2, "epochs": 0, "networks": 1}
    total = sum(curve.length for curve in fit(X, Y, progress=lambda *now: heard.append(now), **options).prior_history)
    assert heard == [("prior", done, total) for done in range(1, total + 1)]


@pytest.mark.parametrize(
    ("features", "x", "power", "computed"),
    [
        ("centre", torch.arange(9.0), 2, [0, 6, 8]),
        ("centre", torch.arange(9.0).clamp(max=4), 2, [0, 2, 4, 6, 8]),
        ("centre", torch.arange(9.0), 3, [0, 2, 4, 6, 8]),
        ("custom", torch.arange(9.0), 2, [0, 2, 4, 6, 8]),
    ],
)
def test_kept_features_serve_only_the_same_built_in_map_of_the_same_rows(tmp_path, features, x, power, computed):
    def run(x, power, stop):
        def compute(rows):
            if rows.start == stop:
                raise KeyboardInterrupt
            starts.append(rows.start)
            return (x[rows] + 1) ** power

        starts, store = [], Checkpoints(tmp_path, every=0)
        store.open({"features": features}, resume=True)
        with followed_by(Monitor(checkpoint=store)):
            return map_rows(compute, len(x), 2, "computing features", lambda: [x]), starts

    with pytest.raises(KeyboardInterrupt):
        run(torch.arange(9.0), 2, stop=6)
    result, starts = run(x, power, stop=None)
    assert torch.equal(result, (x + 1) ** power) and starts == computed


def test_a_fit_keeps_the_features_of_a_built_in_map(tmp_path):
    pictures = np.random.RandomState(0).rand(600, 4, 4)
    options = SMALL | {"features": "standardise", "draws": 1}
    with pytest.raises(KeyboardInterrupt):
        fit(pictures, Y, progress=stop_at("posterior", 1), checkpoint=Checkpoints(tmp_path, every=0), **options)
    assert len(list(tmp_path.glob("stage-rows*"))) == 2
    resumed = fit(pictures, Y, checkpoint=tmp_path, resume=True, **options)
    assert resumed.to_json() == fit(pictures, Y, **options).to_json()


def test_a_damaged_checkpoint_is_refused(tmp_path):
    options = SMALL | {"draws": 10, "sampler": "weights", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        fit(X, Y, progress=stop_at("certificate", 3), checkpoint=Checkpoints(tmp_path / "whole", every=0), **options)
    files = sorted((tmp_path / "whole").iterdir())
    assert len(files) == 3
    for file in files:
        content = np.frombuffer(file.read_bytes(), np.uint8)
        flips = [content ^ (np.arange(len(content)) == place) for place in range(5, len(content), len(content) // 5)]
        for damaged in (content[:-1], *flips):
            folder = shutil.copytree(file.parent, tmp_path / "damaged", dirs_exist_ok=True)
            (folder / file.name).write_bytes(damaged.tobytes())
            with pytest.raises(ValueError, match="is damaged"):
                fit(X, Y, checkpoint=folder, **options)


def test_only_a_long_loop_shows_a_bar(capsys, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    assert list(tracked(range(3), "counting")) == [0, 1, 2] and not capsys.readouterr().err
    monkeypatch.setattr(stages, "QUIET_SECONDS", 0)
    assert list(tracked(range(3), "counting")) == [0, 1, 2] and "counting:   0%" in capsys.readouterr().err
