"""Pooling and its inverse."""

import plait as pt
from plait.array.creation import positions
from plait.array.statistics import in_full_precision
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import Unimplemented
from plait.formats.onnx.operators.indexing import scatter_elements
from plait.formats.onnx.operators.registry import Sizes, operator
from plait.formats.onnx.operators.windows import AutoPad, Ints, Layout, channels_first, channels_last, padded
from plait.formats.symbolic.values import extremes


class _Pool:
    def __init__(self, x: Tensor, layout: Layout, auto_pad: str, ceil_mode: int) -> None:
        self.x, self.layout = channels_last(x), layout
        self.pads = layout.padding(self.x, auto_pad)
        self.taps = tuple(range(-1 - layout.rank, -1))
        self.overhang: list[tuple[Dim, Dim]] = [(0, 0)] * layout.rank
        """How far the last window reaches beyond the padding."""
        for axis, (before, after) in enumerate(self.pads if ceil_mode and auto_pad == "NOTSET" else ()):
            length, span, step = x.shape[axis + 2] + before, layout.spans[axis], layout.strides[axis]
            last = dims.least(dims.ceil_divide(length + after - span, step), (length - 1) // step)
            self.overhang[axis] = (0, dims.greatest(last * step + span - length - after, 0))
        self.reach = [(pair[0], pair[1] + more) for pair, (_, more) in zip(self.pads, self.overhang, strict=True)]

    def windows(self, x: Tensor, fill: float = 0) -> Tensor:
        return self.layout.of(padded(x, self.reach, fill))


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: Ints,
    storage_order: int,
    outputs: int,
    ceil_mode: int = 0,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> tuple[Tensor, ...]:
    pool = _Pool(x, Layout(kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    windows = pool.windows(pool.x, extremes(x.dtype)[0])
    top = pt.max(windows, pool.taps, keepdims=True)
    if outputs < 2:
        return (channels_first(pt.squeeze(top, pool.taps)),)
    numbers = positions(x.size, 0)
    places = pool.windows(channels_last(numbers.reshape(x.shape)), nowhere := pt.int64.limits[1])
    first = pt.min(pt.where((windows == top) | pt.isnan(windows), places, nowhere), pool.taps)
    if storage_order:
        by_columns = numbers.reshape(*x.shape[:2], *x.shape[:1:-1])
        first = pt.take(pt.permute_dims(by_columns, (0, 1, *range(x.ndim - 1, 1, -1))), first)
    return channels_first(pt.squeeze(top, pool.taps)), channels_first(first)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: Ints,
    count_include_pad: int,
    ceil_mode: int = 0,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    x, dtype = in_full_precision(x)
    pool = _Pool(x, Layout(kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    counted, uncounted = pool.pads, pool.overhang
    if not count_include_pad:
        counted, uncounted = [], pool.reach
    elif max(pool.layout.dilations) > 1 and any(after != 0 for _, after in pool.overhang):
        raise Unimplemented("runtimes disagree on how to count a dilated window that ceil_mode lets overhang the pads")
    ones = padded(padded(pt.ones((1, *x.shape[2:], 1), dtype=x.dtype), counted, 1), uncounted)
    counts = pt.sum(pool.layout.of(ones), pool.taps)
    return channels_first(pt.sum(pool.windows(pool.x), pool.taps) / counts).astype(dtype)


@operator("LpPool")
def norm_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    kernel_shape: Ints,
    p: int,
    ceil_mode: int = 0,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    x, dtype = in_full_precision(x)
    pool = _Pool(x, Layout(kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    return channels_first(pt.sum(pool.windows(pt.abs(pool.x) ** p), pool.taps) ** (1 / p)).astype(dtype)


def _space(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return pt.mean(x, _space(x), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return pt.max(x, _space(x), keepdims=True)


@operator("GlobalLpPool")
def global_norm_pool(x: Tensor, *, p: int) -> Tensor:
    x, dtype = in_full_precision(x)
    return (pt.sum(pt.abs(x) ** p, _space(x), keepdims=True) ** (1 / p)).astype(dtype)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Sizes = None,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    layout = Layout(kernel_shape, strides, None, pads)
    axes = zip(x.shape[2:], layout.strides, layout.spans, layout.pads, strict=True)
    shape = output_shape or (*x.shape[:2], *[(n - 1) * step + span - sum(pair) for n, step, span, pair in axes])
    blank = pt.zeros(dims.product(shape), dtype=x.dtype)
    return scatter_elements(blank, indices.reshape(-1), x.reshape(-1), axis=0).reshape(shape)
