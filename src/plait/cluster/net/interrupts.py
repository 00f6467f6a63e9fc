"""Keeps Ctrl-C out of steps that must not be left half done."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, at ten times the cost
import threading
from typing import Any


class Interrupts:
    """Puts off Ctrl-C until `deliver` or the block's end, so that it costs a wait and not every remote tensor."""

    __slots__ = ("caught", "handler")

    def __enter__(self) -> "Interrupts":
        self.caught: tuple[Any, ...] = ()
        self.handler = _signal.getsignal(_signal.SIGINT)
        if callable(self.handler) and threading.get_ident() == threading.main_thread().ident:
            _signal.signal(_signal.SIGINT, self._catch)
        else:
            self.handler = None
        return self

    def _catch(self, *caught: Any) -> None:
        self.caught = caught

    def deliver(self) -> None:
        if caught := self.caught:
            self.caught = ()
            self.handler(*caught)

    def __exit__(self, *exception: object) -> None:
        if self.handler is not None:
            _signal.signal(_signal.SIGINT, self.handler)
            self.deliver()
