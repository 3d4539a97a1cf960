"""What a training step needs on a GPU: no stray CPU tensors, no reads by the host, and sums that repeat."""

import pytest
import torch

from wide_stoch_pac import StochasticNet, error_probability
from wide_stoch_pac.base import runtime
from wide_stoch_pac.training import fast_path
from wide_stoch_pac.training.trainer import Trainer

VARIANTS = [
    (2, {}, {}),
    (10, {}, {}),
    (30, {}, {}),
    (3, {"bias": True}, {}),
    (3, {"bias": True, "train_std": True}, {}),
    (3, {"width": (8, 6)}, {}),
    *((3, {"activation": name}, {}) for name in ("sin", "erf", "sign", "leaky_relu", "tanh")),
    *((3, {}, {"objective": name}) for name in ("mcall", "lbd", "quad")),
    (2, {}, {"schedule": "paper"}),
]


def trainer_on(device, classes, network, training, dtype=torch.float32):
    net = StochasticNet(inputs=5, classes=classes, **{"width": 8} | network).to(device, dtype)
    x = torch.randn(600, 5, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return Trainer(net, x, torch.arange(600, device=device) % classes, **training)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_runs_on_the_meta_device(variant):
    """Meta tensors have no values, so a read by the host fails, and so does mixing in a CPU tensor."""
    trainer = trainer_on("meta", *variant)
    trainer.generator = torch.Generator()  # so that the step thins its batch, as a real one does
    assert trainer.step(torch.arange(600, device="meta"), 0).is_meta
    assert all(value.is_meta for value in trainer.state().values())


def test_bfloat16_products_stay_close_to_the_plain_path(monkeypatch):
    monkeypatch.setattr(fast_path, "product_dtype", lambda device: torch.bfloat16)
    trainer = trainer_on("cpu", 2, {"width": 64}, {})
    net, x, labels = trainer.net, trainer.x, (trainer.x[:, 0] > 0).long()
    rough, exact = (
        torch.autograd.grad(error_probability(*law, labels).mean(), net.layers[0].weight.mean)[0]
        for law in (fast_path.fast_gaussian(net, x), net.gaussian(x))
    )
    assert 0 < (rough - exact).norm() < 4 * 2**-8 * exact.norm()  # four roundings to bfloat16's eight bits


def after_two_steps(variant, device, dtype=torch.float32):
    trainer = trainer_on(device, *variant, dtype)
    for step in range(2):
        trainer.step(torch.arange(600, device=device), step)
    return torch.cat([value.detach().flatten() for value in trainer.state().values()])


@pytest.mark.parametrize("variant", VARIANTS)
def test_steps_on_the_gpu_repeat_exactly(gpu, variant):
    assert torch.equal(after_two_steps(variant, "cuda"), after_two_steps(variant, "cuda"))


@pytest.mark.parametrize("variant", VARIANTS[:6])
def test_the_gpus_sums_agree_with_the_cpus(monkeypatch, variant):
    on_the_cpu = after_two_steps(variant, "cpu", torch.float64)
    for module in (runtime, fast_path):
        monkeypatch.setattr(module, "adds_in_order", lambda tensor: False)
    torch.testing.assert_close(after_two_steps(variant, "cpu", torch.float64), on_the_cpu)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_never_waits_for_the_gpu(variant):
    trainer, rows = trainer_on("cuda", *variant), torch.arange(600, device="cuda")
    trainer.step(rows, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.step(rows, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize(
    ("rows", "epochs", "batches"), [(60_000, None, 60), (60_000, 8, 120), (40_000, 100, 80), (600_000, 1, 600)]
)
def test_batches_grow_only_where_enough_steps_remain(rows, epochs, batches):
    x, labels = torch.zeros(rows, 1), torch.arange(rows) % 2
    assert Trainer(StochasticNet(1, 4, 2), x, labels, epochs=epochs).batches == batches
