"""Places the boxes of an acyclic graph in rows, so that its edges run down and pass between the boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from plait.base.errors import ResourceExhausted

MAX_PLACES = 200_000
GAP = 14

_SWEEPS = 4
_GRAVITY = 0.25  # toward the middle, or a deep graph wanders sideways


@dataclass(eq=False)
class Box:
    """One with no width is a place where an edge crosses a row."""

    width: float
    sources: list["Box"]
    users: list["Box"] = field(default_factory=list)
    row: int = 0
    x: float = 0


def arrange(boxes: Sequence[Box]) -> list[list[Box]]:
    """The rows, for boxes that each come after their sources. Sets each `x`, a centre; the left edge is at 0."""
    _choose_rows(boxes)
    rows = _with_crossings(boxes)
    for _ in range(_SWEEPS):
        for row in rows[::-1]:
            _place(row, {box: box.users for box in row})
        for row in rows:
            _place(row, {box: box.sources for box in row})
    left = min((row[0].x - row[0].width / 2 for row in rows if row), default=0)
    for row in rows:
        for box in row:
            box.x -= left
    return rows


def _choose_rows(boxes: Sequence[Box]) -> None:
    """Each box lies just above its first user, which keeps a weight next to the layer that reads it."""
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
    lowest: dict[Box, int] = {}
    for box in reversed(boxes):
        box.row = lowest.get(box, box.row)
        for source in box.sources:
            lowest[source] = min(lowest.get(source, box.row), box.row - 1)


def _with_crossings(boxes: Sequence[Box]) -> list[list[Box]]:
    """Afterwards every edge joins neighbouring rows. The edges from one box share their crossings."""
    rows: list[list[Box]] = [[] for _ in range(max((box.row + 1 for box in boxes), default=0))]
    trails, count = {box: [box] for box in boxes}, 0
    for box in boxes:
        rows[box.row].append(box)
        for n, source in enumerate(box.sources):
            trail = trails[source]
            while trail[-1].row < box.row - 1:
                trail.append(crossing := Box(0, [trail[-1]], row=trail[-1].row + 1))
                trail[-2].users.append(crossing)
                rows[crossing.row].append(crossing)
                if (count := count + 1) + len(boxes) > MAX_PLACES:
                    raise ResourceExhausted(f"a drawing may have {MAX_PLACES:,} boxes and crossings of rows")
            box.sources[n] = trail[box.row - 1 - source.row]
            box.sources[n].users.append(box)
    return rows


def _place(row: list[Box], neighbours: dict[Box, list[Box]]) -> None:
    """Each box goes as near to its neighbours as the others let it: boxes that would overlap move as one run."""
    wanted = {box: fmean([other.x for other in others or [box]]) for box, others in neighbours.items()}
    drift = _GRAVITY * fmean(wanted.values())
    row.sort(key=wanted.__getitem__)
    offsets, runs, used = [], [(-float("inf"), 0)], 0.0
    for box in row:
        offsets.append(used + box.width / 2)
        used += box.width + GAP
        shift, count = wanted[box] - drift - offsets[-1], 1
        while runs[-1][0] > shift:
            before, more = runs.pop()
            shift, count = (shift * count + before * more) / (count + more), count + more
        runs.append((shift, count))
    shifts = [shift for shift, count in runs for _ in range(count)]
    for box, offset, shift in zip(row, offsets, shifts, strict=True):
        box.x = offset + shift
