"""The command `sweep`."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest

from wide_stoch_pac import load
from wide_stoch_pac.bounds.statements import round_up
from wide_stoch_pac.experiments.tables import results_table

QUICK = ["--epochs", 1, "--prior-epochs", 2, "--draws", 300]


def test_a_sweep_reads_and_trains_as_train_does_and_carries_on(cli, plants):
    plants.to_csv("plants.csv", sep=";", decimal=",", index=False)
    flags = ["plants.csv", *QUICK, "--by", "soil", "--drop", "shade"]
    status, out, err = cli("sweep", *flags, "--grid", "width=4,6/6", "--grid", "lr=0.1,1e9", "--plot", "bound.svg")
    table = pd.read_csv("sweep/sweep.csv")
    assert status == 1 and table.failure.notna().tolist() == [False, True] * 2 and err.count("failed with") == 2
    assert "K = 4" in out and round_up(table.bound_if_picked.min()) in out and "<svg" in Path("bound.svg").read_text()
    trained = json.loads(cli("train", *flags, "--width", "6,6", "--lr", 0.1, "--json")[1])
    assert load(table.run[2]).to_json()["data"] == trained["data"] and table.kl[2] == pytest.approx(trained["kl"], 1e-3)
    assert cli("verify", table.run[2], "--data", "plants.csv", "--draws", 300)[0] == 0

    status, out, err = cli("sweep", *flags, "--grid", "width=4", "--lr", 0.1, "--csv", "--runs", 50)
    assert "K = 50" in err
    assert status == 0 and "from the folder" in err and pd.read_csv(io.StringIO(out)).K_if_picked.tolist() == [4]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--grid", "widht=4"], "did you mean 'width'"),
        (["--grid", "width=four"], "cannot read"),
        (["--grid", "width=4", "--grid", "width=5"], "twice"),
        (["--grid", "width=4", "--width", 5], "both on the grid"),
        (["--grid", "drop=a,b"], "cannot be on the grid"),
        (["--grid", "width=4", "--plot", "bound.txt"], "--plot names"),
        (["--grid", "width=4", "--delta", 2], "delta must"),
    ],
)
def test_bad_flags_are_refused_before_any_work(cli, flags, cause):
    status, out, err = cli("sweep", "toy", *flags)
    assert (status, out) == (2, "") and cause in err and not list(Path().iterdir())


def test_picked_rows_are_not_called_mistakes():
    results = Path(__file__).parents[2] / "results"
    for target, headings in {"compression": [False, True], "sealed": [True, True], "models": [True, False]}.items():
        header = results_table(json.loads(file.read_bytes()) for file in (results / target).glob("*.json"))
        assert [name in header for name in ("Mistakes", "Picked rows")] == headings
