"""The primitives. `plait.compiler.control` describes their inputs and attributes, and lowers them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.base import dims, dtypes
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.core import context, dispatch
from plait.core.graph import Graph
from plait.core.handler import Values
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.core.value import Value
from plait.transforms.control import batched, build, pullbacks, tangents
from plait.transforms.rules import HigherOrder, parts

_OP_WORK = 1000  # what one step through NumPy costs, in additions
_LIKELY_TRIPS = 1000


def higher_order(name: str, run: Callable[..., Any], **rules: Any) -> Op:
    def kernel(*arrays: np.ndarray, **attrs: Any) -> list[np.ndarray]:
        cpu = context.default_device()
        return [value.handler.to_numpy(value) for value in run(list(map(cpu.from_numpy, arrays)), **attrs)]

    return register(HigherOrder(name, kernel=kernel, run=run, **rules))


def result_specs(graph: Graph, given: Sequence[Spec]) -> list[Spec]:
    _require_fit([value.spec for value in graph.inputs], given, "its graph's inputs and its operands")
    return [value.spec for value in graph.outputs]


def work_of(graph: Graph) -> Dim:
    return dims.total(
        _OP_WORK + (node.op.work(*[value.spec for value in node.inputs], **node.attrs) if node.op.work else 0)
        for node in graph.nodes
    )


def _require_fit(first: Sequence[Spec], second: Sequence[Spec], what: str) -> None:
    if len(first) != len(second) or not all(map(Spec.fits, first, second)):
        raise InvalidArgument(f"{what} differ: {list(first)} and {list(second)}")


def require_flag(flag: Spec) -> None:
    if flag.shape or flag.dtype is not dtypes.bool_:
        raise InvalidArgument(f"the predicate must be a bool with no axes, not {flag}")


def _infer_cond(flag: Spec, *operands: Spec, branches: tuple[Graph, Graph]) -> list[Spec]:
    require_flag(flag)
    if_false, if_true = (result_specs(graph, operands) for graph in branches)
    _require_fit(if_false, if_true, "the results of the branches")
    return if_true


def _run_cond(inputs: Sequence[Value], branches: tuple[Graph, Graph]) -> Values | None:
    known = build.truth(inputs[0])
    return None if known is None else dispatch.call(branches[known], inputs[1:])


cond = higher_order(
    "cond",
    _run_cond,
    infer=_infer_cond,
    batch=batched.cond,
    with_tangents=tangents.cond,
    with_pullback=pullbacks.cond,
    work=lambda *specs, branches: dims.total(map(work_of, branches)),
)


def _infer_while(*specs: Spec, body: Graph) -> list[Spec]:
    results = result_specs(body, specs)
    _require_fit(specs[: len(results) or 1], results, "the carries before and after a trip")
    require_flag(specs[0])
    return results


def _run_while(inputs: Sequence[Value], body: Graph) -> Values | None:
    if build.truth(inputs[0]) is None:
        return None
    initial, constants = parts(inputs, len(body.outputs))
    return build.repeat_while(lambda *carries: dispatch.call(body, [*carries, *constants]), initial)


while_loop = higher_order(
    "while_loop",
    _run_while,
    infer=_infer_while,
    batch=batched.while_loop,
    with_tangents=tangents.while_loop,
    with_pullback=pullbacks.while_loop,
    work=lambda *specs, body: _LIKELY_TRIPS * work_of(body),
)


def _infer_scan(*specs: Spec, body: Graph, carries: int, sequences: int, length: Dim, reverse: bool) -> list[Spec]:
    initial, scanned, constants = parts(specs, carries, sequences)
    if any(spec.shape[:1] != (length,) for spec in scanned):
        raise InvalidArgument(f"each sequence must have a first axis of size {length}")
    items = [spec.with_shape(spec.shape[1:]) for spec in scanned]
    final, results = parts(result_specs(body, [*initial, *items, *constants]), carries)
    _require_fit(initial, final, "the carries before and after a trip")
    return [*final, *[spec.with_shape((length, *spec.shape)) for spec in results]]


def _run_scan(inputs: Sequence[Value], body: Graph, carries: int, sequences: int, length: int, reverse: bool) -> Values:
    initial, scanned, constants = parts(inputs, carries, sequences)
    if not length:
        return (*initial, *[build.blank(x.spec.with_shape((0, *x.shape))) for x in body.outputs[carries:]])
    return build.repeat(lambda *values: dispatch.call(body, [*values, *constants]), initial, scanned, length, reverse)


scan = higher_order(
    "scan",
    _run_scan,
    infer=_infer_scan,
    batch=batched.scan,
    with_tangents=tangents.scan,
    with_pullback=pullbacks.scan,
    work=lambda *specs, body, length, **attrs: length * work_of(body),
)
