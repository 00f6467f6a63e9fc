"""A client's session on one remote device. Requests are pipelined: only a read or a wait hears back."""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base.errors import Error, ResourceExhausted, Unavailable, user_line
from plait.cluster.net import frames
from plait.cluster.net import messages as m
from plait.cluster.net.link import Link
from plait.core import scope

if TYPE_CHECKING:
    from plait.cluster.remote.keeper import Keeper

BATCH = 64
MAX_IN_FLIGHT = 1024
_MARK_EVERY = 256
_FREES_PER_MESSAGE = 20_000


class Handle:
    """Something that a worker holds for as long as this lives."""

    __slots__ = ("__weakref__", "copies", "id", "stream")
    id: int
    stream: "Stream"
    copies: "dict[Stream, tuple[Handle, Any]] | None"


class _Claim(weakref.ref[Handle]):
    """When the handle dies, a builtin queues this. Python code there would swallow a Ctrl-C."""

    __slots__ = ("id",)
    id: int


def issuing_line() -> str:
    return m.text(scope.blamed() or user_line())


class Stream:
    def __init__(self, link: Link, ask_aside: Callable[[m.Question], Any], keeper: "Keeper") -> None:
        self.link, self.peer = link, m.Peer(link.name, link.address, link.welcome.secret)
        self.ask_aside, self.keeper = ask_aside, keeper
        self.ids = itertools.count(1)
        self.transfers: deque[tuple[int, Handle]] = deque()
        """What other workers must keep until this one has come so far."""
        self._claims: dict[int, _Claim] = {}
        self._dropped: deque[_Claim] = deque()
        self._drop = self._dropped.append
        self._issued = self._risky = self._confirmed = self._settled = self._marked = self._tended = 0
        self._marks: deque[tuple[int, list[m.Reply]]] = deque()
        self._tags: dict[Any, tuple[int, int]] = {}
        """For the cancellations of each scope, their tag and their last request. Ctrl-C cancels that of none."""
        self.failures = 0

    def new_handle(self) -> Handle:
        handle = Handle()
        claim = _Claim(handle, self._drop)
        handle.id = claim.id = id = next(self.ids)
        handle.stream, handle.copies, self._claims[id] = self, None, claim
        return handle

    def ids_of(self, handles: Sequence[Handle]) -> list[int]:
        ids = [handle.id for handle in handles if handle.stream is self]
        if len(ids) != len(handles):
            raise Unavailable(f"a tensor was lost with the worker that was {self.link.name} when it was made")
        return ids

    def origin(self, can_loop: bool = False) -> m.Origin:
        """For the next request."""
        tag, cancellations = 0, scope.current().cancellations
        if cancellations or can_loop:
            scope.require_uncancelled()
            tag = self._tags.get(cancellations, (0, 0))[0] or next(self.ids)
            self._tags[cancellations] = tag, self._issued + BATCH  # other threads' requests may come first
        return m.Origin(issuing_line(), threading.get_ident(), tag)

    # Sending

    def queue(self, request: m.Message, is_risky: bool = False) -> None:
        """A risky request is one that may fail by itself."""
        if self.link.failure:
            raise self.link.failure.error()
        self.link.outbox.append(request)
        self._issued += 1
        if is_risky:
            self._risky = self._issued

    def submit(self, request: m.Message) -> None:
        """Queue a small request, which goes with the next read, the next batch, or in a few milliseconds."""
        self.queue(request)
        if len(self.link.outbox) >= BATCH:
            self.flush()
        elif self.keeper.is_asleep:
            self.keeper.wake()

    def flush(self) -> None:
        """Send what is queued, and wait if the worker is too far behind."""
        link, marks = self.link, self._marks
        self._queue_frees()
        if self._issued - self._marked >= _MARK_EVERY:
            self._marked = self._issued
            marks.append((self._marked, link.send(m.Ping(0))))
        link.flush()
        if link.failure:
            raise link.failure.error()
        if self.keeper.is_asleep and link.has_work:
            self.keeper.wake()
        with suppress(IndexError):  # another thread took the mark
            while marks and (marks[0][1] or len(marks) >= MAX_IN_FLIGHT // _MARK_EVERY):
                self._interruptible(link.wait, marks[0][1].__len__)
                self._passed(marks.popleft()[0])

    def put(self, array: np.ndarray) -> Handle:
        """Nothing reads the array once this returns."""
        handle, link = self.new_handle(), self.link
        if array.nbytes <= frames.INLINE_BYTES:
            self.submit(m.Put(handle.id, array.copy()))
            return handle
        if array.nbytes > link.welcome.memory:
            raise ResourceExhausted(f"{array.nbytes:,} bytes do not fit in the memory of {link.name}")
        self.send_whole(m.Put(handle.id, np.ascontiguousarray(array)))
        return handle

    def send_whole(self, request: m.Message) -> None:
        """Return once it has left, so that no more bytes are in flight than the connection holds."""
        link = self.link
        self._queue_frees()
        self.queue(request, is_risky=True)
        self.flush()
        self._interruptible(link.wait, lambda: not link.outbox and link.channel.is_drained and not link.failure)

    def _queue_frees(self) -> None:
        dropped, claims = self._dropped, self._claims
        while dropped:
            ids: list[int] = []
            try:
                while dropped and len(ids) < _FREES_PER_MESSAGE:
                    ids.append(id := dropped.popleft().id)
                    del claims[id]
            except IndexError:  # another thread took the last
                pass
            self.link.outbox.append(m.Free(ids))

    # Hearing back

    def ask(self, question: m.Question) -> m.Reply:
        issued = self._issued
        if self._dropped:
            self._queue_frees()
        try:
            reply = self._interruptible(self.link.ask, question)
        except Error:
            self.failures += 1
            raise
        self._passed(issued)
        if reply.info is True:  # a fetch or a sync says so if the session holds no error
            self._settled = issued
        return reply

    def fetch(self, handle: Handle) -> np.ndarray:
        return self.ask(m.Fetch(0, self.ids_of((handle,))[0], threading.get_ident())).arrays[0]

    @property
    def is_settled(self) -> bool:
        """Whether every value is known to be sound."""
        return self._risky <= self._settled

    def settle(self, handles: Sequence[Handle]) -> None:
        ids = self.ids_of(handles)
        if not self.is_settled:
            self.ask(m.Sync(0, ids, threading.get_ident()))

    def wait(self) -> None:
        """Raise the first error that nobody has seen. The loss of the worker is raised once."""
        if (issued := self._issued) > self._confirmed:
            try:
                self.ask(m.Sync(0, [], None))
                self._confirmed = issued
            finally:
                if self.link.failure:
                    self._confirmed = issued
                    self.transfers.clear()

    def send(self, question: m.Question) -> list[m.Reply]:
        """For a caller that waits on several links at once."""
        self._queue_frees()
        return self.link.send(question)

    def _passed(self, issued: int) -> None:
        with suppress(IndexError):
            while self.transfers and self.transfers[0][0] <= issued:
                self.transfers.popleft()
        for cancellation, (_, last) in list(self._tags.items()) if self._tags else ():
            if last <= issued:
                self._tags.pop(cancellation, None)

    def hold_for_transfer(self, ticket: Handle) -> None:
        self.transfers.append((self._issued, ticket))

    # Cancelling

    def _interruptible(self, wait: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return wait(argument)
        except KeyboardInterrupt:  # as it would here, it stops a loop that may never end
            self._cancel(())
            raise

    def _cancel(self, cancellation: Any) -> None:
        if found := self._tags.pop(cancellation, None):
            self.cancel_tag(found[0])

    def cancel_tag(self, tag: int) -> None:
        def tell() -> None:
            with suppress(Error):  # a worker that cannot be told has failed in other ways
                self.ask_aside(m.Cancel(0, self.peer.secret, tag))

        self.failures += 1
        threading.Thread(target=tell, name="plait-cancel", daemon=True).start()

    def tend(self) -> bool:
        """Do what no caller is there to do. Says whether the stream is in use."""
        link = self.link
        for cancellation in list(self._tags):
            if any(each.cancelled for each in cancellation):
                self._cancel(cancellation)
        self._queue_frees()
        if link.failure:
            self.transfers.clear()
            link.outbox.clear()
        elif link.has_work and not link.waiters:
            link.waiters.append(None)  # a thread that comes now must know that its reply may be taken
            link.turn()
            link.waiters.pop()
        is_used, self._tended = self._issued > self._tended or not link.channel.is_drained, self._issued
        return is_used
