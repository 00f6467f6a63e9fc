"""What flows between nodes: tensors, sequences, absent optionals, and arrays that are known while tracing."""

import math
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.cache import cached_property
from plait.base.dims import Poly, Undecidable
from plait.base.dtypes import DType
from plait.base.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from plait.core import scope
from plait.core.graph import MAX_NODES


class Known:
    """A constant, or integers that depend on sizes alone."""

    def __init__(self, array: Any, dtype: DType | None = None) -> None:
        array = np.asarray(array, object if dtype and dtype.kind in dtypes.INTEGER else None)
        self.dtype = dtype or dtypes.from_numpy(array.dtype)
        self.is_symbolic = array.dtype == object and any(type(item) is Poly for item in array.flat)
        self.array = array if self.is_symbolic else array.astype(self.dtype.dtype, copy=False)
        self.shape, self.size = array.shape, array.size

    def tensor(self) -> Tensor:
        if self.size == 1:  # so that the compiler sees the number
            return pt.full(self.shape, self.array.item(), dtype=self.dtype)
        if self.is_symbolic:
            return pt.stack([pt.full((), item, dtype=self.dtype) for item in self.array.flat]).reshape(self.shape)
        return Tensor(self._constant._value)

    @cached_property
    def _constant(self) -> Tensor:
        with untraced():
            return pt.asarray(self.array, copy=False if self.dtype is not dtypes.string else None)


Value: TypeAlias = Tensor | Known | list[Any] | None


def untraced() -> AbstractContextManager[None]:
    """Ops in this block run at once, on the default device."""
    return scope.changed(trace=None, frame=None, device=None, observer=None)


def is_tracing() -> bool:
    return scope.current().trace is not None


def tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor | Known):
        raise InvalidArgument(f"it needs a tensor, but got {'nothing' if value is None else 'a sequence'}")
    return value if isinstance(value, Tensor) else value.tensor()


def require_few(count: Any, what: str) -> None:
    """For what becomes a Python object each. A small file can ask for billions."""
    if isinstance(count, int) and count > MAX_NODES:
        raise ResourceExhausted(f"it has {count:,} {what}, and the limit is {MAX_NODES:,}")


def sizes(value: Value) -> list[Any]:
    """The elements as Python numbers or symbolic sizes. A traced tensor has none, so its model runs op by op."""
    if isinstance(value, Known):
        return list(value.array.ravel().tolist())
    if (given := tensor(value)).size == 0:
        return []
    require_few(given.size, "numbers in a shape or a setting")
    try:
        return list(given.numpy().ravel().tolist())
    except FailedPrecondition:
        raise FailedPrecondition("a shape or a setting depends on the values in a tensor") from None


def numbers(value: Value) -> list[Any]:
    if Poly in map(type, items := sizes(value)):
        raise Undecidable(f"the numbers {items} are not known until the model is called")
    return items


def only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgument(f"it needs one number, but got {len(items)}")
    return items[0]


def extremes(dtype: DType) -> tuple[float, float]:
    if dtype is dtypes.bool_:
        return False, True
    return (-math.inf, math.inf) if dtype.kind == "float" else dtype.limits
