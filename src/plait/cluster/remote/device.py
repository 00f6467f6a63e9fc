"""A device of a worker. Its payloads are handles to values that stay there."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from plait.base import dtypes
from plait.base.cache import Cache
from plait.base.errors import Error, ResourceExhausted, Unimplemented
from plait.base.names import DeviceName
from plait.cluster.net import frames
from plait.cluster.net import messages as m
from plait.cluster.net.interrupts import Interrupts
from plait.cluster.remote import shared, together
from plait.cluster.remote.program import Program, RemoteFunction
from plait.cluster.remote.stream import Handle, Stream
from plait.core import scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Device, Executable, Lowered, Values
from plait.core.op import Op
from plait.core.op_graphs import OpGraphs
from plait.core.spec import Spec
from plait.core.value import Value


class RemoteDevice(Device):
    priority = 2

    def __init__(self, name: DeviceName, stream: Stream) -> None:
        super().__init__(name)
        self.stream = stream
        """Replaced when the worker is, and with it goes every value."""
        self.groups: Cache[tuple[Stream, ...], list[Handle]] = Cache(16)
        self.cells: WeakValueDictionary[str, shared.SharedCell] = WeakValueDictionary()
        self._op_graphs = OpGraphs(self, 1024)
        self._specs: Cache[Hashable, Spec] = Cache(1024)

    def from_numpy(self, array: np.ndarray) -> Value:
        key = array.shape, array.dtype
        spec = self._specs.get(key) or self._specs.put(key, Spec(array.shape, dtypes.from_numpy(array.dtype), self))
        return Value(spec, self, self.stream.put(array))

    def to_numpy(self, value: Value) -> np.ndarray:
        if (size := value.spec.size * value.spec.dtype.itemsize) > frames.MEMORY_BYTES:
            raise ResourceExhausted(f"{size:,} bytes do not fit in this machine's memory").at(f"numpy({value.spec})")
        return self.stream.fetch(value.payload)

    def adopt(self, value: Value) -> Value:
        """Within a cluster, this worker takes the value from the other, and only once."""
        source, target, handle = value.handler, self.stream, value.payload
        if not isinstance(source, RemoteDevice) or source.stream.keeper is not target.keeper:
            return super().adopt(value)
        if handle.copies is None:
            handle.copies = {}
        stamp = target.failures, scope.current().cancellations  # a move that failed or was cancelled is tried again
        copy, stamped = handle.copies.get(target, (None, None))
        if copy is None or stamped != stamp:
            ticket, copy = source.stream.new_handle(), target.new_handle()
            source.stream.queue(m.Offer(ticket.id, *source.stream.ids_of((handle,))))
            source.stream.flush()
            with target.keeper.ordering(), Interrupts():  # the target would wait for ever for a dropped ticket
                target.queue(m.Receive(copy.id, source.stream.peer, ticket.id, target.origin()), is_risky=True)
                target.hold_for_transfer(ticket)
            target.flush()
            handle.copies[target] = copy, stamp
        return Value(value.spec.on(self), self, copy)

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        return self.call(self._op_graphs.get(op, [value.spec for value in inputs], attrs), inputs)

    def program(self, graph: Graph) -> Program:
        return graph.derived.get(self) or graph.derived.setdefault(self, Program(self, graph, {}, False))

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        return self.program(graph)(inputs)

    def prepare(self, graph: Graph) -> Callable[..., Any]:
        return self.program(graph).on_payloads

    def compile(self, graph: Graph, reusable: Mapping[int, int]) -> Executable:
        return RemoteFunction(self, graph, reusable)

    def overwrite(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> bool:
        if op.overwrite is None:
            return False
        graph = self._op_graphs.get(op, [value.spec for value in inputs], attrs)
        program = graph.derived.get((self, Op)) or graph.derived.setdefault(
            (self, Op), Program(self, graph, {0: 0}, False)
        )
        (inputs[0].payload,) = program.overwriting(inputs, [True])
        return True

    def call_together(
        self, members: Sequence[Device], graphs: Sequence[Graph], inputs: Sequence[Sequence[Value]]
    ) -> list[Values] | None:
        keeper = self.stream.keeper
        programs = {
            each: each.program(graph)
            for each, graph in zip(members, graphs, strict=True)
            if type(each) is RemoteDevice and each.stream.keeper is keeper
        }
        return together.call(list(programs.values()), inputs) if len(programs) == len(members) else None

    def share(self, name: str, variable: Any) -> None:
        variable._cell = shared.create(self, m.require_name(name, "a shared name"), variable._cell.stored())

    def shared(self, name: str) -> Any:
        return shared.lookup(self, m.require_name(name, "a shared name"))

    def unshare(self, name: str) -> None:
        """Delete a shared variable, for every client."""
        self.stream.ask(m.Unshare(0, m.require_name(name, "a shared name")))

    def usage(self) -> m.Usage:
        """What the worker holds for all its clients, once it has come to this point."""
        self.stream.ask(m.Ping(0))
        return m.Usage(*self.stream.ask_aside(m.Status(0)).info)

    def settle(self, values: Sequence[Value] = ()) -> None:
        self.stream.settle([value.payload for value in values])

    def clear_error(self) -> None:
        with suppress(Error):
            self.stream.ask(m.Forget(0))
        with suppress(Error):  # the loss of the worker counts as seen too
            self.stream.wait()

    def lower(self, graph: Graph, reusable: Mapping[int, int], target: str | None) -> Lowered:
        raise Unimplemented(f"{self} compiles on its worker; to see the code, lower the function for local tensors")

    def wait(self) -> None:
        self.stream.wait()

    @property
    def pending_transfers(self) -> int:  # type: ignore[override]
        return len(self.stream.transfers)
