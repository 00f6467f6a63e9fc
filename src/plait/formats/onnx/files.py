"""The bytes of an ONNX model: those of its own file, and of the files beside it."""

import math
import os
import posixpath
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np
from msgspec import Struct

from plait.base import dtypes, storage
from plait.base.errors import DataLoss, InvalidArgument, ResourceExhausted
from plait.base.storage import Location
from plait.devices.cpu import buffers
from plait.formats.links import is_beside
from plait.formats.onnx import wire

MAX_BYTES = (1 << 31) - 1  # of a protobuf message

_MOST_OPEN = 16


class Place(Struct, frozen=True, array_like=True):
    """Where the model says that a tensor is, unchecked. With no `location`, that is the model's own file."""

    tensor: str
    location: str | None
    offset: str | None
    length: str | None
    size: int | None
    """The bytes that its shape needs, if they are known."""


class Stored(Struct, frozen=True, array_like=True):
    """An array by its place, or by its bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: Place | bytes

    @staticmethod
    def of(array: np.ndarray, place: Place | None = None) -> "Stored":
        return Stored(dtypes.from_numpy(array.dtype).name, array.shape, place or array.tobytes())


class Files(ExitStack):
    """Reads the model at `path`. It keeps each file open, so that all comes from one version of it."""

    def __init__(self, path: Location) -> None:
        super().__init__()
        self._path, self._files, self._paths = path, dict[Location, BinaryIO](), dict[str, str]()
        self.constants: dict[Place, bytes] = {}
        """All that `read` has given. With these and the outline, the model can be parsed after the files are closed."""

    def outline(self) -> bytes:
        file = self._file(self._path)
        if (size := file.seek(0, os.SEEK_END)) > MAX_BYTES:
            reason = f"an ONNX file may have 2 GiB, not {size:,} bytes; keep its weights as external data"
            raise ResourceExhausted(reason)
        file.seek(0)
        return wire.outline(file, size)

    def read(self, place: Place) -> bytes:
        if place not in self.constants:
            file, length = self._seek(place)
            self.constants[place] = file.read(length)
        return self.constants[place]

    def constant(self, stored: Stored) -> np.ndarray:
        data = self.read(stored.data) if isinstance(stored.data, Place) else stored.data
        return np.frombuffer(data, dtypes.BY_NAME[stored.dtype].dtype).reshape(stored.shape)

    def weight(self, stored: Stored, order: tuple[int, ...]) -> np.ndarray:
        """The array with its axes in that order, in memory of its own."""
        dtype = dtypes.BY_NAME[stored.dtype].dtype
        size, is_as_stored = math.prod(stored.shape) * dtype.itemsize, list(order) == sorted(order)

        def allocate() -> np.ndarray:
            return buffers.allocate([stored.shape[axis] for axis in order], dtype, size, buffers.LASTING_POOLED_BYTES)

        if isinstance(stored.data, Place):
            file, _ = self._seek(stored.data)
            source = allocate() if is_as_stored else np.empty(stored.shape, dtype)
            if not storage.fill(source.reshape(-1).view(np.uint8).data, file):
                raise DataLoss(f"the file ends within the tensor {stored.data.tensor!r}")
            if is_as_stored:
                return source
        else:
            source = self.constant(stored)
        np.copyto(result := allocate(), source.transpose(order))
        return result

    def _file(self, path: Location) -> BinaryIO:
        if path not in self._files:
            if len(self._files) > _MOST_OPEN:  # some models keep each tensor in a file of its own
                self._files.popitem()[1].close()
            self._files[path] = self.enter_context(storage.reading(path))
        return self._files[path]

    def _seek(self, place: Place) -> tuple[BinaryIO, int]:
        """The file at the tensor's first byte, and its length."""
        name, size = place.location, place.size
        where = f"the tensor {place.tensor!r} is kept in {'the model' if name is None else repr(name)}"
        if name is not None and name not in self._paths:
            self._paths[name] = _beside(self._path, name, where)
        file = self._file(self._path if name is None else self._paths[name])
        end = file.seek(0, os.SEEK_END)
        try:
            offset = 0 if place.offset is None else int(place.offset)
            length = int(place.length) if place.length is not None else end - offset if size is None else size
        except ValueError:
            raise InvalidArgument(f"{where}, at an offset or with a length that is no number") from None
        if not 0 <= offset <= offset + length <= end:
            raise InvalidArgument(f"{where} at bytes {offset} to {offset + length}, but that file has {end}")
        if size not in (None, length):
            raise (DataLoss if name is None else InvalidArgument)(
                f"{where} in {length} bytes, but its shape needs {size}"
            )
        file.seek(offset)
        return file, length


def _beside(model_path: Location, name: str, where: str) -> str:
    outside = InvalidArgument(f"{where}, which is not inside the model's folder")
    strictly = PureWindowsPath(name)  # which knows both kinds of separator, and drives
    if strictly.anchor or ".." in strictly.parts or any(c in name for c in "\0:"):
        raise outside
    if "://" in (model := os.fspath(model_path)):
        if not model.startswith(("file://", "local://")):
            return posixpath.join(posixpath.dirname(model), name)
        model = model.partition("://")[2]
    local = Path(model).expanduser()
    if not is_beside(local.parent / name, local):
        raise outside
    return os.path.realpath(local.parent / name)
