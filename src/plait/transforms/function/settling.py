"""A tensor that a function changes in place must not give up its value for one that may yet fail."""

from collections.abc import Sequence
from typing import Any

from plait.core.handler import Device, Executable
from plait.core.value import Value


def settle(values: Sequence[Value]) -> None:
    """Raise now if these will fail, on an executor or on their devices."""
    for value in values:
        value = value.handler.settled(value)
        if isinstance(value.handler, Device):
            value.handler.settle((value,))


def settling(executable: Executable) -> Executable:
    """The same, but its errors are raised by the call."""
    return executable if type(executable.device).settle is Device.settle else _Settling(executable)


class _Settling(Executable):
    def __init__(self, inner: Executable) -> None:
        super().__init__(inner.device, inner.graph, inner.reusable)
        self._inner = inner

    def run(self, *arguments: Any) -> tuple[Any, ...]:
        device = self.device
        if self.reusable:  # an earlier error must not be raised after the variables have changed
            device.settle(arguments[: len(self.graph.inputs)])
        payloads = self._inner.run(*arguments)
        try:
            device.settle([Value(x.spec, device, each) for x, each in zip(self.graph.outputs, payloads, strict=True)])
        except BaseException as error:
            if self.reusable:
                vars(error)["_results"] = payloads
            raise
        return payloads
