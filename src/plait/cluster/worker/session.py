"""One client's work on one device. Its requests run in order, and its ids mean nothing to any other session.

A request that fails leaves its error in place of its results, and so does every request that uses those.
"""

import logging
import operator
import os
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

from plait.base.errors import Cancelled, Error, Internal, InvalidArgument, Unavailable, user_line
from plait.cluster.net import messages as m
from plait.cluster.net.channel import Channel
from plait.cluster.net.link import Link
from plait.cluster.worker.connection import Answer, Connection, Handlers, wait_until
from plait.cluster.worker.group import Group
from plait.cluster.worker.logs import log
from plait.cluster.worker.program import Program
from plait.core import scope
from plait.core.handler import Device
from plait.core.spec import Spec
from plait.core.value import Value

if TYPE_CHECKING:
    from plait.cluster.worker.server import Worker

T = TypeVar("T")

_MAX_REMEMBERED = 1024  # of unseen errors, and of cancelled tags


class Session:
    def __init__(self, worker: "Worker", connection: Connection, device: Device, name: str) -> None:
        self.worker, self.connection, self.device, self.name = worker, connection, device, name
        self.secret = os.urandom(16)
        self.table: dict[int, Any] = {}
        """By id: values, programs, groups, and the errors of those that could not be made."""
        self.changed = threading.Condition()
        self.arrivals: dict[tuple[bytes, int], Channel] = {}
        self.is_closed = False
        self._offers: dict[int, Value | Error] = {}
        self._unseen: dict[int | None, Error] = {}
        self._failed_ids: set[int] = set()
        self._sources: dict[str, Link] = {}
        shared = worker.shared
        self.handlers: Handlers = {
            m.Put: self._put,
            m.Define: lambda request: self._make(request.id, None, Program, device, request),
            m.Call: self._call,
            m.Free: self._free,
            m.Fetch: self._fetch,
            m.Sync: self._sync,
            m.Forget: lambda request: self._unseen.clear(),
            m.Ping: lambda request: None,
            m.Offer: self._offer,
            m.Receive: lambda request: self._make(request.id, request.origin, self._taken, request),
            m.Join: lambda request: self._make(request.id, None, Group, self, request),
            m.Share: lambda request: shared.create(device, request.name, self._sound(request.id)),
            m.Lookup: self._lookup,
            m.Unshare: lambda request: shared.delete(device, request.name),
            m.Read: lambda request: self._make(request.id, None, self._read, request),
            m.Write: self._write,
            m.Lock: lambda request: (shared.lock if request.is_wanted else shared.unlock)(self),
        }

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
        self.worker.shared.unlock(self)
        self._free(m.Free(list(self.table)))
        for link in self._sources.values():
            link.close()
        for arrival in self.arrivals.values():
            arrival.close()
        for held in (self._offers, self._unseen, self.handlers):
            held.clear()

    # Values and programs

    def _get(self, id: int, kind: type[T]) -> T:
        found = self.table.get(id)
        if type(found) is kind:
            return found
        if isinstance(found, Error):
            raise found.with_traceback(None)
        raise InvalidArgument(f"this client has no {kind.__name__} {id}")

    def _put(self, request: m.Put) -> None:
        self._make(request.id, None, self.device.from_numpy, request.array)

    def _make(self, id: int, origin: m.Origin | None, make: Callable[..., Any], *arguments: Any) -> None:
        self.connection.tag = origin.tag if origin else 0
        try:
            self.table[id] = make(*arguments)
        except Exception as error:
            self.table[id] = self._failed(error, origin, f"a request on {self.name}")
            self._failed_ids.add(id)
        self.connection.tag = 0

    def _call(self, request: m.Call) -> None:
        table, origin, meter = self.table, request.origin, self.worker.meter
        started = perf_counter() if meter else 0
        program = None
        try:
            program = self._get(request.program, Program)
            if len(request.outputs) != len(program.graph.outputs) or len(request.inputs) != len(program.graph.inputs):
                program = None
                raise InvalidArgument("the call does not have the graph's number of inputs and outputs")
            values = [self._get(id, Value) for id in request.inputs]
            if origin is not None:
                self.connection.tag = origin.tag
                scope.require_uncancelled()
            if request.group is None:
                results: Sequence[Any] = program.run(request, values)
            else:
                results = self._get(request.group, Group).call(program, values)
        except Exception as error:
            results = self._failed_results(request, program, error)
        table.update(zip(request.outputs, results, strict=True))
        self.connection.tag = 0
        if meter:
            meter.ran(perf_counter() - started)

    def _free(self, request: m.Free) -> None:
        self._failed_ids.difference_update(request.ids)
        for id in request.ids:
            self._offers.pop(id, None)
            if type(gone := self.table.pop(id, None)) is Group:
                gone.close()

    def _fetch(self, request: m.Fetch) -> Answer:
        if self._unseen:
            self._require_sound([request.id], request.thread)
        return Answer(self.device.to_numpy(self._sound(request.id)), info=self._holds_no_error())

    def _sync(self, request: m.Sync) -> Answer:
        self._require_sound(request.ids, request.thread)
        return Answer(info=self._holds_no_error())

    def _read(self, request: m.Read) -> Value:
        spec = Spec(map(operator.index, request.shape), request.dtype)
        return self.worker.shared.read(self.device, request.name, spec)

    def _write(self, request: m.Write) -> None:
        try:
            self.worker.shared.write(self.device, request.name, self._get(request.id, Value))
        except Error as error:
            self._failed(error, None, f"a write on {self.name}")

    def _lookup(self, request: m.Lookup) -> Answer:
        spec = self.worker.shared.find(self.device, request.name).spec
        return Answer(info=(spec.shape, spec.dtype.name))

    # Errors

    def _holds_no_error(self) -> bool:
        return not (self._failed_ids or self._unseen)

    def _failed_results(self, request: m.Call, program: Program | None, cause: Exception) -> list[Any]:
        if type(group := self.table.get(request.group)) is Group:  # type: ignore[arg-type]
            group.close()  # which releases the other members
        specs = [getattr(self.table.get(id), "spec", "?") for id in request.inputs[:8]]
        call = f"{program.graph.name if program else 'a call'}({', '.join(map(str, specs))}) on {self.name}"
        error = self._failed(cause, request.origin, call)
        results: list[Any] = [error] * len(request.outputs)
        for out, source in program.reusable.items() if program else ():  # a call that fails changes no variable
            results[out] = self.table.get(request.inputs[source], error)
        self._failed_ids.update(
            id for id, each in zip(request.outputs, results, strict=True) if isinstance(each, Error)
        )
        if request.group is not None or (program and program.reusable):  # no result need show that it failed
            self._remember(error, request.origin, even_if_cancelled=request.group is not None)
        return results

    def _failed(self, cause: Exception, origin: m.Origin | None, call: str) -> Error:
        """The error as the client should see it. It keeps no frame, and so no tensor, alive."""
        if isinstance(cause, Error) and vars(cause).get("session") is self.secret:  # that of an input
            return cause.with_traceback(None)
        if not isinstance(cause, Error | MemoryError):
            log("internal error", logging.ERROR, device=self.name)
            cause = Internal(f"{type(cause).__name__}: {cause}")
        found = self.connection.explained(cause)
        error = m.Failure.of(found).error()
        if found.reason is None or str(found).startswith(f"{user_line()}: "):  # no line of the client's is named yet
            error.at(call, origin.line if origin else "<unknown>")
        else:
            place = f" on {self.device.short_name}: "
            error.args = (str(error).replace(place, f" on {self.name}: ", 1),)
        vars(error)["session"] = self.secret
        self._remember(error, origin)
        if meter := self.worker.meter:
            meter.failed(type(error).__name__)
        return error

    def _remember(self, error: Error, origin: m.Origin | None, even_if_cancelled: bool = False) -> None:
        """Keep each thread's first error until the client has seen it."""
        if len(self._unseen) < _MAX_REMEMBERED and (even_if_cancelled or not isinstance(error, Cancelled)):
            self._unseen.setdefault(origin.thread if origin else None, error)

    def _sound(self, id: int) -> Value:
        try:
            return self._get(id, Value)
        except Error as error:
            raise self._seen(error) from None

    def _seen(self, error: Error) -> Error:
        for thread in [thread for thread, each in list(self._unseen.items()) if each is error]:
            self._unseen.pop(thread, None)
        return m.Failure.of(error).error()

    def _require_sound(self, ids: list[int], thread: int | None) -> None:
        for id in ids:
            self._sound(id)
        for owner, error in list(self._unseen.items()):
            if thread in (None, owner) or owner is None:
                raise self._seen(error)

    # Moves between workers

    def _offer(self, request: m.Offer) -> None:
        found: Value | Error
        try:
            found = self._sound(request.id)
        except Error as error:  # it counts as seen here, since the taker will report it
            found = error.with_traceback(None)
        with self.changed:
            self._offers[request.ticket] = found
            self.changed.notify_all()

    def _taken(self, request: m.Receive) -> Value:
        source = request.source
        link = self._sources.get(source.address)
        if link is None or link.failure or link.channel.is_hung_up():
            if link:
                link.close()
            link = self._sources[source.address] = self.dial(source)
        try:
            (array,) = link.ask(m.Take(0, source.secret, request.ticket)).arrays
        except Cancelled:
            link.close()
            raise
        return self.device.from_numpy(array)

    def dial(self, peer: m.Peer) -> Link:
        silence = self.connection.silence
        return Link(peer.name, peer.address, self.worker.key, silence, None, min(silence, m.CONNECT_SECONDS))

    # For the threads of other connections

    def take(self, ticket: int) -> Answer:
        with self.changed:
            wait_until(self.changed, lambda: ticket in self._offers or self.is_closed)
            found = self._offers.pop(ticket, None)
        if found is None:
            raise Unavailable(f"the client has left {self.name}")
        if isinstance(found, Error):
            raise found
        return Answer(self.device.to_numpy(found))

    def admit(self, key: bytes, rank: int, channel: Channel) -> None:
        with self.changed:
            for place in [place for place, each in self.arrivals.items() if each.is_hung_up()]:
                self.hang_up_on(self.arrivals.pop(place))
            if self.is_closed or (key, rank) in self.arrivals or len(self.arrivals) >= m.MAX_MEMBERS:
                raise Unavailable("the session takes no such member")
            self.arrivals[key, rank] = channel
            self.connection.peers.add(channel)  # it waits from now, however much work comes before the collective
            self.changed.notify_all()

    def hang_up_on(self, peer: Channel) -> None:
        self.connection.peers.discard(peer)
        peer.close()

    def cancel(self, tag: int) -> None:
        with self.changed:
            tags = self.connection.cancelled_tags
            tags.update({tag: None} if tag else {})
            if len(tags) > _MAX_REMEMBERED:
                del tags[next(iter(tags))]
