"""Ops that put a tensor together from regions."""

import itertools
from collections.abc import Iterator

import numpy as np

from plait.base import dims, dtypes, expr
from plait.base.dims import Dim, Shape
from plait.base.errors import InvalidArgument
from plait.base.loops import Loops, Source, Write, loop_over
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import Value, full
from plait.primitives import views
from plait.primitives.casts import cast_expr
from plait.primitives.families import batch_all, linear, replaced, require_axes, require_kind

_FEW_PARTS = 8


def copy_of(x: Source) -> Write:
    axes, index = loop_over(x.shape)
    return Write(axes, index, x(index))


def _write_at(x: Source, starts: Shape, steps: tuple[int, ...]) -> Write:
    axes, index = loop_over(x.shape)
    return Write(axes, views.region_index(index, starts, steps), x(index))


def _infer_concat(*parts: Spec, axis: int) -> Spec:
    if not parts:
        raise InvalidArgument("there must be at least one tensor to join")
    require_axes(parts[0], [axis])
    for part in parts:
        if part.ndim != parts[0].ndim or replaced(part.shape, axis, 0) != replaced(parts[0].shape, axis, 0):
            raise InvalidArgument(f"the shapes {parts[0].shape} and {part.shape} differ outside axis {axis}")
        if part.dtype is not parts[0].dtype:
            raise InvalidArgument("the operands must have one dtype")
    return parts[0].with_shape(replaced(parts[0].shape, axis, dims.total(part.shape[axis] for part in parts)))


def _starts(parts: tuple[Source, ...] | tuple[Value, ...], axis: int) -> Iterator[Dim]:
    return itertools.accumulate((part.shape[axis] for part in parts[:-1]), initial=0)


def _concat_loops(*parts: Source, axis: int) -> Loops:
    rank = len(parts[0].shape)
    pairs = zip(parts, _starts(parts, axis), strict=True)
    return Loops(parts[0].dtype, [_write_at(x, replaced((0,) * rank, axis, start), (1,) * rank) for x, start in pairs])


concat: Op = linear(
    "concat",
    lambda cotangent, *parts, axis: [
        views.sliced(cotangent, axis, start, part.shape[axis])
        for part, start in zip(parts, _starts(parts, axis), strict=True)
    ],
    infer=_infer_concat,
    kernel=lambda *parts, axis: np.concatenate(parts, axis),
    batch=lambda inputs, batched, size, axis: concat(*batch_all(inputs, batched, size), axis=axis + 1),
    loops=_concat_loops,
    # Compiled, each part is a loop of its own, and NumPy copies as fast.
    work=lambda *parts, axis: dims.total(part.size for part in parts) if len(parts) <= _FEW_PARTS else 0,
)


def _infer_place(x: Spec, part: Spec, starts: Shape, steps: tuple[int, ...]) -> Spec:
    if x.dtype is not part.dtype:
        raise InvalidArgument("the operands must have one dtype")
    views.require_region(x.shape, starts, steps, part.shape)
    return x


def _overwrite_region(x: np.ndarray, part: np.ndarray, starts: tuple[int, ...], steps: tuple[int, ...]) -> None:
    x[views.region_key(starts, steps, part.shape)] = part


def _place_array(x: np.ndarray, part: np.ndarray, starts: tuple[int, ...], steps: tuple[int, ...]) -> np.ndarray:
    result = x.copy()
    _overwrite_region(result, part, starts, steps)
    return result


def _surroundings(x: Source, starts: Shape, shape: Shape) -> Iterator[Write]:
    """Copies of what lies outside a block: along each axis, the slab before it and the slab after."""
    for axis, (start, count) in enumerate(zip(starts, shape, strict=True)):
        for low, high in ((0, start), (start + count, x.shape[axis])):
            axes, index = loop_over((*shape[:axis], high - low, *x.shape[axis + 1 :]))
            corner = (*starts[:axis], low, *[0] * (len(shape) - axis - 1))
            index = views.region_index(index, corner, (1,) * len(shape))
            yield Write(axes, index, x(index))


def _place_loops(x: Source, part: Source, starts: Shape, steps: tuple[int, ...]) -> Loops:
    most = 2 * dims.estimate(dims.product(part.shape)) > dims.estimate(dims.product(x.shape))
    rest = list(_surroundings(x, starts, part.shape)) if most and set(steps) == {1} else [copy_of(x)]
    return Loops(x.dtype, [*rest, _write_at(part, starts, steps)])


# A tensor with a strided region replaced. Padding is placing into a constant.
place: Op = linear(
    "place",
    lambda cotangent, x, part, **region: [
        place(cotangent, full(part.spec, 0), **region),
        views.slice_(cotangent, **region, shape=part.shape),
    ],
    infer=_infer_place,
    kernel=_place_array,
    batch=lambda inputs, batched, size, starts, steps: place(
        *batch_all(inputs, batched, size), starts=(0, *starts), steps=(1, *steps)
    ),
    loops=_place_loops,
    overwrite=_overwrite_region,
    work=lambda x, part, starts, steps: 0,  # NumPy copies as fast, and each offset would be a compile of its own
)


def _infer_fold(x: Spec, axis: int, windows: views.Windows, shape: Shape) -> Spec:
    require_kind(x.dtype, dtypes.NUMERIC)
    result = x.with_shape(shape)
    if not x.fits(wanted := views.window.infer(result, axis=axis, windows=windows)):
        raise InvalidArgument(f"the windows of {result} are {wanted}")
    return result


def _fold_array(x: np.ndarray, axis: int, windows: views.Windows, shape: tuple[int, ...]) -> np.ndarray:
    result = np.zeros(shape, dtypes.from_numpy(x.dtype).widened.dtype)
    places = views.window_array(result, axis, windows)
    for tap in np.ndindex(*[size for size, _, _ in windows]):
        key = (*[slice(None)] * (axis + len(windows)), *tap)
        places[key] += x[key]
    return result.astype(x.dtype, copy=False)


def _fold_loops(x: Source, axis: int, windows: views.Windows, shape: Shape) -> Loops:
    wide, (axes, index) = x.dtype.widened, loop_over(x.shape)
    target, term = views.window_index(index, axis, windows), cast_expr(x(index), wide)
    if all(size == step and gap == 1 for size, step, gap in windows) and dims.product(shape) == dims.product(x.shape):
        writes = [Write(axes, target, term + 0)]  # each place is in exactly one window
    else:
        writes = [Write(*loop_over(shape), expr.constant(0, wide)), Write(axes, target, term, "add", update=True)]
    return Loops(wide, writes, lambda total: cast_expr(total, x.dtype))


# The transpose of `window`: it adds each window back where it came from, in a tensor of that `shape`.
fold: Op = linear(
    "fold",
    lambda cotangent, x, axis, windows, shape: [views.window(cotangent, axis=axis, windows=windows)],
    infer=_infer_fold,
    kernel=_fold_array,
    batch=lambda inputs, batched, size, axis, windows, shape: fold(
        inputs[0], axis=axis + 1, windows=windows, shape=(size, *shape)
    ),
    loops=_fold_loops,
)
