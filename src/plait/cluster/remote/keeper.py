"""The one thread of a cluster's client. It sends the requests and frees that no read has come to send."""

import threading
from typing import TYPE_CHECKING

from plait.base.forking import ProcessLock

if TYPE_CHECKING:
    from plait.cluster.remote.stream import Stream

_BUSY_SECONDS, _IDLE_SECONDS = 0.003, 0.1


class Keeper:
    def __init__(self) -> None:
        self.streams: tuple[Stream, ...] = ()
        self.is_asleep = True
        """While streams are in use it looks often, since waking it for each request would cost more."""
        self.ordering = ProcessLock()
        """Held to queue requests in which workers wait for one another, so that all meet them in one order."""
        self._woken, self._is_stopped = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="plait-cluster", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self.is_asleep = False
        self._woken.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._woken.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._is_stopped:
            if self.is_asleep:
                self._woken.wait(_IDLE_SECONDS)
            self._woken.clear()
            if not self._is_stopped and not self.is_asleep:
                self._woken.wait(_BUSY_SECONDS)
            self.is_asleep = True  # before it looks, so that a request that it misses wakes it
            if sum([stream.tend() for stream in self.streams]):
                self.is_asleep = False
