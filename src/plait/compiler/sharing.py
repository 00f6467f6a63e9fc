"""Decides which values are computed where they are used, and which are stored."""

from collections import Counter
from collections.abc import Hashable

from plait.base import dims, expr
from plait.base.dims import Dim
from plait.base.expr import Expr
from plait.compiler.program import cost_of, span
from plait.core.graph import Graph, Node
from plait.core.value import Value
from plait.primitives.dot import dot
from plait.primitives.views import transpose

_MANY = "many places"
_MEMORY = "memory"
_CHEAP = 6


def find_shared(graph: Graph) -> tuple[set[Value], set[Value]]:
    """The values that inlining would compute more than once, and those of them that must be in memory anyway."""
    places: dict[Value, Hashable] = dict.fromkeys(graph.outputs, _MEMORY)

    def use(value: Value, place: Hashable) -> None:
        known = places.setdefault(value, place)
        if known != place:
            places[value] = _MEMORY if _MEMORY in (known, place) else _MANY

    for node in reversed(graph.nodes):
        op = node.op
        place = places.get(node.outputs[0], node) if node.outputs else node
        is_shared = place in (_MANY, _MEMORY)
        if op.is_view and node.inputs:
            grows = not dims.surely_at_most(node.outputs[0].spec.size, node.inputs[0].spec.size)
            place = place if is_shared else _MANY if grows else (node, id(place))
        elif op.is_elementwise:
            place = node if is_shared else place
        elif op is dot or not (op.element or op.loops or op.checks):
            place = _MEMORY
        else:
            place = _MANY if op.element else node
        for value in node.inputs:
            use(value, place)
    stored = {value for value, place in places.items() if place == _MEMORY}
    return stored | {value for value, place in places.items() if place == _MANY}, stored


def find_layouts(graph: Graph) -> dict[Value, tuple[int, ...]]:
    """For a value that ends up transposed, the order of its axes there, if the innermost one stays innermost."""
    orders: dict[Value, tuple[int, ...]] = dict.fromkeys(graph.outputs, ())
    for node in reversed(graph.nodes):
        order = orders.get(node.outputs[0]) if node.outputs else None
        if node.op is transpose:
            order = tuple(node.attrs["axes"][axis] for axis in order or range(node.inputs[0].ndim))
        elif not node.op.is_elementwise:
            order = None
        for value in node.inputs:
            wanted = order if order and order[-1] == value.ndim - 1 else ()
            orders[value] = wanted if orders.get(value, wanted) == wanted else ()
    return {value: order for value, order in orders.items() if order}


def find_spent(graph: Graph) -> set[Node]:
    """The updates of a value that an earlier update made and nothing else uses, which therefore need no copy."""
    uses = Counter([*graph.outputs, *[value for node in graph.nodes for value in node.inputs]])
    updates = [node for node in graph.nodes if node.op.overwrite]
    made = {node.outputs[0] for node in updates}
    return {node for node in updates if node.inputs[0] in made and uses[node.inputs[0]] == 1}


def is_cheap(element: Expr, size: Dim) -> bool:
    """Whether computing an element again costs about what loading it would."""
    parts = list(expr.walk([element]))
    streams = [part for part in parts if part.op == "load" and span(part) == size]
    work = sum(cost_of(part) for part in parts if part.args)
    return len(streams) <= 1 and work < _CHEAP and not any(expr.lookups(part.position) for part in parts)
