"""What a checkpoint adds to safetensors: a version, checksums, shared tensors and two more dtypes.

docs/checkpoints.md specifies it.
"""

import itertools
import json
import math
import operator
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from plait.base import dtypes
from plait.base.errors import DataLoss, Unimplemented
from plait.core.spec import MAX_RANK
from plait.formats.checkpoint import safetensors

VERSION = "1"

_BLANK = "00000000"


def encode(arrays: Mapping[str, np.ndarray]) -> Iterator[bytes | memoryview]:
    """The pieces of a file. An array that has several names is stored once."""
    stored: dict[str, np.ndarray] = {}
    records: dict[str, dict[str, Any]] = {}
    first_names: dict[int, str] = {}
    for name, array in arrays.items():
        if (first := first_names.setdefault(id(array), name)) != name:
            records[name] = {"same_as": first}
            continue
        dtype = dtypes.from_numpy(array.dtype)
        stored[name] = array if dtype in safetensors.CODES else _as_bytes(array)
        records[name] = {"crc32": _checksum(stored[name])}
        if dtype not in safetensors.CODES:
            records[name] |= {"dtype": dtype.name, "shape": array.shape}
    metadata = {"plait.crc32": _BLANK, "plait.version": VERSION, "plait.tensors": json.dumps(records)}
    header = safetensors.header_for(stored, metadata)
    header = header[:8] + header[8:].replace(_BLANK.encode(), f"{zlib.crc32(header):08x}".encode(), 1)
    return itertools.chain([header], *[safetensors.pieces(stored[name]) for name in safetensors.by_alignment(stored)])


class Decoder:
    """The tensors of a checkpoint, or of any other safetensors file."""

    def __init__(self, file: BinaryIO) -> None:
        self._reader = reader = safetensors.Reader(file)
        is_ours = any(key.startswith("plait.") for key in reader.metadata)  # so damage to one key cannot hide it
        self._records = _checked_records(reader) if is_ours else {name: {} for name in reader.entries}
        self.sources: dict[str, str] = {name: each.get("same_as", name) for name, each in self._records.items()}
        """For each name, the one to `read`."""

    def read(self, name: str) -> np.ndarray:
        array, record = self._reader.read(name), self._records[name]
        if "crc32" in record and record["crc32"] != _checksum(array):
            raise DataLoss(f"the checksum of {name!r:.100} is wrong")
        try:
            return _from_bytes(array, **record) if "dtype" in record else safetensors.as_supported(array)
        except (ValueError, TypeError, OverflowError):
            raise DataLoss(f"the bytes of {name!r:.100} do not match its dtype and shape") from None


def _checked_records(reader: safetensors.Reader) -> dict[str, dict[str, Any]]:
    header, checksum = reader.header, str(reader.metadata.get("plait.crc32"))
    blanked = header[:8] + header[8:].replace(checksum.encode("ascii", "replace"), _BLANK.encode(), 1)
    if checksum != f"{zlib.crc32(blanked):08x}":
        raise DataLoss("the checksum of its header is wrong")
    if (version := reader.metadata.get("plait.version")) != VERSION:
        raise Unimplemented(f"it has format version {version!r:.20}, and this Plait reads version {VERSION}")
    try:
        records = json.loads(reader.metadata["plait.tensors"])
        if {each.get("same_as", name) for name, each in records.items()} == reader.entries.keys() <= records.keys():
            return records
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise DataLoss("its list of tensors is not valid")


def _checksum(array: np.ndarray) -> int:
    total = 0
    for piece in safetensors.pieces(array):
        total = zlib.crc32(piece, total)
    return total


def _as_bytes(array: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(array).reshape(-1)
    if flat.dtype != object:
        return flat.view(np.uint8)
    return np.frombuffer(b"".join([np.fromiter(map(len, flat), "<u8").tobytes(), *flat]), np.uint8)


def _from_bytes(data: np.ndarray, dtype: str, shape: list[int], crc32: int) -> np.ndarray:
    if dtype == "complex128":
        return data.view(np.complex128).reshape(shape)
    count = math.prod(map(operator.index, shape[: MAX_RANK + 1]))
    bounds = list(itertools.accumulate(data[: 8 * count].view("<u8").tolist(), initial=8 * count))
    if dtype != "string" or bounds[-1] != data.nbytes:
        raise ValueError("the lengths do not add up")
    return np.array([data[start:stop].tobytes() for start, stop in itertools.pairwise(bounds)], object).reshape(shape)
