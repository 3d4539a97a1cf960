"""Saving, loading and verifying, with honest runs, damaged ones and forged ones."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from wide_stoch_pac import Certificate, certify, fit, load, verify
from wide_stoch_pac.certification.samplers import exact_kl
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.runs.loading import read_run
from wide_stoch_pac.saved.checksums import reseal

X, Y = toy_clusters(200)
SMALL = {"width": 10, "epochs": 20, "draws": 20_000}
FORMAT_1 = Path(__file__).parents[1] / "format_1"
seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for prior in ("normal", "learnt"):
        fit(X, Y, prior=prior, **SMALL).save(folder / prior)
    return folder


@pytest.fixture
def runs(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "runs")


def edit(folder, change, recompute=True):
    """Change the record or the tensors, then redo the KL, the arithmetic and the checksums, as a forger would."""
    record = json.loads((folder / "certificate.json").read_text())
    tensors = safetensors.numpy.load((folder / "weights.safetensors").read_bytes())
    change(record, tensors)
    (folder / "weights.safetensors").write_bytes(safetensors.numpy.save(tensors))
    (folder / "certificate.json").write_text(json.dumps(record))
    reseal(folder)
    if recompute:
        run, _ = read_run(folder)
        forged = replace(run.certificate, kl=exact_kl(run.net))
        (folder / "certificate.json").write_text(json.dumps(record | {"kl": forged.kl, "bound": forged.bound}))
        reseal(folder)


def failures(folder, *data):
    return [check.name for check in verify(folder, *data, draws=20_000).checks if check.passed is False]


@settings(seeded, max_examples=20)
@given(
    names=st.one_of(
        st.lists(st.integers(-(2**62), 2**62), min_size=3, max_size=3, unique=True),
        st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc"])), min_size=3, max_size=3, unique=True),
    ),
    width=st.sampled_from([2, 6, (4, 2)]),
    prior=st.sampled_from(["normal", "uniform", "mirrored", "learnt"]),
    switches=st.fixed_dictionaries({"bias": st.booleans(), "train_std": st.booleans()}),
    seed=st.integers(0, 2**70),
    k=st.integers(1, 2**200),
)
def test_any_run_comes_back_whole_and_verifies(names, width, prior, switches, seed, k):
    y, more = [names[label] for label in Y], {"prior_epochs": 3} if prior == "learnt" else {}
    run = fit(X, y, width=width, prior=prior, seed=seed, prior_candidates=k, epochs=2, draws=200, **switches, **more)
    with tempfile.TemporaryDirectory() as folder:
        run.save(folder)
        again = load(folder)
        assert verify(folder, X, y, draws=200).certificate is not None
    assert (again.to_json(), again.history, again.classes) == (run.to_json(), run.history, run.classes)
    assert torch.equal(again.net.seen, run.net.seen)
    assert (again.predict(X, seed=0) == run.predict(X, seed=0)).all()


def test_a_run_of_format_1_still_opens():
    """These files must never be regenerated: they stand for the runs that users have saved."""
    stated, table = json.loads((FORMAT_1 / "run/certificate.json").read_text()), pd.read_csv(FORMAT_1 / "plants.csv")
    run = load(FORMAT_1 / "run")
    assert run.certificate.bound == pytest.approx(stated["bound"], abs=1e-10)
    assert {key: value for key, value in run.to_json().items() if key in stated} == stated | {
        "bound": run.certificate.bound
    }
    assert len(run.history) == stated["settings"]["epochs"]
    assert verify(FORMAT_1 / "run", table, "kind", draws=20_000).certificate is not None
    assert verify(FORMAT_1 / "mirrored", *toy_clusters(3000), draws=20_000).certificate is not None


@pytest.mark.parametrize("field", ["bound", "sampled_loss", "kl", "delta", "delta_prime", "m", "draws"])
def test_a_careless_edit_fails_and_does_not_load(runs, field):
    def change(record, _):
        record[field] = record[field] * 2 if field in ("m", "draws") else record[field] * 0.99

    edit(runs / "normal", change, recompute=False)
    assert "arithmetic" in failures(runs / "normal")
    with pytest.raises(ValueError, match="damaged or edited"):
        load(runs / "normal")


def prior_moved(_, tensors):
    tensors["prior.1.mean"] = tensors["posterior.1.mean"]


def all_rows_claimed(record, tensors):
    del tensors["split.prior_rows"]
    record.update(m=200, held_out=None)


def few_draws_claimed(record, _):
    record.update(sampler="weights", draws=200, sampled_loss=0.0)
    record["settings"].update(sampler="weights", draws=200)


def scaler_shifted(record, _):
    record["preprocessing"]["scaler"]["mean"][0] += 0.01


def scaler_added(record, _):
    record["preprocessing"]["scaler"] = {"mean": [0.01] * 4, "scale": [1.0] * 4, "clip": None}


@pytest.mark.parametrize(
    ("prior", "change", "check", "needs_data"),
    [
        ("normal", prior_moved, "prior", False),
        ("normal", lambda record, _: record["prior"].update(seed=1), "prior", False),
        ("normal", lambda record, _: record["prior"].update(name="custom"), "record", False),
        ("normal", lambda record, _: record.update(m=400), "record", False),
        ("normal", lambda record, _: record.update(delta=0.5), "record", False),
        ("normal", lambda record, _: record["settings"].update(search={"ratio": [1, 2]}), "record", False),
        ("normal", lambda record, _: record["settings"].update(width=11), "record", False),
        ("normal", few_draws_claimed, "loss", True),
        ("normal", scaler_added, "split", False),
        ("normal", lambda record, _: record.update(sampled_loss=record["sampled_loss"] / 2), "loss", True),
        ("normal", lambda record, _: record["classes"].reverse(), "data", True),
        ("learnt", all_rows_claimed, "split", False),
        ("learnt", lambda _, t: t.update({"split.prior_rows": np.arange(len(t["split.prior_rows"]))}), "split", False),
        ("learnt", lambda record, _: record["held_out"].update(bound=0.001), "record", False),
        ("learnt", scaler_shifted, "preprocessing", True),
    ],
)
def test_a_careful_forgery_fails(runs, prior, change, check, needs_data):
    assert failures(runs / prior, X, Y) == []
    edit(runs / prior, change)
    assert check in failures(runs / prior, X, Y)
    assert (check in failures(runs / prior)) != needs_data


@pytest.mark.parametrize("data", [(X[:-1], Y[:-1]), (X[::-1], Y[::-1]), (X + 1e-3, Y), (X, Y % 2), (X[:, :3], Y)])
def test_other_data_fails(originals, data):
    assert failures(originals / "normal", *data) == ["data"]


def test_the_verifier_uses_fresh_entropy(originals):
    own = [verify(originals / "normal", X, Y, draws=20_000).certificate for _ in range(5)]
    assert all(isinstance(certificate, Certificate) for certificate in own) and len(set(own)) > 1


@settings(seeded, max_examples=200)
@given(data=st.data(), value=st.sampled_from([None, -1, 0, 1e300, 10**30, "os.system", [], {}, [1], True, "delete"]))
def test_a_garbled_record_never_lowers_the_bound_or_crashes(originals, data, value):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(originals / data.draw(st.sampled_from(["normal", "learnt"])), Path(scratch) / "run")
        honest = json.loads((folder / "certificate.json").read_text())["bound"]

        def garble(part, _):
            key = data.draw(st.sampled_from(sorted(part)))
            while isinstance(part[key], dict) and data.draw(st.booleans()):
                part, key = part[key], data.draw(st.sampled_from(sorted(part[key])))
            part.pop(key) if value == "delete" else part.update({key: value})

        edit(folder, garble, recompute=False)
        try:
            verify(folder)
            run = load(folder)
        except ValueError as error:
            assert "\n" not in str(error)
        else:
            assert run.certificate.bound == honest and run.summary()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record["data"].update(rows="200"), "data.rows: Expected int"),
        (lambda record: record["data"].pop("fingerprint"), "data: .* missing .* fingerprint"),
        (lambda record: record["settings"].update(seed=None), "settings.seed: Expected int"),
        (lambda record: record["settings"].pop("features"), "lacks 'features'"),
        (lambda record: record.update(versions=[]), "versions: Expected object"),
        (lambda record: record.update(sampler="os.system"), "sampler"),
        (lambda record: record.update(bound="0.1"), "bound: Expected float"),
        (lambda record: record.update(confusion=[[0, 1]]), r"confusion\[0\]: .* length 3"),
        (lambda record: record.update(charges=[{"reason": "a", "factor": 0}]), r"charges\[0\]: a factor of K"),
        (lambda record: record.update(charges=[{"reason": "a", "factor": 1, "tunning": True}]), "key 'tunning'"),
        (lambda record: record["seen"].update(widths=[None]), r"seen.widths\[0\]"),
        (lambda record: record["prior"].update(centre=1), "centre"),
    ],
)
def test_a_damaged_record_is_refused_by_its_key(runs, change, cause):
    edit(runs / "learnt", lambda record, _: change(record), recompute=False)
    with pytest.raises(ValueError, match=f"damaged.*certificate.json.*{cause}"):
        load(runs / "learnt")


def test_a_newer_format_says_to_upgrade(runs):
    edit(runs / "normal", lambda record, _: record.update(format_version=99), recompute=False)
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        load(runs / "normal")


def test_custom_features_must_be_passed_again(tmp_path):
    fit(X, Y, features=torch.tanh, **SMALL).save(tmp_path / "run")
    with pytest.raises(ValueError, match="pass features= again"):
        load(tmp_path / "run")
    assert verify(tmp_path / "run").passed and verify(tmp_path / "run", X, Y, features=torch.tanh, draws=200).passed
    assert not verify(tmp_path / "run", X, Y, features=torch.neg, draws=2000).passed


@pytest.mark.parametrize("failing", ["os.fsync", "pathlib.Path.rename"])
def test_a_failed_save_leaves_the_earlier_run_whole(runs, monkeypatch, failing):
    earlier, other, rename = load(runs / "normal"), load(runs / "learnt"), Path.rename

    def fail(*arguments):
        if failing == "os.fsync" or "draft" in arguments[0].name:
            raise OSError("no space left")
        return rename(*arguments)

    with pytest.raises(FileExistsError):
        other.save(runs / "normal")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(failing, fail)
        other.save(runs / "normal", overwrite=True)
    assert load(runs / "normal").to_json() == earlier.to_json()
    assert sorted(item.name for item in runs.iterdir()) == ["learnt", "normal"]
    other.save(runs / "normal", overwrite=True)
    assert load(runs / "normal").to_json() == other.to_json()


def test_a_learnt_prior_certified_on_new_rows_verifies_with_a_proviso(originals, tmp_path):
    learnt, (x, y) = load(originals / "learnt"), toy_clusters(100, seed=5)
    certify(learnt.net, learnt.features(x), y, draws=2000).save(tmp_path / "run")
    report = verify(tmp_path / "run", learnt.features(x), y, draws=2000)
    assert report.passed and "holds only if the starting weights" in str(report)
