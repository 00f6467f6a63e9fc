"""Functions that reduce axes. In each, `axis` is an int, a tuple, or None for all."""

from collections.abc import Sequence
from typing import Any

from plait.array.arguments import as_axes, as_axis, as_int, located
from plait.array.composite import composite, unary
from plait.array.convert import Operand, as_tensor, operands
from plait.array.creation import full, full_like, narrow_positions
from plait.array.elementwise import astype, conj, exp, isfinite, isnan, log, on_parts, real, sqrt, where
from plait.array.manipulation import broadcast_to, concat, reshape
from plait.array.promotion import inexact
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.base.dims import Dim
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.core.op import Op
from plait.primitives import arithmetic, reductions, views
from plait.primitives.complex_parts import real_dtype
from plait.primitives.families import replaced


def _reduce(op: Op, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    result = Tensor(op(x._value, axes=axes))
    return reshape(result, [1 if n in axes else size for n, size in enumerate(x.shape)]) if keepdims else result


def _count(x: Tensor, axis: Any) -> Dim:
    return dims.product(x.shape[each] for each in as_axes(axis, x.ndim))


def _for_totals(x: Tensor, dtype: Any) -> Tensor:
    widest = {"bool": dtypes.int64, "int": dtypes.int64, "uint": dtypes.uint64}.get(x.dtype.kind, x.dtype)
    return astype(x, widest if dtype is None else dtype)


def in_full_precision(x: Tensor) -> tuple[Tensor, DType]:
    """`x` as a float of at least 32 bits, and the dtype in which a result should be given."""
    dtype = inexact(x.dtype)
    return astype(x, dtype.widened), dtype


@unary
def stop_gradient(x: Tensor, /) -> Tensor:
    """`x`, as a constant to every derivative."""
    return Tensor(arithmetic.stop_gradient(x._value))


@composite()
def sum(x: Tensor, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The sum, which stays accurate however long the axes are. Integers are summed in 64 bits."""
    return _reduce(reductions.reduce_sum, _for_totals(x, dtype), axis, keepdims)


@composite()
def prod(x: Tensor, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """The product. Integers are multiplied in 64 bits."""
    return _reduce(reductions.reduce_prod, _for_totals(x, dtype), axis, keepdims)


def _require_elements(x: Tensor, axis: Any) -> None:
    if _count(x, axis) == 0:
        raise InvalidArgument("an empty axis has no greatest or least element")


@composite()
def max(x: Tensor, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The greatest element, or NaN if there is one."""
    _require_elements(x, axis)
    return _reduce(reductions.reduce_max, x, axis, keepdims)


@composite()
def min(x: Tensor, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The least element, or NaN if there is one."""
    _require_elements(x, axis)
    return _reduce(reductions.reduce_min, x, axis, keepdims)


@composite()
def any(x: Tensor, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    return _reduce(reductions.reduce_max, astype(x, dtypes.bool_), axis, keepdims)


@composite()
def all(x: Tensor, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return _reduce(reductions.reduce_min, astype(x, dtypes.bool_), axis, keepdims)


@composite()
def mean(x: Tensor, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The average."""
    x, dtype = in_full_precision(x)
    return astype(on_parts(lambda total: total / _count(x, axis), sum(x, axis, keepdims=keepdims)), dtype)


@composite()
def count_nonzero(x: Tensor, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The number of elements that are not zero."""
    return sum(astype(x, dtypes.bool_), axis, keepdims=keepdims)


def _variance(x: Tensor, axis: Any, correction: float, keepdims: bool) -> Tensor:
    centred = x - mean(x, axis, keepdims=True)
    squares = sum(real(centred * conj(centred)), axis, keepdims=keepdims)
    freedom = full_like(squares, _count(x, axis)) - correction
    return squares / where(freedom > 0, freedom, 0)


@composite()
def var(x: Tensor, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The variance, over the count less `correction`. It does not lose precision to a large mean."""
    x, dtype = in_full_precision(x)
    return astype(_variance(x, axis, correction, keepdims), real_dtype(dtype))


@composite()
def std(x: Tensor, /, axis: Any = None, *, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    x, dtype = in_full_precision(x)
    variance = _variance(x, axis, correction, keepdims)
    return astype(where(variance == 0, 0, sqrt(variance)), real_dtype(dtype))  # so its slope there is 0, as for `abs`


@composite()
def logsumexp(x: Tensor, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    x, dtype = in_full_precision(x)
    top = stop_gradient(max(x, axis, keepdims=True)) if _count(x, axis) != 0 else sum(x, axis, keepdims=True)
    top = where(isfinite(top), top, 0)
    total = sum(exp(x - top), axis, keepdims=keepdims)
    return astype(log(total) + reshape(top, total.shape), dtype)


def _first_place(extreme: Any, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return reshape(_first_place(extreme, reshape(x, -1), 0, False), (1,) * x.ndim if keepdims else ())
    axis = as_axis(axis, x.ndim)
    found = (x == extreme(x, axis, keepdims=True)) | isnan(x)
    places = narrow_positions(x.shape, axis, x)
    places = where(found, places, places.dtype.limits[1])
    return astype(min(places, axis, keepdims=keepdims), dtypes.int64)


@composite()
def argmax(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element, or of the first NaN."""
    return _first_place(max, x, axis, keepdims)


@composite()
def argmin(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first least element, or of the first NaN."""
    return _first_place(min, x, axis, keepdims)


def _running(op: Op, start: int, x: Tensor, axis: int | None, dtype: Any, include_initial: bool) -> Tensor:
    if axis is None and x.ndim > 1:
        raise InvalidArgument("a tensor with several axes needs `axis`")
    x = _for_totals(x if x.ndim else reshape(x, 1), dtype)
    axis = as_axis(axis or 0, x.ndim)
    result = Tensor(op(x._value, axis=axis))
    if not include_initial:
        return result
    return concat([full(replaced(x.shape, axis, 1), start, dtype=x.dtype), result], axis=axis)


@composite()
def cumulative_sum(
    x: Tensor, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sum along an axis, which starts from 0 if `include_initial`."""
    return _running(reductions.cumulative_sum, 0, x, axis, dtype, include_initial)


@composite()
def cumulative_prod(
    x: Tensor, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running product along an axis, which starts from 1 if `include_initial`."""
    return _running(reductions.cumulative_prod, 1, x, axis, dtype, include_initial)


@located
def diff(x: Operand, /, *, axis: int = -1, n: int = 1, prepend: Operand = None, append: Operand = None) -> Tensor:
    """Each element less the one before it along an axis, `n` times over, once the ends have been extended."""
    if prepend is None and append is None:
        return _diff([as_tensor(x)], 0, axis, n)
    parts = operands(*[part for part in (prepend, x, append) if part is not None])
    return _diff(parts, int(prepend is not None), axis, n)


@composite(0)
def _diff(parts: Sequence[Tensor], middle: int, axis: int, n: int) -> Tensor:
    x = parts[middle]
    axis = as_axis(axis, x.ndim)
    if as_int(n, "n") < 0:
        raise InvalidArgument(f"n must not be negative, as {n} is")
    if len(parts) > 1:
        x = concat([part if part.ndim else broadcast_to(part, replaced(x.shape, axis, 1)) for part in parts], axis=axis)
    for _ in range(n):
        if x.shape[axis] == 0:
            break
        count = dims.greatest(x.shape[axis] - 1, 0)
        later, earlier = (Tensor(views.sliced(x._value, axis, start, count)) for start in (1, 0))
        x = later != earlier if x.dtype is dtypes.bool_ else later - earlier
    return x
