"""Which ops give the same bits through NumPy as compiled, so that either may stand in for the other unseen."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plait.base import dims, dtypes
from plait.base.dims import Bindings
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

SHORT_SUM, _ZERO = 256, np.zeros(())

_ON_COMPLEX = {add, subtract, negative, multiply, divide, stop_gradient, logic.where, assembly.concat, assembly.place}
_ON_FLOATS = _ON_COMPLEX | {
    *(absolute, sign, sqrt, floor, ceil, trunc, round_even, maximum, minimum, floor_divide, remainder, nextafter),
    *(scale, unscale),
    *(logic.equal, logic.not_equal, logic.less, logic.less_equal, casts.cast, casts.bitcast, indexing.gather),
    *(reductions.reduce_max, reductions.reduce_min, ties.gather_ranked),
}


def is_exact(node: Node) -> bool:
    """Apart from which NaN it gives."""
    op, kinds = node.op, {value.dtype.kind for value in (*node.inputs, *node.outputs)}
    if kinds <= dtypes.BITWISE:
        return bool(op.element or op.loops or op.checks)
    if op is _sum_in_order:
        return True
    return "string" not in kinds and (op.is_view or op in (_ON_COMPLEX if "complex" in kinds else _ON_FLOATS))


def float_sums(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op is reduce_sum and node.inputs[0].dtype.kind == "float"]


def with_exact_sums(graph: Graph, sizes: Bindings) -> Graph:
    """A short sum is exact once the order of its terms is fixed. `sizes` has the values of the graph's symbols."""
    short = {node for node in float_sums(graph) if 0 < dims.substitute(node.inputs[0].spec.size, sizes) <= SHORT_SUM}
    if not short:
        return graph
    return graph.replace(nodes=[replace(node, op=_sum_in_order) if node in short else node for node in graph.nodes])


def _bind_sum(x: Spec | np.ndarray, axes: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
    kept, dtype, accumulate = (
        [axis for axis in range(x.ndim) if axis not in axes],
        dtypes.as_dtype(x.dtype),
        np.add.accumulate,
    )
    order, rank, narrow = (*kept, *sorted(axes)), len(kept), cast.bound(Spec((), dtypes.float64), dtype=dtype)

    def run(x: np.ndarray) -> np.ndarray:
        lined = x.transpose(order)
        rows = lined if len(axes) == 1 else lined.reshape(*lined.shape[:rank], -1)
        # A sum starts from 0.0, so it is never -0.0.
        return narrow(np.asarray(accumulate(rows, -1, _ZERO.dtype)[..., -1] + _ZERO))

    return run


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
