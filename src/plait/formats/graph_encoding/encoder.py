"""From a graph to bytes."""

from typing import Any

import numpy as np
from msgspec import Raw

from plait.base import dims
from plait.base.dims import Atom, Poly, Symbol
from plait.base.dtypes import DType
from plait.base.errors import ResourceExhausted, Unimplemented
from plait.core.graph import Graph, Node
from plait.core.value import PRIMITIVES
from plait.formats.graph_encoding import wire


def encode(graph: Graph, folders: bool = True) -> bytes:
    """All of the graph but its devices. Without `folders`, its source lines keep only the names of their files."""
    tables = _Tables(folders)
    tables.graph(graph)
    data = wire.pack((wire.VERSION, wire.Body(tables.sizes, list(tables.lines), tables.graphs)))
    if len(data) > wire.MAX_BYTES:
        raise ResourceExhausted(f"an encoded graph may have {wire.MAX_BYTES:,} bytes, and this one has {len(data):,}")
    return data


def live_nodes(graph: Graph) -> list[Node]:
    """All but the constants that nothing uses, among which are the bounds that the decoder adds."""
    used = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
    return [node for node in graph.nodes if node.op.name != "full" or node.outputs[0] in used]


class _Tables:
    def __init__(self, folders: bool) -> None:
        self.folders = folders
        self.sizes: list[Raw] = []
        self.graphs: list[Raw] = []
        self.lines: dict[str, int] = {}
        self._places: dict[Atom | Poly, int] = {}

    def graph(self, graph: Graph) -> int:
        nodes = live_nodes(graph)
        values = [*graph.inputs, *[value for node in nodes for value in node.outputs]]
        number = {value: position for position, value in enumerate(values)}.__getitem__
        record = wire.Graph(
            graph.name,
            [(value.dtype.name, self._attribute(value.shape)) for value in graph.inputs],
            [wire.Node(n.op.name, list(map(number, n.inputs)), self._attributes(n), self._line(n)) for n in nodes],
            list(map(number, graph.outputs)),
            list(graph.input_names),
            list(graph.output_names),
        )
        self.graphs.append(Raw(wire.pack(record)))
        return len(self.graphs) - 1

    def _line(self, node: Node) -> int | None:
        if node.line is None:
            return None
        line = node.line if self.folders else node.line.replace("\\", "/").rpartition("/")[2]
        return self.lines.setdefault(line.encode(errors="replace").decode(), len(self.lines))

    def _attributes(self, node: Node) -> Raw:
        if not wire.is_known(node.op.name) or PRIMITIVES.get(node.op.name) is not node.op:
            what = "pt.callback or pt.debug.print" if node.op.name == "callback" else "an op that is not Plait's own"
            raise node.blame(Unimplemented(f"{what} runs Python code, which is never saved or sent to a worker"))
        return Raw(wire.pack({key: self._attribute(attr) for key, attr in node.attrs.items()}))

    def _attribute(self, attr: Any) -> Any:
        match attr:
            case tuple() | list():
                return tuple(map(self._attribute, attr))
            case Poly():
                return wire.SizeAt(self._size(attr))
            case Graph():
                return wire.GraphAt(self.graph(attr))
            case DType():
                return wire.DTypeNamed(attr.name)
            case np.generic():
                return self._attribute(attr.item())
            case complex():
                return wire.Complex(attr.real, attr.imag)
            case Exception():
                return wire.Failure(getattr(attr, "reason", None) or str(attr))
            case int() if not -(1 << 63) <= attr < 1 << 64:  # only the fill of a float can be so large
                return float(attr)
        return attr

    def _size(self, size: Atom | Poly) -> int:
        if size not in self._places:
            record: wire.Tagged
            if isinstance(size, Poly):
                record = wire.Sum([(factor, tuple(map(self._size, term))) for term, factor in dims.sorted_terms(size)])
            elif isinstance(size, Symbol):
                record = wire.Symbol(size.text, size.likely)
            else:
                assert isinstance(size, dims.Pair), f"{size} is no size"
                kind = wire.Least if isinstance(size, dims.Least) else wire.Quotient
                record = kind(self._attribute(size.left), self._attribute(size.right))
            self._places[size] = len(self.sizes)
            self.sizes.append(Raw(wire.pack(record)))
        return self._places[size]
