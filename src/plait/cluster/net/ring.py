"""Shared memory through which large arrays pass between processes of one machine.

It is a memfd, so it needs no room in /dev/shm and goes when its last user does. The socket says when a slot is
full, which keeps the slots in order with the headers; an eventfd counts the slots that have been emptied.
"""

import fcntl
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress

IS_SUPPORTED = hasattr(os, "memfd_create") and hasattr(os, "eventfd")
LEAST_BYTES = 1 << 15
SLOT_BYTES, SLOTS = 1 << 19, 8
TRAY_BYTES = 1 << 19
_SLOTTED = SLOT_BYTES * SLOTS
_BYTES = _SLOTTED + 2 * TRAY_BYTES


class Ring:
    """One direction of one connection."""

    def __init__(self, memory: memoryview, emptied: int) -> None:
        self._slots = [memory[start : start + SLOT_BYTES] for start in range(0, _SLOTTED, SLOT_BYTES)]
        self._position, self._free = 0, SLOTS
        self.emptied = emptied
        self.trays = [memory[start : start + TRAY_BYTES] for start in range(_SLOTTED, _BYTES, TRAY_BYTES)]
        """Memory that no frame uses, in which the two sides can work by turns."""

    def write(self, data: memoryview) -> int:
        """Fill one slot, if one is free, and say how many bytes that took."""
        if not self._free:
            with suppress(BlockingIOError):
                self._free = os.eventfd_read(self.emptied)
            if not self._free:
                return 0
        self._free -= 1
        slot = self._next(len(data))
        slot[:] = data[: len(slot)]
        return len(slot)

    def read(self, place: memoryview) -> int:
        slot = self._next(len(place))
        place[: len(slot)] = slot
        os.eventfd_write(self.emptied, 1)
        return len(slot)

    def _next(self, size: int) -> memoryview:
        self._position = (self._position + 1) % SLOTS
        return self._slots[self._position][:size]

    def close(self) -> None:
        self._slots.clear()
        self.trays.clear()
        os.close(self.emptied)


def create() -> list[int]:
    """The descriptors of two rings. The memory is sealed, so that no client can shrink it under a worker."""
    memory = os.memfd_create("plait", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(memory, 2 * _BYTES)
    fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return [memory, *[os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK) for _ in range(2)]]


def attach(descriptors: Sequence[int]) -> tuple[Ring, Ring]:
    """The rings to the worker and from it, which now own the descriptors."""
    file, first, second = descriptors
    memory = memoryview(mmap.mmap(file, 2 * _BYTES))
    os.close(file)
    return Ring(memory[:_BYTES], first), Ring(memory[_BYTES:], second)
