"""The GPU of these tests: the real one if there is one, and otherwise a pretend one."""

from contextlib import nullcontext

import pytest
import torch
from pretend_gpu import pretend_gpu


@pytest.fixture(params=[pytest.param("real", marks=pytest.mark.gpu) if torch.cuda.is_available() else "pretend"])
def gpu(request):
    """Makes "cuda" a device. With a real one the test is marked, so that `make gpu` runs it."""
    with pretend_gpu() if request.param == "pretend" else nullcontext():
        yield request.param
