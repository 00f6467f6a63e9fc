"""Which ops give the same bits through NumPy as compiled, so that either may stand in for the other unseen."""

from plait.base import dtypes
from plait.core.graph import Node
from plait.primitives import assembly, casts, indexing, logic, reductions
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

_ON_COMPLEX = {add, subtract, negative, multiply, divide, stop_gradient, logic.where, assembly.concat, assembly.place}
_ON_FLOATS = _ON_COMPLEX | {
    *(absolute, sign, sqrt, floor, ceil, trunc, round_even, maximum, minimum, floor_divide, remainder, nextafter),
    *(logic.equal, logic.not_equal, logic.less, logic.less_equal, casts.cast, casts.bitcast, indexing.gather),
    *(reductions.reduce_max, reductions.reduce_min),
}


def is_exact(node: Node) -> bool:
    """Apart from which NaN it gives."""
    op, kinds = node.op, {value.dtype.kind for value in (*node.inputs, *node.outputs)}
    if kinds <= dtypes.BITWISE:
        return bool(op.element or op.loops or op.checks)
    return "string" not in kinds and (op.is_view or op in (_ON_COMPLEX if "complex" in kinds else _ON_FLOATS))
