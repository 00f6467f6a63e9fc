"""Between floats and the integers that stand for them."""

from typing import Any

import plait as pt
from plait.array.arguments import as_axis
from plait.array.tensor import Tensor
from plait.base.dtypes import DType
from plait.formats.onnx.operators.convolution import convolve
from plait.formats.onnx.operators.products import matmul
from plait.formats.onnx.operators.registry import operator
from plait.formats.onnx.operators.shapes import part_of
from plait.formats.onnx.operators.windows import AutoPad, Ints


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, for the whole tensor, each slice along an axis or each block, in a shape to suit `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = as_axis(axis, x.ndim)
    if block_size:
        return part_of(pt.repeat(parameter, block_size, axis=axis), axis, 0, x.shape[axis])
    return parameter.reshape(*parameter.shape, *[1] * (x.ndim - axis - 1)) if parameter.ndim == 1 else parameter


def _saturated(x: Tensor, zero: Tensor) -> Tensor:
    return (pt.round(x).astype(x.dtype.widened) + zero).astype(zero.dtype)


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    wide = x.dtype if x.dtype.kind == "float" else pt.int32
    return x.astype(wide) if zero is None else x.astype(wide) - _spread(zero, x, axis, block_size).astype(wide)


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Tensor:
    """`saturate` concerns only the 8-bit floats."""
    dtype = precision or (scale.dtype if scale.dtype.kind == "float" else pt.float64)
    zero = pt.zeros((), dtype=output_dtype or pt.uint8) if zero is None else _spread(zero, x, axis, block_size)
    return _saturated(x.astype(dtype) / _spread(scale, x, axis, block_size).astype(dtype), zero)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    factor = _spread(scale, x, axis, block_size).astype(scale.dtype.widened)
    return (_centred(x, zero, axis, block_size) * factor).astype(output_dtype or scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """ONNX's own body divides by zero when `x` is all zeros."""
    low, high = pt.minimum(pt.min(x), 0), pt.maximum(pt.max(x), 0)
    scale = pt.where(low == high, 1, (high - low) / 255)
    zero = pt.round(-low / scale).astype(pt.uint8)
    return _saturated(x / scale, zero), scale, zero


@operator("MatMulInteger")
def matmul_integers(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@operator("QLinearMatMul")
def matmul_quantized(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    total = matmul_integers(a, b, a_zero, b_zero)
    factors = [_spread(s, total, axis).astype(pt.float32) for s, axis in ((a_scale, -2), (b_scale, -1), (scale, -2))]
    return _saturated(total * (factors[0] * factors[1] / factors[2]), _spread(zero, total, -2))


@operator("ConvInteger")
def convolve_integers(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    layout: dict[str, Any] = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations, "pads": pads}
    return convolve(_centred(x, x_zero, 1), _centred(w, w_zero, 0), auto_pad=auto_pad, group=group, **layout)


@operator("QLinearConv")
def convolve_quantized(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    layout: dict[str, Any] = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations, "pads": pads}
    total = convolve_integers(x, w, x_zero, w_zero, auto_pad=auto_pad, group=group, **layout)
    total = total if bias is None else total + _spread(bias, total, 1)
    return _saturated(total * _spread(x_scale * w_scale / scale, total, 1), zero.reshape(()))
