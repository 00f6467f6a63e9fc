"""Sends each op to its handler: transforms first, then a device."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from plait.base.errors import Error
from plait.core import context, scope

if TYPE_CHECKING:
    from plait.core.graph import Graph
    from plait.core.handler import Attrs, Device, Handler, Values
    from plait.core.op import Op
    from plait.core.value import Value


def execute(op: "Op", inputs: Sequence["Value"], attrs: "Attrs", near: "Device | None" = None) -> "Values":
    """Apply a primitive. It runs on `near` if neither the scope nor an input says where."""
    try:
        handler, inputs = route(inputs, near)
        return handler.execute(op, inputs, attrs)
    except Error as error:
        if error.reason is None:
            error.at(describe_call(op.name, [value.spec for value in inputs]))
        raise


def call(graph: "Graph", inputs: Sequence["Value"], near: "Device | None" = None) -> "Values":
    """Run a graph, as one unit where its handler can."""
    handler, inputs = route(inputs, near)
    return handler.call(graph, inputs)


def route(inputs: Sequence["Value"], near: "Device | None" = None) -> tuple["Handler", Sequence["Value"]]:
    """The handler for an op on these inputs, and the inputs as it should get them."""
    active = scope.current()
    top: Handler | None = active.trace
    level = top.level if top else 0
    for value in inputs:
        if value.handler.level > level:
            top, level = value.handler, value.handler.level
    if top is not None:
        return top, inputs
    device = place(inputs) or near or context.default_device()
    handler = device if active.observer is None else active.observer(device)
    for value in inputs:
        if value.handler is not device:
            return handler, [device.receive(value) for value in inputs]
    return handler, inputs


def place(inputs: Iterable["Value"]) -> "Device | None":
    """The device that the scope or the inputs choose."""
    chosen = scope.current().device
    if chosen is None:
        for value in inputs:
            device = value.spec.device
            if device is not None and (chosen is None or device.priority > chosen.priority):
                chosen = device
    return chosen


def describe_call(name: str, operands: Sequence[Any]) -> str:
    """How an error names a call, such as `add(float32[2], int64[3]) on CPU:0`."""
    devices = [device for operand in operands if (device := getattr(operand, "device", None))]
    device = scope.current().device or max(devices, key=lambda d: d.priority, default=context.default_device())
    return f"{name}({', '.join(map(str, operands))}) on {device.short_name}"
