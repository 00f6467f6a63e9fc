"""The operators and methods of tensors. `Tensor` inherits them as far as type checkers know, and gets them here."""

# To mypy this module and those that it imports are one cycle, which it may enter anywhere.
# mypy: disable-error-code="has-type"

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from plait.array import elementwise, indexing, manipulation, products, statistics, updates
from plait.array.promotion import SCALARS
from plait.array.tensor import Tensor
from plait.base.errors import Error, InvalidArgument
from plait.base.ownership import ALONE, references
from plait.core import context, dispatch
from plait.core.scope import current
from plait.core.value import moved_to

Unary = Callable[[Any], Tensor]
Binary = Callable[[Any, Any], Tensor]

_OPERANDS = (Tensor, np.ndarray, list, tuple, *SCALARS)


def _swapped(op: Binary) -> Binary:
    return lambda self, other: op(other, self)


def _comparing(op: Binary) -> Any:
    return lambda self, other: op(self, other) if isinstance(other, _OPERANDS) else NotImplemented


def _in_place(op: Binary) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._update(op, other)


def _reducing(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`np.sum(x)` and its kin call the method of that name, with None for arguments that ours lack."""

    @functools.wraps(op)
    def method(self: Any, *args: Any, **options: Any) -> Tensor:
        if "out" in options:
            options = {name: option for name, option in options.items() if option is not None}
        return op(self, *args, **options)

    return method


def updated(x: Tensor, op: Binary, other: Any) -> Tensor:
    """The result of an augmented assignment, which must be like `x`."""
    result = op(x, other)
    if (new := result._value.spec) is not (old := x._value.spec) and not new.fits(old):
        error = InvalidArgument(f"the result would be {new}, which cannot replace {old}")
        raise error.at(dispatch.describe_call(f"{op.__name__} in place", [old]))
    return result


class Operators:
    __slots__ = ()

    __add__: ClassVar[Binary] = elementwise.add
    __radd__, __iadd__ = _swapped(__add__), _in_place(__add__)
    __sub__: ClassVar[Binary] = elementwise.subtract
    __rsub__, __isub__ = _swapped(__sub__), _in_place(__sub__)
    __mul__: ClassVar[Binary] = elementwise.multiply
    __rmul__, __imul__ = _swapped(__mul__), _in_place(__mul__)
    __truediv__: ClassVar[Binary] = elementwise.divide
    __rtruediv__, __itruediv__ = _swapped(__truediv__), _in_place(__truediv__)
    __floordiv__: ClassVar[Binary] = elementwise.floor_divide
    __rfloordiv__, __ifloordiv__ = _swapped(__floordiv__), _in_place(__floordiv__)
    __mod__: ClassVar[Binary] = elementwise.remainder
    __rmod__, __imod__ = _swapped(__mod__), _in_place(__mod__)
    __pow__: ClassVar[Binary] = elementwise.pow
    __rpow__, __ipow__ = _swapped(__pow__), _in_place(__pow__)
    __matmul__: ClassVar[Binary] = products.matmul
    __rmatmul__, __imatmul__ = _swapped(__matmul__), _in_place(__matmul__)
    __lshift__: ClassVar[Binary] = elementwise.bitwise_left_shift
    __rlshift__, __ilshift__ = _swapped(__lshift__), _in_place(__lshift__)
    __rshift__: ClassVar[Binary] = elementwise.bitwise_right_shift
    __rrshift__, __irshift__ = _swapped(__rshift__), _in_place(__rshift__)
    __xor__: ClassVar[Binary] = elementwise.bitwise_xor
    __rxor__, __ixor__ = _swapped(__xor__), _in_place(__xor__)
    __and__: ClassVar[Binary] = elementwise.bitwise_and
    __rand__, __iand__ = _swapped(__and__), _in_place(__and__)
    __or__: ClassVar[Binary] = elementwise.bitwise_or
    __ror__, __ior__ = _swapped(__or__), _in_place(__or__)
    __lt__: ClassVar[Binary] = elementwise.less
    __le__: ClassVar[Binary] = elementwise.less_equal
    __gt__: ClassVar[Binary] = elementwise.greater
    __ge__: ClassVar[Binary] = elementwise.greater_equal
    __eq__: Any = _comparing(elementwise.equal)
    __ne__: Any = _comparing(elementwise.not_equal)
    __hash__ = object.__hash__
    __neg__: ClassVar[Unary] = elementwise.negative
    __pos__: ClassVar[Unary] = elementwise.positive
    __abs__: ClassVar[Unary] = elementwise.abs
    __invert__: ClassVar[Unary] = elementwise.bitwise_invert
    __getitem__: ClassVar[Binary] = indexing.getitem

    astype: Callable[..., Tensor] = elementwise.astype
    sum: Callable[..., Tensor] = _reducing(statistics.sum)
    mean: Callable[..., Tensor] = _reducing(statistics.mean)
    max: Callable[..., Tensor] = _reducing(statistics.max)
    min: Callable[..., Tensor] = _reducing(statistics.min)
    any: Callable[..., Tensor] = _reducing(statistics.any)
    all: Callable[..., Tensor] = _reducing(statistics.all)
    argmax: Callable[..., Tensor] = _reducing(statistics.argmax)
    argmin: Callable[..., Tensor] = _reducing(statistics.argmin)

    @property
    def mT(self: Any) -> Tensor:
        """The tensor with its last two axes swapped."""
        return manipulation.matrix_transpose(self)

    @property
    def T(self: Any) -> Tensor:
        """The transpose of a matrix."""
        if self.ndim != 2:
            raise InvalidArgument("only a matrix has .T; use .mT or permute_dims").at(f"T({self._value.spec})")
        return self.mT

    def reshape(self: Any, *shape: Any) -> Tensor:
        """`x.reshape(2, 3)` or `x.reshape((2, 3))`."""
        return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)

    def __contains__(self: Any, item: Any) -> bool:
        return bool(statistics.any(self == item))

    def to_device(self: Any, device: Any, /, *, stream: Any = None) -> Tensor:
        """The same values on another device."""
        return Tensor(moved_to(self._value, context.context().find(device)))

    def _update(self: Any, op: Binary, other: Any) -> Any:
        self._rebind(updated(self, op, other)._value)
        return self

    def __setitem__(self: Any, key: Any, new: Any) -> None:
        try:
            if hasattr(self, "_is_selection") and references(self) <= _UNNAMED:
                raise InvalidArgument("x[a][b] = v would change a temporary tensor and be lost; write x[a, b] = v")
            update = updates.plan_update(self, key, new)
            old = self._value
            frame = current().frame  # which must first keep the old value, since a transform may go back to it
            is_alone = references(old) == ALONE + 1 and (frame is None or id(self) in frame.rebound)
            self._rebind(updates.apply_update(old, update, is_alone))
        except Error as error:
            raise error.at(dispatch.describe_call("setitem", [self._value.spec])) from None


class _Probe:
    count = 0

    def __setitem__(self, key: int, new: int) -> None:
        _Probe.count = references(self)


_Probe()[0] = 0
_UNNAMED = _Probe.count  # the references to an object that is being assigned into, if no name holds it

for _name, _member in vars(Operators).items():
    if callable(_member) or isinstance(_member, property):
        setattr(Tensor, _name, _member)
