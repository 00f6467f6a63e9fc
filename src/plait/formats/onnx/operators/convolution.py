"""Convolution and its transpose."""

import math
from collections.abc import Sequence

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.formats.onnx.operators import shapes
from plait.formats.onnx.operators.registry import Numbers, Sizes, operator
from plait.formats.onnx.operators.windows import AutoPad, Ints, Layout, channels_first, channels_last, halves, padded
from plait.formats.symbolic.sizes import assume_at_most
from plait.nn.convolution import convolve_over
from plait.primitives import assembly


def _layout(w: Tensor, kernel_shape: Ints | None, *rest: Ints | None) -> Layout:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise InvalidArgument(f"weights of shape {w.shape} do not have the kernel_shape {kernel_shape}")
    return Layout([int(size) for size in w.shape[2:]], *rest)


@operator("Conv")
def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    layout, x = _layout(w, kernel_shape, strides, dilations, pads), channels_last(x)
    x, w = padded(x, layout.padding(x, auto_pad)), pt.permute_dims(w, (*range(2, w.ndim), 1, 0))
    for span, length in zip(layout.spans, x.shape[1:-1], strict=True):
        assume_at_most(span, length)
    return channels_first(convolve_over(layout.rank, x, w, layout.strides, "valid", layout.dilations, group, bias))


def _overlaid(patches: Tensor, layout: Layout, space: Sequence[Dim], crops: Sequence[tuple[Dim, Dim]]) -> Tensor:
    """Add up (batch, *places, *kernel, channels) over `space`, and cut its edges off. A negative crop pads."""
    shape = (patches.shape[0], *space, patches.shape[-1])
    result = Tensor(assembly.fold(patches._value, axis=1, windows=layout.windows, shape=shape))
    widths = [-pair[side] for side in (0, 1) for pair in crops]
    return shapes.pad(result, widths, None, list(range(1, layout.rank + 1)), mode="constant")


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Tensor:
    layout, x = _layout(w, kernel_shape, strides, dilations, pads), channels_last(x)
    crops = list(layout.padding(x, "NOTSET" if auto_pad == "NOTSET" else "VALID"))
    places, taps, n_in, n_out = x.shape[:-1], math.prod(layout.kernel), w.shape[0] // group, w.shape[1]
    rows = pt.moveaxis(x.reshape(dims.product(places), group, n_in), 1, 0)
    products = rows @ channels_last(w).reshape(group, n_in, taps * n_out)
    patches = pt.moveaxis(products.reshape(group, *places, *layout.kernel, n_out), 0, -2)
    space = [(n - 1) * step + span for n, step, span in zip(places[1:], layout.strides, layout.spans, strict=True)]
    for axis, extra in enumerate(output_padding or [0] * layout.rank):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - layout.rank] if output_shape else places[axis + 1] * layout.strides[axis]
            total = space[axis] + extra - wanted
            crops[axis] = halves(total, auto_pad) if total >= 0 else (0, total if output_shape else 0)
        crops[axis] = (crops[axis][0], crops[axis][1] - extra)
    result = _overlaid(patches.reshape(*places, *layout.kernel, group * n_out), layout, space, crops)
    return channels_first(result if bias is None else result + bias)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Sizes,
    block_shape: Numbers,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    layout = Layout(block_shape, strides, dilations, pads)
    space = [size + sum(pair) for size, pair in zip(image_shape, layout.pads, strict=True)]
    places = [(n - span) // step + 1 for n, span, step in zip(space, layout.spans, layout.strides, strict=True)]
    blocks = x.reshape(x.shape[0], x.shape[1] // math.prod(layout.kernel), *layout.kernel, *places)
    order = (0, *range(2 + layout.rank, blocks.ndim), *range(2, 2 + layout.rank), 1)
    return channels_first(_overlaid(pt.permute_dims(blocks, order), layout, space, layout.pads))
