"""The safetensors layout: a length, a JSON header, then each tensor's bytes.

The safetensors package takes only a local path or a whole file in memory. Here tensors stream through any file object.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from plait.base import dtypes, storage
from plait.base.errors import DataLoss, InvalidArgument, Unimplemented
from plait.core.spec import MAX_BYTES, MAX_RANK
from plait.devices.cpu import buffers

METADATA = "__metadata__"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
PIECE_BYTES = 1 << 22

CODES = {dtypes.bool_: "BOOL", dtypes.bfloat16: "BF16", dtypes.complex64: "C64"} | {
    dtype: f"{dtype.kind[0].upper()}{dtype.bits}"
    for dtype in dtypes.BY_NAME.values()
    if dtype.kind in dtypes.REAL and dtype is not dtypes.bfloat16
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_FLOAT8 = {f"F8_{kind.upper()}": f"float8_{kind}" for kind in ("e5m2", "e4m3fnuz", "e5m2fnuz")}
_FLOAT8 |= {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a .pt, .keras or .npz file; convert it with the library that wrote it",
    b"\x89HDF": "HDF5; convert it with the library that wrote it",
    b"\x93NUMPY": "a .npy file, which np.load reads",
    b"version ": "a Git LFS pointer; fetch the file itself with `git lfs pull`",
}


class Entry(NamedTuple):
    code: str
    shape: tuple[int, ...]
    start: int
    stop: int


def header_for(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the tensors, with its length. They follow in the order of `by_alignment`."""
    offsets, position = {}, 0
    for name in by_alignment(arrays):
        offsets[name] = [position, position := position + arrays[name].nbytes]
    entries = {
        name: {"dtype": CODES[dtypes.from_numpy(array.dtype)], "shape": array.shape, "data_offsets": offsets[name]}
        for name, array in arrays.items()
    }
    text = json.dumps({METADATA: metadata} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidArgument(f"the names of these tensors need a header of more than {MAX_HEADER_BYTES:,} bytes")
    return len(text).to_bytes(8, "little") + text


def by_alignment(arrays: Mapping[str, np.ndarray]) -> list[str]:
    return sorted(arrays, key=lambda name: -arrays[name].itemsize)


def pieces(array: np.ndarray) -> Iterator[memoryview]:
    """The bytes of an array in row-major order. One with gaps is copied a little at a time."""
    if array.flags.c_contiguous or array.nbytes <= PIECE_BYTES:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        yield from (data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES))
    else:
        parts = array if len(array) == 1 else np.array_split(array, 2)
        yield from (piece for part in parts for piece in pieces(part))


class Reader:
    """An open file whose header has been checked against its length."""

    def __init__(self, file: BinaryIO) -> None:
        file.seek(0, os.SEEK_END)
        self.file, size = file, file.tell()
        file.seek(0)
        length = int.from_bytes(prefix := file.read(8), "little")
        if length > min(size - 8, MAX_HEADER_BYTES):
            others = (f"it looks like {kind}" for start, kind in _OTHER_FORMATS.items() if prefix.startswith(start))
            raise DataLoss(next(others, "its header does not fit in it"))
        self.header = prefix + file.read(length)
        try:
            fields = json.loads(self.header[8:].decode(), object_pairs_hook=_without_repeats)
            self.metadata: dict[str, str] = dict(fields.pop(METADATA, None) or {})
            self.entries = {name: _entry(**each) for name, each in fields.items()}
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise DataLoss("its header is not valid") from None
        position = 0
        for entry in sorted(self.entries.values(), key=lambda entry: (entry.start, entry.stop)):
            if entry.start != position:
                raise DataLoss("its tensors overlap or leave gaps")
            position = entry.stop
        if size != len(self.header) + position:
            raise DataLoss(f"it has {size:,} bytes, and should have {len(self.header) + position:,}")

    def read(self, name: str) -> np.ndarray:
        """A tensor's bytes as they are, in memory of its own."""
        code, shape, start, stop = self.entries[name]
        dtype = _numpy_dtype(code, name)
        is_possible = len(shape) <= MAX_RANK and math.prod(filter(None, shape)) <= MAX_BYTES
        if not is_possible or math.prod(shape) * dtype.itemsize != stop - start:
            raise DataLoss(f"the shape of {name!r:.100} does not match its bytes")
        array = buffers.allocate(shape, dtype, stop - start, buffers.LASTING_POOLED_BYTES)
        self.file.seek(len(self.header) + start)
        if not all(storage.fill(piece, self.file) for piece in pieces(array)):
            raise DataLoss("it ends early")
        return array


def as_supported(array: np.ndarray) -> np.ndarray:
    """Another program's tensor as Plait holds it: bools are 0 or 1, and bfloat16 holds any 8-bit float exactly."""
    if array.dtype == bool:
        return np.not_equal(array.view(np.uint8), 0, out=array)
    with np.errstate(invalid="ignore"):
        return array.astype(np.float32).astype(dtypes.bfloat16.dtype) if "float8" in array.dtype.name else array


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) != len(pairs):
        raise ValueError("a name is repeated")
    return fields


def _entry(dtype: Any, shape: Any, data_offsets: Any, **_: Any) -> Entry:
    start, stop = data_offsets
    if type(dtype) is not str or not all(type(n) is int and n >= 0 for n in (*shape, start, stop, stop - start)):
        raise ValueError("a field has the wrong type")
    return Entry(dtype, tuple(shape), start, stop)


def _numpy_dtype(code: str, name: str) -> np.dtype[Any]:
    if code in _FLOAT8:
        import ml_dtypes  # slow to import

        return np.dtype(getattr(ml_dtypes, _FLOAT8[code]))
    if code not in _DTYPES:
        raise Unimplemented(f"{name!r:.100} has the dtype {code!r:.20}, which Plait cannot read")
    return _DTYPES[code].dtype
