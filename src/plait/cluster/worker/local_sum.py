"""A sum among the workers of one machine, which add in the memory that they share.

The arrays are cut into segments that stay in a core's cache, and each segment has an owner. The others lay their parts
of it on their trays, the owner replaces each with the total, and they pick that up. So a member reads its arrays once
and writes its results once, however many members there are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait.cluster.net import ring
from plait.cluster.worker.mesh import Arrays, Mesh
from plait.core.spec import Spec
from plait.devices.cpu import buffers
from plait.devices.cpu.reference import quiet

_ALIGNMENT = 64
_LEAST_SEGMENT_BYTES = 1 << 16


class _Piece(NamedTuple):
    array: int
    span: slice
    places: list[np.ndarray]
    """Where it lies on a tray: this member's for the owner or, if this is the owner, each other member's."""


class LocalSum:
    """In a turn, each member owns a segment. A step adds one turn, picks up the one before and lays out the next."""

    def __init__(self, mesh: Mesh, rank: int, specs: Sequence[Spec]) -> None:
        self._mesh, self._rank, members = mesh, rank, len(mesh.channels) + 1
        segments = _segments(specs, members)
        turns = -(-len(segments) // members)
        self._given: list[list[_Piece]] = [[] for _ in range(turns + 2)]  # steps before the first find the empty ends
        self._owned: list[list[_Piece]] = [[] for _ in range(turns + 2)]
        others = [mesh.channels[other].inward for other in sorted(mesh.channels)]
        for number, segment in enumerate(segments):
            turn, owner = divmod(number, members)
            rings = others if owner == rank else [mesh.channels[owner].outward]
            for n, span, offset in segment:
                dtype, count = specs[n].dtype.dtype, span.stop - span.start
                places = [np.frombuffer(each.trays[turn % 2], dtype, count, offset) for each in rings if each]
                (self._owned if owner == rank else self._given)[turn].append(_Piece(n, span, places))

    def __call__(self, arrays: Arrays, is_mean: bool, label: int) -> list[np.ndarray]:
        rank, results = self._rank, [buffers.allocate(array.shape, array.dtype, array.nbytes) for array in arrays]
        own, totals = [array.ravel() for array in arrays], [result.ravel() for result in results]
        for step, given in enumerate(self._given):
            if step:
                self._mesh.meet(label)
            for n, span, places in self._owned[step - 1]:
                quiet().run(add_up, [*places[:rank], own[n][span], *places[rank:]], places[0], is_mean)
                for place in (*places[1:], totals[n][span]):  # copying to memory is quicker than adding into it
                    place[:] = places[0]
            for n, span, (place,) in self._given[step - 2]:
                totals[n][span] = place
            for n, span, (place,) in given:
                place[:] = own[n][span]
        return results


def add_up(parts: Arrays, total: np.ndarray, is_mean: bool) -> None:
    """In member order, as our kernels do. `total` may be one of the first two parts."""
    np.add(parts[0], parts[1], total)
    for part in parts[2:]:
        np.add(total, part, total)
    if is_mean:
        np.divide(total, len(parts), total)


def _segments(specs: Sequence[Spec], members: int) -> list[list[tuple[int, slice, int]]]:
    """For each, the arrays that are in it, with their spans and their offsets. Members get about equal shares."""
    whole = sum(_aligned(int(spec.size) * spec.dtype.itemsize) for spec in specs)
    most = max(ring.TRAY_BYTES // (members - 1) & -_ALIGNMENT, _LEAST_SEGMENT_BYTES)
    turns = -(-whole // (most * members))
    segments: list[list[tuple[int, slice, int]]] = []
    used = room = _aligned(-(-whole // (turns * members)))
    for n, spec in enumerate(specs):
        start, size, itemsize = 0, int(spec.size), spec.dtype.itemsize
        while start < size:
            if used == room:
                segments.append([])
                used = 0
            count = min(size - start, (room - used) // itemsize)
            segments[-1].append((n, slice(start, start + count), used))
            start, used = start + count, used + _aligned(count * itemsize)
    return segments


def _aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) & -_ALIGNMENT
