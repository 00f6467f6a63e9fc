"""The norms of `pt.linalg`."""

import math
from typing import Any

from plait.array import statistics
from plait.array.arguments import as_axes
from plait.array.composite import composite
from plait.array.elementwise import abs, astype, isfinite, sqrt, where
from plait.array.manipulation import reshape
from plait.array.promotion import python_scalar
from plait.array.statistics import count_nonzero, in_full_precision, stop_gradient, sum
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.errors import InvalidArgument
from plait.primitives.complex_parts import real_dtype
from plait.primitives.families import require_matrices


def _extreme(sizes: Tensor, axis: Any, keepdims: bool, sign: float) -> Tensor:
    """The greatest or least of values that are not negative. The greatest of none is 0."""
    if sign > 0 and any(sizes.shape[each] == 0 for each in as_axes(axis, sizes.ndim)):
        return sum(sizes, axis, keepdims=keepdims)
    return (statistics.max if sign > 0 else statistics.min)(sizes, axis, keepdims=keepdims)


def _root(total: Tensor, order: float) -> Tensor:
    """Its slope at zero is zero, as that of `abs` is."""
    root = sqrt(total) if order == 2 else total ** (1 / order)
    return where(total == 0, 0 if order > 0 else math.inf, root)


def _power_norm(x: Tensor, axis: Any, keepdims: bool, order: float) -> Tensor:
    """The powers must not overflow or vanish where the norm would not."""
    if order == 2 and x.dtype is dtypes.float32:
        return _root(sum(astype(x, dtypes.float64) ** 2, axis, keepdims=keepdims), order)
    sizes = x if order == 2 and x.dtype.kind == "float" else abs(x)  # squaring `abs` would lose the curvature at 0
    unit = stop_gradient(_extreme(abs(x), axis, True, order))
    unit = where(isfinite(unit) & (unit != 0), unit, 1)
    total = sum((sizes / unit) ** order, axis, keepdims=keepdims)
    return _root(total, order) * reshape(unit, total.shape)


@composite()
def vector_norm(x: Tensor, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` along these axes, or all, and its limits for `ord` 0, `inf` and `-inf`."""
    if not isinstance(ord := python_scalar(ord), int | float):
        raise InvalidArgument(f"ord must be a number, not {ord!r}")
    x, dtype = in_full_precision(x)
    if ord == 0:
        norm = count_nonzero(x, axis, keepdims=keepdims)
    elif ord == 1:
        norm = sum(abs(x), axis, keepdims=keepdims)
    else:
        norm = _extreme(abs(x), axis, keepdims, ord) if math.isinf(ord) else _power_norm(x, axis, keepdims, ord)
    return astype(norm, real_dtype(dtype))


@composite()
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """A norm of each matrix.

    `ord` is "fro", "nuc", or what to take the greatest of: 1 for column sums, `inf` for row sums and 2 for singular
    values. Negated, it takes the least.
    """
    from plait.array.linalg import svdvals

    require_matrices(x)
    if ord == "fro":
        norm = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        norm = sum(svdvals(x), -1)
    elif ord in (2, -2):
        norm = _extreme(svdvals(x), -1, False, float(ord))
    elif ord in (1, -1, math.inf, -math.inf):
        norm = _extreme(vector_norm(x, axis=-2 if ord in (1, -1) else -1, ord=1), -1, False, float(ord))
    else:
        raise InvalidArgument(f"ord must be 'fro', 'nuc', or 1, 2 or inf of either sign, not {ord!r}")
    return norm[..., None, None] if keepdims else norm
