"""Variables whose values a worker keeps by name, for all its clients."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from plait.array.variable import Variable
from plait.base.errors import Error
from plait.cluster.net import messages as m
from plait.cluster.remote.stream import Stream
from plait.core import context
from plait.core.spec import Spec
from plait.core.state import Cell
from plait.core.value import Value

if TYPE_CHECKING:
    from plait.cluster.remote.device import RemoteDevice

_AFTER_LOCAL_CELLS = 1 << 62


class _WorkerLock:
    """Reentrant, and held against this process's other threads and the worker's other clients."""

    def __init__(self) -> None:
        self._local, self._depth = threading.RLock(), 0
        self._stream: Stream | None = None

    def acquire(self, stream: Stream) -> bool:
        self._local.acquire()
        self._depth += 1
        if self._depth == 1:
            self._stream = stream
            try:
                stream.ask(m.Lock(0, True))
            except BaseException:  # the request may yet be granted
                self.release()
                raise
        return True

    def release(self) -> None:
        """It waits, so that other clients see the writes. A lost worker is left for the next op to report."""
        self._depth -= 1
        try:
            if not self._depth and self._stream:
                with suppress(Error):
                    self._stream.ask(m.Lock(0, False))
        finally:
            self._local.release()


class _Lock:
    """A worker's lock, as one of its devices takes it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._lock = _locks.setdefault(stream.link.welcome.boot, _WorkerLock())

    def acquire(self) -> bool:
        return self._lock.acquire(self._stream)

    def release(self, *exception: object) -> None:
        self._lock.release()

    __enter__, __exit__ = acquire, release


_locks: WeakValueDictionary[int, _WorkerLock] = WeakValueDictionary()


class SharedCell(Cell):
    """Each read and write goes to the worker. Its order is the worker's, so every client locks in one order."""

    __slots__ = ("_device", "_name", "stream")

    def __init__(self, device: "RemoteDevice", name: str, spec: Spec) -> None:
        self._device, self._name, self.stream, self.spec = device, name, device.stream, spec
        self.lock = _Lock(self.stream)  # type: ignore[assignment]
        self.is_deleted = False
        self.order = _AFTER_LOCAL_CELLS + self.stream.link.welcome.boot

    @property
    def value(self) -> Value:
        handle = self.stream.new_handle()
        self.stream.queue(m.Read(handle.id, self._name, self.spec.shape, self.spec.dtype.name), is_risky=True)
        return Value(self.spec, self._device, handle)

    @value.setter
    def value(self, value: Value | None) -> None:
        if value is not None:  # other clients go on reading the old value until the new one is made
            with suppress(Error):  # the caller is about to release its locks, and must get that far
                self.stream.submit(m.Write(self._name, *self.stream.ids_of((value.payload,))))

    @property
    def queued(self) -> None:
        return None

    @queued.setter
    def queued(self, value: Value | None) -> None:
        """No write stays on an executor's queue, where other clients would not see it."""
        self.value = None if value is None else value.handler.settled(value)


def create(device: "RemoteDevice", name: str, value: Value) -> SharedCell:
    device.stream.ask(m.Share(0, name, *device.stream.ids_of((value.payload,))))
    return _cell(device, name, value.spec)


def lookup(device: "RemoteDevice", name: str) -> Variable:
    shape, dtype = device.stream.ask(m.Lookup(0, name)).info
    variable = Variable(0, device=context.default_device())
    variable._cell = _cell(device, name, Spec(shape, dtype, device))
    return variable


def _cell(device: "RemoteDevice", name: str, spec: Spec) -> SharedCell:
    """One cell for each name, so that a trace knows two lookups for the same variable."""
    cell = device.cells.get(name)
    if cell is None or cell.stream is not device.stream or cell.spec is not spec:
        cell = device.cells[name] = SharedCell(device, name, spec)
    return cell
