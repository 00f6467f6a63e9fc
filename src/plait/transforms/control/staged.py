"""Traces a user's function that is one part of a larger op, with the state that it changes made explicit."""

import gc
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from plait.array.tensor import Tensor
from plait.base.errors import FailedPrecondition, Unimplemented, user_line
from plait.core import scope
from plait.core.graph import Graph
from plait.core.handler import Device
from plait.core.spec import Spec
from plait.core.state import Cell
from plait.core.value import Value
from plait.transforms.control.homes import output_homes
from plait.transforms.staging import Staging


class _Handle:
    """A tensor that is changed in place, as a piece of state like a variable."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def read(self) -> Value:
        return self.tensor._value

    def write(self, value: Value) -> None:
        self.tensor._rebind(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handle) and other.tensor is self.tensor

    def __hash__(self) -> int:
        return id(self.tensor)


State: TypeAlias = Cell | _Handle


class Staged:
    """The graph takes the arguments, the `states` and the `captured` values; it gives the results and the `changed`."""

    def __init__(self, fn: Callable[..., Sequence[Value]], specs: Sequence[Spec]) -> None:
        handles = self._trace(fn, specs, [])
        # Only now is it known which tensors from outside change, and so must be inputs.
        if handles and self._trace(fn, specs, handles):
            reason = "a tensor that a traced branch or loop makes and changes in place is kept outside it"
            raise FailedPrecondition(f"{user_line()}: {reason}; return the tensor instead")
        self.before = {state: state.read() for state in self.states}

    def _trace(
        self, fn: Callable[..., Sequence[Value]], specs: Sequence[Spec], handles: list[_Handle]
    ) -> list[_Handle]:
        """Gives the other tensors from outside that the function changed in place."""
        staging = Staging()
        tracer = staging.trace
        inputs = [tracer.placeholder(spec) for spec in [*specs, *[handle.read().spec for handle in handles]]]
        try:
            with staging.active():
                for handle, value in zip(handles, inputs[len(specs) :], strict=True):
                    handle.write(value)
                results = fn(*inputs[: len(specs)])
            outputs = [*results, *[handle.read() for handle in handles], *staging.written.values()]
        finally:
            others = _restore(staging, {id(handle.tensor) for handle in handles})
        self.states: list[State] = [*handles, *staging.bound]
        self.changed: list[State] = [*handles, *staging.written]
        self.graph, self.captured = tracer.finish([*inputs, *staging.bound.values()], outputs)
        self.specs = [value.spec for value in results]
        self._handles = dict(zip(handles, inputs[len(specs) :], strict=True))
        _require_one_device(self.graph)
        if handles and any(other() is not None for other in others):
            gc.collect()  # one that the function made for itself may be left in a cycle
        return [_Handle(tensor) for other in others if (tensor := other()) is not None]

    def replay(self, arguments: Sequence[Value], states: Mapping[State, Value]) -> list[Value]:
        """The results, then the new values of `states`, which must have all that the function changes."""
        now = {**self.before, **states}
        outputs = self.graph.replay([*arguments, *[now[state] for state in self.states], *self.captured])
        now.update(zip(self.changed, outputs[len(self.specs) :], strict=True))
        return [*outputs[: len(self.specs)], *[now[state] for state in states]]

    def homes(self, states: Iterable[State], carries: int | None = None) -> list[Device | None]:
        """Where eager code leaves what `replay` gives, after one call or, with `carries`, after a loop.

        A variable has None, since it places what is written to it.
        """
        count, inputs, outputs = len(self.specs), self.graph.inputs, self.graph.outputs
        fed_back = zip((*inputs[:carries], *self._handles.values()), outputs[:carries] + outputs[count:], strict=False)
        homes = output_homes(self.graph, [] if carries is None else list(fed_back))
        of_handles: dict[State, Device] = dict(zip(self._handles, homes[count:], strict=False))
        return [*homes[:count], *map(of_handles.get, states)]


def _require_one_device(graph: Graph) -> None:
    """The op that holds the graph runs on one device, which can stand in for the built-in ones alone."""
    outside = {scope.current().device, *[value.spec.device for value in graph.inputs]}
    for node in graph.nodes:
        devices = [device for value in node.outputs if (device := value.spec.device)]
        if node.op.move or any(device.wraps and device not in outside for device in devices):
            reason = "a traced branch, loop or rule cannot pack, unpack or enter a custom or parallel device"
            raise node.blame(Unimplemented(f"{reason}; do that outside it"))


def _restore(staging: Staging, known: set[int]) -> list["weakref.ref[Tensor]"]:
    """Undo the changes in place to tensors that held values from outside, and give those that are not `known`."""
    rebound, staging.rebound = staging.rebound, {}
    older = {key: pair for key, pair in rebound.items() if pair[1].handler.level < staging.trace.level}
    for tensor, old in older.values():
        tensor._value = old
    return [weakref.ref(tensor) for key, (tensor, _) in older.items() if key not in known]


def changed_by(functions: Iterable[Staged]) -> dict[State, Value]:
    """The present value of each state that any of them changes."""
    return {state: staged.before[state] for staged in functions for state in staged.changed}


def commit(states: Mapping[State, Value], values: Sequence[Value]) -> None:
    for state, value in zip(states, values, strict=True):
        state.write(value)
