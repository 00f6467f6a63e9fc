"""Division that rounds down, and its remainder. No integer operands can trap.

Both are NumPy's, except that a quotient with an infinite operand is the true quotient, as the Array API prefers.
"""

import math

import numpy as np

from plait.base.dtypes import REAL
from plait.base.expr import Expr, fma, rarely, select
from plait.primitives.approximations.floats import copysign, fraction_bits, unsigned_bits
from plait.primitives.families import Elementwise, elementwise


def _truncated_remainder(a: Expr, b: Expr) -> Expr:
    """C's fmod. One multiply-add gives it exactly while the quotient fits in the fraction."""
    size, step = abs(a), abs(b)
    quotient = (size / step).apply("trunc")
    rest = fma(-quotient, step, size)
    rest = select(rest < 0, rest + step, rest)  # the division rounded up to a whole number
    is_ordinary = (quotient < 2.0 ** fraction_bits(a.dtype)) & (step < math.inf)
    return rarely(~is_ordinary, a.apply("frem", b), copysign(rest, a))


def _opposes(rest: Expr, b: Expr) -> Expr:
    """Whether truncation went up, leaving a remainder with the wrong sign."""
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def _float_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    rest = _truncated_remainder(a, b)
    nearly = (a - rest) / b
    nearly = select(_opposes(rest, b), nearly - 1, nearly)
    whole = nearly.apply("floor")
    whole = select(nearly - whole > 0.5, whole + 1, whole)
    quotient = select(b.eq(0) | abs(a).eq(math.inf) | abs(b).eq(math.inf), a / b, copysign(whole, a / b))
    return quotient, copysign(select(_opposes(rest, b), rest + b, rest), b)


def _integer_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    is_signed = a.dtype.kind == "int"
    if b.op == "const" and 0 < b.attr <= a.dtype.limits[1]:  # LLVM then multiplies, most cheaply without signs
        signs = a >> a.dtype.bits - 1 if is_signed else a.like(0)
        quotient = unsigned_bits((a ^ signs) & a.dtype.limits[1]).apply("quot", b.attr).bitcast(a.dtype) ^ signs
        return quotient, a - quotient * b
    may_trap = b.eq(0) | b.eq(-1) if is_signed else b.eq(0)
    divisor = select(may_trap, 1, b)
    quotient = a.apply("quot", divisor)
    rest = a - quotient * divisor
    if is_signed:
        quotient, rest = select(_opposes(rest, b), quotient - 1, quotient), select(_opposes(rest, b), rest + b, rest)
    return select(may_trap, a * b, quotient), rest  # by 0 and by -1, dividing is multiplying


def _divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return (_float_divmod if a.dtype.kind == "float" else _integer_divmod)(a, b)


def _floor_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    quotient = np.floor_divide(a, b)
    return np.where(np.isinf(a) | np.isinf(b), a / b, quotient) if a.dtype.kind == "f" else quotient


floor_divide = elementwise("floor_divide", REAL, _floor_divide, lambda a, b: _divmod(a, b)[0], [None, None], cost=30)
remainder: Elementwise = elementwise(
    "remainder", REAL, np.remainder, lambda a, b: _divmod(a, b)[1], [1, lambda a, b, y: -floor_divide(a, b)], cost=20
)
