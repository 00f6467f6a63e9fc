"""Reads a model's message without its large weights. Protobuf would hold three copies of them at once."""

from typing import BinaryIO

from plait.base.errors import DataLoss, ResourceExhausted
from plait.core.graph import MAX_NODES

IN_MODEL = "within the model"
"""The key of the `external_data` entry that marks a tensor whose bytes were left in the model's file."""

_WAY_TO_WEIGHTS = (7, 5, 9)  # the fields ModelProto.graph, GraphProto.initializer and TensorProto.raw_data
_EXTERNAL_DATA, _KEY, _VALUE = 13, 1, 2
_VARINT, _SIZED, _WIDTHS = 0, 2, {1: 8, 5: 4}
_LARGE = 1 << 16  # bytes


def garbled(reason: object) -> DataLoss:
    return DataLoss(f"the file is cut short, garbled, nested too deep or no ONNX model: {reason}")


def outline(file: BinaryIO, end: int, depth: int = 0) -> bytes:
    """The message from here to `end`, with the place of each large weight instead of its bytes."""
    parts: list[bytes] = []

    def take(start: int, stop: int) -> None:
        file.seek(start)
        parts.append(file.read(stop - start))

    is_tensor = depth == len(_WAY_TO_WEIGHTS) - 1
    pending = position = file.tell()
    for _ in range(3 * MAX_NODES):
        if end - position < _LARGE:
            break
        field, kind = divmod(_read_varint(file), 8)
        if not field or kind not in (_VARINT, _SIZED, *_WIDTHS):
            raise garbled(f"no field starts at byte {position}")
        number = _WIDTHS.get(kind) or _read_varint(file)
        start, length = file.tell(), 0 if kind == _VARINT else number
        if start + length > end:
            raise garbled(f"the field at byte {position} needs {length:,} bytes, and {end - start:,} are left")
        if field == _WAY_TO_WEIGHTS[depth] and length >= _LARGE:
            take(pending, position)
            file.seek(start)
            if is_tensor:
                for key, value in ((IN_MODEL, ""), ("offset", start), ("length", length)):
                    entry = _field(_KEY, key.encode()) + _field(_VALUE, str(value).encode())
                    parts.append(_field(_EXTERNAL_DATA, entry))
            else:
                parts.append(_field(field, outline(file, start + length, depth + 1)))
            pending = start + length
        position = file.seek(start + length)
    else:
        if not is_tensor:
            raise ResourceExhausted(f"a graph may hold {MAX_NODES:,} nodes")
    take(pending, end)
    return b"".join(parts)


def _read_varint(file: BinaryIO) -> int:
    result = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        result |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return result
    raise garbled("a number has no end")


def _field(number: int, data: bytes) -> bytes:
    shifts = range(0, max(1, len(data).bit_length()), 7)
    length = [len(data) >> shift & 127 | 128 * (shift != shifts[-1]) for shift in shifts]
    return bytes([8 * number + _SIZED, *length]) + data
