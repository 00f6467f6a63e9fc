"""Graphs of one op, for devices that run an eager op as they would a function."""

from collections.abc import Hashable, Sequence

from plait.base.cache import Cache
from plait.core.graph import Graph, Node, attr_key
from plait.core.handler import Attrs, Device
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import Value


class OpGraphs:
    """Equal calls get the same graph, and so share what was compiled for it."""

    def __init__(self, device: Device, limit: int) -> None:
        self._device = device
        self._known: Cache[Hashable, Graph] = Cache(limit)

    def get(self, op: Op, given: Sequence[Spec], attrs: Attrs) -> Graph:
        key = op, *given, attr_key(tuple(attrs.items()))
        if graph := self._known.get(key):
            return graph
        device, specs = self._device, op.unpacked(op.infer(*given, **attrs))
        inputs, outputs = (tuple(Value(spec.on(device), device) for spec in side) for side in (given, specs))
        return self._known.put(key, Graph(inputs, (Node(op, inputs, attrs, outputs),), outputs, op.name))
