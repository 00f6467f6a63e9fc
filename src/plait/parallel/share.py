"""One member's share of a graph: its pieces, and between them the exchange of parts with the other members."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from plait.base.errors import InvalidArgument, Unimplemented
from plait.compiler.simplify import simplify
from plait.core import dispatch, scope
from plait.core.graph import Graph, Node
from plait.core.handler import Attrs, Device, Handler, Values
from plait.core.op import Op
from plait.core.pieces import ALONE, Piece, cut, run_pieces, sized_for
from plait.core.trace import trace
from plait.core.value import Value, full
from plait.primitives import views
from plait.primitives.assembly import concat
from plait.primitives.casts import as_dtype
from plait.primitives.collectives import collective

Exchange = Callable[[Sequence[Value]], Sequence[Sequence[Value]]]

_exchange = Op("exchange", lambda *parts, size: parts * size, collective.kernel, many_results=True)


def has_collectives(graph: Graph) -> bool:
    if has_collectives not in graph.derived:
        graph.derived[has_collectives] = any(map(_meets, graph.nodes))
    return graph.derived[has_collectives]


def _meets(node: Node) -> bool:
    return node.op in (collective, _exchange) or any(map(has_collectives, node.subgraphs))


def _forms(values: Sequence[Value]) -> list[Any]:
    return [(value.spec.shape, value.spec.dtype) for value in values]


class Share:
    """`exchange` takes this member's parts, and gives those of every member, in order."""

    fuses = True
    """Whether a collective is an exchange and then part of the next piece. If not, `collective` does it."""

    def __init__(self, rank: int, size: int, exchange: Exchange) -> None:
        self.rank, self.size, self.exchange = rank, size, exchange

    def run(self, device: Device, graph: Graph, inputs: Sequence[Value]) -> Values:
        with scope.changed(device=device, placement="silent", observer=None):
            if not has_collectives(graph):
                return dispatch.call(graph, inputs)
            graph, key = sized_for(graph, inputs), (Share, self.fuses, self.rank, self.size)
            if key not in graph.derived:
                whole = self._expanded(simplify(graph)) if self.fuses else simplify(graph)
                graph.derived[key] = whole, cut(whole, lambda node: ALONE if _meets(node) else None, Share)
            whole, pieces = graph.derived[key]
            return run_pieces(whole, pieces, inputs, functools.partial(self._run_piece, device))

    def collective(self, device: Device, inputs: Sequence[Value], attrs: Attrs) -> Values:
        raise NotImplementedError

    def _run_piece(self, device: Device, piece: Piece, inputs: list[Value]) -> Sequence[Value]:
        if piece.label is not ALONE:
            return dispatch.call(piece.graph, inputs)
        (node,) = piece.graph.nodes
        if node.op is collective:
            return self.collective(device, inputs, node.attrs)
        if node.op is _exchange:
            return self._exchanged(node, inputs)
        with scope.changed(observer=lambda device: _Sharing(self, device)):
            results = node.op.run(inputs, **node.attrs) if node.op.run else None
        if results is None:
            raise node.blame(Unimplemented("on nested parallel devices, a branch or loop cannot hold a collective"))
        return results

    def _exchanged(self, node: Node, inputs: list[Value]) -> list[Value]:
        everyone = self.exchange(inputs)
        for parts in everyone:
            if parts is not inputs and _forms(parts) != _forms(inputs):
                shapes = " and ".join(str([part.shape for part in each]) for each in everyone)
                error = InvalidArgument(f"the members' parts must be alike, but their shapes are {shapes}")
                raise error.at("collective", node.line)
        return [part for parts in everyone for part in parts]

    def _expanded(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        renames: dict[Value, Value] = {}

        def add(node: Node, line: str | None) -> None:
            nodes.append(Node(node.op, tuple(renames.get(x, x) for x in node.inputs), node.attrs, node.outputs, line))

        for node in graph.nodes:
            if node.op is not collective:
                add(node, node.line)
                continue
            form, _ = trace(functools.partial(self._combined, **node.attrs), [x.spec for x in node.inputs], False)
            renames.update(zip(form.inputs, [renames.get(x, x) for x in node.inputs], strict=True))
            for inner in form.nodes:
                add(inner, node.line)
            renames.update(zip(node.outputs, form.outputs, strict=True))
        return graph.replace(nodes=nodes, outputs=[renames.get(x, x) for x in graph.outputs])

    def _combined(self, *own: Value, kind: str, size: int, root: int) -> list[Value]:
        if size not in (0, self.size) or root >= self.size:
            raise InvalidArgument(f"a collective of {size} members with the root {root} ran on {self.size} members")
        parts = _exchange(*own, size=self.size)
        return [self._combine(parts[n :: len(own)], kind, root) for n in range(len(own))]

    def _combine(self, parts: Sequence[Value], kind: str, root: int) -> Value:
        """Every member adds in the same order, and so gets the same bits."""
        shape, dtype = parts[0].shape, parts[0].dtype
        if kind == "broadcast":
            return parts[root]
        if kind == "gather":
            return concat(*[views.reshaped(part, (1, *shape)) for part in parts], axis=0)
        if kind == "collect" and self.rank != root:
            return full(parts[0].spec, 0)
        if kind == "scatter":
            parts = [views.reshaped(views.sliced(part, 0, self.rank, 1), shape[1:]) for part in parts]
        total = functools.reduce(Value.__add__, [as_dtype(part, dtype.widened) for part in parts])
        return as_dtype(total / self.size if kind == "mean" else total, dtype)


class _Sharing(Handler):
    """Stands before the member while a branch or loop runs, to cut the graphs that it calls."""

    def __init__(self, share: Share, device: Device) -> None:
        self.share, self.device = share, device

    def execute(self, op: Any, inputs: Sequence[Value], attrs: Attrs) -> Values:
        with scope.changed(observer=None):
            return self.device.handler.execute(op, inputs, attrs)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        return self.share.run(self.device, graph, inputs)
