"""What `pt.load` returns."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import numpy as np

from plait.array import tree
from plait.array.convert import asarray
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.dtypes import DType
from plait.base.errors import Error, FailedPrecondition, InvalidArgument
from plait.core import context, scope, state
from plait.core.graph import Graph, require_names
from plait.core.handler import Device
from plait.core.spec import Spec
from plait.core.state import Cell
from plait.core.value import Value
from plait.formats.program import Code, Program
from plait.nn.module import Module


class Model(Module):
    """A compiled function with named inputs, outputs and variables. Calling it gives a dict of tensors by name.

    `fn(**tensors)` gives such a dict and reads the `variables`. An input of unknown rank has a dtype for its spec.
    """

    def __init__(
        self,
        fn: Callable[..., Mapping[str, Any]],
        inputs: Mapping[str, Spec | DType],
        outputs: Sequence[str],
        variables: Mapping[str, Variable],
    ) -> None:
        require_names(list(outputs), len(outputs))
        self.variables = dict(variables)
        self._code = Code(fn, inputs, outputs)
        # The code reads the variables that it was made with. A copy of the model has others by the same names.
        self._names = _Shared({variable._cell: name for name, variable in reversed(self.variables.items())})
        self._device: Device | None = None

    @classmethod
    def of_program(
        cls, program: Program, inputs: Sequence[str], outputs: Sequence[str], variables: Mapping[str, Variable]
    ) -> Self:
        """The model that runs a finished graph, whose first inputs and outputs have these names."""
        specs = {name: value.spec.on(None) for name, value in zip(inputs, program.graph.inputs, strict=False)}

        def run(**tensors: Tensor) -> dict[str, Tensor]:
            results, updates = program.run([x._value for x in tensors.values()], Cell.read)
            state.write_all(updates)
            return dict(zip(outputs, map(Tensor, results), strict=True))

        model = cls(run, specs, outputs, variables)
        model._code.adopt(lambda: program)
        return model

    def with_inputs(self, inputs: Mapping[str, Spec | DType]) -> Self:
        """The model, sharing its variables, with narrower specs for some inputs."""
        wanted = self._code.inputs | dict(inputs)
        if len(wanted) != len(self._code.inputs):
            raise InvalidArgument(f"the model's inputs are {list(self._code.inputs)}, not {list(inputs)}")
        self._code.match([spec if isinstance(spec, Spec) else Spec((), spec) for spec in wanted.values()])
        narrow = copy.copy(self)
        narrow._code = Code(self._code.fn, wanted, self._code.outputs)
        return narrow

    @property
    def inputs(self) -> dict[str, Spec | DType]:
        """The spec of each input, in the order of a call by position."""
        return dict(self._code.inputs)

    @property
    def outputs(self) -> dict[str, Spec | None]:
        """The spec of each output, or None for each if the model has no one graph for all sizes."""
        general = self._code.general()
        if not isinstance(general, Program):
            return dict.fromkeys(self._code.outputs)
        return {name: out.spec.on(None) for name, out in zip(self._code.outputs, general.graph.outputs, strict=False)}

    @property
    def graph(self) -> Graph:
        """The graph for all sizes. After the inputs, it takes variables and constants."""
        return self.program().graph

    def program(self) -> Program:
        """The graph for all sizes, with its variables and constants."""
        if isinstance(general := self._code.general(), Program):
            return general
        raise FailedPrecondition(f"this model has no one graph for all its inputs: {general.reason or general}")

    def variable(self, cell: Cell) -> tuple[str | None, Tensor]:
        """The name, and this model's variable, for one that its program reads."""
        if (name := self._names.get(cell)) is not None:
            return name, self.variables[name]
        return None, Variable._over(cell, False)

    def to_device(self, device: Any) -> Self:
        """A model that runs on that device, with its own copy of the variables there."""
        moved = copy.copy(self)
        moved._device = context.context().find(device)
        moved.variables = {name: Variable(v.read(), v.trainable, device=device) for name, v in self.variables.items()}
        return moved

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if scope.current().trace is not None:
            tree.leaves(self)  # so that a compiled caller watches for a variable that is replaced by another
        with context.device(self._device) if self._device else nullcontext():
            try:
                inputs = self._values(args, kwargs)
                program = self._code.for_specs(tuple([value.spec for value in inputs]))
            except Error as error:
                raise error if error.reason else error.at("the model") from None
            with state.holding(self._cells_to_hold(program)):
                results, updates = program.run(inputs, self._read)
                if updates:
                    state.write_all({self._target(cell): value for cell, value in updates.items()})
        return dict(zip(self._code.outputs, map(Tensor, results), strict=True))

    def _cells_to_hold(self, program: Program | Code) -> set[Cell]:
        """A call that may assign keeps other threads from all that it reads."""
        if isinstance(program, Program) and not program.writes:
            return set()
        cells = program.reads if isinstance(program, Program) else self._names
        return {x._cell for _, x in map(self.variable, cells) if isinstance(x, Variable)}

    def _values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Value]:
        if args and isinstance(args[0], dict):
            raise InvalidArgument("it takes each input by itself; spread a dict with **")
        wanted = self._code.inputs
        given = dict(zip(wanted, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(wanted) or given.keys() != wanted.keys():
            reason = f"its inputs are {list(wanted)}, but it got {len(args)} by position and {list(kwargs)} by name"
            raise InvalidArgument(reason)
        return [_as_value(given[name], spec) for name, spec in wanted.items()]

    def _read(self, cell: Cell) -> Value:
        name, variable = self.variable(cell)
        value = variable._value
        if value.spec is not cell.spec and not value.spec.fits(cell.spec):
            raise InvalidArgument(f"the variable {name!r} is {value.spec}, not {cell.spec}").at("the model")
        return value

    def _target(self, cell: Cell) -> Cell:
        name, variable = self.variable(cell)
        if not isinstance(variable, Variable):
            raise FailedPrecondition(f"it assigns to {name!r}, which in this copy is no variable").at("the model")
        return variable._cell

    def __repr__(self) -> str:
        return f"Model(inputs={self.inputs}, outputs={self._code.outputs}, {len(self.variables)} variables)"


def variable_of(device: Device, array: np.ndarray, trainable: bool) -> Variable:
    """A variable that takes over an array which nothing else holds, where `Variable` would copy it."""
    return Variable._over(Cell(device.from_numpy(array)), trainable)


class _Shared(dict[Cell, str]):
    def __deepcopy__(self, memo: object) -> "_Shared":
        return self


def _as_value(given: Any, spec: Spec | DType) -> Value:
    if isinstance(given, Tensor):
        return given._value
    dtype = spec.dtype if isinstance(spec, Spec) else spec
    return asarray(given, dtype=None if isinstance(given, np.ndarray) else dtype)._value
