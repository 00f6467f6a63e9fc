"""Functions that make tensors."""

import math
from typing import Any

from plait.array.composite import composite
from plait.array.convert import (
    SCALARS,
    Operand,
    as_shape,
    as_tensor,
    asarray,
    default_dtype,
    python_scalar,
    result_type,
    scalar_kind,
)
from plait.array.elementwise import astype, where
from plait.array.manipulation import broadcast_to
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.base.dims import Poly
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.core import context, dispatch
from plait.core.op import Op
from plait.primitives import creation


def _make(op: Op, device: Any, **attrs: Any) -> Tensor:
    if device is None:
        return Tensor(op(**attrs))
    with context.device(device):
        return Tensor(op(**attrs))


def _dtype(dtype: Any, kind: dtypes.Kind = "float") -> DType:
    return default_dtype(kind) if dtype is None else dtypes.as_dtype(dtype)


def full(shape: Any, fill_value: Operand, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor with `fill_value` in every element."""
    if not isinstance(fill_value, SCALARS):
        return broadcast_to(asarray(fill_value, dtype=dtype, device=device), as_shape(shape))
    dtype = _dtype(dtype, scalar_kind(fill_value))
    return _make(creation.full, device, fill=python_scalar(fill_value), shape=as_shape(shape), dtype=dtype)


def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, b"" if _dtype(dtype) is dtypes.string else 0, dtype=_dtype(dtype), device=device)


def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype=_dtype(dtype), device=device)


def full_like(x: Operand, /, fill_value: Operand, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor like `x` with `fill_value` in every element."""
    value = as_tensor(x)._value
    device = dispatch.place([value]) if device is None else device
    return full(value.shape, fill_value, dtype=value.dtype if dtype is None else dtype, device=device)


def zeros_like(x: Operand, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Operand, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Ones with the shape, dtype and device of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


empty, empty_like = zeros, zeros_like  # nothing in Plait is undefined


def positions(shape: Any, axis: int, like: Tensor | None = None, device: Any = None) -> Tensor:
    """Each element's index along `axis`."""
    device = device if like is None else dispatch.place([like._value])
    return _make(creation.iota, device, shape=as_shape(shape), axis=axis)


def arange(start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Evenly spaced values from `start` up to, but not including, `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = (x.item() if isinstance(x, Tensor) else python_scalar(x) for x in (start, stop, step))
    if not isinstance(step, Poly) and step == 0:
        raise InvalidArgument("the step must not be 0").at("arange")
    dtype = result_type(start, stop, step) if dtype is None else dtypes.as_dtype(dtype)
    if any(isinstance(x, float) for x in (start, stop, step)):
        if not math.isfinite(count := (stop - start) / step):
            raise InvalidArgument("the bounds and the step must be finite").at("arange")
        steps = astype(positions(max(0, math.ceil(count)), 0, device=device), dtypes.float64)
    else:
        steps = positions(dims.greatest(-((start - stop) // step), 0), 0, device=device)
        if dtype is dtypes.uint64:
            steps, step = astype(steps, dtype), step % (1 << 64)
    return astype(steps if (start, step) == (0, 1) else steps * step + start, dtype)


def eye(n_rows: Any, n_cols: Any = None, /, *, k: int = 0, dtype: Any = None, device: Any = None) -> Tensor:
    """Ones on the `k`th diagonal and zeros elsewhere."""
    shape = (n_rows, n_rows if n_cols is None else n_cols)
    return astype(positions(shape, 1, device=device) - positions(shape, 0, device=device) == k, _dtype(dtype))


def _diagonal_number(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise InvalidArgument("a triangle needs at least two axes")
    return positions(x.shape[-2:], 1, x) - positions(x.shape[-2:], 0, x)


@composite()
def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """`x` with zeros above the `k`th diagonal."""
    return where(_diagonal_number(x) <= k, x, zeros_like(x))


@composite()
def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """`x` with zeros below the `k`th diagonal."""
    return where(_diagonal_number(x) >= k, x, zeros_like(x))
