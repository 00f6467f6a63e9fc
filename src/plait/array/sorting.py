"""Functions that order elements. NaN counts as the greatest, and equal elements keep their order."""

import math
from typing import NamedTuple

from plait.array import statistics
from plait.array.arguments import as_axis, as_int
from plait.array.checks import check
from plait.array.composite import composite
from plait.array.creation import full, narrow_positions
from plait.array.elementwise import astype, isnan, where
from plait.array.indexing import take_along_axis
from plait.array.manipulation import concat, flip, moveaxis
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.primitives import sorting, ties

_FEW = 5  # so many compiled passes over the elements beat a partial sort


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


def _greatest_in_turn(x: Tensor, axis: int, count: int) -> Tensor:
    """The places of the greatest elements, by a search for each among those not yet chosen."""
    places, chosen = narrow_positions(x.shape, as_axis(axis, x.ndim), x), []
    lowest, is_free = -math.inf if x.dtype.kind == "float" else x.dtype.limits[0], places >= 0
    for _ in range(count):
        best = statistics.max(where(is_free, x, lowest), axis, keepdims=True)
        found = where(is_free & ((x == best) | isnan(x)), places, places.dtype.limits[1])
        chosen.append(statistics.min(found, axis, keepdims=True))
        is_free = is_free & (places != chosen[-1])
    return astype(concat(chosen, axis=axis), dtypes.int64)


@composite()
def top_k(x: Tensor, /, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `values` and `indices` of the `k` greatest elements along an axis, greatest first; or of the least."""
    k, length = as_int(k, "k"), x.shape[as_axis(axis, x.ndim)]
    if k < 0 or dims.surely_at_most(length + 1, k):
        raise InvalidArgument(f"an axis of size {length} does not have {k} elements to choose")
    if not dims.surely_at_most(k, length):
        check(full((), length) >= k, f"the axis has fewer than {k} elements")
    is_few = largest and 0 < k <= _FEW and x.dtype.kind in dtypes.REAL
    indices = _greatest_in_turn(x, axis, k) if is_few else _order(x, axis, k, bool(largest))
    if not k or x.dtype.kind != "float":
        return TopK(take_along_axis(x, indices, axis=axis), indices)
    rows, places = (moveaxis(each, axis, -1)._value for each in (x, indices))
    values = ties.gather_ranked(rows, *sorting.row_indices(places), axis=0)
    return TopK(moveaxis(Tensor(values), -1, axis), indices)
