"""Rewrites each stage as ones that thousands of threads can run at once."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from plait.base import dims, dtypes, expr
from plait.base.dims import Var
from plait.base.dtypes import DType
from plait.base.expr import Expr
from plait.compiler.axes import normalize
from plait.compiler.gpu import forms
from plait.compiler.gpu.kernels import WARP, wanted_splits
from plait.compiler.gpu.products import add_product
from plait.compiler.gpu.spaces import count, flat, gaps, may_regroup, space_of
from plait.compiler.gpu.updates import add_update
from plait.compiler.order import hoist_invariants
from plait.compiler.program import PASSED, Buffer, Raise, Stage, Step

_RUN = 32  # of a long running sum, the terms that one thread takes
_ENOUGH_ROWS = 1 << 15
_TILE = 32


@dataclass(frozen=True, eq=False)
class Verdict(Raise):
    """A check whose witness is in the host's memory. The steps after it may start before the host has looked."""

    failed: Buffer
    """Whether this check or an earlier one in its block has failed."""

    @property
    def reads(self) -> list[Buffer]:
        return [self.witness, self.failed]


class Scheduler:
    def __init__(self, mailbox: Buffer, numbers: "itertools.count[int] | None" = None) -> None:
        """`mailbox` stands for host memory, and grows by an element for each check."""
        self.mailbox, self.numbers = mailbox, numbers or itertools.count()
        self.steps: list[Step] = []
        self.failed: Buffer | None = None
        self._copies: dict[Hashable, Buffer] = {}

    def run(self, steps: list[Step]) -> list[Step]:
        for step in steps:
            if isinstance(step, Stage):
                self._add(step)
            elif isinstance(step, Raise):
                self._add_verdict(step)
            else:
                inner = step.with_blocks(lambda block: Scheduler(self.mailbox, self.numbers).run(block))
                self.steps += hoist_invariants(inner)
        return self.steps

    def buffer(self, size: int, dtype: DType) -> Buffer:
        return Buffer(f"t{next(self.numbers)}", size, dtype)

    def stored(self, value: Expr, axes: Sequence[Var], line: str | None) -> Expr:
        """A load of `value` from a new buffer, laid out along `axes`. Equal copies are made once."""
        stage = normalize(Stage(self.buffer(count(axes), value.dtype), flat(axes), tuple(axes), value, line=line))
        buffer = self._copies.setdefault((stage.axes, stage.value), stage.out)
        if buffer is stage.out:
            self.add_loops(stage)
        return expr.load(buffer, flat(axes))

    def take_back_zeros(self, buffer: Buffer) -> bool:
        """Remove the last step if all that it does is to fill the buffer with zeros, and say whether it was so."""
        last = self.steps[-1]
        is_fill = isinstance(last, Stage) and last.out is buffer and count(last.axes) == buffer.size
        return is_fill and last.value is expr.constant(0, buffer.dtype) and bool(self.steps.pop())  # type: ignore[attr-defined]

    def _add(self, stage: Stage) -> None:
        if stage.update:
            add_update(self, stage)
        elif stage.is_running:
            self._add_running(normalize(stage))
        elif not add_product(self, stage):
            self.add_loops(stage)

    def _add_verdict(self, step: Raise) -> None:
        witness, copy = expr.load(step.witness, 0), self.buffer(1, dtypes.int64)
        copy.home, self.mailbox.size = (self.mailbox, self.mailbox.size), self.mailbox.size + 1
        failed = witness.ne(PASSED) | expr.load(self.failed, 0) if self.failed else witness.ne(PASSED)
        self.failed = self.buffer(1, dtypes.bool_)
        self.steps += [Stage(copy, 0, (), witness), Stage(self.failed, 0, (), failed)]
        self.steps.append(Verdict(copy, step.check, step.node, self.failed))

    def add_loops(self, stage: Stage) -> None:
        """Schedule a stage whose points write to different places."""
        if stage.over and count(stage.over) == 1:
            stage = _without_reduction(stage)
        stage = _in_tiles(normalize(stage))
        space = space_of(stage)
        splits = wanted_splits(space) if stage.over and forms.is_plain(stage) else 1
        if splits > 1:
            partials, part = self.buffer(splits * space.rows, stage.value.dtype), Var("part", splits)
            offset = dataclasses.replace(space, splits=splits).split.dim * space.rows + flat(stage.axes)
            self.steps.append(dataclasses.replace(stage, out=partials, offset=offset))
            value = expr.load(partials, part.dim * space.rows + flat(stage.axes))
            return self.add_loops(dataclasses.replace(stage, value=value, over=(part,)))
        self.steps.append(stage)

    def _add_running(self, stage: Stage) -> None:
        """A long sum is cut into runs, each of which starts from the total of those before it."""
        length, dtype = count(stage.over), stage.value.dtype
        is_float = dtype.kind == "float"
        team = 1 if space_of(stage).across else WARP
        if length <= 4 * _RUN * team or count(stage.axes) * team >= _ENOUGH_ROWS or not may_regroup(stage):
            return self.steps.append(stage)
        wide, (var,) = dtypes.float64 if is_float else dtype, stage.over
        run, step = Var("run", -(-length // (_RUN * team))), Var("step", _RUN * team)
        position = run.dim * step.extent + step.dim
        inside = expr.substitute(stage.value, {var: dims.least(position, length - 1)})
        axes = (*stage.axes, run) if team > 1 else (run, *stage.axes)
        totals, running = self.buffer(count(axes), wide), self.buffer(count(axes), wide)
        term, neutral = inside.convert(wide), -0.0 if is_float else int(stage.combine == "mul")
        self.add_loops(Stage(totals, flat(axes), axes, term, stage.combine, (step,), line=stage.line))
        total = expr.load(totals, flat(axes))
        self._add_running(Stage(running, flat(axes), stage.axes, total, stage.combine, (run,), line=stage.line))
        previous = dims.substitute(flat(axes), {run: expr.lookup(expr.index(run.dim - 1), run.extent)})
        starts = expr.index(step.dim).eq(0) & (expr.index(run.dim) > 0)
        carried = expr.select(starts, expr.load(running, previous), neutral)
        value = forms.only_if(expr.index(position) < length, carried.apply(stage.combine or "", term))
        offset = dims.substitute(stage.offset, {var: position})
        self.steps.append(normalize(dataclasses.replace(stage, offset=offset, value=value, axes=axes, over=(step,))))


def _in_tiles(stage: Stage) -> Stage:
    """A transposition goes square by square, so that a block uses the whole of each cache line that it loads.

    The last square along an axis overlaps the one before it, and writes the same values there again.
    """
    if stage.over or len(stage.axes) < 2 or stage.out.overwrites or not forms.is_plain(stage):
        return stage
    *outer, written = stage.axes
    read = min(outer, key=lambda var: gaps(stage, var))
    is_read = any(dims.stride(load.position, read) == 1 != dims.stride(load.position, written) for load in stage.loads)
    if not is_read or 2 * gaps(stage, written) < max(count(stage.axes), _ENOUGH_ROWS) or count([written]) < _TILE:
        return stage
    squares, insides, bindings = [], [], {}
    for var in (read, written):
        length = count([var])
        side, unit = min(_TILE * max(1, 4 // stage.out.dtype.itemsize), length), math.gcd(length, 8)
        square, inside = Var(f"{var} square", -(-length // side)), Var(f"{var} inside", side)
        bindings[var] = dims.least(square.dim * (side // unit), (length - side) // unit) * unit + inside.dim
        squares.append(square)
        insides.append(inside)
    return stage.substituted(bindings, (*[var for var in outer if var is not read], *squares, *insides), ())


def _without_reduction(stage: Stage) -> Stage:
    """A reduction of one term as a plain stage."""
    term = expr.substitute(stage.value, dict.fromkeys(stage.over, 0))
    value = term + 0 if stage.combine == "add" and not stage.update else term  # a sum is never -0.0
    return dataclasses.replace(stage, value=value, over=(), combine=stage.combine if stage.update else None)
