"""Groups nests into kernels: one loop over tiles of rows, inside which each nest does its part in turn."""

import dataclasses
import itertools
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from plait.base import dims
from plait.base.dims import Dim, Var, estimate
from plait.compiler.cpu.kernels.recompute import recompute
from plait.compiler.cpu.kernels.tiling import is_too_coarse, tile
from plait.compiler.cpu.kernels.trips import through_trips
from plait.compiler.cpu.loops.streams import fetching_ahead, streaming_out
from plait.compiler.cpu.nests import PARALLEL_CYCLES, Loops, Nest
from plait.compiler.cpu.plan import chunks_symbol
from plait.compiler.cpu.target import Target
from plait.compiler.order import dependencies, in_order, must_stay_apart
from plait.compiler.program import Buffer, Loop, Step

_LIGHT_CYCLES = 6 * PARALLEL_CYCLES


@dataclass(eq=False)
class _Group:
    """`before` has the groups that this one waits for, each with the rows that the two could share, or 0."""

    steps: list[Step]
    rows: Dim
    widest: int  # the bytes of the largest buffer that it writes
    cycles: int
    before: "dict[_Group, Dim]" = field(default_factory=dict)
    after: "set[_Group]" = field(default_factory=set)

    def wait_for(self, other: "_Group", rows: Dim) -> None:
        known = self.before.get(other, rows)
        self.before[other] = 0 if 0 in (known, rows) else dims.common_divisor(known, rows)
        other.after.add(self)

    def absorb(self, other: "_Group", rows: Dim) -> None:
        self.steps += other.steps
        self.rows, self.widest, self.cycles = rows, max(self.widest, other.widest), self.cycles + other.cycles
        for earlier, shared in other.before.items():
            earlier.after.remove(other)
            if earlier is not self:
                self.wait_for(earlier, shared)
        for later in other.after:
            shared = later.before.pop(other)
            if later is not self:
                later.wait_for(self, shared)


def fuse(steps: list[Step], kept: set[Buffer], target: Target, threads: int, owner: Step | None = None) -> list[Step]:
    """`kept` holds the buffers that are used outside these steps, and `owner` is the step that holds them."""
    if isinstance(owner, Loop):
        inner = {buffer for step in steps for buffer in step.writes if buffer not in kept and not buffer.home}
        if whole := through_trips(owner, steps, inner, target, threads):
            return [whole]
    steps = [step.with_blocks(partial(fuse, kept=kept, target=target, threads=threads, owner=step)) for step in steps]
    groups = [(list(group), rows) for group, rows in _join_small(_group(steps, target)).items()]
    local = recompute(groups, steps, kept, target)
    users = Counter(b for group, _ in groups for b in {b for step in group for b in step.reads + step.writes})
    local |= {buffer for buffer, count in users.items() if count == 1 and buffer not in kept and not buffer.home}
    result: list[Step] = []
    counts: dict[dims.Symbol, Dim] = {}
    # Small kernels pass their results between cores if they are shared, which only a fair amount of work repays.
    cycles = sum(step.cycles for step in steps if isinstance(step, Nest))
    least_shared = _LIGHT_CYCLES if len(groups) > 2 and cycles < _LIGHT_CYCLES else PARALLEL_CYCLES
    for group, rows in groups:
        nests = tuple(_with_counts(step, counts) for step in group if isinstance(step, Nest))
        if not nests:
            result += group
            continue
        nests, made = streaming_out(nests, rows, target, threads)
        local |= made
        kernel = tile(nests, rows, local, target, threads, least_shared)
        result.append(fetching_ahead(kernel, target))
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
        rows, cycles = (step.rows, step.cycles) if isinstance(step, Nest) else (0, 0)
        group = owner[step] = _Group([step], rows, max((estimate(b.nbytes) for b in step.writes), default=0), cycles)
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


def _join_small(groups: dict[tuple[Step, ...], Dim]) -> dict[tuple[Step, ...], Dim]:
    """Neighbours that are too small to need tiles or threads make one kernel of one row."""

    def is_small(group: tuple[Step, ...]) -> bool:
        nests = [step for step in group if isinstance(step, Nest) and not step.crosses and not step.stage.symbols]
        return len(nests) == len(group) and sum(nest.cycles for nest in nests) < PARALLEL_CYCLES // 16

    result: dict[tuple[Step, ...], Dim] = {}
    for small, run in itertools.groupby(groups, is_small):
        members = list(run)
        result |= {tuple(itertools.chain(*members)): 1} if small else {group: groups[group] for group in members}
    return result


def _shared_rows(first: Step, second: Step) -> Dim:
    if not isinstance(first, Nest) or not isinstance(second, Nest) or first.crosses:
        return 0
    rows = dims.common_divisor(first.rows_of(first.stage.out), second.rows_of(first.stage.out))
    new = second.stage.out
    if new.overwrites is None or new.overwrites not in first.reads or first.stage.out is new:
        return rows
    if not isinstance(first, Loops) or not isinstance(second, Loops):
        return 0
    # A tile may overwrite its rows of an input once it has read them, if no other tile reads those.
    return dims.common_divisor(rows, dims.common_divisor(first.rows_of(new.overwrites), second.rows_of(new)))


def _joint_rows(first: _Group, second: _Group, target: Target) -> Dim:
    """The rows of the two as one kernel, or 0 if they cannot or should not be one."""
    if second.before[first] == 0:
        return 0
    rows = dims.common_divisor(dims.common_divisor(first.rows, second.rows), second.before[first])
    if any(rows != side.rows and is_too_coarse(rows, side.cycles, side.widest, target) for side in (first, second)):
        return 0
    return 0 if must_stay_apart(first, second) else rows
