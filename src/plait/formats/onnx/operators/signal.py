"""Fourier transforms. ONNX keeps a real and an imaginary part along a last axis."""

import plait as pt
from plait.array.arguments import as_axis
from plait.array.tensor import Tensor
from plait.formats.onnx.operators.registry import Number, operator
from plait.nn.windows import sliding_windows
from plait.primitives.complex_parts import from_parts


@operator("DFT")
def fourier(x: Tensor, length: Number = None, axis: Number = None, *, inverse: int, onesided: int) -> Tensor:
    x, dtype = x.astype(pt.float64), x.dtype  # ONNX expects each coefficient to be right, the tiny ones too
    axis = as_axis(-2 if axis is None else axis, x.ndim)
    signal = x[..., 0] if x.shape[-1] < 2 else Tensor(from_parts(x[..., 0]._value, x[..., 1]._value))
    if inverse and onesided:
        return pt.fft.irfft(signal, length, axis)[..., None].astype(dtype)
    result = (pt.fft.ifft if inverse else pt.fft.fft)(signal, length, axis)
    result = result[(slice(None),) * axis + (slice(result.shape[axis] // 2 + 1),)] if onesided else result
    return pt.stack([pt.real(result), pt.imag(result)], axis=-1).astype(dtype)


@operator("STFT")
def short_time_fourier(
    x: Tensor, step: Number, window: Tensor | None = None, length: Number = None, *, onesided: int
) -> Tensor:
    length = length or (x.shape[1] if window is None else window.shape[0])
    frames = sliding_windows(x if x.ndim == 3 else x[..., None], length, step, axis=1)
    return fourier((frames if window is None else frames * window).mT, inverse=0, onesided=onesided)
