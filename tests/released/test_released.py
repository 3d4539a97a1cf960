"""Programs, pickles and runs made with a released version keep working. The files here must never be regenerated."""

import json
import pickle
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from surface import describe, flags
from wide_stoch_pac.datasets import toy_clusters
from wide_stoch_pac.names import BUILT_IN

from wide_stoch_pac import StochasticNet, certify, load, verify

HERE = Path(__file__).parent
RELEASES = {file.stem: json.loads(file.read_bytes()) for file in sorted(HERE.glob("*.json"))}


def assert_accepts_the_same_calls(now, then):
    """Every old parameter keeps its name, kind, default and place, and every new one is optional."""
    if then is None:
        return
    positional = [parameter for parameter in then if parameter[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in then if parameter not in now] == []
    assert [name for name, kind, default in now if default == "required" and [name, kind, default] not in then] == []


@pytest.mark.parametrize(("release", "path"), [(name, path) for name in RELEASES for path in RELEASES[name]["modules"]])
def test_every_released_name_is_where_it_was(release, path):
    module, names = import_module(path), RELEASES[release]["modules"][path]
    assert set(names) <= set(getattr(module, "__all__", ()))
    for name, then in names.items():
        now = describe(getattr(module, name))
        if name == "Examples":  # a union of types, spelt as a string, which may gain members
            assert set(then["value"].split(" | ")) <= set(now["value"].split(" | "))
        elif name != "NEWEST_FORMAT":  # which grows by design
            assert now.get("value") == then.get("value"), name
        assert_accepts_the_same_calls(now.get("parameters"), then.get("parameters"))
        for member, signature in then.get("members", {}).items():
            assert_accepts_the_same_calls(now["members"][member], signature)


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_flag_keeps_its_default_and_choices(release):
    now = flags()
    for command, then in RELEASES[release]["flags"].items():
        for flag, (default, choices) in then.items():
            assert now[command][flag][0] == default and set(choices) <= set(now[command][flag][1]), (command, flag)


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_built_in_is_still_named(release):
    for kind, names in RELEASES[release]["names"].items():
        assert set(names) <= set(BUILT_IN[kind])


@pytest.fixture
def pickled():
    return pickle.loads((HERE / "ddb6921.pickle").read_bytes())


def test_released_pickles_open_and_work(pickled, tmp_path):
    (x, y), table = toy_clusters(60), pd.read_csv(HERE.parent / "format_1/plants.csv")
    run = pickled["run"]
    assert run.predict(x, seed=0).tolist() == pickled["predictions"]
    assert certify(run.net, x, y, draws=60).certificate.prior_candidates == 5
    with pytest.raises(ValueError, match="the prior has seen"):
        certify(pickled["learnt run"].net, x, y)
    pickled["table run"].save(tmp_path / "run")
    assert verify(tmp_path / "run", table, "kind", draws=600).certificate is not None
    assert pickled["estimator"].fit(x, y).predict(x).shape == (60,)
    assert pickled["values"][0].to_json()["width"] == 3


def test_a_released_state_dict_loads_into_its_twin_and_no_other(pickled):
    twin, stranger = (StochasticNet(4, 4, 3, "tanh", seed=seed) for seed in (0, 1))
    for net in (twin, stranger):
        net.load_state_dict(pickled["state_dict"])
    assert certify(twin, *toy_clusters(60), draws=60).certificate.kl == pytest.approx(pickled["run"].certificate.kl)
    with pytest.raises(ValueError, match="prior has been replaced"):
        certify(stranger, *toy_clusters(60))


def test_a_released_run_trained_on_bytes_still_takes_bytes(pickled):
    pixels, labels, features = pickled["bytes"]
    assert np.allclose(load(HERE / "bytes_run").features(pixels), features, atol=1e-6)
    assert verify(HERE / "bytes_run", pixels, labels, draws=6000).certificate is not None


def test_a_released_run_trained_on_bytes_refuses_them_divided(pickled):
    with pytest.raises(ValueError, match="trained on pictures from 0 to 255"):
        load(HERE / "bytes_run").predict(pickled["bytes"][0] / 255)


def test_the_views_of_a_provenance_can_still_be_set():
    net = StochasticNet(4, 4, 3)
    net.prior_candidates, net.recipe, net.seen = 7, {"name": "learnt"}, torch.tensor([3, 1])
    assert (net.prior_candidates, net.recipe, net.seen.tolist()) == (7, {"name": "learnt"}, [1, 3])
    assert certify(net, *toy_clusters(60), draws=60).certificate.prior_candidates == 7
