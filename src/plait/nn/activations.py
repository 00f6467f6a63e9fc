"""Nonlinear functions. Each works on 16-bit floats in float32, and rounds once."""

import math

import plait as pt
from plait.array.composite import composite, unary
from plait.array.statistics import in_full_precision
from plait.array.tensor import Tensor


@unary
def relu(x: Tensor, /) -> Tensor:
    """`x` where it is positive, else 0. Its slope at 0 is 0."""
    return pt.where(x <= 0, 0, x)


@composite()
def leaky_relu(x: Tensor, /, slope: float = 0.01) -> Tensor:
    """`x` where it is positive, else `slope * x`."""
    x, dtype = in_full_precision(x)
    return pt.astype(pt.where(x <= 0, slope * x, x), dtype)


@composite()
def elu(x: Tensor, /, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    x, dtype = in_full_precision(x)
    return pt.astype(pt.where(x <= 0, alpha * pt.expm1(x), x), dtype)


@unary
def silu(x: Tensor, /) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    x, dtype = in_full_precision(x)
    return pt.astype(x * pt.sigmoid(x), dtype)


@unary
def softplus(x: Tensor, /) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return pt.logaddexp(x, 0)


@unary
def log_sigmoid(x: Tensor, /) -> Tensor:
    """The logarithm of `sigmoid`, accurate where that is tiny."""
    x, dtype = in_full_precision(x)
    return pt.astype(-softplus(-x), dtype)


@composite()
def gelu(x: Tensor, /, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or of its usual tanh approximation."""
    x, dtype = in_full_precision(x)
    if approximate:
        share = pt.sigmoid(x * (math.sqrt(8 / math.pi) * (1 + 0.044715 * (x * x))))
    else:
        share = 0.5 + 0.5 * pt.erf(x * math.sqrt(0.5))
    return pt.astype(x * share, dtype)


def below_the_top(x: Tensor, axis: int) -> Tensor:
    """`x` less its greatest element, which leaves a softmax as it is and keeps `exp` from overflowing."""
    return x - pt.stop_gradient(pt.max(x, axis, keepdims=True)) if x.size != 0 else x


@composite()
def softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along an axis."""
    x, dtype = in_full_precision(x)
    weights = pt.exp(below_the_top(x, axis))
    return pt.astype(weights * (1 / pt.sum(weights, axis, keepdims=True)), dtype)


@composite()
def log_softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, accurate where that is tiny."""
    x, dtype = in_full_precision(x)
    shifted = below_the_top(x, axis)
    return pt.astype(shifted - pt.log(pt.sum(pt.exp(shifted), axis, keepdims=True)), dtype)
