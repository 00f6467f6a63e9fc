"""Tensors whose value can be replaced, by compiled functions too."""

from typing import Any, Self

from plait.array import indexing
from plait.array.convert import Operand, asarray
from plait.array.elementwise import add, subtract
from plait.array.operators import Binary, updated
from plait.array.tensor import Tensor
from plait.base.dtypes import DType
from plait.base.errors import Error, InvalidArgument
from plait.base.ownership import ALONE, references
from plait.core import context, dispatch, scope
from plait.core.handler import Device
from plait.core.state import Cell
from plait.core.value import Value


class Variable(Tensor):
    """Mutable state of a fixed shape, dtype and device, usable wherever a tensor is.

    Optimizers update the variables that are `trainable`.
    """

    __slots__ = ("_cell", "trainable")

    def __init__(self, initial: Operand, trainable: bool = True, *, dtype: Any = None, device: Any = None) -> None:
        value = asarray(initial, dtype=dtype, device=scope.current().device if device is None else device)._value
        if trace := scope.current().trace:  # each call of the function makes the variable anew
            value = trace.own(value)
        self._cell = Cell(value.handler.compact(value) if isinstance(value.handler, Device) else value)
        self.trainable = trainable

    @property
    def _value(self) -> Value:  # type: ignore[override]
        return self._cell.read()

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._cell.spec.shape

    @property
    def dtype(self) -> DType:
        return self._cell.spec.dtype

    @property
    def device(self) -> Device:
        return self._cell.spec.device or context.default_device()

    def read(self) -> Tensor:
        """The present value, which later assignments leave as it is."""
        return Tensor(self._cell.read())

    def assign(self, new: Operand) -> None:
        """Replace the value with one of the same shape, whose dtype promotes to this one's."""
        try:
            value = indexing.assignable(self, new)._value
            if value.shape != self.shape:
                raise InvalidArgument(f"a value of shape {value.shape} cannot replace it")
        except Error as error:
            raise error.at(dispatch.describe_call("assign", [self._cell.spec])) from None
        self._cell.write(value)

    def assign_add(self, amount: Operand) -> None:
        """Add to the value, atomically."""
        self._update(add, amount)

    def assign_sub(self, amount: Operand) -> None:
        """Subtract from the value, atomically."""
        self._update(subtract, amount)

    def _update(self, op: Binary, other: Any) -> Self:
        with self._cell.lock:
            self._cell.write(updated(self, op, other)._value)
        return self

    def __setitem__(self, key: Any, new: Any) -> None:
        cell = self._cell
        try:
            with cell.lock:
                update = indexing.plan_update(self, key, new)
                if scope.current().frame is not None:
                    return cell.write(indexing.apply_update(cell.read(), update, False))
                value, cell.value = cell.stored(), None
                try:
                    is_alone = references(value) == ALONE
                    value = self.device.receive(indexing.apply_update(value, update, is_alone))
                finally:
                    cell.value = value
        except Error as error:
            raise error.at(dispatch.describe_call("setitem", [cell.spec])) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(), self.trainable)

    def __copy__(self) -> Self:
        return type(self)(self.read(), self.trainable)
