"""Decisions about sizes that are known only when the model is called.

An imported op clamps and broadcasts by the sizes of each call. Tracing takes the likely case and records what it
assumed, and a call that breaks an assumption gets a trace of its own.
"""

from collections.abc import Sequence

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim, Undecidable
from plait.base.errors import InvalidArgument
from plait.primitives import views


def assume_at_most(a: Dim, b: Dim) -> None:
    if dims.surely_at_most(b + 1, a):
        raise InvalidArgument(f"the size {a} must be at most {b}")
    if not dims.surely_at_most(a, b):  # a graph refuses a call in which some size would be negative
        pt.check(pt.full((0, b - a), True), f"{a} must be at most {b}")


def likely(size: Dim) -> Dim:
    return dims.substitute(size, {symbol: dims.estimate(symbol.dim) for symbol in dims.unknowns(size)})


def is_negative(size: Dim) -> bool:
    """The likely answer, which from here on is assumed."""
    answer = likely(size) < 0
    assume_at_most(*((size, -1) if answer else (0, size)))
    return answer


def are_equal(a: Dim, b: Dim) -> bool:
    """`a == b`, or `Undecidable`. Plait's own `==` compares forms, and would silently say no."""
    if a != b and not dims.surely_at_most(a + 1, b) and not dims.surely_at_most(b + 1, a):
        raise Undecidable(f"whether {a} equals {b} is not known until the model is called")
    return a == b


def fitted(x: Tensor, axis: int, size: Dim) -> Tensor:
    """`x`, assuming that its axis has `size`. A file may give one size two names, or none."""
    if x.shape[axis] == size or (isinstance(size, int) and isinstance(x.shape[axis], int)):
        return x
    assume_at_most(size, x.shape[axis])
    assume_at_most(x.shape[axis], size)
    return Tensor(views.sliced(x._value, axis % x.ndim, 0, size))


def simplest(sizes: Sequence[Dim]) -> Dim:
    return min(sizes, key=lambda size: (not isinstance(size, int), len(str(size)), str(size)))


def matched(*tensors: Tensor, skip: int = 0) -> list[Tensor]:
    """The tensors, with one name for each size that must broadcast. The last `skip` axes are left alone."""
    result = list(tensors)
    for axis in range(-max(x.ndim for x in tensors), -skip):
        sharing = [n for n, x in enumerate(result) if x.ndim >= -axis and x.shape[axis] != 1]
        if len(sizes := list({result[n].shape[axis] for n in sharing})) > 1:
            for n in sharing:
                result[n] = fitted(result[n], axis, simplest(sizes))
    return result
