"""Optimizers. Each is a tree of variables, and its `update` works eagerly and compiled."""

from plait.optim.adam import Adam
from plait.optim.optimizer import Optimizer

__all__ = ["Adam", "Optimizer"]
