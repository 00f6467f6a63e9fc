"""From bytes that anyone may have written to a graph that is safe to compile and run."""

import importlib
from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.structs import asdict

from plait.base import dims, dtypes
from plait.base.dims import Dim, Symbol
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument, ResourceExhausted, Unimplemented
from plait.core.graph import MAX_NODES, Graph, Node
from plait.core.handler import Handler
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import PRIMITIVES, Value
from plait.formats.graph_encoding import wire
from plait.formats.graph_encoding.bounds import Bounds

T = TypeVar("T")

_NOWHERE = Handler()
_FREE_STEPS, _STEPS_PER_BYTE = 500_000, 40
_LATE_OPS = (
    "parallel",
    "transforms.custom_op",
    "primitives.sorting",
    "primitives.fourier",
    "primitives.decompositions",
)


def decode(data: bytes | memoryview | Raw) -> Graph:
    """Raises `InvalidArgument` for a bad graph, `Unimplemented` for a newer one, `ResourceExhausted` past a limit.

    Call the result through `pt.function`, or match its inputs' specs and call its `require_sizes` yourself.
    """
    if len(data) > wire.MAX_BYTES:
        raise ResourceExhausted(f"an encoded graph may have {wire.MAX_BYTES:,} bytes, and this one has {len(data):,}")
    version, rest = wire.unpack(data, tuple[int, Raw])
    if version != wire.VERSION:
        raise Unimplemented(f"its graph has encoding version {version}, and this Plait reads version {wire.VERSION}")
    with dims.limited(_FREE_STEPS + _STEPS_PER_BYTE * len(data)):
        reader = _Reader(wire.unpack(rest, wire.Body), bounds := Bounds())
        graph = reader.read()
        graph = graph.replace(nodes=[*bounds.nodes(_NOWHERE), *graph.nodes])
        graph.verify()
        return graph


def decode_own(data: bytes, line: str) -> Graph:
    """A graph that this very Plait encoded, and that nobody else can have changed. Each node gets that `line`."""
    body = wire.unpack(wire.unpack(data, tuple[int, Raw])[1], wire.Body)
    body.lines = [line] * len(body.lines)
    return _Reader(body, None).read()


class _Reader:
    def __init__(self, body: wire.Body, bounds: Bounds | None) -> None:
        self.body, self.bounds = body, bounds
        self.inferred: dict[tuple[Any, ...], tuple[dict[str, Any], tuple[Spec, ...]]] = {}
        self.symbols: dict[str, Symbol] = {}
        self.sizes: list[Dim] = []
        self.unused: dict[int, Graph] = {}
        self.depths: dict[Graph, int] = {}

    def read(self) -> Graph:
        records = self._records()
        for raw in self.body.sizes:
            self.sizes.append(self._size(wire.unpack(raw, wire.Symbol | wire.Sum | wire.Quotient | wire.Least)))
        for position, record in enumerate(records):
            graph = self.unused[position] = self._graph(record)
        if len(self.unused) != 1:
            raise InvalidArgument("it holds a graph that no node uses")
        if free := set(self.symbols.values()) - graph.bind([value.spec for value in graph.inputs]).keys():
            raise InvalidArgument(f"the size {min(map(str, free))} is not that of any input's axis")
        return graph

    def _records(self) -> list[wire.Graph]:
        records, nodes, inputs = [], 0, 0
        for raw in self.body.graphs:
            records.append(record := wire.unpack(raw, wire.Graph))
            nodes, inputs = nodes + len(record.nodes), inputs + len(record.inputs)
            if max(nodes, inputs) > MAX_NODES:
                raise ResourceExhausted(f"a graph may hold {MAX_NODES:,} ops, and as many inputs")
        if unknown := {node.op for record in records for node in record.nodes if not wire.is_known(node.op)}:
            raise Unimplemented(f"it uses ops that this Plait does not have: {sorted(unknown)!r:.1000}")
        return records

    def _size(self, record: wire.Symbol | wire.Sum | wire.Quotient | wire.Least) -> Dim:
        """Built by the algebra, whose proofs hold only for the forms that it makes itself."""
        if isinstance(record, wire.Symbol):
            if not record.name.isidentifier() or record.name in self.symbols:
                raise InvalidArgument(f"the name of a size must be an identifier of its own, not {record.name!r}")
            usual = Symbol(record.name)  # the one that a user's spec names
            self.symbols[record.name] = usual if usual.likely == record.likely else Symbol(record.name, record.likely)
            return self.symbols[record.name].dim
        if isinstance(record, wire.Sum):
            size = dims.total(f * dims.product(_at(self.sizes, n, "size") for n in term) for f, term in record.terms)
        else:
            left, right = self._attribute(record.left), self._attribute(record.right)
            if isinstance(record, wire.Quotient) and right == 0:
                raise InvalidArgument("a size is divided by zero")
            size = dims.least(left, right) if isinstance(record, wire.Least) else left // right
        if self.bounds:
            self.bounds.add_size(size)
        return size

    def _graph(self, record: wire.Graph) -> Graph:
        values = [Value(Spec(self._attribute(shape), _dtype(dtype)), _NOWHERE) for dtype, shape in record.inputs]
        inputs, nodes = tuple(values), []
        for position, each in enumerate(record.nodes):
            try:
                nodes.append(self._node(each, values))
            except (TypeError, ValueError, IndexError) as error:  # which is how `infer` meets too few operands
                raise InvalidArgument(f"node {position} ({each.op}) is not valid: {error!s:.500}") from None
            values += nodes[-1].outputs
        outputs = tuple(_at(values, n, "value") for n in record.outputs)
        graph = Graph(inputs, tuple(nodes), outputs, record.name, tuple(record.input_names), tuple(record.output_names))
        self.depths[graph] = max((1 + self.depths[inner] for node in nodes for inner in node.subgraphs), default=0)
        if self.depths[graph] > wire.MAX_DEPTH:
            raise ResourceExhausted(f"graphs may be nested {wire.MAX_DEPTH} deep")
        return graph

    def _node(self, record: wire.Node, values: list[Value]) -> Node:
        op, inputs = _op(record.op), tuple([_at(values, n, "value") for n in record.inputs])
        given = [value.spec for value in inputs]
        if known := self.inferred.get(key := (op, bytes(record.attrs), *given)):  # as in each layer after the first
            attrs, specs = known
        else:
            attrs = asdict(wire.unpack(record.attrs, wire.attributes_of(record.op)))
            attrs = {name: self._attribute(attr) for name, attr in attrs.items()}
            specs = op.unpacked(op.infer(*given, **attrs))
        line = None if record.line is None else _at(self.body.lines, record.line, "line")
        node = Node(op, inputs, attrs, tuple([Value(spec, _NOWHERE) for spec in specs]), line)
        if not known:
            if self.bounds:
                self.bounds.add_node(node)
            if not node.subgraphs:  # each of which may be used only once
                self.inferred[key] = attrs, specs
        return node

    def _attribute(self, attr: Any) -> Any:
        match attr:
            case tuple():
                return tuple(map(self._attribute, attr))
            case wire.SizeAt():
                return _at(self.sizes, attr.at, "size")
            case wire.GraphAt():
                if attr.at not in self.unused:  # a shared graph would be compiled for each use, which can double
                    raise InvalidArgument(f"graph {attr.at} is not defined before its use, or is used twice")
                return self.unused.pop(attr.at)
            case wire.DTypeNamed():
                return _dtype(attr.name)
            case wire.Complex():
                return complex(attr.real, attr.imag)
            case wire.Failure():
                return Unimplemented(f"the rules of this custom_vjp could not be traced and kept: {attr.reason}")
        return attr


def _at(items: Sequence[T], position: int, what: str) -> T:
    if position >= len(items):
        raise InvalidArgument(f"{what} {position} is not defined before its use")
    return items[position]


def _dtype(name: str) -> DType:
    if name not in dtypes.BY_NAME:
        raise Unimplemented(f"it uses the dtype {name!r}, which this Plait does not have")
    return dtypes.BY_NAME[name]


def _op(name: str) -> Op:
    for module in _LATE_OPS:
        if name not in PRIMITIVES:
            importlib.import_module(f"plait.{module}")
    return PRIMITIVES[name]
