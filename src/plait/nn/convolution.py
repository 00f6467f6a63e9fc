"""Convolution: windows, then a product with the weights."""

import math

import plait as pt
from plait.array.composite import composite
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.nn.windows import Padding, Sizes, Windows, per_axis


@composite(2)
def conv1d(
    x: Tensor,
    w: Tensor,
    /,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    bias: Tensor | None = None,
) -> Tensor:
    """`conv2d` for `x` of shape (batch, length, in) and `w` of shape (size, in / groups, out)."""
    return convolve_over(1, x, w, stride, padding, dilation, groups, bias)


@composite(2)
def conv2d(
    x: Tensor,
    w: Tensor,
    /,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    bias: Tensor | None = None,
) -> Tensor:
    """Slide `w`, of shape (height, width, in / groups, out), over `x`, of shape (batch, height, width, in).

    `padding` is "valid", a number of zeros for every side, a number or a pair (before, after) for each axis, or
    "same", which gives `ceil(size / stride)` results along an axis and puts an odd zero at the end.
    """
    return convolve_over(2, x, w, stride, padding, dilation, groups, bias)


def convolve_over(
    rank: int, x: Tensor, w: Tensor, stride: Sizes, padding: Padding, dilation: Sizes, groups: int, bias: Tensor | None
) -> Tensor:
    if w.ndim != rank + 2:
        raise InvalidArgument(f"the weights must be ({'size' if rank == 1 else 'height, width'}, in / groups, out)")
    *size, n_in, n_out = w.shape
    windows = Windows(x, rank, size, stride, padding, dilation)
    (groups,) = per_axis(groups, 1, "the number of groups")
    if x.shape[-1] != n_in * groups:
        fault = f"the input's last axis has {x.shape[-1]} channels, but the weights take {n_in * groups}"
        cure = "; channels come last, so pt.moveaxis(x, 1, -1) would fit" if x.shape[1] == n_in * groups else ""
        raise InvalidArgument(fault + cure)
    if n_out % groups:
        raise InvalidArgument(f"{n_out} output channels do not divide into {groups} groups")
    patches, taps = windows.of(x), math.prod(size)
    places = patches.shape[: rank + 1]
    if groups == 1:
        result = patches.reshape(*places, taps * n_in) @ w.reshape(taps * n_in, n_out)
    else:
        patches, w = patches.reshape(*places, taps, groups, n_in), w.reshape(taps, n_in, groups, n_out // groups)
        result = (_depthwise if n_in == 1 else _grouped)(patches, w).reshape(*places, n_out)
    return result if bias is None else result + bias


def _depthwise(patches: Tensor, w: Tensor) -> Tensor:
    """With one channel to a group, the matrices would be too thin to be worth multiplying as such."""
    dtype = pt.result_type(patches, w)
    products = patches.astype(dtype.widened) * w[:, 0].astype(dtype.widened)
    return pt.sum(products, -3).astype(dtype)


def _grouped(patches: Tensor, w: Tensor) -> Tensor:
    taps, n_in, groups, n_out = w.shape
    rows = pt.moveaxis(patches, -2, 0).reshape(groups, math.prod(patches.shape[:-3]), taps * n_in)
    return pt.moveaxis(rows @ pt.moveaxis(w, 2, 0).reshape(groups, taps * n_in, n_out), 0, 1)
