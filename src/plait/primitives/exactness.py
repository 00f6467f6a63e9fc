"""Which ops give the same bits through NumPy as compiled, so that either may stand in for the other unseen."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plait.base import dtypes
from plait.base.loops import Loops, Source, Write, loop_over
from plait.core.graph import Graph, Node
from plait.core.op import Op
from plait.core.spec import Spec
from plait.primitives import assembly, casts, indexing, logic, reductions, ties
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
    scale,
    sign,
    sqrt,
    stop_gradient,
    subtract,
    trunc,
    unscale,
)
from plait.primitives.casts import cast, cast_expr
from plait.primitives.division import floor_divide, remainder
from plait.primitives.reductions import reduce_sum
from plait.primitives.transcendental import nextafter

_SHORT, _ZERO = 256, np.zeros(())

_ON_COMPLEX = {add, subtract, negative, multiply, divide, stop_gradient, logic.where, assembly.concat, assembly.place}
_ON_FLOATS = _ON_COMPLEX | {
    *(absolute, sign, sqrt, floor, ceil, trunc, round_even, maximum, minimum, floor_divide, remainder, nextafter),
    *(scale, unscale),
    *(logic.equal, logic.not_equal, logic.less, logic.less_equal, casts.cast, casts.bitcast, indexing.gather),
    *(reductions.reduce_max, reductions.reduce_min, ties.gather_ranked),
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
    return graph.replace(
        nodes=[replace(node, op=_sum_in_order) if _is_short_sum(node) else node for node in graph.nodes]
    )


def _is_short_sum(node: Node) -> bool:
    return node.op is reduce_sum and (x := node.inputs[0].spec).dtype.kind == "float" and 0 < x.size <= _SHORT


def _bind_sum(x: Spec | np.ndarray, axes: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
    kept, dtype, accumulate = (
        [axis for axis in range(x.ndim) if axis not in axes],
        dtypes.as_dtype(x.dtype),
        np.add.accumulate,
    )
    order, shape = (*kept, *sorted(axes)), (*[x.shape[axis] for axis in kept], -1)
    narrow = cast.bound(Spec((), dtypes.float64), dtype=dtype)
    # A sum starts from 0.0, so it is never -0.0.
    return lambda x: narrow(np.asarray(accumulate(x.transpose(order).reshape(shape), -1, _ZERO.dtype)[..., -1] + _ZERO))


def _sum_loops(x: Source, axes: tuple[int, ...]) -> Loops:
    """As updates, which unlike the terms of a reduction are never reordered."""
    variables, index = loop_over(x.shape)
    target, shape = (tuple(item for axis, item in enumerate(items) if axis not in axes) for items in (index, x.shape))
    term = cast_expr(x(index), dtypes.float64)
    writes = [Write(*loop_over(shape), term.like(0)), Write(variables, target, term, "add", update=True)]
    return Loops(dtypes.float64, writes, lambda total: cast_expr(total, x.dtype))


# One term after another, in float64.
_sum_in_order = Op(
    "sum_in_order", reduce_sum.infer, lambda x, axes: _bind_sum(x, axes)(x), bind=_bind_sum, loops=_sum_loops
)
