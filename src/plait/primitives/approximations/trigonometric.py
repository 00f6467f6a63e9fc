"""sin, cos, tan and their inverses."""

import math
from collections.abc import Callable

from plait.base.expr import Expr, fma, rarely, select
from plait.primitives.approximations.coefficients import ASIN, ATAN, SIN, TAN
from plait.primitives.approximations.floats import (
    HALF_PI,
    at_least,
    at_most,
    copysign,
    odd_series,
    rounder,
    signed_bits,
    split,
    sqrt,
    unsigned_bits,
)
from plait.primitives.approximations.huge_angles import reduce_huge

_HUGE = {32: 2.0**17, 64: 2.0**30}


def _reduced(a: Expr, quarters: int, centred: bool, finish: Callable[[Expr, Expr], Expr]) -> Expr:
    """`finish(r, k)`, where a >= 0 is k steps of `quarters` right angles, half a step more if `centred`, and r.

    Only the last bit of the unsigned integer k means anything.
    """
    offset, per_radian = rounder(a.dtype), 1 / (quarters * HALF_PI[0])
    rounded = fma(a, per_radian, -0.5) + offset if centred else fma(a, per_radian, offset)
    steps = rounded - offset + 0.5 if centred else rounded - offset
    r = a
    for part in split(HALF_PI, a.dtype, 3):
        r = fma(steps, -quarters * part, r)
    slow = select(a < math.inf, finish(*reduce_huge(a, quarters, centred)), math.nan)
    return rarely(a > _HUGE[a.dtype.bits], slow, finish(r, unsigned_bits(rounded)))


def _negate_if_odd(r: Expr, k: Expr) -> Expr:
    return (unsigned_bits(r) ^ (k << r.dtype.bits - 1)).bitcast(r.dtype)


def _times_sign(y: Expr, x: Expr) -> Expr:
    return (signed_bits(y) ^ (signed_bits(x) & signed_bits(x.like(-0.0)))).bitcast(y.dtype)


def _sine(r: Expr) -> Expr:
    return at_least(at_most(odd_series(r, r * r, SIN), 1), -1)  # rounding must not put acos(cos(x)) out of its domain


def sin(x: Expr) -> Expr:
    return _times_sign(_sine(_reduced(abs(x), 2, False, _negate_if_odd)), x)


def cos(x: Expr) -> Expr:
    return _sine(_reduced(abs(x), 2, True, lambda r, k: _negate_if_odd(-r, k)))


def tan(x: Expr) -> Expr:
    def finish(r: Expr, k: Expr) -> Expr:
        y = odd_series(r, r * r, TAN)
        return select((k & 1).eq(0), y, -1 / y)

    return _times_sign(_reduced(abs(x), 1, False, finish), x)


def _complement(quarters: int, angle: Expr) -> Expr:
    """That many right angles, less `angle`."""
    high, low = split(HALF_PI, angle.dtype)
    return quarters * high - (angle - quarters * low)


def _arcsine(a: Expr) -> Expr:
    """asin(a) up to a = 1/2, and past that acos(a) / 2, which is the arcsine of something smaller."""
    square = select(a > 0.5, fma(a, -0.5, 0.5), a * a)
    return odd_series(select(a > 0.5, sqrt(square), a), square, ASIN)


def asin(x: Expr) -> Expr:
    angle = _arcsine(abs(x))
    return copysign(select(abs(x) > 0.5, _complement(1, angle + angle), angle), x)


def acos(x: Expr) -> Expr:
    angle = _arcsine(abs(x))
    steep = select(x < 0, _complement(2, angle + angle), angle + angle)
    return select(abs(x) > 0.5, steep, _complement(1, copysign(angle, x)))


def _first_quadrant(rise: Expr, run: Expr) -> Expr:
    is_steep = rise > run
    slope = select(is_steep, run, rise) / select(is_steep, rise, run)
    slope = select(rise.eq(run), select(rise.eq(0), rise, 1), slope)  # two zeros or two infinities have no ratio
    angle = odd_series(slope, slope * slope, ATAN)
    return select(is_steep, _complement(1, angle), angle)


def atan(x: Expr) -> Expr:
    return copysign(_first_quadrant(abs(x), x.like(1)), x)


def atan2(y: Expr, x: Expr) -> Expr:
    angle = _first_quadrant(abs(y), abs(x))
    return copysign(select(signed_bits(x) < 0, _complement(2, angle), angle), y)
