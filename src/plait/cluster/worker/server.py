"""Accepts connections, and gives each a thread."""

import logging
import os
import resource
import secrets
import select
import socket
import threading
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from plait.base.errors import Error, InvalidArgument, NotFound, ResourceExhausted, Unauthenticated, Unavailable
from plait.cluster.keys import Key
from plait.cluster.net import frames, transport
from plait.cluster.net import messages as m
from plait.cluster.worker.board import Board
from plait.cluster.worker.connection import Answer, Connection
from plait.cluster.worker.logs import log
from plait.cluster.worker.program import Program
from plait.cluster.worker.session import Session
from plait.cluster.worker.shared import SharedVariables
from plait.core import context
from plait.core.value import Value

if TYPE_CHECKING:
    from plait.cluster.worker.metrics import Meter

MAX_CONNECTIONS = 256
_WATCH_SECONDS = 0.05
_STOP_SECONDS = 5.0
_WANTED_FILES = 1 << 14


class Worker:
    def __init__(self, listener: socket.socket, key: Key | None) -> None:
        self.address = transport.address_of(listener)
        if self.address.port is not None and key is None:
            raise Unauthenticated("a worker on a TCP address needs the cluster's key, which `plait keygen` makes")
        self.key, self.shared = key, SharedVariables()
        self.meter: Meter | None = None
        self.is_stopping = False
        """Setting it, which a signal handler may do, ends `serve`."""
        self._listener, self._board, self._boot = listener, Board(), secrets.randbits(60)
        self._devices = {device.short_name: device for device in context.devices()}
        self._connections: dict[Connection, threading.Thread] = {}
        self._sessions: dict[bytes, Session] = {}
        self._handshakes = threading.Semaphore(MAX_CONNECTIONS)  # strangers cannot take the places of clients
        self._lock = threading.Lock()
        self._traffic = [0, 0]

    def serve(self) -> None:
        _allow_many_files()
        self._listener.setblocking(False)
        poll, watched = select.poll(), monotonic()
        poll.register(self._listener, select.POLLIN)
        log("ready", address=self.address, pid=os.getpid(), devices=list(self._devices))
        try:
            while not self.is_stopping:
                if poll.poll(1000 * _WATCH_SECONDS):
                    self._accept()
                if monotonic() - watched >= _WATCH_SECONDS:
                    watched = monotonic()
                    for connection in list(self._connections):
                        connection.watch()
        finally:
            self._stop()

    def _accept(self) -> None:
        if self._handshakes.acquire(timeout=_WATCH_SECONDS):
            try:
                threading.Thread(target=self._attend, args=self._listener.accept(), daemon=True).start()
            except (OSError, RuntimeError) as error:  # the client has gone already, or files or threads ran out
                self._handshakes.release()
                log("refused", logging.WARNING, reason=error)
                threading.Event().wait(_WATCH_SECONDS)

    def _stop(self) -> None:
        self._listener.close()
        if self.address.port is None:
            with suppress(FileNotFoundError):
                os.unlink(self.address.host)
        deadline, connections = monotonic() + _STOP_SECONDS, dict(self._connections)
        for connection in connections:
            connection.is_lost = True
            if channel := connection.channel:
                channel.hang_up()
        for thread in connections.values():
            thread.join(max(deadline - monotonic(), 0))
        log("stopped")

    def _attend(self, accepted: socket.socket, source: object) -> None:
        client = ":".join(map(str, source[:2])) if isinstance(source, tuple) else "local"
        try:
            channel = transport.accept(accepted, self.key)
        except (OSError, Error) as error:
            return log("refused", logging.WARNING, client=client, reason=error)
        finally:
            self._handshakes.release()
        connection = Connection(channel)
        connection.handlers = {m.Hello: partial(self._greet, connection, client)}
        self._connections[connection] = threading.current_thread()
        try:
            connection.serve()
        except (Error, MemoryError) as error:
            log("dropped", logging.WARNING, client=client, reason=error)
        except Exception:
            log("internal error", logging.ERROR, client=client)
        finally:
            for session in [each for each in list(self._sessions.values()) if each.connection is connection]:
                session.close()
                del self._sessions[session.secret]
                log("left", client=client, device=session.name)
            with self._lock:
                del self._connections[connection]
                self._traffic = [self._traffic[0] + channel.received_bytes, self._traffic[1] + channel.sent_bytes]
            if connection.channel:
                channel.close()

    def _greet(self, connection: Connection, client: str, hello: m.Hello) -> Answer:
        if hello.device is not None and hello.device not in self._devices:
            raise NotFound(f"{hello.name} is not among that worker's devices, {', '.join(self._devices)}")
        with self._lock:
            if sum(each.is_greeted for each in list(self._connections)) >= MAX_CONNECTIONS:
                raise ResourceExhausted(f"a worker takes {MAX_CONNECTIONS} connections, and {hello.name} has them")
            connection.silence, connection.is_greeted = hello.silence, True
        secret = b""
        if hello.device is None:
            connection.handlers = self._board.handlers | {
                m.Status: lambda request: Answer(info=self.usage()),
                m.Cancel: lambda request: self._session(request.secret).cancel(request.tag),
                m.Take: lambda request: self._session(request.secret).take(request.ticket),
                m.Attach: partial(self._attach, connection),
                m.Report: self._report,
            }
        else:
            session = Session(self, connection, self._devices[hello.device], hello.name)
            connection.handlers, secret = session.handlers, session.secret
            self._sessions[secret] = session
            log("joined", client=client, device=session.name)
        return Answer(info=m.Welcome(self._boot, os.getpid(), list(self._devices), frames.MEMORY_BYTES, secret))

    def _session(self, secret: bytes) -> Session:
        if (session := self._sessions.get(secret)) is None:
            raise Unavailable(f"the worker at {self.address} has no such session: it restarted, or the client left")
        return session

    def _attach(self, connection: Connection, request: m.Attach) -> None:
        if connection.channel is None:
            raise InvalidArgument("a connection can join only one group")
        self._session(request.secret).admit(request.key, request.rank, connection.channel)
        connection.channel, connection.handlers = None, {}

    def _report(self, request: m.Report) -> None:
        log("reported", logging.WARNING, kind=request.failure.kind, reason=request.failure.message)
        for connection in list(self._connections):
            connection.reported = request.failure.error()

    def usage(self) -> m.Usage:
        sessions = list(self._sessions.values())
        held = [each for session in sessions for each in list(session.table.values())]
        values = {each for each in (*held, *list(self.shared.values.values())) if type(each) is Value}
        with self._lock:
            channels = [channel for each in list(self._connections) if (channel := each.channel)]
            received, sent = self._traffic
        return m.Usage(
            clients=len(sessions),
            tensors=len(values),
            live_bytes=sum(int(value.spec.size * value.dtype.itemsize) for value in values),
            programs=sum(type(each) is Program for each in held),
            received_bytes=received + sum(channel.received_bytes for channel in channels),
            sent_bytes=sent + sum(channel.sent_bytes for channel in channels),
        )


def _allow_many_files() -> None:
    """A local connection takes four descriptors, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _WANTED_FILES) if hard > 0 else _WANTED_FILES, hard))
