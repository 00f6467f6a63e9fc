"""From Python and NumPy objects to tensors."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.array.promotion import SCALARS, default_dtype, python_scalar, result_type
from plait.array.tensor import Tensor, unshared
from plait.base import dtypes
from plait.base.cache import Cache
from plait.base.dims import Poly
from plait.base.dtypes import DType
from plait.base.errors import Error, FailedPrecondition, InvalidArgument
from plait.base.watching import unwatched
from plait.core import context, scope
from plait.core.handler import Device
from plait.core.scope import PLAIN, SITE, current
from plait.core.spec import Spec
from plait.core.value import Value, full, moved_to
from plait.primitives import casts, creation

Operand: TypeAlias = Any
"""A tensor, a NumPy array, a nested list, or a scalar."""


_REALS = frozenset({int, float})
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bhiqBHIQefdFD"))
_constants: Cache[Any, Tensor] = Cache(1024)


def scalar_tensor(scalar: Any, dtype: DType, device: Device | None = None) -> Tensor:
    """A scalar with no axes. While tracing it is a constant of the graph; eagerly it is data, so no plan holds it."""
    scalar = python_scalar(scalar)
    if scope.current().trace is not None:
        return Tensor(full(Spec((), dtype), scalar))
    creation.full.infer(scalar, (), dtype)
    device = scope.current().device or device or context.default_device()  # where its op will run
    return Tensor(device.from_numpy(creation.scalar_array(scalar, dtype)))


def scalar_key(scalar: Any) -> Any:
    """0.0 equals -0.0, alone or in a complex number, and NaN does not equal itself. Their texts behave."""
    kind = type(scalar)
    return scalar if kind is int or (kind is float and (scalar > 0 or scalar < 0)) else repr(scalar)


def scalar_beside(scalar: Any, other: Spec) -> Tensor:
    """A scalar as the other operand of an op. The result must not reach the user, since it is shared."""
    kind = type(scalar)
    key: Any = (scalar if kind in _REALS and scalar > 0 else scalar_key(scalar), kind, other.dtype, other.device)
    if (active := current()) is not PLAIN:
        if active.trace is not None:
            return unwatched(_traced_scalar, scalar, other.dtype)
        key += active[SITE]
    found = _constants.get(key)
    if found is None:
        device = active.device or other.device or context.default_device()
        found = scalar_tensor(scalar, result_type(other.dtype, scalar), device)
        if not device.wraps:  # whose payloads must die with the tensors that users hold
            _constants.put(key, found)
    return found


def _traced_scalar(scalar: Any, beside: DType) -> Tensor:
    return scalar_tensor(scalar, result_type(beside, scalar))


def operands(*items: Operand) -> list[Tensor]:
    """Tensors for the operands of one op, in which each scalar has the dtype of the result."""
    known = [item if isinstance(item, SCALARS) else as_tensor(item) for item in items]
    dtype = result_type(*known)
    devices = [item.device for item in known if isinstance(item, Tensor)]
    device = max(devices, key=lambda each: each.priority, default=None)
    return [item if isinstance(item, Tensor) else scalar_tensor(item, dtype, device) for item in known]


def paired(x1: Operand, x2: Operand) -> Sequence[Tensor]:
    """`operands` for two, quickly. They must not reach the user, since a scalar's tensor is shared."""
    if isinstance(x1, Tensor):
        return x1, scalar_beside(x2, x1._value.spec) if isinstance(x2, SCALARS) else as_tensor(x2)
    return paired(x2, x1)[::-1] if isinstance(x2, Tensor) else operands(x1, x2)


def converted(value: Value, dtype: DType) -> Value:
    _require_convertible(value.dtype, dtype)
    return casts.as_dtype(value, dtype)


def _require_convertible(source: DType, target: DType) -> None:
    if source.kind == "complex" and target.kind in dtypes.REAL:
        raise InvalidArgument(f"{target} would lose the imaginary part; take pt.real or pt.abs first")


def as_tensor(data: Operand) -> Tensor:
    return data if isinstance(data, Tensor) else asarray(data)


def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor of nested lists, a scalar, a NumPy array or another tensor.

    Python floats give float32 and ints give int64; a NumPy array keeps its dtype. A NumPy array is copied unless
    `copy=False`.
    """
    if type(obj) is np.ndarray and dtype is device is copy is None and obj.nbytes < 1024 and obj.dtype in _PLAIN_DTYPES:
        return Tensor((scope.current().device or context.default_device()).from_numpy(obj.copy()))
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    place = scope.current().device if device is None else context.context().find(device)
    if isinstance(obj, Tensor):
        value = obj._value
        if copy is False:
            if wanted not in (None, value.dtype) or (device is not None and place is not obj.device):
                raise InvalidArgument("that needs a copy, but copy is False").at(f"asarray({value.spec})")
            return obj
        result = converted(value if device is None else moved_to(value, place), wanted or value.dtype)
        return Tensor(unshared(result) if copy and result is value else result)
    if isinstance(obj, Poly):
        return scalar_tensor(obj, wanted or dtypes.int64)
    if _holds_tensors(obj):
        from plait.array.manipulation import stack

        items = [item if isinstance(item, SCALARS) else asarray(item, dtype=dtype) for item in obj]
        return asarray(stack(operands(*items)), dtype=dtype, device=device)
    try:
        place = place or context.default_device()
        value = place.from_numpy(_host_array(obj, wanted, copy))
        return Tensor(value if copy is False else place.compact(value))
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidArgument(str(error)).at(f"asarray({type(obj).__name__})") from None


def host_values(x: Tensor, name: str) -> np.ndarray:
    """The contents of `x`, for a function whose result's shape depends on them."""
    try:
        return x.numpy()
    except Error as error:
        if not x._value.handler.level:
            raise
        reason = "the shape of its result depends on values, so it runs only eagerly, outside pt.function and pt.vmap"
        raise FailedPrecondition(f"{reason}; use pt.where to keep shapes fixed").at(
            f"{name}({x._value.spec})"
        ) from error


def adopted(array: np.ndarray, like: Tensor) -> Tensor:
    """An array that nothing else holds, as a tensor beside `like`. Unlike `asarray`, this need not copy it."""
    return Tensor(like.device.from_numpy(np.asarray(array, order="C")))


def _holds_tensors(obj: Any) -> bool:
    if not isinstance(obj, list | tuple):
        return False
    kinds = set(map(type, obj))
    return any(issubclass(kind, Tensor | Poly) for kind in kinds) or (
        not kinds.isdisjoint((list, tuple)) and any(map(_holds_tensors, obj))
    )


def _host_array(obj: Any, wanted: DType | None, copy: bool | None) -> np.ndarray:
    is_python = isinstance(obj, list | tuple | range | bool | int | float | complex | bytes | str)
    if is_python and copy is False:
        raise InvalidArgument("a Python value must be copied, but copy is False")
    array = np.asarray(obj)
    if array.dtype.kind in "OSUT":
        items = np.array(obj, object)  # NumPy's own string dtypes drop trailing NULs
        if all(isinstance(item, bytes | str) for item in items.flat) and wanted in (None, dtypes.string):
            return np.array([python_scalar(item) for item in items.flat], object).reshape(items.shape)
        if wanted is None or not all(isinstance(item, int | float) for item in items.flat):
            raise InvalidArgument("the items must all be strings, or all be numbers that fit a dtype")
        return items.astype(wanted.dtype)
    own = dtypes.from_numpy(array.dtype)
    if is_python and not isinstance(obj, np.generic) and not _holds_arrays(obj):
        wanted = wanted or default_dtype("int" if _is_all_ints(obj, own) else own.kind)
        if wanted.kind in dtypes.INTEGER and _is_all_ints(obj, own):
            return np.array(obj, wanted.dtype)  # refuses an int that does not fit
    wanted = wanted or own
    if wanted is dtypes.string and array.size:
        raise InvalidArgument(f"{own} cannot be converted to string")
    _require_convertible(own, wanted)
    if copy is False:
        if array.dtype != wanted.dtype:
            raise InvalidArgument(f"going from {array.dtype} to {wanted} needs a copy, but copy is False")
        return array.view()
    with np.errstate(all="ignore"):
        native = np.asarray(array, own.dtype)
        return native if wanted is own else np.asarray(casts.cast_array(native, wanted))


def _holds_arrays(obj: Any) -> bool:
    while isinstance(obj, list | tuple) and obj:
        obj = obj[0]
    return isinstance(obj, np.ndarray)


def _is_all_ints(obj: Any, inferred: DType) -> bool:
    """NumPy infers float64 for ints that need both int64 and uint64."""

    def check(item: Any) -> bool:
        return bool(item) and all(map(check, item)) if isinstance(item, list | tuple) else isinstance(item, int)

    return inferred.kind in dtypes.INTEGER or (inferred.kind == "float" and check(obj))
