"""The product and quotient of complex numbers, on pairs of real arrays or values.

Kernels and compiled code both use these and so give the same bits. NumPy's own fuse operations on some CPUs.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

Pair = tuple[Any, Any]


def product(a: Pair, b: Pair, times: Callable[[Any, Any], Any] = operator.mul) -> Pair:
    return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])


def quotient(a: Pair, b: Pair, where: Callable[..., Any] = np.where, size: Callable[[Any], Any] = np.abs) -> Pair:
    """Smith's method, which does not square the divisor and so does not overflow needlessly."""
    width, height = size(b[0]), size(b[1])
    is_wide, is_zero = width >= height, (width <= 0) & (height <= 0)
    large, small = where(is_wide, b[0], b[1]), where(is_wide, b[1], b[0])
    ratio = small / large
    divisor = where(is_zero, width, large + small * ratio)
    re = where(is_wide, a[0] + a[1] * ratio, a[0] * ratio + a[1])
    im = where(is_wide, a[1] - a[0] * ratio, a[1] * ratio - a[0])
    return where(is_zero, a[0], re) / divisor, where(is_zero, a[1], im) / divisor


def joined(re: Any, im: Any) -> np.ndarray:
    z = np.array(re, np.complex64 if re.itemsize == 4 else np.complex128)  # `re + 1j * im` would make NaN of infinity
    z.imag = im
    return z


def kernel(formula: Callable[[Pair, Pair], Pair]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    return lambda a, b: joined(*formula((a.real, a.imag), (b.real, b.imag)))
