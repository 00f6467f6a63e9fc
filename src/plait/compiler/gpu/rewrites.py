"""Gives some nodes another loop form, with the same results, that spares a GPU a trip through its memory."""

import dataclasses
from collections import defaultdict

from plait.base import dims, expr
from plait.base.dims import Shape
from plait.base.expr import Expr
from plait.base.loops import Loops, Source
from plait.compiler.gpu.products import suits_cublas
from plait.core.graph import Graph, Node
from plait.core.op import Op
from plait.core.value import Value
from plait.primitives.assembly import place
from plait.primitives.creation import full
from plait.primitives.dot import dot
from plait.primitives.views import slice_


def rewrite(graph: Graph) -> Graph:
    users: dict[Value, set[Op | None]] = defaultdict(set, {value: {None} for value in graph.outputs})
    for node in graph.nodes:
        for value in node.inputs:
            users[value].add(node.op)
    constants = {node.outputs[0] for node in graph.nodes if node.op is full}

    def rewritten(node: Node) -> Node:
        op = node.op
        if op is dot and node.outputs[0].dtype.is_half:
            a, b = (tuple(map(dims.estimate, value.shape)) for value in node.inputs)
            op = _rounding_dot if suits_cublas(dims.estimate(dims.product(a[:-2])), a[-2], b[-1], a[-1]) else op
        elif op is place and node.inputs[0] in constants and set(node.attrs["steps"]) == {1}:
            op = _padded if users[node.outputs[0]] == {slice_} and node.inputs[1].spec.size != 0 else op
        return dataclasses.replace(node, op=op, attrs=node.attrs_with(rewrite))

    return graph.replace(nodes=map(rewritten, graph.nodes))


def _rounding_loops(a: Source, b: Source) -> Loops:
    assert dot.loops
    return Loops(a.dtype, dot.loops(a, b).writes)


def _padded_element(index: Shape, border: Source, part: Source, starts: Shape, steps: tuple[int, ...]) -> Expr:
    inner = [position - start for position, start in zip(index, starts, strict=True)]
    result = part(tuple(expr.lookup(expr.index(i), size) for i, size in zip(inner, part.shape, strict=True)))
    for position, size in zip(inner, part.shape, strict=True):
        for low, high in ((0, position), (position + 1, size)):
            if not dims.surely_at_most(low, high):
                result = expr.select(expr.index(low) <= expr.index(high), result, border(index))
    return result


# A product of 16-bit floats that is rounded as it is written, and not when it is read.
_rounding_dot = dataclasses.replace(dot, loops=_rounding_loops)

# Padding that is only sliced, as in a stencil, is never made.
_padded = dataclasses.replace(place, loops=None, element=_padded_element, is_view=True)
