"""Functions that act on each element, with broadcasting and promotion.

A new one needs only this file: `name = _unary(elementwise(...))`, and its place in `__all__`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.array.arguments import at_call, located
from plait.array.composite import binary, composite, unary
from plait.array.convert import Operand, as_tensor, asarray, converted, paired
from plait.array.promotion import aligned, broadcast_shapes, inexact, result_type
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import Error, InvalidArgument
from plait.primitives import arithmetic, casts, complex_parts, division, logic, transcendental, views
from plait.primitives.families import Elementwise

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "conj",
    "copysign", "cos", "cosh", "divide", "equal", "erf", "erfc", "exp", "expm1", "floor", "floor_divide", "greater",
    "greater_equal", "hypot", "imag", "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2",
    "log10", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply",
    "negative", "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round", "sigmoid",
    "sign", "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip


def _applied(op: Elementwise, *tensors: Tensor) -> Tensor:
    """The primitive on promoted and broadcast operands. Integers become floats if it takes only those."""
    dtype = result_type(*tensors)
    return Tensor(op(*aligned(tensors, dtype if "int" in op.kinds else inexact(dtype))))


def _unary(op: Elementwise) -> Callable[[Operand], Tensor]:
    def apply(x: Tensor, /) -> Tensor:
        return _applied(op, x)

    apply.__doc__ = f"The elementwise `{op.name}`, as in NumPy."
    return unary(apply, op.name)


def _binary(op: Elementwise, mirrored_as: str | None = None) -> Callable[[Operand, Operand], Tensor]:
    def apply(x1: Tensor, x2: Tensor, /) -> Tensor:
        return _applied(op, x2, x1) if mirrored_as else _applied(op, x1, x2)

    apply.__doc__ = f"The elementwise `{mirrored_as or op.name}`, as in NumPy."
    return binary(apply, mirrored_as or op.name)


def _comparison(primitive: Elementwise, mirrored_as: str | None = None) -> Callable[[Operand, Operand], Tensor]:
    op = _binary(primitive, mirrored_as)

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


def _rounding(op: Elementwise) -> Callable[[Operand], Tensor]:
    def apply(x: Tensor, /) -> Tensor:
        if x.dtype.kind == "complex" and op is arithmetic.round_even:
            return on_parts(functools.partial(_applied, op), x)
        return x if x.dtype.kind in dtypes.BITWISE else _applied(op, x)

    apply.__doc__ = f"The elementwise `{op.name}`, as in NumPy."
    return unary(apply, op.name)


add, subtract = _binary(arithmetic.add), _binary(arithmetic.subtract)
multiply, divide = _binary(arithmetic.multiply), _binary(arithmetic.divide)
maximum, minimum = _binary(arithmetic.maximum), _binary(arithmetic.minimum)
copysign = _binary(arithmetic.copysign)
negative, sqrt = _unary(arithmetic.negative), _unary(arithmetic.sqrt)
floor, ceil = _rounding(arithmetic.floor), _rounding(arithmetic.ceil)
trunc, round = _rounding(arithmetic.trunc), _rounding(arithmetic.round_even)
floor_divide, remainder = _binary(division.floor_divide), _binary(division.remainder)

equal, not_equal = _comparison(logic.equal), _comparison(logic.not_equal)
less, less_equal = _comparison(logic.less), _comparison(logic.less_equal)
greater, greater_equal = _comparison(logic.less, "greater"), _comparison(logic.less_equal, "greater_equal")
bitwise_and, bitwise_or = _binary(logic.bitwise_and), _binary(logic.bitwise_or)
bitwise_xor = _binary(logic.bitwise_xor)
bitwise_left_shift, bitwise_right_shift = _binary(logic.bitwise_left_shift), _binary(logic.bitwise_right_shift)
bitwise_invert = _unary(logic.bitwise_invert)

exp, expm1, sigmoid = _unary(transcendental.exp), _unary(transcendental.expm1), _unary(transcendental.sigmoid)
log, log1p = _unary(transcendental.log), _unary(transcendental.log1p)
log2, log10 = _unary(transcendental.log2), _unary(transcendental.log10)
sin, cos, tan = _unary(transcendental.sin), _unary(transcendental.cos), _unary(transcendental.tan)
asin, acos, atan = _unary(transcendental.asin), _unary(transcendental.acos), _unary(transcendental.atan)
sinh, cosh, tanh = _unary(transcendental.sinh), _unary(transcendental.cosh), _unary(transcendental.tanh)
asinh, acosh, atanh = _unary(transcendental.asinh), _unary(transcendental.acosh), _unary(transcendental.atanh)
erf, erfc = _unary(transcendental.erf), _unary(transcendental.erfc)
atan2, hypot = _binary(transcendental.atan2), _binary(transcendental.hypot)
logaddexp, nextafter = _binary(transcendental.logaddexp), _binary(transcendental.nextafter)
_power = _binary(transcendental.pow_)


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
    try:
        return _where(condition, *((x1, x2) if type(x1) is Tensor is type(x2) else paired(x1, x2)))
    except Error as error:
        raise at_call(error, "where", (condition, x1, x2)) from None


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
    try:
        return _clip(x, None if min is None else paired(x, min)[1], None if max is None else paired(x, max)[1])
    except Error as error:
        raise at_call(error, "clip", (x, min, max)) from None


@composite()
def _clip(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)
