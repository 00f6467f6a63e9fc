"""Reverse-mode autodiff on values: a handler that notes each op as it passes it down."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.base import dtypes
from plait.base.errors import Unimplemented, user_line
from plait.core import dispatch, scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Transform, Values
from plait.core.op import Op
from plait.core.trace import Trace
from plait.core.value import Value, full
from plait.transforms.rules import Flags, HigherOrder, Pull, Tangents, chosen, derived, filled, placed, present

_BACKWARD = " (backward)"


class Watched(Value):
    """A value that depends on a differentiated input. The tape holds its number alone, so it can be freed."""

    __slots__ = ("number",)
    number: int


class _Entry(NamedTuple):
    inputs: list[int | None]
    outputs: list[int | None]
    pull: Pull
    line: str | None


def no_derivative(op: Op, inputs: Sequence[Value]) -> Unimplemented:
    error = Unimplemented("it has no derivative; give it one with pt.custom_vjp, or use pt.stop_gradient on its inputs")
    return error.at(dispatch.describe_call(op.name, [value.spec for value in inputs]), scope.blamed())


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

    def record(self, inputs: Sequence[Value], results: Sequence[Value], pull: Pull) -> Values:
        """Watch the results of a step whose `pull` maps their cotangents to those of its inputs."""
        if not self.is_open:
            return tuple(results)
        outputs = tuple(map(self.watch, results))
        active = scope.current()
        is_shown = active.trace.records_lines if active.trace else active.observer is not None
        line = scope.blamed() or (user_line() if is_shown else None)
        self._entries.append(_Entry(list(map(self._number, inputs)), list(map(self._number, outputs)), pull, line))
        return outputs

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        inner, wanted = list(map(self.unwrap, inputs)), [value.handler is self for value in inputs]
        if isinstance(op, HigherOrder) and self.is_open:
            return self.record(inputs, *op.with_pullback(inner, tuple(wanted), **attrs))
        results = dispatch.execute(op, inner, attrs)

        def pull(cotangents: Tangents) -> Tangents:
            if op.vjp is None:
                raise no_derivative(op, inner)
            return op.vjp(op.packed(tuple(cotangents)), inner, op.packed(results), wanted, **attrs)

        return self.record(inputs, results, pull)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        """One step for the whole graph, so that the device below still gets whole graphs."""
        inner = list(map(self.unwrap, inputs))
        if not self.is_open:
            return dispatch.call(graph, inner)
        wanted = tuple([value.handler is self for value in inputs])
        forward, backward, kept, reached, used = derived(graph, split, wanted)
        if not any(used):
            return dispatch.call(graph, inner)
        results = dispatch.call(forward, inner)
        known = (*inner, *results)
        saved, outputs = [known[position] for position in kept], results[: len(reached)]
        watched = chosen(outputs, reached)
        specs = [value.spec for value in watched]

        def pull(cotangents: Tangents) -> Tangents:
            given = [full(spec, 0) if ct is None else ct for ct, spec in zip(cotangents, specs, strict=True)]
            found = placed(dispatch.call(backward, saved + given), wanted)
            return [ct if flag else None for ct, flag in zip(found, used, strict=True)]

        recorded = iter(self.record(inputs, watched, pull))
        return tuple([next(recorded) if flag else value for value, flag in zip(outputs, reached, strict=True)])

    def to_numpy(self, value: Value) -> np.ndarray:
        return value.payload.handler.to_numpy(value.payload)

    def close(self) -> list[_Entry]:
        """Stop recording, and hand over the steps: a watched value that outlives the call must not keep them."""
        self.is_open, entries, self._entries = False, self._entries, []
        return entries

    def pull_back(
        self, entries: list[_Entry], outputs: Sequence[Value], cotangents: Tangents, inputs: Sequence[Value]
    ) -> Tangents:
        """The cotangents of `inputs`. It empties `entries` as it goes, which frees what each step saved."""
        totals: dict[int | None, Value] = {}

        def gather(numbers: Sequence[int | None], terms: Tangents) -> None:
            for number, term in zip(numbers, terms, strict=True):
                if number is not None and term is not None:
                    totals[number] = totals[number] + term if number in totals else term

        gather(list(map(self._number, outputs)), cotangents)
        while entries:
            entry = entries.pop()
            arriving = [totals.pop(number, None) for number in entry.outputs]
            if all(ct is None for ct in arriving):
                continue
            if entry.line is None:
                gather(entry.inputs, entry.pull(arriving))
            else:
                with scope.blaming(entry.line.removesuffix(_BACKWARD) + _BACKWARD):
                    gather(entry.inputs, entry.pull(arriving))
        return [totals.get(self._number(value)) for value in inputs]


class Split(NamedTuple):
    forward: Graph
    """The graph, with more outputs at the end."""
    backward: Graph
    """From the `kept` values and the cotangents of the `reached` outputs, to those of the wanted inputs."""
    kept: list[int]
    """Positions among the inputs and then the outputs of `forward`."""
    reached: Flags
    """Which of the graph's outputs depend on the wanted inputs."""
    used: Flags
    """The inputs whose cotangents may be other than zero."""


def split(graph: Graph, wanted: Flags, varying: int | None = None) -> Split:
    """Only results that fill a buffer anyway are saved. Views and elementwise work are done again.

    In a loop's body, so is all that depends on none of the first `varying` inputs, which would be saved at each trip.
    """
    tracer = Trace(records_lines=False)
    inputs = [tracer.placeholder(value.spec) for value in graph.inputs]
    with tracer.active():
        tape = Tape()
        watched = [tape.watch(value) if flag else value for value, flag in zip(inputs, wanted, strict=True)]
        results = graph.replay(watched)
        outputs, forward_nodes = [tracer.own(tape.unwrap(value)) for value in results], list(tracer.nodes)
        reached = tuple(value.handler is tape for value in results)
        cotangents = [tracer.placeholder(value.spec) for value in chosen(results, reached)]
        found = tape.pull_back(tape.close(), chosen(results, reached), cotangents, watched)
        joint, _ = tracer.finish(inputs, filled(found, inputs, wanted))
    changing = set(inputs[:varying])
    stored: list[Value] = []
    for node in forward_nodes:
        if varying is None or not changing.isdisjoint(node.inputs) or (node.has_effect and not node.op.checks):
            changing.update(node.outputs)
            stored += () if node.op.element else node.outputs
    at_hand, needed, backward_nodes = {*inputs, *stored, *changing.intersection(outputs)}, set(joint.outputs), []
    for number, node in reversed(list(enumerate(joint.nodes))):
        if (number >= len(forward_nodes) and node.has_effect) or not (needed & set(node.outputs)) <= at_hand:
            backward_nodes.append(node)
            needed.update(node.inputs)
    if varying is None:  # called by itself, the backward graph reads its symbols off its inputs
        needed.update(value for value in inputs if not value.spec.is_static)
    outputs += [value for value in stored if value in needed and value not in outputs]
    kept: dict[Value, int] = {}
    for position, value in enumerate(inputs + outputs):
        if value in needed and value in at_hand:
            kept.setdefault(value, position)
    backward = Graph((*kept, *cotangents), tuple(backward_nodes[::-1]), joint.outputs, f"backward({graph.name})")
    forward = Graph(tuple(inputs), tuple(forward_nodes), tuple(outputs), graph.name)
    return Split(forward, backward, list(kept.values()), reached, present(found))
