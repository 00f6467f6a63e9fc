"""Functions that act on each element, with broadcasting and promotion."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.array.composite import binary, composite, unary
from plait.array.convert import (
    Operand,
    aligned,
    as_tensor,
    asarray,
    broadcast_shapes,
    converted,
    inexact,
    located,
    paired,
    result_type,
)
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.core.value import PRIMITIVES
from plait.primitives import arithmetic, casts, complex_parts, logic, views
from plait.primitives.families import Elementwise


def _lifted(name: str, primitive: str | None = None, swap: bool = False) -> Callable[..., Tensor]:
    """The primitive on promoted and broadcast operands. Integers become floats if it takes only those."""

    def apply(*tensors: Tensor) -> Tensor:
        op = PRIMITIVES[primitive or name]
        assert isinstance(op, Elementwise)
        dtype = result_type(*tensors)
        values = aligned(tensors, dtype if "int" in op.kinds else inexact(dtype))
        return Tensor(op(*(values[::-1] if swap else values)))

    apply.__doc__ = f"The elementwise `{name}`, as in NumPy."
    return apply


def _unary(name: str) -> Callable[[Operand], Tensor]:
    return unary(_lifted(name), name)


def _binary(name: str, primitive: str | None = None, swap: bool = False) -> Callable[[Operand, Operand], Tensor]:
    lifted = _lifted(name, primitive, swap)

    def apply(x1: Tensor, x2: Tensor, /) -> Tensor:
        return lifted(x1, x2)

    apply.__doc__ = lifted.__doc__
    return binary(apply, name)


def _comparison(name: str, primitive: str | None = None, swap: bool = False) -> Callable[[Operand, Operand], Tensor]:
    op = _binary(name, primitive, swap)

    @functools.wraps(op)
    def compare(x1: Operand, x2: Operand, /) -> Tensor:
        try:
            return op(x1, x2)
        except InvalidArgument:  # an int that the dtype cannot hold is above, or below, every element
            x, number = (x1, x2) if type(x2) is int else (x2, x1)
            if type(number) is not int or not isinstance(x, Tensor) or x.dtype.kind not in dtypes.BITWISE:
                raise
        inside, beyond = astype(x, dtypes.bool_), 2 if number > 0 else -1
        return op(inside, beyond) if number is x2 else op(beyond, inside)

    return compare


add, subtract, multiply, divide = map(_binary, ["add", "subtract", "multiply", "divide"])
floor_divide, remainder, maximum, minimum = map(_binary, ["floor_divide", "remainder", "maximum", "minimum"])
atan2, copysign, hypot, logaddexp, nextafter = map(_binary, ["atan2", "copysign", "hypot", "logaddexp", "nextafter"])
equal, not_equal, less, less_equal = map(_comparison, ["equal", "not_equal", "less", "less_equal"])
greater, greater_equal = _comparison("greater", "less", True), _comparison("greater_equal", "less_equal", True)
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ["bitwise_and", "bitwise_or", "bitwise_xor"])
bitwise_left_shift, bitwise_right_shift = map(_binary, ["bitwise_left_shift", "bitwise_right_shift"])
negative, sqrt, bitwise_invert = map(_unary, ["negative", "sqrt", "bitwise_invert"])
exp, expm1, log, log1p, log2, log10 = map(_unary, ["exp", "expm1", "log", "log1p", "log2", "log10"])
sin, cos, tan, asin, acos, atan = map(_unary, ["sin", "cos", "tan", "asin", "acos", "atan"])
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"])
erf, erfc, sigmoid = map(_unary, ["erf", "erfc", "sigmoid"])
_power = _binary("pow")


def _unless_exact(name: str) -> Callable[[Operand], Tensor]:
    """An op that leaves integers as they are."""
    lifted = _lifted(name)

    def apply(x: Tensor) -> Tensor:
        if x.dtype.kind == "complex" and name == "round":
            return on_parts(lifted, x)
        return x if x.dtype.kind in dtypes.BITWISE else lifted(x)

    apply.__doc__ = lifted.__doc__
    return unary(apply, name)


floor, ceil, trunc, round = map(_unless_exact, ["floor", "ceil", "trunc", "round"])


@unary
def real(x: Tensor) -> Tensor:
    """The real part."""
    return Tensor(complex_parts.real(x._value))


@unary
def imag(x: Tensor) -> Tensor:
    """The imaginary part, which is zero unless `x` is complex."""
    return Tensor(complex_parts.imag(x._value) if x.dtype.kind == "complex" else x._value.like(0))


@unary
def conj(x: Tensor) -> Tensor:
    """The complex conjugate."""
    return Tensor(complex_parts.conj(x._value))


def on_parts(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`fn` of the real and of the imaginary part, if there is one."""
    if x.dtype.kind != "complex":
        return fn(x)
    return Tensor(complex_parts.from_parts(fn(real(x))._value, fn(imag(x))._value))


@unary
def abs(x: Tensor) -> Tensor:
    """The distance from zero."""
    if x.dtype.kind == "complex":
        return hypot(real(x), imag(x))
    return x if x.dtype.kind in ("bool", "uint") else Tensor(arithmetic.absolute(x._value))


@unary
def sign(x: Tensor) -> Tensor:
    """`x / abs(x)`, and zero for zero."""
    if x.dtype.kind != "complex":
        return Tensor(arithmetic.sign(x._value))
    unit = Tensor(arithmetic.stop_gradient(maximum(abs(real(x)), abs(imag(x)))._value))
    is_ordinary = (unit > 0) & (unit < np.inf)
    x = on_parts(lambda part: part / where(is_ordinary, unit, 1), x)  # `abs` alone may overflow or lose bits
    return where(x == 0, 0, on_parts(lambda part: part / abs(x), x))


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` to the power `x2`. An exponent written as a small whole number is done by multiplying."""
    if type(x2) in (int, float) and isinstance(x1, Tensor):
        if x2 in (2, 3, 4) and x1.dtype.kind in dtypes.NUMERIC:
            return _whole_power(x1, x2)
        if x2 == 0.5 and x1.dtype.kind == "float":
            return _half_power(x1)
    return _power(x1, x2)


@unary
def _half_power(x: Tensor) -> Tensor:
    return where(x == -np.inf, np.inf, sqrt(x + 0))  # at -inf and -0.0, a power differs from a root


@composite()
def _whole_power(x: Tensor, exponent: float) -> Tensor:
    dtype = result_type(x, exponent)
    x = astype(x, dtype.widened)
    squared = x * x
    return astype(squared if exponent == 2 else squared * (x if exponent == 3 else squared), dtype)


@unary
def positive(x: Tensor) -> Tensor:
    """The same values."""
    return x


@unary
def square(x: Tensor) -> Tensor:
    """`x * x`."""
    return x * x


@unary
def reciprocal(x: Tensor) -> Tensor:
    """`1 / x`."""
    return 1 / x


@unary
def isnan(x: Tensor) -> Tensor:
    """Where `x` is NaN."""
    return x != x


@unary
def isinf(x: Tensor) -> Tensor:
    """Where `x` is infinite."""
    return isinf(real(x)) | isinf(imag(x)) if x.dtype.kind == "complex" else abs(x) == np.inf


@unary
def isfinite(x: Tensor) -> Tensor:
    """Where `x` is neither infinite nor NaN."""
    return isfinite(real(x)) & isfinite(imag(x)) if x.dtype.kind == "complex" else abs(x) < np.inf


@unary
def signbit(x: Tensor) -> Tensor:
    """Where the sign bit is set, as it is for -0.0."""
    if x.dtype.kind != "float":
        return x < 0
    return Tensor(casts.bitcast(x._value, dtype=dtypes.sized("int", x.dtype.itemsize))) < 0


@unary
def logical_not(x: Tensor) -> Tensor:
    """Where `x` is false or zero."""
    return ~astype(x, dtypes.bool_)


def _logical(name: str, bitwise: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Operand, Operand], Tensor]:
    def apply(x1: Tensor, x2: Tensor) -> Tensor:
        """The elementwise logical op. Whatever is not zero is true."""
        return bitwise(astype(x1, dtypes.bool_), astype(x2, dtypes.bool_))

    return binary(apply, name)


logical_and, logical_or = _logical("logical_and", bitwise_and), _logical("logical_or", bitwise_or)
logical_xor = _logical("logical_xor", bitwise_xor)


_as_dtype = located(dtypes.as_dtype)


def astype(x: Operand, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` in another dtype. Floats saturate into integers, with NaN as 0; integers wrap."""
    x, dtype = as_tensor(x), dtype if type(dtype) is DType else _as_dtype(dtype)
    if device is not None:
        x = asarray(x, device=device)
    if x.dtype is dtype:
        return Tensor(x._value) if copy else x
    return _CASTS[dtype](x)


def _cast_to(dtype: DType) -> Callable[[Operand], Tensor]:
    return unary(lambda x: Tensor(converted(x._value, dtype)), "astype")


_CASTS = {dtype: _cast_to(dtype) for dtype in dtypes.BY_NAME.values()}


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where the condition holds and `x2` elsewhere. The branch not taken cannot make a gradient NaN."""
    return _where(condition, *((x1, x2) if type(x1) is Tensor is type(x2) else paired(x1, x2)))


@composite(3)
def _where(condition: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    shape, dtype = broadcast_shapes(condition.shape, x1.shape, x2.shape), result_type(x1, x2)
    pairs = (condition, dtypes.bool_), (x1, dtype), (x2, dtype)
    return Tensor(logic.where(*[views.spread(casts.as_dtype(x._value, wanted), shape) for x, wanted in pairs]))


def clip(x: Operand, /, min: Operand = None, max: Operand = None) -> Tensor:
    """`x` held between the bounds that are given."""
    x = as_tensor(x)
    if x.dtype.kind in dtypes.INTEGER:  # a bound beyond the dtype's range holds nothing back
        min = None if type(min) is int and min < x.dtype.limits[0] else min
        max = None if type(max) is int and max > x.dtype.limits[1] else max
    return _clip(x, None if min is None else paired(x, min)[1], None if max is None else paired(x, max)[1])


@composite()
def _clip(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)
