"""Reads a model's message without its large weights. Protobuf would hold three copies of them at once."""

from collections.abc import Callable
from typing import BinaryIO

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import GraphProto, ModelProto, TensorProto

from plait.base.errors import DataLoss, ResourceExhausted
from plait.core.graph import MAX_NODES

IN_MODEL = "within the model"
"""The key of the `external_data` entry that marks a tensor whose bytes were left in the model's file."""

_WAY_TO_WEIGHTS = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _SIZED, _WIDTHS = 0, 2, {1: 8, 5: 4}
_LARGE = 1 << 16  # bytes


def read_model(file: BinaryIO, size: int) -> ModelProto:
    model = ModelProto()
    try:
        file.seek(0)
        _merge(model, file, size, 0)
    except DecodeError as error:
        raise DataLoss(f"the file is cut short, garbled, nested too deep or no ONNX model: {error}") from None
    return model


def _varint(read: Callable[[int], bytes]) -> int:
    result = 0
    for shift in range(0, 70, 7):
        if not (byte := read(1)):
            break
        result |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return result
    raise DecodeError("a number has no end")


def _merge(message: ModelProto | GraphProto | TensorProto, file: BinaryIO, end: int, depth: int) -> None:
    """Protobuf parses each run of fields that lies between those on the way to a large weight."""

    def take(start: int, stop: int) -> None:
        file.seek(start)
        message.MergeFromString(file.read(stop - start))

    pending = position = file.tell()
    for _ in range(3 * MAX_NODES):
        if end - position < _LARGE:
            return take(pending, end)
        field, kind = divmod(_varint(file.read), 8)
        if not field or kind not in (_VARINT, _SIZED, *_WIDTHS):
            raise DecodeError(f"no field starts at byte {position}")
        number = _WIDTHS.get(kind) or _varint(file.read)
        start, length = file.tell(), 0 if kind == _VARINT else number
        if start + length > end:
            raise DecodeError(f"the field at byte {position} needs {length:,} bytes, and {end - start:,} are left")
        if field == _WAY_TO_WEIGHTS[depth] and length >= _LARGE:
            take(pending, position)
            file.seek(start)
            if isinstance(message, TensorProto):
                for key, value in ((IN_MODEL, ""), ("offset", start), ("length", length)):
                    message.external_data.add(key=key, value=str(value))
            else:
                inner = message.graph if isinstance(message, ModelProto) else message.initializer.add()
                _merge(inner, file, start + length, depth + 1)
            pending = start + length
        position = file.seek(start + length)
    if not isinstance(message, TensorProto):
        raise ResourceExhausted(f"a graph may hold {MAX_NODES:,} nodes")
    take(pending, end)
