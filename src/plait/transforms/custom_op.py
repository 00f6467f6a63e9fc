"""The primitive that a traced `pt.custom_vjp` function becomes.

It takes `count` arguments, then what the graphs captured. `primal` gives the results. `rules` is a forward graph, which
gives the results and then residuals, and a backward one, from the residuals, the results' cotangents and the captured
values to the cotangents of the float arguments. If they could not be traced, `rules` is the error.
"""

import copy
from collections.abc import Callable, Sequence
from typing import TypeAlias

from plait.base.dims import Dim
from plait.core import dispatch
from plait.core.graph import Graph
from plait.core.handler import Values
from plait.core.value import Value, full
from plait.primitives.families import add_all, batch_all
from plait.transforms.control import batched, build
from plait.transforms.control.ops import higher_order, result_specs, work_of
from plait.transforms.forward import push
from plait.transforms.rules import Flags, Pull, Tangents, chosen, filled, is_inexact, parts, placed, present
from plait.transforms.tape import Tape

Backward: TypeAlias = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
Rules: TypeAlias = tuple[Graph, Graph] | Exception


def attach(primal: build.Step, rules: tuple[build.Step, Backward] | Exception, args: Sequence[Value]) -> Values:
    specs = [value.spec for value in args]
    traces = [build.traced(primal, specs)]
    if not isinstance(rules, Exception):
        traces.append(build.traced(rules[0], specs))
        results, residuals = parts([value.spec for value in traces[1][0].outputs], len(traces[0][0].outputs))
        traces.append(build.traced(lambda *values: rules[1](*parts(values, len(residuals))), [*residuals, *results]))
    (graph, *graphs), captured = build.close(traces)
    return custom_vjp(*args, *captured, count=len(args), primal=graph, rules=tuple(graphs) or rules)


def _batch(inputs: Sequence[Value], given: Flags, size: Dim, count: int, primal: Graph, rules: Rules) -> Values:
    """Every argument gets a batch axis, so that a shared one's cotangents are summed over the lanes."""
    captured = inputs[count:]

    def on_lanes(graph: Graph, *values: Value) -> list[Value]:
        flags = (True,) * len(values) + given[count:]
        return batched.call(graph, [*values, *captured], flags, size, [True] * len(graph.outputs))

    return attach(
        lambda *args: on_lanes(primal, *args),
        rules
        if isinstance(rules, Exception)
        else (lambda *args: on_lanes(rules[0], *args), lambda saved, cts: on_lanes(rules[1], *saved, *cts)),
        batch_all(inputs[:count], given[:count], size),
    )


def _graphs(rules: Rules) -> tuple[Graph, Graph]:
    if isinstance(rules, Exception):
        raise copy.copy(rules)
    return rules


def _with_pullback(
    inputs: Sequence[Value], wanted: Flags, count: int, primal: Graph, rules: Rules
) -> tuple[Sequence[Value], Pull]:
    """The rule covers the arguments. The captured values get the ordinary gradient of the forward graph."""
    forward, backward = _graphs(rules) if any(wanted[:count]) else (primal, None)
    (args, captured), tape = parts(inputs, count), Tape()
    watched = [tape.watch(value) if flag else value for value, flag in zip(captured, wanted[count:], strict=True)]
    outputs, entries = dispatch.call(forward, [*args, *watched]), tape.close()
    results, residuals = parts(list(map(tape.unwrap, outputs)), len(primal.outputs))

    def pull(cotangents: Tangents) -> Tangents:
        own: Tangents = [None] * count
        if backward is not None:
            given = filled(cotangents, results)
            own = placed(dispatch.call(backward, [*residuals, *given, *captured]), map(is_inexact, args))
        rest = tape.pull_back(list(entries), outputs[: len(results)], cotangents, chosen(watched, wanted[count:]))
        return [*own, *placed(rest, wanted[count:])]

    return results, pull


def _with_tangents(
    inputs: Sequence[Value], tangents: Tangents, count: int, primal: Graph, rules: Rules
) -> tuple[Sequence[Value], Tangents]:
    """The backward rule is linear in the cotangents, so its own gradient is the forward derivative."""
    if not any(present(tangents[:count])):
        return push(primal, inputs, tangents)
    (forward, backward), (args, captured) = _graphs(rules), parts(inputs, count)
    outputs, through_captured = push(forward, inputs, [*[None] * count, *tangents[count:]])
    results, residuals = parts(outputs, len(primal.outputs))
    tape, floats = Tape(), list(map(is_inexact, results))
    cotangents = [tape.watch(full(value.spec, 0)) for value in results]
    pulled = dispatch.call(backward, [*residuals, *cotangents, *captured])
    given = chosen(tangents[:count], map(is_inexact, args))
    found = placed(tape.pull_back(tape.close(), pulled, given, chosen(cotangents, floats)), floats)
    return results, [add_all(terms) for terms in zip(found, through_captured, strict=False)]


custom_vjp = higher_order(
    "custom_vjp",
    lambda inputs, count, primal, rules: dispatch.call(primal, inputs),
    infer=lambda *specs, count, primal, rules: result_specs(primal, specs),
    batch=_batch,
    with_tangents=_with_tangents,
    with_pullback=_with_pullback,
    work=lambda *specs, count, primal, rules: work_of(primal),
)
