"""Sends each op to its handler: transforms first, then a device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from plait.base.dims import Undecidable
from plait.base.errors import Error, Unimplemented, user_line
from plait.core import context, scope
from plait.core.placement import place, require_placed, warn_once
from plait.core.scope import ROUTE, current

if TYPE_CHECKING:
    from plait.core.graph import Graph
    from plait.core.handler import Attrs, Device, Handler, Values
    from plait.core.op import Op
    from plait.core.value import Value

__all__ = ["call", "describe_call", "execute", "fallback", "is_direct", "place", "place_op"]


def execute(op: "Op", inputs: Sequence["Value"], attrs: "Attrs", near: "Device | None" = None) -> "Values":
    """Apply a primitive. It runs on `near` if neither the scope nor an input says where."""
    try:
        if (top := transform_for(inputs)) is not None:
            if inputs or near is None or current().device:
                return top.execute(op, inputs, attrs)
            with scope.changed(device=near):
                return top.execute(op, inputs, attrs)
        if op.move is not None:
            return op.move([value.handler.settled(value) for value in inputs], **attrs)
        device = place_op(op, inputs) or _unplaced(near if near and near.accepts(op) else None)
        handler, given = route(device, inputs)
        try:
            return handler.execute(op, given, attrs)
        except Unimplemented as error:
            with scope.changed(device=fallback(device, error), placement="silent"):
                return execute(op, inputs, attrs)
    except Error as error:
        if error.reason is None:
            error.at(describe_call(op.name, [value.spec for value in inputs]))
        raise


def call(graph: "Graph", inputs: Sequence["Value"], near: "Device | None" = None) -> "Values":
    """Run a graph, as one unit where its handler can."""
    active = current()
    key = inputs[0].handler if inputs else None, active[ROUTE]
    if (short_cut := graph.derived.get(key)) and (results := short_cut(*inputs)) is not None:
        return results
    if (top := transform_for(inputs)) is not None:
        try:
            return top.call(graph, inputs)
        except Undecidable:  # some derivatives need the sizes that the graph only names
            from plait.core.pieces import sized_for

            if (sized := sized_for(graph, inputs)) is graph:
                raise
        return top.call(sized, inputs)
    device = place(inputs) or _unplaced(near)
    if device.wraps and not all(device.accepts(node.op) for node in graph.nodes):
        return graph.replay(inputs, device)
    handler, given = route(device, inputs)
    try:
        results = handler.call(graph, given)
    except Unimplemented as error:
        with scope.changed(device=fallback(device, error), placement="silent"):
            return call(graph, inputs)
    if device is key[0] and given is inputs and active.is_direct() and (short_cut := device.short_cut(graph)):
        graph.derived[key] = short_cut
    return results


def transform_for(inputs: Sequence["Value"]) -> "Handler | None":
    """The handler of the highest level among the inputs and the active trace, unless all are devices."""
    top: Handler | None = current().trace
    level = top.level if top else 0
    for value in inputs:
        if value.handler.level > level:
            top, level = value.handler, value.handler.level
    return top


def place_op(op: "Op", inputs: Sequence["Value"]) -> "Device | None":
    """The device that the scope or the inputs choose, or the next best if that one does not accept the op."""
    device = place(inputs)
    if device is None or not device.wraps or device.accepts(op):
        return device
    with scope.changed(device=None):
        return place_op(op, [value for value in inputs if value.spec.device is not device]) or context.default_device()


def _unplaced(near: "Device | None") -> "Device":
    return near.at_home() if near else context.default_device()


def route(device: "Device", inputs: Sequence["Value"]) -> tuple["Handler", Sequence["Value"]]:
    """The handler in front of a device, and the inputs as that should get them."""
    active = current()
    if active.cancellations:
        scope.require_uncancelled()
    if active.placement != "silent":
        require_placed(inputs, device)
    if active.executor is not None:
        return active.executor.before(device), inputs
    handler = device.handler if active.observer is None else active.observer(device)
    for value in inputs:
        if value.handler is not device:
            return handler, [value if value.handler is device else device.receive(value) for value in inputs]
    return handler, inputs


def fallback(device: "Device", error: Unimplemented) -> "Device":
    """The CPU, if the context lets it do what `device` cannot. Otherwise this raises the error."""
    owner = context.context()
    if not owner.soft_placement or device is owner.cpu:
        raise error
    warn_once(f"soft {device}", f"{device} cannot run an op, so the CPU does: {error}", scope.blamed() or user_line())
    return owner.cpu


def is_direct(value: "Value") -> bool:
    """Whether an op on this value would, past any transform that wraps it, go straight to the device that holds it."""
    return current().is_direct() and place([value]) is value.spec.device


def describe_call(name: str, operands: Sequence[Any]) -> str:
    """How an error names a call, such as `add(float32[2], int64[3]) on CPU:0`."""
    devices = [device for operand in operands if (device := getattr(operand, "device", None))]
    device = current().device or max(devices, key=lambda d: d.priority, default=context.default_device())
    return f"{name}({', '.join(map(str, operands))}) on {device.short_name}"
