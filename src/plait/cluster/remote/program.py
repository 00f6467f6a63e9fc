"""A graph that is sent once to a remote device, and then called by its id."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from plait.base.cache import Cache
from plait.base.errors import ResourceExhausted
from plait.base.forking import ProcessLock
from plait.base.ownership import ALONE, references
from plait.cluster.net import frames
from plait.cluster.net.messages import Call, Define
from plait.cluster.remote.stream import BATCH, Handle, Stream
from plait.core.graph import Graph, Node, substitute_attr
from plait.core.handler import Executable, Values
from plait.core.scope import current
from plait.core.spec import Spec
from plait.core.value import Value
from plait.devices.cpu.work import LARGE_WORK
from plait.formats import graph_encoding
from plait.primitives.assembly import place
from plait.primitives.indexing import scatter

if TYPE_CHECKING:
    from plait.cluster.remote.device import RemoteDevice

MAX_OPERANDS = 50_000


class Program:
    def __init__(self, device: "RemoteDevice", graph: Graph, reusable: Mapping[int, int], is_function: bool) -> None:
        operands = graph.inputs + graph.outputs
        if len(operands) > MAX_OPERANDS:
            raise ResourceExhausted(
                f"a remote call may have {MAX_OPERANDS:,} inputs and outputs, not {len(operands):,}"
            )
        self.device, self.graph, self.reusable, self.is_function = device, graph, reusable, is_function
        self._encoded, self._handle = graph_encoding.encode(graph), Handle()
        self._handle.stream = None  # type: ignore[assignment]
        self._specs: Cache[tuple[Spec, ...], tuple[Spec, ...]] = Cache(256)
        self._defining = ProcessLock()
        names = {node.op.name for node in _nodes(graph)}
        self.can_loop, self.has_collective = not names.isdisjoint(("while_loop", "scan")), "collective" in names
        values = [*operands, *[value for node in graph.nodes for value in node.outputs]]
        self.is_small = (
            not (is_function or self.can_loop or graph.has_effect or len(operands) > BATCH)
            and all(value.spec.is_static and value.spec.size < LARGE_WORK for value in values)
            and all(node.op.element or node.op.loops for node in graph.nodes)
        )
        """If so, it cannot fail by itself, and is not worth a message of its own."""
        self.is_awaited = not is_function and _may_assign(graph)
        """If so, its errors are raised at the call. Later, `x` would have given up its value for a failed one."""

    def id_on(self, stream: Stream) -> int:
        if self._handle.stream is not stream:
            with self._defining():  # a second definition would free the first, under the thread that is calling it
                if self._handle.stream is not stream:
                    handle, code = stream.new_handle(), frames.as_array(self._encoded)
                    stream.queue(Define(handle.id, code, self.is_function, list(self.reusable.items())), is_risky=True)
                    self._handle = handle
        return self._handle.id

    def _start(self, stream: Stream, inputs: Sequence[Handle], outputs: Sequence[Handle], awaits: bool) -> None:
        call = Call(self.id_on(stream), stream.ids_of(inputs), [handle.id for handle in outputs])
        if awaits:  # an earlier error must not be raised after the change
            stream.settle(inputs)
        if self.is_small and not current().cancellations:
            return stream.submit(call)
        call.origin = stream.origin(self.can_loop)
        stream.queue(call, is_risky=True)
        try:
            stream.flush()
            if awaits:
                stream.settle(outputs)
        except BaseException as error:
            if self.reusable:  # some variables may be overwritten, so all must take their new values
                vars(error)["_results"] = tuple(outputs)
            raise

    def on_payloads(self, *inputs: Handle) -> Any:
        stream = self.device.stream
        new = stream.new_handle
        outputs = (new(),) if len(self.graph.outputs) == 1 else tuple([new() for _ in self.graph.outputs])
        self._start(stream, inputs, outputs, self.is_awaited)
        return outputs[0] if len(outputs) == 1 else outputs

    def __call__(self, inputs: Sequence[Value]) -> Values:
        return self.started(inputs, self.is_awaited)

    def started(self, inputs: Sequence[Value], awaits: bool = False) -> Values:
        results = self.new_results(stream := self.device.stream, inputs)
        self._start(stream, [value.payload for value in inputs], [value.payload for value in results], awaits)
        return results

    def new_results(self, stream: Stream, inputs: Sequence[Value]) -> Values:
        return tuple([Value(spec, self.device, stream.new_handle()) for spec in self.result_specs(inputs)])

    def result_specs(self, inputs: Sequence[Value]) -> tuple[Spec, ...]:
        given = () if self.graph.is_static else tuple([value.spec for value in inputs])
        if (found := self._specs.get(given)) is not None:
            return found
        self.graph.require_sizes(sizes := self.graph.bind(given))
        specs = tuple(value.spec.on(self.device) for value in self.graph.outputs)
        return self._specs.put(given, substitute_attr(specs, sizes))

    def overwriting(self, inputs: Sequence[Value], free: Sequence[bool]) -> tuple[Handle, ...]:
        """An input that is free, and whose handle no other value shares, is also the output that replaces it."""
        kept = {}
        for (out, source), is_free in zip(self.reusable.items(), free, strict=True):
            handle = inputs[source].payload
            if is_free and references(handle) == ALONE + 1:
                kept[out], handle.copies = handle, None
        stream = self.device.stream
        outputs = tuple([kept.get(out) or stream.new_handle() for out in range(len(self.graph.outputs))])
        self._start(stream, [value.payload for value in inputs], outputs, self.is_awaited)
        return outputs


class RemoteFunction(Executable):
    def __init__(self, device: "RemoteDevice", graph: Graph, reusable: Mapping[int, int]) -> None:
        super().__init__(device, graph, reusable)
        self._program = Program(device, graph, reusable, is_function=True)

    def run(self, *arguments: Any) -> tuple[Any, ...]:
        count = len(self.graph.inputs)
        return self._program.overwriting(arguments[:count], arguments[count:])


def _may_assign(graph: Graph) -> bool:
    """Whether it is the op of `x[i] = v`. A function that changes a tensor waits by itself."""
    if len(graph.nodes) != 1:
        return False
    (node,) = graph.nodes
    return node.op is place or (node.op is scatter and node.attrs["mode"] == "set")


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.subgraphs:
            yield from _nodes(inner)
