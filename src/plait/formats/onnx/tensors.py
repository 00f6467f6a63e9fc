"""ONNX's element types, and the tensors that a model holds or keeps in files beside it."""

import math
import os
import posixpath
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import DataLoss, InvalidArgument, ResourceExhausted, Unimplemented
from plait.core.spec import Spec
from plait.formats import storage
from plait.formats.links import is_beside
from plait.formats.onnx.wire import IN_MODEL
from plait.formats.storage import Location
from plait.formats.symbolic.values import Known

_MOST_OPEN = 16
_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}
CODES: dict[DType, int] = {
    dtype: TensorProto.DataType.Value(_NAMES.get(name, name.upper())) for name, dtype in dtypes.BY_NAME.items()
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else str(code)


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        raise Unimplemented(f"the element type {type_name(code)}")
    return _DTYPES[code]


class _Unread(Known):
    def __init__(self, read: Callable[[], np.ndarray], spec: Spec) -> None:
        self._read, self.dtype, self.shape, self.size, self.is_symbolic = read, spec.dtype, spec.shape, spec.size, False

    @cached_property
    def array(self) -> np.ndarray:
        return self._read()


class Reader(ExitStack):
    """Reads the tensors of the model at `path`. It keeps each file open, so that all come from one version of it."""

    def __init__(self, path: Location) -> None:
        super().__init__()
        self.path, self._files = path, dict[Location, BinaryIO]()

    def file(self, path: Location) -> BinaryIO:
        if path not in self._files:
            if len(self._files) > _MOST_OPEN:  # some models keep each tensor in a file of its own
                self._files.popitem()[1].close()
            self._files[path] = self.enter_context(storage.reading(path))
        return self._files[path]

    def dense(self, proto: TensorProto, widens: bool = False) -> np.ndarray:
        """With `widens`, a narrow type that Plait lacks comes in a wider one, which holds it exactly."""
        name, shape = type_name(proto.data_type), tuple(proto.dims)
        is_narrow = widens and proto.data_type not in _DTYPES and name.startswith(("float", "int", "uint"))
        dtype = (dtypes.float32 if "float" in name else dtypes.int8) if is_narrow else dtype_of(proto.data_type)
        Spec(shape, dtype)  # refuses absurd shapes
        fields = {entry.key: entry.value for entry in proto.external_data}
        is_apart = proto.data_location == TensorProto.EXTERNAL or IN_MODEL in fields
        data = self._bytes(proto, fields) if is_apart else None
        try:
            if dtype is dtypes.string:
                return np.array(list(proto.string_data), object).reshape(shape)
            if data is not None and not is_narrow:
                array = np.frombuffer(data, dtype.dtype).reshape(shape)
            else:
                whole = proto if data is None else TensorProto(dims=shape, data_type=proto.data_type, raw_data=data)
                array = numpy_helper.to_array(whole).astype(dtype.dtype, copy=False)
        except (ValueError, TypeError) as error:
            raise DataLoss(f"the data of the tensor {proto.name!r} does not fill its shape {shape}: {error}") from None
        return array.view(np.uint8) != 0 if dtype is dtypes.bool_ else array  # compiled code expects 0 or 1

    def deferred(self, proto: TensorProto, widens: bool) -> Known:
        """A large float tensor is read when its `array` is first asked for, which must be before the reader closes."""
        if proto.external_data and (dtype := _DTYPES.get(proto.data_type)) and dtype.kind == "float":
            return _Unread(lambda: self.dense(proto), Spec(proto.dims, dtype))
        return Known(self.dense(proto, widens))

    def sparse(self, proto: onnx.SparseTensorProto) -> np.ndarray:
        values, places = self.dense(proto.values), self.dense(proto.indices)
        if math.prod(proto.dims) * values.itemsize > onnx.checker.MAXIMUM_PROTOBUF:
            raise ResourceExhausted(f"the sparse tensor {proto.values.name!r} would take more than 2 GiB")
        try:
            result = np.zeros(tuple(proto.dims), values.dtype)
            result[np.unravel_index(places, result.shape) if places.ndim == 1 else tuple(places.T)] = values
        except (ValueError, TypeError, IndexError) as error:
            raise DataLoss(f"the sparse tensor {proto.values.name!r} is damaged: {error}") from None
        return result

    def _bytes(self, proto: TensorProto, fields: dict[str, str]) -> bytes:
        name = fields.get("location", "")
        where = f"the tensor {proto.name!r} is kept in {'the model' if IN_MODEL in fields else repr(name)}"
        size = math.prod(proto.dims) * _DTYPES[proto.data_type].itemsize if proto.data_type in _DTYPES else None
        file = self.file(self.path if IN_MODEL in fields else _beside(self.path, name, where))
        end = file.seek(0, os.SEEK_END)
        try:
            offset = int(fields.get("offset", 0))
            length = int(fields.get("length", end - offset if size is None else size))
        except ValueError:
            raise InvalidArgument(f"{where}, at an offset or with a length that is no number") from None
        if not 0 <= offset <= offset + length <= end:
            raise InvalidArgument(f"{where} at bytes {offset} to {offset + length}, but that file has {end}")
        if size not in (None, length):
            raise (DataLoss if IN_MODEL in fields else InvalidArgument)(
                f"{where} in {length} bytes, but its shape needs {size}"
            )
        file.seek(offset)
        return file.read(length)


def _beside(model_path: Location, name: str, where: str) -> str:
    outside = InvalidArgument(f"{where}, which is not inside the model's folder")
    strictly = PureWindowsPath(str(name))  # which knows both kinds of separator, and drives
    if not isinstance(name, str) or strictly.anchor or ".." in strictly.parts or any(c in name for c in "\0:"):
        raise outside
    if "://" in (model := os.fspath(model_path)):
        if not model.startswith(("file://", "local://")):
            return posixpath.join(posixpath.dirname(model), name)
        model = model.partition("://")[2]
    local = Path(model).expanduser()
    if not is_beside(local.parent / name, local):
        raise outside
    return os.path.realpath(local.parent / name)
