"""Two processes under DistributedDataParallel, against one process that has all their rows."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import two_processes
from two_processes import SHARES, Classifier, M, X, Y, gradients, networks, seeded, with_kl_outside

from wide_stoch_pac import certify, stochastic
from wide_stoch_pac.bounds.pac_bayes import complexity
from wide_stoch_pac.training.loss_module import PacBayesLoss
from wide_stoch_pac.training.objectives import ZeroOne, invkl


def run_two_processes(folder):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, two_processes.__file__, folder], env=environment, check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def check_joint_gradient(found, name, net):
    bound = invkl(ZeroOne()(net, X[:80], Y[:80], seeded()).mean(), (net.kl() + complexity(M, 0.025)) / M)
    bound.backward()
    for each in found:
        assert each[name][0] == pytest.approx(bound.item(), rel=1e-5)
        torch.testing.assert_close(each[name][1], gradients(net), rtol=1e-3, atol=1e-6)


def check_kl_outside(found, name, net):
    (sum(with_kl_outside(net, net, X[rows], Y[rows]) for rows in SHARES) / 2).backward()
    for each in found:
        torch.testing.assert_close(each[f"{name}, plain"], gradients(net), rtol=1e-3, atol=1e-6)


def test_two_processes_train_as_one_would(tmp_path):
    found = run_two_processes(tmp_path)
    for check in (check_joint_gradient, check_kl_outside):
        for name, net in networks().items():
            check(found, name, net)

    (state, bound), (other_state, other_bound) = (each["trained"] for each in found)
    torch.testing.assert_close(state, other_state, rtol=0, atol=0)
    (net := stochastic(Classifier, X[:8])).load_state_dict(state)
    assert certify(net, X, Y, draws=2000).certificate.bound == pytest.approx(bound, abs=0.002)
    assert bound == other_bound < 0.4

    for each in found:  # of a prior whose rows each process knew only in part
        assert each["doubts"] == [["processes"], [], ["processes"]] and "the prior has seen" in each["refusal"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda net: PacBayesLoss(Classifier(), M), "what stochastic.module. returned, not Classifier"),
        (lambda net: PacBayesLoss(net, 0), "m must be"),
        (lambda net: PacBayesLoss(net, M)(X, Y[:, None]), "one integer for each of the 400 rows"),
        (lambda net: PacBayesLoss(net, M)(X, Y.float()), "one integer for each"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(stochastic(Classifier, X[:8]))
