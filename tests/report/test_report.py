"""The HTML report: what it says, that the user's text stays text, and where it may be written."""

import base64
import json
import shlex
import shutil
import subprocess
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from page_reader import Page, check_no_jargon, check_the_gap, share
from scipy.stats import beta

from wide_stoch_pac import fit, load
from wide_stoch_pac.bounds.statements import Tally, round_up
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.report.advice import caveats
from wide_stoch_pac.report.assumptions import assumptions
from wide_stoch_pac.report.page import render_report
from wide_stoch_pac.saved.checksums import reseal

FORMAT_1 = Path(__file__).parents[1] / "format_1"
SMALL = {"width": 12, "epochs": 3}
X, Y = toy_clusters(300)


@pytest.fixture(scope="module")
def screening():
    labels = np.where(Y == 0, "ill", "well")
    return fit(X, labels, predictor="fixed", prior="normal", per_class=True, width=30, epochs=20)


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("prior", ["normal", "learnt"])
@pytest.mark.parametrize("predictor", [{"predictor": "fixed"}, {"draws": 2000}])
def test_every_kind_of_run_states_its_own_figures(predictor, prior, per_class):
    brief = SMALL | ({"prior_epochs": 20} if prior == "learnt" else {})
    run = fit(X, Y, prior=prior, per_class=per_class, prior_candidates=3, **predictor, **brief)
    page, claim = Page(render_report(run.record)), run.certificate
    for sentence in (claim.sentence(), *caveats(run.record), *assumptions(run.record)):
        assert " ".join(sentence.split()) in page.text

    assert check_the_gap(page, claim.bound) == pytest.approx(run.facts.tally.rate, abs=5.1e-5)
    check_no_jargon(page)

    lines, certified = page.table("True class", "Cases"), np.delete(Y, run.prior_rows if prior == "learnt" else [])
    assert [int(line[1]) for line in lines] == np.bincount(certified).tolist()
    if per_class:
        assert [share(line[3]) for line in lines] == [Decimal(round_up(bound)) for bound in claim.class_bounds.values()]
    assert ("did not count how often each answer" in page.text) != claim.deterministic
    assert ("the model learnt from these same cases" in page.text) == (getattr(claim, "argument", "") == "posterior")


def test_two_classes_get_each_answers_mistakes_a_confusion_matrix_and_a_forecast(screening):
    page, claim, said = Page(render_report(screening.record)), screening.certificate, screening.predict(X)
    truth = np.where(Y == 0, "ill", "well")
    for label, given, wrong in page.table("Answer"):
        assert (int(given), wrong) == ((said == label).sum(), f"{np.mean(truth[said == label] != label):.2%}")
        assert f"{np.mean(truth[said == label] != label):.4f}   measured among {given} answers" in screening.summary()
    counts = [[str(((said == answer) & rows).sum()) for answer in ("ill", "well")] for rows in (Y == 0, Y != 0)]
    assert page.table("True class", "ill", "well") == [["ill", *counts[0]], ["well", *counts[1]]]

    k, m = 4 * claim.errors, 4 * claim.m
    assert "This is an estimate" in page.text
    forecast = float(share(page.table("Cases")[1][1]))
    assert forecast == pytest.approx(beta.isf(np.exp(claim.log_level), k + 1, m - k), abs=6e-4)


def test_the_page_is_self_contained_and_repeatable(screening):
    source = render_report(screening.record, screening.history)
    assert source == render_report(screening.record, screening.history) and "url(" not in source
    pictures = [attributes for _, attributes in Page(source).elements if "src" in attributes or "href" in attributes]
    assert len(pictures) == 2
    for picture in pictures:
        content = base64.b64decode(picture["src"].removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(content).tag.endswith("svg") and picture["alt"]


def test_the_users_text_stays_text(plants, cli):
    odd = {"fern": "<script>alert(1)</script>", "moss": "$\\frac{$ {{ 7 * 7 }} &amp; 苔", "=1+1": '"><img src=x>\u202e'}
    columns = {"height": "</title><iframe>", "kind": "<u>kind</u>"}
    plants.replace({"kind": odd}).rename(columns=columns).to_csv("plants.csv", index=False)
    options = ("--predictor", "fixed", "--per-class", "--width", 12, "--epochs", 2)
    assert cli("train", "plants.csv", *options, "--report", "page.html")[0] == 0
    page = Page(Path("page.html").read_text(encoding="utf-8"))
    assert not {tag for tag, _ in page.elements} & {"script", "iframe", "u"}
    assert [tag for tag, _ in page.elements].count("img") == 3 and "\u202e" not in page.raw
    assert all(text.replace("\u202e", "\\u202e") in page.text for text in (*odd.values(), *columns.values()))


@pytest.mark.skipif(shutil.which("sh") is None, reason="needs a POSIX shell")
@pytest.mark.parametrize("name", ["my run", "a'b\"c", "$(echo no); `echo no` <i>", "-x", "*"])
def test_a_shell_reads_the_command_as_it_was_meant(screening, name):
    command = Page(render_report(screening.record, folder=name, data=name, flags=["--sep=;"])).command
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True).splitlines()
    path = f"./{name}" if name == "-x" else name
    assert words == ["wide-stoch-pac", "verify", path, "--data", path, "--sep=;"]


def test_the_command_on_the_page_verifies_the_run(plants, cli):
    plants.to_csv("my plants.txt", index=False, sep="|", encoding="utf-16")
    options = ("--predictor", "fixed", "--width", 12, "--epochs", 2, "--sep", "|", "--encoding", "utf-16")
    assert cli("train", "my plants.txt", *options, "--out", "my run", "--report", "page.html")[0] == 0
    status, out, _ = cli(*shlex.split(Page(Path("page.html").read_text(encoding="utf-8")).command)[1:])
    assert status == 0 and "Verified" in out


def test_a_thousand_classes_put_the_worst_first_and_list_them_all(screening):
    q, record = 1000, screening.record
    tally = Tally(tuple(30 if i == 700 else i % 3 for i in range(q)), (50,) * 999 + (0,))
    cells = [(i, i, 50 - k) for i, k in enumerate(tally.mistakes[:999]) if i != 700]
    cells += [(i, i + 1, k) for i, k in enumerate(tally.mistakes) if k and i != 700]
    cells += [(700, 700, 20), (700, 5, 29), (700, 6, 1)]
    classes = tuple(f"kind {i}" for i in range(q))
    record = replace(
        record,
        certificate=replace(record.certificate, tally=tally, classes=classes, log_ratio=0.0),
        facts=replace(record.facts, tally=tally, confusion=tuple(cells)),
        architecture=replace(record.architecture, sizes=(4, 30, q)),
        classes=classes,
    )
    worst, everyone = (rows[1:] for rows in Page(render_report(record)).tables if rows[0][0] == "True class")
    assert (len(worst), len(everyone)) == (12, q) and worst[0] == ["kind 999", "0", "–", "100.00%"]
    assert worst[1][:3] == ["kind 700 most often taken for kind 5", "50", "60.00%"]


@pytest.mark.parametrize("name", ["run", "mirrored"])
def test_a_run_of_the_first_release_has_a_report(cli, name):
    assert cli("report", FORMAT_1 / name, "page.html")[0] == 0
    page = Page(Path("page.html").read_text(encoding="utf-8"))
    assert "without counts for each class" in page.text
    check_the_gap(page, load(FORMAT_1 / name).certificate.bound)


def test_a_run_with_a_custom_function_has_a_report(cli):
    fit(X, Y, features=lambda rows: rows * 2, draws=500, **SMALL).save("run")
    assert cli("report", "run", "page.html")[0] == 0
    assert "pass it again" in Page(Path("page.html").read_text(encoding="utf-8")).text


@pytest.mark.parametrize("edit", [{"bound": 0.001}, {"log_ratio": 0.0}, {"confusion": [[0, 0, 300]]}])
def test_an_edited_run_gets_no_report(screening, cli, edit):
    screening.save("run")
    Path("run/certificate.json").write_text(json.dumps(screening.to_json() | edit))
    reseal("run")
    status, _, error = cli("report", "run", "page.html")
    assert status == 2 and "damaged" in error and not Path("page.html").exists()


def test_only_an_earlier_report_is_replaced(screening, tmp_path):
    page, notes = tmp_path / "new folder" / "page.html", tmp_path / "notes.html"
    screening.report(page)
    load(FORMAT_1 / "run").report(page)
    assert "randomised classifier" in Page(page.read_text(encoding="utf-8")).text
    notes.write_text("<!DOCTYPE html><p>mine")
    for path, error in ((notes, FileExistsError), (tmp_path, IsADirectoryError)):
        with pytest.raises(error):
            screening.report(path)
    assert notes.read_text() == "<!DOCTYPE html><p>mine"


@pytest.mark.parametrize("flags", [["data.csv"], ["data.csv/page.html"], ["."], ["run", "--out", "run"]])
def test_train_refuses_a_bad_destination_before_training(cli, flags):
    Path("data.csv").write_text("a,b\n")
    status, _, error = cli("train", "toy", "--report", *flags)
    assert status == 2 and error.startswith("error:") and Path("data.csv").read_text() == "a,b\n"
