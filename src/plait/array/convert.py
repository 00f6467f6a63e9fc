"""From Python and NumPy objects to tensors, and the promotion and broadcasting that primitives leave out."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from plait.array.tensor import Tensor, unshared
from plait.base import dtypes
from plait.base.cache import Cache
from plait.base.dims import Dim, Poly, Shape
from plait.base.dtypes import DType
from plait.base.errors import Error, FailedPrecondition, InvalidArgument, OutOfRange
from plait.base.watching import unwatched
from plait.core import context, dispatch, scope
from plait.core.handler import Device
from plait.core.scope import PLAIN, SITE, current
from plait.core.spec import Spec
from plait.core.value import Value, full, moved_to
from plait.primitives import casts, creation, views

Operand: TypeAlias = Any
"""A tensor, a NumPy array, a nested list, or a scalar."""

F = TypeVar("F", bound=Callable[..., Any])

SCALARS = (bool, int, float, complex, bytes, str, np.generic, Poly)

_INT, _REALS = frozenset({int}), frozenset({int, float})
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bhiqBHIQefdFD"))
_constants: Cache[Any, Tensor] = Cache(1024)


class BadAxis(InvalidArgument, OutOfRange):
    """Both kinds, as in NumPy."""


def at_call(error: Error, name: str, args: Sequence[Any]) -> Error:
    """The error, naming that call and the user's line."""
    shown = [arg._value.spec if isinstance(arg, Tensor) else type(arg).__name__ for arg in args]
    return error.at(dispatch.describe_call(name, shown))


def located(fn: F) -> F:
    """Make the errors of a function that is no `composite` name it and the user's line."""

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except Error as error:
            raise at_call(error, fn.__name__, args) from None

    return cast(F, wrapper)


def default_dtype(kind: dtypes.Kind) -> DType:
    if kind not in dtypes.INEXACT:
        return {"bool": dtypes.bool_, "string": dtypes.string}.get(kind, dtypes.int64)
    real = context.context().default_float
    return real if kind == "float" else dtypes.promote(real, dtypes.complex64)


def inexact(dtype: DType) -> DType:
    """The dtype of a function such as `sqrt`, which turns integers into floats."""
    return default_dtype("float") if dtype.kind in dtypes.BITWISE else dtype


def python_scalar(scalar: Any) -> Any:
    scalar = scalar.item() if isinstance(scalar, np.generic) else scalar
    return scalar.encode() if isinstance(scalar, str) else scalar


def scalar_kind(scalar: Any) -> dtypes.Kind:
    scalar = python_scalar(scalar)
    for cls, dtype in dtypes.OF_SCALAR.items():
        if isinstance(scalar, cls):
            return dtype.kind
    return "int"


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype of an op on these. A scalar takes the others' dtype, unless it is of a higher kind."""
    found: list[DType] = []
    kinds: list[dtypes.Kind] = []
    for x in arrays_and_dtypes:
        if isinstance(x, SCALARS):
            kinds.append(scalar_kind(x))
        elif (dtype := dtypes.as_dtype(x.dtype if isinstance(x, (Tensor, np.ndarray)) else x)) not in found:
            found.append(dtype)
    if not found and not kinds:
        raise InvalidArgument("there must be at least one tensor or dtype")
    if len(found) > 1:
        found.sort(key=lambda dtype: -dtypes.RANK[dtype.kind])
    result, *others = found or [default_dtype(kinds[0])]
    for other in others:
        result = dtypes.promote(result, other)
    for kind in kinds:
        if dtypes.RANK[kind] > dtypes.RANK[result.kind] or (result is dtypes.string and kind != "string"):
            widest = dtypes.complex64 if result.kind == "float" and kind == "complex" else default_dtype(kind)
            result = dtypes.promote(result, widest)
    return result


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


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """The shape that all of these broadcast to."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise InvalidArgument(f"the shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast")
    return tuple(result)


def aligned(tensors: Sequence[Tensor], dtype: DType) -> list[Value]:
    """The values in one dtype and one shape, as an elementwise primitive wants them."""
    values = [tensor._value for tensor in tensors]
    shapes = [value.spec.shape for value in values]
    shape = shapes[0] if len(set(shapes)) == 1 else broadcast_shapes(*shapes)
    return [views.spread(casts.as_dtype(value, dtype), shape) for value in values]


def as_int(number: Any, what: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise InvalidArgument(f"{what} must be an integer, not {number!r}") from None


def as_shape(shape: Any) -> Shape:
    if type(shape) is int or (type(shape) is tuple and _INT.issuperset(map(type, shape))):
        return shape if type(shape) is tuple else (shape,)
    sizes = shape if isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0 else (shape,)
    return tuple(size if isinstance(size, Poly) else as_int(size, "a size") for size in sizes)


def as_axis(axis: Any, ndim: int) -> int:
    number = as_int(axis, "an axis")
    if not -ndim <= number < ndim:
        raise BadAxis(f"there is no axis {number} in a tensor with {ndim}")
    return number % ndim


def as_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """None stands for every axis."""
    if axes is None:
        return tuple(range(ndim))
    result = tuple(as_axis(axis, ndim) for axis in (axes if isinstance(axes, tuple | list) else (axes,)))
    if len(set(result)) != len(result):
        raise InvalidArgument(f"the axes {axes} name one axis twice")
    return result
