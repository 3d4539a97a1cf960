"""What a module may remember of the certified rows, in its constants or its weights, is accounted for."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn

from wide_stoch_pac import certify, fit, load, stochastic, verify
from wide_stoch_pac.network.modules import memory
from wide_stoch_pac.network.modules.constants import follows_a_rule

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 80)).astype(np.float32), RNG.integers(2, size=60)  # any classifier's true error is 1/2
FITTED = np.linalg.lstsq(X, np.eye(2)[Y] - 0.5, rcond=None)[0].astype(np.float32)
TENSOR = torch.tensor(FITTED)
QUICK = {"predictor": "fixed", "prior_epochs": 1, "epochs": 1, "networks": 1, "device": "cpu"}


class Projected(nn.Module):
    def __init__(self, table=None, read=lambda module: module.table, buffer=True):
        super().__init__()
        self.register_buffer("table", table) if buffer else setattr(self, "table", table)
        self.read, self.head = read, nn.Linear(2, 2)

    def forward(self, x):
        return self.head(x @ self.read(self))


def from_checkpoint(save, read):
    stored = save(Projected(TENSOR).state_dict())

    def build():
        module = Projected(torch.zeros(80, 2))
        module.load_state_dict(read(stored))
        return module

    return build


def torch_bytes(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def by_halves():
    table = torch.zeros(80, 2)
    table[:, 0], table[:, 1] = TENSOR.T
    return Projected(table)


def through_numpy():
    (table := torch.zeros(80, 2)).numpy()[:] = FITTED
    return Projected(table)


def by_numbers():
    table = torch.zeros(80, 2)
    for place, value in np.ndenumerate(FITTED):
        table[place] = float(value)
    return Projected(table)


READY = Projected(TENSOR)
GUILTY = {
    "buffer": lambda: Projected(TENSOR.clone()),
    "attribute": lambda: Projected(2 * TENSOR, buffer=False),
    "array": lambda: Projected(FITTED, lambda module: torch.as_tensor(module.table), buffer=False),
    "list": lambda: Projected(FITTED.tolist(), lambda module: torch.tensor(module.table), buffer=False),
    "older constructor": lambda: Projected(torch.Tensor(FITTED.tolist())),
    "in pieces": lambda: Projected(list(map(torch.tensor, FITTED)), lambda own: torch.stack(own.table), buffer=False),
    "row by row": lambda: Projected(torch.stack(list(map(torch.tensor, FITTED)))),
    "global": lambda: Projected(read=lambda _: TENSOR),
    "sparse": lambda: Projected(TENSOR.to_sparse(), lambda module: module.table.to_dense(), buffer=False),
    "signs": lambda: Projected(TENSOR > 0, lambda module: module.table.float()),
    "fitted while it is built": lambda: Projected(torch.from_numpy(X).T @ torch.eye(2)[Y]),
    "copied in": by_halves,
    "written through NumPy": through_numpy,
    "number by number": by_numbers,
    "checkpoint": from_checkpoint(torch_bytes, lambda stored: torch.load(io.BytesIO(stored))),
    "safetensors": from_checkpoint(safetensors.torch.save, safetensors.torch.load),
    "copy of an instance": lambda: copy.deepcopy(READY),
    "instance": lambda: READY,
}


@pytest.mark.parametrize("name", GUILTY)
def test_a_fitted_projection_is_refused_however_it_is_held(name):
    for model in (GUILTY[name], GUILTY[name]()):
        with pytest.raises(ValueError, match=r"origin is unknown.*trust_constants=True"):
            fit(X, Y, model=model, **QUICK)


@pytest.mark.parametrize("buffer", [True, False])
def test_a_random_projection_passes_if_it_is_seen_being_made(buffer, tmp_path):
    def build():
        return Projected(torch.randn(80, 2) / 9, buffer=buffer)

    state, run = torch.get_rng_state(), fit(X, Y, model=build, seed=3, **QUICK)
    assert torch.equal(state, torch.get_rng_state()) and not run.net.plan.kept and not run.facts.doubts
    run.save(tmp_path / "run")
    assert verify(tmp_path / "run", X, Y, model=build).certificate
    assert certify(stochastic(build), X, Y, predictor="fixed").certificate.bound > 0.5
    with pytest.raises(ValueError, match="origin is unknown"):
        fit(X, Y, model=build(), **QUICK)


def test_vouching_for_constants_keeps_no_weights_and_is_repeated(tmp_path):
    table = torch.randn(80, 2, generator=torch.Generator().manual_seed(0))
    first, second = (fit(X, Y, model=Projected(table), trust_constants=True, **QUICK) for _ in range(2))
    assert first.net.prior_digest() == second.net.prior_digest()
    first.save(tmp_path / "run")
    checked = verify(tmp_path / "run", X, Y, model=Projected(table))
    assert checked and "trust_constants=True" in str(checked) and "trust_constants=True" in first.summary()
    own_loop = certify(stochastic(Projected(table), trust_constants=True), X, Y, predictor="fixed")
    assert "trust_constants=True" in own_loop.summary()


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(80, 2)
        self.register_buffer("mean", torch.zeros(80))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.5)
        return super().forward(x - self.mean)


def test_a_running_statistic_needs_a_new_module_whatever_is_stated():
    with pytest.raises(ValueError, match="statistic that training changes"):
        fit(X, Y, model=nn.Sequential(Centred(), nn.Linear(2, 2)), trust_constants=True, **QUICK)
    run = fit(X, Y, model=lambda: nn.Sequential(Centred(), nn.Linear(2, 2)), **QUICK)
    assert run.module()[0].module[0].mean.any()


def test_features_that_were_ranked_put_a_doubt_in_the_headline():
    module = Projected(TENSOR[:, 0].argsort(), lambda module: torch.eye(80)[module.table][:, :2])
    with pytest.warns(UserWarning, match="may be void, because the module relies on the buffer 'table'"):
        run = fit(X, Y, model=module, **QUICK)
    assert "may be void" in run.summary().split(".")[0]


def test_the_usual_tables_follow_a_rule_and_fitted_ones_do_not():
    place = torch.arange(64.0)
    angles, distance = torch.arange(5000.0)[:, None] * torch.logspace(0, -4, 8), place - place[:, None]
    sines = torch.cat([angles.sin(), angles.cos()], 1)
    grid = torch.cat([sines[:14].repeat_interleave(14, 0), sines[:14].repeat(14, 1)], 1)
    windows = [torch.hann_window(64), torch.blackman_window(400), torch.kaiser_window(64), torch.hamming_window(40)]
    masks = [torch.eye(8), distance < 0, torch.where(distance > 0, -torch.inf, 0), distance.abs() < 3]
    others = [distance * torch.logspace(0, -2, 8)[:, None, None], torch.fft.fft(torch.eye(32)), place.sqrt()]
    assert [follows_a_rule(each) for each in (sines, sines[:6], grid, *windows, *masks, *others)] == [True] * 14

    noise = torch.as_tensor(X)
    covariance, walk = noise.T.cov(), noise.flatten().cumsum(0)
    fitted = [TENSOR, TENSOR[:, 0], TENSOR.repeat(1, 8), noise > 2, noise * (noise > 1), noise.std(0), covariance, walk]
    assert [follows_a_rule(each) for each in fitted] == [False] * 8


def mlp():
    return nn.Sequential(nn.Linear(80, 8), nn.ReLU(), nn.Linear(8, 2))


def through_state_dict(trained):
    (module := mlp()).load_state_dict(torch.load(io.BytesIO(torch_bytes(trained.state_dict()))))
    return module


def trained_on(trained):
    with torch.no_grad():
        for weight in trained.parameters():
            weight += 0.1
    return trained


@pytest.fixture(scope="module")
def run():
    return fit(X, Y, model=mlp, **QUICK)


@pytest.mark.parametrize(
    "route",
    [
        copy.deepcopy,
        lambda trained: pickle.loads(pickle.dumps(trained_on(trained))),
        lambda trained: nn.Sequential(trained_on(trained)[0], nn.Tanh(), nn.Linear(8, 2)),
        through_state_dict,
        lambda trained: lambda: through_state_dict(trained),
    ],
)
def test_a_module_that_is_handed_out_refuses_the_rows_that_it_saw(run, route):
    module, certified = route(run.module()[0].module.requires_grad_()), np.delete(np.arange(60), run.prior_rows)
    for rows in (run.prior_rows, certified):
        with pytest.raises(ValueError, match="trained on some of these rows"):
            fit(X[rows].astype(np.float64), Y[rows], model=module, pretrained=True, **QUICK | {"prior_epochs": None})
    with pytest.raises(ValueError, match="has seen 60 of these rows"):
        certify(stochastic(module, pretrained=True), X, Y)


def test_it_refuses_them_as_a_feature_map_too(run):
    body, small = run.module()[0], {"width": 4, "epochs": 1, "draws": 60}
    with pytest.raises(ValueError, match="trained on some of these rows"):
        fit(X, Y, features=body, **small)
    with pytest.raises(ValueError, match="trained on some of these rows"):
        certify(fit(X + 1, Y, features=body, **small).net, X, Y, features=body)


def test_it_remembers_after_saving_and_forgets_with_its_weights(run, tmp_path, monkeypatch):
    run.save(tmp_path / "run")
    monkeypatch.setattr(memory, "_BY_WEIGHTS", {})  # as in a new process
    module = load(tmp_path / "run", model=mlp, device="cpu").module()[0].module.requires_grad_()
    certified, warm = np.delete(np.arange(60), run.prior_rows), {"pretrained": True, "predictor": "fixed", "epochs": 1}
    with pytest.raises(ValueError, match="trained on some of these rows"):
        fit(X[certified], Y[certified], model=module, **warm)
    assert fit(X, Y, model=module, **QUICK).certificate == run.certificate
    later = fit(X + 1, Y, model=module, **warm).module()[0].module.requires_grad_()
    with pytest.raises(ValueError, match="trained on some of these rows"):
        fit(X, Y, model=later, **warm)


def test_the_users_own_pretrained_module_is_not_marked():
    module = mlp()
    module[0].requires_grad_(False)
    first, second = (fit(X, Y, model=module, pretrained=True, predictor="fixed", epochs=0) for _ in range(2))
    assert first.certificate == second.certificate


def test_the_papers_network_and_a_table_are_remembered_too():
    warm, frame = {"pretrained": True, "predictor": "fixed", "epochs": 1}, pd.DataFrame(X).add_prefix("c")
    wide = fit(X, Y, prior="normal", width=8, predictor="fixed", epochs=1).module().requires_grad_()
    on_table = fit(frame, Y, model=lambda: nn.Sequential(nn.LazyLinear(2)), **QUICK).module()[0].module
    for module, rows in ((wide, X), (on_table.requires_grad_(), frame)):
        with pytest.raises(ValueError, match="trained on some of these rows"):
            fit(rows, Y, model=module, prior="learnt", **warm)


@pytest.mark.filterwarnings("ignore:.*duplicates")
def test_rows_that_may_match_by_chance_raise_only_a_doubt():
    (old, new), y = np.random.default_rng(1).integers(2, size=(2, 60, 3)).astype(np.float32), Y
    module = fit(old, y, model=nn.Linear(3, 2), **QUICK).module()[0].module.requires_grad_()
    with pytest.warns(UserWarning, match="only by chance"):
        run = fit(new, y, model=module, pretrained=True, predictor="fixed", epochs=1)
    assert "pretrained" in [doubt.topic for doubt in run.facts.doubts]
