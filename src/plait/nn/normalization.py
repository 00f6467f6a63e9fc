"""Functions and modules that bring activations to a standard scale. Channels are the last axis."""

import math
from typing import Any

import plait as pt
from plait.array.composite import composite
from plait.array.statistics import in_full_precision
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.nn.module import Module
from plait.nn.sizes import require_at_least


@composite()
def layer_norm(x: Tensor, /, scale: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Bring the last axis to mean 0 and variance 1, then multiply by `scale` and add `bias`."""
    x, dtype = in_full_precision(x)
    centred = x - pt.mean(x, -1, keepdims=True)
    return _rescaled(centred, pt.mean(centred * centred, -1, keepdims=True), scale, bias, eps).astype(dtype)


@composite()
def rms_norm(x: Tensor, /, scale: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Bring the last axis to a mean square of 1, then multiply by `scale`."""
    x, dtype = in_full_precision(x)
    return _rescaled(x, pt.mean(x * x, -1, keepdims=True), scale, None, eps).astype(dtype)


@composite()
def batch_norm(
    x: Tensor,
    /,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    moments: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Bring each channel to mean 0 and variance 1, then multiply by `scale` and add `bias`.

    `moments` is each channel's mean and variance. By default they are measured over all the other axes of `x`.
    """
    x, dtype = in_full_precision(x)
    mean, variance = _channel_moments(x) if moments is None else moments
    _require_channels(x, mean, variance)
    return _rescaled(x - mean, in_full_precision(variance)[0], scale, bias, eps).astype(dtype)


def _channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    reason = "a channel needs several values to have a variance; to infer, call .eval() on the model"
    require_at_least(math.prod(x.shape[:-1]), 2, reason)
    x, axes = in_full_precision(x)[0], tuple(range(x.ndim - 1))
    return pt.mean(x, axes), pt.var(x, axes)


def _require_channels(x: Tensor, *others: Tensor | None) -> None:
    for shape in [pt.asarray(other).shape for other in others if other is not None]:
        if shape and shape[-1:] != x.shape[-1:]:
            raise InvalidArgument(f"the last axis of the input, {x.shape}, must have {shape[-1]} channels")


def _rescaled(x: Tensor, mean_square: Tensor, scale: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    _require_channels(x, scale, bias)
    result = x * (1 / pt.sqrt(mean_square + eps))
    result = result if scale is None else result * scale
    return result if bias is None else result + bias


class LayerNorm(Module):
    """`layer_norm` over a last axis of size `width`, with a learned `scale` and `bias`."""

    def __init__(self, width: int, eps: float = 1e-5, *, dtype: Any = None) -> None:
        self.scale = pt.Variable(pt.ones(width, dtype=dtype))
        self.bias = pt.Variable(pt.zeros(width, dtype=dtype))
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.scale, self.bias, self.eps)


class RMSNorm(Module):
    """`rms_norm` over a last axis of size `width`, with a learned `scale`."""

    def __init__(self, width: int, eps: float = 1e-6, *, dtype: Any = None) -> None:
        self.scale = pt.Variable(pt.ones(width, dtype=dtype))
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.scale, self.eps)


class BatchNorm(Module):
    """`batch_norm` by the batch's own moments in training, and otherwise by `mean` and `variance`.

    Each call in training moves those two by the share `momentum` towards the batch's.
    """

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float = 0.1, *, dtype: Any = None) -> None:
        self.scale = pt.Variable(pt.ones(channels, dtype=dtype))
        self.bias = pt.Variable(pt.zeros(channels, dtype=dtype))
        self.mean = pt.Variable(pt.zeros(channels, dtype=self.scale.dtype.widened), trainable=False)
        self.variance = pt.Variable(pt.ones_like(self.mean), trainable=False)
        self.eps, self.momentum = eps, momentum

    def __call__(self, x: Tensor) -> Tensor:
        if not self.training:
            return batch_norm(x, self.scale, self.bias, self.eps, (self.mean, self.variance))
        result, mean, variance = _train_batch_norm(
            x, self.scale, self.bias, self.mean, self.variance, self.eps, self.momentum
        )
        self.mean.assign(mean)
        self.variance.assign(variance)
        return result


@composite(5)
def _train_batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, old_mean: Tensor, old_variance: Tensor, eps: float, momentum: float
) -> tuple[Tensor, Tensor, Tensor]:
    def moved(old: Tensor, new: Tensor) -> Tensor:
        return pt.stop_gradient(old + momentum * (new - old)).astype(old.dtype)

    mean, variance = _channel_moments(x)
    result, count = batch_norm(x, scale, bias, eps, (mean, variance)), math.prod(x.shape[:-1])
    return result, moved(old_mean, mean), moved(old_variance, variance * count / (count - 1))
