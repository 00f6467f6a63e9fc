"""A context's threads: how many compute, where they may run, and how they start."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from plait.base.errors import InvalidArgument, Unimplemented
from plait.base.forking import after_fork, hold_during_fork

if TYPE_CHECKING:
    from queue import SimpleQueue

MAX_THREADS = 1024
MIN_STACK_BYTES, MAX_STACK_BYTES = 1 << 19, 1 << 32  # compiled code keeps up to 64 KiB there, and LLVM recurses

_starting = threading.RLock()  # the stack size is a setting of the whole process
_all: WeakSet["Threads"] = WeakSet()
hold_during_fork(lambda: _starting)


class Threads:
    """The options apply to the threads that Plait starts. The thread that issues an op works too, and is left alone."""

    def __init__(self, count: Any = None, stack_size: Any = None, affinity: Any = None, numa_node: Any = None) -> None:
        if count is not None:
            require_int("threads", count, 1, MAX_THREADS)
        if stack_size is not None:
            require_int("stack_size", stack_size, MIN_STACK_BYTES, MAX_STACK_BYTES)
        self.affinity = _cpus(affinity, numa_node)
        self.count: int | None = count or (len(self.affinity) if self.affinity else None)
        self.stack_size: int | None = stack_size and (stack_size + 0xFFFF) & ~0xFFFF  # some systems want whole pages
        self.is_closed = False
        self._idle: list[tuple[threading.Thread, SimpleQueue[Callable[[], Any] | None]]] = []
        _all.add(self)

    @property
    def is_default(self) -> bool:
        return self.count is self.stack_size is self.affinity is None

    def start(self, work: Callable[[], object], name: str) -> threading.Thread:
        def run() -> None:
            if self.affinity:
                os.sched_setaffinity(0, self.affinity)
            work()

        thread = threading.Thread(target=run, name=name, daemon=True)
        with _starting:
            usual = threading.stack_size(self.stack_size) if self.stack_size else None
            try:
                thread.start()
            finally:
                if usual is not None:
                    threading.stack_size(usual)
        return thread

    def lend(self, work: Callable[[], Callable[[], object]]) -> None:
        """Start `work` at once on a thread that is kept for reuse. What it returns is called when that is free."""
        try:
            ([] if self.is_closed else self._idle).pop()[1].put(work)
        except IndexError:
            from queue import SimpleQueue  # slow to import

            inbox: SimpleQueue[Any] = SimpleQueue()
            inbox.put(work)
            self.start(lambda: self._serve(inbox), "plait-member")

    def _serve(self, inbox: "SimpleQueue[Any]") -> None:
        while work := inbox.get():
            report, work = work(), None
            self._idle.append((threading.current_thread(), inbox))
            report()
            del report
            if self.is_closed:
                inbox.put(None)

    def close(self) -> None:
        self.is_closed = True
        idle, self._idle = self._idle, []
        for thread, inbox in idle:
            inbox.put(None)
            thread.join()


def require_int(name: str, number: Any, low: int, high: int) -> None:
    if type(number) is not int or not low <= number <= high:
        raise InvalidArgument(f"{name} must be a whole number from {low} to {high}, not {number!r}")


def _cpus(affinity: Any, numa_node: Any) -> frozenset[int] | None:
    if affinity is None and numa_node is None:
        return None
    if not hasattr(os, "sched_setaffinity"):
        raise Unimplemented("affinity and numa_node need Linux")
    cpus = allowed = frozenset(os.sched_getaffinity(0))
    if affinity is not None:
        given = list(affinity) if isinstance(affinity, Iterable) else []
        if not given or not all(type(cpu) is int and cpu in allowed for cpu in given):
            raise InvalidArgument(f"affinity must list some of the CPUs {sorted(allowed)}, not {affinity!r}")
        cpus = frozenset(given)
    if numa_node is not None:
        require_int("numa_node", numa_node, 0, MAX_THREADS)
        cpus = frozenset(n for n in cpus if os.path.exists(f"/sys/devices/system/node/node{numa_node}/cpu{n}"))
        if not cpus:
            raise InvalidArgument(f"the NUMA node {numa_node} has none of the CPUs that may be used")
    return cpus


def _forget_idle() -> None:
    for threads in list(_all):
        threads._idle = []


after_fork(_forget_idle)
