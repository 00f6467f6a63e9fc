"""Looks for input for a moment before a thread sleeps, since waking one takes longer than a small op does."""

import os
from collections.abc import Callable
from time import monotonic

SPIN_SECONDS = 2.5e-4
WASTED_SHARE = 0.02
_SAVED_SECONDS = 0.1


class Spinner:
    """It wastes at most `WASTED_SHARE` of the time that passes.

    A spin is wasted if nothing comes, or if other work takes the core that it offers at every turn. So where answers
    are slow or the machine is busy, it seldom spins.
    """

    def __init__(self) -> None:
        self._resumes = 0.0

    def finds(self, look: Callable[[int], object]) -> bool:
        """Whether `look(0)` soon gives something."""
        now = started = monotonic()
        if started < self._resumes:
            return False
        while not (found := look(0)) and now - started < SPIN_SECONDS:
            os.sched_yield()
            now = monotonic()
        if now - started >= SPIN_SECONDS:
            rest = min((now - started) / WASTED_SHARE, 1.0)  # the process may have been stopped for hours
            self._resumes = max(self._resumes, now - _SAVED_SECONDS) + rest
        return bool(found)
