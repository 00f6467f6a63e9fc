"""A traced branch, loop or rule is one op on one device. Its results then go where eager code would have left them."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from plait.core import context, dispatch, scope
from plait.core.graph import Graph
from plait.core.handler import Device
from plait.core.value import Value, moved_to


def as_one_op() -> AbstractContextManager[None]:
    """The scope in which to issue the op. Its bodies have met the placement policy already."""
    return scope.changed(placement="silent")


def beside(flag: Value, operands: Iterable[Value]) -> Value:
    """A predicate on its branches' device, so that it does not draw them to its own."""
    if flag.spec.device is None or flag.spec.device.group:
        return flag
    return moved_to(flag, dispatch.place(operands) or context.default_device())


def output_homes(graph: Graph, fed_back: Sequence[tuple[Value, Value]]) -> list[Device]:
    """The device of each output. In a loop, an input that is fed an output draws all that it reaches to that device."""
    drawn: dict[Value, Device] = {}
    default = context.default_device()

    def home(value: Value) -> Device:
        return drawn.get(value) or value.spec.device or default

    while moved := {start: home(end) for start, end in fed_back if home(end).priority > home(start).priority}:
        drawn |= moved
        for node in graph.nodes:
            if sources := [drawn[value] for value in node.inputs if value in drawn]:
                drawn |= {value: _strongest(home(value), *sources) for value in node.outputs}
    return list(map(home, graph.outputs))


def sent_home(values: Sequence[Value], *homes: Sequence[Device | None]) -> list[Value]:
    """Each body gives a home for each value, or None to leave it. Parallel values stay, since they have many parts."""
    return [
        moved_to(value, _strongest(*devices))
        if value.spec.device and not value.spec.device.group and (devices := list(filter(None, wanted)))
        else value
        for value, *wanted in zip(values, *homes, strict=True)
    ]


def _strongest(*devices: Device) -> Device:
    return max(devices, key=lambda device: device.priority)
