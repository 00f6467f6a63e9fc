"""Arithmetic whose results are exact or correctly rounded."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plait.base.dtypes import ANY, FLOAT, INEXACT, NUMERIC, NUMERIC_OR_BOOL, ORDERED, REAL
from plait.base.expr import Expr, select
from plait.core.value import Value
from plait.primitives import complex_formulas
from plait.primitives.families import Elementwise, Pull, elementwise
from plait.primitives.logic import where

add = elementwise("add", NUMERIC_OR_BOOL, np.add, lambda a, b: a | b if a.dtype.kind == "bool" else a + b, [1, 1])
subtract = elementwise("subtract", NUMERIC, np.subtract, Expr.__sub__, [1, -1])
negative = elementwise("negative", NUMERIC, np.negative, Expr.__neg__, [-1])
multiply = elementwise(
    "multiply",
    NUMERIC_OR_BOOL,
    np.multiply,
    Expr.__mul__,
    [lambda a, b, y: b, lambda a, b, y: a],
    complex_kernel=complex_formulas.kernel(complex_formulas.product),
)
divide = elementwise(
    "divide",
    INEXACT,
    np.divide,
    Expr.__truediv__,
    [Pull(lambda t, a, b, y: unscale(t, b)), Pull(lambda t, a, b, y: -unscale(scale(t, y), b))],
    cost=6,
    complex_kernel=complex_formulas.kernel(complex_formulas.quotient),
)
sqrt = elementwise(
    "sqrt", INEXACT, np.sqrt, lambda x: x.apply("sqrt"), [Pull(lambda t, x, y: unscale(t, y + y))], cost=6
)
stop_gradient = elementwise("stop_gradient", ANY, lambda x: x, lambda x: x, cost=0)


def _keeping_zeros(kernel: np.ufunc) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def keep(t: np.ndarray, slope: np.ndarray) -> np.ndarray:
        result = kernel(t, slope)
        return result if np.count_nonzero(t) == t.size else np.where(t, result, t)

    return keep


def _zero_if_either_is(a: Value, b: Value) -> Value:
    """The product of two tangents. In a branch that was not taken, one is zero and the other may be NaN."""
    return where(a.eq(0), scale(a, b), scale(b, a))


# A tangent times, or over, a slope; but zero stays zero where the slope is infinite or NaN. These cannot be a
# `where`, whose own derivative at a zero tangent would be lost from second derivatives.
scale: Elementwise = elementwise(
    "scale",
    INEXACT,
    _keeping_zeros(np.multiply),
    lambda t, slope: select(t.eq(0), t, t * slope),
    [lambda t, slope, y: slope, Pull(lambda u, t, slope, y: _zero_if_either_is(u, t))],
    cost=2,
    kernel_cost=6,
)
unscale: Elementwise = elementwise(
    "unscale",
    INEXACT,
    _keeping_zeros(np.divide),
    lambda t, slope: select(t.eq(0), t, t / slope),
    [
        Pull(lambda u, t, slope, y: unscale(u, slope)),
        Pull(lambda u, t, slope, y: -unscale(_zero_if_either_is(u, y), slope)),
    ],
    cost=7,
)


def _is_float(x: Expr) -> bool:
    return x.dtype.kind == "float"


def _magnitude(x: Expr) -> Expr:
    return abs(x) if _is_float(x) else select(x < 0, -x, x)


def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, select(x < 0, -x.like(1), select(x.eq(0), 0, x)))


absolute = elementwise("abs", REAL, np.abs, _magnitude, [lambda x, y: sign(x)])
sign: Elementwise = elementwise("sign", REAL, np.sign, _sign, cost=3)
copysign = elementwise(
    "copysign", FLOAT, np.copysign, lambda a, b: a.apply("copysign", b), [lambda a, b, y: sign(a) * sign(y), None]
)


def _rounding(name: str, kernel: np.ufunc, op: str) -> Elementwise:
    return elementwise(name, FLOAT, kernel, lambda x: x.apply(op))


floor, ceil = _rounding("floor", np.floor, "floor"), _rounding("ceil", np.ceil, "ceil")
trunc, round_even = _rounding("trunc", np.trunc, "trunc"), _rounding("round", np.rint, "rint")


def _extreme(name: str, kernel: np.ufunc, beats: Callable[[Any, Any], Any]) -> Elementwise:
    """NaN wins. Between 0.0 and -0.0 the second operand does, which is what NumPy gives on x86-64 but not elsewhere."""
    zeros = np.array([0.0, -0.0] * 9, np.float32)
    is_native = (np.signbit(kernel(zeros, -zeros)) == np.signbit(-zeros)).all()

    def share(t: Value, mine: Value, other: Value) -> Value:
        return where(mine.eq(other), t * 0.5, where(beats(other, mine), t.like(0), t))

    return elementwise(
        name,
        ORDERED,
        kernel if is_native else lambda a, b: np.where(a == b, b, kernel(a, b)),
        lambda a, b: select(a.ne(a), a, select(beats(a, b), a, b)) if _is_float(a) else select(beats(a, b), a, b),
        [Pull(lambda t, a, b, y: share(t, a, b)), Pull(lambda t, a, b, y: share(t, b, a))],
        cost=2,
    )


maximum = _extreme("maximum", np.maximum, lambda a, b: a > b)
minimum = _extreme("minimum", np.minimum, lambda a, b: a < b)
