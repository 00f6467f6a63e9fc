"""Compiles a small graph once it has run often enough to repay that, if no result can tell the difference."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plait.core.graph import Graph
from plait.core.handler import Device
from plait.devices.cpu.reference import straight_line
from plait.primitives.arithmetic import stop_gradient
from plait.primitives.exactness import made_exact
from plait.primitives.families import Elementwise

HOT_CALLS = 4096  # by then NumPy's calls have cost about as much as compiling will
_MOST_ELEMENTS = 1 << 16  # compiled code would fill in a large broadcast, which NumPy leaves as a view


def compiled_when_hot(device: Device, graph: Graph) -> Callable[..., Any]:
    is_small = all(value.spec.is_static and value.spec.size <= _MOST_ELEMENTS for value in graph.outputs)
    if not is_small or _is_one_call(graph) or (exact := made_exact(graph)) is None:
        return straight_line(graph)
    through_numpy, calls, native = straight_line(exact), 0, None

    def run(*arrays: np.ndarray) -> Any:
        nonlocal calls, native
        if native is None:
            if (calls := calls + 1) < HOT_CALLS:
                return through_numpy(*arrays)
            from plait.devices.cpu.native import Native  # loads LLVM

            native = Native(device, exact, {}, takes_payloads=True, for_gaps=through_numpy)
        return native.run(*arrays)

    return run


def _is_one_call(graph: Graph) -> bool:
    """Of a ufunc, which is as quick as a compiled call; or none at all, since views must stay views."""
    match [node for node in graph.nodes if not node.op.is_view and node.op is not stop_gradient]:
        case [node] if isinstance(node.op, Elementwise):
            return isinstance(node.op.kernel_for(node.inputs[-1].dtype), np.ufunc)
        case computing:
            return not computing
