"""Lets each matrix product fetch the memory that the nests after it will need.

Within a tile the nests take turns, so the memory system would otherwise idle during arithmetic and then stall it.
"""

from typing import NamedTuple

from plait.base import dims
from plait.base.dims import estimate
from plait.compiler.cpu.kernels.tiling import Kernel
from plait.compiler.cpu.nests import Nest, Product
from plait.compiler.cpu.target import Target
from plait.compiler.program import Buffer

_LEAST_BYTES = 2048


class Fetch(NamedTuple):
    buffer: Buffer
    is_cut: bool
    """Whether only this tile's rows of it are wanted."""


def plan(kernel: Kernel, target: Target) -> dict[Nest, list[Fetch]]:
    """What each product fetches: all that is not yet in the cache and is needed up to the end of the next one."""
    if not any(isinstance(nest, Product) for nest in kernel.nests):
        return {}
    rows = estimate(kernel.rows)
    if sum(estimate(b.nbytes) for b in kernel.reads + kernel.writes + list(kernel.scratch)) < target.l2_bytes:
        return {}
    cold: dict[Nest, list[Fetch]] = {}
    last_use: dict[Buffer, int] = {}
    passed = 0  # bytes that have gone through the cache
    for nest in kernel.nests:
        cold[nest] = []
        for buffer in nest.reads + nest.writes:
            is_cut = dims.exact_quotient(nest.rows_of(buffer), kernel.rows) is not None
            size = estimate(buffer.size) * buffer.dtype.itemsize * min(kernel.tile if is_cut else rows, rows) // rows
            is_evicted = buffer not in last_use or passed - last_use[buffer] > target.l2_bytes // 2
            if is_evicted and _LEAST_BYTES <= size <= target.l2_bytes // 2:
                cold[nest].append(Fetch(buffer, is_cut))
            passed += size * is_evicted
            last_use[buffer] = passed
    result: dict[Nest, list[Fetch]] = {}
    waiting: list[Fetch] = []
    for nest in reversed(kernel.nests):
        if isinstance(nest, Product):
            result[nest], waiting = waiting, []
        waiting = cold[nest] + waiting
    return result
