"""Optimizers. Each is a tree of variables, and its `update` works eagerly and compiled."""

from plait.optim.adam import Adam, AdamW
from plait.optim.clipping import clip_by_global_norm, global_norm
from plait.optim.optimizer import Optimizer
from plait.optim.schedules import cosine_decay, exponential_decay, linear_decay, warmup
from plait.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "clip_by_global_norm",
    "cosine_decay",
    "exponential_decay",
    "global_norm",
    "linear_decay",
    "warmup",
]
