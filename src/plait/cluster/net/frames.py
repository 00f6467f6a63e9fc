"""Messages as bytes: a length, a MessagePack header, then the contents of each array too large to go inside it.

A length of zero is a heartbeat. The decoder trusts nothing.
"""

import functools
import math
import operator
import os
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from plait.base import dtypes
from plait.base.errors import InvalidArgument, ResourceExhausted
from plait.cluster.net import messages
from plait.cluster.net.messages import Message
from plait.core.spec import MAX_RANK
from plait.devices.cpu import buffers

MAX_HEADER_BYTES = 1 << 20
MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
"""The arrays of one frame must fit in the receiver's memory."""
INLINE_BYTES = 1 << 12
_INLINE_BYTES_PER_FRAME = 1 << 18

LENGTH = struct.Struct("<I")
HEARTBEAT = LENGTH.pack(0)

_BATCH: Any = list[functools.reduce(operator.or_, messages.ALL)]  # type: ignore[misc]


class Encoder:
    def __init__(self) -> None:
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._describe).encode
        self._bodies: list[memoryview] = []
        self._room = 0

    def frames(self, batch: Sequence[Message]) -> list[tuple[bytes, list[memoryview]]]:
        """The header and bodies of each frame that the messages need, which is usually one."""
        self._room = _INLINE_BYTES_PER_FRAME
        try:
            header = self._encode(batch)
        finally:
            bodies, self._bodies = self._bodies, []
        if len(header) <= MAX_HEADER_BYTES:
            return [(LENGTH.pack(len(header)) + header, bodies)]
        if half := len(batch) // 2:
            return self.frames(batch[:half]) + self.frames(batch[half:])
        raise ResourceExhausted(f"a message may have {MAX_HEADER_BYTES:,} bytes, and this one has {len(header):,}")

    def _describe(self, array: np.ndarray) -> tuple[str, tuple[int, ...], bytes | int]:
        name = _name_of(array.dtype)
        flat = as_array(msgspec.msgpack.encode(array.ravel().tolist())) if name == "string" else array
        if (size := flat.nbytes) <= INLINE_BYTES and size <= self._room:
            self._room -= size
            return name, array.shape, flat.tobytes()
        self._bodies.append(_bytes_of(np.ascontiguousarray(flat)))
        return name, array.shape, size


class Decoder:
    """Call `start`, fill the buffers that it gives, then call `finish`. Bad bytes raise `InvalidArgument`."""

    def __init__(self) -> None:
        self._decode = msgspec.msgpack.Decoder(_BATCH, dec_hook=self._allocate).decode
        self._bodies: list[memoryview] = []
        self._unfinished: list[tuple[np.ndarray, list[int], memoryview]] = []
        self._room = 0

    def start(self, header: bytes | bytearray) -> tuple[list[Any], list[memoryview]]:
        self._room, self._unfinished = MEMORY_BYTES, []
        try:
            return self._decode(header), self._bodies
        except (msgspec.DecodeError, UnicodeError, RecursionError, MemoryError) as error:
            raise InvalidArgument(f"a frame's header is not valid: {error!s:.300}") from None
        finally:
            self._bodies = []

    def finish(self) -> None:
        while self._unfinished:
            array, shape, data = self._unfinished.pop()
            if array.dtype == bool:  # compiled code counts on a bool's byte being 0 or 1
                np.minimum(array.view(np.uint8), 1, out=array.view(np.uint8))
                continue
            try:
                items = msgspec.msgpack.decode(data, type=list[bytes])
            except msgspec.DecodeError as error:
                raise InvalidArgument(f"a frame's strings are not valid: {error!s:.300}") from None
            if len(items) != math.prod(shape):
                raise InvalidArgument(f"a frame has {len(items)} strings for the shape {tuple(shape)}")
            array.resize(shape, refcheck=False)
            array.reshape(-1)[:] = np.array(items, object)

    def _allocate(self, kind: type, described: Any) -> np.ndarray:
        name, shape, data = described
        dtype, size = dtypes.BY_NAME.get(name), len(data) if type(data) is bytes else data
        if dtype is None or type(size) is not int or type(shape) is not list or len(shape) > MAX_RANK:
            raise ValueError("an array needs a dtype, a shape and a length")
        count, is_string = 1, dtype is dtypes.string
        for axis in shape:
            if type(axis) is not int or axis < 0:
                raise ValueError("an array's sizes must be whole numbers")
            count *= axis
        if size <= 2 * count if is_string else size != count * dtype.itemsize:
            raise ValueError(f"{size} bytes do not suit {name}{shape}")
        self._room -= size + is_string * count * dtype.itemsize
        if self._room < 0:
            raise ValueError(f"its arrays do not fit in {MEMORY_BYTES:,} bytes of memory")
        if is_string:  # NumPy would fill an array of objects now, before the bytes that justify it have come
            array, place = np.empty(0 if count else shape, object), _bytes_of(np.empty(size, np.uint8))
        elif data is not size and dtype is not dtypes.bool_:
            return np.ndarray(shape, dtype.dtype, data).copy()
        else:
            place = _bytes_of(array := buffers.allocate(shape, dtype.dtype, size))
        if data is size:
            self._bodies.append(place)
        else:
            place[:] = data
        if is_string or dtype is dtypes.bool_:
            self._unfinished.append((array, shape, place))
        return array


@functools.lru_cache(64)
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to name a dtype."""
    return dtypes.from_numpy(dtype).name


def as_array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data
