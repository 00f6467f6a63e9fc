"""The set of devices that a program runs on."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any

from plait.base import dtypes
from plait.base.cache import all_caches
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument, NotFound
from plait.base.names import DeviceName
from plait.core import scope

if TYPE_CHECKING:
    from plait.core.handler import Device

LOCAL = DeviceName(job="localhost", replica=0, task=0)

DISCOVERERS: dict[str, Callable[["Context"], list["Device"]]] = {}
"""For each type of local device, what finds them. It is called when that type is first needed, and may raise
`NotFound` to say why there are none."""

TARGETS: dict[str, Callable[[], "Device"]] = {}
"""By the start of a target's name, what gives a device that can show code for it."""

STATISTICS: dict[str, Callable[[], Any]] = {}
"""The entries of `Context.cache_stats`, added by the layers that keep the caches."""


class Context:
    """Devices, and the options that hold for the ops on them."""

    def __init__(self) -> None:
        self.default_float: DType = dtypes.float32
        self._found: dict[str, list[Device]] = {}
        self._missing: dict[str | None, str] = {}
        self.cpu = self._of_type("CPU")[0]

    def _of_type(self, kind: str) -> list["Device"]:
        if kind not in self._found:
            try:
                self._found.setdefault(kind, DISCOVERERS[kind](self))
            except NotFound as error:
                self._missing[kind], self._found[kind] = f"{error}; ", []
        return self._found[kind]

    def devices(self) -> list["Device"]:
        """Every device, starting with `CPU:0`."""
        return [device for kind in DISCOVERERS for device in self._of_type(kind)]

    def find(self, wanted: "str | DeviceName | Device") -> "Device":
        """The first device that matches a full or partial name."""
        if not isinstance(wanted, str | DeviceName):
            if not isinstance(getattr(wanted, "name", None), DeviceName):
                raise InvalidArgument(f"{wanted!r} is neither a device nor the name of one")
            return wanted
        name = DeviceName.parse(wanted) if isinstance(wanted, str) else wanted
        for kind in DISCOVERERS:
            for device in self._of_type(kind) if name.type in (None, kind) else ():
                if name.matches(device.name):
                    return device
        reason, names = self._missing.get(name.type, ""), ", ".join(map(str, self.devices()))
        raise NotFound(f"no device matches '{wanted}'; {reason}the devices are {names}")

    def wait(self) -> None:
        """Return when all the work issued so far is done."""
        for found in list(self._found.values()):
            for device in found:
                device.wait()

    def cache_stats(self) -> dict[str, Any]:
        """The number of compiled `kernels` and their `bytes`, trace `hits` and `misses`, and `traces` by function."""
        return {name: read() for name, read in STATISTICS.items()}

    def clear_caches(self) -> None:
        """Drop every trace, kernel and spare buffer held in memory. Results do not change."""
        for _ in range(2):  # compiled code sits in cycles, and collecting it returns buffers to the caches
            for each in all_caches():
                each.clear()
            gc.collect()
        for found in list(self._found.values()):
            for device in found:
                device.trim()


_default: list[Context] = []


@cache
def _default_context() -> Context:
    _default.append(Context())  # threads that race here all take the first
    return _default[0]


def context() -> Context:
    """The context in use."""
    return scope.current().context or _default_context()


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
    """Run the ops of a `with` block on that device. None lets their inputs decide again."""
    return scope.changed(device=None if name is None else context().find(name))
