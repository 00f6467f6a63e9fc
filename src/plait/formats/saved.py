"""Plait's own format: a checkpoint that holds a model's variables, its constants and one record of all the rest.

docs/models.md specifies it.
"""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from msgspec import Raw

from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base import storage
from plait.base.errors import DataLoss, InvalidArgument, ResourceExhausted, Unimplemented
from plait.base.storage import Location
from plait.core import context, scope, state
from plait.core.graph import require_names
from plait.core.value import Value
from plait.formats import graph_encoding
from plait.formats.checkpoint import encoding
from plait.formats.graph_encoding.wire import Many, Natural, Record, pack, unpack
from plait.formats.model import Model, variable_of
from plait.formats.program import Program

VERSION = 1

_RECORD = "plait.model"
_MAX_RECORD_BYTES = 2 * graph_encoding.MAX_BYTES


class _Record(Record):
    """`reads` and `writes` are positions in `variables`, which has each one's name and whether it is trainable."""

    graph: Raw
    inputs: Many[str]
    outputs: Many[str]
    variables: Many[tuple[str, bool]]
    reads: Many[Natural]
    writes: Many[Natural]


def save(path: Location, model: Model) -> None:
    program = model.program()
    variables, places = _all_variables(model, program)
    graph = graph_encoding.encode(program.graph, folders=False)
    graph_encoding.decode(graph)  # so that no good file is replaced by one past a limit
    record = _Record(
        Raw(graph),
        list(model.inputs),
        list(model.outputs),
        [(name, getattr(variable, "trainable", True)) for name, variable in variables.items()],
        *[[places[cell] for cell in cells] for cells in (program.reads, program.writes)],
    )
    with state.holding(x._cell for x in variables.values() if isinstance(x, Variable)):
        values = {f"variables/{name}": variable._value for name, variable in variables.items()}
    values |= {f"constants/{n}": value for n, value in enumerate(program.constants)}
    arrays = {name: state.for_file(name, value).view() for name, value in values.items()}  # views are never shared
    storage.write(path, encoding.encode({_RECORD: np.frombuffer(pack((VERSION, record)), np.uint8)} | arrays))


def _all_variables(model: Model, program: Program) -> tuple[dict[str, Tensor], dict[state.Cell, int]]:
    """The model's variables and any others that it reads; and the position among them of each that it reads."""
    variables: dict[str, Tensor] = dict(model.variables)
    names = {}
    for cell in program.reads:
        name, variable = model.variable(cell)
        if name is None:
            name = next(name for n in range(len(variables) + 1) if (name := f"state.{n}") not in variables)
        variables[name], names[cell] = variable, name
    positions = {name: n for n, name in enumerate(variables)}
    return variables, {cell: positions[name] for cell, name in names.items()}


def load(path: Location) -> Model:
    with storage.reading(path) as file:
        try:
            return _read(file)
        except (DataLoss, InvalidArgument) as error:
            raise DataLoss(f"the file is damaged, or is not a Plait model: {error}") from None


def _read(file: BinaryIO) -> Model:
    decoder, device = encoding.Decoder(file), scope.current().device or context.default_device()

    def read(name: str) -> np.ndarray:
        if decoder.sources.get(name) != name:  # many names for one tensor would take far more memory than the file
            hint = "; if it is a checkpoint, use pt.checkpoint.load" * (name == _RECORD)
            raise DataLoss(f"it has no tensor {name!r:.100}{hint}")
        return decoder.read(name)

    if (data := read(_RECORD)).nbytes > _MAX_RECORD_BYTES:
        raise ResourceExhausted(f"a model's graph and names may have {_MAX_RECORD_BYTES:,} bytes")
    version, rest = unpack(data.tobytes() if data.dtype == np.uint8 else b"", tuple[int, Raw])
    if version != VERSION:
        raise Unimplemented(f"it has model format version {version}, and this Plait reads version {VERSION}")
    record: _Record = unpack(rest, _Record)
    graph = graph_encoding.decode(record.graph)
    for names in (record.inputs, record.outputs, [name for name, _ in record.variables]):
        require_names(names, len(names))
    is_distinct = all(len(set(places)) == len(places) for places in (record.reads, record.writes))
    if not (is_distinct and set(record.writes) <= set(record.reads) <= set(range(len(record.variables)))):
        raise DataLoss("its graph refers to a variable that it does not have, or to one twice")
    variables = {name: variable_of(device, read(f"variables/{name}"), flag) for name, flag in record.variables}
    cells = [variable._cell for variable in variables.values()]
    count = len(graph.inputs) - len(record.inputs) - len(record.reads)
    constants = [device.from_numpy(read(f"constants/{n}")) for n in range(count)]
    program = Program(graph, [cells[n] for n in record.reads], [cells[n] for n in record.writes], constants)
    _require_fit(graph.inputs[len(record.inputs) :], [*program.reads, *constants])
    _require_fit(graph.outputs[len(record.outputs) :], program.writes)
    if len(graph.inputs) < len(record.inputs) or len(graph.outputs) < len(record.outputs):
        raise DataLoss("it names more inputs or outputs than its graph has")
    return Model.of_program(program, record.inputs, record.outputs, variables)


def _require_fit(values: Sequence[Value], stored: Sequence[Value | state.Cell]) -> None:
    if [value.spec for value in values] != [each.spec.on(None) for each in stored]:
        raise DataLoss("its graph does not fit its variables and constants")
