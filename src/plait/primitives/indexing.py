"""Reading and writing at indices that are data.

The int64 indices share one shape, and stand for consecutive axes from `axis` on. Negative ones count from the end.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from plait.base import dims, dtypes, expr
from plait.base.dims import Dim, Shape
from plait.base.errors import InvalidArgument, OutOfRange
from plait.base.expr import Expr
from plait.base.loops import Check, Loops, Source, Write, loop_over
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import Value, full
from plait.primitives import views
from plait.primitives.assembly import copy_of
from plait.primitives.casts import cast_expr
from plait.primitives.creation import positions
from plait.primitives.families import batch_all, linear, require_alike, require_axes, require_kind
from plait.primitives.logic import where

Mode = Literal["set", "add"]


def out_of_range(index: int, size: int) -> OutOfRange:
    return OutOfRange(f"the index {index} is out of range for an axis of size {size}")


def _selected_shape(x: Any, indices: Sequence[Any], axis: int) -> Shape:
    return (*x.shape[:axis], *indices[0].shape, *x.shape[axis + len(indices) :])


def _infer_gather(x: Spec, *indices: Spec, axis: int) -> Spec:
    if not indices or indices[0].dtype is not dtypes.int64:
        raise InvalidArgument("there must be at least one index, of dtype int64")
    require_alike(indices)
    require_axes(x, range(axis, axis + len(indices)))
    return x.with_shape(_selected_shape(x, indices, axis))


def _gather_array(x: np.ndarray, *indices: np.ndarray, axis: int) -> np.ndarray:
    try:  # NumPy checks the indices itself, unless there is nothing to read
        if x.size:
            return x[(slice(None),) * axis + (*indices, ...)]
    except IndexError:
        pass
    return x[_checked_key(x, indices, axis)]


def _checked_key(x: np.ndarray, indices: Sequence[np.ndarray], axis: int) -> tuple[Any, ...]:
    for index, size in zip(indices, x.shape[axis:], strict=False):
        if index.size and not -size <= np.minimum.reduce(index, None) <= np.maximum.reduce(index, None) < size:
            raise out_of_range(index[(index < -size) | (index >= size)].max(), size)
    # NumPy follows memory order through the indices, and of two writes to one place the later must win.
    return (*[slice(None)] * axis, *[np.asarray(index, order="C") for index in indices], ...)


def _is_plain(position: Expr) -> bool:
    return position.op == "index" and dims.surely_at_most(0, position.attr)


def _locate(index: Shape, x: Source, indices: Sequence[Source], axis: int) -> Shape:
    """From an index into the selection to one into `x`."""
    end = axis + len(indices[0].shape)
    chosen = []
    for source, size in zip(indices, x.shape[axis:], strict=False):
        i = source(index[axis:end])
        chosen.append(expr.lookup(i if _is_plain(i) else expr.select(i < 0, i + expr.index(size), i), size))
    return (*index[:axis], *chosen, *index[end:])


def _range_checks(x: Source, *indices: Source, axis: int) -> list[Check]:
    axes, index = loop_over(indices[0].shape)
    pairs = [(source(index), size) for source, size in zip(indices, x.shape[axis:], strict=False)]
    return [
        Check(axes, (i >= expr.index(-size)) & (i < expr.index(size)), i, out_of_range, (size,))
        for i, size in pairs
        if not (_is_plain(i) and dims.surely_at_most(i.attr + 1, size))
    ]


def _gather_element(index: Shape, x: Source, *indices: Source, axis: int) -> Expr:
    return expr.constant(0, x.dtype) if 0 in x.shape else x(_locate(index, x, indices, axis))


def _with_batch_index(x: Value, indices: Sequence[Value], axis: int) -> tuple[Value, list[Value]]:
    """Make a leading batch axis, which `x` and the indices share, the first of the indexed axes."""
    return views.moved(x, 0, axis), [positions(indices[0].shape, 0, x), *indices]


def _batch_gather(inputs: Sequence[Value], batched: Sequence[bool], size: Dim, axis: int) -> Value:
    x = inputs[0]
    if not any(batched[1:]):
        return gather(*inputs, axis=axis + 1)
    indices = batch_all(inputs[1:], batched[1:], size)
    if batched[0]:
        x, indices = _with_batch_index(x, indices, axis)
    return views.moved(gather(x, *indices, axis=axis), axis, 0)


gather: Op = linear(
    "gather",
    lambda cotangent, x, *indices, axis: [scatter(full(x.spec, 0), cotangent, *indices, axis=axis, mode="add")],
    operands=1,
    infer=_infer_gather,
    kernel=_gather_array,
    batch=_batch_gather,
    element=_gather_element,
    checks=_range_checks,
    work=lambda x, *indices, axis: dims.product(_selected_shape(x, indices, axis)) + 4 * indices[0].size,
    has_effect=True,
)


def _infer_scatter(x: Spec, updates: Spec, *indices: Spec, axis: int, mode: Mode) -> Spec:
    if mode not in ("set", "add"):
        raise InvalidArgument(f"the mode must be 'set' or 'add', not {mode!r}")
    require_kind(x.dtype, dtypes.ANY if mode == "set" else dtypes.NUMERIC)
    if not updates.fits(wanted := _infer_gather(x, *indices, axis=axis)):
        raise InvalidArgument(f"the updates must be {wanted}")
    return x


def _overwrite(x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, axis: int, mode: Mode) -> None:
    key = _checked_key(x, indices, axis)
    if mode == "set":
        x[key] = np.asarray(updates, order="C")
    else:
        total = x.astype(_accumulator(dtypes.from_numpy(x.dtype), indices[0].size).dtype, copy=False)
        np.add.at(total, key, updates.astype(total.dtype, copy=False))
        x[...] = total


def _accumulator(dtype: dtypes.DType, updates: Dim) -> dtypes.DType:
    """Updates are added one by one, so float32 would drift if very many of them hit one place."""
    is_long = dtype.kind in dtypes.INEXACT and not dims.surely_at_most(updates, 1 << 14)
    return dtypes.promote(dtype, dtypes.float64) if is_long else dtype.widened


def _scatter_array(x: np.ndarray, *rest: np.ndarray, axis: int, mode: Mode) -> np.ndarray:
    result = x.copy()
    _overwrite(result, *rest, axis=axis, mode=mode)
    return result


def _scatter_loops(x: Source, updates: Source, *indices: Source, axis: int, mode: Mode) -> Loops:
    wide = x.dtype if mode == "set" else _accumulator(x.dtype, dims.product(indices[0].shape))
    base = copy_of(x)
    writes = [Write(base.axes, base.index, cast_expr(base.value, wide))]
    if 0 not in x.shape:
        axes, index = loop_over(updates.shape)
        target, value = _locate(index, x, indices, axis), cast_expr(updates(index), wide)
        writes.append(Write(axes, target, value, None if mode == "set" else "add", update=True))
    return Loops(wide, writes, lambda total: cast_expr(total, x.dtype))


def _transpose_scatter(ct: Value, x: Value, updates: Value, *indices: Value, axis: int, mode: Mode) -> list[Value]:
    reached = gather(ct, *indices, axis=axis)
    if mode == "add":
        return [ct, reached]
    # Of several updates to one place only the last counts: scatter their numbers to see which that is.
    numbers = views.reshaped(positions((indices[0].spec.size,), 0, ct), indices[0].shape)
    places = numbers.spec.with_shape(x.shape[axis : axis + len(indices)])
    won = gather(scatter(full(places, -1), numbers, *indices, axis=0, mode="set"), *indices, axis=0).eq(numbers)
    won = views.spread(views.reshaped(won, won.shape + (1,) * (updates.ndim - axis - won.ndim)), updates.shape)
    zeros = full(updates.spec, 0)
    return [scatter(ct, zeros, *indices, axis=axis, mode="set"), where(won, reached, zeros)]


def _batch_scatter(inputs: Sequence[Value], batched: Sequence[bool], size: Dim, axis: int, mode: Mode) -> Value:
    x, updates = batch_all(inputs[:2], batched[:2], size)
    if not any(batched[2:]):
        return scatter(x, updates, *inputs[2:], axis=axis + 1, mode=mode)
    x, indices = _with_batch_index(x, batch_all(inputs[2:], batched[2:], size), axis)
    return views.moved(scatter(x, views.moved(updates, 0, axis), *indices, axis=axis, mode=mode), axis, 0)


scatter: Op = linear(
    "scatter",
    _transpose_scatter,
    operands=2,
    infer=_infer_scatter,
    kernel=_scatter_array,
    batch=_batch_scatter,
    loops=_scatter_loops,
    checks=lambda x, updates, *indices, axis, mode: _range_checks(x, *indices, axis=axis),
    overwrite=_overwrite,
    work=lambda x, updates, *indices, axis, mode: x.size + updates.size * (32 if mode == "add" else 4),
    has_effect=True,
)
