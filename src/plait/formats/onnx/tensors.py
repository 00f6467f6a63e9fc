"""ONNX's element types, and the tensors that a model holds or keeps in files beside it."""

import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from plait.base import dtypes
from plait.base.cache import cached_property
from plait.base.dtypes import DType
from plait.base.errors import DataLoss, ResourceExhausted, Unimplemented
from plait.core.spec import Spec
from plait.formats.onnx.files import MAX_BYTES, Files, Place
from plait.formats.onnx.wire import IN_MODEL
from plait.formats.symbolic.values import Known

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


class Unread(Known):
    def __init__(self, read: Callable[[], np.ndarray], spec: Spec, place: Place) -> None:
        self.place = place
        self._read, self.dtype, self.shape, self.size, self.is_symbolic = read, spec.dtype, spec.shape, spec.size, False

    @cached_property
    def array(self) -> np.ndarray:
        return self._read()


class Reader:
    def __init__(self, files: Files) -> None:
        self.files = files

    def dense(self, proto: TensorProto, widens: bool = False) -> np.ndarray:
        """With `widens`, a narrow type that Plait lacks comes in a wider one, which holds it exactly."""
        name, shape = type_name(proto.data_type), tuple(proto.dims)
        is_narrow = widens and proto.data_type not in _DTYPES and name.startswith(("float", "int", "uint"))
        dtype = (dtypes.float32 if "float" in name else dtypes.int8) if is_narrow else dtype_of(proto.data_type)
        Spec(shape, dtype)  # refuses absurd shapes
        data = self.files.read(place) if (place := _place_of(proto)) else None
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
        """A large float tensor is read when its `array` is first asked for, which must be before the files close."""
        if (place := _place_of(proto)) and (dtype := _DTYPES.get(proto.data_type)) and dtype.kind == "float":
            return Unread(lambda: self.dense(proto), Spec(proto.dims, dtype), place)
        return Known(self.dense(proto, widens))

    def sparse(self, proto: onnx.SparseTensorProto) -> np.ndarray:
        values, places = self.dense(proto.values), self.dense(proto.indices)
        if math.prod(proto.dims) * values.itemsize > MAX_BYTES:
            raise ResourceExhausted(f"the sparse tensor {proto.values.name!r} would take more than 2 GiB")
        try:
            result = np.zeros(tuple(proto.dims), values.dtype)
            result[np.unravel_index(places, result.shape) if places.ndim == 1 else tuple(places.T)] = values
        except (ValueError, TypeError, IndexError) as error:
            raise DataLoss(f"the sparse tensor {proto.values.name!r} is damaged: {error}") from None
        return result


def _place_of(proto: TensorProto) -> Place | None:
    fields = {entry.key: entry.value for entry in proto.external_data}
    if proto.data_location != TensorProto.EXTERNAL and IN_MODEL not in fields:
        return None
    if not all(isinstance(text, str) for text in (proto.name, *fields.values())):  # bytes stand for what is not UTF-8
        raise DataLoss(f"the place of the tensor {proto.name!r:.60} is garbled")
    size = math.prod(proto.dims) * _DTYPES[proto.data_type].itemsize if proto.data_type in _DTYPES else None
    location = None if IN_MODEL in fields else fields.get("location", "")
    return Place(proto.name, location, fields.get("offset"), fields.get("length"), size)
