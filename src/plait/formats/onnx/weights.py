"""Chooses the initializers that become variables, and the order of their axes."""

from collections import defaultdict

from plait.core.spec import MAX_RANK
from plait.formats.onnx.body import Body, Node
from plait.formats.onnx.files import Stored
from plait.formats.onnx.memo import Weight
from plait.formats.onnx.operators import Operator
from plait.formats.onnx.parser import Call
from plait.formats.onnx.tensors import Unread
from plait.formats.symbolic.values import Known

_NOT_LEARNED = {
    "BatchNormalization": (3, 4),
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
}
"""The inputs that are measured and not trained."""


def take_weights(body: Body) -> list[Weight]:
    """Takes the float tensors out of a body's initializers. Scalars, and those that decide shapes, stay constant."""
    uses: dict[str, list[tuple[Node, int]]] = defaultdict(list)
    for inner in body.all_bodies():
        for node in inner.nodes:
            for position, name in enumerate(node.inputs):
                uses[name].append((node, position))
    settings, weights = _settings(body), []
    for name in list(body.stored):
        known = body.stored.pop(name)
        if known.dtype.kind != "float" or not known.shape or name in settings:
            body.stored[name] = Known(known.array)
            continue
        orders = {_best_order(node, position, len(known.shape)) for node, position in uses[name]}
        order = orders.pop() if len(orders) == 1 else tuple(range(len(known.shape)))
        is_learned = not any(position in _NOT_LEARNED.get(node.kind, ()) for node, position in uses[name])
        data = known.place if isinstance(known, Unread) else known.array.tobytes()
        weights.append(Weight(name, Stored(known.dtype.name, known.shape, data), order, is_learned))
    return weights


def _best_order(node: Node, position: int, rank: int) -> tuple[int, ...]:
    """The order in which the operator multiplies by a weight."""
    if node.kind == "Conv" and position == 1 and rank > 2:
        return (*range(2, rank), 1, 0)
    if node.kind == "ConvTranspose" and position == 1 and rank > 2:
        return (0, *range(2, rank), 1)
    if node.kind == "Gemm" and position == 1 and rank == 2 and node.attrs.get("transB"):
        return (1, 0)
    return tuple(range(rank))


def _settings(body: Body, wanted: frozenset[str] = frozenset()) -> set[str]:
    """The names whose values are needed while tracing, given that the `wanted` outputs are."""
    needed = set(wanted)
    for node in reversed(body.nodes):
        is_needed = node.kind not in ("Shape", "Size") and not needed.isdisjoint(node.outputs)
        if isinstance(action := node.action, Call):
            pairs = zip(action.body.outputs, node.outputs, strict=False)
            inside = _settings(action.body, frozenset(own for own, name in pairs if name in needed))
            needed.update(name for own, name in zip(action.body.inputs, node.inputs, strict=False) if own in inside)
            continue
        for position, name in enumerate(node.inputs):
            is_small = name not in body.stored or body.stored[name].size <= 2 * MAX_RANK
            if is_small and (is_needed or (isinstance(action, Operator) and action.is_setting(position))):
                needed.add(name)
        for inner in node.bodies:
            needed |= _settings(inner)
    return needed - {""}
