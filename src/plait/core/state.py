"""Mutable state. A transform puts a frame in front of it, so that graphs stay pure and a failed call changes nothing."""

import itertools
import os
import threading
from typing import Any
from weakref import WeakSet

from plait.base.errors import FailedPrecondition
from plait.core import scope
from plait.core.value import Value

_order = itertools.count()
_cells: WeakSet["Cell"] = WeakSet()


class Cell:
    """The storage of one variable.

    A writer holds `lock`; several locks are taken by rising `order`. While a call may be overwriting the memory,
    `value` is None, and a reader that finds it so waits for the lock.
    """

    __slots__ = ("__weakref__", "lock", "order", "spec", "value")

    def __init__(self, value: Value) -> None:
        self.value: Value | None = value
        self.spec, self.lock, self.order = value.spec, threading.RLock(), next(_order)
        _cells.add(self)

    def read(self) -> Value:
        frame = scope.current().frame
        return self.stored() if frame is None else frame.read(self)

    def write(self, value: Value) -> None:
        frame = scope.current().frame
        if frame is not None:
            frame.written[self] = value
        else:
            assert self.spec.device is not None
            value = self.spec.device.receive(value)
            with self.lock:
                self.value = value

    def stored(self) -> Value:
        value = self.value
        if value is None:
            with self.lock:
                value = self.value
            if value is None:
                raise FailedPrecondition("a variable was read while a compiled call was overwriting it")
        return value


class Frame:
    """The variables as one call of a transform sees them. Writes stay here until the transform passes them on."""

    def __init__(self) -> None:
        self.parent = scope.current().frame
        self.bound: dict[Cell, Value] = {}
        self.written: dict[Cell, Value] = {}
        self.rebound: dict[int, tuple[Any, Value]] = {}
        """By id, each tensor that was given a new value in place, with the value that it had before."""

    def read(self, cell: Cell) -> Value:
        for known in (self.written, self.bound):
            if cell in known:
                return known[cell]
        return self.read_outside(cell)

    def read_outside(self, cell: Cell) -> Value:
        return cell.stored() if self.parent is None else self.parent.read(cell)


def _unlock_all() -> None:
    for cell in _cells:
        cell.lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
