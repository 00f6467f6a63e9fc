"""Ops that combine or rank the elements along axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import plait as pt
from plait.array.arguments import as_axis
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.base.dims import Dim
from plait.base.dtypes import DType
from plait.formats.symbolic.values import Known
from plait.formats.tensorflow.ops.registry import Axis, Size, Sizes, op
from plait.formats.tensorflow.ops.sizes import elements, part


def _distinct(axes: Sizes, ndim: int) -> tuple[int, ...]:
    return tuple(sorted({as_axis(axis, ndim) for axis in axes}))


def _reduction(name: str, fn: Callable[..., Tensor], pair: Callable[[Dim, Dim], Dim] | None = None) -> None:
    def on_sizes(x: Known, axes: Known, *, keep_dims: bool = False) -> list[Known] | None:
        if pair is None or len(_distinct(elements(axes), x.array.ndim)) < x.array.ndim:
            return None
        total = functools.reduce(pair, elements(x))
        return [Known(np.full((1,) * x.array.ndim * keep_dims, total, object), x.dtype)]

    @op(name, on_sizes=on_sizes)
    def reduce(x: Tensor, axes: Sizes, *, keep_dims: bool = False) -> Tensor:
        return pt.astype(fn(x, _distinct(axes, x.ndim), keepdims=keep_dims), x.dtype)


def _mean(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    if x.dtype.kind not in dtypes.INTEGER:
        return pt.mean(x, axes, keepdims=keepdims)
    total = pt.sum(x, axes, keepdims=keepdims)
    return pt.sign(total) * (pt.abs(total) // math.prod(x.shape[axis] for axis in axes))


def _extreme(fn: Callable[..., Tensor], end: int, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """That of nothing is the far `end` of the dtype's range."""
    if all(x.shape[axis] != 0 for axis in axes):
        return fn(x, axes, keepdims=keepdims)
    limits: Any = (-math.inf, math.inf) if x.dtype.kind == "float" else x.dtype.limits
    return pt.full(pt.sum(x, axes, keepdims=keepdims).shape, limits[end], dtype=x.dtype)


_reduction("Sum", pt.sum, lambda a, b: a + b)
_reduction("Prod", pt.prod, lambda a, b: a * b)
_reduction("Max", functools.partial(_extreme, pt.max, 0), dims.greatest)
_reduction("Min", functools.partial(_extreme, pt.min, 1), dims.least)
_reduction("Mean", _mean)
_reduction("All", pt.all)
_reduction("Any", pt.any)


@op("ArgMax")
def argmax(x: Tensor, axis: Axis, *, output_type: DType = pt.int64) -> Tensor:
    return pt.astype(pt.argmax(x, axis), output_type)


@op("ArgMin")
def argmin(x: Tensor, axis: Axis, *, output_type: DType = pt.int64) -> Tensor:
    return pt.astype(pt.argmin(x, axis), output_type)


def _running(fn: Any, x: Tensor, axis: Axis, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    axis = as_axis(axis, x.ndim)
    totals = fn(pt.flip(x, axis=axis) if reverse else x, axis, dtype=x.dtype, include_initial=exclusive)
    totals = part(totals, axis, 0, x.shape[axis])
    return pt.flip(totals, axis=axis) if reverse else totals


op("Cumsum", folds=True)(functools.partial(_running, pt.cumulative_sum))
op("Cumprod", folds=True)(functools.partial(_running, pt.cumulative_prod))


@op("TopKV2", outputs=("values", "indices"))
def top_k(x: Tensor, k: Size, *, sorted: bool = True, index_type: DType = pt.int32) -> tuple[Tensor, Tensor]:
    values, indices = pt.top_k(x, k)  # type: ignore[arg-type]
    return values, pt.astype(indices, index_type)
