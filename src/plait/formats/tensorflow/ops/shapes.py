"""Ops that read shapes, or rearrange, join and split tensors."""

import itertools
import math
from typing import Any, Literal

import plait as pt
from plait.array.arguments import as_axis
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.formats.symbolic.sizes import assume_at_most
from plait.formats.symbolic.values import Known, tensor
from plait.formats.tensorflow.ops.registry import Axis, Count, Ints, Moved, Operator, Sizes, op, size
from plait.formats.tensorflow.ops.sizes import in_shape, part, reshaped
from plait.primitives.families import replaced


@op("Shape", "VariableShape")
def shape(x: Any, *, out_type: DType = pt.int32) -> Known:
    return Known(x.shape, out_type)


@op("ShapeN")
def shapes(*tensors: Any, out_type: DType = pt.int32) -> list[Known]:
    return [Known(x.shape, out_type) for x in tensors]


@op("Size")
def count(x: Any, *, out_type: DType = pt.int32) -> Known:
    return Known(math.prod(x.shape), out_type)


@op("Rank")
def rank(x: Any) -> Known:
    return Known(len(x.shape), pt.int32)


@op("BroadcastArgs")
def broadcast_shapes(a: Sizes, b: Sizes, *, T: DType = pt.int32) -> Known:
    return Known(pt.broadcast_shapes(a, b), T)


@op("EnsureShape")
def ensure_shape(x: Any, *, shape: tuple[int | None, ...] | None) -> Any:
    if shape is None:
        return x
    if len(shape) != len(x.shape):
        raise InvalidArgument(f"the shape {x.shape} is not {shape}")
    wanted = tuple(own if n is None else n for own, n in zip(x.shape, shape, strict=True))
    return x if wanted == x.shape else in_shape(tensor(x), wanted)


@op("Reshape")
def reshape(x: Moved, shape: Sizes) -> Tensor:
    return reshaped(x, shape)


@op("ExpandDims")
def expand_dims(x: Moved, axis: Axis) -> Tensor:
    return pt.expand_dims(x, axis)


@op("Squeeze")
def squeeze(x: Moved, *, squeeze_dims: Ints = ()) -> Tensor:
    axes = {as_axis(axis, x.ndim) for axis in squeeze_dims} or {n for n, size in enumerate(x.shape) if not size - 1}
    return pt.squeeze(in_shape(x, tuple(1 if n in axes else size for n, size in enumerate(x.shape))), tuple(axes))


@op("Transpose")
def transpose(x: Moved, order: Sizes) -> Tensor:
    return pt.permute_dims(x, order)  # type: ignore[arg-type]


@op("ReverseV2")
def reverse(x: Moved, axes: Sizes) -> Tensor:
    return pt.flip(x, axis=axes)


@op("Roll")
def roll(x: Tensor, shifts: Sizes, axes: Sizes) -> Tensor:
    return pt.roll(x, shifts, axis=axes)


@op("Pack")
def stack(*tensors: Moved, axis: int = 0) -> Tensor:
    return pt.stack([in_shape(x, tensors[0].shape) for x in tensors], axis=axis)


@op("Unpack")
def unstack(x: Moved, *, num: Count, axis: int = 0) -> tuple[Tensor, ...]:
    return pt.unstack(in_shape(x, replaced(x.shape, as_axis(axis, x.ndim), num)), axis=axis)


def _concat(*tensors: Moved, axis: int) -> Tensor:
    axis = as_axis(axis, tensors[0].ndim)
    return pt.concat([in_shape(x, replaced(tensors[0].shape, axis, x.shape[axis])) for x in tensors], axis=axis)


_CONCAT = Operator(_concat)


@op("ConcatV2")
def concat(*inputs: Any) -> Any:
    """The axis comes last, where no signature can declare it."""
    return _CONCAT(*inputs[:-1], axis=int(size(inputs[-1])))


@op("Split")
def split_evenly(axis: Axis, x: Moved, *, num_split: Count) -> list[Tensor]:
    return split(x, (x.shape[axis] // num_split,) * num_split, axis, num_split=num_split)


@op("SplitV")
def split(x: Moved, sizes: Sizes, axis: Axis, *, num_split: Count) -> list[Tensor]:
    axis = as_axis(axis, x.ndim)
    counts = [x.shape[axis] - dims.total(sizes) - 1 if n == -1 else n for n in sizes]
    x = in_shape(x, replaced(x.shape, axis, dims.total(counts)))
    return [part(x, axis, start, n) for start, n in zip(itertools.accumulate(counts, initial=0), counts, strict=False)]


@op("Tile")
def tile(x: Tensor, counts: Sizes) -> Tensor:
    if len(counts) != x.ndim:
        raise InvalidArgument(f"{len(counts)} counts cannot tile {x.ndim} axes")
    return pt.tile(x, counts)


@op("BroadcastTo")
def broadcast_to(x: Tensor, shape: Sizes) -> Tensor:
    wanted = shape[len(shape) - x.ndim :]
    return pt.broadcast_to(in_shape(x, tuple(1 if a == 1 else b for a, b in zip(x.shape, wanted, strict=True))), shape)


def _pairs(x: Tensor, paddings: Sizes) -> list[Any]:
    if len(paddings) != 2 * x.ndim:
        raise InvalidArgument(f"{len(paddings)} widths cannot pad {x.ndim} axes")
    for width in paddings:
        assume_at_most(0, width)
    return list(zip(paddings[::2], paddings[1::2], strict=True))


@op("Pad")
def pad(x: Tensor, paddings: Sizes) -> Tensor:
    return pt.pad(x, _pairs(x, paddings))


@op("PadV2")
def pad_with(x: Tensor, paddings: Sizes, fill: Tensor) -> Tensor:
    return pt.pad(x, _pairs(x, paddings), constant_values=fill)


@op("MirrorPad")
def mirror_pad(x: Tensor, paddings: Sizes, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Tensor:
    return pt.pad(x, _pairs(x, paddings), mode.lower())
