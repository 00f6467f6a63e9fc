"""Stopping work that has been issued."""

from typing import Self

from plait.core import scope

POLL_SECONDS = 0.05
"""How long a wait may sleep before it looks again for a cancellation, or for Ctrl-C on Windows."""


class Cancellation:
    """Covers the work that is issued in a `with` block, which several threads may enter.

    After `cancel()`, its queued ops, compiled loops, collectives and waits end with `Cancelled`, as do new ops there.
    """

    def __init__(self) -> None:
        self.cancelled = False

    def cancel(self) -> None:
        """Any thread may call this, any number of times."""
        self.cancelled = True

    def __enter__(self) -> Self:
        scope.push(cancellations=(*scope.current().cancellations, self))
        return self

    def __exit__(self, *error: object) -> None:
        scope.pop()
