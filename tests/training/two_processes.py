"""What each of two processes does for test_distributed.py. It writes what it found beside the rendezvous file."""

import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from wide_stoch_pac import StochasticNet, certify, stochastic
from wide_stoch_pac.certification.leakage import freeze_prior
from wide_stoch_pac.training.loss_module import PacBayesLoss

M, SHARES = 400, (slice(0, 30), slice(30, 80))
X = torch.randn(M, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] + X[:, 1] > 0).long()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, x):
        return self.layers(x)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def networks():
    """Networks that have left their priors, so that the KL has a gradient."""
    found = {
        "module": stochastic(Classifier, X[:8]),
        "stds": stochastic(Classifier, X[:8], train_std=True),
        "shaped": stochastic(Classifier, X[:8], posterior="shaped"),
        "paper": StochasticNet(4, 20, 2),
    }
    for net in found.values():
        with torch.no_grad():
            for part in net.weights().values():
                part.mean += 0.3 * part.prior_std * torch.randn(part.mean.shape, generator=seeded())
    return found


def gradients(net):
    return {name: value.grad.clone() for name, value in net.named_parameters() if value.grad is not None}


def with_kl_outside(forward, net, x, y):
    kl = net.kl()  # before the call, in which DistributedDataParallel overwrites the buffers
    return nn.functional.cross_entropy(forward(x, seeded()), y) + kl / M


def refusal(*arguments):
    try:
        certify(*arguments, draws=100)
    except ValueError as error:
        return str(error)


def work(rank, folder):
    store, patience = (folder / "rendezvous").as_uri(), timedelta(seconds=120)
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=patience)
    world, x, y, found = distributed.group.WORLD, X[SHARES[rank]], Y[SHARES[rank]], {}
    for name, net in networks().items():
        model = DistributedDataParallel(PacBayesLoss(net, M, group=world))
        (bound := model(x, y, seeded())).backward()
        found[name] = bound.item(), gradients(net)
    for name, net in networks().items():
        model = DistributedDataParallel(net)
        with_kl_outside(model, net, x, y).backward()
        found[f"{name}, plain"] = gradients(net)

    torch.manual_seed(rank)
    net = stochastic(Classifier, X[:8])
    model, optimiser = (
        DistributedDataParallel(PacBayesLoss(net, M, group=world)),
        torch.optim.Adam(net.parameters(), 0.03),
    )
    for step in range(40):
        rows = torch.randperm(M, generator=seeded(step))[rank:100:2]
        optimiser.zero_grad()
        model(X[rows], Y[rows]).backward()
        optimiser.step()
    found["trained"] = net.state_dict(), certify(model, X, Y, draws=2000).certificate.bound

    learnt, found["doubts"] = networks()["module"], []
    for group in (None, world):
        freeze_prior(learnt, x, group=group)
        found["doubts"].append([doubt.topic for doubt in certify(learnt, X[80:], Y[80:], draws=100).doubts])
    theirs = slice(30, None) if rank == 0 else slice(0, 30)
    found["refusal"] = refusal(learnt, X[theirs], Y[theirs])
    distributed.destroy_process_group()
    freeze_prior(net, x)
    found["doubts"].append([doubt.topic for doubt in certify(net, X[80:], Y[80:], draws=100).doubts])
    torch.save(found, folder / f"{rank}.pt")


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # imports what both would otherwise import
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    processes = [context.Process(target=work, args=(rank, Path(sys.argv[1]))) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
