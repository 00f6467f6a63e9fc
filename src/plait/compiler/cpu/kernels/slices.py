"""Takes a batch of large items through a run of stages one item at a time, so that what lies between stays in cache.

Fusion cannot do that where a stage reads the whole of an item, as a convolution does, and one item overflows a tile.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection

from plait.base import dims, expr
from plait.base.dims import Dim, Symbol, Var, estimate
from plait.base.expr import Expr
from plait.compiler import contraction
from plait.compiler.axes import split_divisions
from plait.compiler.cpu.nests import aligned_rows
from plait.compiler.cpu.target import Target
from plait.compiler.program import Buffer, Loop, Stage, Step

_LEAST_USES = 128  # of each element of a large operand that all the items share, and that each would fetch anew


def slice_batches(steps: list[Step], kept: Collection[Buffer], target: Target) -> list[Step]:
    """`kept` holds the buffers that are used outside these steps."""
    made = {buffer for step in steps for buffer in step.writes if estimate(buffer.nbytes) > target.l3_bytes // 4}
    large = {
        buffer: count
        for step in steps
        if isinstance(step, Stage)
        for buffer in step.reads
        if buffer in made and (count := _large_items(step, buffer, target)) != 1
    }
    if not large:
        return steps
    item = Var("item", next(iter(large.values())))
    users = Counter([*kept, *[buffer for step in steps for buffer in {*step.reads, *step.writes}]])
    runs = [_Run(item, target)]
    for step in steps:
        if not runs[-1].take(step):
            runs.append(_Run(item, target))
            if not runs[-1].take(step):
                runs[-1].steps.append(step)
                runs[-1].before.append(step)
    return [step for number, run in enumerate(runs) for step in run.finish(Symbol(f"item {number}"), users, large)]


def _large_items(stage: Stage, buffer: Buffer, target: Target) -> Dim:
    """How many parts of the buffer the stage reads apart, if those are too large for a tile. Otherwise 1."""
    split = split_divisions(stage)
    position = next(load for load in split.loads if load.attr[0] is buffer).position
    count = aligned_rows(position, split.axes, buffer.size)
    if parts := contraction.match(split):  # it can take an item's terms a tile at a time
        count = max(count, aligned_rows(position, (*parts.batch, parts.k), buffer.size), key=estimate)
    size = dims.exact_quotient(buffer.nbytes, count)
    return count if isinstance(size, int) and size > target.l2_bytes // 2 else 1


class _Run:
    """Steps in their order. Each is either done for one item at a time, or comes `before` all of those."""

    def __init__(self, item: Var, target: Target) -> None:
        self.item, self.target = item, target
        self.steps: list[Step] = []
        self.before: list[Step] = []
        self.sliced: list[Stage] = []
        self.read: set[Buffer] = set()
        self.read_whole: set[Buffer] = set()
        self.written: set[Buffer] = set()

    def take(self, step: Step) -> bool:
        if any(buffer.overwrites or buffer.home for buffer in step.reads + step.writes):
            return False
        if isinstance(step, Stage) and (stage := self._for_one_item(step)):
            self.sliced.append(stage)
            self.read.update(stage.reads)
            self.read_whole.update(self._shared(stage))
            self.written.add(stage.out)
        elif self.written.isdisjoint(step.reads + step.writes) and self.read.isdisjoint(step.writes):
            self.before.append(step)
        else:
            return False
        self.steps.append(step)
        return True

    def _is_own(self, buffer: Buffer, position: Dim) -> bool:
        return aligned_rows(position, (self.item,), buffer.size) == self.item.extent

    def _shared(self, stage: Stage) -> set[Buffer]:
        return {load.attr[0] for load in stage.loads if not self._is_own(*load.attr)}

    def _for_one_item(self, stage: Stage) -> Stage | None:
        if not stage.axes or any(expr.lookups(position) for position in stage.positions):
            return None
        first, *others = stage.axes
        if not isinstance(steps := dims.exact_quotient(first.extent, self.item.extent), int):
            return None
        rest = [Var(first.text, steps)] * (steps != 1)
        position = dims.total([self.item.dim * steps, *[var.dim for var in rest]])
        stage = stage.substituted({first: position}, (*rest, *others), stage.over)
        shared = self._shared(stage)
        if not self._is_own(stage.out, stage.offset) or stage.out in self.read_whole or shared & self.written:
            return None
        common = [each for each in stage.exprs if each.op == "index" or (each.op == "load" and each.attr[0] in shared)]
        if stage.out in shared or any(self.item in each.unknowns for each in common):
            return None
        fetched = sum(estimate(buffer.size) for buffer in shared if estimate(buffer.nbytes) > self.target.l1_bytes)
        return stage if estimate(stage.points) >= _LEAST_USES * fetched else None

    def finish(self, counter: Symbol, users: Counter[Buffer], large: Collection[Buffer]) -> list[Step]:
        """The steps as a loop, if that keeps far more in cache than it leaves to later steps."""
        own_users = Counter(buffer for stage in self.sliced for buffer in dict.fromkeys([*stage.reads, stage.out]))
        results = [b for b in own_users if b in self.written and own_users[b] != users[b]]
        saved = sum(estimate(buffer.nbytes) for buffer in self.written.difference(results).intersection(large))
        if saved <= 2 * sum(estimate(buffer.nbytes) for buffer in results):
            return self.steps
        parts: dict[Buffer, Buffer] = {}

        def part(buffer: Buffer, position: Dim) -> tuple[Buffer, Dim]:
            if buffer not in parts:
                size = buffer.size // self.item.extent
                home = (buffer, counter.dim * size) if buffer in results or buffer not in self.written else None
                parts[buffer] = Buffer(f"{buffer}[{counter}]", size, buffer.dtype, home)
            return parts[buffer], dims.substitute(position, {self.item: 0})

        def moved(each: Expr) -> Expr:
            return expr.load(*part(*each.attr)) if each.op == "load" and self.item in each.unknowns else each

        body: list[Step] = []
        for stage in self.sliced:
            out, offset = part(stage.out, stage.offset)
            body.append(dataclasses.replace(stage, out=out, offset=offset, value=expr.rewrite(stage.value, moved)))
        operands = tuple(buffer for buffer in own_users if buffer not in self.written)
        return [*self.before, Loop((body,), operands, tuple(results), None, counter, self.item.extent)]
