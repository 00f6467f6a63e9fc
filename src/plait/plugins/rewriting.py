"""Writing a graph pass in terms of tensors."""

from collections.abc import Callable
from typing import Any

from plait.array import tree
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.core import dispatch, scope
from plait.core.graph import Graph, Node
from plait.core.trace import trace
from plait.core.value import Value

Rule = Callable[[Graph, Node, Callable[[Value], Tensor]], Any]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """A graph in which `rule(graph, node, tensor)` has had its say on each node, in branches and loops too.

    `tensor(value)` gives the tensor for any value before the node. The rule computes the node's results from such
    tensors, or gives None to keep the node.
    """

    def replay(*inputs: Value) -> list[Value]:
        known = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            with scope.blaming(node.line):
                given = rule(graph, node, lambda value: Tensor(known[value]))
                if given is None:
                    attrs = node.attrs_with(lambda inner: rewrite(inner, rule))
                    results = dispatch.execute(node.op, [known[value] for value in node.inputs], attrs)
                else:
                    results = tuple(x._value for x in tree.leaves(given))
            found, wanted = ([value.spec.on(None) for value in side] for side in (results, node.outputs))
            if found != wanted:
                raise node.blame(InvalidArgument(f"the rule gave {found} in place of {wanted}"))
            known.update(zip(node.outputs, results, strict=True))
        return [known[value] for value in graph.outputs]

    result, captured = trace(replay, [value.spec for value in graph.inputs], records_lines=False)
    if captured:
        raise InvalidArgument("the rule used a tensor from outside the graph; make constants with pt.full").at(
            "rewrite"
        )
    return graph.replace(inputs=result.inputs, nodes=result.nodes, outputs=result.outputs)
