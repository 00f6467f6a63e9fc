"""The asking side of a connection, for any number of threads.

Whoever waits does the reading, so a reply reaches its thread with no hand-over.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any
from weakref import WeakSet

import msgspec

from plait.base.errors import DeadlineExceeded, Error, FailedPrecondition, Unavailable
from plait.base.forking import after_fork
from plait.cluster.keys import Key
from plait.cluster.net import channel, messages, transport
from plait.cluster.net.interrupts import Interrupts
from plait.cluster.net.messages import Failure, Hello, Message, Question, Reply, Welcome
from plait.cluster.net.spinning import Spinner
from plait.cluster.net.transport import Address
from plait.core import scope

_NAP_SECONDS = 0.02
_SHARED_NAP_SECONDS = 0.001  # another thread may take the reply for which this one sleeps

_open: WeakSet["Link"] = WeakSet()


class Link:
    """Once it has failed, it raises the same error for ever."""

    def __init__(
        self,
        name: str,
        address: str,
        key: Key | None,
        silence: float,
        device: str | None = None,
        seconds: float = messages.CONNECT_SECONDS,
    ) -> None:
        self.name, self.address, self.silence = name, address, silence
        deadline = monotonic() + seconds
        try:
            self.channel = transport.dial(Address.parse(address), key, seconds)
        except Error as error:
            raise type(error)(f"cannot connect to {name} at {address}: {error}") from None
        self.outbox: deque[Message] = deque()
        self.failure: Failure | None = None
        self.waiters: list[None] = []
        self._spinner = Spinner()
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._slots: dict[int, list[Reply]] = {}
        _open.add(self)
        try:
            self.silence = max(deadline - monotonic(), 0.1)
            self.welcome = msgspec.convert(self.ask(Hello(0, device, name, silence)).info, Welcome)
        except BaseException:
            self.close()
            raise
        self.silence = silence

    @property
    def has_work(self) -> bool:
        return bool(self.outbox or self._slots or not self.channel.is_drained) and not self.failure

    def send(self, question: Question) -> list[Reply]:
        """Queue a question. Its reply will appear in the list."""
        question.number = next(self._numbers)
        slot = self._slots[question.number] = []
        self.outbox.append(question)
        return slot

    def ask(self, question: Question) -> Reply:
        slot = self.send(question)
        self.wait(slot.__len__)
        if slot[0].failure:
            raise slot[0].failure.error()
        return slot[0]

    def wait(self, is_done: Callable[[], Any]) -> None:
        drive((self,), is_done, monotonic(), self._spinner)
        if self.failure and not is_done():
            raise self.failure.error()

    def flush(self) -> None:
        """Start the queued messages on their way."""
        with Interrupts():
            self.turn()

    def turn(self, listens: bool = True) -> None:
        """Do all that needs no waiting."""
        with self._lock:
            if self.failure:
                return self.outbox.clear()
            try:
                if outbox := self.outbox:
                    self.channel.post([outbox.popleft() for _ in range(len(outbox))])
                is_drained = self.channel.push()
                while listens and (self._slots or not is_drained) and (replies := self.channel.receive()) is not None:
                    for reply in replies:
                        self._slots.pop(reply.number).append(reply)
            except BaseException as error:  # whatever it was, a frame may be cut short
                self._fail(Unavailable(f"{self.name} at {self.address} is unavailable: {str(error) or repr(error)}"))
                if not isinstance(error, Error | KeyError | AttributeError):
                    raise

    def close(self, error: Error | None = None) -> None:
        with self._lock:
            self._fail(error or Unavailable(f"the connection to {self.name} was closed"))

    def _fail(self, error: Error) -> None:
        self.failure = self.failure or Failure.of(error)
        self.outbox.clear()
        self._slots.clear()
        self.channel.close()

    def release(self) -> channel.Channel:
        """Give up the channel to another owner."""
        _open.discard(self)
        return self.channel


def drive(links: Sequence[Link], is_done: Callable[[], Any], started: float, spinner: Spinner | None = None) -> None:
    """Return when `is_done`, or when a link has failed, as it does when its worker is silent too long after `started`.

    Only the last link's replies wake this thread. Workers answer at about one time, and each wake-up slows them.
    """
    *others, last = [link.channel for link in links]
    with Interrupts() as interrupts:
        for link in links:
            link.waiters.append(None)
        try:
            for link in links:
                link.turn(listens=False)
            while not is_done():
                nap = _NAP_SECONDS
                for link in links:
                    if link.failure:
                        return
                    if len(link.waiters) > 1:
                        nap = _SHARED_NAP_SECONDS
                interrupts.deliver()
                channel.wait((last,), nap, others, spinner)
                now = monotonic()
                for link in links:
                    link.turn()
                if is_done():
                    return
                scope.require_uncancelled()
                for link in links:
                    if now - max(link.channel.heard, started) > link.silence:
                        silence = f"{link.name} at {link.address} has been silent for {link.silence:.3g} s"
                        link.close(DeadlineExceeded(silence))
        finally:
            for link in links:
                link.waiters.pop()


def _disown() -> None:
    for link in list(_open):
        link._lock, link.channel._lock = threading.Lock(), threading.Lock()
        link.close(FailedPrecondition(f"the connection to {link.name} belongs to the process that forked this one"))


after_fork(_disown)
