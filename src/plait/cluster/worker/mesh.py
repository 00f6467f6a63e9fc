"""One member's connections to every other member of a group, over which they swap arrays."""

import functools
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from plait.base.errors import DeadlineExceeded, InvalidArgument, Unavailable
from plait.cluster.net import channel
from plait.cluster.net import messages as m
from plait.cluster.net.channel import Channel
from plait.cluster.net.spinning import Spinner
from plait.cluster.worker.connection import wait_until
from plait.core import scope

if TYPE_CHECKING:
    from plait.cluster.worker.session import Session

_NAP_SECONDS = 0.05

Arrays = Sequence[np.ndarray]


class Mesh:
    def __init__(self, session: "Session", request: m.Join) -> None:
        self._session, self._key, self._rank, self._members = session, request.key, request.rank, request.members
        self.channels: dict[int, Channel] = {}
        self._spinner, self._is_closed = Spinner(), False

    def connect(self) -> None:
        """Each member dials those before it, nearest first, so that they do not all come to one at once."""
        if self._is_closed:
            raise Unavailable("an earlier collective of this group failed")
        if len(self.channels) < len(self._members) - 1:
            for rank in reversed(range(self._rank)):
                self._add(rank, self._session.dial(peer := self._members[rank]).release())
                self.channels[rank].post([m.Attach(peer.secret, self._key, self._rank)])
                self.channels[rank].push()
            for rank in range(self._rank + 1, len(self._members)):
                self._add(rank, self._arrival(rank))

    def _add(self, rank: int, peer: Channel) -> None:
        self.channels[rank] = peer
        self._session.connection.peers.add(peer)

    def _arrival(self, rank: int) -> Channel:
        session = self._session
        with session.changed:
            has_come = functools.partial(session.arrivals.__contains__, (self._key, rank))
            if not wait_until(session.changed, has_come, m.COLLECTIVE_SECONDS):
                raise DeadlineExceeded(f"{self._members[rank].name} did not join within {m.COLLECTIVE_SECONDS:g} s")
            return session.arrivals.pop((self._key, rank))

    def close(self) -> None:
        self._is_closed = True
        while self.channels:
            self._session.hang_up_on(self.channels.popitem()[1])

    def swap(self, outgoing: Sequence[Arrays], expected: Sequence[Arrays], label: int) -> list[Arrays]:
        """Give each member its arrays, in one frame, and take that member's, which must be like the `expected`."""
        incoming, started = list(outgoing), monotonic()
        sending, awaited, pending = self.channels.copy(), self.channels.copy(), self.channels
        for rank, each in pending.items():
            each.post([m.Parts(label, outgoing[rank])])  # type: ignore[arg-type]
        while True:
            for rank, each in pending.items():
                try:
                    if rank in sending and each.push():
                        del sending[rank]
                    if rank not in awaited:
                        if rank in sending and each.is_hung_up():
                            raise Unavailable("the connection is closed")
                    elif (batch := each.receive()) is not None:
                        incoming[rank] = self._parts_in(batch, rank, expected[rank], label)
                        del awaited[rank]
                except Unavailable as error:
                    raise Unavailable(f"{self._members[rank].name} has left the collective: {error}") from None
            if not (pending := sending | awaited):
                return incoming
            self._require_progress(pending, started)
            channel.wait(awaited.values(), _NAP_SECONDS, sending.values(), self._spinner)

    def meet(self, label: int) -> None:
        """Return when every member has come this far in the same collective."""
        nothing = [()] * len(self._members)
        self.swap(nothing, nothing, label)

    def _parts_in(self, batch: list[m.Message], rank: int, expected: Arrays, label: int) -> Arrays:
        """Compiled code will read them, and it checks nothing."""
        parts = batch[0] if len(batch) == 1 else None
        if type(parts) is not m.Parts or parts.label != label or len(parts.arrays) != len(expected):
            raise self.unlike(rank)
        for array, like in zip(parts.arrays, expected, strict=True):
            if array.shape != like.shape or array.dtype != like.dtype:
                raise self.unlike(rank)
        return parts.arrays

    def unlike(self, rank: int) -> InvalidArgument:
        return InvalidArgument(f"the members' parts must be alike, but those of {self._members[rank].name} differ")

    def _require_progress(self, pending: dict[int, Channel], started: float) -> None:
        scope.require_uncancelled()
        now, silence = monotonic(), self._session.connection.silence
        for rank, each in pending.items():
            name = self._members[rank].name
            if now - max(each.heard, started) > silence:
                raise DeadlineExceeded(f"{name} has been silent in a collective for {silence:g} s")
            if now - started > m.COLLECTIVE_SECONDS:
                raise DeadlineExceeded(f"{name} is {m.COLLECTIVE_SECONDS:g} s late for a collective")
