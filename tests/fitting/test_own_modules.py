"""One contract for every architecture, and the ways in which a module could void a certificate."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from wide_stoch_pac import CertifiedClassifier, certify, fit, load, stochastic, verify
from wide_stoch_pac.base.runtime import torch_stream
from wide_stoch_pac.certification.leakage import freeze_prior
from wide_stoch_pac.fitting.checkpoints import Checkpoints
from wide_stoch_pac.network.modules.body import BODY_ROUNDING
from wide_stoch_pac.network.modules.cnn import cnn
from wide_stoch_pac.training.trainer import Trainer


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 48), nn.ReLU(), nn.Dropout(0.1), nn.Linear(48, 3))


def batch_norm_cnn():
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 3), nn.LogSoftmax(1)
    return nn.Sequential(*layers)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6 * 36, 3)  # defined first, and called last
        self.stem, self.block, self.norm = nn.Conv2d(1, 6, 1), nn.Conv2d(6, 6, 3, padding=1), nn.GroupNorm(2, 6)
        self.gate = nn.Linear(6, 6)

    def forward(self, x):
        x = self.stem(x.float())
        x = x + self.block(self.norm(x).relu()) * self.gate(x.mean((2, 3))).sigmoid()[:, :, None, None]
        return self.head(x.relu().flatten(1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(12, 16), nn.Parameter(torch.zeros(6, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.head = nn.Linear(96, 3)

    def forward(self, tokens):
        return self.head(self.layer(self.words(tokens) + self.places).flatten(1))


ARCHITECTURES = [mlp, batch_norm_cnn, Residual, Transformer]
QUICK = {"prior_epochs": 4, "prior_lr": 0.02, "epochs": 1, "device": "cpu"}


def examples(build, rows, seed=0, random_labels=False):
    """Pictures with one brighter band, or sentences whose first word gives the class."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    if build is Transformer:
        x = rng.integers(12, size=(rows, 6))
        x[:, 0] = 4 * y + rng.integers(4, size=rows)
    else:
        x = rng.normal(size=(rows, 6, 6)).astype(np.float32)
        x[np.arange(rows), 2 * y] += 1.5
    return x, rng.integers(3, size=rows) if random_labels else y


def overfitted(build, x, y):
    """A module that has learnt these very rows."""
    torch.manual_seed(0)
    module, fed = build(), torch.as_tensor(x if build in (mlp, Transformer) else x[:, None])
    optimiser = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(60):
        optimiser.zero_grad()
        functional.cross_entropy(module(fed), torch.as_tensor(y)).backward()
        optimiser.step()
    assert (module(fed).argmax(1).numpy() != y).mean() < 0.3
    return module


@pytest.mark.parametrize("predictor", ["fixed", "randomised"])
@pytest.mark.parametrize("build", ARCHITECTURES)
def test_the_contract(build, predictor, tmp_path):
    (x, y), (new_x, new_y), module = examples(build, 600), examples(build, 500, seed=1), build()
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    draws = {"draws": 600} if predictor == "randomised" else {}
    run = fit(x, y, model=module, predictor=predictor, per_class=True, **QUICK, **draws)
    assert module.training and all(map(torch.equal, before.values(), module.state_dict().values()))
    assert torch.equal(state, torch.get_rng_state())
    assert run.error(new_x, new_y, draws=500) < run.certificate.bound < 0.45

    run.save(tmp_path / "run")
    assert json.loads((tmp_path / "run/certificate.json").read_text())["format_version"] == 3
    loaded = load(tmp_path / "run", model=build(), device="cpu")
    assert loaded.certificate == run.certificate
    assert np.array_equal(loaded.predict(new_x, seed=0), run.predict(new_x, seed=0))
    assert verify(tmp_path / "run") and verify(tmp_path / "run", x, y, model=build(), **draws).certificate
    with pytest.raises(ValueError, match="pass model= again"):
        load(tmp_path / "run")
    if predictor == "fixed":
        fed = torch.as_tensor(new_x if build is Transformer else new_x[:, None])
        assert type(own := loaded.module()[0].module) is type(module)
        assert np.array_equal(own(fed).argmax(1), run.predict(new_x))
    if predictor == "fixed" and build is not mlp:  # whose layers the others have too
        assert run.export(tmp_path / "model.onnx", x=new_x).margin_used < 0.1


@pytest.mark.parametrize("build", ARCHITECTURES)
def test_a_module_that_memorised_random_labels_gains_nothing(build):
    x, y = examples(build, 120, random_labels=True)
    module = overfitted(build, x, y)
    for prior, predictor in [("learnt", "fixed"), ("normal", "fixed"), ("normal", "randomised")]:
        options = {"prior_epochs": 5} if prior == "learnt" else {"epochs": 15}
        options |= {"draws": 240} if predictor == "randomised" else {}
        run = fit(x, y, model=module, prior=prior, predictor=predictor, **options)
        assert run.certificate.bound > 2 / 3  # the true error of any classifier
    assert run.net.prior_digest() == fit(x, y, model=build(), prior="normal", epochs=0, draws=1).net.prior_digest()


def test_keeping_the_weights_is_a_statement_that_is_repeated(tmp_path):
    (x, y), module = examples(mlp, 300), overfitted(mlp, *examples(mlp, 300, seed=5))
    module[1].requires_grad_(False)
    for prior in (None, "learnt"):
        run = fit(x, y, model=module, pretrained=True, prior=prior, predictor="fixed", epochs=1)
        assert (run.certificate.m == 300) == (prior is None) and run.certificate.bound < 0.3
        assert list(run.net.weights()) == ["head"] and torch.equal(run.module()[0].module[1].weight, module[1].weight)
        run.save(tmp_path / "run", overwrite=True)
        checked = verify(tmp_path / "run", x, y, model=mlp())
        assert checked and "pretrained=True" in run.summary() and "pretrained=True" in str(checked)
    with pytest.warns(UserWarning, match="frozen weights are reinitialised"):
        stochastic(module)


def test_batch_norm_sees_only_the_priors_rows(monkeypatch):
    monkeypatch.setattr("wide_stoch_pac.runs.tasks.hash_for_split", lambda x, labels: "one split for both")
    x, y = examples(batch_norm_cnn, 200)
    first = fit(x, y, model=batch_norm_cnn(), predictor="fixed", **QUICK)
    certified = np.setdiff1d(np.arange(200), first.prior_rows)
    x[certified] += 5
    second = fit(x, y, model=batch_norm_cnn(), predictor="fixed", **QUICK)
    means = [run.module()[0].module[1].running_mean for run in (first, second)]
    assert first.net.prior_digest() == second.net.prior_digest() and torch.equal(*means) and means[0].any()


def test_tied_weights_are_drawn_and_counted_once():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
    second.weight = first.weight
    net = stochastic(nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), first, nn.Linear(4, 2)))
    assert list(net.weights()) == ["body.0.weight", "body.0.bias", "head"]
    tied = net.weights()["body.0.weight"]
    tied.mean.data += tied.prior_std
    net(torch.ones(2, 4)).sum().backward()
    drawn = net.draw()[0].module
    assert net.kl().item() == pytest.approx(16 / 2, rel=1e-4) and drawn[0].weight is drawn[2].weight
    assert net.body.module[0].weight is tied.mean and tied.mean.grad.any()


class Recurrent(nn.Module):
    """A module that torch cannot vectorise over its weights."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(6, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


@pytest.mark.parametrize(("build", "shape", "draws"), [(batch_norm_cnn, (1, 6, 6), 400), (Recurrent, (6, 6), 300)])
def test_each_sampled_row_has_its_own_draw_of_the_shared_weights(build, shape, draws):
    x, stream = torch.ones(1, *shape), torch_stream("test", 0)
    net = stochastic(build(), x, scale=2.0)
    sampled = net.fresh(x.expand(draws, *shape), stream)[:, 0]
    brute = torch.cat([net.draw(stream)(x)[:, 0] for _ in range(draws)])
    assert abs(sampled.mean() - brute.mean()) < 5 * ((sampled.var() + brute.var()) / draws).sqrt()
    net.head.std.fill_(1e-9)  # what varies now comes from the body alone
    sampled = net.fresh(x.expand(draws, *shape), stream)[:, 0]
    brute = torch.cat([net.draw(stream)(x)[:, 0] for _ in range(draws)])
    assert len(sampled.unique()) == draws and 0.6 < sampled.std() / brute.std() < 1 / 0.6


class Wrapped(nn.Module):
    """A two-layer network with `step` between its layers."""

    def __init__(self, step):
        super().__init__()
        self.first, self.head, self.step = nn.Linear(36, 8), nn.Linear(8, 3), step

    def forward(self, x):
        return self.head(self.step(self.first(x.flatten(1))))


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.1)
        return x - self.mean


class RunningNumber(nn.Module):
    level = 0.0

    def forward(self, x):
        if self.training:
            self.level = 0.9 * self.level + 0.1 * x.mean().item()
        return x - self.level


class Noting(nn.Module):
    def forward(self, x):
        self.last = x
        return x.relu()


def test_a_module_may_keep_notes_of_its_last_call():
    x, y = examples(mlp, 100)
    module = Wrapped(Noting())
    module(torch.as_tensor(x))
    assert fit(x, y, model=module, draws=100, **QUICK).certificate.bound < 1


def pruned():
    module = mlp()
    prune.random_unstructured(module[1], "weight", 0.9)
    return module


class Constant(nn.Module):
    def __init__(self, table, buffer=True):
        super().__init__()
        self.register_buffer("table", table if buffer else None)
        self.others = {"table": table}

    def forward(self, x):
        return x @ (self.others["table"] if self.table is None else self.table)


class Listed(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.listed = [self.weight]

    def forward(self, x):
        return x @ self.listed[0]


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.cache = {}

    def forward(self, x):
        return x @ self.cache.setdefault("weight", 2 * self.weight.detach())


def test_a_cache_neither_keeps_the_given_weights_nor_stops_the_noise():
    x, nets = torch.ones(2, 36), [stochastic(Wrapped(Caching()), torch.ones(4, 36)) for _ in range(2)]
    assert torch.equal(*(net(x, torch_stream("test", 0)) for net in nets))
    body, weights = nets[0].body, {"step.weight": torch.zeros(8, 8)}
    assert body(x).any() and not body(x, weights).any()


def test_the_usual_constants_of_attention_pass():
    angles = torch.arange(8.0)[:, None] * torch.logspace(0, -2, 4)
    for table in (torch.ones(8, 8).tril(), torch.cat([angles.sin(), angles.cos()], 1)):
        assert "step.table" in stochastic(Wrapped(Constant(table)), torch.ones(4, 36)).plan.kept


def test_a_module_gets_channels_where_the_user_put_them():
    x = np.random.default_rng(0).normal(size=(60, 6, 6, 3)).astype(np.float32)
    run = fit(x, np.arange(60) % 3, model=nn.Sequential(nn.Flatten(), nn.Linear(108, 3)), predictor="fixed", **QUICK)
    assert np.array_equal(run.module()[0].module(torch.as_tensor(x)).argmax(1), run.predict(x))


HIDDEN, LEARNT = nn.Linear(8, 8), torch.arange(64.0).square().sin().view(8, 8)
SIGNS = (LEARNT > 0).byte()


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Wrapped(lambda h: h - h.mean(0)), "depends on the others"),
        (Wrapped(lambda h: h / h.abs().max()), "depends on the others"),
        (Wrapped(nn.BatchNorm1d(8, track_running_stats=False)), "depends on the others"),
        (Wrapped(nn.TransformerEncoderLayer(8, 2, 8)), "depends on the others"),
        (Wrapped(functional.dropout), "two answers"),
        (Wrapped(lambda h: HIDDEN(h)), "not among its parameters"),
        (pruned(), "relies on the buffer '1.weight_mask'"),
        (Wrapped(Constant(LEARNT)), "relies on the buffer 'step.table'"),
        (Wrapped(Constant(LEARNT, buffer=False)), "relies on a tensor of shape"),
        (Wrapped(lambda h: h @ LEARNT), "relies on a tensor of shape"),
        (Wrapped(lambda h: h @ SIGNS.float()), "relies on a tensor of shape"),
        (Wrapped(Listed()), "noise cannot follow"),
        (Wrapped(lambda h: h.squeeze().log_softmax(1)), "fails on one row alone"),
        (Wrapped(RunningMean()), "cannot reinitialise it"),
        (Wrapped(RunningNumber()), "cannot reinitialise it"),
        (Wrapped(lambda h: h + torch.is_grad_enabled()), "one thing with gradients"),
        (Wrapped(lambda h: h + h.requires_grad), "one thing with gradients"),
        (Wrapped(lambda h: h + torch.is_inference_mode_enabled()), "one thing with gradients"),
        (Wrapped(lambda h: h + (len(h) > 32)), "depends on the others"),
        (nn.Sequential(nn.Flatten(), nn.Linear(36, 1)), "one output, but there are 3 classes"),
        (nn.Sequential(nn.Flatten(), nn.Linear(36, 4)), "4 outputs, but there are 3 classes"),
        (nn.Sequential(nn.Flatten(), nn.Linear(35, 3)), "cannot take a batch"),
        (nn.Conv2d(1, 3, 3), r"scores of shape \(rows, classes\)"),
        (Wrapped, "cannot be built with no arguments"),
        (dict, "or a class or function that builds one"),
    ],
)
def test_a_module_that_cannot_be_certified_is_refused_with_the_cause(module, message):
    with pytest.raises(ValueError, match=message):
        fit(*examples(mlp, 60), model=module, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": mlp(), "width": 10}, "width describes the paper's"),
        ({"model": mlp(), "prior": "mirrored"}, "the prior of a model"),
        ({"model": mlp(), "prior": "normal", "augment": torch.flipud}, "augment has no effect"),
        ({"model": mlp(), "augment": lambda batch: batch[0]}, "augment must return"),
        ({"model": "cnn", "pretrained": True}, "no pretrained weights"),
        ({"model": "vgg"}, "choose from cnn"),
        ({"pretrained": True}, "needs a model"),
        ({"prior": "learnt", "augment": torch.flipud}, "needs a model"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(*examples(mlp, 60), **options)


def test_load_refuses_another_architecture(tmp_path):
    fit(*examples(mlp, 100), model=mlp(), predictor="fixed", **QUICK).save(tmp_path / "run")
    for activation in (nn.Tanh(), nn.ReLU6()):
        other = mlp()
        other[2] = activation
        with pytest.raises(ValueError, match="computes something else"):
            load(tmp_path / "run", model=other)
    with pytest.raises(ValueError, match="module is not the one"):
        load(tmp_path / "run", model=batch_norm_cnn())


@pytest.mark.parametrize("stage", ["prior", "posterior"])
def test_resuming_gives_the_unbroken_run(stage, tmp_path):
    def noisy(batch):
        return batch + 0.1 * torch.randn_like(batch)

    def interrupt(now, done, total):
        if (now, done) == (stage, 2):
            raise KeyboardInterrupt

    (x, y), options = examples(mlp, 200), QUICK | {"epochs": 3, "predictor": "fixed", "augment": noisy}
    with pytest.raises(KeyboardInterrupt):
        fit(x, y, model="cnn", progress=interrupt, checkpoint=Checkpoints(tmp_path, every=0), **options)
    resumed, unbroken = (
        fit(x, y, model="cnn", **options, **more) for more in ({"checkpoint": tmp_path, "resume": True}, {})
    )
    assert all(map(torch.equal, resumed.net.tensors().values(), unbroken.net.tensors().values()))
    assert "custom augmentation" in resumed.summary()


@pytest.mark.parametrize("classes", [2, 3])
def test_a_shaped_head_saves_and_verifies(classes, tmp_path):
    x, y = examples(mlp, 400)
    x, y = x[y < classes], y[y < classes]
    options = {"posterior": "shaped", "prior": "normal", "epochs": 4, "draws": 2000, "train_std": True}
    run = fit(x, y, model=nn.Sequential(*mlp()[:-1], nn.LazyLinear(classes)), **options)
    assert run.net.head.stds.min() < 1 and run.certificate.sampled_loss < 0.3
    run.save(tmp_path / "run")
    checked = verify(tmp_path / "run", x, y, model=nn.Sequential(*mlp()[:-1], nn.LazyLinear(classes)), draws=2000)
    assert checked.certificate and {check.name: check.passed for check in checked.checks}["prior"]


def test_your_own_loop():
    x, y = (torch.as_tensor(part) for part in examples(mlp, 400))
    x, net = x[:, None], stochastic(batch_norm_cnn()).train()
    list(Trainer(net, x[:200], y[:200], epochs=20))
    assert not net.body.module[1].running_mean.any()
    freeze_prior(net, x[:200])
    with pytest.raises(ValueError, match="has seen 200 of these rows"):
        certify(net, x, y)
    twin = stochastic(batch_norm_cnn(), seed=1)
    twin.load_state_dict(net.state_dict())
    run = certify(twin, x[200:], y[200:], predictor="fixed")
    assert run.certificate.bound < 0.4 and [item.topic for item in run.facts.trusted] == []

    net.body.module[1].running_mean += 1  # as if it had been fitted to the certified rows
    with pytest.raises(ValueError, match="prior has been replaced"):
        certify(net, x[200:], y[200:])
    spare = Wrapped(nn.ReLU())
    spare.unused = nn.Linear(8, 3)
    with pytest.raises(ValueError, match="with an example"):
        certify(stochastic(spare), x, y)


def test_tables_and_the_estimator_take_a_model():
    x, y = examples(mlp, 300)
    frame = pd.DataFrame({"a": x[:, 0].mean(1), "b": 1000 * x[:, 2].mean(1), "c": np.where(y == 2, "u", "v")})
    module = nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.Linear(16, 3))
    assert CertifiedClassifier(model=module, predictor="fixed", epochs=1).fit(frame, y).bound_ < 0.2


def test_a_search_over_models_pays_for_each():
    run = fit(*examples(mlp, 100), search={"model": [mlp(), "cnn"]}, predictor="fixed", **QUICK)
    assert run.certificate.prior_candidates == 2 and list(run.search["model"]) == ["custom", "cnn"]


def test_float32_stays_far_inside_the_allowance_for_a_body():
    torch.manual_seed(0)
    body, x = cnn((3, 32, 32), 10)[:-1].eval(), torch.rand(8, 3, 32, 32)
    rounded, exact = body(x), body.double()(x.double())
    assert (rounded - exact).abs().max() < BODY_ROUNDING / 16 * exact.square().mean(1).sqrt().min()


def test_a_state_dict_without_its_past_says_that_k_is_unknown():
    net = stochastic(mlp())
    with pytest.warns(UserWarning, match="prior_candidates"):
        net.load_state_dict({name: value for name, value in net.state_dict().items() if name != "_extra_state"})


@pytest.mark.gpu
@pytest.mark.parametrize("predictor", ["fixed", "randomised"])
@pytest.mark.parametrize("build", ARCHITECTURES)
def test_a_module_on_a_gpu_verifies_on_a_cpu(build, predictor, tmp_path):
    x, y = examples(build, 600)
    run = fit(x, y, model=build(), predictor=predictor, **QUICK | {"device": "cuda"})
    assert run.net.device.type == "cuda" and run.certificate.bound < 0.45
    run.save(tmp_path / "run")
    assert verify(tmp_path / "run", x, y, model=build(), draws=2000, device="cpu").certificate
