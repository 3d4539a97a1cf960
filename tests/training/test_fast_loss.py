"""The batch-last multiclass loss is the chapter's, on awkward laws too, and gives way when that changes."""

import pytest
import torch

from wide_stoch_pac import PacBayesLoss, StochasticNet
from wide_stoch_pac.training import fast_loss, multiclass_loss
from wide_stoch_pac.training.fast_loss import fast_error
from wide_stoch_pac.training.multiclass_loss import cholesky_error

M, LABELS = torch.tensor([[0.3, -0.2, 0.1]]).expand(3, 3), torch.arange(3)


@pytest.fixture(autouse=True)
def compare_afresh():
    fast_loss._agrees_with_chapter.cache_clear()
    yield
    fast_loss._agrees_with_chapter.cache_clear()


def estimate(error, M, Q):
    return error(M, Q.expand(3, 3, 3), LABELS, 16, torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("M", "Q"),
    [
        (M, torch.eye(3)),
        (M, torch.zeros(3, 3)),
        (0 * M, torch.zeros(3, 3)),
        (M, torch.ones(3, 3)),
        (M, 1e-20 * torch.eye(3)),
        (M, torch.tensor([1.0, -0.5, 1.0]).diag()),
        (M, torch.eye(3) / 0),
        (M / 0, torch.eye(3)),
    ],
    ids=["plain", "certain", "tied", "singular", "tiny", "indefinite", "infinite Q", "infinite M"],
)
def test_it_agrees_in_float32(M, Q):
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        assert fast_loss._agrees_with_chapter()
    found = estimate(fast_error, M := M.clone().requires_grad_(), Q := Q.clone().requires_grad_())
    torch.testing.assert_close(found, estimate(cholesky_error, M, Q), equal_nan=True)
    if found.isfinite().all():
        assert all(each.isfinite().all() for each in torch.autograd.grad(found.sum(), [M, Q]))


def test_a_changed_formula_reaches_training(monkeypatch):
    formula = multiclass_loss.error_estimates
    monkeypatch.setattr(multiclass_loss, "error_estimates", lambda *arguments: 0.999 * formula(*arguments))
    with pytest.warns(UserWarning, match="disagrees with App. B's formula"):
        assert torch.equal(estimate(fast_error, M, torch.eye(3)), estimate(cholesky_error, M, torch.eye(3)))


def test_tied_rivals_share_their_gradient():
    means = torch.full((3, 3), 100.0, requires_grad=True)  # beside which the noise is rounded away
    (gradient,) = torch.autograd.grad(estimate(fast_error, means, 1e-12 * torch.eye(3)).sum(), means)
    assert gradient.abs().min() > 1 and gradient.sum(1).abs().max() < 1e-5 * gradient.abs().max()


@pytest.mark.parametrize("classes", [2, 3])
def test_the_callers_autocast_changes_no_gradient(classes):
    net, found = StochasticNet(3, 8, classes), []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            bound = PacBayesLoss(net, 100)(torch.eye(3), LABELS % classes, torch.Generator().manual_seed(0))
        found.append(torch.autograd.grad(bound, list(net.parameters())))
    torch.testing.assert_close(*found)
