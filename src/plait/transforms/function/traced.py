"""One trace of a function, and all that a later call needs in order to use it."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base import collector, dims
from plait.base.cache import cached_property
from plait.base.dims import Poly
from plait.base.dtypes import DType
from plait.base.errors import Error, FailedPrecondition, InvalidArgument
from plait.core import state
from plait.core.graph import Graph, require_names
from plait.core.handler import Device, Executable
from plait.core.spec import Spec
from plait.core.value import Value
from plait.transforms.function.arguments import OWNERS, Arguments, Interface, match_signature
from plait.transforms.function.placed import Placed
from plait.transforms.function.settling import settle, settling
from plait.transforms.guards import Recorder, snapshot_key
from plait.transforms.staging import Staging

RENEWED = (Poly, np.ndarray, set, bytearray)
"""The kinds of result that calls cannot share: they depend on a named size, or the caller may change them."""


class Traced:
    """The tensors of a call are its `handles`: the tensor arguments, then the captured ones that the guard finds.

    The graph takes the handles at `used`, the variables in `cells` and the `constants`. It gives the result's
    tensors, then new values for the variables in `written`, then for the handles at `changed`.
    """

    def __init__(self, arguments: Arguments, keeps_aliases: bool = False) -> None:
        arguments.require_signature()
        fn, names, leaves, staging = arguments.interface.fn, arguments.names(), list(arguments.leaves), Staging()
        self.names, self.patterns = [names[n] for n in arguments.specs], list(arguments.specs.values())
        self.positions = list(arguments.specs)
        fixed = {names[n]: leaf for n, leaf in enumerate(leaves) if n not in arguments.specs}
        fixed |= {f"{name} (setting {n})": setting for n, (name, setting) in enumerate(arguments.settings)}
        inputs = [staging.trace.placeholder(spec) for spec in self.patterns]
        aliases = aliases_among(*[leaves[position] for position in self.positions])
        for n, (position, value) in enumerate(zip(self.positions, inputs, strict=True)):
            leaves[position] = (
                leaves[self.positions[aliases[n]]] if keeps_aliases and aliases[n] != n else Tensor(value)
            )
        args, kwargs = given = arguments.structure.unflatten(leaves)
        fetched = staging.fetched = set()
        recorder = Recorder(
            fn, fixed, leaf_type=Tensor, opaque_types=(Variable, DType, Device, Spec), weak_types=OWNERS
        )
        try:
            with collector.paused(), staging.active(), recorder:
                self.result_leaves, self.structure = tree.flatten(fn(*args, **kwargs))
            self.guard = recorder.guard()
            self.aliases = aliases if self.guard.compares_identity and len(aliases) > 1 else None
            """Which tensor arguments are one object, if the function may have asked."""
            results = [leaf._value for leaf in self.result_leaves if type(leaf) is Tensor]
            handles = [*[leaves[position] for position in self.positions], *self.guard.leaves]
            first = {id(handle): n for n, handle in reversed(list(enumerate(handles)))}
            self.changed = [first[key] for key in staging.rebound if key in first]
            updates = [handles[n]._value for n in self.changed]
        finally:
            for handle, old in staging.rebound.values():
                if not old.handler.level >= staging.trace.level:
                    handle._value = old
            replaced = recorder.restore(lambda x: type(x) is Tensor and x._value.handler.level >= staging.trace.level)
        if replaced:
            reason = f"it stores a new tensor in {replaced[0]}, which a compiled call cannot repeat"
            cure = "keep the state in a pt.Variable and assign to that, or return the new value"
            raise FailedPrecondition(f"{reason}; {cure}").at(arguments.interface.name)
        _require_unchanged(given, arguments, leaves)
        self.result_leaves = [Tensor if type(leaf) is Tensor else leaf for leaf in self.result_leaves]
        self.cells, self.written = list(staging.bound), list(staging.written)
        places = {cell: n for n, cell in enumerate(self.cells)}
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
        self.pinned = {n: x._value for n, x in list(enumerate(handles))[len(inputs) :] if x._value in fetched}
        """The captured handles that the function turned into Python values, and which must keep what they held."""
        self.constants = [value for value in captured if value not in holders]
        inputs += [*[slots[value] for value in holders], *staging.bound.values(), *map(slots.get, self.constants)]  # type: ignore[list-item]
        self.reusable = {len(results) + n: len(self.used) + places[cell] for n, cell in enumerate(self.written)}
        graph = self._named(graph.replace(inputs=inputs), arguments.interface)
        self.placed = Placed(graph, len(results))
        self.graph, self.device, self.device_types = self.placed.graph, self.placed.device, self.placed.device_types
        is_foreign = self.device.wraps and any(cell.spec.device is not self.device for cell in self.written)
        self.has_caller = self.placed.is_whole and not is_foreign  # moving a value out of such a device may fail
        self._first_handles = [*[arguments.leaves[n] for n in self.positions], *handles[len(self.positions) :]]

    @cached_property
    def executable(self) -> Executable:
        compiled = self.device.compile(self.graph, self.reusable)
        return settling(compiled) if self.changed else compiled

    def _named(self, graph: Graph, interface: Interface) -> Graph:
        """Inputs are named by parameter and outputs by dict key. What has neither is numbered."""
        paths = [path for path, leaf in zip(self.structure.paths(), self.result_leaves, strict=True) if leaf is Tensor]
        has_keys = self.structure.type is not None and issubclass(self.structure.type, dict)
        outputs = [".".join(map(str, path)) if has_keys else f"output{n}" for n, path in enumerate(paths)]
        if interface.output_names is not None:
            try:
                require_names(outputs := list(interface.output_names), len(paths))
            except Error as error:
                raise error.at(interface.name) from None
        inputs = [*self.names, *[f"captured {n}" for n in range(len(self.used) - len(self.names))]]
        inputs += [f"variable {n}" for n in range(len(self.cells))]
        outputs += [f"new {inputs[source]}" for source in self.reusable.values()]
        outputs += [f"changed {n}" for n in range(len(self.changed))]
        inputs += [f"constant {n}" for n in range(len(self.constants))]
        return graph.replace(name=interface.name, input_names=inputs, output_names=outputs)

    def take_handles(self) -> list[Tensor]:
        """The tensors of the call that was traced, as the function found them. They are given out once."""
        handles, self._first_handles = self._first_handles, []
        return handles

    def bind(self, values: Sequence[Value]) -> dict[Any, Any]:
        """The size of each symbol in a call with these arguments."""
        sizes = match_signature(self.graph.name, self.names, self.patterns, [value.spec for value in values])
        if sizes:
            self.graph.require_sizes(sizes)
        return sizes

    def renewed(self, leaf: Any, *values: Value) -> Any:
        """A result that is no tensor, for a call with these arguments."""
        if isinstance(leaf, Poly):
            return dims.substitute(leaf, self.bind(values))
        return copy.copy(leaf) if isinstance(leaf, RENEWED) else leaf

    def handles(self, leaves: Sequence[Any]) -> list[Tensor] | None:
        """The tensors of a call with these leaves, or None if the trace no longer holds."""
        captured = self.guard.check()
        if captured is None:
            return None
        handles, count = [*[leaves[position] for position in self.positions], *captured], len(self.positions)
        if self.aliases not in (None, aliases_among(*handles[:count])):
            return None
        same_specs = all(x._value.spec is spec for x, spec in zip(captured, self.specs[count:], strict=True))
        pairs = [*self.pinned.items(), *[(a, handles[b]._value) for a, b in self.twins]]
        return handles if same_specs and all(handles[n]._value is value for n, value in pairs) else None

    def require_distinct(self, handles: Sequence[Tensor]) -> None:
        """The trace took each argument for a tensor of its own, which matters once one is changed in place."""
        for n in self.changed:
            others = handles if n < len(self.positions) else handles[: len(self.positions)]
            if sum(handle is handles[n] for handle in others) > (n < len(self.positions)):
                raise InvalidArgument("a tensor that the function changes in place reaches it in two ways").at(
                    "function"
                )

    def require_own(self, arguments: Arguments) -> None:
        for n in self.changed:
            if n < len(self.positions) and self.positions[n] in arguments.copied:
                reason = f"it changes {self.names[n]} in place, but gets only a copy of a NumPy array"
                raise InvalidArgument(f"{reason} or of a variable that the signature describes").at(self.graph.name)

    def call(self, handles: Sequence[Tensor]) -> Any:
        """The general way to run it, under any transform and on any device."""
        self.require_distinct(handles)
        self.bind(given := [handle._value for handle in handles[: len(self.positions)]])
        with state.holding(self.cells if self.written else ()):
            inputs = [*[handles[n]._value for n in self.used], *[cell.read() for cell in self.cells], *self.constants]
            outputs = iter(self.placed.call(inputs))
            leaves = [Tensor(next(outputs)) if x is Tensor else self.renewed(x, *given) for x in self.result_leaves]
            state.write_all({cell: next(outputs) for cell in self.written})
        result = self.structure.unflatten(leaves)
        settle(updates := list(outputs))
        for n, value in zip(self.changed, updates, strict=True):
            handles[n]._rebind(value)
        return result


def aliases_among(*tensors: Tensor) -> tuple[int, ...]:
    """For each, the position at which that very object first comes."""
    first: dict[int, int] = {}
    return tuple([first.setdefault(id(tensor), n) for n, tensor in enumerate(tensors)])


def _require_unchanged(given: Any, arguments: Arguments, leaves: list[Any]) -> None:
    after, structure, settings = tree.flatten_values(given)
    is_same = structure == arguments.structure and snapshot_key(tuple(settings)) == snapshot_key(
        tuple(arguments.settings)
    )
    if not is_same or any(a is not b for a, b in zip(after, leaves, strict=True)):
        reason = "it changed a list, dict, dataclass or module copy among its arguments, which a call cannot repeat"
        raise FailedPrecondition(f"{reason}; return the new value, or keep it in a pt.Variable").at("function")
