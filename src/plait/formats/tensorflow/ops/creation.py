"""Ops that make tensors."""

import math
from typing import Any

import numpy as np

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.errors import InvalidArgument
from plait.formats.symbolic import folding
from plait.formats.symbolic.values import Known, only, tensor
from plait.formats.tensorflow.ops.registry import Size, Sizes, op, unary
from plait.formats.tensorflow.ops.sizes import elements
from plait.formats.tensorflow.tensors import Constant

unary(ZerosLike=pt.zeros_like, OnesLike=pt.ones_like)


def materialized(value: Constant) -> Tensor:
    values, count = Known(value.values).tensor(), math.prod(value.shape)
    if values.size == 1:
        return pt.broadcast_to(pt.reshape(values, ()), value.shape)
    if values.size < count:
        values = pt.concat([values, pt.broadcast_to(values[-1], count - values.size)])
    return pt.reshape(values, value.shape)


@op("Const")
def constant(*, value: Constant) -> Tensor | Known:
    if not folding.is_small(count := math.prod(value.shape)):
        return materialized(value)
    return Known(value.values.take(np.arange(count), mode="clip").reshape(value.shape))


@op("Fill")
def fill(shape: Sizes, value: Any) -> Tensor | Known:
    if value.shape:
        raise InvalidArgument("the value must be a scalar")
    if isinstance(value, Known) and value.dtype.kind in dtypes.INTEGER and folding.is_small(math.prod(shape)):
        return Known(np.broadcast_to(value.array, tuple(map(int, shape))), value.dtype)
    return pt.broadcast_to(tensor(value), shape)


@op("Range")
def arange(start: Any, limit: Any, delta: Any) -> Tensor | Known:
    first, last, step = (only(list(elements(x))) for x in (start, limit, delta))
    if isinstance(span := (last - first) * step, int | float) and span < 0:
        raise InvalidArgument(f"steps of {step} from {first} do not reach {last}")
    if all(isinstance(n, int) for n in (first, last, step)) and folding.is_small((last - first) // step):
        return Known(range(first, last, step), start.dtype)
    return pt.arange(first, last, step, dtype=start.dtype)


@op("OneHot")
def one_hot(indices: Tensor, depth: Size, on: Tensor, off: Tensor, *, axis: int = -1) -> Tensor:
    return pt.moveaxis(pt.where(indices[..., None] == pt.arange(depth), on, off), -1, axis)
