"""A sampler for Optuna studies."""

from torchbandit.integrations.optuna.sampler import Sampler

__all__ = ["Sampler"]
