"""The caller's torch settings neither reach the library nor are changed by it, and no two seeds share their noise."""

import hashlib
import itertools
import threading

import numpy as np
import pytest
import torch

from wide_stoch_pac import StochasticNet
from wide_stoch_pac.base.precision import full_precision
from wide_stoch_pac.base.runtime import frozen_stream, torch_stream
from wide_stoch_pac.training.trainer import Trainer, gaussian_loss

BACKENDS = torch.backends
SWITCHES = {
    "all": BACKENDS,
    "cuda": BACKENDS.cudnn,
    "cuda matmul": BACKENDS.cuda.matmul,
    "cuda conv": BACKENDS.cudnn.conv,
    "cuda rnn": BACKENDS.cudnn.rnn,
    "cpu matmul": BACKENDS.mkldnn.matmul,
    "cpu conv": BACKENDS.mkldnn.conv,
    "cpu rnn": BACKENDS.mkldnn.rnn,
}
CALLERS = {
    "nothing": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "inherited tf32": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "inherited bf16": lambda: setattr(BACKENDS, "fp32_precision", "bf16"),
    "cuda tf32": lambda: setattr(BACKENDS.cudnn, "fp32_precision", "tf32"),
    "one switch": lambda: setattr(BACKENDS.mkldnn.matmul, "fp32_precision", "bf16"),
    "old cublas": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "old cudnn": lambda: setattr(BACKENDS.cudnn, "allow_tf32", False),
}


def reset():
    torch.set_float32_matmul_precision("highest")
    for switch in SWITCHES.values():
        switch.fp32_precision = "none"
    BACKENDS.cudnn.allow_tf32 = True


@pytest.fixture(params=["no gpu", "gpu"])
def switches(request, monkeypatch):
    """Known switches, on a machine with or without a GPU. They can be set and read on either."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param == "gpu")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    reset()
    yield request.param
    reset()


def visible():
    """All that a caller can read, with torch's refusals to answer."""
    found = {name: switch.fp32_precision for name, switch in SWITCHES.items()}
    older = {
        "matmul": torch.get_float32_matmul_precision,
        "cublas": lambda: BACKENDS.cuda.matmul.allow_tf32,
        "cudnn": lambda: BACKENDS.cudnn.allow_tf32,
    }
    for name, read in older.items():
        try:
            found[name] = read()
        except RuntimeError:
            found[name] = "refused"
    return found


def behaviour():
    """What is visible now, and as the parents change: an inherited value follows them, and a copied one does not."""
    seen = [visible()]
    for parent, value in itertools.product(["all", "cuda"], ["ieee", "tf32", "none"]):
        SWITCHES[parent].fp32_precision = value
        seen.append(visible())
    return seen


def test_any_two_settings_are_switched_off_and_then_left_as_found(switches):
    for first, second in itertools.product(CALLERS, repeat=2):
        outcomes = []
        for enter in (False, True):
            reset()
            CALLERS[first](), CALLERS[second]()
            if enter:
                with pytest.raises(KeyError), full_precision(), full_precision():
                    inside = visible()
                    raise KeyError
            outcomes.append(behaviour())
        assert outcomes[0] == outcomes[1], (first, second)
        used = [name for name in SWITCHES if " " in name and (switches == "gpu" or name.startswith("cpu"))]
        assert {inside[name] for name in used} <= {"ieee", "none"} and inside["cublas"] is False, (first, second)


@pytest.mark.parametrize("caller", ["nothing", "medium", "inherited tf32", "old cudnn"])
def test_cudnn_flags_work_inside(switches, caller):
    CALLERS[caller]()
    with full_precision():
        before = visible()
        for _ in range(2):
            with BACKENDS.cudnn.flags(enabled=False):
                assert not BACKENDS.cudnn.enabled
        assert visible() == before


def test_the_first_thread_to_leave_does_not_end_full_precision_for_the_second(switches):
    torch.set_float32_matmul_precision("medium")
    before, entered, released = visible(), threading.Event(), threading.Event()

    def second():
        with full_precision():
            entered.set()
            released.wait(60)

    thread = threading.Thread(target=second)
    with full_precision():
        thread.start()
        entered.wait(60)
    meanwhile = torch.get_float32_matmul_precision()
    released.set()
    thread.join()
    assert meanwhile == "highest" and visible() == before


STREAMS = ["training", "certification", "prediction", "test", "augment", "gaussian loss", "neglected classes"]


def noise(generator):
    return tuple(torch.randint(2**31, (4,), generator=generator).tolist())


def test_short_seeds_keep_the_noise_of_stored_results_and_do_not_collide():
    seen = set()
    for stream, seed in itertools.product(STREAMS, range(1024)):
        digest = hashlib.sha256(f"{stream}:{seed}".encode()).digest()
        stored = noise(torch.Generator().manual_seed(int.from_bytes(digest[:8], "little")))
        assert noise(torch_stream(stream, seed)) == stored and stored not in seen
        seen.add(stored)


@pytest.mark.parametrize("seed", [1024, 14471, 86553, -1, 2**70])
def test_other_seeds_fill_the_whole_twister(seed):
    """NumPy's twister, given the same 624 words, must produce the same numbers, well beyond its first refill."""
    twister = np.random.RandomState()
    twister.set_state(("MT19937", frozen_stream("torch training", seed).randint(2**32, size=624), 624))
    ours = torch.randint(2**16, (2000,), generator=torch_stream("training", seed))
    assert ours.tolist() == (twister.randint(2**32, size=2000) % 2**16).tolist()


def test_fresh_entropy_is_more_than_a_seed():
    generator = torch_stream("prediction", None)
    assert noise(generator) != noise(torch.Generator().manual_seed(generator.initial_seed()))


@pytest.mark.parametrize("setting", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")])
@pytest.mark.parametrize("classes", [2, 3, 30])
def test_a_trainer_ignores_the_callers_settings(setting, classes):
    x, labels = torch.randn(60, 4, generator=torch.Generator().manual_seed(0)), torch.arange(60) % classes
    plain, other = StochasticNet(4, 8, classes), StochasticNet(4, 8, classes)
    expected = list(Trainer(plain, x, labels, epochs=2)), gaussian_loss(plain, x, labels)
    with setting():
        x, labels, state = x.clone(), labels.clone(), (torch.is_grad_enabled(), torch.get_default_device())
        history = []
        for epoch in Trainer(other, x, labels, epochs=2):
            assert (torch.is_grad_enabled(), torch.get_default_device()) == state
            history.append(epoch)
        assert (history, gaussian_loss(other, x, labels)) == expected


def test_a_network_made_in_inference_mode_is_refused_by_name():
    with torch.inference_mode(), pytest.raises(ValueError, match="inference_mode"):
        Trainer(StochasticNet(4, 8, 2), torch.zeros(10, 4), torch.arange(10) % 2)
