"""Functions that order elements. NaN counts as the greatest, and equal elements keep their order."""

from typing import NamedTuple

from plait.array.checks import check
from plait.array.composite import composite
from plait.array.convert import as_axis, as_int
from plait.array.creation import full
from plait.array.indexing import take_along_axis
from plait.array.manipulation import flip, moveaxis
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.primitives import sorting


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@composite()
def sort(x: Tensor, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` in order along an axis. The sort is always stable."""
    if descending:
        return flip(sort(flip(x, axis=axis), axis), axis=axis)
    return moveaxis(Tensor(sorting.sort(moveaxis(x, axis, -1)._value)), -1, axis)


def _order(x: Tensor, axis: int, count: Dim, descending: bool) -> Tensor:
    order = sorting.argsort(moveaxis(x, axis, -1)._value, count=count, descending=descending)
    return moveaxis(Tensor(order), -1, axis)


@composite()
def argsort(x: Tensor, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that put `x` in order along an axis. The sort is always stable."""
    return _order(x, axis, x.shape[as_axis(axis, x.ndim)], bool(descending))


@composite()
def top_k(x: Tensor, /, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `values` and `indices` of the `k` greatest elements along an axis, greatest first; or of the least."""
    k, length = as_int(k, "k"), x.shape[as_axis(axis, x.ndim)]
    if k < 0 or dims.surely_at_most(length + 1, k):
        raise InvalidArgument(f"an axis of size {length} does not have {k} elements to choose")
    if not dims.surely_at_most(k, length):
        check(full((), length) >= k, f"the axis has fewer than {k} elements")
    indices = _order(x, axis, k, bool(largest))
    return TopK(take_along_axis(x, indices, axis=axis), indices)
