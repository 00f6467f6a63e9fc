"""Ordering and searching along the last axis, as library calls. NaN is above everything, and 0.0 equals -0.0."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.base import dtypes
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import Value, full
from plait.primitives.batches import by_rows
from plait.primitives.creation import positions
from plait.primitives.families import Tangents, library, require_kind
from plait.primitives.indexing import gather, scatter

_SHORT = 1024  # for fewer elements, NumPy's stable sort beats the ways round it


def _infer_sort(x: Spec) -> Spec:
    require_kind(x.dtype, dtypes.ORDERED)
    if not x.ndim:
        raise InvalidArgument("there must be an axis to sort along")
    return x


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.itemsize == 2 and x.dtype.kind not in "iu" else x


def _packed_keys(x: np.ndarray, descending: bool) -> np.ndarray:
    """Each value, of at most 32 bits, above its index. No two are equal, so a vectorised sort of them is stable."""
    if x.dtype.kind == "f":
        bits = (x + np.float32(0)).view(np.int32)
        keys = bits ^ (bits >> 31 & 0x7FFFFFFF)
        keys[x != x] = 0x7FFFFFFF
    else:
        keys = (x ^ np.uint32(1 << 31) if x.dtype == np.uint32 else x).astype(np.int32)
    packed = (~keys if descending else keys).astype(np.int64, order="C")
    packed <<= 32
    packed |= np.arange(x.shape[-1])
    return packed


def _stable_order(x: np.ndarray) -> np.ndarray:
    if x.size >= _SHORT:
        order = x.argsort(-1)
        ordered = np.take_along_axis(x, order, -1)
        if (ordered[..., :-1] < ordered[..., 1:]).all():
            return order
    return x.argsort(-1, kind="stable")


def _order(x: np.ndarray, descending: bool) -> np.ndarray:
    if x.size < _SHORT or x.itemsize > 4 or x.shape[-1] >= 1 << 32:
        return x.shape[-1] - 1 - _stable_order(x[..., ::-1])[..., ::-1] if descending else _stable_order(x)
    packed = _packed_keys(x, descending)
    packed.sort(-1)
    packed &= 0xFFFFFFFF
    return packed


def _argsort(x: np.ndarray, count: int, descending: bool) -> np.ndarray:
    x, length = _widened(x), x.shape[-1]
    if x.size < _SHORT or not 0 < count <= length // 8:
        return _order(x, descending)[..., :count]
    # Only the elements that the last of the chosen does not beat are put in order.
    last = length - count if descending else count - 1
    bar = np.partition(x, last, -1)[..., last, None]
    places = np.flatnonzero(~(x < bar if descending else x > bar))
    starts = places.searchsorted(np.arange(0, x.size, length))
    places = places[_order(x.reshape(-1)[places], descending)]
    places = places[_order(places // length, False)]
    return (places[starts[:, None] + np.arange(count)] % length).reshape(*x.shape[:-1], count)


def _infer_argsort(x: Spec, count: Dim, descending: bool) -> Spec:
    return Spec((*_infer_sort(x).shape[:-1], count), dtypes.int64, x.device)


# The first `count` indices of a stable order.
argsort = library("argsort", _infer_argsort, by_rows(_argsort, cost=40))


def _sort(x: np.ndarray) -> np.ndarray:
    wide = _widened(x)
    # NumPy's vectorised sort takes the two zeros for one number, and may return either for both.
    needs_care = x.size < _SHORT or (wide.dtype.kind == "f" and np.signbit(wide[wide == 0]).any())
    return np.sort(wide, -1, kind="stable" if needs_care else None).astype(x.dtype, copy=False)


def _sources(x: Value) -> list[Value]:
    """Where each element of the sorted `x` came from."""
    order = argsort(x, count=x.shape[-1], descending=False)
    return [*[positions(x.shape, axis, x) for axis in range(x.ndim - 1)], order]


def _sort_vjp(cotangent: Value, inputs: Sequence[Value], output: Value, wanted: Sequence[bool]) -> Tangents:
    return [scatter(full(cotangent.spec, 0), cotangent, *_sources(inputs[0]), axis=0, mode="set")]


sort = library(
    "sort",
    _infer_sort,
    by_rows(_sort, cost=20),
    jvp=lambda tangents, inputs, output: gather(tangents[0], *_sources(inputs[0]), axis=0),
    vjp=_sort_vjp,
)


def _looking_up(name: str, kinds: frozenset[dtypes.Kind], result: dtypes.DType, find: Callable[..., Any]) -> Op:
    """An op that looks for each row of `items` in the matching row of `table`."""

    def infer(table: Spec, items: Spec, **attrs: Any) -> Spec:
        require_kind(table.dtype, kinds)
        if not table.ndim or not items.ndim or table.shape[:-1] != items.shape[:-1] or table.dtype is not items.dtype:
            raise InvalidArgument("the operands must have one dtype, and differ only in the size of their last axis")
        return items.with_dtype(result)

    def kernel(table: np.ndarray, items: np.ndarray, **attrs: Any) -> np.ndarray:
        table, items = _widened(table), _widened(items)
        if table.ndim == 1:
            return find(table, items, **attrs)
        found = np.empty(items.shape, result.dtype)
        for row in np.ndindex(table.shape[:-1]):
            found[row] = find(table[row], items[row], **attrs)
        return found

    return library(name, infer, kernel)


searchsorted = _looking_up("searchsorted", dtypes.ORDERED, dtypes.int64, np.ndarray.searchsorted)
isin = _looking_up("isin", dtypes.ANY, dtypes.bool_, lambda table, items: np.isin(items, table))
