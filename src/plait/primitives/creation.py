"""Values made from nothing."""

import numpy as np

from plait.base import dtypes, expr
from plait.base.dims import Dim, Poly, Shape
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.base.expr import Expr
from plait.base.loops import Check
from plait.core import dispatch
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.core.value import Value
from plait.primitives.casts import cast_array, cast_expr
from plait.primitives.families import require_axes
from plait.primitives.views import broadcast_array


def scalar_array(fill: complex | bytes, dtype: DType) -> np.ndarray:
    """A Python scalar as a 0-d array, converted as `cast` would convert it."""
    if dtype is dtypes.string:
        return np.array(fill, object)
    with np.errstate(all="ignore"):
        source = np.array(fill)
        return np.asarray(cast_array(source.astype(np.float64) if source.dtype == object else source, dtype))


def _infer_full(fill: complex | Poly | bytes, shape: Shape, dtype: DType) -> Spec:
    if dtype.kind in dtypes.INTEGER and isinstance(fill, int) and not dtype.limits[0] <= fill <= dtype.limits[1]:
        raise InvalidArgument(f"{fill} does not fit in {dtype}")
    if isinstance(fill, bytes) != (dtype is dtypes.string) or (type(fill) is complex and dtype.kind in dtypes.REAL):
        raise InvalidArgument(f"{fill!r:.40} is not a value of {dtype}")
    return Spec(shape, dtype)


def _fill_element(index: Shape, fill: float | Poly, shape: Shape, dtype: DType) -> Expr:
    if isinstance(fill, Poly):
        return cast_expr(expr.index(fill), dtype)
    return expr.constant(scalar_array(fill, dtype).item(), dtype)


def _fill_checks(fill: float | Poly, shape: Shape, dtype: DType) -> list[Check]:
    if not isinstance(fill, Poly) or dtype.kind not in dtypes.INTEGER or dtype.itemsize == 8:
        return []
    size, (low, high) = expr.index(fill), dtype.limits
    return [Check((), (size >= low) & (size <= high), size, lambda n: InvalidArgument(f"{n} does not fit in {dtype}"))]


def _filled(fill: complex | bytes, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    is_safe = type(fill) is int and 0 <= fill <= 1  # silencing NumPy's warnings costs more than all the rest
    return broadcast_array(np.array(fill, dtype.dtype) if is_safe else scalar_array(fill, dtype), shape)


full = register(
    Op(
        "full",
        _infer_full,
        kernel=_filled,
        element=_fill_element,
        checks=_fill_checks,
        is_view=True,
    )
)


def _infer_iota(shape: Shape, axis: int) -> Spec:
    spec = Spec(shape, dtypes.int64)
    require_axes(spec, [axis])
    return spec


def _iota(shape: tuple[int, ...], axis: int) -> np.ndarray:
    line = np.arange(shape[axis], dtype=np.int64)
    return line if len(shape) == 1 else np.broadcast_to(line.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)


iota = register(
    Op("iota", _infer_iota, kernel=_iota, element=lambda index, shape, axis: expr.index(index[axis]), is_view=True)
)


def positions(shape: tuple[Dim, ...], axis: int, near: Value | None = None) -> Value:
    """Each element's index along `axis`, on the device of `near`."""
    return dispatch.execute(iota, (), {"shape": shape, "axis": axis}, None if near is None else near.spec.device)[0]
