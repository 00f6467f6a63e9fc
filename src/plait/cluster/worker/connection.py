"""One client's connection. Its thread reads each request and serves it, with no hand-over between the two."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from plait.base.errors import Cancelled, DeadlineExceeded, Error, InvalidArgument, ResourceExhausted, Unavailable
from plait.cluster.net import channel, messages
from plait.cluster.net.channel import Channel
from plait.cluster.net.messages import Failure, Message, Question, Reply
from plait.cluster.net.spinning import Spinner
from plait.core import scope

_NAP_SECONDS = 0.05
_IDLE_SECONDS = 1.0


class Answer:
    """What a handler gives for a question."""

    def __init__(self, *arrays: np.ndarray, info: Any = None) -> None:
        self.arrays, self.info = arrays, info


Handlers = dict[type[Message], Callable[[Any], Answer | None]]


class Connection:
    """It stands in its thread's scope as the cancellation, so every wait and compiled loop there looks at it."""

    def __init__(self, accepted: Channel) -> None:
        self.channel: Channel | None = accepted
        """None once it has been handed to a group."""
        self.silence = messages.CONNECT_SECONDS
        self.handlers: Handlers = {}
        self.is_busy = self.is_lost = self.is_greeted = False
        self.reported: Error | None = None
        self.tag = 0
        self.cancelled_tags: dict[int, None] = {}
        self.peers: set[Channel] = set()
        """The other channels on which someone waits while this connection is busy."""
        self._beaten, self._spinner = monotonic(), Spinner()

    @property
    def cancelled(self) -> bool:
        return self.is_lost or self.reported is not None or self.tag in self.cancelled_tags

    def serve(self) -> None:
        """Return when the client has gone. Raise if it broke the protocol."""
        with scope.changed(cancellations=(self,)):
            while (own := self.channel) and not self.is_lost:
                try:
                    batch = own.receive()
                except Unavailable:
                    if own.is_inside_frame:
                        raise
                    return
                if batch is None:
                    if own.is_inside_frame or not self.is_greeted:
                        self._require_heard(own, "stopped in the middle of a request")
                    channel.wait((own,), min(_IDLE_SECONDS, self.silence / 2), (), self._spinner)
                    continue
                self.is_busy, self.reported = True, None
                batch.reverse()
                while batch and not self.is_lost:
                    self._handle(own, batch.pop())  # so that nothing here keeps a served array alive
                self.is_busy = False

    def _handle(self, own: Channel, request: Message) -> None:
        handler = self.handlers.get(type(request))
        if handler is None:
            raise InvalidArgument(f"{type(request).__name__} is out of place")
        if not isinstance(request, Question):
            handler(request)
            return
        try:
            answer = handler(request)
            own.post([Reply(request.number, None, answer.arrays, answer.info) if answer else Reply(request.number)])
        except (Error, MemoryError) as error:
            own.post([Reply(request.number, Failure.of(self.explained(error)))])
        own.heard = monotonic()
        while not own.push():
            self._require_heard(own, "does not read its replies")
            if own.is_hung_up():
                raise Unavailable("it left before its reply was sent")
            channel.wait((), _NAP_SECONDS, (own,), self._spinner)

    def _require_heard(self, own: Channel, complaint: str) -> None:
        if monotonic() - own.heard > self.silence:
            raise DeadlineExceeded(f"it {complaint}")

    def explained(self, error: Error | MemoryError) -> Error:
        if isinstance(error, Cancelled) and self.reported:
            return self.reported
        return error if isinstance(error, Error) else ResourceExhausted(str(error) or "there is no memory left")

    def watch(self) -> None:
        """For another thread: notice a client that left during a request, and tell those who wait that we live."""
        if (own := self.channel) and (self.is_busy or own.is_inside_frame):
            self.is_lost |= own.is_hung_up()
            if monotonic() - self._beaten > self.silence / 5:
                self._beaten = monotonic()
                for each in (own, *self.peers.copy()):
                    each.beat()


def wait_until(changed: threading.Condition, is_done: Callable[[], Any], seconds: float = messages.MAX_SECONDS) -> bool:
    """Like `changed.wait_for`, but it ends in `Cancelled` when the request does."""
    deadline = monotonic() + seconds
    while not is_done():
        scope.require_uncancelled()
        if (left := deadline - monotonic()) <= 0:
            return False
        changed.wait(min(left, _NAP_SECONDS))
    return True
