"""exp and the functions built on it. Each writes x as k log(2) + r, and approximates exp(r)."""

import math

from plait.base.dtypes import DType
from plait.base.expr import Expr, fma, rarely, scaled, select
from plait.primitives.approximations.coefficients import EXP, EXPM1
from plait.primitives.approximations.floats import (
    LN2,
    Pair,
    at_least,
    at_most,
    copysign,
    exact_sum,
    exponent_bias,
    fraction_bits,
    polynomial,
    rounder,
    signed_bits,
    split,
)


def _normal_limit(dtype: DType) -> int:
    """Up to this |x|, exp(x) is a normal number with a factor of two to spare."""
    return int((exponent_bias(dtype) - 2) * LN2[0])


def _zero_limit(dtype: DType) -> int:
    """Past this |x|, exp(x) is zero or infinite."""
    return math.ceil((exponent_bias(dtype) + fraction_bits(dtype)) * LN2[0])


def _reduce(x: Expr, stretch: float = 1, bias: int = 0) -> tuple[Expr, Expr]:
    """An integer with k + bias in its low bits, and r, where stretch * x = k log(2) + stretch * r."""
    offset = rounder(x.dtype) + bias
    rounded = fma(x, stretch / LN2[0], offset)
    for part in split(LN2, x.dtype):
        x = fma(rounded - offset, -part / stretch, x)
    return signed_bits(rounded), x


def _scale_normal(y: Expr, k: Expr) -> Expr:
    """y 2^k, if that is a normal number. In integers, so that lanes which hold nonsense meet no slow subnormals."""
    return (signed_bits(y) + (k << fraction_bits(y.dtype))).bitcast(y.dtype)


def _scale(y: Expr, k: Expr) -> Expr:
    """y 2^k for y near 1, rounded once if it is subnormal."""
    half = k >> 1
    return _scale_normal(y, half) * _scale_normal(y.like(1), k - half)


def exp(x: Expr) -> Expr:
    k, r = _reduce(x)
    y = fma(polynomial(r, EXP), r, 1)
    vanishes = x < -_zero_limit(x.dtype)
    is_ordinary = abs(x) <= _normal_limit(x.dtype)
    extreme = select(x < _zero_limit(x.dtype), _scale(y, k), x + math.inf)
    by_cases = rarely(~(is_ordinary | vanishes), extreme, select(vanishes, 0, _scale_normal(y, k)))
    # For a huge x, r is nonsense. Without the top bit of its exponent it is within 2 of 0, where P stays positive.
    r = (signed_bits(r) & ~(1 << x.dtype.bits - 2)).bitcast(x.dtype)
    return scaled(fma(polynomial(r, EXP), r, 1), k.bitcast(x.dtype) - rounder(x.dtype), by_cases)


def exp_times(x: Pair, factor: Expr | None = None, doublings: int = 0) -> Expr:
    """exp(x) * factor * 2^doublings, for a factor not far below 1. Without one, an exact result comes out exactly."""
    dtype, limit = x[0].dtype, _zero_limit(x[0].dtype) + 2
    is_inside = abs(x[0]) < limit
    high, low = select(is_inside, x[0], 0), select(is_inside, x[1], 0)
    rounded = fma(high, 1 / LN2[0], rounder(dtype))
    k, (ln2, ln2_error) = rounded - rounder(dtype), split(LN2, dtype)
    r, r_error = exact_sum(fma(k, -ln2, high), fma(k, -ln2_error, low))
    y, y_error = exact_sum(r.like(1), r)
    rest = fma(r * polynomial(r, EXPM1), r, fma(r_error, y, y_error))
    y = y + rest if factor is None else fma(y, factor, rest * factor)
    return select(is_inside, _scale(y, signed_bits(rounded) + doublings), select(x[0] < 0, 0, x[0] + math.inf))


def _expm1(x: Expr, stretch: float = 1) -> Expr:
    """expm1(stretch * x) / stretch, where the exponential is a normal number."""
    k, r = _reduce(x, stretch, exponent_bias(x.dtype))
    power = (k << fraction_bits(x.dtype)).bitcast(x.dtype)
    return fma(fma(r * polynomial(r, EXPM1, stretch), r, r), power, fma(power, 1 / stretch, -1 / stretch))


def expm1(x: Expr) -> Expr:
    limit = _normal_limit(x.dtype)
    return rarely(x > limit, exp(x), copysign(_expm1(at_least(x, -limit // 2)), x))


def _half_exp(x: Expr) -> Expr:
    return exp_times((x, x.like(0)), doublings=-1)


def sinh(x: Expr) -> Expr:
    a = abs(x)
    grown = _expm1(a)
    return copysign(rarely(a > _normal_limit(x.dtype), _half_exp(a), (grown + grown / (grown + 1)) * 0.5), x)


def cosh(x: Expr) -> Expr:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _tanh_parts(x: Expr) -> tuple[Expr, Expr]:
    """tanh(|x|), and the reciprocal of what it lacks of 1."""
    grown = _expm1(at_most(abs(x), _normal_limit(x.dtype) / 2), stretch=2)
    return grown / (grown + 1), grown + 1


def tanh(x: Expr) -> Expr:
    return copysign(_tanh_parts(x)[0], x)


def sech_squared(x: Expr) -> Expr:
    """(1 + tanh) (1 - tanh), so that beside tanh it costs one more division."""
    a, (y, reciprocal) = abs(x), _tanh_parts(x)
    vanishes = a > _zero_limit(x.dtype) / 2 + 1
    is_tiny = (a > _normal_limit(x.dtype) / 2) & ~vanishes
    return rarely(is_tiny, exp_times((a * -2, a.like(0)), doublings=2), select(vanishes, 0, (1 + y) / reciprocal))


def sigmoid(x: Expr) -> Expr:
    small = exp(-abs(x))
    return select(x < 0, small, 1) / (1 + small)
