"""log and the functions built on it. Each writes x as 2^e (1 + f), with 1 + f within a factor of sqrt(2) of 1."""

import math
from collections.abc import Callable, Sequence

from plait.base.expr import Expr, fma, rarely, select
from plait.primitives.approximations.coefficients import ATANH, LOG
from plait.primitives.approximations.exponential import exp
from plait.primitives.approximations.floats import (
    LN2,
    Pair,
    copysign,
    exact_product,
    exact_sum,
    fraction_bits,
    least_normal,
    polynomial,
    signed_bits,
    sqrt,
    times_constant,
)


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """e and f, for a positive normal number."""
    width, start = fraction_bits(x.dtype), signed_bits(x.like(math.sqrt(0.5)))
    moved = signed_bits(x) - start
    return (moved >> width).convert(x.dtype), ((moved & (1 << width) - 1) + start).bitcast(x.dtype) - 1


def _reduce_any(x: Expr) -> tuple[Expr, Expr]:
    """e and f, for a positive finite number."""
    width, is_subnormal = fraction_bits(x.dtype), x < least_normal(x.dtype)
    e, f = _reduce(select(is_subnormal, x * 2.0**width, x))
    return select(is_subnormal, e - width, e), f


def _combine(e: Expr, f: Expr) -> Expr:
    return fma(e, LN2[0], fma(f * polynomial(f, LOG), f, f))


def with_limits(x: Expr, logarithm: Expr) -> Expr:
    """A logarithm of `x` that is right for positive finite numbers, made right for all."""
    return select(x > 0, select(x < math.inf, logarithm, x), select(x.eq(0), -math.inf, x.like(math.nan)))


def log(x: Expr) -> Expr:
    is_ordinary = (x >= least_normal(x.dtype)) & (x < math.inf)
    return rarely(~is_ordinary, with_limits(x, _combine(*_reduce_any(x))), _combine(*_reduce(x)))


def log1p(x: Expr) -> Expr:
    total, error = exact_sum(x.like(1), x)
    e, f = _reduce(total)
    y = fma(e, LN2[0], f + fma(f * polynomial(f, LOG), f, error / total))
    return with_limits(total, copysign(y, x))


def precise_log(x: Expr) -> Pair:
    """The logarithm of a positive finite number with ten or so bits to spare, as 2 atanh(f / (2 + f))."""
    e, f = _reduce_any(x)
    divisor, divisor_error = exact_sum(f.like(2), f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    s_error = fma(-s, divisor_error, fma(-s, divisor, f)) * reciprocal
    square, square_error = exact_product(s, s)
    cube, cube_error = exact_product(square, s)
    term, term_error = times_constant((cube, fma(square_error, s, cube_error)), (2 / 3, 2**-53 / 3))
    series, series_error = exact_sum(s + s, term)
    whole, whole_error = times_constant((e, e.like(0)), LN2)
    total, total_error = exact_sum(whole, series)
    errors = fma(s_error, fma(square, fma(square, 2, 2), 2), term_error) + series_error + (whole_error + total_error)
    return exact_sum(total, fma(cube * square, polynomial(square, ATANH), errors))


def _in_base(log_of_e: Sequence[float]) -> Callable[[Expr], Expr]:
    """A logarithm that is exact at the powers of its base."""

    def loop(x: Expr) -> Expr:
        high, low = times_constant(precise_log(x), log_of_e)
        return with_limits(x, high + low)

    return loop


log2 = _in_base((1.4426950408889634, 2.0355273740931033e-17))
log10 = _in_base((0.4342944819032518, 1.098319650216765e-17))


def logaddexp(a: Expr, b: Expr) -> Expr:
    gap = select(a.eq(b), 0, abs(a - b))  # equal infinities have no difference
    return select(a > b, a, b) + log1p(exp(-gap))


def _log1p_or_doubled(x: Expr, usual: Expr) -> Expr:
    """log1p(usual), or log(2 x) where x is so large that its square might overflow and 1 is nothing beside it."""
    is_large = x > 2.0 ** fraction_bits(x.dtype)
    return log1p(select(is_large, x, usual)) + select(is_large, LN2[0], x.like(0))


def asinh(x: Expr) -> Expr:
    a = abs(x)
    return copysign(_log1p_or_doubled(a, fma(a, a / (1 + sqrt(fma(a, a, 1))), a)), x)


def acosh(x: Expr) -> Expr:
    excess = x - 1
    return select(x < 1, math.nan, _log1p_or_doubled(x, excess + sqrt(fma(excess, excess, excess + excess))))


def atanh(x: Expr) -> Expr:
    a = abs(x)
    return copysign(select(a > 1, math.nan, log1p(fma(a + a, a / (1 - a), a + a)) * 0.5), x)
