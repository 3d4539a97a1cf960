"""A run and its predictions are the same, bit for bit, whatever torch's mode and whatever other threads are doing."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from kinds_of_run import KINDS
from torch import nn

from wide_stoch_pac import fit, load, verify
from wide_stoch_pac.base.runtime import own_settings
from wide_stoch_pac.features.maps import apply_features

NAMES = ["randomised, two classes", "frozen", "table, fixed", "scattering", "cnn", "embedding"]


def switches():
    cudnn = torch.backends.cudnn
    shared = torch.get_default_dtype(), torch.get_float32_matmul_precision(), cudnn.deterministic, cudnn.benchmark
    return *shared, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


OURS = torch.float32, "highest", True, False


@contextmanager
def unusual_switches():
    """Other values for all that belongs to the whole process."""
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.float32)
        undo.callback(torch.set_float32_matmul_precision, "highest")
        undo.callback(setattr, torch.backends.cudnn, "benchmark", False)
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.benchmark = True
        yield


def fitted(name):
    return fit(KINDS[name].x, KINDS[name].y, device="cpu", **KINDS[name].options)


def outcome(run, name):
    x = KINDS[name].x
    answers = run.predict(x, seed=0) if run.drawn is None else run.predict_proba(x)
    return run.certificate, run.history, answers.tolist(), run.features(x).tolist()


@pytest.fixture(scope="module")
def expected():
    return {name: outcome(fitted(name), name) for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_torchs_mode_changes_nothing_and_is_left_as_it_was(expected, name, tmp_path):
    kind = KINDS[name]
    with unusual_switches(), torch.no_grad(), torch.autocast("cpu"):
        before, run = switches(), fitted(name)
        run.save(tmp_path)
        assert outcome(run, name) == outcome(load(tmp_path, device="cpu", **kind.own), name) == expected[name]
        assert verify(tmp_path, kind.x, kind.y, draws=kind.options.get("draws"), **kind.own).certificate
        assert switches() == before


@pytest.fixture
def threads():
    """Threads that take turns every few operations."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def test_fits_in_threads_keep_to_their_seeds(expected, threads):
    names = ["cnn", "cnn", "embedding", "cnn", *NAMES[:3]]
    with unusual_switches():
        before, state = switches(), torch.get_rng_state()
        found = list(threads.map(lambda name: outcome(fitted(name), name), names))
        assert switches() == before and torch.equal(torch.get_rng_state(), state)
    assert found == [expected[name] for name in names]


@pytest.mark.parametrize("name", ["cnn", "embedding"])
def test_one_run_predicts_in_several_threads(expected, threads, name):
    run = fitted(name)
    assert list(threads.map(lambda _: outcome(run, name), range(8))) == [expected[name]] * 8


def test_a_shared_feature_map_stays_in_eval_mode_until_every_thread_is_done(threads):
    module, x = nn.Sequential(nn.Dropout(), nn.Flatten()), torch.ones(100, 3)
    found = threads.map(lambda _: apply_features(module, x, device="cpu", batch_size=1), range(8))
    assert np.array_equal(list(found), [x] * 8) and module.training


def test_the_first_thread_to_leave_restores_nothing_under_the_second(threads):
    entered, released = threading.Event(), threading.Event()

    def second():
        with own_settings():
            entered.set()
            released.wait(60)
            return switches()[:4]

    with unusual_switches():
        before = switches()
        with own_settings():
            inside = threads.submit(second)
            entered.wait(60)
        released.set()
        assert inside.result() == OURS and switches() == before
