"""Mutable state. A transform puts a frame before it, so that graphs stay pure and a failed call changes nothing."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from plait.base.errors import FailedPrecondition
from plait.base.forking import hold_during_fork
from plait.core import scope
from plait.core.value import Value

_order = itertools.count()
_cells: WeakValueDictionary[int, "Cell"] = WeakValueDictionary()


class Cell:
    """The storage of one variable.

    A writer holds `lock`; several locks are taken by rising `order`. While a call may be overwriting the memory,
    `value` is None, and a reader that finds it so waits for the lock.
    """

    __slots__ = ("__weakref__", "lock", "order", "spec", "value")

    def __init__(self, value: Value) -> None:
        self.value: Value | None = value
        self.spec, self.lock, self.order = value.spec, threading.RLock(), next(_order)
        _cells[self.order] = self

    def read(self) -> Value:
        frame = scope.current().frame
        return self.stored() if frame is None else frame.read(self)

    def write(self, value: Value) -> None:
        frame = scope.current().frame
        if frame is not None:
            frame.written[self] = value
        else:
            value = self.placed(value)
            with self.lock:
                self.value = value

    def placed(self, value: Value) -> Value:
        if self.spec.device is None:
            raise FailedPrecondition("a variable made inside a traced function was used after it ended")
        return self.spec.device.receive(value)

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
        self.fetched: set[Value] | None = self.parent.fetched if self.parent else None
        """Under `pt.function`, the values whose contents Python has seen, on which the trace may therefore depend."""

    def read(self, cell: Cell) -> Value:
        for known in (self.written, self.bound):
            if cell in known:
                return known[cell]
        return self.read_outside(cell)

    def read_outside(self, cell: Cell) -> Value:
        return cell.stored() if self.parent is None else self.parent.read(cell)


def fetch(value: Value) -> np.ndarray:
    """A value's contents on the host, for a user to see."""
    if (frame := scope.current().frame) and frame.fetched is not None:
        frame.fetched.add(value)
    return value.handler.to_numpy(value)


@contextmanager
def _holding(cells: Iterable[Cell]) -> Iterator[None]:
    with ExitStack() as stack:
        for cell in sorted(cells, key=lambda cell: cell.order):
            stack.enter_context(cell.lock)
        yield


def holding(cells: Iterable[Cell]) -> AbstractContextManager[None]:
    """Keep other threads from writing to these variables. Behind a frame, nothing is written yet."""
    return _holding(cells if scope.current().frame is None else ())


def write_all(values: Mapping[Cell, Value]) -> None:
    """Write to every one of these variables or, if that is interrupted or fails, to none."""
    if frame := scope.current().frame:
        return frame.written.update(values)
    placed = [cell.placed(value) for cell, value in values.items()]
    with holding(values):
        list(map(setattr, values, itertools.repeat("value"), placed))  # Python handles no signal inside one builtin


def _holding_all() -> AbstractContextManager[None]:
    return _holding([cell for ref in _cells.valuerefs() if (cell := ref()) is not None])


hold_during_fork(_holding_all, outermost=True)  # or a child could inherit half of a training step
