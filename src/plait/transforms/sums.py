"""Adding cotangents to running totals, at a cost that follows the term and not the total."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from plait.base.cache import Cache
from plait.core import dispatch, scope
from plait.core.graph import Graph, Node
from plait.core.spec import Spec
from plait.core.trace import trace
from plait.core.value import Value
from plait.devices.cpu import buffers
from plait.devices.cpu.reference import quiet
from plait.primitives.casts import as_dtype
from plait.primitives.indexing import scatter
from plait.transforms.rules import Flags, chosen, parts, placed

_FEW = 1 << 12  # elements that NumPy adds at their indices sooner than a compiled call can

_adders: Cache[Spec, Graph] = Cache(512)


def added(total: Value, term: Value) -> Value:
    """`total + term`. Eagerly it is a graph, since every handler has a short cut for one that it has seen."""
    spec = total.spec
    if term.spec is not spec or not spec.is_static or scope.current().trace is not None:
        return total + term
    if (adder := _adders.get(spec)) is None:
        with scope.changed(device=None, placement="silent"):
            graph = trace(lambda a, b: [a + b], [spec, spec], records_lines=False)[0]
        adder = _adders.put(spec, graph.replace(name="add"))
    return dispatch.call(adder, (total, term))[0]


class Excerpt(NamedTuple):
    """The cotangent of a value on a CPU, if it is zero but where a key of NumPy's points."""

    spec: Spec
    key: tuple[Any, ...]
    values: Value

    def added_to(self, total: Value | None, is_own: bool) -> Value | None:
        """The sum in memory of its own, which is the total's if that `is_own`. None if NumPy cannot do it well."""
        spec, key, values = self
        device, is_view = spec.device, np.ndarray not in map(type, key)
        if device is None or values.handler is not device or (total is not None and total.handler is not device):
            return None
        if not (is_view or self._suits_add_at()) or not dispatch.is_direct(values):
            return None
        if total is None:
            array = buffers.allocate(spec.shape, spec.dtype.dtype, int(spec.size) * spec.dtype.itemsize)
            array.fill(0)
        else:
            array = (total if is_own else device.compact(total)).payload
        if not is_view:
            quiet().run(np.add.at, array, key, values.payload)
        elif total is None:
            array[key] = values.payload
        else:
            quiet().run(np.add, part := array[key], values.payload, part)
        return Value(spec, device, array)

    def _suits_add_at(self) -> bool:
        """It is slow, and adds one term after another in the total's own dtype, so few may meet in one place."""
        spec, key, values = self
        if spec.dtype.is_half or values.spec.size > max(_FEW, spec.size // 32):
            return False
        indices = [part for part in key if type(part) is np.ndarray and part.dtype != bool]
        return len(indices) < 2 or np.broadcast(*indices).size <= _FEW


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
