"""Turns the leading sizes of a small graph into symbols, so that eager ops seldom compile again for a new shape.

The general graph runs only at the sizes of a graph that it was made from, so any guess that passes the verifier is
right; a poor one just makes a graph that no other shape shares.
"""

from collections.abc import Hashable

from plait.base.cache import Cache
from plait.base.dims import Dim, Shape, Symbol
from plait.base.errors import Error
from plait.core.graph import Graph, Node, attr_key
from plait.core.value import Value

_MAX_NODES = 128
_LEAST_SIZE = 4

_shared: Cache[Hashable, Graph] = Cache(4096)


def generalize(graph: Graph) -> Graph:
    """One graph for all that differ only in such sizes, within a factor of two; or `graph` if that cannot be had."""
    if (
        graph.disabled
        or not graph.is_static
        or len(graph.nodes) > _MAX_NODES
        or any(node.subgraphs for node in graph.nodes)
    ):
        return graph
    try:
        general = _with_symbols(graph)
        general.verify()
    except Error:
        general = graph
    key = _structure(general)
    return _shared.get(key) or _shared.put(key, general)


def _with_symbols(graph: Graph) -> Graph:
    shapes = [value.shape for value in graph.inputs]
    widths = {shape[-1] for shape in shapes if len(shape) > 1}  # the innermost loops gain most from fixed bounds
    sizes = [int(size) for size in dict.fromkeys(size for shape in shapes for size in shape) if size not in widths]
    symbols = {
        size: Symbol(f"n{number}", 3 << size.bit_length() - 2).dim
        for number, size in enumerate(size for size in sizes if size >= _LEAST_SIZE)
    }

    def general(size: Dim) -> Dim:
        """A size that no input has is taken for a product of theirs, as a reshape makes."""
        if size in symbols or size in widths or size in sizes:
            return symbols.get(int(size), size)
        factors: Dim = 1
        for known, symbol in symbols.items():
            if size != 0 and size % known == 0:
                size, factors = size // known, factors * symbol
        return size * factors

    def shaped(shape: Shape) -> Shape:
        return tuple(map(general, shape))

    renamed = {value: Value(value.spec.with_shape(shaped(value.shape)), value.handler) for value in graph.inputs}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(renamed[value] for value in node.inputs)
        attrs = {name: shaped(attr) if name == "shape" else attr for name, attr in node.attrs.items()}
        specs = node.op.unpacked(node.op.infer(*[value.spec for value in inputs], **attrs))
        outputs = tuple(
            Value(spec.on(old.spec.device), old.handler) for spec, old in zip(specs, node.outputs, strict=True)
        )
        renamed.update(zip(node.outputs, outputs, strict=True))
        nodes.append(Node(node.op, inputs, attrs, outputs, node.line))
    inputs, outputs = (tuple(renamed[value] for value in side) for side in (graph.inputs, graph.outputs))
    return Graph(inputs, tuple(nodes), outputs)


def _structure(graph: Graph) -> Hashable:
    values = [*graph.inputs, *[value for node in graph.nodes for value in node.outputs]]
    number = {value: position for position, value in enumerate(values)}.__getitem__
    nodes = tuple((n.op, attr_key(tuple(n.attrs.items())), n.line, *map(number, n.inputs)) for n in graph.nodes)
    return tuple(value.spec.on(None) for value in graph.inputs), nodes, tuple(map(number, graph.outputs))
