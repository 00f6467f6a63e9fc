"""The handler that records ops as a graph instead of running them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from plait.base.errors import FailedPrecondition, ResourceExhausted, user_line
from plait.core import dispatch, scope
from plait.core.graph import MAX_NODES, Graph, Node
from plait.core.handler import Attrs, Transform, Values
from plait.core.op import Op
from plait.core.placement import require_placed
from plait.core.spec import Spec
from plait.core.value import Value


class Trace(Transform):
    """Records every op issued while it is active. A value from outside becomes one more input, and is `captured`."""

    name = "a traced function"

    def __init__(self, records_lines: bool = True) -> None:
        super().__init__()
        self.records_lines = records_lines
        self.nodes: list[Node] = []
        self.captured: dict[Value, Value] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with scope.changed(trace=self), scope.blaming(None):
                yield
        finally:
            self.is_open = False

    def placeholder(self, spec: Spec) -> Value:
        return Value(spec, self)

    def own(self, value: Value) -> Value:
        if value.handler is self:
            return value
        if value not in self.captured:
            if isinstance(value.handler, Transform):
                value.handler.require_open()
            self.captured[value] = self.placeholder(value.spec)
        return self.captured[value]

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        self.require_open()
        if len(self.nodes) >= MAX_NODES:
            raise ResourceExhausted(f"a graph may hold {MAX_NODES:,} ops; write long loops with pt.scan")
        device = None if op.move else dispatch.place_op(op, inputs)
        specs = op.unpacked(op.infer(*[value.spec for value in inputs], **attrs))
        if self.records_lines and device and not op.move:
            require_placed(inputs, device)
        outputs = tuple([Value(spec if op.move else spec.on(device), self) for spec in specs])
        line = scope.blamed() or (user_line() if self.records_lines else None)
        self.nodes.append(
            Node(op, tuple([x if x.handler is self else self.own(x) for x in inputs]), attrs, outputs, line)
        )
        return outputs

    def to_numpy(self, value: Value) -> np.ndarray:
        self.require_open()
        raise FailedPrecondition(
            f"{user_line()}: a traced tensor ({value.spec}) has no value yet; branch on it with pt.where or pt.cond, "
            "loop with pt.while_loop, or return it and read it outside the function"
        )

    def finish(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> tuple[Graph, Values]:
        """The graph, whose inputs are `inputs` and then one for each captured value, and those captured values."""
        results = tuple(map(self.own, outputs))
        graph, captured = Graph((*inputs, *self.captured.values()), tuple(self.nodes), results), tuple(self.captured)
        self.nodes, self.captured = [], {}  # the graph's values point here, and must not keep tensors alive
        return graph, captured


def trace(
    fn: Callable[..., Iterable[Value]], specs: Iterable[Spec], records_lines: bool = True
) -> tuple[Graph, Values]:
    """The graph of a function from values to values, and what it captured."""
    tracer = Trace(records_lines)
    inputs = [tracer.placeholder(spec) for spec in specs]
    with tracer.active():
        return tracer.finish(inputs, fn(*inputs))
