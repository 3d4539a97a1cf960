"""Examples, feature maps, activations and networks may be on either device, wherever the run is."""

import numpy as np
import pytest
import torch
from kinds_of_run import BYTES, FIXED, LABELS, LEARNT, RANDOMISED, ROWS, TABLE, perceptron
from torch import nn

from wide_stoch_pac import CertifiedClassifier, StochasticNet, certify, fit, load, verify
from wide_stoch_pac.base.names import BUILT_IN
from wide_stoch_pac.base.precision import full_precision
from wide_stoch_pac.data.hashing import hash_variants
from wide_stoch_pac.features.maps import FEATURES, apply_features
from wide_stoch_pac.training.trainer import Trainer


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_examples_on_the_gpu_give_the_run_that_they_give_on_the_cpu(gpu, dtype, tmp_path):
    x, y = torch.tensor(BYTES, dtype=dtype), torch.tensor(LABELS)
    options = FIXED | LEARNT | {"augment": 1}
    there, here = fit(x.cuda(), y.cuda(), **options), fit(x, y, **options)
    assert there.facts.data == here.facts.data and there.certificate == here.certificate
    assert torch.equal(there.features(x.cuda()), there.features(x))
    assert there.error(x.cuda(), y.cuda()) == np.mean(there.predict(x.cuda()) != LABELS)
    there.save(tmp_path)
    assert verify(tmp_path, x, y, device="cpu").certificate and verify(tmp_path, x.cuda(), y.cuda()).certificate


def test_the_hashes_of_a_row_are_the_same_on_both_devices(gpu):
    x = torch.tensor(BYTES)
    assert np.array_equal(hash_variants(x.cuda()), hash_variants(x))


@pytest.mark.parametrize("name", BUILT_IN["features"])
def test_a_built_in_map_runs_on_the_gpu_and_agrees_with_the_cpu(gpu, name):
    function, x = FEATURES[name], torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0)) ** 4
    with full_precision():
        found = function(x.cuda())  # not through apply_features, which would turn to the CPU
        assert found.is_cuda
        torch.testing.assert_close(found.cpu(), function(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize("held_on", ["cpu", "cuda"])
def test_a_map_may_hold_its_tensors_on_either_device(gpu, held_on):
    x, layer = torch.tensor(ROWS), nn.LayerNorm(5).to(held_on)
    expected = nn.functional.layer_norm(x.exp(), (5,))
    for function in (lambda rows: layer(rows.exp_()), nn.Sequential(Exponential(), layer)):
        found = apply_features(function, x, device="cuda", batch_size=32)
        assert found.is_cuda
        torch.testing.assert_close(found.cpu(), expected)


class Exponential(nn.Module):
    def forward(self, x):
        return x.exp()


def test_a_map_that_fills_the_gpu_is_not_run_on_the_cpu_in_silence(gpu):
    def greedy(x):
        if x.is_cuda:
            raise torch.OutOfMemoryError
        return x

    with pytest.raises(torch.OutOfMemoryError):
        apply_features(greedy, torch.ones(2, 2), device="cuda")


@pytest.mark.parametrize(("held_on", "device"), [("cuda", "cpu"), ("cuda", "cuda"), ("cpu", "cuda")])
def test_an_activation_may_hold_its_tensors_on_either_device(gpu, held_on, device, tmp_path):
    slope = nn.PReLU(init=0.5).to(held_on)
    run = fit(ROWS, LABELS, activation=slope, device=device, **FIXED | LEARNT)
    assert run.module().state_dict()["1.function.weight"] == 0.5
    run.save(tmp_path)
    labels = load(tmp_path, activation=nn.PReLU(init=0.5), device="cpu").predict(ROWS)
    assert np.array_equal(run.predict(ROWS), labels)
    with torch.no_grad():
        slope.weight.zero_()
    with pytest.raises(ValueError, match="activation has changed"):
        run.predict(ROWS)


def test_a_module_on_the_gpu_gives_the_run_that_it_gives_on_the_cpu_and_stays_there(gpu):
    module, options = perceptron().cuda(), {"epochs": 1, "prior_epochs": 1, "predictor": "fixed", "networks": 1}
    state = torch.cuda.get_rng_state()
    there, here = (fit(ROWS, LABELS, model=each, **options) for each in (module, perceptron()))
    assert there.history == here.history and all(weight.is_cuda for weight in module.parameters())
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize(("trained_on", "device"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_a_network_from_your_own_loop_is_certified_on_either_device(gpu, trained_on, device, tmp_path):
    net, x, y = StochasticNet(5, 6, 3).to(trained_on), torch.tensor(ROWS).to(trained_on), torch.tensor(LABELS)
    *_, last = Trainer(net, x, y.to(trained_on), epochs=2)
    run = certify(net, x, y, draws=120, device=device)
    assert run.net.device.type == device and net.device.type == trained_on
    assert run.certificate.kl == pytest.approx(last.kl, rel=1e-4)
    run.save(tmp_path)
    assert verify(tmp_path, ROWS, LABELS, draws=120, device=trained_on).certificate


def test_a_prior_knows_its_rows_on_the_gpu(gpu):
    run = fit(BYTES / np.float32(255), LABELS, **RANDOMISED | LEARNT)
    with pytest.raises(ValueError, match=f"the prior has seen {len(run.prior_rows)} of"):
        certify(run.net, torch.tensor(BYTES).cuda(), LABELS)


def test_the_estimator(gpu):
    model = CertifiedClassifier(device="cuda", width=6, epochs=2, predictor="fixed").fit(TABLE, LABELS)
    run = model.run_
    assert run.net.device.type == "cuda" and model.bound_ == run.certificate.bound
    assert np.array_equal(model.predict(TABLE), run.predict(TABLE))
    np.testing.assert_allclose(model.predict_proba(TABLE).sum(1), 1)


def test_a_checkpoint_from_the_other_device_is_refused_by_name(gpu, tmp_path, monkeypatch):
    def interrupt(epoch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(ROWS, LABELS, checkpoint=tmp_path, callback=interrupt, **RANDOMISED)
    with monkeypatch.context() as machine, pytest.raises(ValueError, match=r"different.* device"):
        machine.setattr(torch.cuda, "is_available", lambda: False)
        fit(ROWS, LABELS, checkpoint=tmp_path, resume=True, **RANDOMISED)
