"""The default descent, against its formula on one flat vector with autograd for the whole gradient."""

import copy

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from wide_stoch_pac.bounds.pac_bayes import complexity
from wide_stoch_pac.network.stochastic import StochasticNet
from wide_stoch_pac.training.binary_loss import binary_error
from wide_stoch_pac.training.objectives import invkl
from wide_stoch_pac.training.trainer import Trainer


def test_the_fast_schedule_follows_its_formula():
    m, steps = 200, 12
    x = torch.randn(m, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y = (x[:, 0] + 0.3 * x[:, 1] > 0).long()
    net = StochasticNet(3, 10, 2).double()
    plain = copy.deepcopy(net)
    list(Trainer(net, x, y, epochs=steps, batch_size=m))

    mu, u, r2 = parameters_to_vector(plain.parameters()).detach(), 0, 0
    for t in range(steps):
        vector_to_parameters(mu.clone(), plain.parameters())
        loss = binary_error(*plain.gaussian(x), y).mean()
        bound = invkl(loss, (plain.kl() + complexity(m, 0.025)) / m)
        slope, *parts = torch.autograd.grad(bound, [loss, *plain.parameters()])
        gradient, done = parameters_to_vector(parts) / slope, (t + 0.5) / steps
        u = 0.9 * u + 0.1 * gradient
        r2 += (gradient @ gradient - r2) / (t + 1)
        mu = mu - 0.1 * min(done / 0.1, (1 - done) / 0.9) * (m / r2) ** 0.5 * u
    assert torch.allclose(parameters_to_vector(net.parameters()), mu, atol=1e-6)
