"""The sorted table of keys and values that is a checkpoint's index. Its layout is LevelDB's."""

from collections.abc import Iterator

import google_crc32c

from plait.base.errors import DataLoss, ResourceExhausted, Unimplemented

MAX_KEY_BYTES = 1 << 12  # a key may repeat the one before it, so long ones would take memory that the file does not

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5


def masked(checksum: int) -> int:
    """A CRC-32C in the form in which it is stored."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


class Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise DataLoss("a record in it is cut short")
        return self.data[start : self.position]

    def varint(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            (byte,) = self.take(1)
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise DataLoss("a number in it is too long")


def read(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise DataLoss("its index is cut short, or is not a TensorFlow checkpoint's")
    footer = Cursor(data[-_FOOTER_BYTES:])
    _, _, start, size = (footer.varint() for _ in range(4))
    entries: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _block(data, start, size):
        cursor = Cursor(handle)
        start, size = cursor.varint(), cursor.varint()
        if start != end:
            raise DataLoss("the blocks of its index overlap or leave gaps")
        entries.update(_block(data, start, size))
        end = start + size + _TRAILER_BYTES
    return entries


def _block(data: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    block = data[start : start + size + _TRAILER_BYTES]
    checksum = masked(google_crc32c.value(block[:-4])).to_bytes(4, "little")
    if len(block) != size + _TRAILER_BYTES or block[-4:] != checksum:
        raise DataLoss("a checksum in its index is wrong")
    if block[size]:
        raise Unimplemented("its index is compressed")
    restarts = int.from_bytes(block[max(size - 4, 0) : size], "little")  # places for a search to begin, and their count
    if 4 * restarts + 4 > size:
        raise DataLoss("a block of its index is cut short")
    cursor, key = Cursor(block[: size - 4 * restarts - 4]), b""
    while cursor.position < len(cursor.data):
        shared, fresh, length = cursor.varint(), cursor.varint(), cursor.varint()
        if shared > len(key):
            raise DataLoss("a key in its index is garbled")
        key = key[:shared] + cursor.take(fresh)
        if len(key) > MAX_KEY_BYTES:
            raise ResourceExhausted(f"a name in its index is longer than the limit of {MAX_KEY_BYTES} bytes")
        yield key, cursor.take(length)
