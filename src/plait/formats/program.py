"""A model's code, and the graphs that are traced from it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from plait.array.convert import as_tensor
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.cache import Cache
from plait.base.dims import Bindings
from plait.base.dtypes import DType
from plait.base.errors import Error, FailedPrecondition, InvalidArgument
from plait.base.forking import ProcessLock
from plait.core import dispatch, scope
from plait.core.graph import Graph
from plait.core.handler import Device
from plait.core.spec import Spec
from plait.core.state import Cell, Frame
from plait.core.value import Value
from plait.transforms.function.arguments import match_signature
from plait.transforms.function.cache import MAX_TRACES
from plait.transforms.staging import Staging

_MAX_ALGEBRA_STEPS = 500_000  # a second or two; a chain of strided slices can double the length of a size at each link

Read = Callable[[Cell], Value]
Outcome = tuple[Sequence[Value], dict[Cell, Value]]
"""The results of a call, and the new value of each variable that it assigned."""


@dataclass(frozen=True, eq=False)
class Program:
    """The graph takes a call's inputs, the variables in `reads` and the `constants`.

    It gives the results, and then new values for the variables in `writes`.
    """

    graph: Graph
    reads: Sequence[Cell]
    writes: Sequence[Cell]
    constants: Sequence[Value]
    _placed: Cache[Device, list[Value]] = field(default_factory=lambda: Cache(MAX_TRACES), repr=False)

    def run(self, inputs: Sequence[Value], read: Read) -> Outcome:
        values = [*inputs, *map(read, self.reads)]
        device, constants = dispatch.place(values), self.constants
        if device is not None and constants:
            constants = self._placed.get(device) or self._placed.put(device, list(map(device.receive, constants)))
        outputs = dispatch.call(self.graph, [*values, *constants])
        count = len(outputs) - len(self.writes)
        return outputs[:count], dict(zip(self.writes, outputs[count:], strict=True))


class Code:
    """A function from tensors by name to tensors by name. It is traced once for all sizes if it can be.

    If not, it is traced for each shape; and if it needs the values of its inputs, it runs op by op.
    """

    def __init__(
        self, fn: Callable[..., Mapping[str, Any]], inputs: Mapping[str, Spec | DType], outputs: Sequence[str]
    ) -> None:
        self.fn, self.inputs, self.outputs = fn, dict(inputs), list(outputs)
        self._lock = ProcessLock()
        self._general: Program | Error | None = None
        self._find_general: Callable[[], Program | Error] | None = None
        self._by_specs: Cache[tuple[Spec, ...], Program | Code] = Cache(MAX_TRACES)

    def adopt(self, find: Callable[[], Program | Error]) -> None:
        """Have `find` give what a trace for all sizes would, when that is first needed."""
        self._find_general = find

    def general(self) -> Program | Error:
        """The program for all sizes, or why there is none."""
        if self._general is None:
            with self._lock():
                self._general = self._general or (self._find_general or self.trace_for_all_sizes)()
                self._find_general = None
        return self._general

    def trace_for_all_sizes(self) -> Program | Error:
        specs = [spec for spec in self.inputs.values() if isinstance(spec, Spec)]
        try:
            if len(specs) < len(self.inputs):
                raise FailedPrecondition("the rank of an input is not known")
            with dims.limited(_MAX_ALGEBRA_STEPS):
                return self.trace(specs)
        except Error as error:  # such as two sizes that differ in name alone; a real fault shows again with real sizes
            return error.with_traceback(None)

    def for_specs(self, specs: tuple[Spec, ...]) -> "Program | Code":
        """What runs a call with such inputs."""
        return self._by_specs.get(specs) or self._choose(specs)

    def match(self, specs: Sequence[Spec]) -> Bindings:
        """The size of each symbol, if the inputs fit."""
        patterns = [
            wanted if isinstance(wanted, Spec) else given.with_dtype(wanted)
            for wanted, given in zip(self.inputs.values(), specs, strict=True)
        ]
        return match_signature("the model", [f"the input {name!r}" for name in self.inputs], patterns, specs)

    def _choose(self, specs: tuple[Spec, ...]) -> "Program | Code":
        sizes = self.match(specs)
        if isinstance(general := self.general(), Program):
            with suppress(InvalidArgument):  # it may have assumed more of the sizes than the code needs
                general.graph.require_sizes(sizes)
                return self._by_specs.put(specs, general)
        with self._lock():
            try:
                return self._by_specs.get(specs) or self._by_specs.put(specs, self.trace(specs))
            except FailedPrecondition:
                return self._by_specs.put(specs, self)

    def trace(self, specs: Sequence[Spec]) -> Program:
        staging = Staging()
        inputs = [staging.trace.placeholder(spec.on(None)) for spec in specs]
        with scope.changed(device=None), staging.active():
            results = self._results(inputs)
        graph, constants = staging.trace.finish(
            [*inputs, *staging.bound.values()], [*results, *staging.written.values()]
        )
        return Program(graph, list(staging.bound), list(staging.written), constants)

    def run(self, inputs: Sequence[Value], read: Read) -> Outcome:
        frame = _Redirect(read)
        with scope.changed(frame=frame):
            return self._results(inputs), frame.written

    def _results(self, inputs: Sequence[Value]) -> list[Value]:
        results = self.fn(**dict(zip(self.inputs, map(Tensor, inputs), strict=True)))
        if not isinstance(results, Mapping) or not results.keys() >= set(self.outputs):
            raise InvalidArgument(f"a model's function must return a dict with the keys {self.outputs}")
        return [as_tensor(results[name])._value for name in self.outputs]

    def __deepcopy__(self, memo: object) -> "Code":
        return self


class _Redirect(Frame):
    def __init__(self, read: Read) -> None:
        super().__init__()
        self._read = read

    def read_outside(self, cell: Cell) -> Value:
        with scope.changed(frame=self.parent):
            return self._read(cell)
