"""Changes to the part of an array at a key of NumPy's, at a cost that follows the part and not the whole."""

from typing import Any, NamedTuple

import numpy as np

from plait.base.ownership import ALONE, references
from plait.core import dispatch
from plait.core.spec import Spec
from plait.core.value import Value
from plait.devices.cpu import buffers
from plait.devices.cpu.device import write_at
from plait.devices.cpu.reference import quiet

_FEW = 1 << 12  # elements that NumPy adds at their indices sooner than a compiled call can


def overwrite_at(old: Value, key: tuple[Any, ...], new: Value) -> bool:
    """`old[key] = new` in place, if the key is good and nothing else sees that memory. Says whether it did."""
    array = old.payload
    is_free = old.handler is new.handler is old.spec.device and references(array) == ALONE + 1
    return is_free and buffers.is_own(array) and write_at(array, key, new.payload)


class Excerpt(NamedTuple):
    """The cotangent of a value on a CPU, if it is zero but where a key of NumPy's points."""

    spec: Spec
    key: tuple[Any, ...]
    values: Value

    def added_to(self, total: Value | None, is_own: bool) -> Value | None:
        """The sum in memory of its own, which is the total's if that `is_own`. None if NumPy cannot do it well."""
        spec, key, values = self
        device, is_view = spec.device, np.ndarray not in map(type, key)
        if device is None or values.handler is not device or (total is not None and total.handler is not device):
            return None
        if not (is_view or self._suits_add_at()) or not dispatch.is_direct(values):
            return None
        if total is None:
            array = buffers.allocate(spec.shape, spec.dtype.dtype, int(spec.size) * spec.dtype.itemsize)
            array.fill(0)
        else:
            array = (total if is_own else device.compact(total)).payload
        if not is_view:
            quiet().run(np.add.at, array, key, values.payload)
        elif total is None:
            array[key] = values.payload
        else:
            quiet().run(np.add, part := array[key], values.payload, part)
        return Value(spec, device, array)

    def _suits_add_at(self) -> bool:
        """It is slow, and adds one term after another in the total's own dtype, so few may meet in one place."""
        spec, key, values = self
        if spec.dtype.is_half or values.spec.size > max(_FEW, spec.size // 32):
            return False
        indices = [part for part in key if type(part) is np.ndarray and part.dtype != bool]
        return len(indices) < 2 or np.broadcast(*indices).size <= _FEW
