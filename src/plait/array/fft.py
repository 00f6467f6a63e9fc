"""Discrete Fourier transforms.

`n` or `s` trims an axis or pads it with zeros first. `norm` says which direction is divided by the number of points:
"backward", "forward", or "ortho" for the square root in both.
"""

from typing import Any

from plait.array.arguments import as_axes, as_axis, as_shape, located
from plait.array.composite import composite
from plait.array.creation import full, made_on, narrow_positions
from plait.array.elementwise import astype, conj, where
from plait.array.manipulation import moveaxis
from plait.array.padding import pad, roll
from plait.array.promotion import default_dtype, inexact
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.core.op import Op
from plait.primitives import fourier, views
from plait.primitives.complex_parts import complex_dtype

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]


def _points(n: Any) -> Dim:
    (count,) = as_shape([n])
    if dims.surely_at_most(count, 0):
        raise InvalidArgument(f"a transform needs at least one point, not {n}")
    return count


def _along(op: Op, x: Tensor, n: Any, axis: int, **attrs: Any) -> Tensor:
    dtype = inexact(x.dtype).widened
    x = moveaxis(astype(x, dtype if op is fourier.rfft else complex_dtype(dtype)), axis, -1)
    if n is not None and (count := _points(n)) != x.shape[-1]:
        kept = dims.least(count, x.shape[-1])
        x = Tensor(views.sliced(x._value, x.ndim - 1, 0, kept))
        x = x if kept == count else pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count - kept)])
    return moveaxis(Tensor(op(x._value, **attrs)), -1, axis)


@composite()
def fft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The transform along an axis."""
    return _along(fourier.fft, x, n, axis, inverse=False, norm=norm or "backward")


@composite()
def ifft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _along(fourier.fft, x, n, axis, inverse=True, norm=norm or "backward")


@composite()
def rfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The transform of real values, without the negative frequencies, which mirror the others."""
    return _along(fourier.rfft, x, n, axis, norm=norm or "backward")


@composite()
def irfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `rfft`. The result has `n` points, which is taken to be even if it is not given."""
    length = _points(2 * (x.shape[as_axis(axis, x.ndim)] - 1) if n is None else n)
    return _along(fourier.irfft, x, length // 2 + 1, axis, length=length, norm=norm or "backward")


@composite()
def hfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The real transform of a signal with Hermitian symmetry, given its first half."""
    return irfft(conj(x), n, axis, fourier.OPPOSITE.get(norm or "backward", norm))


@composite()
def ihfft(x: Tensor, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return conj(rfft(x, n, axis, fourier.OPPOSITE.get(norm or "backward", norm)))


def _steps(x: Tensor, s: Any, axes: Any) -> list[tuple[Any, int]]:
    """The number of points and the axis of each transform."""
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(as_shape(s)), 0)
    axes = [as_axis(axis, x.ndim) for axis in as_shape(axes)]
    sizes = [None] * len(axes) if s is None else as_shape(s)
    if len(sizes) != len(axes) or not axes:
        raise InvalidArgument("there must be at least one axis, and if `s` is given, a size for each")
    return [(x.shape[axis] if size == -1 else size, axis) for size, axis in zip(sizes, axes, strict=True)]


def _in_turn(transform: Any, x: Tensor, steps: list[tuple[Any, int]], norm: str) -> Tensor:
    for n, axis in reversed(steps):
        x = transform(x, n, axis, norm)
    return x


@composite()
def fftn(x: Tensor, /, s: Any = None, axes: Any = None, norm: str = "backward") -> Tensor:
    """The transform along several axes, or all."""
    return _in_turn(fft, x, _steps(x, s, axes), norm)


@composite()
def ifftn(x: Tensor, /, s: Any = None, axes: Any = None, norm: str = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _in_turn(ifft, x, _steps(x, s, axes), norm)


@composite()
def rfftn(x: Tensor, /, s: Any = None, axes: Any = None, norm: str = "backward") -> Tensor:
    """`rfft` along the last of the axes, and `fft` along the others."""
    *others, last = _steps(x, s, axes)
    return _in_turn(fft, rfft(x, *last, norm), others, norm)


@composite()
def irfftn(x: Tensor, /, s: Any = None, axes: Any = None, norm: str = "backward") -> Tensor:
    """The inverse of `rfftn`."""
    *others, last = _steps(x, s, axes)
    return irfft(_in_turn(ifft, x, others, norm), *last, norm)


@composite(0)
def _frequencies(n: Dim, d: float, dtype: Any, is_real: bool) -> Tensor:
    cycles = narrow_positions(_points(n) // 2 + 1 if is_real else _points(n), 0)
    cycles = cycles if is_real else where(cycles < (n + 1) // 2, cycles, cycles - n)
    step = 1 / (full((), n, dtype="float64") * d)
    return astype(astype(cycles, "float64") * step, default_dtype("float") if dtype is None else dtype)


@located
def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    return made_on(_frequencies, device, n, d, dtype, False)


@located
def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each result of `rfft`."""
    return made_on(_frequencies, device, n, d, dtype, True)


def _shifted(x: Tensor, axes: Any, direction: int) -> Tensor:
    axes = as_axes(axes, x.ndim)
    return roll(x, [x.shape[axis] // 2 * direction for axis in axes], axis=axes)


@composite()
def fftshift(x: Tensor, /, axes: Any = None) -> Tensor:
    """A spectrum with its zero frequency moved to the middle."""
    return _shifted(x, axes, 1)


@composite()
def ifftshift(x: Tensor, /, axes: Any = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)
