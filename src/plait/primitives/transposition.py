"""Derives an op's `vjp` from its `jvp`, so that a long formula is written once."""

from collections.abc import Callable, Sequence
from typing import Any

from plait.core import dispatch
from plait.core.graph import Node
from plait.core.trace import trace
from plait.core.value import Value, full
from plait.primitives.families import Tangents, add_all


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def derivatives(jvp: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """Both rules. `jvp` is linear in the tangents, so its ops are run backwards and need no tangent's value."""

    def vjp(cotangent: Any, inputs: Sequence[Value], output: Any, wanted: Sequence[bool], **attrs: Any) -> Tangents:
        cotangents = _as_tuple(cotangent)

        def push(*given: Value) -> list[Value]:
            tangents = [tangent if flag else None for tangent, flag in zip(given, wanted, strict=True)]
            results = _as_tuple(jvp(tangents, inputs, output, **attrs))
            zeros = [full(value.spec, 0) for value in _as_tuple(output)]
            return [zero if result is None else result for result, zero in zip(results, zeros, strict=True)]

        graph, captured = trace(push, [value.spec for value in inputs], records_lines=False)
        known = dict(zip(graph.inputs[len(inputs) :], captured, strict=True))
        linear: list[Node] = []
        for node in graph.nodes:
            if all(value in known for value in node.inputs):
                results = dispatch.execute(node.op, [known[v] for v in node.inputs], node.attrs, inputs[0].spec.device)
                known.update(zip(node.outputs, results, strict=True))
            else:
                linear.append(node)
        totals: dict[Value, Value | None] = {}

        def receive(values: Sequence[Value], terms: Tangents) -> None:
            for value, term in zip(values, terms, strict=True):
                if value not in known:
                    totals[value] = add_all([totals.get(value), term])

        receive(graph.outputs, cotangents)
        for node in reversed(linear):
            if (arriving := totals.pop(node.outputs[0], None)) is not None:
                *operands, result = [known[v] if v in known else full(v.spec, 0) for v in node.inputs + node.outputs]
                flags = [value not in known for value in node.inputs]
                assert node.op.vjp is not None
                receive(node.inputs, node.op.vjp(arriving, operands, result, flags, **node.attrs))
        return [totals.get(value) for value in graph.inputs[: len(inputs)]]

    return {"jvp": jvp, "vjp": vjp}
