"""Gives temporaries their places in one arena, sharing memory between those that are never alive together."""

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from plait.base import dims
from plait.base.dims import Dim
from plait.compiler.program import Buffer, Loop, Step

ALIGNMENT = 64


@dataclass(frozen=True)
class Arena:
    offsets: dict[Buffer, Dim]
    size: Dim


def lifetimes(steps: list[Step], skip: Collection[Buffer] = ()) -> dict[Buffer, tuple[int, int]]:
    """The first and last moment at which each whole buffer is in use."""
    result: dict[Buffer, tuple[int, int]] = {}
    now = 0

    def touch(buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if buffer.root not in skip:
                result[buffer.root] = result.get(buffer.root, (now,))[0], now

    def visit(block: list[Step]) -> None:
        nonlocal now
        for step in block:
            now += 1
            touch(step.reads + step.writes)
            start = now
            for inner in step.blocks:
                visit(inner)
            if isinstance(step, Loop):  # the next trip needs whatever came from outside
                touch([buffer for buffer, (first, last) in result.items() if first <= start <= last])

    visit(steps)
    return result


def plan(alive: Mapping[Buffer, tuple[int, int]], sizes: Mapping[Buffer, Dim] | None = None) -> Arena:
    """Place buffers of `sizes` bytes, by default their own. Those whose sizes keep one ratio share a region."""
    regions: dict[Dim, dict[Buffer, int]] = defaultdict(dict)
    for buffer in alive:
        terms = dims.terms(dims.ceil_divide(sizes[buffer] if sizes else buffer.nbytes, ALIGNMENT) * ALIGNMENT)
        count = math.gcd(*terms.values())
        regions[dims.from_terms({term: factor // count for term, factor in terms.items()})][buffer] = count
    offsets: dict[Buffer, Dim] = {}
    size: Dim = 0
    for unit in sorted(regions, key=lambda unit: not isinstance(unit, int)):  # so that fixed sizes get fixed offsets
        starts, end = _pack(regions[unit], alive)
        offsets |= {buffer: size + start * unit for buffer, start in starts.items()}
        size += end * unit
    return Arena(offsets, size)


def _pack(sizes: dict[Buffer, int], alive: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's start, and the end of the last."""
    events = [(moment, is_end, buffer) for buffer in sizes for is_end, moment in enumerate(alive[buffer])]
    starts: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []
    for _, is_end, buffer in sorted(events, key=lambda event: event[:2]):
        if is_end:
            del taken[bisect.bisect_left(taken, (starts[buffer], starts[buffer] + sizes[buffer]))]
        else:
            start = starts[buffer] = _first_gap(taken, sizes[buffer])
            bisect.insort(taken, (start, start + sizes[buffer]))
    return starts, max(start + sizes[buffer] for buffer, start in starts.items())


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    free = 0
    for start, end in taken:
        if start - free >= size:
            break
        free = max(free, end)
    return free
