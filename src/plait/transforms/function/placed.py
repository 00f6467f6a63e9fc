"""Where a traced function runs: whole on one device, or in pieces on several."""

from collections.abc import Sequence

from plait.base.cache import Cache
from plait.core import context, dispatch, scope
from plait.core.graph import Graph, Node
from plait.core.handler import Device, Values
from plait.core.pieces import ALONE, Piece, cut, run_pieces, sized_for
from plait.core.value import Value, moved_to
from plait.transforms.function import passes

_SIZES = 64


class Placed:
    """Built-in devices give one answer, so the main one does the local CPUs' part too. Any other's is cut out.

    The first `results` outputs go to the devices that they would be on eagerly.
    """

    def __init__(self, graph: Graph, results: int) -> None:
        homes = [device for node in graph.nodes if (device := _device_of(node))]
        ends = [device for value in (*graph.inputs, *graph.outputs) if (device := value.spec.device)]
        candidates = homes or [scope.current().device or context.default_device(), *ends]
        self.device = max(candidates, key=lambda device: device.priority).at_home()
        unplaced = context.default_device() if self.device.wraps else None
        self._homes = [value.spec.device or unplaced for value in graph.outputs[:results]]
        others = {*homes, *self._homes, *[device for device in ends if device.wraps]}
        self.is_whole = not any(node.op.move for node in graph.nodes) and all(map(self._absorbs, others))
        self.device_types = {kind for device in (self.device, *homes) for kind in passes.types_of(device)}
        self.graph = passes.optimised(graph, self.device) if self.is_whole else graph
        self._pieces: Cache[Graph, list[Piece]] = Cache(_SIZES)

    def _absorbs(self, other: Device | None) -> bool:
        return other in (None, self.device) or not (self.device.wraps or (other and other.priority))

    def call(self, inputs: Sequence[Value]) -> Values:
        with scope.changed(device=self.device, placement="silent"):  # the trace has applied the policy
            if self.is_whole:
                outputs = dispatch.call(self.graph, inputs)
            else:
                graph = sized_for(self.graph, inputs)
                pieces = self._pieces.get(graph) or self._pieces.put(graph, self._cut(graph))
                outputs = run_pieces(graph, pieces, inputs, _run)
                for device in {piece.label for piece in pieces} - {ALONE}:
                    device.settle()
        return (*map(moved_to, outputs, self._homes), *outputs[len(self._homes) :])

    def _cut(self, graph: Graph) -> list[Piece]:
        pieces = cut(graph, lambda node: ALONE if node.op.move else _device_of(node), context.default_device())
        return [
            piece
            if piece.label is ALONE
            else Piece(piece.label, passes.optimised(piece.graph, piece.label), piece.dead)
            for piece in pieces
        ]


def _run(piece: Piece, inputs: list[Value]) -> Values:
    if piece.label is ALONE:
        (node,) = piece.graph.nodes
        return dispatch.execute(node.op, inputs, node.attrs)
    with scope.changed(device=piece.label):
        return dispatch.call(piece.graph, inputs)


def _device_of(node: Node) -> Device | None:
    devices = [device for value in node.outputs or node.inputs if (device := value.spec.device)]
    return max(devices, key=lambda device: device.priority, default=None)
