"""Learning rates as functions of the number of steps taken. Give one to an optimizer as its `lr`."""

import math
from collections.abc import Callable
from typing import TypeAlias

import plait as pt
from plait.array.convert import Operand
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument

Schedule: TypeAlias = Callable[[Operand], Tensor]


def linear_decay(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """A straight line from `lr` to `final` over `steps`, and `final` from then on."""
    _require_positive(steps, "linear_decay")
    return lambda step: final + (lr - final) * (1 - _progress(step, steps))


def cosine_decay(lr: float, steps: int, final: float = 0.0) -> Schedule:
    """Half a cosine wave from `lr` to `final` over `steps`, and `final` from then on."""
    _require_positive(steps, "cosine_decay")
    return lambda step: final + (lr - final) * 0.5 * (1 + pt.cos(math.pi * _progress(step, steps)))


def exponential_decay(lr: float, steps: int, factor: float, staircase: bool = False) -> Schedule:
    """`lr`, multiplied by `factor` every `steps`: smoothly, or in jumps with `staircase`."""
    _require_positive(steps, "exponential_decay")
    return lambda step: lr * factor ** (_precise(step) // steps if staircase else _precise(step) / steps)


def warmup(lr: float | Schedule, steps: int) -> Schedule:
    """`steps` equal rises up to the first rate of `lr`, which then begins."""
    _require_positive(steps, "warmup")

    def schedule(step: Operand) -> Tensor:
        step = pt.asarray(step)
        return _progress(step + 1, steps) * (lr(pt.maximum(step - steps, 0)) if callable(lr) else lr)

    return schedule


def _precise(step: Operand) -> Tensor:
    return pt.asarray(step, dtype=pt.float64)


def _progress(step: Operand, steps: int) -> Tensor:
    return pt.minimum(_precise(step) / steps, 1)


def _require_positive(steps: int, name: str) -> None:
    if not steps > 0:
        raise InvalidArgument(f"the number of steps must be positive, not {steps}").at(name)
