"""Operators that bring activations to a standard scale."""

from typing import Literal

import plait as pt
from plait.array.arguments import as_axis
from plait.array.statistics import in_full_precision
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import Unimplemented
from plait.formats.onnx.operators.registry import operator
from plait.formats.onnx.operators.windows import channels_first, channels_last
from plait.formats.symbolic.sizes import matched
from plait.nn.windows import sliding_windows


def _standardized(x: Tensor, axes: tuple[int, ...], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and one over the deviation. ONNX's own bodies lose the variance to a large mean."""
    x = in_full_precision(x)[0]
    centred = x - (mean := pt.mean(x, axes, keepdims=True))
    factor = 1 / pt.sqrt(pt.mean(centred * centred, axes, keepdims=True) + epsilon)
    return centred * factor, mean, factor


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(*values.shape, *[1] * (x.ndim - 2))


@operator("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: DType
) -> tuple[Tensor, ...]:
    axes = tuple(range(as_axis(axis, x.ndim), x.ndim))
    result, mean, factor = _standardized(x.astype(dtypes.promote(x.dtype, stash_type)), axes, epsilon)
    result = pt.multiply(*matched(result.astype(x.dtype), scale))
    return (
        result if bias is None else pt.add(*matched(result, bias)),
        mean.astype(stash_type),
        factor.astype(stash_type),
    )


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    result = _standardized(x, tuple(range(2, x.ndim)), epsilon)[0]
    return (result * _per_channel(scale, x) + _per_channel(bias, x)).astype(x.dtype)


@operator("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: DType = pt.float32
) -> Tensor:
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    result = _standardized(groups.astype(dtypes.promote(x.dtype, stash_type)), tuple(range(2, x.ndim + 1)), epsilon)[0]
    scale, bias = (_per_channel(each.reshape(num_groups, -1), x) for each in (scale, bias))  # by group or by channel
    return (result * scale + bias).astype(x.dtype).reshape(x.shape)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    outputs: int,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    if outputs > 1 and not training_mode:
        raise Unimplemented("it gives statistics only with training_mode, which came in opset 14")
    rows = channels_last(x) if x.ndim > 1 else x[:, None]
    wide, axes = in_full_precision(rows)[0], tuple(range(rows.ndim - 1))
    moments = (pt.mean(wide, axes), pt.var(wide, axes)) if training_mode else (mean, variance)
    result = pt.nn.batch_norm(rows, scale, bias, epsilon, moments)
    pairs = zip((mean, variance), moments, strict=True) if training_mode else ()
    running = [(old * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs]
    return channels_first(result).reshape(x.shape), *running


@operator("LpNormalization")
def unit_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    x, dtype = in_full_precision(x)
    total = pt.sum(pt.abs(x) if p == 1 else x * x, axis, keepdims=True)
    return pt.where(total == 0, 0, x / (total if p == 1 else pt.sqrt(total))).astype(dtype)


@operator("LRN")
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    x, dtype = in_full_precision(channels_last(x))
    squares = pt.pad(x * x, [*[(0, 0)] * (x.ndim - 1), ((size - 1) // 2, size // 2)])
    return channels_first(x / (bias + alpha / size * pt.sum(sliding_windows(squares, size), -1)) ** beta).astype(dtype)
