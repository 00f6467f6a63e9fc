"""Mutable state. A transform puts a frame before it, so that graphs stay pure and a failed call changes nothing."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from plait.base.errors import FailedPrecondition, InvalidArgument
from plait.base.forking import hold_during_fork
from plait.core import context, scope
from plait.core.value import Value, moved_to

if TYPE_CHECKING:
    from plait.core.executor import Executor

_order = itertools.count()
_cells: WeakValueDictionary[int, "Cell"] = WeakValueDictionary()


class Cell:
    """The storage of one variable.

    A writer holds `lock`; several locks are taken by rising `order`. While a call may be overwriting the memory,
    `value` is None, and a reader that finds it so waits for the lock. It is also None while the latest write
    is `queued` on an executor; that value becomes the one before it if the write is dropped.
    """

    __slots__ = ("__weakref__", "is_deleted", "lock", "order", "queued", "spec", "value")

    def __init__(self, value: Value) -> None:
        self.value: Value | None = value
        self.queued: Value | None = None
        self.is_deleted = False
        self.spec, self.lock, self.order = value.spec, threading.RLock(), next(_order)
        _cells[self.order] = self

    def read(self) -> Value:
        frame = scope.current().frame
        return self.latest() if frame is None else frame.read(self)

    def write(self, value: Value) -> None:
        active = scope.current()
        if active.frame is not None:
            active.frame.written[self] = value
        elif active.executor is not None:
            _queue_writes(active.executor, {self: value}, "op")
        else:
            value = self.placed(value)
            with self.lock:
                self.value, self.queued = value, None

    def writes(self, value: Value) -> dict["Cell", Value]:
        """The writes that give it that value: to itself, unless it stands for other cells."""
        return {self: value}

    def placed(self, value: Value) -> Value:
        device = self.spec.device
        if device is None:
            raise FailedPrecondition("a variable made inside a traced function was used after it ended")
        if self.is_deleted:
            self.latest()
        if value.handler is not device:
            with scope.storing():
                value = device.receive(value)
        if device.priority:  # a local CPU's work is done when it returns
            device.settle((value,))
        return value

    def latest(self) -> Value:
        """The value after every write so far, which may not have been computed yet."""
        if (value := self.value) is not None:
            return value
        with self.lock:
            value = self.queued if self.value is None else self.value
        if value is None:
            fault = "after it was deleted" if self.is_deleted else "while a compiled call was overwriting it"
            raise FailedPrecondition(f"a variable was used {fault}")
        return value

    def stored(self) -> Value:
        value = self.value
        if value is None:
            with self.lock:
                value = self.latest()
                self.value, self.queued = value.handler.settled(value), None
        return value

    def delete(self) -> None:
        with self.lock:
            self.value, self.queued, self.is_deleted = None, None, True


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
        if cell in self.written:
            return _as_stored(self.written[cell], cell)
        return self.bound[cell] if cell in self.bound else self.read_outside(cell)

    def read_outside(self, cell: Cell) -> Value:
        return cell.latest() if self.parent is None else self.parent.read(cell)


def _as_stored(value: Value, cell: Cell) -> Value:
    """A value that was written behind a frame, on the device where the variable will hold it."""
    source, home = value.spec.device, cell.spec.device
    if source is home or home is None or (source or context.default_device()) is home.at_home():
        return value
    if source and source.wraps and (source.group or scope.current().trace):
        return value  # only storing can make one value of parts, and a user's device gets its graph whole
    return moved_to(value, home.at_home())


def fetch(value: Value) -> np.ndarray:
    """A value's contents on the host, for a user to see."""
    if (frame := scope.current().frame) and frame.fetched is not None:
        frame.fetched.add(value)
    return value.handler.to_numpy(value)


def for_file(name: str, value: Value) -> np.ndarray:
    """A value's contents, to be saved under that name. Copies on several devices give one, if they agree."""
    value = value.handler.settled(value)  # a queued op's failure stays as it is
    try:
        with scope.storing():
            return value.handler.to_numpy(value)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name}: {error.reason or error}") from None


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
    values = {target: new for cell, value in values.items() for target, new in cell.writes(value).items()}
    if frame := scope.current().frame:
        return frame.written.update(values)
    if executor := scope.current().executor:
        return _queue_writes(executor, values, "commit")
    placed = [cell.placed(value) for cell, value in values.items()]
    with holding(values):
        _set_all(list(values), placed, [None] * len(placed))


def _set_all(cells: list[Cell], values: Iterable[Value | None], queued: Iterable[Value | None]) -> None:
    names = ["value"] * len(cells) + ["queued"] * len(cells)
    list(map(setattr, cells * 2, names, [*values, *queued]))  # Python handles no signal inside one builtin


def _queue_writes(executor: "Executor", values: Mapping[Cell, Value], kind: str) -> None:
    cells = list(values)

    def place(given: Sequence[Value]) -> list[Value]:
        return list(map(Cell.placed, cells, given))

    if cells:
        with holding(cells):
            before, specs = [cell.latest() for cell in cells], [cell.spec for cell in cells]
            _set_all(cells, [None] * len(cells), executor.submit(place, list(values.values()), specs, kind, before))


def _holding_all() -> AbstractContextManager[None]:
    return _holding([cell for ref in _cells.valuerefs() if (cell := ref()) is not None])


hold_during_fork(_holding_all, outermost=True)  # or a child could inherit half of a training step
