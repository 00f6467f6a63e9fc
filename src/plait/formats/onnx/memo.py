"""Keeps a model's graph in the disk cache, so that a later run neither imports `onnx`, parses nor traces.

An entry is found by the file's outline. The weights that this leaves out are read afresh at each load, and any
other data that it points to must be what it was.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from importlib.util import find_spec

import numpy as np
from msgspec import Struct, msgpack

from plait.array.variable import Variable
from plait.base import dtypes
from plait.base.errors import Error, user_line
from plait.compiler import fingerprint
from plait.compiler.llvm import disk_cache
from plait.core import context
from plait.core.spec import Spec
from plait.formats import graph_encoding
from plait.formats.onnx.files import Files, Place, Stored
from plait.formats.program import Code, Program

_LAYERS = ("base", "core", "primitives", "compiler", "devices", "array", "transforms", "nn", "formats")
_MAX_BYTES = 1 << 24  # of the outline, and of the arrays that an entry holds


class Weight(Struct, frozen=True, array_like=True):
    name: str
    stored: Stored
    order: tuple[int, ...]
    """The file's axes as the variable has them."""
    trainable: bool


class Entry(Struct, frozen=True, array_like=True):
    inputs: list[tuple[str, str, tuple[int | str, ...]]]
    outputs: list[str]
    weights: list[Weight]
    graph: bytes
    reads: list[str]
    constants: list[Stored]
    places: list[Place]
    """What the parser read besides the outline."""
    digest: bytes
    """Of the bytes at those places."""

    def specs(self) -> dict[str, Spec]:
        return {name: Spec(shape, dtypes.BY_NAME[dtype]) for name, dtype, shape in self.inputs}


class Memo:
    def __init__(self, files: Files, outline: bytes, version: str | None) -> None:
        self._files, self._version = files, version
        self._outline = hashlib.sha256(outline).hexdigest() if len(outline) <= _MAX_BYTES else None
        self._key = self._present_key()
        self.is_usable = self._key is not None

    def _present_key(self) -> str | None:
        parts = [self._outline, fingerprint.of_source(_LAYERS), self._version, context.context().default_float.name]
        return " ".join(map(str, parts)) if all(parts) else None

    def recall(self) -> Entry | None:
        if not (self._key and (found := disk_cache.read(self._key))):
            return None
        entry = msgpack.decode(found, type=Entry)
        return entry if self._digest(entry.places) == entry.digest else None

    def program(self, entry: Entry, variables: Mapping[str, Variable]) -> Program:
        device = context.default_device()
        constants = [device.from_numpy(self._files.constant(stored)) for stored in entry.constants]
        graph = graph_encoding.decode_own(entry.graph, user_line())
        return Program(graph, [variables[name]._cell for name in entry.reads], [], constants)

    def keep(self, code: Code, weights: list[Weight], variables: Mapping[str, Variable]) -> Program | Error:
        """Trace for all sizes. What is kept is also what runs now, so that later runs find its machine code."""
        program = code.trace_for_all_sizes()
        if not isinstance(program, Program) or (entry := self._entry(code, program, weights, variables)) is None:
            return program
        try:
            kept = self.program(entry, variables)
        except Error:  # the reader has limits that a traced graph need not keep to, as on the factors of a size
            return program
        if self._key and self._key == self._present_key():
            disk_cache.write(self._key, msgpack.encode(entry))
        return kept

    def _entry(
        self, code: Code, program: Program, weights: list[Weight], variables: Mapping[str, Variable]
    ) -> Entry | None:
        """None for a model that draws random numbers, or holds what cannot be written."""
        names = {variable._cell: name for name, variable in variables.items()}
        if program.writes or not names.keys() >= set(program.reads):
            return None
        arrays = [value.payload for value in program.constants]
        if not all(type(array) is np.ndarray and array.dtype != object for array in arrays):
            return None
        known = {_extent(np.frombuffer(data, np.uint8)): place for place, data in self._files.constants.items()}
        places = [known.get(_extent(array)) if array.flags.c_contiguous else None for array in arrays]
        held = [array.nbytes for array, place in zip(arrays, places, strict=True) if not place]
        held += [len(weight.stored.data) for weight in weights if isinstance(weight.stored.data, bytes)]
        if sum(held) > _MAX_BYTES:
            return None
        inputs = [
            (name, value.dtype.name, tuple(size if isinstance(size, int) else str(size) for size in value.shape))
            for name, value in zip(code.inputs, program.graph.inputs, strict=False)
        ]
        try:
            graph = graph_encoding.encode(program.graph, folders=False)
        except Error:
            return None
        reads, constants = [names[cell] for cell in program.reads], list(map(Stored.of, arrays, places))
        read = list(self._files.constants)
        return Entry(inputs, code.outputs, weights, graph, reads, constants, read, self._digest(read))

    def _digest(self, places: Iterable[Place]) -> bytes:
        return b"".join(hashlib.sha256(self._files.read(place)).digest() for place in places)


def _extent(array: np.ndarray) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes


def onnx_version() -> str | None:
    """Its schemas give defaults and function bodies. It is found without the import, which can take a second."""
    try:
        origin = (spec := find_spec("onnx")) and spec.origin
        status = os.stat(origin or "")
    except (OSError, ValueError):
        return None
    return f"{origin} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
