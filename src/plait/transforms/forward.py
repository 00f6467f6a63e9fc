"""Forward-mode autodiff: a handler that carries a tangent beside each value."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.convert import as_tensor
from plait.array.tensor import Tensor
from plait.base.errors import Error, InvalidArgument
from plait.core import dispatch, scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Transform, Values
from plait.core.op import Op
from plait.core.state import Frame
from plait.core.trace import Trace
from plait.core.value import Value
from plait.transforms.primals import Primals, tangent_for
from plait.transforms.rules import Flags, HigherOrder, Tangents, chosen, derived, filled, is_inexact, placed, present
from plait.transforms.staging import pass_on
from plait.transforms.tape import no_derivative


class Forward(Transform):
    """A payload is a value and its tangent. Once it is closed, its values act as the plain values inside them."""

    name = "pt.jvp"

    def require_open(self) -> None:
        pass

    def pair(self, value: Value, tangent: Value | None) -> Value:
        return value if tangent is None else Value(value.spec, self, (value, tangent))

    def unwrap(self, value: Value) -> Value:
        return value.payload[0] if value.handler is self else value

    def tangents(self, values: Sequence[Value]) -> Tangents:
        return [value.payload[1] if value.handler is self and self.is_open else None for value in values]

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        inner, tangents = list(map(self.unwrap, inputs)), self.tangents(inputs)
        if isinstance(op, HigherOrder) and self.is_open:
            return tuple(map(self.pair, *op.with_tangents(inner, tangents, **attrs)))
        results = dispatch.execute(op, inner, attrs)
        if not self.is_open or not any(map(is_inexact, results)):
            return results
        if op.jvp is None:
            raise no_derivative(op, inner)
        return tuple(map(self.pair, results, op.unpacked(op.jvp(tangents, inner, op.packed(results), **attrs))))

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        return tuple(map(self.pair, *push(graph, list(map(self.unwrap, inputs)), self.tangents(inputs))))

    def is_differentiated(self, value: Value) -> bool:
        inner = self.unwrap(value)
        return self.is_open or inner.handler.is_differentiated(inner)

    def to_numpy(self, value: Value) -> np.ndarray:
        inner = self.unwrap(value)
        return inner.handler.to_numpy(inner)


def push(graph: Graph, inputs: Sequence[Value], tangents: Tangents) -> tuple[Values, Tangents]:
    """The graph's results and their tangents, from one call."""
    joint, reached = derived(graph, with_tangents, present(tangents))
    results = dispatch.call(joint, [*inputs, *[tangent for tangent in tangents if tangent is not None]])
    return results[: len(reached)], placed(results[len(reached) :], reached)


def with_tangents(graph: Graph, flags: Flags) -> tuple[Graph, Flags]:
    """A graph that also takes tangents of the flagged inputs, and which outputs it also gives tangents of."""
    tracer, forward = Trace(records_lines=False), Forward()
    inputs = [tracer.placeholder(value.spec) for value in graph.inputs]
    given = [tracer.placeholder(value.spec) for value in chosen(inputs, flags)]
    with tracer.active():
        results = graph.replay(list(map(forward.pair, inputs, placed(given, flags))))
        tangents = forward.tangents(results)
        outputs = [*map(forward.unwrap, results), *[tangent for tangent in tangents if tangent is not None]]
        return tracer.finish([*inputs, *given], outputs)[0].replace(name=f"jvp({graph.name})"), present(tangents)


def jvp(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`fn(*primals)`, and how fast that changes as the primals move along `tangents`, which has their structure."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise InvalidArgument("the primals and the tangents must be tuples, with an item for each argument").at("jvp")
    forward, frame = Forward(), Frame()
    try:
        given = tree.matching_leaves(tree.flatten(tuple(primals))[1], tuple(tangents))
        watched = Primals(tuple(primals), frame, lambda n, x: forward.pair(x, tangent_for(x, given[n], "tangent")), "")
    except Error as error:
        raise error.at("jvp") from None
    try:
        with scope.changed(frame=frame):
            leaves, structure = tree.flatten(fn(*watched.given))
            outputs = [as_tensor(leaf)._value for leaf in leaves]
        found = filled(forward.tangents(outputs), outputs)
    finally:
        forward.is_open = False
    pass_on(frame, forward.unwrap)
    return structure.unflatten(Tensor(forward.unwrap(x)) for x in outputs), structure.unflatten(map(Tensor, found))
