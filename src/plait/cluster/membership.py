"""Which workers a cluster has, and how a client comes to be connected to all of them."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from time import monotonic
from typing import TypeVar

from plait.base.errors import DeadlineExceeded, InvalidArgument, Unavailable
from plait.base.names import DeviceName
from plait.cluster.net.messages import CONNECT_SECONDS
from plait.cluster.net.transport import Address
from plait.cluster.task import Task
from plait.core import scope

T = TypeVar("T")
K = TypeVar("K")

ClusterSpec = Mapping[str, Sequence[str] | Mapping[int, str]]
"""For each job, the addresses of its tasks: in order, or by index."""

_RETRY_SECONDS = 0.05


def parse(spec: ClusterSpec) -> dict[DeviceName, str]:
    if not isinstance(spec, Mapping):
        raise InvalidArgument(f"a cluster is given as {{'job': ['host:port', ...]}}, not {spec!r:.100}")
    addresses = {}
    for job, tasks in spec.items():
        require_job(job)
        if not isinstance(tasks, list | tuple | Mapping):
            raise InvalidArgument(f"the job {job!r} needs a list of addresses, not {tasks!r:.100}")
        numbered = dict(tasks) if isinstance(tasks, Mapping) else dict(enumerate(tasks))
        for index in numbered:
            if type(index) is not int or not 0 <= index < 10**9:
                raise InvalidArgument(f"the job {job!r} has the task {index!r:.100}, which is not an index")
        for index, text in sorted(numbered.items()):
            try:
                addresses[DeviceName(job, 0, index)] = str(Address.parse(text))
            except InvalidArgument as error:
                raise InvalidArgument(f"task {index} of the job {job!r}: {error}") from None
    if not addresses:
        raise InvalidArgument("a cluster needs at least one task")
    return addresses


def require_job(job: object) -> None:
    if not isinstance(job, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", job) or job == "localhost":
        raise InvalidArgument(f"a job's name is a letter, then letters, digits or _, and not localhost: {job!r:.100}")


def require_count(workers: object) -> None:
    if type(workers) is not int or workers < 1:
        raise InvalidArgument(f"workers must be a whole number, 1 or more, not {workers!r:.100}")


def connect_all(
    addresses: Mapping[DeviceName, str], connect: Callable[[DeviceName, str, float], Task], timeout: float
) -> dict[DeviceName, Task]:
    """Connect to every one, trying again while it may be starting, or else leave none connected."""
    deadline, is_abandoned = monotonic() + timeout, threading.Event()

    def persist(name: DeviceName) -> Task:
        while True:
            try:
                return connect(name, addresses[name], min(max(deadline - monotonic(), 0.1), CONNECT_SECONDS))
            except (Unavailable, DeadlineExceeded) as error:
                if is_abandoned.wait(_RETRY_SECONDS) or monotonic() >= deadline:
                    raise Unavailable(str(error)) from None

    attempts = _started(persist, addresses)
    try:
        return _results(attempts)
    except BaseException:
        is_abandoned.set()
        for attempt in attempts.values():
            attempt.add_done_callback(lambda done: None if done.exception() else done.result().close())
        raise


def at_once(fn: Callable[[K], T], items: Iterable[K]) -> dict[K, T]:
    """So that many silent workers cost the time of one."""
    return _results(_started(fn, items))


def _started(fn: Callable[[K], T], items: Iterable[K]) -> dict[K, Future[T]]:
    def run(item: K, future: Future[T]) -> None:
        try:
            future.set_result(fn(item))
        except BaseException as error:
            future.set_exception(error)

    started: dict[K, Future[T]] = {item: Future() for item in items}
    for pair in started.items():  # an executor's threads would keep the process from exiting after Ctrl-C
        threading.Thread(target=run, args=pair, name="plait-connect", daemon=True).start()
    return started


def _results(started: dict[K, Future[T]]) -> dict[K, T]:
    pending = set(started.values())
    while pending:
        scope.require_uncancelled()
        done, pending = futures.wait(pending, _RETRY_SECONDS, futures.FIRST_EXCEPTION)
        for future in done:
            future.result()
    return {item: future.result() for item, future in started.items()}
