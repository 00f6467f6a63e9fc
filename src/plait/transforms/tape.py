"""Reverse-mode autodiff on values: a handler that notes each op as it passes it down."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.base import dtypes
from plait.base.errors import Unimplemented
from plait.core import dispatch, scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Transform, Values
from plait.core.op import Op
from plait.core.trace import Trace
from plait.core.value import Value, full

Cotangents = Sequence[Value | None]


class Watched(Value):
    """A value that depends on a differentiated input. The tape holds its number alone, so it can be freed."""

    __slots__ = ("number",)
    number: int


class _Entry(NamedTuple):
    inputs: list[int | None]
    outputs: list[int | None]
    pull: Callable[[Cotangents], Cotangents]


class Tape(Transform):
    """Once it is closed, its values act as the plain values inside them."""

    name = "pt.grad"

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[_Entry] = []
        self._count = 0

    def require_open(self) -> None:
        pass

    def watch(self, value: Value) -> Value:
        if value.spec.dtype.kind not in dtypes.INEXACT:
            return value
        watched = Watched(value.spec, self, value)
        watched.number = self._count = self._count + 1
        return watched

    def unwrap(self, value: Value) -> Value:
        return value.payload if value.handler is self else value

    def _number(self, value: Any) -> int | None:
        return value.number if value.handler is self else None

    def record(
        self, inputs: Sequence[Value], results: Sequence[Value], pull: Callable[[Cotangents], Cotangents]
    ) -> Values:
        """Watch the results of a step whose `pull` maps their cotangents to those of its inputs."""
        if not self.is_open:
            return tuple(results)
        outputs = tuple(map(self.watch, results))
        self._entries.append(_Entry(list(map(self._number, inputs)), list(map(self._number, outputs)), pull))
        return outputs

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        inner, wanted = list(map(self.unwrap, inputs)), [value.handler is self for value in inputs]
        results = dispatch.execute(op, inner, attrs)

        def pull(cotangents: Cotangents) -> Cotangents:
            if op.vjp is None:
                raise Unimplemented("it has no derivative").at(dispatch.describe_call(op.name, [v.spec for v in inner]))
            return op.vjp(op.packed(tuple(cotangents)), inner, op.packed(results), wanted, **attrs)

        return self.record(inputs, results, pull)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        """One step for the whole graph, so that the device below still gets whole graphs."""
        wanted = tuple([value.handler is self for value in inputs])
        key = Tape, wanted
        if key not in graph.derived:
            graph.derived[key] = _split(graph, wanted)
        forward, backward, kept = graph.derived[key]
        inner = list(map(self.unwrap, inputs))
        results = dispatch.call(forward, inner)
        known = (*inner, *results)
        saved, outputs = [known[position] for position in kept], results[: len(graph.outputs)]
        specs = [value.spec for value in outputs]

        def pull(cotangents: Cotangents) -> Cotangents:
            pairs = [pair for pair in zip(cotangents, specs, strict=True) if pair[1].dtype.kind in dtypes.INEXACT]
            found = iter(dispatch.call(backward, saved + [full(spec, 0) if ct is None else ct for ct, spec in pairs]))
            return [next(found) if flag else None for flag in wanted]

        return self.record(inputs, outputs, pull)

    def to_numpy(self, value: Value) -> np.ndarray:
        return value.payload.handler.to_numpy(value.payload)

    def close(self) -> list[_Entry]:
        """Stop recording, and hand over the steps: a watched value that outlives the call must not keep them."""
        self.is_open, entries, self._entries = False, self._entries, []
        return entries

    def pull_back(
        self, entries: list[_Entry], outputs: Sequence[Value], cotangents: Cotangents, inputs: Sequence[Value]
    ) -> list[Value]:
        """The cotangents of `inputs`. It empties `entries` as it goes, which frees what each step saved."""
        totals: dict[int | None, Value] = {}

        def gather(numbers: Sequence[int | None], terms: Cotangents) -> None:
            for number, term in zip(numbers, terms, strict=True):
                if number is not None and term is not None:
                    totals[number] = totals[number] + term if number in totals else term

        gather(list(map(self._number, outputs)), cotangents)
        while entries:
            entry = entries.pop()
            arriving = [totals.pop(number, None) for number in entry.outputs]
            if any(ct is not None for ct in arriving):
                gather(entry.inputs, entry.pull(arriving))
        found = [totals.get(self._number(value)) for value in inputs]
        return [full(value.spec, 0) if ct is None else ct for value, ct in zip(inputs, found, strict=True)]


def _split(graph: Graph, wanted: Sequence[bool]) -> tuple[Graph, Graph, list[int]]:
    """A forward graph with extra outputs, a backward graph, and which forward inputs and outputs that one takes first.

    Only results that fill a buffer anyway are saved. Views and elementwise work are done again.
    """
    tracer, tape = Trace(records_lines=False), Tape()
    inputs = [tracer.placeholder(value.spec) for value in graph.inputs]
    with scope.changed(device=None), tracer.active():
        watched = [tape.watch(value) if flag else value for value, flag in zip(inputs, wanted, strict=True)]
        results = graph.replay(watched)
        outputs, forward_nodes = [tracer.own(tape.unwrap(value)) for value in results], list(tracer.nodes)
        inexact = [value for value in results if value.dtype.kind in dtypes.INEXACT]
        cotangents = [tracer.placeholder(value.spec) for value in inexact]
        sources = [value for value, flag in zip(watched, wanted, strict=True) if flag]
        joint, _ = tracer.finish(inputs, tape.pull_back(tape.close(), inexact, cotangents, sources))
    stored = [value for node in forward_nodes if not node.op.element for value in node.outputs]
    at_hand, needed, backward_nodes = {*inputs, *outputs, *stored}, set(joint.outputs), []
    for number, node in reversed(list(enumerate(joint.nodes))):
        if (number >= len(forward_nodes) and node.has_effect) or not (needed & set(node.outputs)) <= at_hand:
            backward_nodes.append(node)
            needed.update(node.inputs)
    # The backward graph reads its symbols off its inputs, so it keeps every input that has one.
    needed.update(value for value in inputs if not value.spec.is_static)
    outputs += [value for value in stored if value in needed and value not in outputs]
    kept = {value: position for position, value in enumerate(inputs + outputs) if value in needed}
    backward = Graph((*kept, *cotangents), tuple(backward_nodes[::-1]), joint.outputs)
    return Graph(tuple(inputs), tuple(forward_nodes), tuple(outputs)), backward, list(kept.values())
