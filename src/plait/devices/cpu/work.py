"""Whether eager work is left to NumPy or compiled. That depends on shapes alone."""

from collections.abc import Sequence

from plait.base import dims, dtypes
from plait.base.dims import Dim
from plait.core.graph import Graph, Node
from plait.core.handler import Attrs
from plait.core.op import Op
from plait.core.spec import Spec
from plait.primitives.arithmetic import divide, multiply
from plait.primitives.assembly import concat, place
from plait.primitives.creation import full
from plait.primitives.dot import dot
from plait.primitives.transcendental import exp
from plait.primitives.views import slice_

LARGE_WORK = 1 << 16
"""From this many additions' worth, an eager op is compiled."""
_STENCIL_REACH = 2


def can_compile(graph: Graph) -> bool:
    if (known := graph.derived.get(can_compile)) is None:
        values = [*graph.inputs, *[value for node in graph.nodes for value in node.outputs]]
        inner = [each for node in graph.nodes for each in node.subgraphs]
        has_strings = any(value.dtype is dtypes.string for value in values)
        known = graph.derived[can_compile] = not has_strings and all(map(can_compile, inner))
    return known


def work_of(op: Op, inputs: Sequence[Spec], outputs: Sequence[Spec], attrs: Attrs) -> Dim:
    """The NumPy work that compiling the op would save."""
    if op.is_view or not (op.element or op.loops or op.work):
        return 0
    if op not in (dot, multiply, divide, exp) and any(spec.dtype.kind == "complex" for spec in (*inputs, *outputs)):
        return 0  # NumPy does these in one pass, with the parts side by side
    return op.work(*inputs, **attrs) if op.work else outputs[0].size


def work_of_graph(graph: Graph) -> Dim:
    return dims.total(_work_in(graph, node) for node in graph.nodes)


def _work_in(graph: Graph, node: Node) -> Dim:
    """Copies are left to NumPy where their offsets may vary, since each would be a compile of its own."""
    makers = [graph.makers[value].op if value in graph.makers else None for value in node.inputs]
    given, made = ([value.spec for value in side] for side in (node.inputs, node.outputs))
    if node.op is concat and makers == [slice_, slice_]:  # a roll, unless to a neighbour or by half
        head, tail = (int(spec.shape[node.attrs["axis"]]) for spec in given)
        if min(head, tail) > _STENCIL_REACH and abs(head - tail) > 1:
            return 0
    if node.op is place and makers[0] is full and 8 * given[1].size > 7 * given[0].size:  # a thin border
        return given[0].size
    return work_of(node.op, given, made, node.attrs)
