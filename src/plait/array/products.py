"""Products of matrices."""

from plait.array.composite import binary
from plait.array.convert import broadcast_shapes, result_type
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
