"""One trace of a function, and all that a later call needs in order to use it."""

from collections.abc import Callable, Sequence
from typing import Any

from plait.array import tree
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.dtypes import DType
from plait.base.errors import FailedPrecondition, InvalidArgument
from plait.core import context, dispatch
from plait.core.handler import Device
from plait.core.spec import Spec
from plait.core.value import Value
from plait.transforms.function.arguments import Arguments, match_signature
from plait.transforms.guards import Recorder
from plait.transforms.staging import Staging


class Traced:
    """The tensors of a call are its `handles`: the tensor arguments, then the captured ones that the guard finds.

    The graph takes the handles at `used`, the variables in `cells` and the `constants`. It gives the result's
    tensors, then new values for the variables in `written`, then for the handles at `changed`.
    """

    def __init__(self, fn: Callable[..., Any], arguments: Arguments) -> None:
        names, leaves, staging = arguments.names(fn), list(arguments.leaves), Staging()
        self.names, self.patterns = [names[n] for n in arguments.specs], list(arguments.specs.values())
        self.positions = list(arguments.specs)
        self.bind([leaves[n]._value for n in self.positions])
        fixed = {names[n]: leaf for n, leaf in enumerate(leaves) if n not in arguments.specs}
        inputs = [staging.trace.placeholder(spec) for spec in self.patterns]
        for position, value in zip(self.positions, inputs, strict=True):
            leaves[position] = Tensor(value)
        args, kwargs = given = arguments.structure.unflatten(leaves)
        recorder = Recorder(fn, fixed, leaf_type=Tensor, opaque_types=(Variable, DType, Device, Spec))
        try:
            with staging.active(), recorder:
                self.result_leaves, self.structure = tree.flatten(fn(*args, **kwargs))
            self.guard = recorder.guard()
            results = [leaf._value for leaf in self.result_leaves if type(leaf) is Tensor]
            handles = [*[leaves[position] for position in self.positions], *self.guard.leaves]
            first = {id(handle): n for n, handle in reversed(list(enumerate(handles)))}
            self.changed = [first[key] for key in staging.rebound if key in first]
            updates = [handles[n]._value for n in self.changed]
        finally:
            for handle, old in staging.rebound.values():
                if not old.handler.level >= staging.trace.level:
                    handle._value = old
        _require_unchanged(given, arguments, leaves)
        self.result_leaves = [Tensor if type(leaf) is Tensor else leaf for leaf in self.result_leaves]
        self.cells, self.written = list(staging.bound), list(staging.written)
        graph, captured = staging.trace.finish([], [*results, *staging.written.values(), *updates])
        slots = dict(zip(captured, graph.inputs, strict=True))
        self.specs = [*self.patterns, *[handle._value.spec for handle in handles[len(inputs) :]]]
        self.used, self.twins = list(range(len(inputs))), []
        """`twins` pairs captured handles that held one value, and must go on doing so."""
        holders: dict[Value, int] = {}
        for n, handle in list(enumerate(handles))[len(inputs) :]:
            if (value := handle._value) in holders:
                self.twins.append((holders[value], n))
            elif value in slots:
                holders[value] = n
        self.used += holders.values()
        self.constants = [value for value in captured if value not in holders]
        inputs += [*[slots[value] for value in holders], *staging.bound.values(), *map(slots.get, self.constants)]  # type: ignore[list-item]
        self.graph = graph.replace(inputs=inputs)
        self.reusable = {
            len(results) + n: len(self.used) + self.cells.index(cell) for n, cell in enumerate(self.written)
        }
        self.device = _device_for([*inputs, *graph.outputs])
        self._first_handles = [*[arguments.leaves[n] for n in self.positions], *handles[len(self.positions) :]]

    def take_handles(self) -> list[Tensor]:
        """The tensors of the call that was traced, as the function found them. They are given out once."""
        handles, self._first_handles = self._first_handles, []
        return handles

    def bind(self, values: Sequence[Value]) -> dict[Any, Any]:
        return match_signature(self.names, self.patterns, [value.spec for value in values])

    def handles(self, leaves: Sequence[Any]) -> list[Tensor] | None:
        """The tensors of a call with these leaves, or None if the trace no longer holds."""
        captured = self.guard.check()
        if captured is None:
            return None
        handles, count = [*[leaves[position] for position in self.positions], *captured], len(self.positions)
        same_specs = all(x._value.spec is spec for x, spec in zip(captured, self.specs[count:], strict=True))
        return handles if same_specs and all(handles[a]._value is handles[b]._value for a, b in self.twins) else None

    def require_distinct(self, handles: Sequence[Tensor]) -> None:
        """The trace took each argument for a tensor of its own, which matters once one is changed in place."""
        for n in self.changed:
            others = handles if n < len(self.positions) else handles[: len(self.positions)]
            if sum(handle is handles[n] for handle in others) > (n < len(self.positions)):
                raise InvalidArgument("a tensor that the function changes in place reaches it in two ways").at(
                    "function"
                )

    def call(self, handles: Sequence[Tensor]) -> Any:
        """The general way to run it, under any transform and on any device."""
        self.require_distinct(handles)
        self.bind([handle._value for handle in handles[: len(self.positions)]])
        inputs = [*[handles[n]._value for n in self.used], *[cell.read() for cell in self.cells], *self.constants]
        outputs = iter(dispatch.call(self.graph, inputs, self.device))
        result = self.structure.unflatten([Tensor(next(outputs)) if x is Tensor else x for x in self.result_leaves])
        for cell in self.written:
            cell.write(next(outputs))
        for n in self.changed:
            handles[n]._rebind(next(outputs))
        return result


def _device_for(values: Sequence[Value]) -> Device:
    return dispatch.place(values) or context.default_device()


def _require_unchanged(given: Any, arguments: Arguments, leaves: list[Any]) -> None:
    after, structure = tree.flatten(given, tree.is_container)
    if structure != arguments.structure or any(a is not b for a, b in zip(after, leaves, strict=True)):
        reason = "it changed a list, dict or dataclass among its arguments, which a compiled call cannot repeat"
        raise FailedPrecondition(f"{reason}; return the new value, or keep it in a pt.Variable").at("function")
