"""Cuts a graph into closed pieces that run one after another: on different devices, or between collectives."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from plait.base.cache import Cache
from plait.core.graph import Graph, Node, substitute_attr
from plait.core.handler import Values
from plait.core.value import Value

ALONE = object()
"""The label of a node that is a piece by itself."""

_SIZES = 64  # of one graph


@dataclass(frozen=True)
class Piece:
    label: Any
    graph: Graph
    """Its inputs and outputs are values of the whole graph."""
    dead: list[Value]
    """What nothing needs after it."""


def cut(graph: Graph, label_of: Callable[[Node], Hashable], default: Hashable) -> list[Piece]:
    """A piece for each run of nodes with one label. A node whose label is None joins the run that it is in.

    If such a node depends on no input, each piece that uses it makes it again, so that a constant takes no memory.
    """
    constants: dict[Value, tuple[int, Node]] = {}
    runs: list[tuple[Hashable, dict[Node, None]]] = []

    def add(label: Hashable, nodes: list[Node], used: Iterable[Value]) -> None:
        made = _makers(used, constants)
        if made or nodes:
            label = label or (runs[-1][0] if runs and runs[-1][0] is not ALONE else default)
            if not runs or runs[-1][0] != label:
                runs.append((label, {}))
            runs[-1][1].update(dict.fromkeys(made + nodes))

    for number, node in enumerate(graph.nodes):
        label = label_of(node)
        if label is ALONE:
            add(None, [], node.inputs)
            runs.append((ALONE, {node: None}))
        elif label is None and node.op.element and not node.has_effect and all(x in constants for x in node.inputs):
            constants.update(dict.fromkeys(node.outputs, (number, node)))
        else:
            add(label, [node], node.inputs)
    add(default, [], graph.outputs)
    needed, pieces = set(graph.outputs), []
    for label, nodes in reversed(runs):
        defined = {value: None for node in nodes for value in node.outputs}
        inputs = {value: None for node in nodes for value in node.inputs if value not in defined}
        outputs = [value for value in defined if value in needed or label is ALONE]
        part = graph.replace(inputs=inputs, nodes=nodes, outputs=outputs, input_names=(), output_names=())
        pieces.append(Piece(label, part, [value for value in inputs if value not in needed]))
        needed = needed.difference(defined).union(inputs)
    return pieces[::-1]


def _makers(used: Iterable[Value], constants: dict[Value, tuple[int, Node]]) -> list[Node]:
    found: dict[int, Node] = {}
    waiting = list(used)
    while waiting:
        if (entry := constants.get(waiting.pop())) and entry[0] not in found:
            found[entry[0]] = entry[1]
            waiting += entry[1].inputs
    return [found[number] for number in sorted(found)]


def run_pieces(
    graph: Graph, pieces: Sequence[Piece], inputs: Sequence[Value], run: Callable[[Piece, list[Value]], Sequence[Value]]
) -> Values:
    """`run` gets each piece with its inputs; those of a node that is alone are in the node's own order."""
    known = dict(zip(graph.inputs, inputs, strict=True))
    for piece in pieces:
        part = piece.graph
        given = [known[value] for value in (part.nodes[0].inputs if piece.label is ALONE else part.inputs)]
        for value in piece.dead:
            del known[value]
        known.update(zip(part.outputs, run(piece, given), strict=True))
    return tuple([known[value] for value in graph.outputs])


def sized_for(graph: Graph, inputs: Sequence[Value]) -> Graph:
    """The graph with the sizes that its symbols have in these inputs."""
    if graph.is_static:
        return graph
    sizes = graph.bind([value.spec for value in inputs])
    return with_sizes(graph, {symbol: size for symbol, size in sizes.items() if size != symbol.dim})


def with_sizes(graph: Graph, sizes: dict[Any, Any]) -> Graph:
    """The graph with these values for its symbols. A piece may use a symbol that none of its inputs shows."""
    if not sizes:
        return graph
    known = graph.derived.get(with_sizes) or graph.derived.setdefault(with_sizes, Cache(_SIZES))
    key = frozenset(sizes.items())
    return known.get(key) or known.put(key, substitute_attr(graph, sizes))
