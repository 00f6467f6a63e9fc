"""Kernels, and how each one's points are shared among threads."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.base import dims
from plait.base.cache import cached_property
from plait.compiler.gpu import forms
from plait.compiler.gpu.spaces import Space, has_columns
from plait.compiler.program import Buffer, Stage, Step

WARP = 32
_BLOCK = 256
_MAX_LANES = 8
_BUSY = 1 << 17  # threads that keep a large GPU busy. A constant, so that sums have the same bits on every GPU
_HELD = 24  # the most elements of a row that one thread keeps in registers
_MAX_VECTOR_COST = 400  # beyond this, memory is not the limit and vectors only lengthen the code


@dataclass(frozen=True)
class Layout:
    """A `team` of threads shares a row. On each of its `trips`, each takes `unroll` vectors of `lanes` elements."""

    lanes: int
    team: int
    unroll: int
    trips: int
    threads: int
    blocks: int


@dataclass(frozen=True, eq=False)
class Kernel(Step):
    stages: tuple[Stage, ...]
    space: Space
    layout: Layout
    local: frozenset[Buffer]
    """The buffers that exist only in registers."""
    guard: Buffer | None
    """If this holds true, a check has failed, and the kernel does nothing."""

    @cached_property
    def reads(self) -> list[Buffer]:
        made = {stage.out for stage in self.stages}
        loaded = [buffer for stage in self.stages for buffer in stage.reads if buffer not in made]
        return list(dict.fromkeys([*loaded, *[self.guard] * (self.guard is not None)]))  # type: ignore[list-item]

    @cached_property
    def writes(self) -> list[Buffer]:
        return [stage.out for stage in self.stages if stage.out not in self.local]

    @cached_property
    def starts(self) -> dict[Buffer, int]:
        """The element that each parameter points to, so that slices which differ only in that can share code."""
        places = [load.attr for stage in self.stages for load in stage.loads] + [(s.out, s.offset) for s in self.stages]
        first = {buffer: dims.terms(position).get((), 0) // _MAX_LANES * _MAX_LANES for buffer, position in places}
        return {buffer: max(0, first.get(buffer, 0)) for buffer in self.writes + self.reads}

    @property
    def parameters(self) -> list[tuple[Buffer, int]]:
        return list(self.starts.items())

    def __str__(self) -> str:
        space, layout = self.space, self.layout
        head = f"kernel of {space.rows} x {space.columns} in {layout.blocks} blocks of {layout.threads} threads"
        head += f", {layout.team} to a row, with {layout.lanes} lanes {'across' if space.across else 'along'} rows"
        local = f"; in registers {', '.join(sorted(map(repr, self.local)))}" if self.local else ""
        return "\n  ".join([head + local, *map(str, self.stages)])


def passes(stages: Sequence[Stage]) -> dict[Stage, int]:
    """For each stage, how many rounds of reductions must end before it can run."""
    ready: dict[Buffer, int] = {}
    result = {}
    for stage in stages:
        result[stage] = max((ready.get(buffer, 0) for buffer in stage.reads), default=0)
        ready[stage.out] = result[stage] + bool(stage.over)
    return result


def _power_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _largest_team(space: Space, lanes: int) -> int:
    """Across rows, a block must still take enough neighbouring rows to fill a cache line."""
    if space.across:
        return _BLOCK // min(max(WARP // lanes, 1), _power_above(_ceil(space.rows, lanes)))
    return 1024


def wanted_splits(space: Space) -> int:
    """Into how many parts to cut each row's reduction, where the rows alone would leave the GPU idle."""
    team = _largest_team(space, 4) if space.across else 4 * _BLOCK
    threads = _ceil(space.rows, 4) * team if space.across else space.rows * _BLOCK
    splits = min(_ceil(_BUSY, threads), space.columns // (team * 8))
    return splits if splits >= 3 else 1


def _lanes(stages: Sequence[Stage], space: Space) -> int:
    if not all(map(forms.is_plain, stages)) or sum(stage.cost for stage in stages) > _MAX_VECTOR_COST:
        return 1
    var = space.row if space.across else space.column
    places = [load.attr for stage in stages for load in stage.loads] + [(s.out, s.offset) for s in stages]
    sizes = [buffer.dtype.itemsize for buffer, position in places if var in dims.unknowns(position)]
    lanes = 4 if max(sizes, default=4) >= 4 else _MAX_LANES
    points = space.rows * space.columns
    while lanes > 1 and (points < lanes * _BUSY // 4 or (space.columns > 1 and var.extent % lanes)):
        lanes //= 2
    return lanes


def lay_out(stages: Sequence[Stage], space: Space) -> Layout:
    lanes = _lanes(stages, space)
    rows, columns = (space.rows // lanes, space.columns) if space.across else (space.rows, space.columns // lanes)
    if space.columns == 1:
        rows += space.rows % lanes  # a thread for each element after the last whole vector
    columns = _ceil(columns, space.splits)
    cost = sum(stage.cost for stage in stages if has_columns(stage))
    most = max(1, min(_HELD // lanes, 12, 4 * _MAX_VECTOR_COST // max(1, cost * lanes)))
    limit = min(_largest_team(space, lanes), _power_above(columns))
    if stages[0].is_running:
        limit = 1 if space.across else min(limit, WARP)
    if space.splits > 1:
        team = min(limit, _BLOCK)
    else:
        team = 1 if space.across else min(limit, max(_power_above(_ceil(columns, most)), min(4, limit // 2)))
        while team < min(limit, _BLOCK) and rows * team < _BUSY // 2:
            team *= 2
    each = _ceil(columns, team)
    is_held = each <= most and stages[0].value.op != "first"
    unroll = each if is_held else min(most, 4 if lanes > 1 else 8, each)
    threads = _BLOCK
    while threads > 2 * WARP and rows * team * space.splits < threads * 128 and (team == 1 or not space.across):
        threads //= 2  # small blocks spread a little work over more multiprocessors
    threads = max(threads, team)
    return Layout(lanes, team, unroll, _ceil(each, unroll), threads, _ceil(rows, threads // team) * space.splits)
