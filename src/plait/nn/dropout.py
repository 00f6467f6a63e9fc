"""Dropout."""

import plait as pt
from plait.array import random
from plait.array.composite import composite
from plait.array.convert import Operand, as_tensor
from plait.array.statistics import in_full_precision
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.nn.module import Module


def dropout(
    x: Operand, /, rate: float = 0.5, training: bool = True, *, generator: random.Generator | None = None
) -> Tensor:
    """In training, zero each element with the probability `rate`, and scale the rest so that the mean stays."""
    if not 0 <= rate <= 1:
        raise InvalidArgument(f"the rate must be in [0, 1], not {rate}").at("dropout")
    if not training or rate == 0:
        return pt.asarray(x)
    x = as_tensor(x)
    with random.beside(x):
        draws = (generator or random.default).uniform(x._value.shape, dtype=pt.float32)
    return _dropout(x, draws, rate)


@composite(2)
def _dropout(x: Tensor, draws: Tensor, rate: float) -> Tensor:
    x, dtype = in_full_precision(x)
    return pt.where(draws < rate, 0, x * (1 / (1 - rate) if rate < 1 else 0)).astype(dtype)


class Dropout(Module):
    """`dropout` in training, and nothing after `.eval()`."""

    def __init__(self, rate: float = 0.5, *, generator: random.Generator | None = None) -> None:
        self.rate, self.generator = rate, generator

    def __call__(self, x: Tensor) -> Tensor:
        return dropout(x, self.rate, self.training, generator=self.generator)
