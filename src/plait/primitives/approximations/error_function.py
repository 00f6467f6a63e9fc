"""erf and erfc."""

from plait.base import dtypes
from plait.base.expr import Expr, fma, select
from plait.primitives.approximations.coefficients import ERF, ERFC, ERFC_ROOT
from plait.primitives.approximations.exponential import exp_times
from plait.primitives.approximations.floats import at_most, copysign, exact_product, polynomial


def _tail(a: Expr) -> Expr:
    """erfc(a) for a >= 0, as exp(-a^2) (1 + P) / (1 + 2 a)."""
    excess = polynomial(fma(a / (a + 3), 2, -1), ERFC)
    reciprocal = 1 / fma(a, 2, 1)
    ratio = fma(excess, reciprocal, reciprocal)
    residue = fma(ratio, a * -2, 1 - ratio) + excess
    return exp_times(exact_product(a, -a), fma(residue, reciprocal, ratio))


def erfc(x: Expr) -> Expr:
    tail = _tail(abs(x))
    return select(x < 0, 2 - tail, tail)


def erf(x: Expr) -> Expr:
    if x.dtype is dtypes.float64:
        a = abs(x)
        return copysign(select(a < 1, fma(a, polynomial(a * a, ERF), a), 1 - _tail(at_most(a, 6))), x)
    # The fourth root of erfc is close to a short polynomial, so float32 needs no exponential, division or second case.
    # Each step squares the root, held as its scaled distance from 1 to stay accurate near 0. The result never passes 1.
    a = at_most(abs(x), 4.25)
    y = fma(a, polynomial(a, ERFC_ROOT), a)
    for scale in (-1 / 8, -1 / 4):
        y = fma(y * scale, y, y)
    return copysign(y, x)
