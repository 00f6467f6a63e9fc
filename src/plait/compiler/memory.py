"""Gives temporaries their places in one arena, sharing memory between those that are never alive together."""

import bisect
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
    """Place buffers of `sizes` bytes, by default their own. One of symbolic size shares only with its equals."""
    padded = {b: dims.ceil_divide(sizes[b] if sizes else b.nbytes, ALIGNMENT) * ALIGNMENT for b in alive}
    events = sorted(
        [(moment, is_end, b) for b, span in alive.items() for is_end, moment in enumerate(span)], key=lambda e: e[:2]
    )
    fixed: dict[Buffer, int] = {}
    taken: list[tuple[int, int]] = []
    floating: dict[Buffer, Dim] = {}
    spare: dict[Dim, list[Dim]] = defaultdict(list)
    fixed_size = 0
    floating_size: Dim = 0
    for _, is_end, buffer in events:
        size = padded[buffer]
        if isinstance(size, int) and is_end:
            del taken[bisect.bisect_left(taken, (fixed[buffer], fixed[buffer] + size))]
        elif isinstance(size, int):
            start = fixed[buffer] = _first_gap(taken, size)
            bisect.insort(taken, (start, start + size))
            fixed_size = max(fixed_size, start + size)
        elif is_end:
            spare[size].append(floating[buffer])
        elif spare[size]:
            floating[buffer] = spare[size].pop()
        else:
            floating[buffer], floating_size = floating_size, floating_size + size
    return Arena({**fixed, **{b: fixed_size + start for b, start in floating.items()}}, fixed_size + floating_size)


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    free = 0
    for start, end in taken:
        if start - free >= size:
            break
        free = max(free, end)
    return free
