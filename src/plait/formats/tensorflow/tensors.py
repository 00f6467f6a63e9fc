"""Dtypes, shapes and constants, from the messages that hold them."""

import math
from typing import Any

import numpy as np

from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import DataLoss, ResourceExhausted, Unimplemented
from plait.core.spec import MAX_RANK
from plait.formats.tensorflow.messages import MAX_FILE_BYTES

_REFERENCE = 100  # added to the number of a dtype, for a variable of TensorFlow 1
_BY_NUMBER = {
    1: (dtypes.float32, "float_val"),
    2: (dtypes.float64, "double_val"),
    3: (dtypes.int32, "int_val"),
    4: (dtypes.uint8, "int_val"),
    5: (dtypes.int16, "int_val"),
    6: (dtypes.int8, "int_val"),
    7: (dtypes.string, "string_val"),
    8: (dtypes.complex64, "scomplex_val"),
    9: (dtypes.int64, "int64_val"),
    10: (dtypes.bool_, "bool_val"),
    14: (dtypes.bfloat16, "half_val"),
    17: (dtypes.uint16, "int_val"),
    18: (dtypes.complex128, "dcomplex_val"),
    19: (dtypes.float16, "half_val"),
    22: (dtypes.uint32, "uint32_val"),
    23: (dtypes.uint64, "uint64_val"),
}


def dtype_of(number: int) -> DType:
    if (found := _BY_NUMBER.get(number) or _BY_NUMBER.get(number - _REFERENCE)) is None:
        raise Unimplemented(f"TensorFlow's dtype number {number} is not supported")
    return found[0]


def partial_shape(message: Any) -> tuple[int | None, ...] | None:
    """None stands for a size, or a rank, that is not known."""
    if len(message.dim) > MAX_RANK:
        raise ResourceExhausted(f"a tensor has {len(message.dim)} axes, and the limit is {MAX_RANK}")
    return None if message.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in message.dim)


def full_shape(message: Any, dtype: DType, limit: int) -> tuple[int, ...]:
    shape = partial_shape(message)
    if shape is None or None in shape:
        raise DataLoss("a stored tensor has no definite shape")
    if math.prod(filter(None, shape)) * dtype.itemsize > limit:
        raise ResourceExhausted(f"a stored tensor of shape {shape} exceeds the limit of {limit:,} bytes")
    return shape  # type: ignore[return-value]


class Constant:
    """The last of the `values` repeats to fill the shape."""

    def __init__(self, values: np.ndarray, shape: tuple[int, ...]) -> None:
        self.values, self.shape = values, shape


def constant(message: Any) -> Constant:
    dtype = dtype_of(message.dtype)
    shape = full_shape(message.tensor_shape, dtype, MAX_FILE_BYTES)
    count = math.prod(shape)
    if content := message.tensor_content:
        if dtype is dtypes.string or len(content) != count * dtype.itemsize:
            raise DataLoss(f"a {dtype} constant of shape {shape} has {len(content):,} bytes")
        values = np.frombuffer(content, np.uint8) != 0 if dtype is dtypes.bool_ else np.frombuffer(content, dtype.dtype)
    else:
        values = _listed(list(getattr(message, _BY_NUMBER[message.dtype % _REFERENCE][1])), dtype)
    if len(values) > count:
        raise DataLoss(f"a constant of shape {shape} has {len(values):,} values")
    if count and not len(values):
        values = np.array([b"" if dtype is dtypes.string else 0], dtype.dtype)
    return Constant(values, shape)


def _listed(values: list[Any], dtype: DType) -> np.ndarray:
    if dtype.is_half:
        return np.array(values, np.int64).astype(np.uint16).view(dtype.dtype)
    if dtype.kind == "complex":
        if len(values) % 2:
            raise DataLoss("a complex constant lacks its last imaginary part")
        return np.array(values, f"f{dtype.itemsize // 2}").view(dtype.dtype)
    is_narrow = dtype.kind in dtypes.INTEGER and dtype.itemsize < 4
    return np.array(values, np.int32).astype(dtype.dtype) if is_narrow else np.array(values, dtype.dtype)
