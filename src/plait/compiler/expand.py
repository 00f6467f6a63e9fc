"""Replaces library calls by other primitives, where an op knows a form that is quicker compiled."""

from dataclasses import replace

from plait.core import scope
from plait.core.graph import Graph, Node
from plait.core.trace import trace
from plait.core.value import Value


def expand_calls(graph: Graph) -> Graph:
    """It leaves dead code for `simplify`."""
    if not _has_expansions(graph):
        return graph
    nodes: list[Node] = []
    renames: dict[Value, Value] = {}

    def add(node: Node, line: str | None) -> None:
        nodes.append(replace(node, inputs=tuple(renames.get(value, value) for value in node.inputs), line=line))

    for node in graph.nodes:
        if (form := _expansion(node)) is None:
            add(replace(node, attrs=node.attrs_with(expand_calls)), node.line)
            continue
        renames |= {inner: renames.get(outer, outer) for inner, outer in zip(form.inputs, node.inputs, strict=True)}
        for each in form.nodes:
            add(each, node.line)
        renames |= {outer: renames.get(inner, inner) for outer, inner in zip(node.outputs, form.outputs, strict=True)}
    return graph.replace(nodes=nodes, outputs=[renames.get(value, value) for value in graph.outputs])


def _has_expansions(graph: Graph) -> bool:
    return any(node.op.expansion or (node.attrs and any(map(_has_expansions, node.subgraphs))) for node in graph.nodes)


def _expansion(node: Node) -> Graph | None:
    if (rule := node.op.expansion) is None:
        return None

    def results(*inputs: Value) -> tuple[Value, ...]:
        return () if (found := rule(*inputs, **node.attrs)) is None else node.op.unpacked(found)

    with scope.changed(device=None):
        form = trace(results, [value.spec for value in node.inputs], records_lines=False)[0]
    return form if form.outputs else None
