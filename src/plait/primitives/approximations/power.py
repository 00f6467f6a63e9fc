"""Powers of floats and of integers."""

import math

from plait.base.expr import Expr, fma, rarely, select
from plait.primitives.approximations.exponential import exp_times
from plait.primitives.approximations.floats import copysign, exact_product
from plait.primitives.approximations.logarithm import precise_log, with_limits

_USUAL_EXPONENT_BITS = 6


def _is_whole(x: Expr) -> Expr:
    return x.apply("trunc").eq(x)


def float_power(base: Expr, exponent: Expr) -> Expr:
    a = abs(base)
    high, low = precise_log(a)
    product, error = exact_product(with_limits(a, high), exponent)
    magnitude = exp_times((product, fma(low, exponent, error)))
    magnitude = select(a.eq(1) | exponent.eq(0), 1, magnitude)
    is_odd = _is_whole(exponent) & ~_is_whole(exponent * 0.5)
    is_complex = (base < 0) & (base > -math.inf) & ~_is_whole(exponent)
    return select(is_complex, math.nan, select(is_odd, copysign(magnitude, base), magnitude))


def integer_power(base: Expr, exponent: Expr) -> Expr:
    def by_squaring(bits: int) -> Expr:
        result, square = base.like(1), base
        for bit in range(bits):
            result, square = select((exponent & 1 << bit).ne(0), result * square, result), square * square
        return result

    widest = base.dtype.limits[1].bit_length()
    result = rarely(exponent >= 1 << _USUAL_EXPONENT_BITS, by_squaring(widest), by_squaring(_USUAL_EXPONENT_BITS))
    if base.dtype.kind == "uint":
        return result
    # For 1 and -1 only the last bit of the exponent matters. Any other reciprocal truncates to 0.
    return select((exponent < 0) & base.ne(1) & base.ne(-1), 0, result)


def power(base: Expr, exponent: Expr) -> Expr:
    return (float_power if base.dtype.kind == "float" else integer_power)(base, exponent)
