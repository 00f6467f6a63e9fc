"""ONNX's element types, and the tensors that a model holds or keeps in files beside it."""

import math
import os
import posixpath
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import DataLoss, InvalidArgument, Unimplemented
from plait.core.spec import Spec
from plait.formats import storage
from plait.formats.storage import Location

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


def read(proto: TensorProto, model_path: Location, widens: bool = False) -> np.ndarray:
    """With `widens`, a narrow type that Plait lacks comes in a wider one, which holds it exactly."""
    name, shape = type_name(proto.data_type), tuple(proto.dims)
    is_narrow = widens and proto.data_type not in _DTYPES and name.startswith(("float", "int", "uint"))
    dtype = (dtypes.float32 if "float" in name else dtypes.int8) if is_narrow else dtype_of(proto.data_type)
    Spec(shape, dtype)  # refuses absurd shapes
    is_external = proto.data_location == TensorProto.EXTERNAL
    data = _external_bytes(proto, model_path) if is_external else None
    try:
        if dtype is dtypes.string:
            return np.array(list(proto.string_data), object).reshape(shape)
        if data is not None and not is_narrow:
            return np.frombuffer(data, dtype.dtype).reshape(shape)
        whole = proto if data is None else TensorProto(dims=shape, data_type=proto.data_type, raw_data=data)
        return numpy_helper.to_array(whole).astype(dtype.dtype, copy=False)
    except (ValueError, TypeError) as error:
        raise DataLoss(f"the data of the tensor {proto.name!r} does not fill its shape {shape}: {error}") from None


def read_sparse(proto: onnx.SparseTensorProto, model_path: Location) -> np.ndarray:
    values, places = read(proto.values, model_path), read(proto.indices, model_path)
    if math.prod(proto.dims) * values.itemsize > onnx.checker.MAXIMUM_PROTOBUF:
        raise InvalidArgument(f"the sparse tensor {proto.values.name!r} would take more than 2 GiB")
    try:
        result = np.zeros(tuple(proto.dims), values.dtype)
        result[np.unravel_index(places, result.shape) if places.ndim == 1 else tuple(places.T)] = values
    except (ValueError, TypeError, IndexError) as error:
        raise DataLoss(f"the sparse tensor {proto.values.name!r} is damaged: {error}") from None
    return result


def _external_bytes(proto: TensorProto, model_path: Location) -> bytes:
    fields = {entry.key: entry.value for entry in proto.external_data}
    where = f"the tensor {proto.name!r} is kept in {fields.get('location', '')!r}"
    size = math.prod(proto.dims) * _DTYPES[proto.data_type].itemsize if proto.data_type in _DTYPES else None
    with storage.reading(_beside(model_path, fields.get("location", ""), where)) as file:
        end = file.seek(0, os.SEEK_END)
        try:
            offset = int(fields.get("offset", 0))
            length = int(fields.get("length", end - offset if size is None else size))
        except ValueError:
            raise InvalidArgument(f"{where}, at an offset or with a length that is no number") from None
        if not 0 <= offset <= offset + length <= end:
            raise InvalidArgument(f"{where} at bytes {offset} to {offset + length}, but that file has {end}")
        if size not in (None, length):
            raise InvalidArgument(f"{where} in {length} bytes, but its shape needs {size}")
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
    local = Path(model).expanduser().absolute()
    target = Path(os.path.realpath(local.parent / name))
    # A model hub's cache links a model and its weights into one other folder.
    if not target.is_relative_to(local.parent.resolve()) and target.parent != local.resolve().parent:
        raise outside
    return str(target)
