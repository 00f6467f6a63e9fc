"""The type of a value: its shape, dtype and device."""

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from plait.base import dims
from plait.base.dims import Dim, Poly, Shape, Symbol
from plait.base.dtypes import DType, as_dtype
from plait.base.errors import InvalidArgument, ResourceExhausted
from plait.base.interned import Interned

if TYPE_CHECKING:
    from plait.core.handler import Device

MAX_RANK = 64
MAX_BYTES = 1 << 56

_INT = frozenset({int})


class Spec(Interned):
    """A shape, a dtype and perhaps a device. A string in the shape names a size that is given at each call."""

    __slots__ = ("device", "dtype", "is_static", "shape", "size")

    def __new__(cls, shape: Iterable[Dim | str], dtype: Any, device: "Device | None" = None) -> "Spec":
        sizes: Any = shape if type(shape) is tuple and _INT.issuperset(map(type, shape)) else tuple(map(_as_dim, shape))
        return _find(sizes, dtype if type(dtype) is DType else as_dtype(dtype), device)

    def _build(self, shape: Shape, dtype: DType, device: "Device | None") -> None:
        if len(shape) > MAX_RANK:
            raise InvalidArgument(f"a tensor may have at most {MAX_RANK} axes, not {len(shape)}")
        known, self.is_static = dtype.itemsize, True
        for size in shape:
            if not isinstance(size, int):
                self.is_static = False
            elif size < 0:
                raise InvalidArgument(f"the shape {shape} has a negative size")
            else:
                known *= size or 1
        if known > MAX_BYTES:
            raise ResourceExhausted(f"a {dtype} tensor of shape {shape} is too large to allocate")
        self.shape, self.dtype, self.device = shape, dtype, device
        self.size = dims.product(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def on(self, device: "Device | None") -> "Spec":
        return self if device is self.device else _find(self.shape, self.dtype, device)

    def with_shape(self, shape: Iterable[Dim]) -> "Spec":
        return Spec(shape, self.dtype, self.device)

    def with_dtype(self, dtype: DType) -> "Spec":
        return self if dtype is self.dtype else Spec(self.shape, dtype, self.device)

    def fits(self, other: "Spec") -> bool:
        """Whether the two agree in all but the device."""
        return self.shape == other.shape and self.dtype is other.dtype

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def _find(shape: Shape, dtype: DType, device: "Device | None") -> Spec:
    return Spec._by_key((Spec, shape, dtype, id(device)), (shape, dtype, device))  # a device keeps specs of its own


def _as_dim(size: Any) -> Dim:
    if type(size) is int or type(size) is Poly:
        return size
    if isinstance(size, str):
        if not size.isidentifier():
            raise InvalidArgument(f"the name of a size must be an identifier, not {size!r}")
        return Symbol(size).dim
    try:
        return operator.index(size)
    except TypeError:
        raise InvalidArgument(f"a size must be an integer, or a name such as 'batch', not {size!r}") from None
