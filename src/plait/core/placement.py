"""Which device an op runs on, and what becomes of the inputs that are elsewhere."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from plait.base import dtypes
from plait.base.errors import InvalidArgument, user_line
from plait.core import scope

if TYPE_CHECKING:
    from plait.core.handler import Device
    from plait.core.value import Value

POLICIES = ("silent", "warn", "explicit", "silent_for_ints")


class PlacementWarning(UserWarning):
    """An input was copied to another device, or an op ran on the CPU in place of the device that was asked for."""


def require_policy(policy: str) -> None:
    if not isinstance(policy, str) or policy not in POLICIES:
        raise InvalidArgument(f"the placement policy must be one of {', '.join(POLICIES)}, not {policy!r}")


def placement(policy: str) -> AbstractContextManager[None]:
    """In a `with` block, what happens to an input that is not on its op's device.

    "silent" copies it, "warn" also warns, "explicit" raises, and "silent_for_ints" copies only integers.
    """
    require_policy(policy)
    return scope.changed(placement=policy)


def place(inputs: Iterable["Value"]) -> "Device | None":
    """The device that the scope or the inputs choose."""
    active = scope.current()
    chosen = active.device
    if chosen is None:
        for value in inputs:
            device = value.spec.device
            if device is chosen or device is None:
                continue
            if chosen is None or device.priority > chosen.priority:
                chosen = device
            elif device.wraps and chosen.wraps and (active.trace is None or active.trace.records_lines):
                raise InvalidArgument(f"its inputs are on both {chosen} and {device}; choose one with pt.device")
        if chosen is not None and (owner := chosen.context) and (active.context or owner.is_closed):
            return chosen.at_home()
    return chosen


def require_placed(inputs: Sequence["Value"], device: "Device") -> None:
    """Apply the policy to the inputs of an op that runs on `device`."""
    policy = scope.current().placement
    if policy == "silent":
        return
    for number, value in enumerate(inputs):
        source = value.spec.device
        if source is None or source is device or source.name == device.name:
            continue
        fault = f"input {number} ({value.spec}) is on {source} but the op runs on {device}"
        if policy == "warn":
            warn_once(line := scope.blamed() or user_line(), f"{fault}, so it was copied", line)
        elif policy == "explicit" or value.dtype.kind not in dtypes.INTEGER:
            raise InvalidArgument(f"{fault}; copy it with to_device, or use pt.placement('silent')")


def warn_once(key: str, message: str, line: str) -> None:
    from plait.core.context import context

    warned = context().warned
    if key not in warned:
        warned.add(key)
        file, _, number = line.partition(" (")[0].rpartition(":")
        warnings.warn_explicit(message, PlacementWarning, file, int(number) if number.isdigit() else 0)
