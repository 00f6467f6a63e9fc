"""Runs the members' shares at the same time, each on a thread, and lets them meet at collectives."""

import contextvars
import functools
import threading
import time
from collections.abc import Callable, Sequence

from plait.base.errors import Cancelled, DeadlineExceeded, InvalidArgument
from plait.core import context, scope
from plait.core.cancellation import POLL_SECONDS, Cancellation
from plait.core.graph import Graph
from plait.core.handler import Device, Values
from plait.core.value import Value
from plait.parallel.share import Share

DEADLINE_SECONDS = 300


class Meeting:
    """One run of one graph. The caller's thread is the first member's."""

    def __init__(self, members: Sequence[Device]) -> None:
        self.members = members
        self.offers: list[Sequence[Value] | None] = [None] * len(members)
        """Each member's parts for the next collective."""
        self.outcomes: list[Values | BaseException | None] = [None] * len(members)
        self.changed, self.failure = threading.Condition(), Cancellation()

    def run(self, graphs: Sequence[Graph], inputs: Sequence[Sequence[Value]]) -> list[Values]:
        for rank in range(1, len(self.members)):
            work = functools.partial(self._work, rank, graphs[rank], inputs[rank])
            context.context().threads.lend(functools.partial(contextvars.copy_context().run, work))
        try:
            self._work(0, graphs[0], inputs[0])()
            with self.changed:
                while any(outcome is None for outcome in self.outcomes):
                    self.changed.wait(POLL_SECONDS)
        except BaseException:
            self.failure.cancel()
            raise
        outcomes, self.outcomes = self.outcomes, []
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            raise min(errors, key=lambda error: (isinstance(error, Exception), isinstance(error, Cancelled)))
        return outcomes  # type: ignore[return-value]

    def _work(self, rank: int, graph: Graph, inputs: Sequence[Value]) -> Callable[[], None]:
        """Gives the function that reports the outcome."""
        active, share = scope.current(), Share(rank, len(self.members), functools.partial(self._exchange, rank))
        sharing = [n for n, member in enumerate(self.members) if _uses_our_cores(member)] or [rank]
        slot, count = sharing.index(rank) if rank in sharing else 0, len(sharing)
        cores = active.cores[0] * count + slot, active.cores[1] * count
        try:
            with scope.changed(cores=cores, cancellations=(*active.cancellations, self.failure)):
                return functools.partial(self._report, rank, share.run(self.members[rank], graph, inputs))
        except BaseException as error:
            self.failure.cancel()
            return functools.partial(self._report, rank, error)

    def _report(self, rank: int, outcome: Values | BaseException) -> None:
        with self.changed:
            if self.outcomes:
                self.outcomes[rank] = outcome
            self.changed.notify_all()

    def _exchange(self, rank: int, parts: Sequence[Value]) -> list[Sequence[Value]]:
        deadline, size = time.monotonic() + DEADLINE_SECONDS, len(self.members)
        with self.changed:
            offers = self.offers
            offers[rank] = parts
            if None not in offers:
                self.offers = [None] * size
                self.changed.notify_all()
            while late := [n for n, offer in enumerate(offers) if offer is None]:
                scope.require_uncancelled()
                if gone := [n for n in late if self.outcomes[n] is not None]:
                    raise InvalidArgument(f"member {rank} reached a collective, but member {gone[0]} ended without it")
                if time.monotonic() > deadline:
                    raise DeadlineExceeded(
                        f"{self.members[late[0]]} took over {DEADLINE_SECONDS} s to reach a collective"
                    )
                self.changed.wait(POLL_SECONDS)
        return offers  # type: ignore[return-value]


def _uses_our_cores(member: Device) -> bool:
    return member.wraps or not member.priority
