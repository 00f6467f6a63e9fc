"""Ordering and searching along the last axis, as library calls. NaN is above everything, and 0.0 equals -0.0."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plait.base import dtypes
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import Value, full
from plait.primitives.batches import by_rows, is_worth_sharing, pieces, share
from plait.primitives.creation import positions
from plait.primitives.families import Tangents, library, require_kind
from plait.primitives.indexing import gather, scatter
from plait.primitives.logic import where
from plait.primitives.ties import shared_among_ties

_STEP_COST = 16  # in additions: a processor guesses half the steps of a search wrong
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


def _unsigned_keys(x: np.ndarray, descending: bool) -> np.ndarray:
    """Values of 64 bits as unsigned integers in the same order."""
    if x.dtype.kind == "f":
        bits = (x + 0.0).view(np.int64)
        bits ^= bits >> 63 & (1 << 63) - 1
        bits[x != x] = (1 << 63) - 1
        x = bits
    keys = x.view(np.uint64) ^ np.uint64(1 << 63) if x.dtype.kind == "i" else x
    return np.ascontiguousarray(~keys if descending else keys)


def _order_by_leading_bits(keys: np.ndarray) -> np.ndarray:
    """Sort as many bits of each key as fit above its index. Then put right the runs that those cannot tell apart."""
    length, least = keys.shape[-1], keys.min()
    index_bits, spare = length.bit_length(), 64 - int(keys.max() - least).bit_length()
    mask = np.uint64((1 << index_bits) - 1)
    packed = keys - least
    packed <<= np.uint64(min(spare, index_bits))
    packed &= ~mask
    packed |= np.arange(length, dtype=np.uint64)
    packed.sort(-1)
    is_tied = None if spare >= index_bits else (packed[..., 1:] ^ packed[..., :-1]) <= mask
    packed &= mask
    order = packed.view(np.int64)
    if is_tied is not None and is_tied.any():
        in_run = np.zeros(keys.shape, bool)
        in_run[..., 1:] = is_tied
        in_run[..., :-1] |= is_tied
        flat, places = order.reshape(-1), np.flatnonzero(in_run)
        starts, tied = places - places % length, flat[places]
        whole = keys.reshape(-1)[starts + tied]
        if ((whole[1:] < whole[:-1]) & (starts[1:] == starts[:-1])).any():
            flat[places] = tied[np.lexsort((whole, starts))]
    return order


def _order(x: np.ndarray, descending: bool) -> np.ndarray:
    length = x.shape[-1]
    if x.size < _SHORT or length >= 1 << 32:
        return length - 1 - x[..., ::-1].argsort(-1, "stable")[..., ::-1] if descending else x.argsort(-1, "stable")
    if x.itemsize == 8:
        return _order_by_leading_bits(_unsigned_keys(x, descending))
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


def row_indices(places: Value) -> list[Value]:
    """The indices with which `gather` takes, from each row, the elements at that row's `places`."""
    return [*[positions(places.shape, axis, places) for axis in range(places.ndim - 1)], places]


def _sources(x: Value) -> list[Value]:
    """Where each element of the sorted `x` came from."""
    return row_indices(argsort(x, count=x.shape[-1], descending=False))


def _sort_jvp(tangents: Sequence[Value], inputs: Sequence[Value], output: Value) -> Value:
    return shared_among_ties(gather(tangents[0], *_sources(inputs[0]), axis=0), output)


def _sort_vjp(cotangent: Value, inputs: Sequence[Value], output: Value, wanted: Sequence[bool]) -> Tangents:
    shared = shared_among_ties(cotangent, output)
    return [scatter(full(cotangent.spec, 0), shared, *_sources(inputs[0]), axis=0, mode="set")]


sort = library("sort", _infer_sort, by_rows(_sort, cost=20), jvp=_sort_jvp, vjp=_sort_vjp)


def _looking_up(
    name: str, kinds: frozenset[dtypes.Kind], result: dtypes.DType, find: Callable[..., Any], **rules: Any
) -> Op:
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

    return library(name, infer, kernel, **rules)


def _search(table: np.ndarray, items: np.ndarray, side: Any) -> np.ndarray:
    if not is_worth_sharing(work := _STEP_COST * len(items) * len(table).bit_length()):
        return table.searchsorted(items, side)
    table = np.ascontiguousarray(table)
    return np.concatenate(share(lambda part: table.searchsorted(items[part], side), pieces(len(items), work)))


def _bisection(table: Value, items: Value, side: str) -> Value | None:
    """All the items take each step together, with no branch."""
    if not isinstance(count := table.shape[-1], int) or count == 0:
        return None
    places, read = full(items.spec.with_dtype(dtypes.int64), 0), replace(gather, checks=None, has_effect=False)

    def moved(step: int) -> Value:
        last = read(table, *row_indices(places + (step - 1)), axis=0)
        a, b = (last, items) if side == "left" else (items, last)
        is_below = (a < b) | (b.ne(b) & a.eq(a))
        return where(is_below if side == "left" else ~is_below, places + step, places)

    while count > 1:  # the answer is at most `count` beyond `places`
        places, count = moved(count // 2), count - count // 2
    return moved(1)


searchsorted = _looking_up("searchsorted", dtypes.ORDERED, dtypes.int64, _search, expansion=_bisection)
isin = _looking_up("isin", dtypes.ANY, dtypes.bool_, lambda table, items: np.isin(items, table))
