"""Which ops give the same bits through NumPy as compiled, so that either may stand in for the other unseen."""

from collections.abc import Callable

from plait.base import dims, dtypes
from plait.core import scope
from plait.core.graph import Graph, Node
from plait.core.op import Op
from plait.core.trace import trace
from plait.core.value import Value
from plait.primitives import assembly, casts, indexing, logic, reductions, views
from plait.primitives.arithmetic import (
    absolute,
    add,
    ceil,
    divide,
    floor,
    maximum,
    minimum,
    multiply,
    negative,
    round_even,
    sign,
    sqrt,
    stop_gradient,
    subtract,
    trunc,
)
from plait.primitives.division import floor_divide, remainder
from plait.primitives.transcendental import nextafter

_SHORT = 256

_ON_COMPLEX = {add, subtract, negative, multiply, divide, stop_gradient, logic.where, assembly.concat, assembly.place}
_ON_FLOATS = _ON_COMPLEX | {
    *(absolute, sign, sqrt, floor, ceil, trunc, round_even, maximum, minimum, floor_divide, remainder, nextafter),
    *(logic.equal, logic.not_equal, logic.less, logic.less_equal, casts.cast, casts.bitcast, indexing.gather),
    *(reductions.reduce_max, reductions.reduce_min),
}


def _is_exact(node: Node) -> bool:
    """Apart from which NaN it gives."""
    op, kinds = node.op, {value.dtype.kind for value in (*node.inputs, *node.outputs)}
    if kinds <= dtypes.BITWISE:
        return bool(op.element or op.loops or op.checks)
    return "string" not in kinds and (op.is_view or op in (_ON_COMPLEX if "complex" in kinds else _ON_FLOATS))


def can_be_exact(node: Node) -> bool:
    return _is_exact(node) or _is_short_sum(node)


def made_exact(graph: Graph) -> Graph:
    """For a graph whose nodes all can be. A short sum is exact once the order of its terms is fixed."""
    if not any(map(_is_short_sum, graph.nodes)):
        return graph

    def replay(*inputs: Value) -> list[Value]:
        new = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            apply = _IN_ORDER[node.op] if _is_short_sum(node) else node.op
            results = node.op.unpacked(apply(*[new[value] for value in node.inputs], **node.attrs))
            new.update(zip(node.outputs, results, strict=True))
        return [new[value] for value in graph.outputs]

    with scope.changed(**scope.PLAIN._asdict()):
        return trace(replay, [value.spec for value in graph.inputs], records_lines=False)[0]


def _is_short_sum(node: Node) -> bool:
    return node.op in _IN_ORDER and (x := node.inputs[0].spec).dtype.kind == "float" and 0 < x.size <= _SHORT


def _running_sum(x: Value, axis: int) -> Value:
    """In float64, where both NumPy and compiled code add one term after another."""
    return casts.as_dtype(reductions.cumulative_sum(casts.as_dtype(x, dtypes.float64), axis=axis), x.dtype)


def _sum(x: Value, axes: tuple[int, ...]) -> Value:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape, count = tuple(x.shape[axis] for axis in kept), dims.product(x.shape[axis] for axis in axes)
    rows = views.reshaped(views.transposed(casts.as_dtype(x, dtypes.float64), (*kept, *axes)), (*shape, count))
    last = views.sliced(_running_sum(rows, len(kept)), len(kept), count - 1, 1)
    return casts.as_dtype(views.reshaped(last, shape) + 0, x.dtype)  # a sum starts from 0.0, so it is never -0.0


_IN_ORDER: dict[Op, Callable[..., Value]] = {reductions.reduce_sum: _sum, reductions.cumulative_sum: _running_sum}
