"""Lets the nests that compute fetch the memory that the nests after them will need.

Within a tile the nests take turns, so the memory system would otherwise idle during arithmetic and then stall it.
"""

from typing import Literal, NamedTuple

from plait.base import dims
from plait.base.dims import estimate
from plait.compiler.cpu.fuse import Kernel
from plait.compiler.cpu.nests import Loops, Nest, Product
from plait.compiler.cpu.target import Target
from plait.compiler.program import Buffer

_LEAST_BYTES = 2048


class Fetch(NamedTuple):
    buffer: Buffer
    part: Literal["whole", "this tile", "next tile"]


def plan(kernel: Kernel, target: Target) -> dict[Nest, list[Fetch]]:
    """What each nest fetches. A product has time for all that is needed up to the next one; a loop, for two buffers."""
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
                cold[nest].append(Fetch(buffer, "this tile" if is_cut else "whole"))
            passed += size * is_evicted
            last_use[buffer] = passed
    result: dict[Nest, list[Fetch]] = {}
    if any(isinstance(nest, Product) for nest in kernel.nests):
        waiting: list[Fetch] = []
        for nest in reversed(kernel.nests):
            if isinstance(nest, Product):
                result[nest], waiting = waiting, []
            waiting = cold[nest] + waiting
        return result
    streams = [(n, fetch) for n, nest in enumerate(kernel.nests) for fetch in cold[nest] if _is_streamed(fetch, kernel)]
    for user, (buffer, _) in streams[::-1]:
        slack = [
            (nest.cycles / (1 + 2 * len(result.get(nest, ()))), n)
            for n, nest in enumerate(kernel.nests)
            if n != user and _keeps_pace(nest, buffer) and len(result.get(nest, ())) < 2
        ]
        if slack:
            n = max(slack)[1]
            result.setdefault(kernel.nests[n], []).append(Fetch(buffer, "this tile" if n < user else "next tile"))
    return result


def _is_streamed(fetch: Fetch, kernel: Kernel) -> bool:
    return fetch.part != "whole" and fetch.buffer not in kernel.scratch


def _keeps_pace(nest: Nest, buffer: Buffer) -> bool:
    """Whether a loop that fetches as many bytes as its vectors hold covers the buffer."""
    return isinstance(nest, Loops) and nest.vector is not None and nest.stage.points == buffer.size
