"""A client's graph, held to its types at every call, since compiled code checks nothing."""

from collections.abc import Callable
from typing import Any

from plait.base.cache import Cache
from plait.base.errors import InvalidArgument
from plait.base.ownership import ALONE, references
from plait.cluster.net.messages import Call, Define
from plait.core.graph import substitute_attr
from plait.core.handler import Device
from plait.core.spec import Spec
from plait.core.value import Value
from plait.formats import graph_encoding


class Program:
    def __init__(self, device: Device, request: Define) -> None:
        self.device, self.graph = device, graph_encoding.decode(request.graph.tobytes())
        self.is_function, self.reusable = request.is_function, dict(request.reusable)
        inputs, outputs = self.graph.inputs, self.graph.outputs
        if len(set(self.reusable.values())) != len(request.reusable) or not all(
            out < len(outputs) and source < len(inputs) and outputs[out].spec.fits(inputs[source].spec)
            for out, source in self.reusable.items()
        ):
            raise InvalidArgument("an output can replace only an input of its own type")
        nodes = self.graph.nodes
        is_one_op = len(nodes) == 1 and nodes[0].inputs == inputs and nodes[0].outputs == outputs
        self.only_node = nodes[0] if is_one_op else None
        """Set if the graph is just this, as that of an eager op is."""
        self._results: Cache[tuple[Spec, ...], tuple[Spec, ...]] = Cache(256)
        self._run: Callable[..., Any] | None = None

    def result_specs(self, values: list[Value]) -> tuple[Spec, ...]:
        """Raises unless the values suit the graph."""
        given = tuple([value.spec for value in values])
        if (found := self._results.get(given)) is not None:
            return found
        wanted = tuple(value.spec for value in self.graph.inputs)
        sizes = self.graph.bind(given) if len(given) == len(wanted) else {}
        if len(given) != len(wanted) or not all(map(Spec.fits, substitute_attr(wanted, sizes), given)):
            raise InvalidArgument(f"the graph takes {wanted!s:.300}, not {given!s:.300}")
        self.graph.require_sizes(sizes)
        results = substitute_attr(tuple(value.spec.on(self.device) for value in self.graph.outputs), sizes)
        return self._results.put(given, results)

    def run(self, request: Call, values: list[Value]) -> list[Value]:
        """The values must be held by the session's table, by this list and by nothing else to be overwritten."""
        device, specs = self.device, self.result_specs(values)
        free = [
            request.outputs[out] == request.inputs[source] and references(values[source]) == ALONE + 1
            for out, source in self.reusable.items()
        ]
        if self.is_function:
            self._run = self._run or device.compile(self.graph, self.reusable).run
            payloads = self._run(*values, *free)
        elif free == [True] and self._overwrite(values):
            return values[:1]
        else:
            self._run = self._run or (device.prepare(self.graph) if self.graph.is_static else None)
            if self._run is None:
                return list(device.call(self.graph, values))
            payloads = self._run(*[value.payload for value in values])
            if len(specs) == 1:
                return [Value(specs[0], device, payloads)]
        return [Value(spec, device, payload) for spec, payload in zip(specs, payloads, strict=True)]

    def _overwrite(self, values: list[Value]) -> bool:
        node = self.only_node
        if node is None or self.reusable != {0: 0} or not self.graph.is_static:
            return False
        return self.device.overwrite(node.op, values, node.attrs)
