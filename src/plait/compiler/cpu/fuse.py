"""Groups nests into kernels: one loop over tiles of rows, inside which each nest does its part in turn."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field

from plait.base import dims
from plait.base.dims import Dim, Var, estimate
from plait.compiler.cpu.nests import Loops, Nest, Product
from plait.compiler.cpu.schedule import PARALLEL_CYCLES, chunks_symbol
from plait.compiler.cpu.target import Target
from plait.compiler.order import dependencies, in_order
from plait.compiler.program import Buffer, Step

_ENOUGH_ROWS = 8  # fusion may not leave fewer pieces than this to share among threads
_MAX_CHUNKS = 64


@dataclass(frozen=True, eq=False)
class Kernel(Step):
    """`rows` are split into `chunks` for the threads, at multiples of `grain`, and each chunk into tiles."""

    nests: tuple[Nest, ...]
    rows: Dim
    chunks: Dim
    grain: int
    tile: int
    scratch: frozenset[Buffer]
    """The buffers that never leave a tile, of which each thread holds one tile's worth."""

    @property
    def reads(self) -> list[Buffer]:
        outside = self.scratch.union(self.writes)
        return [buffer for nest in self.nests for buffer in nest.reads if buffer not in outside]

    @property
    def writes(self) -> list[Buffer]:
        return [nest.stage.out for nest in self.nests if nest.stage.out not in self.scratch]

    def __str__(self) -> str:
        head = f"kernel of {self.rows} rows in {self.chunks} chunks, {self.tile} to a tile"
        scratch = f"; scratch {', '.join(sorted(map(repr, self.scratch)))}" if self.scratch else ""
        return "\n  ".join([head + scratch, *map(str, self.nests)])


@dataclass(eq=False)
class _Group:
    """`before` has the groups that this one waits for, each with the rows that the two could share, or 0."""

    steps: list[Step]
    rows: Dim
    widest: int  # the bytes of the largest buffer that it writes
    before: "dict[_Group, Dim]" = field(default_factory=dict)
    after: "set[_Group]" = field(default_factory=set)

    def wait_for(self, other: "_Group", rows: Dim) -> None:
        known = self.before.get(other, rows)
        self.before[other] = 0 if 0 in (known, rows) else dims.common_divisor(known, rows)
        other.after.add(self)

    def leads_indirectly_to(self, goal: "_Group") -> bool:
        stack = list(self.after - {goal})
        seen = set(stack)
        while stack and goal not in seen:
            fresh = stack.pop().after - seen
            seen |= fresh
            stack += fresh
        return goal in seen

    def absorb(self, other: "_Group", rows: Dim) -> None:
        self.steps += other.steps
        self.rows, self.widest = rows, max(self.widest, other.widest)
        for earlier, shared in other.before.items():
            earlier.after.remove(other)
            if earlier is not self:
                self.wait_for(earlier, shared)
        for later in other.after:
            shared = later.before.pop(other)
            if later is not self:
                later.wait_for(self, shared)


def fuse(steps: list[Step], kept: set[Buffer], target: Target, threads: int) -> list[Step]:
    """`kept` holds the buffers that are used outside these steps."""
    steps = [step.with_blocks(lambda block: fuse(block, kept, target, threads)) for step in steps]
    groups = _group(steps, target)
    users = Counter(b for group in groups for b in {b for step in group for b in step.reads + step.writes})
    local = {buffer for buffer, count in users.items() if count == 1 and buffer not in kept and not buffer.home}
    result: list[Step] = []
    counts: dict[dims.Symbol, Dim] = {}
    # Data that one small kernel leaves on another core costs the next more than sharing the work saved.
    least_shared = PARALLEL_CYCLES * (1 if len(groups) <= 2 else 6)
    for group, rows in groups.items():
        nests = tuple(_with_counts(step, counts) for step in group if isinstance(step, Nest))
        if not nests:
            result += group
            continue
        result.append(kernel := _tile(nests, rows, local, target, threads, least_shared))
        for partials in [nest.stage.out for nest in nests if nest.crosses]:
            counts[chunks_symbol(partials)] = kernel.chunks
            partials.parts = kernel.chunks
    return result


def _with_counts(nest: Nest, counts: dict[dims.Symbol, Dim]) -> Nest:
    """Tell a nest that combines partial results how many there are."""
    stage = nest.stage
    if not stage.over or counts.keys().isdisjoint(dims.unknowns(stage.over[0].extent)):
        return nest
    chunk = Var("chunk", dims.substitute(stage.over[0].extent, counts))
    return dataclasses.replace(nest, stage=stage.substituted({stage.over[0]: chunk.dim}, stage.axes, (chunk,)))


def _group(steps: list[Step], target: Target) -> dict[tuple[Step, ...], Dim]:
    owner: dict[Step, _Group] = {}
    for step, earlier in dependencies(steps).items():
        rows = step.rows if isinstance(step, Nest) else 0
        group = owner[step] = _Group([step], rows, max((estimate(b.nbytes) for b in step.writes), default=0))
        for other in earlier:
            group.wait_for(owner[other], _shared_rows(other, step))
        for other in earlier[::-1]:
            first = owner[other]
            if first in group.before and (rows := _joint_rows(first, group, target)) != 0:
                small, group = sorted((first, group), key=lambda each: len(each.steps))
                group.absorb(small, rows)
                owner.update(dict.fromkeys(small.steps, group))
    position = {step: number for number, step in enumerate(steps)}
    groups = in_order({group: group.before for group in owner.values()})
    return {tuple(sorted(group.steps, key=position.__getitem__)): group.rows for group in groups}


def _shared_rows(first: Step, second: Step) -> Dim:
    if not isinstance(first, Nest) or not isinstance(second, Nest) or first.crosses:
        return 0
    if second.stage.out.overwrites in first.reads and first.stage.out is not second.stage.out:
        return 0
    return dims.common_divisor(first.rows_of(first.stage.out), second.rows_of(first.stage.out))


def _joint_rows(first: _Group, second: _Group, target: Target) -> Dim:
    """The rows of the two as one kernel, or 0 if they cannot or should not be one."""
    if second.before[first] == 0:
        return 0
    rows = dims.common_divisor(dims.common_divisor(first.rows, second.rows), second.before[first])
    for side in (first, second):
        spills = side.widest > estimate(rows) * target.l2_bytes // 2
        if rows != side.rows and (estimate(rows) < _ENOUGH_ROWS or spills):
            return 0
    return 0 if first.leads_indirectly_to(second) else rows


def _tile(
    nests: tuple[Nest, ...], rows: Dim, local: set[Buffer], target: Target, threads: int, least_shared: int
) -> Kernel:
    likely = estimate(rows)
    count = rows if isinstance(rows, int) else 1 << 30
    cycles = max(1, sum(nest.cycles for nest in nests)) / likely  # for each row
    grain, least, row_bytes, heaviest = 1, 1, 1, max(nest.cycles for nest in nests)
    for nest in nests:
        depth, steps = nest.cut(rows)
        if depth and nest.cycles * 32 >= heaviest:  # a light nest can afford ragged tiles
            multiple, fewest = nest.wishes(nest.tiled[depth - 1])
            wanted = multiple // math.gcd(multiple, estimate(steps) if isinstance(steps, int) else 1)
            grain, least = max(grain, wanted), max(least, -(-fewest // estimate(steps)))
        cut = [
            b for b in nest.reads + nest.writes if estimate(nest.rows_of(b)) >= likely or not isinstance(nest, Loops)
        ]
        row_bytes = max(row_bytes, sum(estimate(buffer.nbytes) for buffer in cut) // likely)
    chunks = min(_MAX_CHUNKS, int(count * cycles) // (least_shared // 2), count)
    if partials := sum(estimate(nest.stage.out.nbytes) for nest in nests if nest.crosses):
        # The order of a sum follows the chunks, so here they must not depend on the number of threads.
        chunks = min(chunks, max(2, min(int(count * cycles) // (16 * partials), 2 * count // least)))
        chunks = 1 << max(1, chunks).bit_length() - 1
    else:
        chunks = min(chunks, threads * max(1, min(8, count // least // threads)) if threads > 1 else 1)
        chunks = max(1, chunks - chunks % threads if chunks > threads else chunks)
    while grain > 1 and count < 4 * grain * chunks and count % (grain * chunks):
        grain //= 2
    per_chunk = -(-count // (grain * chunks)) * grain
    fits = target.l2_bytes // 2 if any(isinstance(nest, Product) for nest in nests) else target.l1_bytes // 2
    tiles = max(1, per_chunk // max(least, fits // row_bytes)) if len(nests) > 1 or nests[0].crosses else 1
    tile = -(-per_chunk // (tiles * grain)) * grain
    if not isinstance(rows, int):
        chunks = dims.least(chunks, dims.ceil_divide(rows, grain * math.ceil(least_shared / cycles / grain)))  # type: ignore[assignment]
    read = {buffer for nest in nests for buffer in nest.reads}  # only a reader has shown that it is cut by rows
    scratch = frozenset(nest.stage.out for nest in nests if not nest.crosses) & read & local
    return Kernel(nests, rows, chunks, grain, tile, scratch)
