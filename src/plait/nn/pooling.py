"""Pooling: windows, then a reduction. The stride is the window's size unless given, and `padding` is as in `conv2d`."""

import math

import plait as pt
from plait.array.composite import composite
from plait.array.statistics import in_full_precision
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.errors import InvalidArgument
from plait.nn.windows import Padding, Sizes, Windows


@composite()
def max_pool1d(
    x: Tensor, /, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid", dilation: Sizes = 1
) -> Tensor:
    """The greatest element of each window of `x`, which is (batch, length, channels)."""
    return greatest_over(x, pool_windows(x, 1, size, stride, padding, dilation))


@composite()
def max_pool2d(
    x: Tensor, /, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid", dilation: Sizes = 1
) -> Tensor:
    """The greatest element of each window of `x`, which is (batch, height, width, channels)."""
    return greatest_over(x, pool_windows(x, 2, size, stride, padding, dilation))


@composite()
def avg_pool1d(
    x: Tensor, /, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid", dilation: Sizes = 1
) -> Tensor:
    """The mean of each window of `x`, which is (batch, length, channels). Padding is not counted."""
    return average_over(x, pool_windows(x, 1, size, stride, padding, dilation))


@composite()
def avg_pool2d(
    x: Tensor, /, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid", dilation: Sizes = 1
) -> Tensor:
    """The mean of each window of `x`, which is (batch, height, width, channels). Padding is not counted."""
    return average_over(x, pool_windows(x, 2, size, stride, padding, dilation))


def pool_windows(x: Tensor, rank: int, size: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes) -> Windows:
    windows = Windows(x, rank, size, size if stride is None else stride, padding, dilation)
    for span, pair in zip(windows.spans, windows.padding, strict=True):
        if any(dims.surely_at_most(span, side) for side in pair):
            raise InvalidArgument(f"a window that spans {span} would lie wholly in the padding {pair}")
    return windows


def _within(x: Tensor) -> tuple[int, ...]:
    """The axes that run within each window of `x`."""
    return tuple(range(1 - x.ndim, -1))


def greatest_over(x: Tensor, windows: Windows) -> Tensor:
    return pt.max(windows.of(x, -math.inf if x.dtype.kind == "float" else x.dtype.limits[0]), _within(x))


def average_over(x: Tensor, windows: Windows) -> Tensor:
    x, dtype = in_full_precision(x)
    if not windows.is_padded:
        return pt.mean(windows.of(x), _within(x)).astype(dtype)
    counts = pt.sum(windows.of(pt.ones((1, *x.shape[1:-1], 1), dtype=x.dtype, device=x.device)), _within(x))
    return (pt.sum(windows.of(x), _within(x)) / counts).astype(dtype)
