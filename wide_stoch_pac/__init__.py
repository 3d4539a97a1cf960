"""Wide stochastic networks, trained on the 0-1 loss and certified by PAC-Bayes.

Each name is imported when it is first used, so importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._released import paths as _paths

__version__ = "0.3.0"

if TYPE_CHECKING:
    from .bounds.certificate import Certificate
    from .bounds.fixed_certificate import FixedCertificate
    from .bounds.pac_bayes import kl_inverse
    from .fitting.certifying import certify
    from .fitting.estimator import CertifiedClassifier
    from .fitting.events import Event
    from .fitting.pipeline import fit
    from .fitting.regressor import CertifiedRegressor
    from .fitting.sweep import sweep
    from .guarantees.planning import rows_needed
    from .network.activations import gaussian_moments
    from .network.modules.conversion import stochastic
    from .network.moments import Activation
    from .network.stochastic import StochasticNet
    from .runs.loading import load
    from .runs.run import Run
    from .runs.verification import verify
    from .training.loss_module import PacBayesLoss
    from .training.multiclass_loss import error_probability
    from .training.objectives import Objective

_HOMES = {
    "Activation": "network.moments",
    "Certificate": "bounds.certificate",
    "CertifiedClassifier": "fitting.estimator",
    "CertifiedRegressor": "fitting.regressor",
    "Event": "fitting.events",
    "FixedCertificate": "bounds.fixed_certificate",
    "Objective": "training.objectives",
    "PacBayesLoss": "training.loss_module",
    "Run": "runs.run",
    "StochasticNet": "network.stochastic",
    "certify": "fitting.certifying",
    "error_probability": "training.multiclass_loss",
    "fit": "fitting.pipeline",
    "gaussian_moments": "network.activations",
    "kl_inverse": "bounds.pac_bayes",
    "load": "runs.loading",
    "rows_needed": "guarantees.planning",
    "stochastic": "network.modules.conversion",
    "sweep": "fitting.sweep",
    "verify": "runs.verification",
}

__all__ = [
    "Activation",
    "Certificate",
    "CertifiedClassifier",
    "CertifiedRegressor",
    "Event",
    "FixedCertificate",
    "Objective",
    "PacBayesLoss",
    "Run",
    "StochasticNet",
    "certify",
    "error_probability",
    "fit",
    "gaussian_moments",
    "kl_inverse",
    "load",
    "rows_needed",
    "stochastic",
    "sweep",
    "verify",
]

_paths._install()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return _paths._old_name(__name__, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
