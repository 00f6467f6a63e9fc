"""Operators that read shapes or rearrange elements."""

import itertools
from typing import Literal

import plait as pt
from plait.array.arguments import as_axes, as_axis
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.formats.onnx.operators.registry import Numbers, Raw, Sizes, operator
from plait.formats.symbolic.sizes import are_equal, assume_at_most, fitted, is_negative, matched, simplest
from plait.formats.symbolic.values import Known, Value
from plait.primitives import views

_NEARBY = 16  # a constant bound this small is assumed to lie within an axis of any length
_ENDLESS = (1 << 31) - 1  # and one this large, beyond it


@operator("Identity", folds=False)
def identity(x: Raw) -> tuple[Value]:
    return (x,)


@operator("Shape", folds=False)
def shape_of(x: Raw, *, start: int = 0, end: int | None = None) -> Known:
    return Known(list(x.shape[start:end]), pt.int64)


@operator("Size", folds=False)
def size_of(x: Raw) -> Known:
    return Known(x.size, pt.int64)


@operator("Reshape")
def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    return pt.reshape(x, [x.shape[n] if size == 0 and not allowzero else size for n, size in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == x.ndim else as_axis(axis, x.ndim)
    return x.reshape(dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Numbers = None) -> Tensor:
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if are_equal(size, 1)]
    for axis in as_axes(axes, x.ndim):
        x = fitted(x, axis, 1)
    return pt.squeeze(x, tuple(axes))


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    return pt.expand_dims(x, tuple(axes))


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return pt.permute_dims(x, tuple(range(x.ndim))[::-1] if perm is None else perm)


@operator("Expand")
def expand(x: Tensor, shape: Sizes) -> Tensor:
    x, target = matched(x, pt.zeros(shape, dtype=pt.bool))
    return pt.broadcast_to(x, pt.broadcast_shapes(x.shape, target.shape))


@operator("Tile")
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    if len(repeats) != x.ndim:
        raise InvalidArgument(f"there must be a count for each of {x.ndim} axes, not {repeats}")
    return pt.tile(x, repeats)


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    axis, result = as_axis(axis, parts[0].ndim), list(parts)
    for other in range(parts[0].ndim):
        if other != axis and len(sizes := list({part.shape[other] for part in parts})) > 1:
            result = [fitted(part, other, simplest(sizes)) for part in result]
    return pt.concat(result, axis=axis)


def part_of(x: Tensor, axis: int, start: Dim, count: Dim, step: int = 1) -> Tensor:
    return Tensor(views.sliced(x._value, axis, start if count != 0 else 0, count, step))


@operator("Split")
def split(x: Tensor, split: Sizes = None, *, axis: int, outputs: int, num_outputs: int = 0) -> tuple[Tensor, ...]:
    axis, count = as_axis(axis, x.ndim), num_outputs or outputs
    if split is None:
        if count > outputs + 1024:
            raise InvalidArgument(f"it is to make {count} parts, but has {outputs} outputs")
        each = dims.ceil_divide(x.shape[axis], count)
        ends = [dims.least(each * n, x.shape[axis]) for n in range(count)] + [x.shape[axis]]
        split = [end - start for start, end in itertools.pairwise(ends)] if num_outputs else [each] * count
    x = fitted(x, axis, total := dims.total(split))
    if total != x.shape[axis]:
        raise InvalidArgument(f"the sizes {split} do not add up to {x.shape[axis]}")
    starts = itertools.accumulate(split, initial=0)
    return tuple(part_of(x, axis, start, size) for start, size in zip(starts, split, strict=False))


def _clamped(bound: Dim, size: Dim, low: int, high: Dim) -> Dim:
    from_end = is_negative(bound)
    place = bound + size if from_end else bound
    inner, outer, limit = (low, place, low) if from_end else (place, high, high)
    if dims.surely_at_most(outer, inner):
        return dims.least(limit, high)
    if isinstance(bound, int) and abs(bound) >= _ENDLESS and not isinstance(size, int):
        if abs(bound) < 1 << 62:
            assume_at_most(outer, inner)
        return limit
    if isinstance(bound, int) and abs(bound) > _NEARBY:
        return dims.greatest(place, low) if from_end else dims.least(place, high)
    assume_at_most(inner, outer)
    return place


@operator("Slice")
def slice_(x: Tensor, starts: Sizes, ends: Sizes, axes: Numbers = None, steps: Numbers = None) -> Tensor:
    axes = as_axes(list(range(len(starts))) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        size, backwards = x.shape[axis], step < 0
        if step == 0:
            raise InvalidArgument("a step must not be 0")
        first, last = _clamped(start, size, 0, size - backwards), _clamped(end, size, -backwards, size - backwards)
        span = first - last if backwards else last - first
        count = 0 if is_negative(span) else dims.ceil_divide(span, abs(step))
        x = part_of(x, axis, first, count, step if count not in (0, 1) else 1)
    return x


@operator("Pad")
def pad(
    x: Tensor,
    pads: Sizes,
    value: Tensor | None = None,
    axes: Numbers = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"],
) -> Tensor:
    axes, widths, crops = as_axes(axes, x.ndim), [(0, 0)] * x.ndim, {}
    for axis, *pair in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        crops[axis] = before, after = [-width if is_negative(width) else 0 for width in pair]
        widths[axis] = (pair[0] + before, pair[1] + after)

    def cropped(y: Tensor) -> Tensor:
        for axis, (before, after) in crops.items():
            if (before, after) != (0, 0):
                y = part_of(y, axis, before, y.shape[axis] - before - after)
        return y

    if mode != "constant":
        return pt.pad(cropped(x), widths, mode)
    if isinstance(value, Tensor):
        value = value.reshape(()) if value.size != 0 else None
    return cropped(pt.pad(x, widths, constant_values=value) if any(pair != (0, 0) for pair in widths) else x)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = pt.permute_dims(x.reshape(batch, blocksize, blocksize, depth, height, width), (0, 3, 4, 1, 5, 2))
    else:
        blocks = pt.permute_dims(x.reshape(batch, depth, blocksize, blocksize, height, width), (0, 1, 4, 2, 5, 3))
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    blocks = pt.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(batch, channels * blocksize**2, rows, columns)
