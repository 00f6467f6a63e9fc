"""Conversions between dtypes. Floats saturate into integers, with NaN as 0; integers wrap."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.base.expr import Expr, select
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.core.value import Value
from plait.primitives.approximations import halves
from plait.primitives.families import Formula


def _saturate(x: np.ndarray, dtype: DType) -> np.ndarray:
    low, high = dtype.limits
    if x.itemsize == 2:
        x = x.astype(np.float32)
    fits = (x >= float(low)) & (x < float(high + 1))
    if np.count_nonzero(fits) == x.size:
        return x.astype(dtype.dtype)
    result = np.where(fits, x, 0).astype(dtype.dtype)
    np.copyto(result, low, where=x < float(low))
    np.copyto(result, high, where=x >= float(high + 1))
    return result


def _float32_rounded_to_odd(x: np.ndarray) -> np.ndarray:
    """The neighbour whose last bit is set, unless `x` is exact. Rounding that again is as good as rounding `x` once."""
    if x.dtype.kind != "f" and x.itemsize == 8:  # the same trick first, for integers too wide for float64
        x = np.where(np.abs(x.astype(np.float64)) < 2.0**53, x, (x | (x & 0x7FF) + 0x7FF) >> 11 << 11)
    exact = x.astype(np.float64)
    nearest = exact.astype(np.float32)
    truncated = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact))
    return np.asarray(truncated | (nearest != exact)).view(np.float32)


@cache
def _caster(source: DType, dtype: DType) -> Callable[[np.ndarray], np.ndarray]:
    wanted = dtype.dtype
    if source.kind == "complex" and dtype.kind in dtypes.REAL:
        return lambda x: x.real if x.real.dtype == wanted else cast_array(x.real, dtype)
    if source.kind == "float" and dtype.kind in dtypes.INTEGER:
        return lambda x: _saturate(x, dtype)
    if dtype is dtypes.bfloat16 and source.itemsize >= 4 and source is not dtypes.float32:
        # ml_dtypes goes by way of the nearest float32, and so rounds twice.
        return lambda x: _float32_rounded_to_odd(x).astype(wanted)
    return lambda x: x.astype(wanted)


def cast_array(x: np.ndarray, dtype: DType) -> np.ndarray:
    return _caster(dtypes.from_numpy(x.dtype), dtype)(x)


def _convert(x: Expr, dtype: DType) -> Expr:
    if x.dtype.is_half:
        x = halves.widen(x)
    if dtype.is_half:
        return halves.narrow(x, dtype)
    if dtype is dtypes.bool_:
        return x.ne(0)
    if x.dtype.kind != "float" or dtype.kind == "float":
        return x.convert(dtype)
    low, high = dtype.limits
    inside = select((x >= float(low)) & (x < float(high + 1)), x, 0).convert(dtype)
    return select(x < float(low), low, select(x >= float(high + 1), high, inside))


@cache
def _formula(dtype: DType) -> Formula:
    return Formula(f"to_{dtype}", 1, lambda x: _convert(x, dtype))


def cast_expr(x: Expr, dtype: DType) -> Expr:
    return x if x.dtype is dtype else _formula(dtype).on([x], dtype)


def _infer_cast(x: Spec, dtype: DType) -> Spec:
    if x.dtype is not dtype and dtypes.string in (x.dtype, dtype):
        raise InvalidArgument(f"{x.dtype} cannot be converted to {dtype}")
    return x.with_dtype(dtype)


cast: Op = register(
    Op(
        "cast",
        _infer_cast,
        kernel=cast_array,
        bind=lambda x, dtype: _caster(x.dtype, dtype),
        jvp=lambda tangents, inputs, output, dtype: cast(tangents[0], dtype=dtype),
        vjp=lambda cotangent, inputs, output, wanted, dtype: [cast(cotangent, dtype=inputs[0].dtype)],
        batch=lambda inputs, batched, size, dtype: cast(inputs[0], dtype=dtype),
        element=lambda index, x, dtype: cast_expr(x(index), dtype),
        is_elementwise=True,
    )
)


def _infer_bitcast(x: Spec, dtype: DType) -> Spec:
    if x.dtype.itemsize != dtype.itemsize or not {x.dtype.kind, dtype.kind} <= dtypes.REAL:
        raise InvalidArgument(f"the bits of {x.dtype} cannot be read as {dtype}")
    return x.with_dtype(dtype)


def _view(x: Any, dtype: DType) -> Any:
    return x.view(dtype.dtype)


bitcast: Op = register(
    Op(
        "bitcast",
        _infer_bitcast,
        kernel=_view,
        jvp=lambda tangents, inputs, output, dtype: None,
        vjp=lambda cotangent, inputs, output, wanted, dtype: [None],
        batch=lambda inputs, batched, size, dtype: bitcast(inputs[0], dtype=dtype),
        element=lambda index, x, dtype: x(index).bitcast(dtype),
        is_elementwise=True,
    )
)


def as_dtype(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else cast(x, dtype=dtype)
