"""TLS over a socket, through buffers in memory.

Given the socket itself, OpenSSL makes a system call to write each 16 KiB record and two to read it. This makes one
for many records.
"""

import socket
import ssl
from contextlib import suppress
from time import monotonic
from typing import Any

_BATCH_BYTES = 1 << 18


class Tls:
    """`send` and `recv_into` act as the socket's own do, and so block only if those would."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext) -> None:
        self._socket, self._incoming, self._outgoing = connection, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, context.protocol == ssl.PROTOCOL_TLS_SERVER)
        self._scratch = memoryview(bytearray(1 << 12))
        self._sealed: bytes | memoryview = b""
        self._sealed_count = 0

    def shake_hands(self, deadline: float) -> None:
        while (left := deadline - monotonic()) > 0:
            self._socket.settimeout(left)
            try:
                self._session.do_handshake()
                return self._socket.sendall(self._outgoing.read())
            except ssl.SSLWantReadError:
                self._socket.sendall(self._outgoing.read())
                if not self._fetch():
                    raise ConnectionAbortedError("it closed the connection") from None
            except ssl.SSLError:
                with suppress(OSError):
                    self._socket.sendall(self._outgoing.read())  # the alert that says why
                raise
        raise TimeoutError("timed out")

    def send(self, data: bytes | memoryview) -> int:
        """Bytes count as sent once all their records are. Until then, each call must be given the same ones."""
        if not self._sealed:
            self._sealed_count = self._session.write(data[:_BATCH_BYTES])
            self._sealed = self._outgoing.read()
        while (count := self._socket.send(self._sealed)) < len(self._sealed):
            self._sealed = memoryview(self._sealed)[count:]
        self._sealed = b""
        return self._sealed_count

    def recv_into(self, place: memoryview) -> int:
        read: Any = self._session.read  # given a buffer, it returns a count, which its stub does not say
        incoming, size = self._incoming, len(place)
        if not incoming.pending and not self._session.pending() and not self._fetch():
            return 0
        filled = 0
        while True:
            try:
                while count := read(size - filled, place[filled:]):
                    filled += count
                    if filled == size or not incoming.pending:
                        break
                return filled
            except ssl.SSLWantReadError:  # the last record has not all come
                if filled or not self._fetch():
                    return filled

    def _fetch(self) -> int:
        count = self._socket.recv_into(scratch := self._scratch)
        self._incoming.write(scratch[:count])
        if count == len(scratch) < _BATCH_BYTES:  # it starts small, so that a stranger or an idle client costs little
            self._scratch = memoryview(bytearray(2 * count))
        return count
