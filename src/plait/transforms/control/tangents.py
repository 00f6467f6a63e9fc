"""Forward mode through control flow: the tangents are more operands, carries and results."""

from collections.abc import Sequence
from functools import partial

from plait.base.dims import Dim
from plait.core.graph import Graph
from plait.core.value import Value
from plait.transforms.control import build
from plait.transforms.control.carries import settle
from plait.transforms.forward import push, with_tangents
from plait.transforms.rules import Flags, Tangents, derived, either, filled, parts, placed, present

Joint = tuple[Sequence[Value], Tangents]


def _reach(graph: Graph, flags: Flags) -> Flags:
    return derived(graph, with_tangents, flags)[1]


def _packed(values: Sequence[Value], tangents: Tangents, flags: Sequence[bool]) -> list[Value]:
    return [*values, *filled(tangents, values, flags)]


def _unpacked(values: Sequence[Value], flags: Sequence[bool]) -> Joint:
    return values[: len(flags)], placed(values[len(flags) :], flags)


def cond(inputs: Sequence[Value], tangents: Tangents, branches: tuple[Graph, Graph]) -> Joint:
    reached = either(*[_reach(graph, present(tangents[1:])) for graph in branches])

    def arm(graph: Graph) -> list[Value]:
        return _packed(*push(graph, inputs[1:], tangents[1:]), reached)

    return _unpacked(build.branch(inputs[0], *[partial(arm, graph) for graph in branches]), reached)


def while_loop(inputs: Sequence[Value], tangents: Tangents, body: Graph) -> Joint:
    count = len(body.outputs)
    _, carried = settle(present(tangents), count, partial(_reach, body))

    def step(*values: Value) -> list[Value]:
        carries, slopes = _unpacked(values, carried)
        return _packed(*push(body, [*carries, *inputs[count:]], [*slopes, *tangents[count:]]), carried)

    return _unpacked(build.repeat_while(step, _packed(inputs[:count], tangents[:count], carried)), carried)


def scan(
    inputs: Sequence[Value], tangents: Tangents, body: Graph, carries: int, sequences: int, length: Dim, reverse: bool
) -> Joint:
    flags, reached = settle(present(tangents), carries, partial(_reach, body))
    initial, scanned, constants = zip(*[parts(x, carries, sequences) for x in (inputs, tangents, flags)], strict=True)
    carried, stacked, width = reached[:carries], reached[carries:], carries + sum(reached[:carries])

    def step(*values: Value) -> list[Value]:
        (state, slopes), (items, more) = _unpacked(values[:width], carried), _unpacked(values[width:], scanned[2])
        results, found = push(body, [*state, *items, *constants[0]], [*slopes, *more, *constants[1]])
        return _packed(results[:carries], found[:carries], carried) + _packed(
            results[carries:], found[carries:], stacked
        )

    results = build.repeat(step, _packed(*initial), _packed(*scanned), length, reverse)
    (final, slopes), (stacks, more) = _unpacked(results[:width], carried), _unpacked(results[width:], stacked)
    return [*final, *stacks], [*slopes, *more]
