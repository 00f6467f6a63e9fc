"""Collectives among the GPUs of one process, by NCCL.

One thread queues each piece of a graph on every GPU, and then the collective for all of them at once. So no GPU ever
waits in NCCL for a member that has failed.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from plait.base import dims, dtypes
from plait.base.errors import Internal
from plait.compiler.simplify import simplify
from plait.core import dispatch, scope
from plait.core.graph import Graph, Node
from plait.core.handler import Values
from plait.core.pieces import ALONE, Piece, cut, run_pieces, sized_for
from plait.core.value import Value
from plait.devices.gpu import driver
from plait.devices.gpu.card import holding
from plait.primitives.casts import as_dtype
from plait.primitives.collectives import collective

if TYPE_CHECKING:
    from plait.devices.gpu.device import Gpu

_BYTE, _DEFAULT_STREAM = 1, 0
_DATA_TYPES = {dtypes.int32: 2, dtypes.int64: 4, dtypes.float32: 7, dtypes.float64: 8}
_REDUCTIONS = {"sum": 0, "mean": 4}


def call(gpus: tuple["Gpu", ...], graphs: Sequence[Graph], inputs: Sequence[Sequence[Value]]) -> list[Values] | None:
    """Each GPU's results, or None if this is no work for NCCL."""
    graph, *others = map(sized_for, graphs, inputs)
    if (key := (call, len(gpus))) not in graph.derived:
        graph.derived[key] = _plan(graph, len(gpus))
    if graph.derived[key] is None or any(other is not graph for other in others) or driver.nccl() is None:
        return None
    parts: Any = zip(*inputs, strict=True)  # from here on, a tuple of parts stands for each of the graph's values
    whole, pieces = graph.derived[key]
    results: Any = run_pieces(whole, pieces, list(parts), partial(_run_piece, gpus))
    return [tuple(each[rank] for each in results) for rank in range(len(gpus))]


def _plan(graph: Graph, size: int) -> tuple[Graph, list[Piece]] | None:
    if not any(node.op is collective for node in graph.nodes):
        return None
    graph = simplify(graph)
    if any(node.subgraphs or (node.op is collective and not _is_offered(node, size)) for node in graph.nodes):
        return None  # members that branch or loop need a thread each
    return graph, cut(graph, lambda node: ALONE if node.op is collective else None, call)


def _is_offered(node: Node, size: int) -> bool:
    if node.attrs["size"] != size:
        return False
    if node.attrs["kind"] in _REDUCTIONS:
        return all(value.dtype.widened in _DATA_TYPES for value in node.inputs)
    return node.attrs["kind"] in ("gather", "broadcast") and all(x.dtype is not dtypes.string for x in node.inputs)


def _run_piece(gpus: tuple["Gpu", ...], piece: Piece, inputs: list[Any]) -> list[Any]:
    def on_each(run: Callable[[list[Value]], Sequence[Value]], values: list[Any]) -> list[Any]:
        results = []
        for rank, gpu in enumerate(gpus):
            with scope.changed(device=gpu, placement="silent", observer=None):
                results.append(run([parts[rank] for parts in values]))
        return list(zip(*results, strict=True))

    if piece.label is not ALONE:
        return on_each(partial(dispatch.call, piece.graph), inputs)
    (node,) = piece.graph.nodes
    if node.attrs["kind"] not in _REDUCTIONS:
        return _exchanged(gpus, node, inputs)
    totals = _exchanged(gpus, node, on_each(lambda own: [as_dtype(x, x.dtype.widened) for x in own], inputs))
    return on_each(lambda own: [as_dtype(x, out.dtype) for x, out in zip(own, node.outputs, strict=True)], totals)


def _exchanged(gpus: tuple["Gpu", ...], node: Node, inputs: list[Values]) -> list[Values]:
    nccl, kind = driver.nccl(), node.attrs["kind"]
    specs = [out.spec.with_dtype(parts[0].dtype) for out, parts in zip(node.outputs, inputs, strict=True)]
    results = [tuple(gpu.empty(spec) for gpu in gpus) for spec in specs]
    with holding([gpu.card for gpu in gpus]):
        try:
            calls = [nccl.groupStart]
            for parts, targets in zip(inputs, results, strict=True):
                count, dtype = dims.estimate(parts[0].spec.size), parts[0].dtype
                for rank, part, target in zip(_ranks(gpus), parts, targets, strict=True) if count else ():
                    if kind == "gather":
                        method, rest = rank.allGather, [count * dtype.itemsize, _BYTE]
                    elif kind == "broadcast":
                        method, rest = rank.broadcast, [count * dtype.itemsize, _BYTE, node.attrs["root"]]
                    else:
                        method, rest = rank.allReduce, [count, _DATA_TYPES[dtype], _REDUCTIONS[kind]]
                    calls.append(partial(method, part.payload.ptr, target.payload.ptr, *rest, _DEFAULT_STREAM))
            try:
                list(map(operator.call, calls))  # unlike a loop, no interrupt can leave this with half of the ranks
            finally:
                nccl.groupEnd()
        except nccl.NcclError as error:
            raise node.blame(Internal(f"NCCL failed: {error}")) from None
    return results


@cache
def _ranks(gpus: tuple["Gpu", ...]) -> list[Any]:
    return driver.nccl().NcclCommunicator.initAll([gpu.index for gpu in gpus])
