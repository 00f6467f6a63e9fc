"""A TensorFlow checkpoint: `PREFIX.index` says where each tensor lies in the shards `PREFIX.data-*`."""

import math
import os
from typing import Any

import google_crc32c
import numpy as np

from plait.base import dtypes, storage
from plait.base.dtypes import DType
from plait.base.errors import DataLoss, InvalidArgument, Unimplemented
from plait.core.spec import MAX_BYTES
from plait.devices.cpu import buffers
from plait.formats.checkpoint.safetensors import as_supported, pieces
from plait.formats.links import is_beside
from plait.formats.tensorflow import messages, table, tensors

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

_VERSION = 1
_SLICE = b"\0"  # how the key of a part of a tensor begins


class Bundle:
    def __init__(self, prefix: str, beside: str | None = None) -> None:
        """No link may lead out of the folder of the file `beside`, which by default is the index."""
        self._prefix, self._beside = prefix, beside or f"{prefix}.index"
        self._entries = table.read(messages.contents(self._path("index")))
        if b"" not in self._entries:
            raise DataLoss("its index has no header")
        header = messages.parse(messages.BundleHeader, self._entries.pop(b""))
        if header.endianness or header.version.min_consumer > _VERSION:
            raise Unimplemented("the checkpoint is big-endian, or of a later version than Plait reads")
        self._shards = header.num_shards
        self._keys = {key.decode(errors="surrogateescape"): key for key in self._entries if key[:1] != _SLICE}
        self._require_disjoint()
        self.sources = {name: name for name in self._keys if name != OBJECT_GRAPH}
        """The names of the tensors, as a checkpoint's decoder gives them."""

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def read(self, name: str) -> np.ndarray:
        try:
            key = self._keys[name]
            entry = self._entry(key)
            return self._joined(key, entry) if entry.slices else self._stored(entry)
        except (DataLoss, Unimplemented) as error:
            raise type(error)(f"in the tensor {name!r:.200}, {error}") from None

    def _path(self, suffix: str) -> str:
        path = f"{self._prefix}.{suffix}"
        if "://" not in path and not is_beside(path, self._beside):
            raise InvalidArgument(f"{os.path.basename(path)} is a link that leads out of the model's folder")
        return path

    def _entry(self, key: bytes) -> Any:
        if key not in self._entries:
            raise DataLoss("a part is missing")
        return messages.parse(messages.BundleEntry, self._entries[key])

    def _require_disjoint(self) -> None:
        """Or a small file could fill any amount of memory."""
        end = (0, 0)
        for shard, offset, size in sorted((e.shard_id, e.offset, e.size) for e in map(self._entry, self._entries)):
            if min(shard, offset, size) < 0 or (size and (shard, offset) < end):
                raise DataLoss("its tensors overlap")
            end = max(end, (shard, offset + size))

    def _stored(self, entry: Any) -> np.ndarray:
        dtype, shape = _type_of(entry)
        if dtype is dtypes.string:
            return _strings(self._bytes(entry, (entry.size,), dtypes.uint8).tobytes(), shape, entry.crc32c)
        if math.prod(shape) * dtype.itemsize != entry.size:
            raise DataLoss("the shape does not match the bytes")
        array, checksum = self._bytes(entry, shape, dtype), 0
        for piece in pieces(array):
            checksum = google_crc32c.extend(checksum, np.frombuffer(piece, np.uint8))
        _require_checksum(checksum, entry.crc32c)
        return as_supported(array)

    def _bytes(self, entry: Any, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
        path = self._path(f"data-{entry.shard_id:05}-of-{self._shards:05}")
        with storage.reading(path) as file:
            file.seek(0, os.SEEK_END)
            if entry.offset + entry.size > file.tell():
                raise DataLoss(f"{os.path.basename(path)} is cut short")
            file.seek(entry.offset)
            array = buffers.allocate(shape, dtype.dtype, entry.size, buffers.LASTING_POOLED_BYTES)
            if not all(storage.fill(piece, file) for piece in pieces(array)):
                raise DataLoss(f"{os.path.basename(path)} is cut short")
        return array

    def _joined(self, key: bytes, entry: Any) -> np.ndarray:
        """A tensor that was saved in parts."""
        dtype, shape = _type_of(entry)
        boxes = {tuple((e.start, e.length[-1] if e.length else -1) for e in each.extent) for each in entry.slices}
        parts = {box: self._stored(self._entry(_key_of_part(key, box))) for box in boxes}
        if sum(part.size for part in parts.values()) != math.prod(shape) or {len(box) for box in boxes} != {len(shape)}:
            raise DataLoss("the parts do not add up to the whole")
        whole, filled = np.empty(shape, dtype.dtype), np.zeros(shape, bool)
        for box, part in parts.items():
            place: Any = (*[slice(start, None if length < 0 else start + length) for start, length in box], ...)
            if whole[place].shape != part.shape or part.dtype != whole.dtype or filled[place].any():
                raise DataLoss("the parts do not fit together")
            whole[place], filled[place] = part, True
        return whole


def _type_of(entry: Any) -> tuple[DType, tuple[int, ...]]:
    dtype = tensors.dtype_of(entry.dtype)
    return dtype, tensors.full_shape(entry.shape, dtype, MAX_BYTES)


def _require_checksum(found: int, stored: int) -> None:
    if table.masked(found) != stored:
        raise DataLoss("the checksum is wrong")


def _strings(data: bytes, shape: tuple[int, ...], stored: int) -> np.ndarray:
    """The lengths come first, then their checksum, then the strings."""
    cursor = table.Cursor(data)
    lengths = [cursor.varint() for _ in range(math.prod(shape))]
    checksum = google_crc32c.value(b"".join(n.to_bytes(4 if n < 1 << 32 else 10, "little")[:8] for n in lengths))
    _require_checksum(google_crc32c.extend(checksum, data[cursor.position :]), stored)
    cursor.take(4)
    return np.array([cursor.take(length) for length in lengths], object).reshape(shape)


def _key_of_part(name: bytes, box: tuple[tuple[int, int], ...]) -> bytes:
    """The name, the rank, and each start and length, in a code whose bytes sort as their values do."""

    def signed(number: int) -> bytes:
        size = max(number, ~number).bit_length() // 7 + 1
        return (number % (1 << 8 * size) ^ ((1 << size) - 1 << 7 * size)).to_bytes(size, "big")

    rank = len(box).to_bytes((len(box).bit_length() + 7) // 8, "big")
    escaped = b"".join(bytes([byte, 255 - byte] if byte in (0, 255) else [byte]) for byte in name)
    return b"".join([_SLICE, escaped, b"\0\1", bytes([len(rank)]), rank, *[signed(n) for pair in box for n in pair]])
