"""Opens connections: an owner-only Unix socket within a machine, mutual TLS between machines."""

import errno
import os
import socket
import ssl
import stat
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import monotonic

from plait.base.errors import AlreadyExists, FailedPrecondition, InvalidArgument, Unauthenticated, Unavailable
from plait.cluster.keys import Key
from plait.cluster.net import messages, ring
from plait.cluster.net.channel import Channel
from plait.cluster.net.tls import Tls
from plait.formats import graph_encoding

_MAGIC = b"PLAIT\0"
GREETING = _MAGIC + bytes([messages.VERSION, graph_encoding.VERSION])
"""Each side starts with this. It never changes its form, so that any two versions can tell that they differ."""


@dataclass(frozen=True)
class Address:
    """`HOST:PORT`, `[IPV6]:PORT` or `unix:PATH`."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, text: object) -> "Address":
        if isinstance(text, str) and text.isprintable() and len(text) <= 300:
            if text.startswith("unix:") and (path := text.removeprefix("unix:")):
                return cls(path, None)
            host, _, port = text.rpartition(":")
            bare = host[1:-1] if host.startswith("[") and host.endswith("]") else host if ":" not in host else ""
            if bare and not set(bare) & set(" /[]") and port.isascii() and port.isdigit() and int(port) < 1 << 16:
                return cls(bare, int(port))
        raise InvalidArgument(f"{text!r:.300} is not an address such as 'host:7000', '[::1]:7000' or 'unix:PATH'")

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def listen(address: Address) -> socket.socket:
    try:
        if address.port is not None:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            return socket.create_server((address.host, address.port), family=family, backlog=messages.MAX_MEMBERS)
        _remove_if_stale(address.host)
        with ExitStack() as undo:
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address.host)
            os.chmod(address.host, 0o600)  # nobody can connect until it listens
            listener.listen(messages.MAX_MEMBERS)
            undo.pop_all()
        return listener
    except (OSError, UnicodeError) as error:
        kind = AlreadyExists if getattr(error, "errno", None) == errno.EADDRINUSE else InvalidArgument
        raise kind(f"cannot listen on {address}: {error}") from None


def address_of(listener: socket.socket) -> Address:
    name = listener.getsockname()
    return Address(name, None) if listener.family == socket.AF_UNIX else Address(*name[:2])


def _remove_if_stale(path: str) -> None:
    """A worker that was killed leaves its socket behind."""
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def dial(address: Address, key: Key | None, seconds: float) -> Channel:
    deadline = monotonic() + seconds
    if address.port is not None and key is None:
        raise Unauthenticated("a TCP address needs the cluster's key, which `plait keygen` makes")
    try:
        with ExitStack() as undo:
            if address.port is None:
                connection = undo.enter_context(socket.socket(socket.AF_UNIX))
                connection.settimeout(seconds)
                connection.connect(address.host)
                tls = None
            else:
                assert key is not None
                connection = undo.enter_context(socket.create_connection((address.host, address.port), seconds))
                tls = _secured(connection, key.client, deadline)
            (tls or connection).send(GREETING)
            descriptors = _read_greeting(connection, tls, deadline, undo)
            rings = ring.attach(descriptors) if descriptors else ()
            undo.pop_all()
    except ssl.SSLError as error:
        if isinstance(error, ssl.SSLCertVerificationError) or "ALERT" in (error.reason or ""):
            raise Unauthenticated(f"its key is not this one ({error.reason})") from None
        raise Unavailable(f"it does not answer as a worker does ({error.reason})") from None
    except (OSError, UnicodeError) as error:
        raise (Unauthenticated if isinstance(error, PermissionError) else Unavailable)(str(error)) from None
    return Channel(connection, tls, *rings)


def accept(connection: socket.socket, key: Key | None) -> Channel:
    """The worker's side of `dial`. It raises `OSError` or an `Error` for a stranger."""
    deadline = monotonic() + messages.CONNECT_SECONDS
    with ExitStack() as undo:
        undo.enter_context(connection).settimeout(messages.CONNECT_SECONDS)
        descriptors = ring.create() if connection.family == socket.AF_UNIX and ring.IS_SUPPORTED else []
        for descriptor in descriptors:
            undo.callback(os.close, descriptor)
        tls = None
        if connection.family != socket.AF_UNIX:
            assert key is not None
            tls = _secured(connection, key.server, deadline)
        if descriptors:
            socket.send_fds(connection, [GREETING], descriptors)
        else:
            (tls or connection).send(GREETING)
        if _read_greeting(connection, tls, deadline, undo):
            raise InvalidArgument("a client sent descriptors")
        rings = ring.attach(descriptors)[::-1] if descriptors else ()
        undo.pop_all()
    return Channel(connection, tls, *rings)


def _secured(connection: socket.socket, context: ssl.SSLContext, deadline: float) -> Tls:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # finds a vanished peer while nobody speaks
    for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    tls = Tls(connection, context)
    tls.shake_hands(deadline)
    return tls


def _read_greeting(connection: socket.socket, tls: Tls | None, deadline: float, undo: ExitStack) -> list[int]:
    """Gives the descriptors that came with it."""
    greeting = b""
    descriptors: list[int] = []
    while missing := len(GREETING) - len(greeting):
        connection.settimeout(max(deadline - monotonic(), 0.001))
        if tls:
            place = memoryview(bytearray(missing))
            data, received = bytes(place[: tls.recv_into(place)]), list[int]()
        else:
            data, received = socket.recv_fds(connection, missing, 3)[:2]
        for descriptor in received:
            os.set_inheritable(descriptor, False)
            undo.callback(os.close, descriptor)
        if not data:
            raise Unavailable("it closed the connection")
        greeting, descriptors = greeting + data, descriptors + received
    if not greeting.startswith(_MAGIC):
        raise Unavailable("it does not speak Plait's protocol")
    if greeting != GREETING:
        theirs, ours = (".".join(map(str, each[len(_MAGIC) :])) for each in (greeting, GREETING))
        raise FailedPrecondition(f"it speaks version {theirs} of the protocol, and this Plait speaks {ours}")
    return descriptors
