"""Turns a small graph's leading sizes into symbols and its numbers into inputs, so that eager ops seldom compile again.

The general graph runs only at the sizes of a graph that it was made from, so any guess that passes the verifier is
right; a poor one just makes a graph that no other shape shares.
"""

import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np

from plait.base.cache import Cache
from plait.base.dims import Dim, Shape, Symbol
from plait.base.errors import Error
from plait.compiler.simplify import simplify
from plait.core.graph import Graph, Node, attr_key
from plait.core.value import Value
from plait.primitives.creation import full, scalar_array
from plait.primitives.views import broadcast

_MAX_NODES = 128
_LEAST_SIZE = 4
_WIDEST_BORDER = 8
_LONG, _ROUND = 64, 8
_USUAL_NUMBERS = (0, 0.5, 1, 2, math.inf)

_shared: Cache[Hashable, Graph] = Cache(4096)


def generalize(graph: Graph) -> tuple[Graph, list[np.ndarray]]:
    """One graph for all that differ only in those numbers, and in such sizes within a factor of two.

    Also gives the numbers, which it takes after the inputs of `graph`.
    """
    if (
        graph.disabled
        or not graph.is_static
        or len(graph.nodes) > _MAX_NODES
        or any(node.subgraphs for node in graph.nodes)
    ):
        return graph, []
    graph, numbers = _with_numbers_as_inputs(graph)
    try:
        general = _with_symbols(graph)
        general.verify()
    except Error:
        general = graph
    key = _structure(general)
    return _shared.get(key) or _shared.put(key, general), numbers


def _is_parameter(node: Node) -> bool:
    """Whether it gives a number that another call may well choose differently, such as a rate or a count."""
    if (
        node.op is not full
        or node.attrs["dtype"].kind != "float"
        or type(fill := node.attrs["fill"]) not in (int, float)
    ):
        return False
    return fill == fill and abs(fill) not in _USUAL_NUMBERS


def _with_numbers_as_inputs(graph: Graph) -> tuple[Graph, list[np.ndarray]]:
    if not any(map(_is_parameter, graph.nodes)):
        return graph, []
    graph = simplify(graph)  # it folds arithmetic on the numbers, and drops guards that they make needless
    inputs, nodes, numbers = list(graph.inputs), [], []
    for node in graph.nodes:
        if _is_parameter(node):
            (result,) = node.outputs
            inputs.append(Value(result.spec.with_shape(()), result.handler))
            numbers.append(scalar_array(node.attrs["fill"], result.dtype))
            node = Node(broadcast, (inputs[-1],), {"shape": result.shape}, node.outputs, node.line)
        nodes.append(node)
    return graph.replace(inputs=inputs, nodes=nodes), numbers


def _has_fixed_width(shape: Shape) -> bool:
    """The innermost loops gain most from fixed bounds. But a long, odd last axis of a batch is likely a length."""
    return len(shape) == 2 or (len(shape) > 2 and (shape[-1] < _LONG or shape[-1] % _ROUND == 0))


def _near(number: int, size: int) -> bool:
    return abs(number - size) <= min(_WIDEST_BORDER, size // 8)


def general_strides(strides: Sequence[int], shape: Shape, general: Shape) -> Shape:
    """The strides of an input, in the symbols of its `general` shape where they seem to follow from its sizes."""
    result: list[Dim] = [stride * (size != 1) for stride, size in zip(strides, shape, strict=True)]
    axes = sorted((axis for axis in range(len(shape)) if result[axis] != 0), key=lambda axis: abs(strides[axis]))
    for inner, outer in itertools.pairwise(axes):
        pitch, rest = divmod(strides[outer], strides[inner])
        size = int(shape[inner])
        if not rest and pitch % size == 0:
            result[outer] = result[inner] * general[inner] * (pitch // size)
        elif not rest:
            result[outer] = result[inner] * (general[inner] + (pitch - size) if _near(pitch, size) else pitch)
    return tuple(result)


def _with_symbols(graph: Graph) -> Graph:
    shapes = [value.shape for value in graph.inputs]
    widths = {shape[-1] for shape in shapes if _has_fixed_width(shape)}
    sizes = [int(size) for size in dict.fromkeys(size for shape in shapes for size in shape) if size not in widths]
    symbols = {
        size: Symbol(f"n{number}", 3 << size.bit_length() - 2).dim
        for number, size in enumerate(size for size in sizes if size >= _LEAST_SIZE)
    }

    def general(size: Dim) -> Dim:
        """A size that no input has is taken for one of theirs with a border, or a product as a reshape makes."""
        if size in symbols or size in widths or size in sizes:
            return symbols.get(int(size), size)
        for known, symbol in symbols.items():
            if _near(int(size), known):
                return symbol + (size - known)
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
        fill = node.attrs["fill"] if node.op is full and node.outputs[0].dtype.kind == "int" else None
        if type(fill) is int and fill >= _LONG:  # such as the offset of a causal mask
            attrs["fill"] = next((size + (fill - known) for known, size in symbols.items() if _near(fill, known)), fill)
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
