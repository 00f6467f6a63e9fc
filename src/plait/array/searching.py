"""Functions that look for values. Where the shape of a result depends on what is found, they run only eagerly."""

from typing import NamedTuple

import numpy as np

from plait.array.composite import composite
from plait.array.convert import Operand, adopted, as_tensor, host_values, located, paired, result_type
from plait.array.elementwise import astype
from plait.array.indexing import take
from plait.array.manipulation import reshape
from plait.array.statistics import any
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.errors import InvalidArgument
from plait.primitives import sorting

_FEW = 16  # comparing with each of so many values beats sorting them


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero."""
    x = as_tensor(x)
    if not x.ndim:
        raise InvalidArgument("a tensor with no axes has no indices").at(f"nonzero({x._value.spec})")
    return tuple([adopted(found, x) for found in host_values(x, "nonzero").astype(bool, copy=False).nonzero()])


def _unique(x: Tensor, name: str, **extras: bool) -> list[Tensor]:
    """`np.unique`'s results, in order. A tensor that is being differentiated gives its own elements as the values."""
    array = host_values(x, name).astype(x.dtype.widened.dtype, copy=False)
    wants_index = extras.pop("return_index", False)
    is_plain = not x._value.handler.level and x.dtype.kind != "float"  # of 0.0 and -0.0, the first must be kept
    if is_plain and not wants_index:
        found = np.unique(array, equal_nan=False, **{**extras, "return_counts": True})  # type: ignore[call-overload]
        return [adopted(each, x) for each in found]
    found = np.unique(array, return_index=True, equal_nan=False, **extras)  # type: ignore[call-overload]
    indices, *rest = (adopted(each, x) for each in found[1:])
    return [take(x, indices), *[indices] * wants_index, *rest]


def unique_all(x: Operand, /) -> UniqueAll:
    """The distinct `values` in order, their first `indices`, the `inverse_indices` that rebuild `x`, and `counts`.

    Each NaN is distinct from every other.
    """
    return UniqueAll(*_unique(as_tensor(x), "unique_all", return_index=True, return_inverse=True, return_counts=True))


def unique_counts(x: Operand, /) -> UniqueCounts:
    """The distinct `values` in order, and the `counts` of each."""
    return UniqueCounts(*_unique(as_tensor(x), "unique_counts", return_counts=True))


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """The distinct `values` in order, and the `inverse_indices` into them that rebuild `x`."""
    return UniqueInverse(*_unique(as_tensor(x), "unique_inverse", return_inverse=True)[:2])


def unique_values(x: Operand, /) -> Tensor:
    """The distinct values in order."""
    return _unique(as_tensor(x), "unique_values")[0]


@located
def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`, or none if `invert`."""
    items, table = paired(x1, x2)
    return _isin(items, table, invert)


@composite(2)
def _isin(items: Tensor, table: Tensor, invert: bool) -> Tensor:
    known, wanted = (reshape(astype(x, result_type(items, table)), -1) for x in (table, items))
    if dims.surely_at_most(table.size, _FEW) or dims.surely_at_most(table.size * items.size, _FEW**3):
        found = reshape(any(known[:, None] == wanted, 0), items.shape)
    else:
        found = reshape(Tensor(sorting.isin(known._value, wanted._value)), items.shape)
    return ~found if invert else found


@located
def searchsorted(x1: Operand, x2: Operand, /, *, side: str = "left", sorter: Operand = None) -> Tensor:
    """Where each of `x2` would go in the sorted vector `x1`: before its equals, or after if `side` is "right".

    If `x1` is not sorted, `sorter` is its `argsort`.
    """
    table, items = paired(x1, x2)
    return _searchsorted(table, items, side, None if sorter is None else as_tensor(sorter))


@composite(2)
def _searchsorted(table: Tensor, items: Tensor, side: str, sorter: Tensor | None) -> Tensor:
    if table.ndim != 1 or (sorter is not None and sorter.shape != table.shape):
        raise InvalidArgument("the sorted values must have one axis, and `sorter` their shape")
    if side not in ("left", "right"):
        raise InvalidArgument(f"the side must be 'left' or 'right', not {side!r}")
    table = table if sorter is None else take(table, sorter)
    rows = [reshape(astype(x, result_type(items, table)), -1)._value for x in (table, items)]
    return reshape(Tensor(sorting.searchsorted(*rows, side=side)), items.shape)
