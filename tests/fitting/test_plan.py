"""The plan settles everything before training, and a new prior or kind of input is one module and one line."""

import sys
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import numpy as np
import pytest
import torch

from wide_stoch_pac import StochasticNet, certify, fit, load, verify
from wide_stoch_pac.base.names import BUILT_IN
from wide_stoch_pac.data.datasets import toy_clusters
from wide_stoch_pac.fitting import tuning
from wide_stoch_pac.fitting.input_kinds import InputKind
from wide_stoch_pac.fitting.plan import plan_fit
from wide_stoch_pac.network.priors import NormalPrior
from wide_stoch_pac.training.learnt_prior import LearntPrior

X, Y = toy_clusters(120)
BITS = np.random.RandomState(0).rand(120, 24) > 0.5
QUICK = {"width": 8, "epochs": 2, "draws": 480}


@pytest.fixture
def register(monkeypatch):
    """Adds a module that holds `thing` to the package, and its line to the table of names."""

    def add(kind, name, thing):
        module = ModuleType(f"wide_stoch_pac.added_{name}")
        module.THING = thing
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setitem(BUILT_IN[kind], name, f"added_{name}:THING")

    return add


def reloaded(run, x, folder):
    run.save(folder)
    loaded = load(folder)
    assert loaded.certificate == run.certificate and verify(folder, x, Y, draws=480).passed
    assert np.array_equal(loaded.predict(x, seed=0), run.predict(x, seed=0))
    return loaded


class BitVectors(InputKind):
    """Rows of booleans, such as the fingerprints of molecules."""

    def recognises(self, x, settings):
        return isinstance(x, np.ndarray) and x.dtype == bool

    def read(self, x, y, settings):
        if x.ndim != 2:
            raise ValueError("bit vectors have the shape (examples, bits)")
        return super().read(x, y, settings)

    def defaults(self, x, settings):
        return {"features": "centre", "prior": "mirrored"}


@dataclass(frozen=True)
class SignPrior(NormalPrior):
    """Means of plus or minus one."""

    name: ClassVar[str] = "signs"

    def means(self, sizes, bias, rng):
        return [np.sign(means) for means in super().means(sizes, bias, rng)]


class RoundedPrior(LearntPrior):
    """A learnt prior whose means are whole numbers."""

    def finish(self, net):
        law = super().finish(net)(net.sizes, True, None)
        return lambda *_: {name: (mean.round(), std) for name, (mean, std) in law.items()}


def test_a_new_kind_of_input_brings_its_defaults_and_refusals(register, tmp_path):
    assert fit(BITS, Y, **QUICK).to_json()["settings"]["features"] == "none"
    register("input", "bits", BitVectors())
    saved = reloaded(fit(BITS, Y, **QUICK), BITS, tmp_path / "run").to_json()
    assert (saved["preprocessing"]["features"], saved["prior"]["name"]) == ("centre", "mirrored")
    assert certify(StochasticNet(24, 8, 3), BITS, Y, draws=120).preprocessor.features == "centre"

    def priors(x, **options):
        return [each.settings.prior for each in plan_fit(x, Y, options).candidates]

    assert priors(X) == ["normal"] and priors(BITS, prior="uniform") == ["uniform"]
    assert priors(BITS, search={"prior": ["normal", "uniform"]}) == ["normal", "uniform"]
    with pytest.raises(ValueError, match="bit vectors have the shape"):
        fit(BITS.reshape(-1, 4, 6), Y)
    for options, message in [({"drop": "a"}, "columns of a DataFrame"), ({"colour": True}, "is for pictures")]:
        with pytest.raises(ValueError, match=message):
            fit(BITS, Y, **options)


def test_a_tuned_map_is_charged_when_a_kind_of_input_chooses_it(register, monkeypatch):
    class Masks(InputKind):
        def recognises(self, x, settings):
            return isinstance(x, np.ndarray) and x.dtype == bool

        def defaults(self, x, settings):
            return {"features": "scattering"}

    def charged(**options):
        masks = np.random.RandomState(0).rand(12, 8, 8) > 0.5
        return plan_fit(masks, Y[:12], options).candidates[0].settings.prior_candidates

    monkeypatch.setattr(tuning, "recognise", lambda x, hashes: "MNIST")
    register("input", "masks", Masks())
    assert charged() == charged(features="scattering") > charged(features="centre")


def test_a_new_data_free_prior_is_fitted_saved_and_loaded(register, tmp_path):
    register("prior", "signs", SignPrior())
    loaded = reloaded(fit(X, Y, prior="signs", ratio=2, **QUICK), X, tmp_path / "run")
    assert loaded.to_json()["settings"]["prior"] == "signs" and loaded.certificate.m == len(X)
    assert all((part.prior_mean.abs() == 2).all() for part in loaded.net.weights().values())


def test_a_new_learnt_prior_gets_a_split_of_its_own(register, tmp_path):
    register("prior", "rounded", RoundedPrior())
    loaded = reloaded(fit(X, Y, prior="rounded", prior_epochs=2, prior_fraction=0.25, **QUICK), X, tmp_path / "run")
    assert (len(loaded.prior_rows), loaded.certificate.m) == (30, 90)
    assert all(torch.equal(part.prior_mean, part.prior_mean.round()) for part in loaded.net.weights().values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widht": 3}, "did you mean"),
        ({"pretrained": True}, "needs a model"),
        ({"search": {"model": [None, "cnn"]}, "width": 8}, "no effect on a model"),
    ],
)
def test_what_needs_no_data_is_refused_before_any_is_read(options, message):
    def unread():
        pytest.fail("the data was read")
        yield

    with pytest.raises((TypeError, ValueError), match=message):
        fit(unread(), Y, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": {"prior": ["learnt", "normal"]}, "prior_epochs": 2}, "no effect on this prior"),
        ({"search": {"width": [8, 10**6]}}, "would fit"),
        ({"search": {"rank": [None, 2]}}, "no effect on a diagonal posterior"),
        ({"class_weight": {7: 2.0}}, "7"),
        ({"objective": None}, "objective must be"),
        ({"preset": "best"}, "is for images"),
    ],
)
def test_the_plan_refuses_a_fault_at_any_point_of_the_grid(options, message):
    with pytest.raises(ValueError, match=message):
        plan_fit(X, Y, options)


def test_a_search_that_mixes_our_maps_with_the_users_records_the_winners_form():
    pixels = np.random.RandomState(0).randint(100, size=(120, 6, 6)).astype(np.uint8)

    def own(batch):
        return batch.flatten(1) / 255

    together = plan_fit(pixels, Y, {"search": {"features": ["centre", own]}}).candidates
    alone = [plan_fit(pixels, Y, {"features": features}).candidates[0] for features in ("centre", own)]
    assert [each.certifier.data for each in together] == [each.certifier.data for each in alone]
    assert alone[0].certifier.data != alone[1].certifier.data
