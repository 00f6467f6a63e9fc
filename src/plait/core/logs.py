"""The log of where each op ran."""

import logging
from collections.abc import Callable, Sequence

from plait.core import context, scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Device, Handler, Values
from plait.core.op import Op
from plait.core.value import Value

Observer = Callable[[Device], Handler]

_logger = logging.getLogger("plait")


def logging_placement(owner: context.Context, outer: Observer | None) -> Observer:
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
    return lambda device: _Logging(owner, outer, device)


class _Logging(Handler):
    def __init__(self, owner: context.Context, outer: Observer | None, device: Device) -> None:
        self.owner, self.outer, self.device = owner, outer, device

    def _below(self, name: str) -> Handler:
        if context.context() is self.owner:
            _logger.info("%s runs on %s", name, self.device)
        return self.device.handler if self.outer is None else self.outer(self.device)

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        with scope.changed(observer=self.outer):
            return self._below(op.name).execute(op, inputs, attrs)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        with scope.changed(observer=self.outer):
            return self._below(graph.name).call(graph, inputs)
