"""Discrete Fourier transforms along the last axis, as library calls. `norm` has NumPy's meaning."""

import functools
from typing import Any

import numpy as np
from numpy.fft import _pocketfft_umath as pocketfft  # type: ignore[attr-defined]

from plait.base import dims, dtypes
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import Value, full
from plait.primitives.assembly import place
from plait.primitives.batches import is_worth_sharing, pieces, share
from plait.primitives.complex_parts import complex_dtype, conj, real, real_dtype
from plait.primitives.creation import positions
from plait.primitives.families import linear, require_kind
from plait.primitives.logic import where

_COST = 12  # in additions, for each point

OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
"""The `norm` that gives the inverse transform the same scale."""


@functools.lru_cache(256)
def _factor(dtype: np.dtype[Any], length: int, norm: str) -> np.ndarray:
    return np.array({"backward": 1, "ortho": length**-0.5, "forward": 1 / length}[norm], np.finfo(dtype).dtype)


def _transform(ufunc: np.ufunc, x: np.ndarray, count: int, dtype: Any, length: int, norm: str) -> np.ndarray:
    """`count` results for each row. NumPy's wrappers pass an int for no scaling, which picks a slow float64 loop."""
    factor, result = _factor(x.dtype, length, norm), np.empty((*x.shape[:-1], count), dtype)
    if x.ndim == 1 or not is_worth_sharing(x.size * _COST):
        return ufunc(x, factor, result)
    share(lambda rows: ufunc(x[rows], factor, result[rows]), pieces(len(x), x.size * _COST))
    return result


def _fft(x: np.ndarray, inverse: bool, norm: str) -> np.ndarray:
    ufunc, norm = (pocketfft.ifft, OPPOSITE[norm]) if inverse else (pocketfft.fft, norm)
    return _transform(ufunc, x, x.shape[-1], x.dtype, x.shape[-1], norm)


def _rfft(x: np.ndarray, norm: str) -> np.ndarray:
    length = x.shape[-1]
    ufunc = pocketfft.rfft_n_odd if length % 2 else pocketfft.rfft_n_even
    return _transform(ufunc, x, length // 2 + 1, f"c{2 * x.itemsize}", length, norm)


def _irfft(x: np.ndarray, length: int, norm: str) -> np.ndarray:
    return _transform(pocketfft.irfft, x, length, x.real.dtype, length, OPPOSITE[norm])


def _require(x: Spec, kind: dtypes.Kind, norm: str) -> None:
    require_kind(x.dtype, frozenset({kind}))
    if norm not in OPPOSITE:
        raise InvalidArgument(f"norm must be one of {list(OPPOSITE)}, not {norm!r}")
    if not x.ndim or x.shape[-1] == 0 or x.dtype.is_half:
        raise InvalidArgument("a transform needs at least one point, of at least 32 bits")


def _infer_fft(x: Spec, inverse: bool, norm: str) -> Spec:
    _require(x, "complex", norm)
    return x


fft: Op = linear(
    "fft",
    lambda cotangent, x, **attrs: [fft(cotangent, **attrs)],  # its matrix is symmetric
    infer=_infer_fft,
    kernel=_fft,
    batch=lambda inputs, batched, size, **attrs: fft(*inputs, **attrs),
)


def _infer_rfft(x: Spec, norm: str) -> Spec:
    _require(x, "float", norm)
    return Spec((*x.shape[:-1], x.shape[-1] // 2 + 1), complex_dtype(x.dtype), x.device)


def _transpose_rfft(cotangent: Value, x: Value, norm: str) -> list[Value]:
    zeros = full(cotangent.spec.with_shape(x.shape), 0)
    whole = place(zeros, cotangent, starts=(0,) * x.ndim, steps=(1,) * x.ndim)
    return [real(fft(whole, inverse=False, norm=norm))]


rfft: Op = linear(
    "rfft",
    _transpose_rfft,
    infer=_infer_rfft,
    kernel=_rfft,
    batch=lambda inputs, batched, size, norm: rfft(*inputs, norm=norm),
)


def _infer_irfft(x: Spec, length: Dim, norm: str) -> Spec:
    _require(x, "complex", norm)
    if dims.surely_at_most(length, 0) or x.shape[-1] != length // 2 + 1:
        raise InvalidArgument(f"{x.shape[-1]} frequencies do not give {length} points")
    return Spec((*x.shape[:-1], length), real_dtype(x.dtype), x.device)


def _transpose_irfft(cotangent: Value, x: Value, length: Dim, norm: str) -> list[Value]:
    """Each frequency also stands for its mirror image, except 0 and half the length, which are their own."""
    spectrum, frequency = conj(rfft(cotangent, norm=OPPOSITE[norm])), positions(x.shape, x.ndim - 1, x)
    return [where(frequency.eq(0) | (frequency * 2).eq(length), spectrum, spectrum + spectrum)]  # type: ignore[arg-type]


irfft: Op = linear(
    "irfft",
    _transpose_irfft,
    infer=_infer_irfft,
    kernel=_irfft,
    batch=lambda inputs, batched, size, **attrs: irfft(*inputs, **attrs),
)
