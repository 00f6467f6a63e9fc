"""Branches and loops over functions of values. They run in Python where they can, and else become primitives.

The functions may use other values through their closures, but no variables.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from plait.array.indexing import picked, selected
from plait.base import dtypes
from plait.base.dims import Dim
from plait.base.errors import FailedPrecondition
from plait.core import scope
from plait.core.graph import Graph
from plait.core.handler import Handler, Values
from plait.core.spec import Spec
from plait.core.trace import trace
from plait.core.value import PRIMITIVES, Value, full
from plait.primitives import views
from plait.primitives.assembly import concat

Step: TypeAlias = Callable[..., Sequence[Value]]

_GROUP = 16
_UNUSED = Handler()


def truth(flag: Value) -> bool | None:
    """None if it cannot be known here: while tracing, or where it differs between lanes."""
    if scope.current().trace is not None:
        return None
    try:
        return bool(flag.handler.to_numpy(flag))
    except FailedPrecondition:
        return None


def can_unroll(length: Dim) -> bool:
    """With no trips, only a trace can tell the shapes of the results."""
    return scope.current().trace is None and isinstance(length, int) and length > 0


def blank(spec: Spec) -> Value:
    """A value for a place that nothing will read."""
    return full(spec, b"" if spec.dtype is dtypes.string else 0)  # type: ignore[arg-type]


def close(traces: Iterable[tuple[Graph, Values]]) -> tuple[list[Graph], list[Value]]:
    """The graphs, each taking after its own inputs all that any of them captured; and those values."""
    traces = list(traces)
    shared = list(dict.fromkeys(value for _, captured in traces for value in captured))
    graphs = []
    for graph, captured in traces:
        count = len(graph.inputs) - len(captured)
        slots = dict(zip(captured, graph.inputs[count:], strict=True))
        rest = [slots[value] if value in slots else Value(value.spec, _UNUSED) for value in shared]
        graphs.append(graph.replace(inputs=[*graph.inputs[:count], *rest]))
    return graphs, shared


def traced(fn: Step, specs: Iterable[Spec]) -> tuple[Graph, Values]:
    return trace(fn, specs, records_lines=False)


def branch(flag: Value, if_false: Step, if_true: Step) -> Values:
    known = truth(flag)
    if known is not None:
        return tuple(if_true() if known else if_false())
    graphs, captured = close(traced(arm, ()) for arm in (if_false, if_true))
    return PRIMITIVES["cond"](flag, *captured, branches=tuple(graphs))


def repeat_while(step: Step, carries: Sequence[Value]) -> Values:
    """Replace the carries by `step(*carries)` for as long as the first of them is true."""
    while known := truth(carries[0]):
        carries = step(*carries)
    if known is not None:
        return tuple(carries)
    body, captured = traced(step, [value.spec for value in carries])
    return PRIMITIVES["while_loop"](*carries, *captured, body=body)


def item_spec(sequence: Value) -> Spec:
    return sequence.spec.with_shape(sequence.shape[1:])


def repeat(
    step: Step, carries: Sequence[Value], sequences: Sequence[Value], length: Dim, reverse: bool = False
) -> Values:
    """`step(*carries, *items)` gives new carries and then more values. Gives the last carries, and those stacked."""
    count = len(carries)
    if not can_unroll(length):
        body, captured = traced(step, [*[value.spec for value in carries], *map(item_spec, sequences)])
        attrs = {"carries": count, "sequences": len(sequences), "length": length, "reverse": reverse}
        return PRIMITIVES["scan"](*carries, *sequences, *captured, body=body, **attrs)
    order, rows = -1 if reverse else 1, []
    for items in (
        zip(*[_items(x, order) for x in sequences], strict=True) if sequences else itertools.repeat((), int(length))
    ):
        carries = step(*carries, *items)
        if len(carries) > count:
            rows.append(carries[count:])
            carries = carries[:count]
    return (*carries, *[_stacked(column) for column in zip(*rows[::order], strict=True)])


def _items(sequence: Value, order: int) -> Iterator[Value]:
    if picked(sequence, 0) is None:
        return _by_halves(sequence, order)
    return (selected(sequence, position) for position in range(sequence.shape[0])[::order])


def _by_halves(sequence: Value, order: int) -> Iterator[Value]:
    """The gradient of each slice is as large as what it was cut from."""
    length = sequence.shape[0]
    if length == 1:
        yield views.reshaped(sequence, sequence.shape[1:])
        return
    for start, count in [(0, length // 2), (length // 2, length - length // 2)][::order]:
        yield from _by_halves(views.sliced(sequence, 0, start, count), order)


def _stacked(rows: Sequence[Value]) -> Value:
    """Joined in groups, since a large join is compiled with a loop for each operand."""
    shape = len(rows), *rows[0].shape
    rows = rows if rows[0].shape else [selected(row, None) for row in rows]
    while len(rows) > 1:
        rows = [concat(*rows[start : start + _GROUP], axis=0) for start in range(0, len(rows), _GROUP)]
    return views.reshaped(rows[0], shape)
