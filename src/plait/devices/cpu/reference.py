"""Runs graphs through the ops' NumPy kernels, for work too small to be worth compiling."""

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from plait.base import dtypes
from plait.base.codegen import Source, tuple_of
from plait.base.dims import Poly, Shape
from plait.base.errors import Error, ResourceExhausted
from plait.compiler.simplify import simplify
from plait.core.graph import Graph, Node
from plait.core.value import Value
from plait.primitives import creation, views
from plait.primitives.families import Elementwise

_CONSTANT_SIZE = 1024

_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
quiet = _QUIET.copy
"""`quiet().run(f, ...)` calls with NumPy's float warnings off, at a tenth of what `np.errstate` costs."""


def run_kernel(node_op: Any, arrays: list[np.ndarray], attrs: Any) -> tuple[np.ndarray, ...]:
    try:
        results = quiet().run(node_op.kernel, *arrays, **attrs)
    except MemoryError as error:
        raise ResourceExhausted(str(error)) from None
    return tuple(map(as_array, node_op.unpacked(results)))


def as_array(result: Any) -> np.ndarray:
    """NumPy gives a scalar, or for strings a bare object, where it would have no axes."""
    return np.array(result, object) if isinstance(result, bytes) else np.asarray(result)


def straight_line(graph: Graph, packs: Callable[[Node], bool] = lambda node: False) -> Callable[..., Any]:
    """A function from arrays to the graph's one output, or to a tuple of its outputs.

    The results of a node that it `packs` are made row-major, unless they are views.
    """
    graph = simplify(graph) if len(graph.nodes) > 2 else graph  # each new shape pays for it
    source = Source(quiet=quiet, as_array=as_array, asarray=np.asarray)
    names = {value: f"x{n}" for n, value in enumerate(graph.inputs)}
    parameters = list(names.values())
    source.read_sizes([f"{x}.shape" for x in parameters], [value.shape for value in graph.inputs])
    unspread: dict[Value, tuple[str, Any]] = {}  # for a broadcast, the smaller array and its shape
    pending: dict[Value, str] = {}
    constants = _constants(graph)
    computing = [node for node in graph.nodes if not node.op.is_view and constants.keys().isdisjoint(node.outputs)]

    def name(value: Value) -> str:
        if value in pending:  # a broadcast is made only for a kernel that cannot do it by itself
            source.add(pending.pop(value))
        return names[value]

    def operands(node: Node) -> list[str]:
        if isinstance(node.op, Elementwise):
            small = [unspread.get(value, (names[value], value.shape)) for value in node.inputs]
            if _fill_out([shape for _, shape in small], node.outputs[0].shape):
                return [text for text, _ in small]
        return list(map(name, node.inputs))

    for node in graph.nodes:
        op, results = node.op, [names.setdefault(value, f"x{len(names)}") for value in node.outputs]
        is_static = graph.is_static or not _has_symbols(tuple(node.attrs.values()))
        if op is creation.full:
            (value,), fill, dtype = node.outputs, node.attrs["fill"], node.attrs["dtype"]
            if isinstance(fill, Poly):
                scalar, make = f"{results[0]}_", source.name(creation.scalar_array)
                source.add(f"{scalar} = {make}({source.size(fill)}, {source.name(dtype)})")
            else:
                scalar = source.name(creation.scalar_array(fill, dtype))
            unspread[value] = scalar, ()
            if is_static:
                names[value] = source.name(op.kernel(**node.attrs))
            else:
                shape = _written(source, value.shape)
                pending[value] = f"{results[0]} = {source.name(views.broadcast_array)}({scalar}, {shape})"
            continue
        if node.outputs and node.outputs[0] in constants:
            names.update({value: source.name(constants[value]) for value in node.outputs})
            continue
        kernel = op.bound(*[value.spec for value in node.inputs], **node.attrs) if is_static else op.kernel
        if op.has_effect and node.line:
            kernel = partial(_blaming, node, kernel)
        function, arguments = source.name(kernel), operands(node)
        arguments += [] if is_static else [f"{key}={_written(source, attr)}" for key, attr in node.attrs.items()]
        call = (
            f"{function}({', '.join(arguments)})"
            if op.is_view or len(computing) > 1
            else f"quiet().run({', '.join([function, *arguments])})"
        )
        statement = f"{tuple_of(results) if op.many_results else results[0]} = {call}"
        if op is views.broadcast:
            pending[node.outputs[0]], unspread[node.outputs[0]] = statement, (arguments[0], node.inputs[0].shape)
        else:
            source.add(statement)
            for value in node.outputs if not op.is_view else ():
                if not value.shape:
                    convert = "as_array" if value.dtype is dtypes.string else "asarray"
                    source.add(f"{names[value]} = {convert}({names[value]})")
                elif packs(node):
                    source.add(f"{names[value]} = asarray({names[value]}, None, 'C')")
    outputs = list(map(name, graph.outputs))
    source.add(f"return {outputs[0] if len(outputs) == 1 else tuple_of(outputs)}")
    run = source.build(parameters)
    return run if len(computing) <= 1 else _quietly(run, parameters)


def _fill_out(shapes: list[Shape], whole: Shape) -> bool:
    """Whether these, which each broadcast to `whole`, together do."""
    backwards = [shape[::-1] for shape in shapes]
    return whole in shapes or all(
        any(each[n : n + 1] == (size,) for each in backwards) for n, size in enumerate(whole[::-1])
    )


def _has_symbols(attr: Any) -> bool:
    return any(map(_has_symbols, attr)) if isinstance(attr, tuple) else isinstance(attr, Poly)


def _written(source: Source, attr: Any) -> str:
    if not _has_symbols(attr):
        return source.name(attr)
    return source.size(attr) if isinstance(attr, Poly) else tuple_of(_written(source, item) for item in attr)


def _quietly(run: Callable[..., Any], parameters: list[str]) -> Callable[..., Any]:
    source = Source(quiet=quiet, run=run)
    source.add(f"return quiet().run({', '.join(['run', *parameters])})")
    return source.build(parameters)


def _constants(graph: Graph) -> dict[Value, np.ndarray]:
    """The small values that depend on no input. None is a result or lies under one, since all calls share them."""
    exposed = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op.is_view and not exposed.isdisjoint(node.outputs):
            exposed.update(node.inputs)
    known: dict[Value, np.ndarray] = {}
    for node in graph.nodes:
        if not graph.is_static and _has_symbols((*node.attrs.values(), *[value.shape for value in node.outputs])):
            continue
        is_small = all(value.spec.size <= _CONSTANT_SIZE and value not in exposed for value in node.outputs)
        if is_small and node.op.element and not node.has_effect and all(value in known for value in node.inputs):
            arrays = run_kernel(node.op, [known[value] for value in node.inputs], node.attrs)
            known.update(zip(node.outputs, arrays, strict=True))
    return known


def _blaming(node: Node, kernel: Callable[..., Any], *arrays: np.ndarray) -> Any:
    try:
        return kernel(*arrays)
    except Error as error:
        raise node.blame(error) from None
