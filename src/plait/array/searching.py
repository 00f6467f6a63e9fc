"""Functions that look for values. Where the shape of a result depends on what is found, they run only eagerly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.array.arguments import located
from plait.array.composite import composite
from plait.array.convert import Operand, adopted, as_tensor, host_values, paired
from plait.array.elementwise import astype
from plait.array.indexing import take
from plait.array.manipulation import reshape
from plait.array.promotion import result_type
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


def _by_counting(array: np.ndarray, low: Any, fields: Sequence[str]) -> list[np.ndarray]:
    """What `np.unique` gives, without a sort, for integers that lie close together."""
    offsets = np.subtract(array, low, dtype=np.int64, casting="unsafe").ravel()
    counts = np.bincount(offsets)
    (present,) = counts.nonzero()
    found = {"values": present.astype(array.dtype) + low, "counts": counts[present]}
    if "index" in fields:
        np.minimum.at(first := np.full(len(counts), array.size), offsets, np.arange(array.size))
        found["index"] = first[present]
    if "inverse" in fields:
        counts[present] = np.arange(len(present))
        found["inverse"] = counts[offsets].reshape(array.shape)
    return [found[field] for field in ("values", *fields)]


def _unique(x: Tensor, name: str, *fields: str) -> list[Tensor]:
    """The values, then `np.unique`'s other results. A tensor that is being differentiated gives its own elements."""
    array = host_values(x, name)
    if array.dtype.kind in "iu" and array.size:
        low, high = np.minimum.reduce(array, None), np.maximum.reduce(array, None)
        if int(high) - int(low) < 2 * array.size:
            return [adopted(each, x) for each in _by_counting(array, low, fields)]
    needs_index = x._value.handler.level or x.dtype.kind == "float"  # of 0.0 and -0.0, the first must be kept
    # With nothing more to give, NumPy would hash, which is slower than sorting.
    asked = [f for f in ("index", "inverse", "counts") if f in fields or (f == "index" and needs_index)] or ["counts"]
    options: dict[str, Any] = {f"return_{field}": True for field in asked}
    values, *rest = np.unique(array.astype(x.dtype.widened.dtype, copy=False), equal_nan=False, **options)
    found: dict[str, Tensor] = {field: adopted(each, x) for field, each in zip(asked, rest, strict=True)}
    return [take(x, found["index"]) if needs_index else adopted(values, x), *[found[field] for field in fields]]


def unique_all(x: Operand, /) -> UniqueAll:
    """The distinct `values` in order, their first `indices`, the `inverse_indices` that rebuild `x`, and `counts`.

    Each NaN is distinct from every other.
    """
    return UniqueAll(*_unique(as_tensor(x), "unique_all", "index", "inverse", "counts"))


def unique_counts(x: Operand, /) -> UniqueCounts:
    """The distinct `values` in order, and the `counts` of each."""
    return UniqueCounts(*_unique(as_tensor(x), "unique_counts", "counts"))


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """The distinct `values` in order, and the `inverse_indices` into them that rebuild `x`."""
    return UniqueInverse(*_unique(as_tensor(x), "unique_inverse", "inverse"))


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
