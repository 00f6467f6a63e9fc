"""The matrix product, over equal batch axes."""

from collections.abc import Callable, Sequence

import numpy as np

from plait.base import dims, dtypes
from plait.base.dims import Dim, Var
from plait.base.errors import InvalidArgument
from plait.base.loops import Loops, Source, Write, loop_over
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.core.value import Value
from plait.primitives import views
from plait.primitives.casts import cast_expr
from plait.primitives.families import Tangents, add_all, batch_all, require_kind


def require_inner_sizes(a: Spec, b: Spec) -> None:
    columns, rows = a.shape[-1], b.shape[-2]
    if columns != rows:
        cure = "; its transpose (.mT) would fit" if b.shape[-1] == columns else ""
        raise InvalidArgument(f"the first operand has {columns} columns but the second has {rows} rows{cure}")


def _infer(a: Spec, b: Spec) -> Spec:
    if a.ndim < 2 or a.ndim != b.ndim or a.shape[:-2] != b.shape[:-2] or a.dtype is not b.dtype:
        raise InvalidArgument("the operands must be matrices of one dtype, with equal batch axes")
    require_kind(a.dtype, dtypes.NUMERIC)
    require_inner_sizes(a, b)
    return a.with_shape((*a.shape[:-1], b.shape[-1]))


def _kernel_for(a: Spec | np.ndarray, b: Spec | np.ndarray) -> Callable[..., np.ndarray]:
    if dtypes.as_dtype(a.dtype).is_half:
        return lambda a, b: np.matmul(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)
    # `dot` costs half as much to call, but takes a sum of one term for a scaling, in which zero hides NaN.
    return np.ndarray.dot if a.ndim == 2 and a.shape[1] != 1 else np.matmul


def _kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _kernel_for(a, b)(a, b)


def _loops(a: Source, b: Source) -> Loops:
    axes, index = loop_over((*a.shape[:-1], b.shape[-1]))
    *batch, row, column = index
    inner, wide = Var("k", a.shape[-1]), a.dtype.widened
    term = cast_expr(a((*batch, row, inner.dim)), wide) * cast_expr(b((*batch, inner.dim, column)), wide)
    return Loops(wide, [Write(axes, index, term, "add", (inner,))], lambda total: cast_expr(total, a.dtype))


def _flip(x: Value) -> Value:
    return views.moved(x, x.ndim - 1, x.ndim - 2)


def _jvp(tangents: Tangents, inputs: Sequence[Value], output: Value) -> Value | None:
    (da, db), (a, b) = tangents, inputs
    return add_all([None if da is None else dot(da, b), None if db is None else dot(a, db)])


def _vjp(cotangent: Value, inputs: Sequence[Value], output: Value, wanted: Sequence[bool]) -> Tangents:
    a, b = inputs
    return [dot(cotangent, _flip(b)) if wanted[0] else None, dot(_flip(a), cotangent) if wanted[1] else None]


def _batch(inputs: Sequence[Value], batched: Sequence[bool], size: Dim) -> Value:
    a, b = inputs
    if b.ndim == 2:  # one tall product is faster than many short ones
        rows = dot(views.reshaped(a, (size * a.shape[1], a.shape[2])), b)
        return views.reshaped(rows, (size, a.shape[1], b.shape[1]))
    if a.ndim == 2 and b.shape[2] == 1:
        return _flip(_batch([_flip(b), _flip(a)], [True, False], size))
    return dot(*batch_all(inputs, batched, size))


def _work(a: Spec, b: Spec) -> Dim:
    """High enough that NumPy keeps only products which its BLAS does on one thread, where its bits are repeatable."""
    return dims.product((*a.shape, b.shape[-1])) // 4 + 4 * (a.size + b.size)


dot = register(Op("dot", _infer, _kernel, jvp=_jvp, vjp=_vjp, batch=_batch, loops=_loops, bind=_kernel_for, work=_work))
