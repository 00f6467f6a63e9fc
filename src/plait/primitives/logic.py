"""Comparisons, bit operations and choice."""

import numpy as np

from plait.base import dtypes
from plait.base.dtypes import ANY, BITWISE, INTEGER, ORDERED, DType
from plait.base.expr import Expr, select
from plait.primitives.families import Elementwise, Pull, elementwise


def _to_bool(dtype: DType) -> DType:
    return dtypes.bool_


equal = elementwise("equal", ANY, np.equal, Expr.eq, result=_to_bool)
not_equal = elementwise("not_equal", ANY, np.not_equal, Expr.ne, result=_to_bool)
less = elementwise("less", ORDERED, np.less, Expr.__lt__, result=_to_bool)
less_equal = elementwise("less_equal", ORDERED, np.less_equal, Expr.__le__, result=_to_bool)

bitwise_and = elementwise("bitwise_and", BITWISE, np.bitwise_and, Expr.__and__)
bitwise_or = elementwise("bitwise_or", BITWISE, np.bitwise_or, lambda a, b: a | b)
bitwise_xor = elementwise("bitwise_xor", BITWISE, np.bitwise_xor, Expr.__xor__)
bitwise_invert = elementwise("bitwise_invert", BITWISE, np.invert, Expr.__invert__)


def _is_narrow(shift: Expr) -> Expr:
    return shift.bitcast(dtypes.sized("uint", shift.dtype.itemsize)) < shift.dtype.bits


def _shift_left(x: Expr, shift: Expr) -> Expr:
    return select(_is_narrow(shift), x << (shift & x.dtype.bits - 1), 0)


def _shift_right(x: Expr, shift: Expr) -> Expr:
    top = x.dtype.bits - 1
    return select(_is_narrow(shift), x >> (shift & top), x >> top if x.dtype.kind == "int" else 0)


bitwise_left_shift = elementwise("bitwise_left_shift", INTEGER, np.left_shift, _shift_left)
bitwise_right_shift = elementwise("bitwise_right_shift", INTEGER, np.right_shift, _shift_right)

where: Elementwise = elementwise(
    "where",
    ANY,
    np.where,
    select,
    [
        None,
        Pull(lambda t, condition, *_: where(condition, t, t.like(0))),
        Pull(lambda t, condition, *_: where(condition, t.like(0), t)),
    ],
    conditions=1,
    kernel_cost=10,  # NumPy branches on each element
)
