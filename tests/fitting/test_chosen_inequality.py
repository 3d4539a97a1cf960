"""`inequality=` on every route: fit, certify, the estimator, the command, saving, verifying and reporting."""

import json
import math
import pickle
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from wide_stoch_pac import Certificate, CertifiedClassifier, certify, fit, load, verify
from wide_stoch_pac.base.names import BUILT_IN
from wide_stoch_pac.bounds.inequalities import catoni, mcallester, published
from wide_stoch_pac.bounds.pac_bayes import penalty
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.saved.checksums import reseal

X, Y = toy_clusters(300)
SMALL = {"width": 16, "epochs": 3, "draws": 3000}


@pytest.fixture(scope="module")
def plain():
    return fit(X, Y, **SMALL)


def edit(folder, change):
    record = json.loads((file := folder / "certificate.json").read_text())
    change(record)
    file.write_text(json.dumps(record))
    reseal(folder)


def test_kl_is_the_default_and_stays_format_1(plain):
    assert type(plain.certificate) is Certificate and plain.to_json()["format_version"] == 1
    assert fit(X, Y, inequality="kl", **SMALL).to_json() == plain.to_json()
    assert not {"inequality", "journal"} & set(plain.to_json())


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("name", ["mcallester", "catoni", "quadratic"])
def test_a_named_inequality_is_saved_and_verified(plain, name, per_class, tmp_path):
    run = certify(plain.net, X, Y, inequality=name, per_class=per_class, draws=3000)
    assert run.certificate.sampled_loss == plain.certificate.sampled_loss
    assert run.certificate.bound != run.certificate.with_inequality("kl").bound
    run.save(folder := tmp_path / "run")
    assert (run.to_json()["format_version"], run.to_json()["inequality"]) == (2, name)
    assert load(folder).certificate == run.certificate and name in load(folder).summary(technical=True)
    assert verify(folder, X, Y, draws=3000).certificate.inequality == name
    run.report(tmp_path / "report.html")
    assert name in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record.update(inequality="catoni"),
        lambda record: record.update(inequality="kl"),
        lambda record: record.update(inequality="custom"),
        lambda record: record.update(inequality=None),
        lambda record: record.update(format_version=1),
        lambda record: record.pop("inequality"),
        lambda record: record.update(bound=record["bound"] - 0.001),
    ],
)
def test_an_edited_choice_does_not_load(plain, change, tmp_path):
    certify(plain.net, X, Y, inequality="mcallester", draws=300).save(folder := tmp_path / "run")
    edit(folder, change)
    with pytest.raises(ValueError, match="damaged"):
        load(folder)


@pytest.mark.parametrize("per_class", [False, True])
def test_an_inequality_of_ones_own_is_trusted_and_says_so_everywhere(per_class, tmp_path):
    class Mine:  # a local class cannot be pickled
        name = "<b>mine</b>"

        def __call__(self, loss, kl, m, delta):
            return loss + math.sqrt((kl + math.log(2 * math.sqrt(m) / delta)) / (2 * m))

    options = SMALL | {"per_class": per_class, "prior_candidates": 1000}
    run = fit(X, Y, inequality=Mine(), **options)
    assert run.certificate.bound == pytest.approx(run.certificate.with_inequality("mcallester").bound)
    assert pickle.loads(pickle.dumps(run)).certificate == run.certificate
    run.save(folder := tmp_path / "run")
    (again := load(folder)).report(tmp_path / "report.html")
    page, report = (tmp_path / "report.html").read_text(), verify(folder, X, Y, draws=3000)
    assert again.certificate == run.certificate and "<b>mine" not in page
    texts = (repr(again), again.summary(), again.certificate.sentence(), json.dumps(again.to_json()), page)
    assert all("taken on trust" in " ".join(text.split()) for text in texts)
    assert {"arithmetic", "inequality"} <= {check.name for check in report.checks if check.passed is None}
    assert "inequality" not in asdict(report.certificate) and "The verifier used the kl" in str(report)

    def lower(record):
        record["bound"] = record["own_inequality"]["answers"][0]["ceiling"] = run.certificate.loss_bound + 0.001

    edit(folder, lower)
    with pytest.raises(ValueError, match="no valid inequality gives less"):
        verify(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inequality": "hoeffding"}, "choose from kl, mcallester, catoni, quadratic"),
        ({"inequality": None}, "a function of"),
        ({"inequality": lambda loss, penalty: loss}, "a function of"),
        ({"inequality": lambda *_: math.nan}, "not a number"),
        ({"inequality": lambda loss, *_: loss / 2}, "below the loss"),
        ({"inequality": "catoni", "predictor": "fixed"}, "does not cover one network"),
        ({"inequality": lambda *_: 1.0, "predictor": "fixed"}, "does not cover one network"),
        ({"search": {"inequality": ["kl", "catoni"]}}, "unknown option to search"),
    ],
)
def test_a_bad_choice_is_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        fit(X, Y, callback=lambda epoch: pytest.fail("training began"), **SMALL | options)


def test_the_estimator_and_the_command_take_it(cli):
    fitted = CertifiedClassifier(inequality=catoni, prior_epochs=2, **SMALL).fit(X, Y)
    assert fitted.certificate_.inequality == "catoni" and fitted.bound_ == fitted.certificate_.bound
    status, out, _ = cli("train", "toy", "--inequality=mcallester", "--width=8", "--epochs=1", "--draws=100", "--json")
    saved = json.loads(out)
    loss = Certificate(**{name: saved[name] for name in ("sampled_loss", "draws", "kl", "m")}).loss_bound
    assert status == 0 and saved["bound"] == mcallester(loss, saved["kl"], saved["m"], 0.025)


def test_a_new_inequality_is_one_module_and_one_line_of_the_registry(cli, monkeypatch, tmp_path):
    @published("the refined Pinsker inequality", follows_from_kl=True)
    def pinsker(loss, kl, m, delta):
        c = penalty(kl, m, delta)
        return loss + math.sqrt(2 * loss * c) + 2 * c

    monkeypatch.setitem(sys.modules, "wide_stoch_pac.bounds.pinsker", SimpleNamespace(pinsker=pinsker))
    monkeypatch.setitem(BUILT_IN["inequality"], "pinsker", "bounds.pinsker:pinsker")

    flags = "--inequality=pinsker", "--per-class", "--width=8", "--epochs=1", "--draws=100", "--json"
    assert json.loads(cli("train", "toy", *flags)[1])["inequality"] == "pinsker"
    fit(X, Y, inequality=pinsker, per_class=True, **SMALL).save(folder := tmp_path / "run")
    found, summary = load(folder).certificate, load(folder).summary(technical=True)
    assert found.bound == pinsker(found.loss_bound, found.kl, 300, 1 / 3 * 0.025) > found.with_inequality("kl").bound
    assert "the refined Pinsker inequality" in summary and "trust" not in summary
    assert verify(folder, X, Y, draws=3000).certificate.inequality == "pinsker"
    monkeypatch.undo()
    with pytest.raises(ValueError, match="unknown inequality 'pinsker'"):
        load(folder)
