"""Tensors whose value can be replaced, by compiled functions too."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from plait.array import updates
from plait.array.convert import Operand, asarray
from plait.array.elementwise import add, subtract
from plait.array.operators import Binary, updated
from plait.array.tensor import Tensor, shown_shape, unshared
from plait.base.dtypes import DType
from plait.base.errors import Error, FailedPrecondition, InvalidArgument
from plait.base.ownership import ALONE, references
from plait.core import context, dispatch, scope
from plait.core.handler import Device
from plait.core.placement import require_placed
from plait.core.scope import PLAIN, current
from plait.core.state import Cell
from plait.core.value import Value

_AS_IT_IS = nullcontext()


class Variable(Tensor):
    """Mutable state of a fixed shape, dtype and device, usable wherever a tensor is.

    Optimizers update the variables that are `trainable`. One with a `shared_name` enters its device's resources,
    where `Variable.lookup` finds it.
    """

    __slots__ = ("_cell", "trainable")

    def __init__(
        self,
        initial: Operand,
        trainable: bool = True,
        *,
        dtype: Any = None,
        device: Any = None,
        shared_name: str | None = None,
    ) -> None:
        value = asarray(initial, dtype=dtype, device=scope.current().device if device is None else device)._value
        if trace := scope.current().trace:  # each call of the function makes the variable anew
            value = trace.own(value)
        self._cell, self.trainable = Cell(unshared(value)), trainable
        if shared_name is not None:
            if value.handler.level:
                raise FailedPrecondition("a shared variable must be made outside pt.function").at("Variable")
            self.device.share(shared_name, self)

    @staticmethod
    def _over(cell: Cell, trainable: bool) -> "Variable":
        """A variable whose storage exists already."""
        variable = Variable.__new__(Variable)
        variable._cell, variable.trainable = cell, trainable
        return variable

    @staticmethod
    def lookup(shared_name: str, device: Any = None) -> "Variable":
        """The variable that was made on that device with that `shared_name`."""
        holder = (dispatch.place([]) or context.default_device()) if device is None else context.context().find(device)
        found = holder.shared(shared_name)
        if not isinstance(found, Variable):
            raise InvalidArgument(f"the resource {shared_name!r} is a {type(found).__name__}").at("Variable.lookup")
        return found

    @property
    def _value(self) -> Value:  # type: ignore[override]
        return self._cell.read()

    @property
    def shape(self) -> tuple[Any, ...]:
        spec = self._cell.spec
        return spec.shape if spec.is_static or current().trace else shown_shape(spec)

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
            if current() is PLAIN and not self._is_far(new):
                value = updates.assignable(self, new)._value
            else:
                scope.require_uncancelled()  # a value that is ready needs no op, which would have noticed
                with self._at_home():
                    value = updates.assignable(self, new)._value
                    require_placed([value], self.device)
            if value.shape != self._cell.spec.shape:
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
            if current() is PLAIN and not self._is_far(other):
                result = updated(self, op, other)
            else:
                with self._at_home():
                    result = updated(self, op, other)
            self._cell.write(result._value)
        return self

    def _is_far(self, operand: Any) -> bool:
        return isinstance(operand, Tensor) and operand._value.spec.device is not self._cell.spec.device

    def _at_home(self) -> AbstractContextManager[None]:
        """An assignment runs at the variable, whatever the scope or the operand's device."""
        device = self._cell.spec.device
        return _AS_IT_IS if device is None else scope.changed(device=device.at_home())

    def __setitem__(self, key: Any, new: Any) -> None:
        cell = self._cell
        try:
            with cell.lock, _AS_IT_IS if current() is PLAIN and not self._is_far(new) else self._at_home():
                update = updates.plan_update(self, key, new)
                if scope.current().frame or scope.current().executor or self.device.wraps:
                    return cell.write(updates.apply_update(cell.read(), update, False))
                value, cell.value = cell.stored(), None
                try:
                    is_alone = references(value) == ALONE
                    value = cell.placed(updates.apply_update(value, update, is_alone))
                finally:
                    cell.value = value
        except Error as error:
            raise error.at(dispatch.describe_call("setitem", [cell.spec])) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(), self.trainable)

    def __copy__(self) -> Self:
        return type(self)(self.read(), self.trainable)
