"""Stands between dispatch and the devices for the length of a `with` block."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from plait.core import scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Device, Handler, Values
from plait.core.op import Op
from plait.core.value import Value


class Observer:
    """Sees each op and graph that reaches a device. Observers nest, and the innermost sees it first."""

    def __init__(self) -> None:
        self._outer = scope.current().observer

    @contextmanager
    def active(self) -> Iterator[None]:
        with scope.changed(observer=lambda device: _Front(self, device)):
            yield
        if executor := scope.current().executor:  # it sees a queued op when that runs
            executor.drain()

    def below(self, device: Device) -> Handler:
        return device.handler if self._outer is None else self._outer(device)

    def execute(self, device: Device, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        raise NotImplementedError

    def call(self, device: Device, graph: Graph, inputs: Sequence[Value]) -> Values:
        raise NotImplementedError


class _Front(Handler):
    """What the device does in its turn is hidden from the observer."""

    def __init__(self, observer: Observer, device: Device) -> None:
        self.observer, self.device = observer, device

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        with scope.changed(observer=self.observer._outer):
            return self.observer.execute(self.device, op, inputs, attrs)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        with scope.changed(observer=self.observer._outer):
            return self.observer.call(self.device, graph, inputs)
