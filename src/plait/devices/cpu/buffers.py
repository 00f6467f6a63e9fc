"""Memory for results. Large blocks are aligned, and are kept for reuse because fresh pages are slow to touch."""

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from plait.base.cache import Cache
from plait.base.errors import ResourceExhausted

POOLED_BYTES = 1 << 15
LASTING_POOLED_BYTES = 1 << 8  # what users make is read many times, so aligning it pays sooner
_SLACK_BYTES = 1 << 26
_MAX_SPARE_BYTES = 1 << 31

SMALL_ARENA_BYTES = 1 << 18
small_arenas: list[np.ndarray] = []
"""Idle arenas of that size, which a call takes and gives back. It is much quicker than `allocate`."""


class _Memory(np.ndarray):
    """NumPy makes a view's base the array's own base only if that is a plain array, and this one is not."""


class Block(np.ndarray):
    """The loan of some memory to one result. Views of the result keep the result alive, and it keeps this alive."""

    __slots__ = ("loan",)
    loan: "_Loan"


class _Loan(weakref.ref[np.ndarray]):
    """When the result dies, a builtin puts this among the spares. Python code there would swallow a Ctrl-C."""

    __slots__ = ("memory",)
    memory: np.ndarray


class _Spares(Cache[int, deque[_Loan]]):
    """By size. The queues themselves stay, since the loans that are out come back to them."""

    def __missing__(self, size: int) -> deque[_Loan]:
        return self.setdefault(size, deque(maxlen=_MAX_SPARE_BYTES // size))

    def clear(self) -> None:
        _trim(0)


_spare = _Spares(1024)


def allocate(shape: Any, dtype: Any, nbytes: int, pooled_bytes: int = POOLED_BYTES) -> np.ndarray:
    if nbytes < pooled_bytes:
        return np.empty(shape, dtype)
    step = 1 << nbytes.bit_length() - 4  # sizes within an eighth of one another share blocks
    size = (nbytes + step - 1) & -step
    spares = _spare[size]
    try:
        memory = spares.pop().memory
    except IndexError:
        memory = _fresh(size)
    result = np.ndarray(shape, dtype, block := memory.view(Block))
    block.loan = loan = _Loan(result, spares.append)
    loan.memory = memory
    return result


def _fresh(size: int) -> np.ndarray:
    # So the pool stays near the most that was ever in use at once.
    _trim(min(_MAX_SPARE_BYTES, max(_SLACK_BYTES, spare_bytes() - size)))
    try:
        memory = _Memory(size + 64, np.uint8)
    except MemoryError:
        _trim(0)
        raise ResourceExhausted(f"there is no memory for {size:,} bytes").at("allocate") from None
    start = -memory.ctypes.data % 64
    return memory[start : start + size]


def spare_bytes() -> int:
    return sum(size * len(blocks) for size, blocks in list(_spare.items()))


def _trim(limit: int) -> None:
    excess = spare_bytes() - limit
    for size, blocks in list(_spare.items()):
        with suppress(IndexError):
            while excess > 0:
                blocks.popleft()
                excess -= size


def is_own(array: np.ndarray) -> bool:
    """Whether the array's memory is Plait's, has no gaps, and can be reached only through this array."""
    base = array.base
    return type(base) is Block or (base is None and array.flags.carray)
