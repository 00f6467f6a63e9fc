"""Reductions and their running forms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from plait.base import dims, dtypes, expr
from plait.base.dims import Shape
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.base.expr import Expr, select
from plait.base.loops import Check, Combine, Loops, Source, Write, loop_over
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.core.value import Value, full
from plait.primitives import views
from plait.primitives.approximations.floats import signed_bits
from plait.primitives.arithmetic import scale
from plait.primitives.assembly import concat
from plait.primitives.casts import as_dtype, cast_expr
from plait.primitives.families import linear, replaced, require_axes, require_kind
from plait.primitives.logic import where

Axes = tuple[int, ...]


def _kept(items: Shape, axes: Axes) -> Shape:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def _reducing(x: Source, axes: Axes, combine: Combine, prepare: Callable[[Expr], Expr]) -> list[Write]:
    variables, index = loop_over(x.shape)
    over = tuple(var for var in variables if any(index[axis] == var.dim for axis in axes))
    kept = tuple(var for var in variables if var not in over)
    return [Write(kept, _kept(index, axes), prepare(x(index)), combine, over)]


def _unreduce(y: Value, shape: Shape, axes: Axes) -> Value:
    return views.spread(views.reshaped(y, tuple(1 if axis in axes else n for axis, n in enumerate(shape))), shape)


def _shifted(axes: Axes) -> Axes:
    return tuple(axis + 1 for axis in axes)


@functools.cache
def _accumulator(dtype: np.dtype[Any], ufunc: np.ufunc) -> np.dtype[Any]:
    """NumPy adds along most axes one by one, which drifts unless the total is wider than its terms."""
    own = dtypes.from_numpy(dtype)
    return (
        dtypes.promote(own, dtypes.float64) if own.kind in dtypes.INEXACT and ufunc is np.add else own.widened
    ).dtype


def _arithmetic_rules(ufunc: np.ufunc, combine: Combine) -> dict[str, Any]:
    reduce, identity = cast(Any, ufunc.reduce), ufunc.identity  # its arguments go by position, which is quicker

    def infer(x: Spec, axes: Axes) -> Spec:
        require_axes(x, axes)
        require_kind(x.dtype, dtypes.NUMERIC)
        return x.with_shape(_kept(x.shape, axes))

    def bind(x: Any, axes: Axes) -> Callable[[np.ndarray], np.ndarray]:
        wide = _accumulator(dtype := dtypes.as_dtype(x.dtype).dtype, ufunc)
        return lambda x: np.asarray(reduce(x, axes, wide, None, False, identity), dtype)

    def kernel(x: np.ndarray, axes: Axes) -> np.ndarray:
        return bind(x, axes)(x)

    def loops(x: Source, axes: Axes) -> Loops:
        wide = x.dtype.widened
        writes = _reducing(x, axes, combine, lambda element: cast_expr(element, wide))
        return Loops(wide, writes, lambda total: cast_expr(total, x.dtype))

    return {"infer": infer, "kernel": kernel, "bind": bind, "loops": loops, "work": lambda x, axes: 4 * x.size}


def _weighted_rules(weights: Callable[[Value, Value, Axes], Value]) -> dict[str, Any]:
    """The derivatives of a reduction, from the slope of the result in each element."""

    def jvp(tangents: Sequence[Value], inputs: Sequence[Value], y: Value, axes: Axes) -> Value:
        return reduce_sum(scale(tangents[0], weights(inputs[0], y, axes)), axes=axes)

    def vjp(cotangent: Value, inputs: Sequence[Value], y: Value, wanted: Sequence[bool], axes: Axes) -> list[Value]:
        return [scale(_unreduce(cotangent, inputs[0].shape, axes), weights(inputs[0], y, axes))]

    return {"jvp": jvp, "vjp": vjp}


reduce_sum: Op = linear(
    "reduce_sum",
    lambda cotangent, x, axes: [_unreduce(cotangent, x.shape, axes)],
    batch=lambda inputs, batched, size, axes: reduce_sum(inputs[0], axes=_shifted(axes)),
    **_arithmetic_rules(np.add, "add"),
)


def _delayed(x: Value, axis: int, steps: int, fill: float) -> Value:
    """`x` moved `steps` along an axis, with `fill` coming in at the start."""
    count = dims.least(steps, x.shape[axis])
    head = full(x.spec.with_shape(replaced(x.shape, axis, count)), fill)
    return concat(head, views.sliced(x, axis, 0, x.shape[axis] - count), axis=axis)


def _product_before(x: Value, axis: int) -> Value:
    return cumulative_prod(_delayed(x, axis, 1, 1), axis=axis)


def _product_of_others(x: Value, y: Value, axes: Axes) -> Value:
    """Dividing the product by each element would fail at zeros."""
    order = (*[axis for axis in range(x.ndim) if axis not in axes], *axes)
    lined = views.transposed(x, order)
    rows, last = views.reshaped(lined, (*y.shape, dims.product(x.shape[axis] for axis in axes))), y.ndim
    others = _product_before(rows, last) * views.flipped(_product_before(views.flipped(rows, last), last), last)
    return views.transposed(views.reshaped(others, lined.shape), views.inverse_order(order))


reduce_prod: Op = register(
    Op(
        "reduce_prod",
        batch=lambda inputs, batched, size, axes: reduce_prod(inputs[0], axes=_shifted(axes)),
        **_arithmetic_rules(np.multiply, "mul"),
        **_weighted_rules(_product_of_others),
    )
)


def _share_of_ties(x: Value, y: Value, axes: Axes) -> Value:
    wide = x.spec.with_dtype(x.dtype.widened)
    ties = where(x.eq(_unreduce(y, x.shape, axes)) | x.ne(x), full(wide, 1), full(wide, 0))
    return as_dtype(ties * _unreduce(1 / reduce_sum(ties, axes=axes), x.shape, axes), x.dtype)


def _ranked(bits: Expr, dtype: DType) -> Expr:
    """Between a float's bits and an integer that is greatest for NaN. It is its own inverse.

    A signed integer rises with the float, and an unsigned one falls.
    """
    mirrored = expr.constant(math.inf, dtype).attr - bits
    is_negative = signed_bits(bits) < 0
    return select(is_negative, mirrored, bits) if bits.dtype.kind == "int" else select(is_negative, bits, mirrored)


def _extreme(name: str, ufunc: np.ufunc, combine: Combine) -> Op:
    """NaN wins, and 0.0 is above -0.0, so that the result does not depend on the order of the work."""
    is_max = combine == "max"

    def emptiness(*witness: int) -> InvalidArgument:
        return InvalidArgument(f"an empty axis has no {'greatest' if is_max else 'least'} element")

    def checks(x: Source, axes: Axes) -> list[Check]:
        sizes = [x.shape[axis] for axis in axes if x.dtype is not dtypes.bool_]
        return [Check((), expr.index(n) > 0, expr.index(0), emptiness) for n in sizes if not dims.surely_at_most(1, n)]

    def infer(x: Spec, axes: Axes) -> Spec:
        require_axes(x, axes)
        require_kind(x.dtype, dtypes.ORDERED)
        if x.dtype is not dtypes.bool_ and any(x.shape[axis] == 0 for axis in axes):
            raise emptiness()
        return x.with_shape(_kept(x.shape, axes))

    def kernel(x: np.ndarray, axes: Axes) -> np.ndarray:
        if x.dtype.kind == "b":
            return ufunc.reduce(x, axes, initial=not is_max)
        result = ufunc.reduce(x, axes)
        if x.dtype.kind in "iu" or np.count_nonzero(result) == result.size:
            return result
        zero = np.array(0.0 if is_max else -0.0, x.dtype)
        found = ((x == 0) & (np.signbit(x) != is_max)).any(axes)
        return np.where(result == 0, np.where(found, zero, -zero), result)

    def loops(x: Source, axes: Axes) -> Loops:
        if x.dtype.kind != "float":
            return Loops(x.dtype, _reducing(x, axes, combine, lambda element: element))
        wide = x.dtype.widened
        keys = dtypes.sized("int" if is_max else "uint", wide.itemsize)
        writes = _reducing(x, axes, "max", lambda element: _ranked(cast_expr(element, wide).bitcast(keys), wide))
        return Loops(keys, writes, lambda key: cast_expr(_ranked(key, wide).bitcast(wide), x.dtype))

    op: Op = Op(
        name,
        infer,
        kernel,
        batch=lambda inputs, batched, size, axes: op(inputs[0], axes=_shifted(axes)),
        loops=loops,
        checks=checks,
        work=lambda x, axes: 4 * x.size,
        **_weighted_rules(_share_of_ties),
    )
    return register(op)


reduce_max = _extreme("reduce_max", np.maximum, "max")
reduce_min = _extreme("reduce_min", np.minimum, "min")


def _running_rules(ufunc: np.ufunc, combine: Combine) -> dict[str, Any]:
    def infer(x: Spec, axis: int) -> Spec:
        require_axes(x, [axis])
        require_kind(x.dtype, dtypes.NUMERIC)
        return x

    def bind(x: Any, axis: int) -> Callable[[np.ndarray], np.ndarray]:
        wide, accumulate = _accumulator(dtype := dtypes.as_dtype(x.dtype).dtype, ufunc), ufunc.accumulate
        return lambda x: np.asarray(accumulate(x, axis, wide), dtype)

    def kernel(x: np.ndarray, axis: int) -> np.ndarray:
        return bind(x, axis)(x)

    def loops(x: Source, axis: int) -> Loops:
        wide = x.dtype.widened
        (write,) = _reducing(x, (axis,), combine, lambda element: cast_expr(element, wide))
        running = Write(write.axes, loop_over(x.shape)[1], write.value, combine if write.over else None, write.over)
        return Loops(wide, [running], lambda total: cast_expr(total, x.dtype))

    return {"infer": infer, "kernel": kernel, "bind": bind, "loops": loops, "work": lambda x, axis: 8 * x.size}


cumulative_sum: Op = linear(
    "cumulative_sum",
    lambda cotangent, x, axis: [views.flipped(cumulative_sum(views.flipped(cotangent, axis), axis=axis), axis)],
    batch=lambda inputs, batched, size, axis: cumulative_sum(inputs[0], axis=axis + 1),
    **_running_rules(np.add, "add"),
)


def _recurrence(factors: Value, terms: Value, axis: int) -> Value:
    """`r[i] = factors[i] * r[i - 1] + terms[i]`, by doubling the reach of each element."""
    reach = 1
    while reach < terms.shape[axis]:
        terms = terms + scale(_delayed(terms, axis, reach, 0), factors)
        factors = factors * _delayed(factors, axis, reach, 1)
        reach *= 2
    return terms


def _cumulative_prod_vjp(
    ct: Value, inputs: Sequence[Value], y: Value, wanted: Sequence[bool], axis: int
) -> list[Value]:
    later = _recurrence(_delayed(views.flipped(inputs[0], axis), axis, 1, 1), views.flipped(ct, axis), axis)
    return [scale(views.flipped(later, axis), _delayed(y, axis, 1, 1))]


cumulative_prod: Op = register(
    Op(
        "cumulative_prod",
        jvp=lambda tangents, inputs, y, axis: _recurrence(inputs[0], scale(tangents[0], _delayed(y, axis, 1, 1)), axis),
        vjp=_cumulative_prod_vjp,
        batch=lambda inputs, batched, size, axis: cumulative_prod(inputs[0], axis=axis + 1),
        **_running_rules(np.multiply, "mul"),
    )
)
