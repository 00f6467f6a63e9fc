"""Turns a small graph's leading sizes into symbols and its numbers into inputs, so that eager ops seldom compile again.

The general graph runs only at the sizes of a graph that it was made from, so any guess that passes the verifier is
right; a poor one just makes a graph that no other shape shares.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from plait.base import dims, dtypes
from plait.base.cache import Cache
from plait.base.codegen import Source, tuple_of
from plait.base.dims import Atom, Dim, Poly, Shape, Symbol
from plait.base.errors import Error
from plait.compiler.simplify import simplify
from plait.core.graph import Graph, Node, attr_key
from plait.core.value import Value
from plait.primitives.assembly import concat, place
from plait.primitives.creation import full, scalar_array
from plait.primitives.views import broadcast

_MAX_NODES = 128
LEAST_SIZE = 4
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
        or any(map(_holds_users_graph, graph.nodes))
    ):
        return graph, []
    graph, sizes = _with_sizes_as_inputs(graph)
    graph, numbers = _with_numbers_as_inputs(graph)
    try:
        general = _with_symbols(graph)
        general.verify()
    except Error:
        general = graph
    key = structure(general)
    return _shared.get(key) or _shared.put(key, general), sizes + numbers


def _holds_users_graph(node: Node) -> bool:
    """Control flow is left as it is, except for the plain loop of a public op."""
    if not (inner := node.subgraphs):
        return False
    return node.op.name != "scan" or bool(node.line) or any(each.subgraphs for each in inner[0].nodes)


def _is_parameter(node: Node) -> bool:
    """Whether it gives a number that another call may well choose differently, such as a rate or a count."""
    if node.op is not full or node.attrs["dtype"].kind != "float":
        return False
    kind = type(fill := node.attrs["fill"])
    return kind is Poly or (kind in (int, float) and fill == fill and abs(fill) not in _USUAL_NUMBERS)


def _with_numbers_as_inputs(graph: Graph) -> tuple[Graph, list[np.ndarray]]:
    if not any(map(_is_parameter, graph.nodes)):
        return graph, []
    # Simplifying folds arithmetic on the numbers, and drops guards that they make needless.
    return _as_inputs(simplify(graph), _is_parameter)


def _as_inputs(graph: Graph, chooses: Callable[[Node], bool]) -> tuple[Graph, list[np.ndarray]]:
    inputs, nodes, numbers = list(graph.inputs), [], []
    for node in graph.nodes:
        if chooses(node):
            (result,) = node.outputs
            inputs.append(Value(result.spec.with_shape(()), result.handler))
            numbers.append(scalar_array(node.attrs["fill"], result.dtype))
            node = Node(broadcast, (inputs[-1],), {"shape": result.shape}, node.outputs, node.line)
        nodes.append(node)
    return graph.replace(inputs=inputs, nodes=nodes), numbers


def _with_sizes_as_inputs(graph: Graph) -> tuple[Graph, list[np.ndarray]]:
    """If no input shows a size, as in a random draw, an empty one shows the result's. Counts become inputs too."""
    if any(value.shape for value in graph.inputs) or not (graph.outputs and graph.outputs[0].shape):
        return graph, []
    result = graph.outputs[0]
    counts = result.spec.size, 2 * result.spec.size
    graph, more = _as_inputs(graph, lambda node: node.op is full and node.attrs["fill"] in counts)
    shape: Any = (*(result.shape[:-1] if _has_fixed_width(result.shape) else result.shape), 0)
    shown = Value(result.spec.with_shape(shape), result.handler)
    return graph.replace(inputs=[*graph.inputs, shown]), [*more, np.empty(shape, result.dtype.dtype)]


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


_Form: TypeAlias = tuple[int, tuple[int, ...], int]
"""A factor, the numbers of the symbols that it multiplies, and what is added to that."""


class _Sizes:
    """Which of the sizes in the inputs' shapes become symbols, and what other numbers are in terms of those."""

    def __init__(self, shapes: Sequence[Any], are_indices: Sequence[bool], fixed: Iterable[Dim] = ()) -> None:
        """Indices have no width. An input with one number for each row of another ends in a length, not a width."""
        rows = {shape[:-1] for shape in shapes if len(shape) > 2}
        lengths = {shape[-1] for shape in shapes if shape in rows}
        data = [shape for shape, is_index in zip(shapes, are_indices, strict=True) if not is_index]
        widths = {shape[-1] for shape in data if _has_fixed_width(shape) and shape[-1] not in lengths}.union(fixed)
        self.given: dict[int, None] = {size: None for shape in shapes for size in shape}
        self.varying = [size for size in self.given if size >= LEAST_SIZE and size not in widths]
        self.likely = tuple([3 << size.bit_length() - 2 for size in self.varying])

    def of_size(self, size: int) -> _Form:
        """A size that no input has is taken for one of theirs with a border, or a product as a reshape makes."""
        if size in self.given:
            return (1, (self.varying.index(size),), 0) if size in self.varying else (0, (), size)
        if form := self._bordered(size):
            return form
        factors = []
        for number, known in enumerate(self.varying):
            if size != 0 and size % known == 0:
                size //= known
                factors.append(number)
        return size, tuple(factors), 0

    def of_fill(self, fill: int) -> _Form:
        """An int constant may follow a size too, as the offset of a causal mask does."""
        return (fill >= _LONG and self._bordered(fill)) or (0, (), fill)

    def _bordered(self, size: int) -> _Form | None:
        return next(((1, (n,), size - known) for n, known in enumerate(self.varying) if _near(size, known)), None)

    def dim(self, form: _Form) -> Dim:
        factor, numbers, rest = form
        return dims.product(Symbol(f"n{n}", self.likely[n]).dim for n in numbers) * factor + rest


def _are_indices(graph: Graph) -> list[bool]:
    has_floats = any(value.dtype.kind == "float" and value.shape for value in graph.inputs)
    return [has_floats and value.dtype.kind in dtypes.INTEGER for value in graph.inputs]


def _is_int_fill(node: Node) -> bool:
    return node.op is full and node.outputs[0].dtype.kind == "int" and type(node.attrs["fill"]) in (int, Poly)


def _with_symbols(graph: Graph) -> Graph:
    """An inner graph keeps its sizes, so of a loop only the length varies."""
    inner = [value for node in graph.nodes for body in node.subgraphs for value in body.inputs]
    fixed = [size for value in inner for size in value.shape]
    sizes = _Sizes([value.shape for value in graph.inputs], _are_indices(graph), fixed)

    def shaped(shape: Shape) -> Shape:
        return tuple(sizes.dim(sizes.of_size(int(size))) for size in shape)

    renamed = {value: Value(value.spec.with_shape(shaped(value.shape)), value.handler) for value in graph.inputs}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(renamed[value] for value in node.inputs)
        attrs = {name: shaped(attr) if name == "shape" else attr for name, attr in node.attrs.items()}
        if node.subgraphs:
            (attrs["length"],) = shaped((node.attrs["length"],))
        if _is_int_fill(node):
            attrs["fill"] = sizes.dim(sizes.of_fill(node.attrs["fill"]))
        specs = node.op.unpacked(node.op.infer(*[value.spec for value in inputs], **attrs))
        outputs = tuple(
            Value(spec.on(old.spec.device), old.handler) for spec, old in zip(specs, node.outputs, strict=True)
        )
        renamed.update(zip(node.outputs, outputs, strict=True))
        nodes.append(Node(node.op, inputs, attrs, outputs, node.line))
    inputs, outputs = (tuple(renamed[value] for value in side) for side in (graph.inputs, graph.outputs))
    return Graph(inputs, tuple(nodes), outputs)


def _attrs_key(node: Node) -> Hashable:
    return attr_key([(name, structure(x) if isinstance(x, Graph) else x) for name, x in node.attrs.items()])


def structure(graph: Graph) -> Hashable:
    """Equal for graphs that compute the same in the same way."""
    values = [*graph.inputs, *[value for node in graph.nodes for value in node.outputs]]
    number = {value: position for position, value in enumerate(values)}.__getitem__
    nodes = tuple((n.op, _attrs_key(n), n.line, *map(number, n.inputs)) for n in graph.nodes)
    return tuple(value.spec.on(None) for value in graph.inputs), nodes, tuple(map(number, graph.outputs))


class Likeness:
    """Tells the sizes at which a graph with symbols would get the same general graph, without making that."""

    def __init__(self, graph: Graph, symbols: Sequence[Atom]) -> None:
        simple = simplify(graph)
        nodes, source = [*graph.nodes, *simple.nodes], Source()
        self._numbers = [node.attrs for node in simple.nodes if _is_parameter(node)]
        sizes = [size for value in graph.inputs for size in value.shape]
        sizes += [size for node in nodes for size in node.attrs.get("shape", ())]
        fills = [node.attrs["fill"] for node in nodes if _is_int_fill(node)]
        others = [
            attr
            for node in nodes
            for name, attr in node.attrs.items()
            if name != "shape" and not (_is_int_fill(node) or _is_parameter(node))
        ]
        fixed = [item for attr in others for item in (attr if type(attr) is tuple else [attr]) if type(item) is Poly]
        if len(graph.nodes) > _MAX_NODES or not _simplifies_alike(graph, simple):
            fixed, self._numbers = [symbol.dim for symbol in symbols], []
        parameters = [source.let(symbol, f"n{number}") for number, symbol in enumerate(symbols)]
        numbers = [attrs["fill"] for attrs in self._numbers if type(attrs["fill"]) is Poly]
        shapes = tuple_of(tuple_of(map(source.size, value.shape)) for value in graph.inputs)
        groups = [dict.fromkeys(sizes), dict.fromkeys(fills), dict.fromkeys(fixed), numbers]
        source.add(f"return {shapes}, {', '.join(tuple_of(map(source.size, group)) for group in groups)}")
        self._evaluate, self._are_indices = source.build(parameters), _are_indices(graph)
        self._varying = [(n, attrs["dtype"]) for n, attrs in enumerate(self._numbers) if type(attrs["fill"]) is Poly]

    def of(self, values: Sequence[int]) -> tuple[Hashable, dict[int, np.ndarray]]:
        """A key for these values of the symbols; and by position, those of `generalize`'s numbers that follow them."""
        shapes, sizes, fills, fixed, numbers = self._evaluate(*values)
        known = _Sizes(shapes, self._are_indices)
        key = known.likely, fixed, *map(known.of_size, sizes), *map(known.of_fill, fills)
        return key, {n: scalar_array(number, dtype) for (n, dtype), number in zip(self._varying, numbers, strict=True)}

    def explains(self, numbers: Sequence[np.ndarray], varying: dict[int, np.ndarray]) -> bool:
        """Whether these numbers from `generalize` serve other sizes. They do not if two met by chance, and merged."""
        return not varying or (len(numbers) == len(self._numbers) and all(numbers[n] == x for n, x in varying.items()))


def _simplifies_alike(graph: Graph, simple: Graph) -> bool:
    """Given sizes, `simplify` would also fold arithmetic on them, and cut up paddings and joins."""
    constants: set[Value] = set()
    for node in simple.nodes:
        if (node.op is full or (node.op.is_view and node.inputs)) and constants.issuperset(node.inputs):
            constants.update(node.outputs)
        elif node.op.is_elementwise and constants.issuperset(node.inputs):
            return False
    ops = [node.op for node in graph.nodes]
    return place not in ops and ops.count(concat) < 2
