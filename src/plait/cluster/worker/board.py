"""The key-value store and the barriers, through which clients coordinate."""

import threading

import numpy as np

from plait.base.errors import AlreadyExists, DeadlineExceeded, InvalidArgument, NotFound, ResourceExhausted
from plait.cluster.net.messages import Barrier, Delete, Get, Set
from plait.cluster.worker.connection import Answer, Handlers, wait_until

MAX_BYTES = 1 << 30
_ENTRY_BYTES = 256


class _Meeting:
    def __init__(self, parties: int) -> None:
        self.parties, self.arrived = parties, 0


class Board:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._values: dict[str, np.ndarray] = {}
        self._meetings: dict[str, _Meeting] = {}
        self._bytes = 0
        self.handlers: Handlers = {Set: self._set, Get: self._get, Delete: self._delete, Barrier: self._barrier}

    def _set(self, request: Set) -> None:
        key = request.key
        if request.value.dtype != np.uint8:
            raise InvalidArgument("a value in the store must be bytes")
        with self._changed:
            if key in self._values and not request.overwrite:
                raise AlreadyExists(f"the store already has {key!r}; pass overwrite=True to replace it")
            total = self._bytes + _cost(key, request.value) - _cost(key, self._values.get(key))
            if total > MAX_BYTES:
                raise ResourceExhausted(f"the store may hold {MAX_BYTES:,} bytes")
            self._values[key], self._bytes = request.value, total
            self._changed.notify_all()

    def _get(self, request: Get) -> Answer:
        with self._changed:
            if wait_until(self._changed, lambda: request.key in self._values, request.timeout):
                return Answer(self._values[request.key])
        if request.timeout:
            raise DeadlineExceeded(f"nobody set {request.key!r} within {request.timeout:g} s")
        raise NotFound(f"the store has no {request.key!r}")

    def _delete(self, request: Delete) -> None:
        folder = request.key.removesuffix("/") + "/"
        with self._changed:
            for key in [key for key in self._values if key == request.key or key.startswith(folder)]:
                self._bytes -= _cost(key, self._values.pop(key))

    def _barrier(self, request: Barrier) -> None:
        name = request.name
        with self._changed:
            meeting = self._meetings.setdefault(name, _Meeting(request.parties))
            if meeting.parties != request.parties:
                raise InvalidArgument(f"the barrier {name!r} waits for {meeting.parties}, not {request.parties}")
            meeting.arrived += 1
            if meeting.arrived == meeting.parties:
                del self._meetings[name]
                return self._changed.notify_all()
            try:
                if not wait_until(self._changed, lambda: meeting.arrived == meeting.parties, request.timeout):
                    count = f"{meeting.arrived} of {meeting.parties}"
                    raise DeadlineExceeded(f"{count} parties reached the barrier {name!r} within {request.timeout:g} s")
            finally:
                if meeting.arrived < meeting.parties:  # one who gives up must not count towards the next try
                    meeting.arrived -= 1
                    if not meeting.arrived:
                        del self._meetings[name]


def _cost(key: str, value: np.ndarray | None) -> int:
    return 0 if value is None else _ENTRY_BYTES + len(key) + value.nbytes
