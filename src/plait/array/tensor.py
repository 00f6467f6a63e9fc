"""The handle through which users hold a value."""

import math
import operator
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from plait.base import dims
from plait.base.builtin import allocator
from plait.base.dtypes import DType
from plait.base.errors import FailedPrecondition, InvalidArgument, is_ours
from plait.core import context, scope
from plait.core.handler import Device
from plait.core.spec import Spec
from plait.core.state import fetch
from plait.core.value import Value

if TYPE_CHECKING:
    from plait.array.operators import Operators
else:
    Operators = object  # `plait.array.operators` attaches the real ones, since they are built on this class


_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class DebugInfo(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    nbytes: Any


def unshared(value: Value) -> Value:
    """The value in memory of its own, which matters only to those who share memory through DLPack or NumPy."""
    holder = value.handler.settled(value).handler
    return holder.compact(value) if isinstance(holder, Device) else value


def shown_shape(spec: Spec) -> tuple[Any, ...]:
    """Of a tensor whose parts differ in length. Plait's own functions get the symbols that stand for those."""
    if is_ours(sys._getframe(2)):
        return spec.shape
    return tuple(size if isinstance(size, int) else None for size in spec.shape)


def _summary(array: np.ndarray, prefix: str) -> str:
    edge = 3 if array.ndim <= 2 else 2 if array.ndim == 3 else 1
    if math.prod(min(size, 2 * edge) for size in array.shape) > 256:  # NumPy would print both ends of every axis
        return f"{_summary(array.flat[:6], prefix)[:-1]}, ...]"
    formats: Any = {"object": lambda item: repr(item) if len(item) <= 40 else f"{item[:40]!r}..."}
    return np.array2string(array, separator=", ", prefix=prefix, threshold=100, edgeitems=edge, formatter=formats)


def _unpickled(array: np.ndarray) -> "Tensor":
    return Tensor(context.default_device().from_numpy(array))


class Tensor(Operators):
    """An array on a device. Make one with `pt.asarray`, `pt.zeros` and the like.

    `x[i] = v` and `x += y` give this one object a new value; no other tensor changes.
    """

    __slots__ = ("__weakref__", "_is_selection", "_value")
    __array_priority__ = 100  # so that a NumPy array on the left defers to our operators

    def __init__(self, value: Value) -> None:
        if not isinstance(value, Value):
            raise InvalidArgument("make a tensor with pt.asarray").at(f"Tensor({type(value).__name__})")
        self._value = value

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis. Under `signature=`, a named size is a symbol. One that differs among parts is None."""
        spec = self._value.spec
        return spec.shape if spec.is_static or self._value.handler.level else shown_shape(spec)

    @property
    def dtype(self) -> DType:
        return self._value.spec.dtype

    @property
    def device(self) -> Device:
        """Where ops on this tensor run."""
        return self._value.spec.device or context.default_device()

    @property
    def backing_device(self) -> Device:
        """Where its bytes are. That is `device`, unless that one wraps tensors of another."""
        inner = self.payload if self.device.wraps else None
        return inner.backing_device if isinstance(inner, Tensor) else self.device

    @property
    def payload(self) -> Any:
        """What its device gave to `wrap`, if that is a `pt.Device` of the user's. Otherwise None."""
        value = self._value
        return value.handler.payload_of(value)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return self._value.spec.size

    @property
    def nbytes(self) -> Any:
        return self.size * self.dtype.itemsize

    def numpy(self) -> np.ndarray:
        """The contents as a read-only NumPy array."""
        array = fetch(self._value).view()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        """The one element, as a Python scalar."""
        value = self._value
        array = fetch(value)
        if array.size != 1:
            raise InvalidArgument("only a tensor of one element is a number or a truth value").at(f"item({value.spec})")
        return array.item()

    def debug_info(self) -> DebugInfo:
        """How the tensor lies on its device: its `shape`, its `strides` in bytes, and the `nbytes` of its elements."""
        value, wrapped = self._value, self.payload
        inner = value.payload if wrapped is None else wrapped
        if isinstance(inner, Tensor):
            return inner.debug_info()
        packed = tuple(step * self.dtype.itemsize for step in dims.row_major(value.shape))
        return DebugInfo(self.shape, getattr(inner, "strides", packed), self.nbytes)

    def _rebind(self, value: Value) -> None:
        if frame := scope.current().frame:
            frame.rebound.setdefault(id(self), (self, self._value))
        self._value = value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        value = self._value
        if value.handler.is_differentiated(value):
            reason = "NumPy would drop this tensor's derivative; use Plait's function, or .numpy() for the values alone"
            raise FailedPrecondition(reason).at(f"np.asarray({value.spec})")
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *_API_VERSIONS):
            raise InvalidArgument(f"the Array API versions are {', '.join(_API_VERSIONS)}, not {api_version!r}")
        return sys.modules["plait"]

    def __dlpack__(
        self, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        from plait.array import dlpack

        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        from plait.array import dlpack

        return dlpack.device_of(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in ("int", "uint") or self.ndim:
            raise InvalidArgument(f"only an integer tensor with no axes is an index, not {self._value.spec}")
        return operator.index(self.item())

    def __format__(self, pattern: str) -> str:
        return format(self.item(), pattern) if pattern else repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidArgument("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[position] for position in range(len(self)))

    def __copy__(self) -> Self:
        return type(self)(self._value)

    def __deepcopy__(self, memo: object) -> Self:
        return type(self)(unshared(self._value)) if type(self) is Tensor else self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """It comes back on the default device."""
        return _unpickled, (self.numpy(),)

    def __repr__(self) -> str:
        name = type(self).__name__
        try:
            value = self._value
            contents = value.handler.settled(value).handler.summary(value) or _summary(self.numpy(), f"{name}(")
        except Exception:  # a user's device may raise anything
            contents = "<no value>"
        contents = contents if len(contents) < 1500 else f"{contents[:1500]}..."
        return f"{name}({contents}, shape={self.shape}, dtype={self.dtype}, device={self.device.short_name})"


blank_tensor = allocator(Tensor)
