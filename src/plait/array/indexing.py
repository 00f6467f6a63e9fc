"""What a key selects, and `x[key]`, with NumPy's rules."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.array.arguments import as_axis
from plait.array.composite import composite
from plait.array.convert import adopted, asarray, host_values
from plait.array.creation import full, positions
from plait.array.elementwise import astype, minimum
from plait.array.manipulation import broadcast_to, permute_dims, reshape
from plait.array.promotion import broadcast_shapes
from plait.array.tensor import Tensor, blank_tensor
from plait.base import dims, dtypes
from plait.base.dims import Dim, Poly, Shape
from plait.base.errors import Error, InvalidArgument, OutOfRange
from plait.core import dispatch
from plait.core.scope import PLAIN, ROUTE, Scope, current
from plait.core.value import Value
from plait.devices.cpu.device import Cpu
from plait.primitives import indexing, views

_BASIC = {int, slice, type(None), type(...)}
_HOST_INDICES = {dtypes.int64, dtypes.int32, dtypes.int16, dtypes.int8, dtypes.uint32, dtypes.uint16, dtypes.uint8}
_PLAIN_ROUTE = PLAIN[ROUTE]
MANY_INDICES = 1 << 12  # from here on, compiled code is faster than NumPy


class BadIndex(InvalidArgument, OutOfRange):
    """Both kinds, since NumPy raises `IndexError` for a malformed index."""


class _Range(NamedTuple):
    start: Dim
    step: int
    length: Dim


class Selection(NamedTuple):
    """What a key picks, as the attributes and index operands of a primitive, and the way from its result to NumPy's."""

    attrs: dict[str, Any]
    indices: list[Value]
    raw_shape: Shape
    order: tuple[int, ...]
    shape: Shape


def parse_key(key: Any) -> tuple[Any, ...]:
    """The key as ints, integer tensors, None, Ellipsis, and `("slice", start, stop, step)`, which can be hashed."""
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, slice):
            items.append(("slice", *[_bound(part) for part in (item.start, item.stop, item.step)]))
        elif item is None or item is ... or type(item) in (int, Poly):
            items.append(item)
        elif isinstance(item, np.integer):
            items.append(int(item))
        elif isinstance(item, Tensor | np.ndarray | np.bool_ | list | tuple | range | bool):
            items.append(asarray(item, dtype=dtypes.int64 if isinstance(item, list) and not item else None))
        else:
            raise BadIndex(f"an index must be an integer, a slice, None, ... or a tensor, not {type(item).__name__}")
    return tuple(items)


def _bound(part: Any) -> Dim | None:
    try:
        return part if part is None or isinstance(part, Poly) else operator.index(part)
    except TypeError:
        raise BadIndex(f"the bounds of a slice must be integers, not {part!r}") from None


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is dtypes.bool_


def _axes_used(item: Any) -> int:
    return item.ndim if is_mask(item) else item is not None and item is not ...


def resolve_masks(shape: Shape, items: tuple[Any, ...]) -> tuple[Shape, tuple[Any, ...]]:
    """Turn each mask into the indices of its true elements, which needs its values. One with no axes adds an axis."""
    sizes, result, axis = list(shape), [], 0
    for item in items:
        if is_mask(item):
            if item.ndim == 0:
                sizes.insert(axis, 1)
                item = reshape(item, 1)
            covered = sizes[axis : axis + item.ndim]
            if len(covered) != item.ndim or any(
                n not in (size, 0) for n, size in zip(item.shape, covered, strict=True)
            ):
                raise BadIndex(f"a mask of shape {item.shape} does not match the axes from {axis} on")
            result += [adopted(found, item) for found in np.nonzero(host_values(item, "a mask"))]
        else:
            result.append(item)
        axis += len(shape) - sum(map(_axes_used, items)) if item is ... else _axes_used(item)
    return tuple(sizes), tuple(result)


def _range(size: Dim, start: Any, stop: Any, step: Any) -> _Range:
    step = 1 if step is None else operator.index(step)
    if step == 0:
        raise InvalidArgument("the step of a slice must not be 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: Dim) -> Dim:
        if bound is None:
            return default
        return dims.greatest(bound + size, low) if bound < 0 else dims.least(bound, high)

    first, last = (clamped(start, low), clamped(stop, high)) if step > 0 else (clamped(start, high), clamped(stop, low))
    count = dims.ceil_divide(dims.greatest(last - first if step > 0 else first - last, 0), abs(step))
    return _Range(first if count != 0 else 0, step if count not in (0, 1) else 1, count)


def _position(index: Dim, size: Dim) -> Dim | None:
    """A constant index counted from the start, or None if only the call can tell whether it is in range."""
    position = index + size if index < 0 else index
    if dims.surely_at_most(position, -1) or dims.surely_at_most(size, position):
        raise indexing.out_of_range(index, size)  # type: ignore[arg-type]
    return position if dims.surely_at_most(0, position) and dims.surely_at_most(position + 1, size) else None


def as_index(index: Tensor) -> Tensor:
    if index.dtype.kind not in dtypes.INTEGER:
        raise BadIndex(f"an index tensor must be of integers or bools, not {index.dtype}")
    return astype(minimum(index, dtypes.int64.limits[1]) if index.dtype is dtypes.uint64 else index, dtypes.int64)


def selection(x: Tensor, items: Sequence[Any]) -> Selection:
    spare, ellipses = x.ndim - sum(map(_axes_used, items)), sum(item is ... for item in items)
    if spare < 0 or ellipses > 1:
        raise BadIndex("a key may hold one ..." if ellipses > 1 else f"there are too many indices for {x.ndim} axes")
    picks: list[Any] = []  # for each axis of x: a range, a constant or a tensor
    layout: list[Any] = []  # for each item: the size that it gives the result, or None if it removes an axis
    for item in items if ellipses else [*items, ...]:
        if item is None:
            layout.append((1,))
        elif item is ... or isinstance(item, tuple):
            sizes = x.shape[len(picks) :][: spare if item is ... else 1]
            ranges = [_Range(0, 1, size) if item is ... else _range(size, *item[1:]) for size in sizes]
            picks, layout = picks + ranges, [*layout, tuple(each.length for each in ranges)]
        else:
            known = None if isinstance(item, Tensor) else _position(item, x.shape[len(picks)])
            picks.append(known if known is not None else as_index(item if isinstance(item, Tensor) else full((), item)))
            layout.append(None)
    if any(isinstance(pick, Tensor) for pick in picks):
        return _select_by_tensors(x, picks, layout)
    starts, steps, counts = ([(p if isinstance(p, _Range) else _Range(p, 1, 1))[n] for p in picks] for n in range(3))
    shape = tuple(size for sizes in layout for size in sizes or ())
    return Selection({"starts": tuple(starts), "steps": tuple(steps)}, [], tuple(counts), tuple(range(x.ndim)), shape)


def _select_by_tensors(x: Tensor, picks: list[Any], layout: list[Any]) -> Selection:
    """Every axis from the first to the last that is not taken whole gets an index tensor, so one primitive does all."""
    try:
        common = broadcast_shapes(*[pick.shape for pick in picks if isinstance(pick, Tensor)])
    except InvalidArgument as error:
        raise BadIndex(str(error)) from None
    partial = [n for n, pick in enumerate(picks) if not isinstance(pick, _Range) or pick != (0, 1, x.shape[n])]
    first, stop = partial[0], partial[-1] + 1
    before = next(n for n, pick in enumerate(picks) if not isinstance(pick, _Range))
    counts = [pick.length for pick in picks if isinstance(pick, _Range)]
    raw_shape = (*counts[:before], *common, *counts[before:])
    shape = raw_shape[first : len(raw_shape) - (x.ndim - stop)]
    trailing = len(shape) - (before - first) - len(common)
    indices, axis = [], 0
    for n, pick in enumerate(picks[first:stop], first):
        axis += len(common) * (n == before)
        if isinstance(pick, _Range):
            index = positions(shape, axis, x)
            index, axis = index if pick[:2] == (0, 1) else index * pick.step + pick.start, axis + 1
        else:
            index = reshape(pick, pick.shape + (1,) * trailing) if isinstance(pick, Tensor) else full((), pick)
        indices.append(broadcast_to(index, shape)._value)
    removed = [n for n, sizes in enumerate(layout) if sizes is None]
    is_together = removed[-1] - removed[0] + 1 == len(removed)
    layout.insert(removed[0] if is_together else 0, common)
    moved = range(0) if is_together else range(before, before + len(common))
    order = (*moved, *[n for n in range(len(raw_shape)) if n not in moved])
    return Selection(
        {"axis": first}, indices, raw_shape, order, tuple(size for sizes in layout for size in sizes or ())
    )


def key_for_host(x: Value, key: Any) -> tuple[Any, ...] | None:
    """The key for NumPy, if it may act on the array beneath `x`. Keys vary too much to be worth a plan each."""
    device = x.spec.device
    if type(device) is not Cpu or ((active := current()) is not PLAIN and not _is_direct(x, active)):
        return None
    parts = key if type(key) is tuple else (key,)
    if _BASIC.issuperset(map(type, parts)):
        return parts if ... in parts else (*parts, ...)
    host, ending = [], [...]
    for part in parts:
        if type(part) is Tensor:
            index = part._value
            spec = index.spec
            is_few = spec.dtype in _HOST_INDICES and spec.size < MANY_INDICES
            if index.handler is not device or not (is_few or spec.dtype is dtypes.bool_) or not x.spec.size:
                return None
            part = np.asarray(index.payload, order="C")  # NumPy follows memory order, and the last write must win
        elif type(part) not in _BASIC:
            return None
        elif part is ...:
            ending = []
        host.append(part)
    return (*host, *ending)


def _is_direct(x: Value, active: Scope) -> bool:
    return active[ROUTE] == _PLAIN_ROUTE or dispatch.is_direct(x)


def with_fixed_bounds(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """A host key that can be kept. The bound of a slice may be a tensor or an array, which its owner can change."""
    for part in key:
        if type(part) is slice and not {type(part.start), type(part.stop), type(part.step)} <= _BASIC:
            return tuple(slice(*map(_bound, (p.start, p.stop, p.step))) if type(p) is slice else p for p in key)
    return key


def picked(x: Value, key: Any) -> Value | None:
    """`x[key]`, if NumPy can give it. Otherwise the general way does, or names the fault."""
    host_key = key_for_host(x, key)
    return None if host_key is None else x.handler.pick(x, host_key)


def planned(x: Value, key: Any) -> Value:
    """`x[key]` the general way."""
    try:
        shape, items = resolve_masks(x.shape, parse_key(key))
    except Error as error:
        raise error.at(dispatch.describe_call("getitem", [x.spec])) from None
    return _getitem(Tensor(views.reshaped(x, shape)), items)._value


def selected(x: Value, key: Any) -> Value:
    chosen = picked(x, key)
    return planned(x, key) if chosen is None else chosen


def getitem(x: Tensor, key: Any) -> Tensor:
    result = blank_tensor()
    result._value = selected(x._value, key)
    result._is_selection = True  # type: ignore[attr-defined]
    return result


@composite()
def _getitem(x: Tensor, items: Sequence[Any]) -> Tensor:
    chosen = selection(x, items)
    if chosen.indices:
        raw = indexing.gather(x._value, *chosen.indices, **chosen.attrs)
    else:
        raw = views.slice_(x._value, **chosen.attrs, shape=chosen.raw_shape)
    return reshape(permute_dims(Tensor(raw), chosen.order), chosen.shape)


@composite(2)
def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along an axis, or the elements of the flattened `x` if that is None."""
    x = reshape(x, -1) if axis is None else x
    return Tensor(indexing.gather(x._value, as_index(indices)._value, axis=as_axis(axis or 0, x.ndim)))


@composite(2)
def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """For each line of `x` along an axis, its elements at that line's `indices`."""
    axis = as_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise InvalidArgument("the indices must have as many axes as the tensor")
    shape = list(broadcast_shapes(*[(*t.shape[:axis], 1, *t.shape[axis + 1 :]) for t in (x, indices)]))
    x = broadcast_to(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))
    shape[axis] = indices.shape[axis]
    chosen = [broadcast_to(as_index(indices), shape) if n == axis else positions(shape, n, x) for n in range(x.ndim)]
    return Tensor(indexing.gather(x._value, *[index._value for index in chosen], axis=0))
