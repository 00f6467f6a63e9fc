"""Control flow under `pt.vmap`.

Where the predicate differs between lanes, each lane that is not active repeats the work of one that is, and its
results are dropped. So it cannot fail a check, loop for ever, or put a NaN in a gradient.
"""

from collections.abc import Sequence
from functools import partial

from plait.base.dims import Dim
from plait.core.graph import Graph
from plait.core.handler import Values
from plait.core.value import PRIMITIVES, Value
from plait.primitives import views
from plait.primitives.creation import positions
from plait.primitives.families import batch_all
from plait.primitives.indexing import gather
from plait.primitives.logic import where
from plait.primitives.reductions import reduce_max
from plait.transforms.batching import lane_by_lane, over_lanes, with_batch_axis
from plait.transforms.control import build
from plait.transforms.control.carries import settle
from plait.transforms.rules import Flags, derived, either, is_seen, parts


def _reach(graph: Graph, size: Dim, flags: Flags) -> Flags:
    return derived(graph, with_batch_axis, flags, size)[1]


def _widened(values: Sequence[Value], flags: Sequence[bool], wanted: Sequence[bool], size: Dim) -> list[Value]:
    """Give a batch axis to those that should have one."""
    return batch_all(values, [has or not needs for has, needs in zip(flags, wanted, strict=True)], size)


def call(graph: Graph, inputs: Sequence[Value], flags: Flags, size: Dim, wanted: Sequence[bool]) -> list[Value]:
    """The graph's results for all lanes, of which the `wanted` have a batch axis."""
    return _widened(*over_lanes(graph, inputs, flags, size), wanted, size)


def _any(active: Value) -> Value:
    return reduce_max(active, axes=(0,))


def _on_active_lanes(graph: Graph, inputs: Sequence[Value], flags: Flags, active: Value) -> list[Value]:
    """At least one lane must be active. The others repeat its work, if their own could raise, hang or spoil a sum."""
    if all(node.op.element and not node.has_effect for node in graph.nodes):
        return call(graph, inputs, flags, active.shape[0], [True] * len(graph.outputs))
    lanes = positions(active.shape, 0, active)
    last = views.spread(reduce_max(where(active, lanes, lanes.like(0)), axes=(0,)), active.shape)
    sources, used = where(active, lanes, last), {*graph.outputs, *[x for node in graph.nodes for x in node.inputs]}
    given = [
        gather(value, sources, axis=0) if flag and slot in used else value
        for value, flag, slot in zip(inputs, flags, graph.inputs, strict=True)
    ]
    return call(graph, given, flags, active.shape[0], [True] * len(graph.outputs))


def _select(active: Value, yes: Sequence[Value], no: Sequence[Value]) -> list[Value]:
    masks = [views.spread(views.reshaped(active, (*active.shape, *[1] * (x.ndim - 1))), x.shape) for x in yes]
    return list(map(where, masks, yes, no))


def cond(inputs: Sequence[Value], flags: Flags, size: Dim, branches: tuple[Graph, Graph]) -> Sequence[Value]:
    flag, *operands = inputs
    if not flags[0]:
        reached = either(*[_reach(graph, size, flags[1:]) for graph in branches])
        return build.branch(flag, *[partial(call, graph, operands, flags[1:], size, reached) for graph in branches])
    if size == 0 or any(is_seen(graph.nodes) for graph in branches):
        return lane_by_lane(partial(PRIMITIVES["cond"], branches=branches), inputs, flags, size)

    def arm(graph: Graph, active: Value) -> Values:
        def skip() -> list[Value]:
            return [build.blank(value.spec.with_shape((size, *value.shape))) for value in graph.outputs]

        return build.branch(_any(active), skip, partial(_on_active_lanes, graph, operands, flags[1:], active))

    return _select(flag, arm(branches[1], flag), arm(branches[0], ~flag))


def while_loop(inputs: Sequence[Value], given: Flags, size: Dim, body: Graph) -> Sequence[Value]:
    count = len(body.outputs)
    initial, constants = parts(inputs, count)
    flags, carried = settle(given, count, partial(_reach, body, size))
    if not carried[0]:
        initial = _widened(initial, given[:count], carried, size)
        return build.repeat_while(lambda *carries: call(body, [*carries, *constants], flags, size, carried), initial)
    if size == 0 or is_seen(body.nodes):
        return lane_by_lane(partial(PRIMITIVES["while_loop"], body=body), inputs, given, size)

    def step(_: Value, *carries: Value) -> list[Value]:
        results = _on_active_lanes(body, [*carries, *constants], (True,) * count + given[count:], carries[0])
        results = _select(carries[0], results, carries)
        return [_any(results[0]), *results]

    initial = batch_all(initial, given[:count], size)
    return build.repeat_while(step, [_any(initial[0]), *initial])[1:]


def scan(
    inputs: Sequence[Value],
    given: Flags,
    size: Dim,
    body: Graph,
    carries: int,
    sequences: int,
    length: Dim,
    reverse: bool,
) -> Sequence[Value]:
    initial, scanned, constants = parts(inputs, carries, sequences)
    flags, reached = settle(given, carries, partial(_reach, body, size))

    def swapped(values: Sequence[Value], marks: Sequence[bool]) -> list[Value]:
        return [views.moved(value, 0, 1) if mark else value for value, mark in zip(values, marks, strict=False)]

    results = build.repeat(
        lambda *values: call(body, [*values, *constants], flags, size, reached),
        _widened(initial, given[:carries], reached[:carries], size),
        swapped(scanned, given[carries:]),
        length,
        reverse,
    )
    return [*results[:carries], *swapped(results[carries:], reached[carries:])]
