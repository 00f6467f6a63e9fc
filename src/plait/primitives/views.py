"""Ops that only rearrange indices. Eagerly they share memory, and compiled they cost nothing."""

from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from plait.base import dims
from plait.base.dims import Dim, Shape
from plait.base.errors import InvalidArgument
from plait.base.expr import Expr
from plait.base.loops import Source
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import PRIMITIVES, Value, full
from plait.primitives.families import linear, replaced, require_axes


def _infer_broadcast(x: Spec, shape: Shape) -> Spec:
    if x.ndim > len(shape) or any(a not in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise InvalidArgument(f"the shape {x.shape} does not broadcast to {shape}")
    return x.with_shape(shape)


def _restrided(x: np.ndarray, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    if x.flags.c_contiguous and x.size and not x.dtype.hasobject:  # several times as quick as NumPy's own helpers
        return np.ndarray(shape, x.dtype, x, 0, strides)
    plain = x if x.dtype.isbuiltin == 1 else x.view(f"u{x.itemsize}")  # as_strided cannot describe bfloat16
    return np.lib.stride_tricks.as_strided(plain, shape, strides).view(x.dtype)


@lru_cache(1024)
def _broadcast_strides(shape: tuple[int, ...], strides: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (0,) * (rank - len(shape)) + tuple(stride * (size != 1) for size, stride in zip(shape, strides, strict=True))


def broadcast_array(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    view = _restrided(x, shape, _broadcast_strides(x.shape, x.strides, len(shape)))
    view.setflags(False)  # type: ignore[call-arg]  # read-only; a keyword would double the cost
    return view


def _broadcast_element(index: Shape, x: Source, shape: Shape) -> Expr:
    own = index[len(shape) - len(x.shape) :]
    return x(tuple(0 if size == 1 else position for position, size in zip(own, x.shape, strict=True)))


def _unbroadcast(cotangent: Value, x: Value, shape: Shape) -> list[Value]:
    axes = tuple(axis for axis, size in enumerate(_padded(x.shape, len(shape))) if size != shape[axis])
    return [reshaped(PRIMITIVES["reduce_sum"](cotangent, axes=axes) if axes else cotangent, x.shape)]


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


broadcast = linear(
    "broadcast",
    _unbroadcast,
    infer=_infer_broadcast,
    kernel=broadcast_array,
    batch=lambda inputs, batched, size, shape: spread(
        reshaped(inputs[0], (size, *_padded(inputs[0].shape[1:], len(shape)))), (size, *shape)
    ),
    element=_broadcast_element,
    is_view=True,
)


def _infer_reshape(x: Spec, shape: Shape) -> Spec:
    result = x.with_shape(shape)
    if result.size != x.size:
        raise InvalidArgument(f"{x.size} elements do not fill the shape {shape}")
    return result


def _reshape_element(index: Shape, x: Source, shape: Shape) -> Expr:
    # Each run of axes whose sizes agree is mapped alone, which leaves the others free of division.
    result: list[Dim] = []
    old, new = 0, 0
    for end in range(1, len(x.shape) + 1):
        size = dims.product(x.shape[old:end])
        stop = next((n for n in range(new, len(shape) + 1) if dims.product(shape[new:n]) == size), None)
        if stop is not None:
            result += dims.unflatten(dims.offset(index[new:stop], dims.row_major(shape[new:stop])), x.shape[old:end])
            old, new = end, stop
    return x(tuple(result))


reshape = linear(
    "reshape",
    lambda cotangent, x, shape: [reshaped(cotangent, x.shape)],
    infer=_infer_reshape,
    kernel=lambda x, shape: x.reshape(shape),
    bind=lambda x, shape: methodcaller("reshape", shape),
    batch=lambda inputs, batched, size, shape: reshaped(inputs[0], (size, *shape)),
    element=_reshape_element,
    is_view=True,
)


def _infer_transpose(x: Spec, axes: tuple[int, ...]) -> Spec:
    if sorted(axes) != list(range(x.ndim)):
        raise InvalidArgument(f"{axes} is not an ordering of {x.ndim} axes")
    return x.with_shape(x.shape[axis] for axis in axes)


def inverse_order(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


transpose = linear(
    "transpose",
    lambda cotangent, x, axes: [transposed(cotangent, inverse_order(axes))],
    infer=_infer_transpose,
    kernel=lambda x, axes: x.transpose(axes),
    bind=lambda x, axes: methodcaller("transpose", axes),
    batch=lambda inputs, batched, size, axes: transposed(inputs[0], (0, *[axis + 1 for axis in axes])),
    element=lambda index, x, axes: x(tuple(index[axis] for axis in inverse_order(axes))),
    is_view=True,
)


def require_region(whole: Shape, starts: Shape, steps: tuple[int, ...], shape: Shape) -> None:
    """Refuse a strided region that reaches outside `whole`, as far as that can be known before the call."""
    if not len(whole) == len(starts) == len(steps) == len(shape) or 0 in steps:
        raise InvalidArgument("a region needs a start, a step other than 0 and a size for each axis")
    for size, start, step, count in zip(whole, starts, steps, shape, strict=True):
        for end in (start, start + step * (count - 1)) if dims.surely_at_most(1, count) else ():
            if dims.surely_at_most(end, -1) or dims.surely_at_most(size, end):
                raise InvalidArgument(f"the region reaches position {end} of an axis of size {size}")


def region_key(starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> tuple[Any, ...]:
    """NumPy's index for a strided region."""
    stops = [start + step * count for start, step, count in zip(starts, steps, shape, strict=True)]
    bounds = zip(starts, stops, steps, strict=True)
    return (*[slice(a, b if b >= 0 else None, step) if a != b else slice(0) for a, b, step in bounds], ...)


def region_index(index: Shape, starts: Shape, steps: tuple[int, ...]) -> Shape:
    return tuple(start + step * position for position, start, step in zip(index, starts, steps, strict=True))


def _infer_slice(x: Spec, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Spec:
    require_region(x.shape, starts, steps, shape)
    return x.with_shape(shape)


slice_: Op = linear(
    "slice",
    lambda cotangent, x, starts, steps, shape: [
        PRIMITIVES["place"](full(x.spec, 0), cotangent, starts=starts, steps=steps)
    ],
    infer=_infer_slice,
    kernel=lambda x, starts, steps, shape: x[region_key(starts, steps, shape)],
    bind=lambda x, **region: itemgetter(region_key(**region)),
    batch=lambda inputs, batched, size, starts, steps, shape: slice_(
        inputs[0], starts=(0, *starts), steps=(1, *steps), shape=(size, *shape)
    ),
    element=lambda index, x, starts, steps, shape: x(region_index(index, starts, steps)),
    is_view=True,
)


Windows = tuple[tuple[int, int, int], ...]
"""For each of some consecutive axes: a window's size, the step to the next window, and the gap within one."""


def window_count(length: Dim, size: int, step: int, dilation: int) -> Dim:
    if min(size, step, dilation) < 1:
        raise InvalidArgument("a window's size, step and dilation must be at least 1")
    return dims.greatest(length - (size - 1) * dilation + step - 1, 0) // step


def windowed_shape(shape: Shape, axis: int, windows: Windows) -> Shape:
    counts = [window_count(length, *each) for length, each in zip(shape[axis:], windows, strict=False)]
    return (*shape[:axis], *counts, *[size for size, _, _ in windows], *shape[axis + len(windows) :])


def _infer_window(x: Spec, axis: int, windows: Windows) -> Spec:
    require_axes(x, range(axis, axis + len(windows)))
    return x.with_shape(windowed_shape(x.shape, axis, windows))


@lru_cache(1024)
def _window_layout(shape: Shape, strides: tuple[int, ...], axis: int, windows: Windows) -> tuple[Any, Any]:
    steps, gaps = ([stride * each[n] for stride, each in zip(strides[axis:], windows, strict=False)] for n in (1, 2))
    return windowed_shape(shape, axis, windows), (*strides[:axis], *steps, *gaps, *strides[axis + len(windows) :])


def window_array(x: np.ndarray, axis: int, windows: Windows) -> np.ndarray:
    return _restrided(x, *_window_layout(x.shape, x.strides, axis, windows))


def window_index(index: Shape, axis: int, windows: Windows) -> Shape:
    taps = axis + len(windows)
    inner = [index[axis + n] * step + index[taps + n] * gap for n, (_, step, gap) in enumerate(windows)]
    return (*index[:axis], *inner, *index[taps + len(windows) :])


# Sliding windows over the axes from `axis` on: those axes count the windows, and as many after them run within each.
window: Op = linear(
    "window",
    lambda cotangent, x, axis, windows: [PRIMITIVES["fold"](cotangent, axis=axis, windows=windows, shape=x.shape)],
    infer=_infer_window,
    kernel=window_array,
    batch=lambda inputs, batched, size, axis, windows: window(inputs[0], axis=axis + 1, windows=windows),
    element=lambda index, x, axis, windows: x(window_index(index, axis, windows)),
    is_view=True,
)


def spread(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else broadcast(x, shape=shape)


def reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else reshape(x, shape=shape)


def transposed(x: Value, axes: tuple[int, ...]) -> Value:
    return x if axes == tuple(range(x.ndim)) else transpose(x, axes=axes)


def moved(x: Value, source: int, destination: int) -> Value:
    axes = [axis for axis in range(x.ndim) if axis != source]
    return transposed(x, (*axes[:destination], source, *axes[destination:]))


def sliced(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """`count` elements along one axis."""
    steps = tuple(step if each == axis else 1 for each in range(x.ndim))
    return slice_(x, starts=replaced((0,) * x.ndim, axis, start), steps=steps, shape=replaced(x.shape, axis, count))


def flipped(x: Value, axis: int) -> Value:
    return sliced(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def diagonal(x: Value, offset: int = 0) -> Value:
    """A diagonal of each matrix, as a slice of its flattened elements."""
    *batch, rows, columns = x.shape
    count = dims.greatest(dims.least(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = 0 if count == 0 else offset if offset >= 0 else -offset * columns
    flat = reshaped(x, (*batch, rows * columns))
    if isinstance(columns, int):
        return sliced(flat, len(batch), start, count, columns + 1)
    places = PRIMITIVES["iota"](shape=(count,), axis=0) * (columns + 1) + start  # a slice's step cannot be a symbol
    return PRIMITIVES["gather"](flat, places, axis=len(batch))
