"""Reduction of angles so large that it takes hundreds of bits of pi: Payne and Hanek's method, in 64-bit integers."""

from functools import cache

from plait.base.dtypes import float64, int64, uint64
from plait.base.expr import Expr, fma, select
from plait.primitives.approximations.floats import HALF_PI, exact_sum, exponent_bias, times_constant, unsigned_bits

_POINT = 1280  # bits kept after the binary point of 1 / pi
_WORD = (1 << 64) - 1


@cache
def _reciprocal_of_pi() -> int:
    """2^_POINT / pi, by Machin's formula."""
    one = 1 << _POINT + 32

    def arccot(n: int) -> int:
        return sum((-1) ** i * (one // ((2 * i + 1) * n ** (2 * i + 1))) for i in range(_POINT // 4))

    return (one << _POINT) // (16 * arccot(5) - 4 * arccot(239))


def _high_product(a: Expr, b: Expr) -> Expr:
    """The upper 64 bits of a product."""
    low = (1 << 32) - 1
    middle = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    return (a >> 32) * (b >> 32) + (middle >> 32) + ((a & low) * (b >> 32) + (middle & low) >> 32)


def _window(exponent: Expr, greatest: int, quarters: int) -> list[Expr]:
    """Three words of the steps in 2^(exponent - 52) radians, from the units bit down. Higher bits are whole periods."""

    def word(position: int) -> int:
        return _reciprocal_of_pi() * 2 // quarters >> _POINT - 64 * position - 11 & _WORD

    words = [exponent.like(word(i)) for i in range(4)]
    for start in range(1, greatest // 64 + 1):
        words = [select(exponent >= 64 * start, word(start + i), words[i]) for i in range(4)]
    shift = exponent & 63
    return [(words[i] << shift) | (words[i + 1] >> 1 >> 63 - shift) for i in range(3)]


def reduce_huge(a: Expr, quarters: int, centred: bool) -> tuple[Expr, Expr]:
    """r and the last bit of k, where a >= 1 is k steps of `quarters` right angles, half more if `centred`, and r."""
    bits = a.convert(float64).bitcast(uint64)
    mantissa = bits & (1 << 52) - 1 | 1 << 52
    first, second, third = _window((bits >> 52) - 1023, exponent_bias(a.dtype), quarters)
    # The steps, modulo 2, in 128 bits of fixed point.
    carried = _high_product(mantissa, third)
    low = mantissa * second + carried
    high = mantissa * first + _high_product(mantissa, second) + (low < carried).convert(uint64)
    if centred:
        high = high - (1 << 62)
    k = high + (1 << 62) >> 63
    # What is left of a step, in three pieces that each convert exactly.
    top = ((high << 1).bitcast(int64) >> 11).convert(float64) * 2.0**-53
    middle = ((high & 1023) << 43 | low >> 21).bitcast(int64).convert(float64) * 2.0**-106
    rest, error = exact_sum(top, middle)
    error = fma((low & (1 << 21) - 1).bitcast(int64).convert(float64), 2.0**-127, error)
    r, r_error = times_constant((rest, error), [quarters * part for part in HALF_PI])
    return (r + r_error).convert(a.dtype), k.convert(unsigned_bits(a).dtype)
