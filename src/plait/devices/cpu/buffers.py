"""Memory for results. Large blocks are aligned, and are kept for reuse because fresh pages are slow to touch."""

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

_spare: Cache[int, deque[np.ndarray]] = Cache(1024)


class _Memory(np.ndarray):
    """NumPy makes a view's base the array's own base only if that is a plain array, and this one is not."""


class Block(np.ndarray):
    """The loan of some memory to one result. Views of the result keep the result alive, and it keeps this alive."""

    def __del__(self, spare: Any = _spare, deque: Any = deque) -> None:  # globals may be gone at exit
        size = self.nbytes
        (spare[size] if size in spare else spare.put(size, deque())).append(self.base)
        if size > 1 << 26 and _trim is not None:
            _trim(_MAX_SPARE_BYTES)


def allocate(shape: Any, dtype: Any, nbytes: int, pooled_bytes: int = POOLED_BYTES) -> np.ndarray:
    if nbytes < pooled_bytes:
        return np.empty(shape, dtype)
    step = 1 << nbytes.bit_length() - 4  # sizes within an eighth of one another share blocks
    size = (nbytes + step - 1) & -step
    try:
        memory = _spare[size].pop()
    except (KeyError, IndexError):
        memory = _fresh(size)
    return np.ndarray(shape, dtype, memory.view(Block))


def _fresh(size: int) -> np.ndarray:
    _trim(max(_SLACK_BYTES, spare_bytes() - size))  # so the pool stays near the most that was ever in use at once
    try:
        memory = _Memory(size + 64, np.uint8)
    except MemoryError:
        _trim(0)
        raise ResourceExhausted(f"there is no memory for {size:,} bytes") from None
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
