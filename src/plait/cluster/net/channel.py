"""Frames over one socket. Nothing here blocks but `wait`, so one thread can drive many channels both ways at once."""

import select
import socket
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, NoReturn

from plait.base.errors import InvalidArgument, Unavailable
from plait.cluster.net import frames, ring
from plait.cluster.net.frames import LENGTH
from plait.cluster.net.messages import Message
from plait.cluster.net.ring import Ring
from plait.cluster.net.spinning import Spinner
from plait.cluster.net.tls import Tls

CHUNK_BYTES = 1 << 24
_READ_BYTES = 1 << 16
_HUNG_UP = select.POLLHUP | select.POLLERR | select.POLLNVAL | getattr(select, "POLLRDHUP", 0)
_SLOT_IS_FULL = b"\1"


class Channel:
    """A lost connection raises `Unavailable`, and bad bytes `InvalidArgument`. After either, only `close` works."""

    def __init__(
        self, connection: socket.socket, tls: Tls | None = None, outward: Ring | None = None, inward: Ring | None = None
    ) -> None:
        connection.setblocking(False)
        self._socket, self._fd, self.outward, self.inward = connection, connection.fileno(), outward, inward
        self._wire = tls or connection
        self._lock = threading.Lock()  # two threads inside one TLS session crash the interpreter
        self._encoder = frames.Encoder()
        self._unsent: deque[tuple[bytes | memoryview, Ring | None]] = deque()
        self._unbeaten = b""
        """The rest of a heartbeat that found the socket full. It goes before anything else."""
        self._unread = bytearray()
        self._frames = self._read_frames()
        self._awaited = self._fd, select.POLLOUT
        self._is_filling = self.is_closed = False
        self.heard = monotonic()
        """When the other side last gave or took some bytes."""
        self.sent_bytes = self.received_bytes = 0

    @property
    def is_drained(self) -> bool:
        return not self._unsent

    @property
    def is_inside_frame(self) -> bool:
        return self._is_filling or bool(self._unread)

    def post(self, batch: Sequence[Message]) -> None:
        """Queue messages for `push`. Their large arrays must not change until the channel is drained."""
        with self._lock:
            if self._unbeaten:
                self._unsent.append((self._unbeaten, None))
                self._unbeaten = b""
            for header, bodies in self._encoder.frames(batch):
                self._unsent.append((header, None))
                for body in bodies:
                    self._unsent.append((body, self.outward if len(body) >= ring.LEAST_BYTES else None))

    def push(self) -> bool:
        """Send what can be sent now, and say whether that was everything."""
        unsent = self._unsent
        with self._lock:
            while unsent:
                data, through = unsent[0]
                count = self._send(data) if through is None else through.write(memoryview(data))
                if not count:
                    self._awaited = (self._fd, select.POLLOUT) if through is None else (through.emptied, select.POLLIN)
                    return False
                if count == len(data):
                    unsent.popleft()
                else:
                    unsent[0] = memoryview(data)[count:], through
                if through is not None:
                    unsent.appendleft((_SLOT_IS_FULL, None))
                self.sent_bytes += count
                self.heard = monotonic()
        return True

    def beat(self) -> None:
        """Show that this side is alive. Any thread may call it; a fault is left for the channel's owner to find."""
        with self._lock, suppress(Unavailable):
            if not self._unsent and not self.is_closed:
                data = self._unbeaten or frames.HEARTBEAT
                self._unbeaten = data[self._send(data) :]

    def receive(self) -> list[Any] | None:
        """The messages of the next frame, or None if it has not all come."""
        with self._lock:
            return _closed() if self.is_closed else next(self._frames)

    def is_hung_up(self) -> bool:
        poll = select.poll()
        poll.register(self._fd, _HUNG_UP)
        return self.is_closed or bool(poll.poll(0))

    def hang_up(self) -> None:
        """Make the owner's next step fail. Any thread may call it."""
        with self._lock, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            self._socket.close()
            self._unsent.clear()
            for each in filter(None, (self.outward, self.inward)):
                each.close()
            self.outward = self.inward = None
            self._frames = iter(())

    def _send(self, data: bytes | memoryview) -> int:
        try:
            return self._wire.send(data if len(data) <= CHUNK_BYTES else data[:CHUNK_BYTES])
        except BlockingIOError:
            return 0
        except OSError as error:
            raise Unavailable(f"the connection is lost ({error})") from None

    def _read(self, place: memoryview) -> int:
        try:
            count = self._wire.recv_into(place)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise Unavailable(f"the connection is lost ({error})") from None
        self.heard = monotonic()
        self.received_bytes += count
        return count or _closed()

    def _read_frames(self) -> Iterator[list[Any] | None]:
        unread, decoder, scratch = self._unread, frames.Decoder(), memoryview(bytearray(_READ_BYTES))
        whole: list[Any] = []
        while True:
            size = LENGTH.unpack_from(unread)[0] if len(unread) >= LENGTH.size else 0
            if size > frames.MAX_HEADER_BYTES:
                raise InvalidArgument(f"a frame's header may have {frames.MAX_HEADER_BYTES:,} bytes, not {size:,}")
            if len(unread) < (end := LENGTH.size + size):
                if count := self._read(scratch):
                    unread += scratch[:count]
                else:
                    yield None
                continue
            header = unread[LENGTH.size : end]
            del unread[:end]
            if size:
                whole += decoder.start(header)
                self._is_filling = True
                while whole[1]:
                    yield from self._fill(whole[1].pop(0), scratch)
                self._is_filling = False
                decoder.finish()
                del whole[1]
                yield whole.pop()  # a name for it here would keep its arrays alive until the next frame

    def _fill(self, place: memoryview, scratch: memoryview) -> Iterator[None]:
        unread, through = self._unread, self.inward if len(place) >= ring.LEAST_BYTES else None
        while place:
            if through is None and unread:
                count = min(len(unread), len(place))
                place[:count] = unread[:count]
                del unread[:count]
            elif through is None:
                count = self._read(place[:CHUNK_BYTES])
            else:
                unread += b"" if unread else scratch[: self._read(scratch)]
                count = through.read(place) if unread else 0
                self.received_bytes += count
                del unread[:1]
            place = place[count:]
            if not count:
                yield None


def _closed() -> NoReturn:
    raise Unavailable("the connection is closed")


def wait(
    reading: Iterable[Channel], seconds: float, writing: Iterable[Channel] = (), spinner: Spinner | None = None
) -> None:
    """Sleep until one of the channels can go on with what it has to send or, for those `reading`, has input."""
    events: dict[int, int] = {}
    for channels, wanted in ((writing, _HUNG_UP), (reading, select.POLLIN)):
        for channel in channels:
            events[channel._fd] = wanted
            if channel._unsent:
                fd, event = channel._awaited
                events[fd] = events.get(fd, 0) | event
    poll = select.poll()
    for fd, event in events.items():
        poll.register(fd, event)
    if not (spinner and spinner.finds(poll.poll)):
        poll.poll(1000 * seconds)
