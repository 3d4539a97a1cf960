"""The fused code for M and Q is used while it agrees with the chapters' formulas, and only then."""

import pytest
import torch

from wide_stoch_pac.network import moments, stochastic
from wide_stoch_pac.network.stochastic import StochasticNet
from wide_stoch_pac.training import fast_path

X = torch.tensor([[1.0, -0.5, 2.0]])


@pytest.fixture(autouse=True)
def compare_afresh():
    fast_path._agrees_with_formulas.cache_clear()
    yield
    fast_path._agrees_with_formulas.cache_clear()


def test_the_fused_code_agrees_whatever_the_caller_has_set_and_draws_nothing():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        assert fast_path._agrees_with_formulas()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("module", "name"), [(moments, "normal_density"), (stochastic, "node_mean"), (stochastic, "_sum_of_products")]
)
def test_a_changed_formula_reaches_training(monkeypatch, module, name):
    net, formula = StochasticNet(3, 4, 2), getattr(module, name)
    _, unchanged = net.gaussian(X)
    monkeypatch.setattr(module, name, lambda *arguments: 1.001 * formula(*arguments))
    with pytest.warns(UserWarning, match="disagrees with the network's formulas"):
        _, Q = fast_path.fast_gaussian(net, X)
    assert torch.equal(Q, net.gaussian(X)[1]) and not torch.equal(Q, unchanged)
