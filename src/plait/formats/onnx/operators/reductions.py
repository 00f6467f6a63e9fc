"""Operators that reduce, accumulate or rank along axes."""

from collections.abc import Callable
from typing import Any

import plait as pt
from plait.array.arguments import as_axes, as_axis
from plait.array.creation import positions
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.formats.onnx.operators.elementwise import divide
from plait.formats.onnx.operators.registry import Number, Numbers, Size, operator
from plait.formats.onnx.operators.shapes import flatten
from plait.formats.symbolic.sizes import assume_at_most
from plait.formats.symbolic.values import extremes
from plait.nn.activations import below_the_top

Axes = tuple[int, ...]


def _extreme(reduce: Callable[..., Tensor], side: int) -> Callable[[Tensor, Axes], Tensor]:
    def apply(x: Tensor, axes: Axes) -> Tensor:
        if any(x.shape[axis] == 0 for axis in axes):
            return pt.full_like(pt.any(x, axes), extremes(x.dtype)[side], dtype=x.dtype)
        for axis in axes:
            assume_at_most(1, x.shape[axis])
        return reduce(x, axes)

    return apply


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if x.dtype.kind not in dtypes.INTEGER:
        return pt.mean(x, axes)
    total = pt.sum(x, axes)
    return divide(total, pt.full((), dims.product(x.shape[axis] for axis in axes), dtype=total.dtype))


def _wide(x: Tensor) -> Tensor:
    return x.astype(pt.float64 if x.dtype.kind in dtypes.INTEGER else x.dtype.widened)


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "Sum": pt.sum,
    "Prod": pt.prod,
    "Mean": _mean,
    "Max": _extreme(pt.max, 0),
    "Min": _extreme(pt.min, 1),
    "L1": lambda x, axes: pt.sum(pt.abs(x), axes),
    "L2": lambda x, axes: pt.sqrt(pt.sum(pt.square(_wide(x)), axes)),
    "SumSquare": lambda x, axes: pt.sum(pt.square(x), axes),
    "LogSum": lambda x, axes: pt.log(pt.sum(_wide(x), axes)),
    "LogSumExp": lambda x, axes: pt.logsumexp(_wide(x), axes),
}


def _reducing(reduce: Callable[[Tensor, Axes], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, axes: Numbers = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        axes = as_axes(axes or (() if noop_with_empty_axes else None), x.ndim)
        result = reduce(x, axes).astype(x.dtype)
        return pt.expand_dims(result, axes) if keepdims else result

    return apply


def _locating(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        found = find(pt.flip(x, axis=axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return apply


def _running(accumulate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, axis: Number, *, exclusive: int, reverse: int) -> Tensor:
        axis = as_axis(axis, x.ndim)
        result = accumulate(pt.flip(x, axis=axis) if reverse else x, axis, dtype=x.dtype, include_initial=exclusive)
        result = result[(slice(None),) * axis + (slice(-1),)] if exclusive else result
        return pt.flip(result, axis=axis) if reverse else result

    return apply


def _along_rows(fn: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int, version: int) -> Tensor:
        if version >= 13 or as_axis(axis, x.ndim) == x.ndim - 1:
            return fn(x, as_axis(axis, x.ndim))
        return fn(flatten(x, axis=axis), 1).reshape(x.shape)

    return apply


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """ONNX expects the logarithm of a share near 1 to be accurate too, so the top's own 1 stays out of the sum."""
    shifted = below_the_top(x.astype(x.dtype.widened), axis)
    is_top = shifted == 0
    rest = pt.sum(pt.exp(shifted) - is_top, axis, keepdims=True) + (pt.sum(is_top, axis, keepdims=True) - 1)
    return (shifted - pt.log1p(rest)).astype(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return (positions(x.shape, axis) == pt.argmax(x, axis, keepdims=True)).astype(x.dtype)


for _kind, _reduce in _REDUCTIONS.items():
    operator(f"Reduce{_kind}")(_reducing(_reduce))
operator("ArgMax")(_locating(pt.argmax))
operator("ArgMin")(_locating(pt.argmin))
operator("CumSum")(_running(pt.cumulative_sum))
operator("CumProd")(_running(pt.cumulative_prod))
operator("Softmax")(_along_rows(pt.nn.softmax))
operator("LogSoftmax")(_along_rows(_log_softmax))
operator("Hardmax")(_along_rows(_hardmax))


@operator("TopK")
def top_k(x: Tensor, k: Size, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Any, ...]:
    return tuple(pt.top_k(x, k, axis, largest=bool(largest)))
