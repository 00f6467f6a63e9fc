"""Immutable values, and the arithmetic in which the rules of primitives are written."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from plait.base.builtin import allocator
from plait.base.dims import Shape
from plait.base.dtypes import DType
from plait.core import dispatch, scope

if TYPE_CHECKING:
    from plait.core.handler import Device, Handler
    from plait.core.op import Op
    from plait.core.spec import Spec

PRIMITIVES: dict[str, "Op"] = {}


def _binary(name: str, swap: bool = False) -> Callable[["Value", "Value | complex"], "Value"]:
    def method(self: "Value", other: "Value | complex") -> "Value":
        operand = self.like(other)
        return PRIMITIVES[name](operand, self) if swap else PRIMITIVES[name](self, operand)

    return method


class Value:
    """What a tensor holds. The payload means something only to the handler: an array, a graph's name, a wrapped value.

    The operators apply primitives, so both sides have one shape and dtype; a Python number is spread to fit.
    """

    __slots__ = ("handler", "payload", "spec")

    def __init__(self, spec: "Spec", handler: "Handler", payload: Any = None) -> None:
        self.spec, self.handler, self.payload = spec, handler, payload

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    def like(self, other: "Value | complex") -> "Value":
        return other if isinstance(other, Value) else full(self.spec, other)

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swap=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swap=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swap=True)
    __and__, __or__, __xor__ = _binary("bitwise_and"), _binary("bitwise_or"), _binary("bitwise_xor")
    __lshift__, __rshift__ = _binary("bitwise_left_shift"), _binary("bitwise_right_shift")
    __lt__, __gt__ = _binary("less"), _binary("less", swap=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swap=True)
    eq, ne = _binary("equal"), _binary("not_equal")

    def __neg__(self) -> "Value":
        return PRIMITIVES["negative"](self)

    def __invert__(self) -> "Value":
        return PRIMITIVES["bitwise_invert"](self)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a value; use where")

    def __repr__(self) -> str:
        return f"Value({self.spec})"


blank_value = allocator(Value)
"""A value whose fields the caller must set, for the paths on which every call counts."""


def full(spec: "Spec", fill: complex) -> Value:
    """A value of that spec with `fill` in every element."""
    attrs = {"fill": fill, "shape": spec.shape, "dtype": spec.dtype}
    return dispatch.execute(PRIMITIVES["full"], (), attrs, near=spec.device)[0]


def moved_to(value: Value, device: "Device | None") -> Value:
    """The value on that device, by a step that transforms and executors see."""
    if device is None or value.spec.device is device:
        return value
    if dispatch.transform_for([value]) is not None:
        with scope.changed(device=device, placement="silent"):
            return PRIMITIVES["cast"](value, dtype=value.dtype)
    executor, source = scope.current().executor, value.spec.device
    if executor and source and value.handler is not source and not source.wraps:
        return executor.transfer(value, device)
    return device.receive(value)
