"""The variables that have a `shared_name`. They belong to the worker, and outlive the client that made them."""

import threading
from collections.abc import Hashable

from plait.base.errors import AlreadyExists, DeadlineExceeded, FailedPrecondition, NotFound
from plait.cluster.net.messages import COLLECTIVE_SECONDS
from plait.cluster.worker.connection import wait_until
from plait.core.handler import Device
from plait.core.spec import Spec
from plait.core.value import Value


class SharedVariables:
    def __init__(self) -> None:
        self.values: dict[tuple[Device, str], Value] = {}
        self._changed = threading.Condition()
        self._holder: Hashable = None

    def create(self, device: Device, name: str, value: Value) -> None:
        with self._changed:
            if (device, name) in self.values:
                raise AlreadyExists(f"there is already a shared variable named {name!r}")
            self.values[device, name] = value

    def find(self, device: Device, name: str) -> Value:
        if (value := self.values.get((device, name))) is None:
            raise NotFound(f"there is no shared variable named {name!r}")
        return value

    def read(self, device: Device, name: str, spec: Spec) -> Value:
        if (value := self.values.get((device, name))) is None or not value.spec.fits(spec):
            raise FailedPrecondition(f"the shared variable {name!r} was deleted")
        return value

    def write(self, device: Device, name: str, value: Value) -> None:
        with self._changed:
            self.read(device, name, value.spec)
            self.values[device, name] = value

    def delete(self, device: Device, name: str) -> None:
        with self._changed:
            self.find(device, name)
            del self.values[device, name]

    def lock(self, client: Hashable) -> None:
        """One lock serves them all: a session is serial, so with two it could wait behind its own unlock."""
        with self._changed:
            if not wait_until(self._changed, lambda: self._holder in (None, client), COLLECTIVE_SECONDS):
                raise DeadlineExceeded(f"another client has held the shared variables for {COLLECTIVE_SECONDS:g} s")
            self._holder = client

    def unlock(self, client: Hashable) -> None:
        with self._changed:
            if self._holder is client:
                self._holder = None
                self._changed.notify_all()
