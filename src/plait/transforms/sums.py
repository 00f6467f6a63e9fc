"""Adding cotangents to running totals, at a cost that follows the term and not the total."""

from collections import Counter

from plait.array.elementwise import add
from plait.array.tensor import Tensor
from plait.core import scope
from plait.core.graph import Graph, Node
from plait.core.trace import trace
from plait.core.value import Value
from plait.primitives.casts import as_dtype
from plait.primitives.indexing import scatter
from plait.transforms.rules import Flags, chosen, parts, placed


def added(total: Value, term: Value) -> Value:
    """`total + term`. Eagerly it is the public op, which has short cuts."""
    spec = total.spec
    if term.spec is not spec or not spec.is_static or scope.current().trace is not None:
        return total + term
    return add(Tensor(total), Tensor(term))._value


def accumulating(graph: Graph, flags: Flags) -> Graph:
    """The graph with one more input for each flagged output, a total of at least 32 bits to which it is added.

    The gradient of `table[i]` is scattered straight into its total, so that it costs a row and not the table.
    """
    makers = {node.outputs[0]: node for node in graph.nodes if node.outputs}
    uses = Counter([*graph.outputs, *[value for node in graph.nodes for value in node.inputs]])
    terms = [_terms(value, makers, uses) if flag else [value] for value, flag in zip(graph.outputs, flags, strict=True)]
    moved = {term for each in terms for term in each if isinstance(term, Node)}
    nodes, gone = [], set[Value]()
    for node in graph.nodes:
        if node in moved or not gone.isdisjoint(node.inputs):
            gone.update(node.outputs)
        else:
            nodes.append(node)
    needed = [value for each in terms for x in each for value in (x.inputs[1:] if isinstance(x, Node) else [x])]
    rest = Graph(graph.inputs, tuple(nodes), tuple(needed), graph.name)

    def run(*values: Value) -> list[Value]:
        given, totals = parts(values, len(graph.inputs))
        known, results = dict(zip(needed, rest.replay(given), strict=True)), []
        for total, each in zip(placed(totals, flags), terms, strict=True):
            for term in each:
                if isinstance(term, Value):
                    total = known[term] if total is None else total + as_dtype(known[term], total.dtype)
                elif total is not None:
                    updates, *indices = [known[value] for value in term.inputs[1:]]
                    total = scatter(total, as_dtype(updates, total.dtype), *indices, **term.attrs)
            results.append(total)
        return results  # type: ignore[return-value]

    totals = [value.spec.with_dtype(value.dtype.widened) for value in chosen(graph.outputs, flags)]
    return trace(run, [*[value.spec for value in graph.inputs], *totals], records_lines=False)[0]


def _terms(value: Value, makers: dict[Value, Node], uses: Counter[Value]) -> list[Value | Node]:
    """The value as a sum of whole values and of scatters into zeros. A sum with no scatter in it stays whole."""
    found: list[Value | Node] = []
    pending = [value]
    while pending:
        node = makers.get(term) if uses[term := pending.pop()] == 1 else None
        if node and node.op.name == "add":
            pending += node.inputs
        elif node and node.op is scatter and node.attrs["mode"] == "add" and _is_zero(makers.get(node.inputs[0])):
            found.append(node)
        else:
            found.append(term)
    return found if any(isinstance(term, Node) for term in found) else [value]


def _is_zero(node: Node | None) -> bool:
    return node is not None and node.op.name == "full" and node.attrs["fill"] == 0
