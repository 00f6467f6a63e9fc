"""Functions that are approximated: NumPy's when eager, inline polynomials when compiled."""

import math
from collections.abc import Callable

import numpy as np

from plait.base.dtypes import FLOAT, INEXACT, NUMERIC
from plait.base.expr import Expr, select
from plait.core.value import Value
from plait.primitives.approximations import error_function, exponential, floats, logarithm, power, trigonometric
from plait.primitives.arithmetic import scale, sqrt, unscale
from plait.primitives.casts import cast_expr
from plait.primitives.families import Elementwise, Pull, elementwise
from plait.primitives.logic import where

_ONE, _HALF = np.array(1.0), np.array(0.5, np.float32)  # NumPy is slow to take in a Python number


def _over(divisor: Callable[..., Value]) -> Pull:
    """The partial `1 / divisor`, which would overflow sooner than the quotient does."""
    return Pull(lambda t, *operands: unscale(t, divisor(*operands)))


def _complex_expm1(z: np.ndarray) -> np.ndarray:
    """NumPy's is accurate near zero, but gives NaN for most infinities."""
    return np.where(np.abs(z.real) < 1, np.expm1(z) + complex(0.0, -0.0), np.exp(z) - 1)


def _complex_log1p(z: np.ndarray) -> np.ndarray:
    """NumPy's rounds `1 + z` first, which loses a small real part."""
    result, a, b = np.asarray(np.log1p(z)), z.real.astype(np.float64), z.imag.astype(np.float64)
    np.copyto(result.real, 0.5 * np.log1p(a * (2 + a) + b * b), where=np.abs(z) < 0.5)
    return result


def _complex_tanh(z: np.ndarray) -> np.ndarray:
    """At an infinite real part, the Array API gives the zero the sign of the imaginary part, and C does not."""
    result = np.asarray(np.tanh(z))
    np.copysign(0, z.imag, out=result.imag, where=np.isinf(z.real))
    return result


exp = elementwise("exp", INEXACT, np.exp, exponential.exp, [lambda x, y: y], cost=14)
expm1 = elementwise(
    "expm1", INEXACT, np.expm1, exponential.expm1, [lambda x, y: exp(x)], cost=16, complex_kernel=_complex_expm1
)
log = elementwise("log", INEXACT, np.log, logarithm.log, [_over(lambda x, y: x)], cost=18)
log1p = elementwise(
    "log1p", INEXACT, np.log1p, logarithm.log1p, [_over(lambda x, y: 1 + x)], cost=32, complex_kernel=_complex_log1p
)
log2 = elementwise("log2", INEXACT, np.log2, logarithm.log2, [lambda x, y: math.log2(math.e) / x], cost=50)
log10 = elementwise("log10", INEXACT, np.log10, logarithm.log10, [lambda x, y: math.log10(math.e) / x], cost=50)


def _share(a: Value, b: Value) -> Value:
    """The part of exp(a) + exp(b) that is exp(a). Equal infinities have half each."""
    gap = a - b
    return sigmoid(where(a.eq(b) & gap.ne(gap), gap.like(0), gap))


logaddexp = elementwise(
    "logaddexp",
    FLOAT,
    np.logaddexp,
    logarithm.logaddexp,
    [lambda a, b, y: _share(a, b), lambda a, b, y: _share(b, a)],
    cost=50,
)


def _one_minus_square(x: Value) -> Value:
    """Factored near 1, where the value would cancel, but not near 0, where the factors' derivatives would."""
    if x.dtype.kind == "complex":
        return (1 - x) * (1 + x)
    return where(x * x < 0.5, 1 - x * x, (1 - x) * (1 + x))


def _root_of_one_plus_square(x: Value) -> Value:
    return sqrt(1 + x * x) if x.dtype.kind == "complex" else hypot(x, x.like(1))


sin: Elementwise = elementwise("sin", INEXACT, np.sin, trigonometric.sin, [lambda x, y: cos(x)], cost=16)
cos: Elementwise = elementwise("cos", INEXACT, np.cos, trigonometric.cos, [lambda x, y: -sin(x)], cost=16)
tan = elementwise("tan", INEXACT, np.tan, trigonometric.tan, [lambda x, y: 1 + y * y], cost=26)
asin = elementwise(
    "asin", INEXACT, np.arcsin, trigonometric.asin, [_over(lambda x, y: sqrt(_one_minus_square(x)))], cost=26
)
acos = elementwise(
    "acos", INEXACT, np.arccos, trigonometric.acos, [_over(lambda x, y: -sqrt(_one_minus_square(x)))], cost=30
)
atan = elementwise("atan", INEXACT, np.arctan, trigonometric.atan, [_over(lambda x, y: 1 + x * x)], cost=28)


def _over_squared_radius(side: Value, a: Value, b: Value) -> Value:
    radius = hypot(a, b)
    return side / radius / radius


atan2 = elementwise(
    "atan2",
    FLOAT,
    np.arctan2,
    trigonometric.atan2,
    [lambda a, b, y: _over_squared_radius(b, a, b), lambda a, b, y: _over_squared_radius(-a, a, b)],
    cost=34,
)
hypot: Elementwise = elementwise(
    "hypot", FLOAT, np.hypot, floats.hypot, [lambda a, b, y: unscale(a, y), lambda a, b, y: unscale(b, y)], cost=24
)

sinh: Elementwise = elementwise("sinh", INEXACT, np.sinh, exponential.sinh, [lambda x, y: cosh(x)], cost=26)
cosh: Elementwise = elementwise("cosh", INEXACT, np.cosh, exponential.cosh, [lambda x, y: sinh(x)], cost=36)
tanh: Elementwise = elementwise(
    "tanh", INEXACT, np.tanh, exponential.tanh, [lambda x, y: sech_squared(x)], cost=22, complex_kernel=_complex_tanh
)
asinh = elementwise(
    "asinh", INEXACT, np.arcsinh, logarithm.asinh, [_over(lambda x, y: _root_of_one_plus_square(x))], cost=50
)
acosh = elementwise(
    "acosh", INEXACT, np.arccosh, logarithm.acosh, [_over(lambda x, y: sqrt(x - 1) * sqrt(x + 1))], cost=46
)
atanh = elementwise("atanh", INEXACT, np.arctanh, logarithm.atanh, [_over(lambda x, y: _one_minus_square(x))], cost=44)


def _sech_squared(x: np.ndarray) -> np.ndarray:
    if x.itemsize == 4:  # in float64, `cosh` overflows only where the result would round to zero anyway
        return np.square(np.reciprocal(np.cosh(x.astype(np.float64)))).astype(np.float32)
    wide = x.astype(np.promote_types(x.dtype, np.float64))
    return np.where(np.isinf(cosh_x := np.cosh(wide)), 0, 1 / cosh_x / cosh_x).astype(x.dtype)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    if x.itemsize == 4:  # in float64, `exp` overflows only where the result would round to zero anyway
        return np.reciprocal(np.exp(np.negative(x).astype(np.float64)) + _ONE).astype(np.float32)
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


# The slope of tanh and of sigmoid. Written in terms of their results, it would cancel to nothing as they level off.
sech_squared: Elementwise = elementwise(
    "sech_squared", INEXACT, _sech_squared, exponential.sech_squared, [lambda x, y: -2 * tanh(x) * y], cost=30
)
sigmoid: Elementwise = elementwise(
    "sigmoid", FLOAT, _sigmoid, exponential.sigmoid, [lambda x, y: 0.25 * sech_squared(0.5 * x)], cost=24
)


def _one_by_one(function: Callable[[float], float]) -> Callable[[np.ndarray], np.ndarray]:
    """A kernel for a function that NumPy lacks. It is slow, so its op claims a high cost and is soon compiled."""
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _bell(x: Value, sign: int) -> Value:
    return exp(-(x * x)) * (sign * 2 / math.sqrt(math.pi))


erf = elementwise(
    "erf", FLOAT, _one_by_one(math.erf), error_function.erf, [lambda x, y: _bell(x, 1)], cost=24, kernel_cost=100
)
erfc = elementwise(
    "erfc", FLOAT, _one_by_one(math.erfc), error_function.erfc, [lambda x, y: _bell(x, -1)], cost=24, kernel_cost=100
)


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind == "i" and np.count_nonzero(is_negative := exponent < 0):  # NumPy refuses these
        whole = np.power(base, np.where(is_negative, exponent & 1, exponent))
        return np.where(is_negative & (np.abs(base) != 1), 0, whole)
    if base.dtype.kind == "f" and np.count_nonzero(is_root := exponent == _HALF):
        # NumPy may take sqrt, which differs at -0 and -inf.
        base = np.where(is_root & (base == -np.inf), np.inf, np.where(is_root, base + 0, base))
    return np.power(base, exponent)


pow_: Elementwise = elementwise(
    "pow",
    NUMERIC,
    _power,
    power.power,
    [lambda a, b, y: scale(b, pow_(a, b - 1)), lambda a, b, y: scale(y, log(where(a.eq(0), a.like(1), a)))],
    cost=80,
)


def _next_array(x: np.ndarray, toward: np.ndarray) -> np.ndarray:
    return np.where(x == toward, toward, np.nextafter(x, toward))  # NumPy's choice between zeros varies with the dtype


def _next_expr(x: Expr, toward: Expr) -> Expr:
    here, there = (cast_expr(each, each.dtype.widened) for each in (x, toward))
    bits = floats.signed_bits(x)
    from_zero = floats.signed_bits(toward) & bits.dtype.limits[0] | 1
    moved = select(here.eq(0), from_zero, select((here < there) ^ (here < 0), bits + 1, bits - 1)).bitcast(x.dtype)
    return select((here < there) | (here > there), moved, select(here.ne(here), x, toward))


# In float32, the step of a 16-bit float would be too small to survive rounding back.
nextafter = elementwise("nextafter", FLOAT, _next_array, _next_expr, [1, None], cost=10, widens=False)
