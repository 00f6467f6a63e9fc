"""Finds the op that made a NaN."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from plait.base.errors import InvalidArgument
from plait.core import dispatch, scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Device, Values
from plait.core.op import Op
from plait.core.value import Value
from plait.debug.observer import Observer
from plait.transforms.rules import HigherOrder, is_inexact, is_seen


class NanError(InvalidArgument, FloatingPointError):
    """An op made a NaN out of operands that had none."""


class _Origin(NamedTuple):
    number: int
    call: str
    line: str | None


def _has_nan(value: Value) -> bool:
    return is_inexact(value) and any(np.any(array != array) for array in value.handler.host_parts(value))


class _Search(Observer):
    """Runs graphs op by op, and notes for each value that has a NaN which op made it."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[Value, _Origin] = {}

    def first_of(self, values: Sequence[Value]) -> _Origin | None:
        return min((self.origins[value] for value in values if value in self.origins), default=None)

    def execute(self, device: Device, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        if isinstance(op, HigherOrder):
            with self.active():
                if (results := op.run(inputs, **attrs)) is not None:
                    return tuple(results)
        results = self.below(device).execute(op, inputs, attrs)
        if spoilt := list(filter(_has_nan, results)):
            origin = self.first_of(inputs)
            if origin is None and not op.is_view and not any(map(_has_nan, inputs)):
                call = dispatch.describe_call(op.name, [value.spec for value in inputs])
                origin = _Origin(len(self.origins), call, scope.blamed())
            self.origins.update(dict.fromkeys(spoilt, origin) if origin else {})
        return results

    def call(self, device: Device, graph: Graph, inputs: Sequence[Value]) -> Values:
        with self.active():
            return graph.replay(inputs, device)


class _Nans(Observer):
    """One op is made of many primitives, which may make NaNs and drop them. Only those that come out count."""

    def execute(self, device: Device, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        return _searched(lambda search: search.execute(device, op, inputs, attrs), "")

    def call(self, device: Device, graph: Graph, inputs: Sequence[Value]) -> Values:
        if not is_seen(graph.nodes):  # so it may run twice, the first time at full speed
            results = self.below(device).call(graph, inputs)
            if not any(map(_has_nan, results)):
                return results
        return _searched(lambda search: search.call(device, graph, inputs), f", in {graph.name}")


def _searched(run: Callable[[_Search], Values], inside: str) -> Values:
    search = _Search()
    results = run(search)
    if origin := search.first_of(results):
        raise NanError(f"it made a NaN out of operands that had none{inside}").at(origin.call, origin.line)
    return results


def nans() -> AbstractContextManager[None]:
    """In a `with` block, raise `NanError` at the op that makes the first NaN, naming the line of the forward pass.

    Inside a compiled function, that is the first NaN to reach a result or a variable.
    """
    return _Nans().active()
