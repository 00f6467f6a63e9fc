"""A client's view of a set of workers."""

import atexit
import os
import threading
from collections.abc import Collection
from contextlib import suppress
from time import monotonic, sleep
from typing import Self

from plait.base.cache import all_caches
from plait.base.errors import (
    AlreadyExists,
    Cancelled,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Unavailable,
)
from plait.base.names import DeviceName
from plait.cluster import membership
from plait.cluster.keys import Key, Location
from plait.cluster.membership import ClusterSpec
from plait.cluster.net import messages as m
from plait.cluster.remote.device import RemoteDevice
from plait.cluster.remote.keeper import Keeper
from plait.cluster.store import Store
from plait.cluster.task import Task
from plait.core import context, scope

_CLOSING_SECONDS = 1.0
_CLOSED = "the cluster is closed, and its tensors are gone"


class Launcher:
    """What starts a cluster's workers, or finds them."""

    def find(self, silent: Collection[DeviceName], seconds: float) -> ClusterSpec:
        """Where they are now. Those that are `silent` are started again, if that is this one's job."""
        raise NotImplementedError

    def close(self) -> None:
        """End the workers that this started."""


class Cluster:
    """Its devices are among `pt.devices()` until it is closed, by `close`, by its `with` block or with its context."""

    def __init__(self, source: ClusterSpec | Launcher, key: Key | None, timeout: float, silence_timeout: float) -> None:
        self._launcher = source if isinstance(source, Launcher) else None
        self._key, self._context, self._pid = key, context.context(), os.getpid()
        self._tasks: dict[DeviceName, Task] = {}
        self._devices: dict[DeviceName, RemoteDevice] = {}
        self._updating, self._keeper, self._is_closed = threading.RLock(), Keeper(), False
        self.store = Store(self._ask_first)
        atexit.register(self._shut)
        try:
            self._silence = m.require_seconds(silence_timeout, "silence_timeout", least=0.1)
            deadline = monotonic() + m.require_seconds(timeout, "timeout")
            spec = source.find((), timeout) if isinstance(source, Launcher) else source
            self.update(spec, max(deadline - monotonic(), 0))
            self._context.on_close(self._shut)
        except BaseException:
            self._shut()
            raise

    @property
    def devices(self) -> list[RemoteDevice]:
        """Every worker's devices, task by task."""
        return list(self._devices.values())

    @property
    def cpus(self) -> list[RemoteDevice]:
        """One device for each task, whether or not it has GPUs too."""
        return [device for device in self.devices if (device.type, device.index) == ("CPU", 0)]

    @property
    def pids(self) -> list[int]:
        """Each task's process, on its own machine."""
        return [task.welcome.pid for task in self._tasks.values()]

    @property
    def spec(self) -> dict[str, dict[int, str]]:
        """What another client would pass to `connect`."""
        jobs: dict[str, dict[int, str]] = {}
        for name, task in self._tasks.items():
            jobs.setdefault(str(name.job), {})[name.task or 0] = task.address
        return jobs

    def update(self, spec: ClusterSpec, timeout: float = m.CONNECT_SECONDS) -> Self:
        """Make these the tasks. One that is at the same address and still sound keeps its state.

        If any cannot be reached by `timeout`, nothing changes.
        """
        addresses, timeout = membership.parse(spec), m.require_seconds(timeout, "timeout")
        deadline = monotonic() + timeout
        with self._updating:
            self._require_open()
            same = [task for name, task in self._tasks.items() if addresses.get(name) == task.address]
            errors = membership.at_once(lambda task: task.error(max(timeout, 1.0)), same)
            kept = {task.name: task for task in same if errors[task] is None}
            wanted = {name: address for name, address in addresses.items() if name not in kept}
            self._require_free(wanted)
            fresh = membership.connect_all(wanted, self._connect, max(deadline - monotonic(), 0))
            self._install({name: kept.get(name) or fresh[name] for name in addresses})
        return self

    def recover(self, timeout: float = 60.0) -> Self:
        """Bring back the workers that failed, and connect to them again. Their tensors are gone; the others' stay."""
        deadline, patience = monotonic() + m.require_seconds(timeout, "timeout"), m.CONNECT_SECONDS
        while True:
            self._require_open()
            errors = membership.at_once(Task.silence_error, self._tasks.values())
            silent = [task.name for task, error in errors.items() if isinstance(error, Unavailable | DeadlineExceeded)]
            try:
                spec = self._launcher.find(silent, max(deadline - monotonic(), 0)) if self._launcher else self.spec
                return self.update(spec, min(max(deadline - monotonic(), 0), patience))
            except (Unavailable, NotFound):  # it may have failed again, or moved
                if monotonic() >= deadline:
                    raise
            scope.require_uncancelled()
            sleep(0.05)
            patience *= 1.5  # or a worker that is slow to start would be restarted for ever

    def states(self) -> dict[str, str | Error]:
        """For each task, "ready" or the error that keeps it from being used."""
        errors = membership.at_once(Task.error, self._tasks.values())
        return {str(task.name): error or "ready" for task, error in errors.items()}

    def report_error(self, error: Exception) -> None:
        """End every client's present waits on this cluster with that error."""
        if not isinstance(error, Exception):
            raise InvalidArgument(f"report_error takes an exception, not {error!r:.100}")
        self._require_open()
        failure = m.Failure.of(error if isinstance(error, Error) else Error(f"{type(error).__name__}: {error}"))

        def tell(task: Task) -> None:
            with suppress(Unavailable, DeadlineExceeded):  # the waits on that one end by themselves
                task.ask(m.Report(0, failure))

        membership.at_once(tell, self._tasks.values())

    def barrier(self, name: str, parties: int, timeout: float = m.COLLECTIVE_SECONDS) -> None:
        """Return when `parties` callers, of any clients, are waiting under that name. The name can be used again."""
        if type(parties) is not int or not 1 <= parties < 1 << 31:
            raise InvalidArgument(f"parties must be a whole number, 1 or more, not {parties!r:.100}")
        name, timeout = m.require_name(name, "a barrier's name"), m.require_seconds(timeout, "timeout")
        self._ask_first(m.Barrier(0, name, parties, timeout))

    def close(self) -> None:
        """Disconnect, and end the workers that this cluster started.

        Work in flight gets a second to finish. An error in it that nobody has seen is raised here.
        """
        try:
            with scope.changed(cancellations=(_Deadline(_CLOSING_SECONDS),)):
                for device in self.devices if os.getpid() == self._pid else ():
                    with suppress(Unavailable, DeadlineExceeded, Cancelled):
                        device.wait()
        finally:
            self._shut()

    def __repr__(self) -> str:
        return "Cluster(closed)" if self._is_closed else f"Cluster({self.spec})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        return self._shut() if kind else self.close()

    def _shut(self) -> None:
        if self._is_closed or os.getpid() != self._pid:
            return
        self._is_closed = True
        atexit.unregister(self._shut)
        try:
            self._install({})
            self._keeper.stop()
        finally:
            if self._launcher:
                self._launcher.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise FailedPrecondition("the cluster is closed")

    def _require_free(self, names: Collection[DeviceName]) -> None:
        for device in self._context.devices():
            if device not in self._devices.values() and DeviceName(device.name.job, 0, device.name.task) in names:
                raise AlreadyExists(f"{device} is already in this context; give this cluster another job name")

    def _connect(self, name: DeviceName, address: str, seconds: float) -> Task:
        return Task(name, address, self._key, self._silence, self._keeper, seconds)

    def _ask_first(self, question: m.Question) -> m.Reply:
        self._require_open()
        return next(iter(self._tasks.values())).ask(question)

    def _install(self, tasks: dict[DeviceName, Task]) -> None:
        """A device stays the same object when its worker is replaced, so those who hold it can go on."""
        streams = {name: stream for task in tasks.values() for name, stream in task.streams.items()}
        gone = [task for name, task in self._tasks.items() if tasks.get(name) is not task]
        for task in gone:
            if task.name in tasks:
                task.close(Unavailable(f"that was lost when the worker of {task.name} was replaced"))
            else:
                task.close(Unavailable(_CLOSED) if self._is_closed else NotFound(f"{task.name} has left the cluster"))
        for device in self._devices.values():
            self._context.remove_device(device)
        devices = {name: self._devices.get(name) or RemoteDevice(name, stream) for name, stream in streams.items()}
        for name, device in devices.items():
            device.stream = streams[name]
            self._context.add_device(device)
        self._tasks, self._devices, self._keeper.streams = tasks, devices, tuple(streams.values())
        if gone and tasks:  # traces and scalars may hold tensors of a worker that is no more
            for cache in all_caches():
                cache.clear()


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = monotonic() + seconds

    @property
    def cancelled(self) -> bool:
        return monotonic() > self._end


def connect(
    spec: ClusterSpec,
    key: Location | None = None,
    *,
    timeout: float = m.CONNECT_SECONDS,
    silence_timeout: float = m.SILENCE_SECONDS,
) -> Cluster:
    """Use workers that `plait worker` started, given as `{"worker": ["host:7000", ...]}`.

    `key` is the file that `plait keygen` made. A worker that owes an answer and says nothing, not even that it is
    busy, for `silence_timeout` seconds is taken for dead.
    """
    membership.parse(spec)
    return Cluster(spec, None if key is None else Key(key), timeout, silence_timeout)
