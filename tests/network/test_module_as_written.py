"""A certificate holds for the module as it is written, resets and last steps included, or says why it may not."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from wide_stoch_pac import certify, fit, load, stochastic, verify
from wide_stoch_pac.base.doubts import Doubt, gathering_doubts, raised_doubts, suspect
from wide_stoch_pac.certification import counting
from wide_stoch_pac.fitting.estimator import CertifiedClassifier

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(60, 80)).astype(np.float32), RNG.integers(2, size=60)  # any classifier's true error is 1/2
FITTED = np.linalg.lstsq(X, np.eye(2)[Y] - 0.5, rcond=None)[0].T.astype(np.float32)
QUICK = {"predictor": "fixed", "prior_epochs": 1, "epochs": 1, "networks": 1, "device": "cpu"}


class Resetting(nn.Module):
    def __init__(self, reset):
        super().__init__()
        self.first, self.head, self.reset = nn.Linear(80, 2, bias=False), nn.Linear(2, 2), reset
        self.register_buffer("table", torch.zeros(2, 80))
        self.start = torch.randn(2, 80)

    def reset_parameters(self):
        self.reset(self)

    def forward(self, x):
        return self.head(self.first(x) + x @ self.table.T)


def from_checkpoint(module):
    torch.save({"weight": torch.tensor(FITTED)}, file := io.BytesIO())
    module.first.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def by_numbers(module):
    for place, value in np.ndenumerate(FITTED):
        module.first.weight[place] = float(value)


def by_parts(write):
    return lambda own: [write(own.first.weight[place], float(value)) for place, value in np.ndenumerate(FITTED)]


NOISE = np.random.default_rng(1)
GUILTY = {
    "copied": lambda own: own.first.weight.data.copy_(torch.from_numpy(FITTED)),
    "added": lambda own: own.first.weight.mul_(0.01).add_(torch.tensor(FITTED.tolist())),
    "assigned": lambda own: setattr(own.first.weight, "data", torch.from_numpy(FITTED)),
    "new parameter": lambda own: setattr(own.first, "weight", nn.Parameter(torch.from_numpy(FITTED))),
    "buffer": lambda own: own.table.copy_(torch.from_numpy(FITTED)),
    "new buffer": lambda own: own.register_buffer("table", torch.from_numpy(FITTED)),
    "through NumPy": lambda own: np.copyto(own.first.weight.data.numpy(), FITTED),
    "all at once": lambda own: torch._foreach_copy_([own.first.weight], [torch.tensor(FITTED)]),
    "checkpoint": from_checkpoint,
    "number by number": by_numbers,
    "filled in parts": by_parts(nn.init.constant_),
    "counted in parts": by_parts(lambda part, value: part.add_(1 if value > 0 else -1)),
    "beneath noise": lambda own: own.first.weight.copy_(torch.tensor(NOISE.normal(FITTED, FITTED.std() / 2))),
}


@pytest.mark.parametrize("name", GUILTY)
def test_a_reset_may_not_bring_fitted_numbers_back(name):
    for model in (lambda: Resetting(GUILTY[name]), Resetting(GUILTY[name])):
        with pytest.raises(ValueError, match=r"reset_parameters fills '(first.weight|table)'.*trust_constants=True"):
            fit(X, Y, model=model, **QUICK)


def test_nor_in_pieces_that_are_small_one_by_one():
    def reset(own):
        for layer, piece in zip(own.more, np.split(FITTED, 8, 1), strict=True):
            layer.weight.copy_(torch.tensor(piece))

    (module := Resetting(reset)).more = nn.ModuleList(nn.Linear(10, 2) for _ in range(8))
    with pytest.raises(ValueError, match="reset_parameters fills 'more"):
        stochastic(module, torch.as_tensor(X))


@pytest.mark.parametrize(
    "reset",
    [
        lambda own: setattr(own.head.bias, "data", torch.tensor([-2.0, 2.0])),
        lambda own: own.first.weight.copy_(torch.from_numpy(np.sin(np.arange(160.0)).reshape(2, 80))),
        lambda own: own.first.weight.copy_(torch.from_numpy(np.eye(2, 80)) + torch.randn(2, 80) / 100),
        lambda own: own.first.weight.copy_(own.start),
        lambda own: nn.init.trunc_normal_(own.table),
        lambda own: nn.init.sparse_(own.first.weight, 0.5),
        lambda own: [nn.init.trunc_normal_(column.normal_(0, 2)).mul_(0.1) for column in own.first.weight.T],
    ],
)
def test_a_reset_may_use_a_few_numbers_a_rule_or_what_was_seen_being_made(reset):
    first, second = (stochastic(lambda: Resetting(reset), torch.as_tensor(X), seed=1) for _ in range(2))
    assert first.prior_digest() == second.prior_digest()


@pytest.mark.parametrize("layer", ["first", "head"])
def test_a_reset_that_draws_in_numpy_is_doubted_until_it_is_vouched_for(layer):
    rng = np.random.default_rng(3)
    module = Resetting(lambda own: (w := getattr(own, layer).weight).copy_(torch.tensor(rng.normal(size=w.shape))))
    module.first, module.table, module.head = nn.Linear(80, 20), torch.zeros(20, 80), nn.Linear(20, 2)
    with pytest.warns(UserWarning, match=f"fills '{layer}.weight' with numbers from outside torch"):
        run = certify(stochastic(module), X, Y, predictor="fixed")
    assert [doubt.topic for doubt in run.doubts] == ["constants"]
    assert not certify(stochastic(module, trust_constants=True), X, Y, predictor="fixed").doubts


def test_a_reset_that_is_vouched_for_is_repeated_and_leaves_the_users_array_alone(tmp_path):
    table = RNG.normal(size=(2, 80)).astype(np.float32)
    model, before = Resetting(lambda own: setattr(own.first.weight, "data", torch.from_numpy(table))), table.copy()
    run = fit(X, Y, model=model, trust_constants=True, **QUICK | {"prior": "normal", "prior_epochs": None})
    assert np.array_equal(run.net.weights()["body.first.weight"].prior_mean, before) and np.array_equal(table, before)
    run.save(tmp_path / "run")
    assert (checked := verify(tmp_path / "run", X, Y, model=model)) and "trust_constants=True" in str(checked)


def mlp():
    return nn.Sequential(nn.Linear(80, 4), nn.ReLU(), nn.Linear(4, 2))


@pytest.mark.filterwarnings("ignore:The certificate may be void")
def test_rows_that_a_module_saw_are_refused_despite_one_duplicate_and_doubted_if_many_repeat():
    x, y, warm = X.copy(), Y.copy(), {"pretrained": True, "predictor": "fixed", "epochs": 1, "networks": 1}
    module = fit(x, y, model=mlp, **QUICK).module()[0].module.requires_grad_()
    head = stochastic(nn.Linear(4, 2))
    x[1], y[1] = x[0], y[0]
    with pytest.raises(ValueError, match="trained on some of these rows"):
        fit(x, y, model=module, **warm)
    with pytest.raises(ValueError, match="trained on some of these rows"):
        certify(head, x, y, features=module[:2], predictor="fixed")
    x[:20], y[:20] = x[0], y[0]
    for run in (fit(x, y, model=module, **warm), certify(head, x, y, features=module[:2], predictor="fixed")):
        assert "pretrained" in [doubt.topic for doubt in run.doubts]


@pytest.mark.parametrize("options", [QUICK, QUICK | {"prior": "normal", "prior_epochs": None}])
def test_rescaled_rows_are_known_by_their_labels(options, tmp_path):
    rng, warm = np.random.default_rng(2), {"pretrained": True, "predictor": "fixed", "epochs": 1, "networks": 1}
    x, y = rng.normal(size=(200, 80)).astype(np.float32), rng.integers(2, size=200)
    fit(x, y, model=mlp, **options).save(tmp_path / "run")
    module = load(tmp_path / "run", model=mlp, device="cpu").module()[0].module.requires_grad_()
    (twin := mlp()).load_state_dict(module.state_dict())
    for attempt in (
        lambda: fit(x / 2, y, model=module, **warm),
        lambda: fit(x / 2, y, model=twin, **warm),
        lambda: fit(x / 2, y, features=module[:2]),
        lambda: certify(stochastic(nn.Linear(4, 2)), x / 2, y, features=module[:2]),
        lambda: certify(stochastic(module, pretrained=True), x / 2, y),
    ):
        with pytest.raises(ValueError, match="in another form"):
            attempt()
    assert not fit(x + 1, rng.permutation(y), model=module, **warm).doubts


class Through(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.head = step, nn.Linear(1, 2)

    def forward(self, x):
        return self.head(self.step(x).float()[:, None])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: torch.as_tensor(x.detach().numpy() @ FITTED[0]),
        lambda x: torch.as_tensor(np.asarray(x) @ FITTED[0] > 10),  # the same on every row that is tried
        lambda x: x.new_tensor([np.dot(row, FITTED[0]) for row in x.tolist()]),
        lambda x: torch.stack([torch.tensor(float(np.dot(row.tolist(), FITTED[0]))) for row in x]),
    ],
)
def test_a_step_outside_torch_must_be_vouched_for(step):
    with pytest.raises(ValueError, match=r"out of torch and back.*trust_constants=True"):
        fit(X, Y, model=lambda: Through(step), **QUICK)
    assert stochastic(Through(step), torch.as_tensor(X), trust_constants=True).plan.trust_constants


def test_values_may_be_looked_at_and_constants_made_in_every_call():
    logged = []
    for step in (lambda x: logged.append(x.numpy()) or x[:, 0], lambda x: x[:, :2] @ torch.tensor([1.0, 2.0])):
        assert not stochastic(Through(step), torch.as_tensor(X)).plan.trust_constants


def lengths(x):
    return (x > 0).sum(1)


def first_packed(x, lengths):
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return packed.data[packed.unsorted_indices]


@pytest.mark.parametrize(
    "step",
    [
        lambda x: first_packed(x, lengths(x).tolist()),
        lambda x: first_packed(x, lengths(x).numpy()),
        lambda x: first_packed(x, [int(each) for each in lengths(x)]),
        lambda x: x[np.arange(len(x)), np.asarray(lengths(x))],
        lambda x: (x.detach().numpy(), x[:, 0] / torch.tensor(4.0))[1],
    ],
)
def test_integers_that_come_back_unchanged_and_constants_are_no_step(step):
    with gathering_doubts():
        stochastic(Through(step), torch.as_tensor(X))
        assert not raised_doubts()


@pytest.mark.parametrize("threshold", [0, 10])  # no row that is tried passes the second
def test_labels_that_are_predicted_outside_torch_are_doubted(threshold):
    def step(x):
        return torch.eye(2)[torch.as_tensor((x.detach().numpy() @ FITTED[0] > threshold).astype(int)), 0]

    with pytest.warns(UserWarning, match=r"may be void.*out of torch and back.*trust_constants=True"):
        stochastic(Through(step), torch.as_tensor(X))


def test_rounding_in_a_feature_that_is_nearly_zero_is_no_dependence_on_the_batch():
    rows = torch.tensor(X[:16])
    rows[0, 0] = 1e-5
    assert stochastic(Through(lambda x: x[:, 0] + 1e-7 * (len(x) > 1)), rows).sizes == (80, 1, 2)
    with pytest.raises(ValueError, match="depends on the others"):
        stochastic(Through(lambda x: x[:, 0] + 1e-4 * (len(x) > 1)), rows)


LATE = Doubt("late", "it was seen late", "Look earlier.")


@pytest.mark.filterwarnings("ignore:The certificate may be void")
def test_a_doubt_reaches_its_run_however_late_and_no_other_run(monkeypatch):
    inner, small = [], {"prior": "normal", "width": 2, "predictor": "fixed", "networks": 1, "epochs": 1}

    def unrelated(_):
        inner.append(fit(X, Y, **small))
        suspect(replace(LATE, topic="the callback's own"))

    def features(x):
        suspect(LATE)
        return x

    assert fit(X, Y, features=features, callback=unrelated, **small).doubts == (LATE,)
    assert inner[0].doubts == ()

    counted = counting.with_allowance
    monkeypatch.setattr(counting, "with_allowance", lambda *given: suspect(LATE) and counted(*given))
    runs = (
        fit(X, Y, **small),
        certify(inner[0].net, X, Y, predictor="fixed"),
        CertifiedClassifier(**small).fit(X, Y).run_,
    )
    assert [(run.doubts, run.net.provenance.doubts) for run in runs] == [((LATE,), (LATE,))] * 3


class Ending(nn.Module):
    """Predicts the largest of the first three inputs, and then takes one more step."""

    def __init__(self, step, size=1.0):
        super().__init__()
        self.head, self.step = nn.Linear(4, 3, bias=False), step
        self.head.weight.data = size * torch.eye(3, 4)

    def forward(self, x):
        return self.step(self.head(x), (x[:, 3:] > 0) & (torch.arange(3) == 1))


ROWS = np.random.default_rng(1).normal(size=(400, 4)).astype(np.float32)
ROWS[:, 3] = np.where(np.arange(400) % 26 == 25, 1, -1)  # a few rows, and none of those that are probed
LABELS = ROWS[:, :3].argmax(1)
WARM = {"pretrained": True, "predictor": "fixed", "epochs": 1, "networks": 1, "device": "cpu"}


def own_labels(run):
    return run.module()[0].module(torch.as_tensor(ROWS)).argmax(1).numpy()


@pytest.mark.parametrize(
    "step",
    [
        lambda z, barred: z - 1e4 * barred,
        lambda z, barred: z.masked_fill_(barred, -torch.inf).log_softmax(1),
        lambda z, barred: z.index_put_(barred.nonzero(as_tuple=True), torch.tensor(-50.0)),
    ],
)
def test_a_mask_on_few_rows_is_certified_with_the_module(step):
    run = fit(ROWS, LABELS, model=Ending(step), **WARM)
    assert np.array_equal(own_labels(run), run.predict(ROWS))
    assert 0 < (own_labels(run) != LABELS).sum() <= run.certificate.errors < 20


def test_a_softmax_that_is_written_out_leaves_the_module_its_head():
    module = Ending(lambda z, _: z - z.logsumexp(1, keepdim=True))
    assert "head" in stochastic(module, torch.as_tensor(ROWS)).weights()


def only_if_needed(z, barred):
    return z.masked_fill(barred, -50) if barred.any() else z


@pytest.mark.parametrize("module", [Ending(lambda z, _: z.sigmoid(), 100), Ending(only_if_needed)])
def test_a_row_that_the_last_step_gets_wrong_is_a_mistake(module, tmp_path):
    with pytest.warns(UserWarning, match="what the module returns is wrong, so they count as mistakes"):
        run = fit(ROWS, LABELS, model=module, **WARM)
    assert run.certificate.errors >= ((own_labels(run) != LABELS) | (run.predict(ROWS) != LABELS)).sum()
    assert (own_labels(run) != LABELS).sum() > (run.predict(ROWS) != LABELS).sum()
    run.save(tmp_path / "run")
    assert verify(tmp_path / "run", ROWS, LABELS, model=module).certificate == run.certificate


def test_a_count_of_the_head_alone_still_verifies_and_is_counted_again_in_full(tmp_path, monkeypatch):
    module, whole = Ending(lambda z, _: z.sigmoid(), 100), counting.Evaluation
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(counting, "Evaluation", lambda *fields: whole(*fields[:4]))
        (run := fit(ROWS, LABELS, model=module, **WARM)).save(tmp_path / "run")
    checked = verify(tmp_path / "run", ROWS, LABELS, model=module)
    assert checked and checked.certificate.errors >= (own_labels(run) != LABELS).sum() > run.certificate.errors


def test_a_step_that_a_probe_sees_only_later_is_refused_for_what_it_is():
    rows = ROWS.copy()
    rows[5:, 3] = 1
    with pytest.raises(ValueError, match=r"acts only now and then.*torch\.where"):
        fit(rows, LABELS, model=Ending(only_if_needed), **WARM)
