"""The pickles and saved runs of release 71bde3f. The files that they read must never be regenerated."""

import pickle
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

from wide_stoch_pac import certify, load, stochastic, verify
from wide_stoch_pac.base.names import resolve

HERE = Path(__file__).parent
RUNS = sorted(folder.name for folder in (HERE / "71bde3f").iterdir())


@pytest.fixture(scope="module")
def pickled():
    pytest.importorskip("pandas", "3", "the file holds a DataFrame that pandas 3 pickled")
    return pickle.loads((HERE / "71bde3f.pickle").read_bytes())


def own_module():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))


def assert_same_json(now, then):
    if isinstance(then, dict):
        for key in then:
            assert_same_json(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_same_json(*pair)
    else:
        assert now == (pytest.approx(then, abs=1e-10) if isinstance(then, float) else then)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_whole_from_its_folder_and_from_its_pickle(pickled, name, tmp_path):
    then, again = pickled["runs"][name], {"model": own_module()} if name == "own_module" else {}
    x = list(map(Image.fromarray, then["x"])) if name == "pictures" else then["x"]
    then["run"].save(tmp_path / "run")
    for run in (then["run"], load(HERE / "71bde3f" / name, **again), load(tmp_path / "run", **again)):
        assert_same_json(run.to_json(), then["record"])
        assert run.predict(x, seed=0).tolist() == then["predictions"]
        assert run.certificate.sentence() in run.summary()
    assert verify(HERE / "71bde3f" / name, x, pickled["labels"], draws=600, **again).certificate is not None


def test_other_pickled_objects_work(pickled):
    x, y = pickled["runs"]["randomised"]["x"], pickled["labels"]
    assert pickled["estimator"].predict(x).tolist() == pickled["estimator's predictions"]
    assert pickled["verification"].passed and "Verified" in str(pickled["verification"])
    assert pickled["values"][0].to_json()["width"] == 3 and 0 < pickled["values"][1].share(1000) < 1
    twin = stochastic(own_module(), torch.tensor(x[:8]).float())
    twin.load_state_dict(pickled["state_dict"])
    first, second = (certify(net, x, y, predictor="fixed").certificate for net in (pickled["stochastic"], twin))
    assert first == second


def test_a_pickled_built_in_is_still_the_built_in(pickled):
    for kind, named in pickled["built_in"].items():
        assert [name for name, then in named.items() if then != resolve(kind, name)] == [], kind
