"""Makes a fork wait for work that a child could not finish: only the forking thread goes on in it."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

_holders: list[Callable[[], AbstractContextManager[Any]]] = []
_forking = threading.local()


def hold_during_fork(holder: Callable[[], AbstractContextManager[Any]], outermost: bool = False) -> None:
    """Be inside `holder()`, such as a reentrant lock, at each fork. A thread that is `outermost` may enter others."""
    _holders.insert(0 if outermost else len(_holders), holder)


def after_fork(repair: Callable[[], None]) -> None:
    """Call `repair` in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=repair)


class ProcessLock(dict[int, threading.RLock]):
    """`with lock():`, for work that a child can simply do again. It gets a lock of its own, so a fork need not wait."""

    def __call__(self) -> threading.RLock:
        return self.setdefault(os.getpid(), threading.RLock())


def _enter() -> None:
    _forking.stack = ExitStack()
    for holder in _holders:  # which may grow while we wait for one
        _forking.stack.enter_context(holder())


def _leave() -> None:
    _forking.stack.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_enter, after_in_parent=_leave, after_in_child=_leave)
