"""Compiles the exact parts of a small graph once it has run often enough to repay that. No result can tell."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from plait.base import dims
from plait.base.cache import Cache
from plait.base.codegen import Source, tuple_of
from plait.base.dims import Bindings
from plait.compiler.simplify import remove_dead_code, simplify
from plait.core.graph import Graph, Node
from plait.core.handler import Device
from plait.core.op import Op
from plait.core.value import Value
from plait.devices.cpu.reference import straight_line
from plait.primitives.arithmetic import stop_gradient
from plait.primitives.exactness import is_exact, with_exact_sums
from plait.primitives.families import Elementwise
from plait.primitives.views import broadcast

HOT_CALLS = 8192  # into NumPy, which by then have cost about as much as compiling will
_CALL_ELEMENTS = 1 << 12  # NumPy works through so many in the time that a call takes
_MOST_ELEMENTS = 1 << 16  # compiled code would fill in a large broadcast, which NumPy leaves as a view


def compiled_when_hot(device: Device, graph: Graph) -> Callable[..., Any]:
    if graph.has_lines:
        return straight_line(graph)
    is_small = all(value.spec.size <= _MOST_ELEMENTS for value in graph.outputs)
    if not is_small or _numpy_calls(graph.nodes) < 2:
        return through_numpy(graph, {})
    graph = with_exact_sums(graph, {})
    if all(map(is_exact, graph.nodes)):
        return _counting(device, graph, straight_line(graph))
    return straight_line(_with_pieces(device, simplify(graph)), packs=is_exact)


def through_numpy(graph: Graph, sizes: Bindings) -> Callable[..., Any]:
    """What gives the same bits and layouts, and compiles nothing. It serves all `sizes` that leave the same sums short.

    Among inexact nodes, the result of an exact one is packed, as it would be if it came from a compiled piece.
    """
    graph = with_exact_sums(graph, sizes)
    return straight_line(graph) if all(map(is_exact, graph.nodes)) else straight_line(simplify(graph), packs=is_exact)


def _numpy_calls(nodes: Sequence[Node]) -> int:
    """Roughly, in calls of a ufunc on a few elements, one of which is as quick as a compiled call."""
    spread = {node.outputs[0] for node in nodes if node.op is broadcast and node.inputs[0].spec.size != 1}
    count = 0
    for node in nodes:
        if not node.op.is_view and node.op is not stop_gradient:  # views must stay views
            is_ufunc = isinstance(node.op, Elementwise) and isinstance(node.op.bound(node.inputs[-1].spec), np.ufunc)
            size = max([dims.estimate(value.spec.size) for value in node.outputs], default=0)
            count += (1 if is_ufunc and spread.isdisjoint(node.inputs) else 2) + size // _CALL_ELEMENTS
    return count


def _counting(device: Device, graph: Graph, in_numpy: Callable[..., Any]) -> Callable[..., Any]:
    calls, compiled, each = 0, None, _numpy_calls(graph.nodes)

    def run(*arrays: np.ndarray) -> Any:
        nonlocal calls, compiled
        if compiled is None:
            if (calls := calls + each) < HOT_CALLS:
                return in_numpy(*arrays)
            compiled = _compiled(device, graph, in_numpy)
        return compiled(*arrays)

    return run


def _compiled(device: Device, graph: Graph, in_numpy: Callable[..., Any]) -> Callable[..., Any]:
    from plait.devices.cpu.layouts import ByteStrides, OnPayloads, is_contiguous  # loads the compiler

    native, specs = OnPayloads(device, graph), [value.spec for value in graph.inputs]
    is_long = any(value.spec.size >= _CALL_ELEMENTS for value in graph.outputs)
    chosen: Cache[ByteStrides, Callable[..., Any]] = Cache(16)

    def first_with_layout(*arrays: np.ndarray) -> Any:
        """Code for inputs with gaps repays only long work."""
        strides = tuple(x.strides for x in arrays)
        repays = all(map(is_contiguous, specs, strides)) or (is_long and all(map(_is_row_major, strides)))
        suits = repays and _is_packed(in_numpy(*arrays))
        return chosen.put(strides, native.code_for(specs, strides) if suits else in_numpy)(*arrays)

    source, names = Source(find=chosen.get, first=first_with_layout), [f"x{n}" for n in range(len(specs))]
    source.add(f"return find({tuple_of(f'{x}.strides' for x in names)}, first)({', '.join(names)})")
    return source.build(names)


def _is_packed(results: Any) -> bool:
    """Whether they are laid out as compiled results are. The bits of NumPy's next call may depend on that."""
    return all(x.flags.c_contiguous for x in ([results] if isinstance(results, np.ndarray) else results))


def _is_row_major(strides: tuple[int, ...]) -> bool:
    return len(strides) < 2 or (strides[-1] > 0 and sorted(strides, reverse=True) == list(strides))


def _with_pieces(device: Device, graph: Graph) -> Graph:
    """The graph with one node for each long run of exact ones. A piece makes its own views of what it reads."""
    views = [node for node in graph.nodes if node.op.is_view]
    sources: dict[Value, Sequence[Value]] = {}

    def beneath(values: Sequence[Value]) -> list[Value]:
        return [source for value in values for source in sources.get(value, [value])]

    for view in views:
        sources[view.outputs[0]] = beneath(view.inputs)
    runs = [(flag, list(nodes)) for flag, nodes in groupby(graph.nodes, is_exact)]
    needed, result = set(beneath(graph.outputs)), []
    for are_exact, nodes in reversed(runs):
        computing = [node for node in nodes if not node.op.is_view]
        made = {value: None for node in computing for value in node.outputs}
        read = [value for node in computing for value in beneath(node.inputs) if value not in made]
        inputs, outputs = tuple(dict.fromkeys(read)), tuple(value for value in made if value in needed)
        needed.update(read)
        if are_exact and outputs and _numpy_calls(nodes) > 2:
            own = {*views, *computing}
            piece = remove_dead_code(Graph(inputs, tuple(node for node in graph.nodes if node in own), outputs))
            nodes = [Node(_op_of(device, piece), inputs, {}, outputs), *[node for node in nodes if node.op.is_view]]
        result.append(nodes)
    return graph.replace(nodes=[node for nodes in reversed(result) for node in nodes])


def _op_of(device: Device, piece: Graph) -> Op:
    specs = tuple(value.spec for value in piece.outputs)
    run, is_one = straight_line(piece), len(specs) == 1

    def packed(*arrays: np.ndarray) -> Any:
        """So that the piece can be compiled, however NumPy would lay out its results."""
        return np.asarray(run(*arrays), order="C") if is_one else [np.asarray(x, order="C") for x in run(*arrays)]

    kernel = _counting(device, piece, packed)
    return Op(
        "piece", lambda *_: specs[0] if is_one else specs, kernel, has_effect=piece.has_effect, many_results=not is_one
    )
