"""Products of matrices."""

from typing import Any

from plait.array.arguments import as_axes, as_int
from plait.array.composite import binary, composite
from plait.array.elementwise import astype, conj
from plait.array.manipulation import moveaxis, reshape
from plait.array.promotion import broadcast_shapes, result_type
from plait.array.statistics import sum
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.base.errors import InvalidArgument
from plait.primitives import casts, views
from plait.primitives.dot import dot, require_inner_sizes


@binary
def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The matrix product `x1 @ x2`. Leading axes broadcast, and a vector counts as one row or one column."""
    if not x1.ndim or not x2.ndim:
        raise InvalidArgument("an operand has no axes; use * to multiply by a scalar")
    dtype = result_type(x1, x2)
    a, b = (casts.as_dtype(x._value, dtypes.int64 if dtype is dtypes.bool_ else dtype) for x in (x1, x2))
    shape = (*a.shape[-2:-1], *b.shape[-1:] * (b.ndim > 1))
    a = views.reshaped(a, (1, *a.shape)) if a.ndim == 1 else a
    b = views.reshaped(b, (*b.shape, 1)) if b.ndim == 1 else b
    require_inner_sizes(a.spec, b.spec)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.ndim == 2:  # one tall product, whose gradient for `b` needs no sum over the batch
        a = views.reshaped(a, (dims.product(a.shape[:-1]), a.shape[-1]))
    else:
        a, b = (views.spread(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return Tensor(casts.as_dtype(views.reshaped(dot(a, b), (*batch, *shape)), dtype))


@composite(2)
def tensordot(x1: Tensor, x2: Tensor, /, *, axes: Any = 2) -> Tensor:
    """The sum of products over a pair of lists of axes, or over that many last axes of `x1` and first of `x2`."""
    if not isinstance(axes, tuple):
        count = as_int(axes, "axes")
        axes = (tuple(range(-count, 0)), tuple(range(count))) if count >= 0 else ()
    if len(axes) != 2:
        raise InvalidArgument("axes must be a count, or two lists of axes")
    first, second = as_axes(axes[0], x1.ndim), as_axes(axes[1], x2.ndim)
    inner, other = tuple(x1.shape[axis] for axis in first), tuple(x2.shape[axis] for axis in second)
    if inner != other:
        raise InvalidArgument(f"the axes to sum over have the sizes {inner} and {other}")
    a, b = moveaxis(x1, first, tuple(range(-len(inner), 0))), moveaxis(x2, second, tuple(range(len(inner))))
    rows, columns, size = a.shape[: a.ndim - len(inner)], b.shape[len(inner) :], dims.product(inner)
    return reshape(
        matmul(reshape(a, (dims.product(rows), size)), reshape(b, (size, dims.product(columns)))), rows + columns
    )


@composite(2)
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The sum of `conj(x1) * x2` along an axis. The other axes broadcast."""
    dtype = result_type(x1, x2)
    wide = dtypes.int64 if dtype is dtypes.bool_ else dtype.widened
    a, b = (moveaxis(astype(x, wide), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise InvalidArgument(f"the vectors have {a.shape[-1]} and {b.shape[-1]} elements")
    return astype(sum(conj(a) * b, -1, dtype=wide), dtype)
