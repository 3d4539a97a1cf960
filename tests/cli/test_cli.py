"""The command line, from flags to exit status."""

import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from wide_stoch_pac import fit, load
from wide_stoch_pac.bounds.statements import round_up
from wide_stoch_pac.cli.flags import main
from wide_stoch_pac.cli.option_flags import as_flag
from wide_stoch_pac.data.datasets import load_dataset, toy_clusters
from wide_stoch_pac.tables.messages import option_style

SMALL = ["--width", 20, "--epochs", 5, "--draws", 3000]
PROGRAM = [sys.executable, "-c", "import sys; from wide_stoch_pac.cli.flags import main; sys.exit(main())"]


def test_help_does_not_import_torch():
    done = subprocess.run(
        [PROGRAM[0], "-X", "importtime", *PROGRAM[1:], "train", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "--objective" in done.stdout
    usual = done.stdout.split("most people need:")[1].split("\n\n")[0]
    assert usual.count("\n  --") == 13 and "--label" in usual and "--objective" not in usual
    assert "--recall" in done.stdout.split(usual)[1].split("\n\n")[1]
    assert "wide_stoch_pac.fitting.settings" in done.stderr and "torch" not in done.stderr


def test_train_states_the_guarantee_and_saves(cli):
    status, out, err = cli("train", "toy", *SMALL, "--out", "runs/a")
    assert status == 0 and "running bound" in err and "running bound" not in out
    assert f"at most {round_up(load('runs/a').certificate.bound)}" in out and "96.5%" in out and "test error" in out
    assert "--prior-candidates by R" in out and err.count("only a guide") == 1
    assert [item.name for item in Path("runs").iterdir()] == ["a"]


def test_json_is_the_certificate_file_and_nothing_else(cli):
    assert cli("train", "toy", *SMALL, "--out", "a", "--json")[1] == Path("a/certificate.json").read_text()
    with option_style(as_flag):
        assert cli("train", "toy", *SMALL, "--technical")[1].strip() == load("a").summary(technical=True)


def test_a_part_of_mnist_pays_for_the_tuning_of_its_features(cli):
    more = ["--features", "deskew", "--prior-candidates", 3]
    mnist = load_dataset("mnist")
    np.savez("some.npz", x=mnist.x[:1000], y=mnist.y[:1000])
    record = json.loads(cli("train", "some.npz", "--width", 2, "--epochs", 0, "--draws", 1, "--json", *more)[1])
    assert record["prior_candidates"] == 3 * 2**192


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "mnsit"], "unknown data 'mnsit'"),
        (["train", "toy", "--delta", 1], "delta"),
        (["train", "toy", "--objective", "hinge"], "unknown objective"),
        (["train", "toy", "--width", "wide"], "cannot read 'wide'"),
        (["train", "toy", "--device", "cuda:99"], "not available"),
        (["train", "toy", "--label", "y"], "CSV"),
        (["train", "toy", "--out", "taken"], "notes.txt"),
        (["train", "toy", "--out", "taken", "--overwrite"], "notes.txt"),
        (["train", "toy", "--out", "taken/notes.txt/run"], "cannot write"),
        (["verify", "taken"], "no certificate.json"),
        (["predict", "absent", "toy"], "not a whole saved run"),
        (["reproduce", "table1", "--row", "nonesuch"], "unknown row"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, arguments, cause):
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("mine")
    status, out, err = cli(*arguments)
    assert (status, out) == (2, "") and err.count("\n") == 1 and cause in err
    assert Path("taken/notes.txt").read_text() == "mine"


def test_divergence_saves_nothing(cli):
    status, out, err = cli("train", "toy", *SMALL, "--lr", 1e6, "--out", "a")
    assert (status, out) == (2, "") and "diverged" in err and not list(Path().iterdir())


def test_a_table_from_file_to_prediction(cli, plants):
    plants.to_csv("clean.csv", index=False)
    plants.to_csv("excel.csv", sep=";", decimal=",", encoding="cp1252", lineterminator="\r\n")
    plants.iloc[:, 2::-1].to_csv("new.csv", index=False)
    status, out, err = cli("train", "clean.csv", *SMALL, "--prior-epochs", 30, "--technical", "--out", "a")
    assert status == 0 and "'kind'" in err and "held-out bound" in out
    assert cli("train", "excel.csv", *SMALL, "--prior-epochs", 30, "--technical")[1] == out
    assert fit(plants, "kind", width=20, prior_epochs=30, epochs=5, draws=3000).certificate == load("a").certificate

    assert cli("verify", "a", "--data", "excel.csv", "--draws", 3000)[0] == 0
    status, out, _ = cli("verify", "a")
    assert status == 0 and "not checked loss" in out
    plants.assign(soil=plants.soil.shift(1)).to_csv("other.csv", index=False)
    assert cli("verify", "a", "--data", "other.csv")[0] == 1

    header, *labels = csv.reader(io.StringIO(cli("predict", "a", "new.csv", "--seed", 0)[1]))
    expected = load("a").predict(plants, seed=0)
    assert header == ["kind"] and [label for (label,) in labels] == [name.replace("=", "'=") for name in expected]


def test_npz(cli):
    x, y = toy_clusters(100)
    np.savez("data.npz", x=x, y=y - 1)
    assert cli("train", "data.npz", *SMALL, "--epochs", 300, "--out", "a")[0] == 0  # enough to learn every class
    assert cli("verify", "a", "--data", "data.npz", "--draws", 3000)[0] == 0
    assert set(cli("predict", "a", "data.npz", "--rule", "vote", "--seed", 0)[1].split()) == {"label", "-1", "0", "1"}


# The signal comes from inside, so that a short run cannot finish before it arrives.
KILL_AT_THE_FIRST_EPOCH = """
import signal, sys, types
def write(text):
    if text.startswith("epoch"):
        signal.raise_signal(signal.SIGKILL)
sys.stderr = types.SimpleNamespace(write=write, flush=lambda: None)
"""


def killed(command, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    return subprocess.run([*PROGRAM[:2], KILL_AT_THE_FIRST_EPOCH + PROGRAM[2], *command]).returncode


def interrupted(command, monkeypatch):
    def write(text):
        if text.startswith("epoch"):
            signal.default_int_handler(signal.SIGINT, None)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", SimpleNamespace(write=write, flush=lambda: None))
        return main(command)


@pytest.mark.parametrize(("stop", "stopped"), [(interrupted, 130), (killed, -9)])
def test_resume_reaches_the_same_result(cli, stop, stopped, monkeypatch):
    sizes = ["--width=10", "--epochs=8", "--batch-size=500", "--draws=3000"]
    command = ["train", "toy", *sizes, "--schedule=paper-steps", "--json"]
    assert stop([*command, "--out", "a"], monkeypatch) == stopped and not Path("a").exists()

    assert "unfinished run" in cli(*command, "--out", "a")[2]
    assert "different seed" in cli(*command, "--out", "a", "--resume", "--seed", 1)[2]
    assert cli(*command, "--out", "a", "--preset", "best")[0] == 2  # no mistake may cost the checkpoint
    status, resumed, err = cli(*command, "--out", "a", "--resume")
    assert status == 0 and "epoch 1/8" not in err and "epoch 8/8" in err and not Path("a.checkpoint").exists()
    assert resumed == cli(*command)[1]


def test_resume_finishes_the_report_after_a_kill(cli, monkeypatch, tmp_path_factory):
    """A kill leaves the files as they are at that instant, so the test carries on from a copy of them."""
    command = ["train", "toy", "--width=4", "--epochs=0", "--draws=1", "--out=a", "--report=page.html"]
    left = tmp_path_factory.mktemp("killed") / "left"

    def copy_while_the_report_is_a_draft(_):
        if list(Path().glob(".page.html.draft-*")) and not left.exists():
            shutil.copytree(".", left)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_while_the_report_is_a_draft)
        cli(*command)
    monkeypatch.chdir(left)
    assert list(Path().glob(".page.html.draft-*")) and load("a")

    Path("a").rename("ours")
    fit(*toy_clusters(50), width=4, epochs=0, draws=1).save("a")
    assert "holds a run" in cli(*command, "--resume")[2] and load("a").certificate.m == 50
    shutil.rmtree("a")
    Path("ours").rename("a")
    assert cli(*command, "--resume")[0] == 0 and sorted(os.listdir()) == ["a", "page.html"]


def test_a_request_to_terminate_leaves_only_what_resume_needs(cli, monkeypatch):
    def terminate(_):
        if list(Path().glob(".a.draft-*")):
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", terminate)
        status, _, err = cli("train", "toy", *SMALL, "--out=a")
    assert status == 143 and "--resume" in err and os.listdir() == ["a.checkpoint"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_doubt_is_stated_once(cli):
    x, y = toy_clusters(50)
    np.savez("copies.npz", x=np.tile(x, (3, 1)), y=np.tile(y, 3))
    _, out, err = cli("train", "copies.npz", *SMALL)
    assert "may be void" in out and "void" not in err
    assert cli("train", "copies.npz", *SMALL, "--json")[2].count("may be void") == 1


def test_train_says_what_is_running_and_which_network_is_kept(cli, plants):
    plants.to_csv("plants.csv", index=False)
    err = cli("train", "plants.csv", "--predictor=fixed", "--prior-epochs=40", "--epochs=1", "--out=a")[2]
    said = ["first stage of training: 100%", "only the better is kept", "epoch 1/1", "first network was the better"]
    assert load("a").certificate.argument == "prior" and sorted(said, key=err.index) == said


def test_reproduce_carries_on_and_never_reuses_other_settings(cli):
    trial = ["reproduce", "table2", "--examples", 100, "--width", 10, "--epochs", 1, "--draws", 100]
    assert cli(*trial, "--row", "lbd")[2].count("training") == 1
    status, out, err = cli(*trial)
    assert (status, err.count("training"), err.count("stored")) == (0, 3, 1)
    assert out == Path("reproduced/table2.md").read_text(encoding="utf-8") and "0.2807" in out
    assert cli(*trial, "--prior", "normal")[2].count("training") == 4


def test_reproduce_records_and_figures(cli):
    trial = ["--examples", 40, "--width", 10, "--epochs", 1, "--draws", 100]
    assert cli("reproduce", "records", "--row", "Binary MNIST", *trial)[0] == 0
    (saved,) = Path("reproduced/records").glob("*/certificate.json")
    assert load(saved.parent).certificate.prior_candidates >= 2**64
    assert cli("reproduce", "figure2", "--width", 20, "--draws", 2000)[0] == 0
    assert Path("reproduced/figure2.png").read_bytes().startswith(b"\x89PNG")


def test_bench_adds_a_named_job_to_its_report(cli):
    trial = ["bench", "--examples", 100, "--repeats", 1, "--width", 10]
    assert cli(*trial, "--job", "epoch, 2")[0] == cli(*trial, "--job", "epoch, 10")[0] == 0
    status, _, err = cli(*trial, "--job", "epoch, 2", "--width", 12)
    assert status == 2 and "other sizes" in err
    assert list(json.loads(Path("bench.json").read_text())["results"]) == [
        "floor",
        "epoch, 2 classes",
        "epoch, 10 classes",
    ]
