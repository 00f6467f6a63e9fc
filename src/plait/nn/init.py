"""First values for weights of shape (*window, in, out). Use one as in `layer.weight.assign(he_normal(shape))`."""

import math
from collections.abc import Sequence
from typing import Any

import plait as pt
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument


def glorot_uniform(shape: Sequence[int], gain: float = 1.0, *, dtype: Any = None) -> Tensor:
    """Uniform, with the variance `2 * gain**2 / (fan_in + fan_out)`. Also called Xavier's."""
    bound = gain * math.sqrt(6 / sum(_fans(shape)))
    return pt.random.uniform(shape, -bound, bound, dtype=dtype)


def glorot_normal(shape: Sequence[int], gain: float = 1.0, *, dtype: Any = None) -> Tensor:
    """Normal, with the variance `2 * gain**2 / (fan_in + fan_out)`."""
    return pt.random.normal(shape, std=gain * math.sqrt(2 / sum(_fans(shape))), dtype=dtype)


def he_uniform(shape: Sequence[int], *, dtype: Any = None) -> Tensor:
    """Uniform, with the variance `2 / fan_in`, which suits `relu`. Also called Kaiming's."""
    bound = math.sqrt(6 / _fans(shape)[0])
    return pt.random.uniform(shape, -bound, bound, dtype=dtype)


def he_normal(shape: Sequence[int], *, dtype: Any = None) -> Tensor:
    """Normal, with the variance `2 / fan_in`."""
    return pt.random.normal(shape, std=math.sqrt(2 / _fans(shape)[0]), dtype=dtype)


def orthogonal(shape: Sequence[int], gain: float = 1.0, *, dtype: Any = None) -> Tensor:
    """`gain` times a random (fan_in, out) matrix whose columns, or rows if those are fewer, are orthonormal."""
    _fans(shape)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    draws = pt.random.normal((max(rows, columns), min(rows, columns)), dtype=dtype)
    q, r = pt.linalg.qr(draws.astype(draws.dtype.widened))
    q = pt.where(pt.linalg.diagonal(r) < 0, -q, q)  # the signs that QR chooses would bias it
    return (gain * (q if rows >= columns else q.mT)).reshape(shape).astype(draws.dtype)


def _fans(shape: Sequence[int]) -> tuple[int, int]:
    """How many inputs each output reads, and how many outputs each input feeds."""
    if len(shape) < 2:
        raise InvalidArgument(f"weights need an axis of inputs and one of outputs, not the shape {shape}").at("init")
    taps = math.prod(shape[:-2])
    return max(taps * shape[-2], 1), max(taps * shape[-1], 1)


__all__ = ["glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "orthogonal"]
