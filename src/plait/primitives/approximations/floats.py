"""The layout of a float, and the exact steps from which the approximations are built."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.expr import Expr, Operand, fma, select

Pair: TypeAlias = tuple[Expr, Expr]
"""A number held as a sum, of which the second part is about the rounding error of the first."""

# Constants to more than twice the precision of float64, as sums.
LN2 = (0.6931471805599453, 2.3190468138462996e-17)
HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)


def fraction_bits(dtype: DType) -> int:
    return 7 if dtype is dtypes.bfloat16 else {16: 10, 32: 23, 64: 52}[dtype.bits]


def exponent_bias(dtype: DType) -> int:
    return (1 << dtype.bits - fraction_bits(dtype) - 2) - 1


def least_normal(dtype: DType) -> float:
    return 2.0 ** (1 - exponent_bias(dtype))


def signed_bits(x: Expr) -> Expr:
    return x.bitcast(dtypes.sized("int", x.dtype.itemsize))


def unsigned_bits(x: Expr) -> Expr:
    return x.bitcast(dtypes.sized("uint", x.dtype.itemsize))


def copysign(x: Expr, sign: Expr) -> Expr:
    return x.apply("copysign", sign)


def sqrt(x: Expr) -> Expr:
    return x.apply("sqrt")


def at_most(x: Expr, limit: Operand) -> Expr:
    """The lesser of the two. A NaN in `x` stays, as it does in `at_least`."""
    return select(x > limit, limit, x)


def at_least(x: Expr, limit: Operand) -> Expr:
    return select(x < limit, limit, x)


def rounder(dtype: DType) -> float:
    """Adding this to a small float rounds it to an integer, which is then in the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(dtype)


def polynomial(x: Expr, table: Mapping[int, Sequence[float]], stretch: float = 1) -> Expr:
    """`stretch * P(stretch * x)`, where `stretch` is a power of two and so costs nothing."""
    *rest, last = [term * stretch ** (power + 1) for power, term in enumerate(table[x.dtype.bits])]
    total = x.like(last)
    for term in reversed(rest):
        total = fma(total, x, term)
    return total


def odd_series(x: Expr, square: Expr, table: Mapping[int, Sequence[float]]) -> Expr:
    """`x + x^3 P(x^2)`."""
    return fma(x * square, polynomial(square, table), x)


def split(terms: Sequence[float], dtype: DType, count: int = 2) -> list[float]:
    """The sum of `terms` as `count` numbers of that dtype, each the rounding error of those before it."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(np.array(math.fsum([*terms, *[-part for part in parts]]), dtype.dtype)))
    return parts


def exact_sum(large: Expr, small: Expr) -> Pair:
    """`large` must be zero, or have an exponent no less than that of `small`."""
    total = large + small
    return total, small - (total - large)


def exact_product(a: Expr, b: Operand) -> Pair:
    product = a * b
    return product, fma(a, b, -product)


def times_constant(x: Pair, terms: Sequence[float]) -> Pair:
    high, low = split(terms, x[0].dtype)
    product, error = exact_product(x[0], high)
    return product, fma(x[0], low, fma(x[1], high, error))


def hypot(x: Expr, y: Expr) -> Expr:
    a, b = abs(x), abs(y)
    large, small = select(a < b, b, a), select(a < b, a, b)
    # Scale by a power of two, so that the larger square neither overflows nor underflows.
    bias = exponent_bias(x.dtype)
    edge, step = 2.0 ** (bias // 3), 2.0 ** (3 * bias // 4)
    is_huge, is_tiny = large > edge, large < 1 / edge
    inward = select(is_huge, 1 / step, select(is_tiny, step, x.like(1)))
    outward = select(is_huge, step, select(is_tiny, 1 / step, x.like(1)))
    large, small = large * inward, small * inward
    return select(a.eq(math.inf) | b.eq(math.inf), math.inf, sqrt(fma(large, large, small * small)) * outward)
