"""The set of devices that a program runs on, and the options that hold for it."""

import dataclasses
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from plait.base import dtypes
from plait.base.cache import clear_all
from plait.base.dtypes import DType
from plait.base.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, user_line
from plait.base.names import DeviceName
from plait.core import scope
from plait.core.derived import forget_derived
from plait.core.functions import Functions
from plait.core.placement import require_policy, warn_once
from plait.core.resources import Resources
from plait.core.threads import Threads, require_int

if TYPE_CHECKING:
    from plait.core.handler import Device

LOCAL = DeviceName(job="localhost", replica=0, task=0)
MAX_CPUS = 1024

DISCOVERERS: dict[str, Callable[["Context"], list["Device"]]] = {}
"""For each type of local device, what finds them. It is called when that type is first needed, and may raise
`NotFound` to say why there are none."""

TARGETS: dict[str, Callable[[], "Device"]] = {}
"""By the start of a target's name, what gives a device that can show code for it."""

STATISTICS: dict[str, Callable[[], Any]] = {"hits": lambda: 0, "misses": lambda: 0, "traces": dict}
"""The entries of `Context.cache_stats`, set by the layers that keep the caches."""


class Context:
    """Devices, and the options that hold for the ops on them. Use it in a `with` block, whose end closes it.

    `cpus` is the number of CPU devices, which share the cores. `placement` is a policy of `pt.placement`, and
    `executor` a mode of `pt.Executor`. With `soft_placement`, the CPU stands in for a missing device or kernel.
    `log_placement` logs each op to the "plait" logger. `threads` is how many compute at once. The threads that the
    context starts have `stack_size` bytes, and run on the CPUs that `affinity` lists and `numa_node` holds.
    """

    def __init__(
        self,
        *,
        cpus: int = 1,
        placement: str = "silent",
        executor: str = "sync",
        default_float: Any = dtypes.float32,
        soft_placement: bool = False,
        log_placement: bool = False,
        threads: int | None = None,
        stack_size: int | None = None,
        affinity: Iterable[int] | None = None,
        numa_node: int | None = None,
        **unknown: Any,
    ) -> None:
        from plait.core.executor import Executor  # it is built on dispatch, which is built on this module

        if unknown:
            raise InvalidArgument(f"a context has no option named {next(iter(unknown))!r}")
        require_int("cpus", cpus, 1, MAX_CPUS)
        require_policy(placement)
        self.default_float: DType = dtypes.as_dtype(default_float)
        if self.default_float.kind != "float":
            raise InvalidArgument(f"default_float must be a float dtype, not {self.default_float}")
        for name, flag in (("soft_placement", soft_placement), ("log_placement", log_placement)):
            if not isinstance(flag, bool):
                raise InvalidArgument(f"{name} must be True or False, not {flag!r}")
        self.placement, self.soft_placement, self.log_placement = placement, soft_placement, log_placement
        self.threads, self.executor = Threads(threads, stack_size, affinity, numa_node), Executor(executor)
        self.functions, self.is_closed = Functions(), False
        self.warned: set[str] = set()
        self.passes: list[Any] = []
        self.outer: Context | None = scope.current().context
        self._found: dict[str, list[Device]] = {}
        self._added: list[Device] = []
        self._missing: dict[str | None, str] = {}
        self._matches: dict[Any, Device] = {}
        self._resources: dict[Device, Resources] = {}
        self._closing, self._lock = ExitStack(), threading.RLock()
        self.cpu = self._of_type("CPU")[0]
        if cpus > 1:
            self.add_cpus(cpus - 1)

    def _fields(self) -> dict[str, Any]:
        from plait.core.logs import logging_placement

        self._require_open()
        observer = scope.current().observer
        return {
            "context": None if _default and self is _default[0] else self,
            "device": None,
            "placement": self.placement,
            "executor": self.executor if self.executor.mode == "async" else None,
            "observer": logging_placement(self, observer) if self.log_placement else observer,
        }

    def __enter__(self) -> Self:
        scope.push(**self._fields())
        return self

    def __exit__(self, kind: type | None, *error: object) -> None:
        try:
            self._close(kind)
        finally:
            scope.pop()

    @contextmanager
    def active(self) -> Iterator[Self]:
        """Use the context in a `with` block without closing it, as another thread must in order to join it."""
        with scope.changed(**self._fields()):
            yield self

    def close(self) -> None:
        """Wait for the work, close the devices and resources, and end the threads. CPU tensors stay readable."""
        self._close(None)

    def _close(self, raised: type | None) -> None:
        if _default and self is _default[0]:
            raise FailedPrecondition("the default context lasts as long as the process; make one with pt.Context()")
        with self._lock:
            closing, self._closing = self._closing, ExitStack()
            devices = {id(device): device for device in self._in_use()}
        with ExitStack() as steps:  # from the last to the first, even if some raise; none acts twice
            steps.callback(forget_derived, lambda part: id(part) in devices)  # a model's graph outlives them
            steps.callback(self.threads.close)
            steps.push(closing)
            steps.callback(setattr, self, "is_closed", True)
            steps.callback(self._close_devices, raised is None)
            steps.callback(self.executor.close, raises=raised is None, drops=raised is KeyboardInterrupt)

    def _close_devices(self, waits: bool) -> None:
        with self._lock, scope.changed(executor=None, cancellations=()), ExitStack() as steps:
            added, self._added, self._matches = self._added, [], {}
            for device in added:
                steps.callback(device.close)
            for resources in list(self._resources.values()):
                steps.callback(resources.clear, None)
            for device in added * waits:
                steps.callback(device.wait)

    def on_close(self, fn: Callable[[], object]) -> None:
        self._closing.callback(fn)

    def _require_open(self) -> None:
        if self.is_closed:
            raise FailedPrecondition("the context is closed")

    def _of_type(self, kind: str) -> list["Device"]:
        if kind not in self._found:
            try:
                self._found.setdefault(kind, DISCOVERERS[kind](self))
            except NotFound as error:
                self._missing[kind], self._found[kind] = f"{error}; ", []
        return self._found[kind]

    def devices(self) -> list["Device"]:
        """Every device, starting with `CPU:0`. Local ones come first."""
        return [device for kind in DISCOVERERS for device in self._of_type(kind)] + self._added

    def _in_use(self) -> list["Device"]:
        return [device for found in list(self._found.values()) for device in found] + self._added

    def add_cpus(self, count: int) -> list["Device"]:
        """Add that many CPU devices, with the next indices."""
        with self._lock:
            self._require_open()
            cpus = self._found["CPU"]
            require_int("the number of new CPUs", count, 1, MAX_CPUS - len(cpus))
            new = [self.cpu.sibling(index) for index in range(len(cpus), len(cpus) + count)]  # type: ignore[attr-defined]
            self._found["CPU"], self._matches = cpus + new, {}
        return new

    def add_device(self, device: "Device") -> None:
        """List a device under its name, and close it with the context."""
        with self._lock:
            self._require_open()
            if self._first(device.name) is not None:
                raise AlreadyExists(f"there is already a device named {device.name}")
            device.context, self._matches = self, {}
            self._added = sorted([*self._added, device], key=lambda each: each.name.job != LOCAL.job)

    def remove_device(self, device: "Device") -> None:
        with self._lock:
            self._added, self._matches = [each for each in self._added if each is not device], {}

    def resources_of(self, device: "Device") -> Resources:
        self._require_open()
        return self._resources.get(device) or self._resources.setdefault(device, Resources(str(device)))

    def _first(self, name: DeviceName) -> "Device | None":
        kinds = [kind for kind in DISCOVERERS if name.type in (None, kind) and name.job in (None, LOCAL.job)]
        local = (device for kind in kinds for device in self._of_type(kind) if name.matches(device.name))
        return next(local, None) or next((device for device in self._added if name.matches(device.name)), None)

    def find(self, wanted: "str | DeviceName | Device", inside: "Device | None" = None) -> "Device":
        """The first device that matches a full or partial name. What that leaves out is taken from `inside`."""
        if not isinstance(wanted, str | DeviceName):
            if not isinstance(getattr(wanted, "name", None), DeviceName):
                raise InvalidArgument(f"{wanted!r} is neither a device nor the name of one")
            return wanted
        matches = self._matches  # a change to the devices puts another in its place
        if found := matches.get((wanted, inside)):
            return found
        name = DeviceName.parse(wanted) if isinstance(wanted, str) else wanted
        name = name if inside is None or inside.wraps else _nested(inside.name, name)
        if found := self._first(name):
            if len(matches) < MAX_CPUS:
                matches[wanted, inside] = found
            return found
        reason, names = self._missing.get(name.type, ""), ", ".join(map(str, self.devices()))
        missing = f"no device matches '{wanted if inside is None else name}'"
        if not self.soft_placement:
            raise NotFound(f"{missing}; {reason}the devices are {names}")
        warn_once(f"soft {name}", f"{missing}, so the CPU is used", user_line())
        return self.cpu

    def cpu_like(self, other: "Device") -> "Device":
        """This context's CPU with the index of another context's."""
        cpus, index = self._found["CPU"], other.index or 0
        return cpus[index] if index < len(cpus) else self.cpu if other.context and other.context.is_closed else other

    def wait(self) -> None:
        """Return when all the work issued so far is done, or raise the error of a queued op that failed."""
        if executor := scope.current().executor:
            executor.drain()
        self.executor.wait()
        for device in self._in_use():
            device.wait()

    def clear_error(self) -> None:
        """Let new ops run again after a queued one has failed."""
        self.executor.clear_error()
        for device in self._in_use():
            device.clear_error()

    def cache_stats(self) -> dict[str, Any]:
        """The `kernels` and their `bytes`, trace `hits` and `misses`, `traces` by function, `pending_transfers`."""
        holders: set[Any] = {self.executor, scope.current().executor or self.executor, *self._in_use()}
        pending = sum(holder.pending_transfers for holder in holders)
        return {name: read() for name, read in STATISTICS.items()} | {"pending_transfers": pending}

    def clear_caches(self) -> None:
        """Drop every trace, kernel and spare buffer held in memory. Results do not change."""
        for _ in range(2):  # compiled code sits in cycles, and collecting it returns buffers to the caches
            clear_all()
            gc.collect()
        for device in self._in_use():
            device.trim()


def _nested(outer: DeviceName, inner: DeviceName) -> DeviceName:
    """An index belongs to its type, and a task to its job."""
    if inner.type not in (None, outer.type):
        outer = dataclasses.replace(outer, index=None)
    if inner.job not in (None, outer.job):
        outer = dataclasses.replace(outer, replica=None, task=None)
    return outer.overridden_by(inner)


_default: list[Context] = []


@cache
def default_context() -> Context:
    with scope.changed(context=None):
        _default.append(Context())  # threads that race here all take the first
    return _default[0]


def context() -> Context:
    """The innermost context, or else the default one."""
    return scope.current().context or default_context()


def default_device() -> "Device":
    return context().cpu


def lowering_device(usual: "Device", target: str | None) -> "Device":
    """The device that shows code for `target`, which need not be present."""
    if target is None:
        return usual
    for prefix, make in TARGETS.items():
        if isinstance(target, str) and target.startswith(prefix):
            return make()
    raise InvalidArgument(f"there is no target {target!r}; a GPU's has the form 'sm_90'")


def devices() -> list["Device"]:
    """Every device, starting with `CPU:0`."""
    return context().devices()


def device(name: "str | DeviceName | Device | None") -> AbstractContextManager[None]:
    """Run the ops of a `with` block on that device. None lets their inputs decide again.

    A partial name is completed from the scope around it.
    """
    return scope.changed(device=None if name is None else context().find(name, scope.current().device))
