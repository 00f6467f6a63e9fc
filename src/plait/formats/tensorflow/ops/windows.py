"""Convolution and pooling."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import plait as pt
from plait.array.tensor import Tensor
from plait.base.errors import Unimplemented
from plait.formats.tensorflow.ops.registry import Ints, Sizes, op
from plait.formats.tensorflow.ops.sizes import in_shape
from plait.nn.convolution import convolve_over
from plait.nn.pooling import average_over, greatest_over, pool_windows
from plait.nn.windows import Windows

Format = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]
Padding = Literal["SAME", "VALID", "EXPLICIT"]


class Layout:
    """From TensorFlow's attributes, which have an entry for every axis, to those of `pt.nn`."""

    def __init__(self, data_format: str) -> None:
        self.is_first = data_format.startswith("NC")

    def inward(self, x: Tensor) -> Tensor:
        return pt.moveaxis(x, 1, -1) if self.is_first else x

    def outward(self, x: Tensor) -> Tensor:
        return pt.moveaxis(x, -1, 1) if self.is_first else x

    def spatial(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(entries[2:] if self.is_first else entries[1:-1])

    def padding(self, padding: str, explicit: Sequence[int]) -> Any:
        if padding != "EXPLICIT":
            return padding.lower()
        return self.spatial(list(zip(explicit[::2], explicit[1::2], strict=True)))


def _require_spatial(data_format: str = "", **attributes: Any) -> None:
    for name, entries in attributes.items():
        if isinstance(entries, tuple) and entries:
            neutral, step = (0, 2) if name == "explicit_paddings" else (1, 1)
            channels = entries[step : 2 * step] if Layout(data_format).is_first else entries[-step:]
            if {*entries[:step], *channels} != {neutral}:
                raise Unimplemented(f"{name} {entries!r:.100}, which act on the batch or the channels")


def _plainly_sized(result: Tensor, x: Tensor, windows: Windows) -> Tensor:
    """Without the clamps for an input smaller than its window, whose formulas would double at every layer."""
    axes = zip(x.shape[1:-1], windows.padding, windows.spans, windows.strides, strict=True)
    counts = [(length + sum(sides) - span) // stride + 1 for length, sides, span, stride in axes]
    return in_shape(result, (x.shape[0], *counts, result.shape[-1]))


windowed = partial(op, vet=_require_spatial)


@windowed("Conv2D", "Conv3D")
def convolution(
    x: Tensor,
    w: Tensor,
    *,
    strides: Ints,
    padding: Padding,
    explicit_paddings: Ints = (),
    data_format: Format = "NHWC",
    dilations: Ints = (),
) -> Tensor:
    layout = Layout(data_format)
    x, gaps = layout.inward(x), layout.spatial(dilations) if dilations else 1
    if not isinstance(x.shape[-1], int):  # the weights tell it, if there is one group
        x = in_shape(x, (*x.shape[:-1], w.shape[-2]))
    sides = layout.padding(padding, explicit_paddings)
    groups = max(x.shape[-1] // w.shape[-2], 1)
    windows = Windows(x, w.ndim - 2, w.shape[:-2], layout.spatial(strides), sides, gaps)
    result = convolve_over(w.ndim - 2, x, w, windows.strides, sides, gaps, groups, None)
    return layout.outward(_plainly_sized(result, x, windows))


@windowed("DepthwiseConv2dNative", attributes_of=convolution)
def depthwise_convolution(x: Tensor, w: Tensor, **attributes: Any) -> Tensor:
    height, width, channels, multiplier = w.shape
    layout = Layout(attributes.get("data_format", ""))
    x = layout.outward(in_shape(x := layout.inward(x), (*x.shape[:-1], channels)))
    return convolution(x, pt.reshape(w, (height, width, 1, channels * multiplier)), **attributes)


@windowed("Conv2DBackpropInput", "Conv3DBackpropInputV2", attributes_of=convolution)
def transposed_convolution(shape: Sizes, w: Tensor, y: Tensor, **attributes: Any) -> Tensor:
    if len(shape) == 2:
        is_first = Layout(attributes.get("data_format", "")).is_first
        shape = (y.shape[0], w.shape[-2], *shape) if is_first else (y.shape[0], *shape, w.shape[-2])
    result, pullback = pt.vjp(lambda x: convolution(x, w, **attributes), pt.zeros(shape, dtype=y.dtype))
    return pullback(in_shape(y, result.shape))[0]


def _pool(
    reduce: Callable[[Tensor, Windows], Tensor],
    x: Tensor,
    *,
    ksize: Ints,
    strides: Ints,
    padding: Padding,
    explicit_paddings: Ints = (),
    data_format: Format = "NHWC",
) -> Tensor:
    layout = Layout(data_format)
    x, sides = layout.inward(x), layout.padding(padding, explicit_paddings)
    windows = pool_windows(x, x.ndim - 2, layout.spatial(ksize), layout.spatial(strides), sides, 1)
    return layout.outward(_plainly_sized(reduce(x, windows), x, windows))


windowed("MaxPool", "MaxPool3D")(partial(_pool, greatest_over))
windowed("AvgPool", "AvgPool3D")(partial(_pool, average_over))


@op("MaxPoolV2")
def max_pool(x: Tensor, ksize: Sizes, strides: Sizes, *, padding: Padding, data_format: Format = "NHWC") -> Tensor:
    sizes, steps = tuple(map(int, ksize)), tuple(map(int, strides))
    _require_spatial(data_format, ksize=sizes, strides=steps)
    return _pool(greatest_over, x, ksize=sizes, strides=steps, padding=padding, data_format=data_format)


@windowed("ExtractImagePatches")
def patches(x: Tensor, *, ksizes: Ints, strides: Ints, rates: Ints, padding: Literal["SAME", "VALID"]) -> Tensor:
    size, stride, gaps = map(Layout("NHWC").spatial, (ksizes, strides, rates))
    found = Windows(x, 2, size, stride, padding.lower(), gaps).of(x)
    return pt.reshape(found, (*found.shape[:3], math.prod(found.shape[3:])))
