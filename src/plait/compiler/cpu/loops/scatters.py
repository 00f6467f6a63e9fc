"""Adds rows at indices that are data, by first listing the updates of each row of the result.

The rows of the result can then be shared among threads and fused with their neighbours, and each is summed in
registers. Updates are still added in their own order.
"""

from dataclasses import dataclass
from typing import Any

from plait.base import dims, dtypes, expr
from plait.base.dims import Dim, Var, estimate
from plait.compiler.cpu.loops import instructions
from plait.compiler.cpu.loops.vectors import VectorEmitter
from plait.compiler.cpu.nests import PARALLEL_CYCLES, Loops, Nest
from plait.compiler.cpu.plan import Plan
from plait.compiler.cpu.ranges import Ranges
from plait.compiler.llvm.builder import Int, vector
from plait.compiler.llvm.expressions import Lanes, register_type
from plait.compiler.program import Buffer, Stage, extent

_END = -1
_LEAST_WIDTH = 64  # a narrower row is added in less time than it takes to find the next


@dataclass(frozen=True, eq=False)
class Link(Nest):
    """Its result holds the first update of each row, and after those the next of each update.

    The stage's offset is an update's row, and its value is the update's number.
    """


@dataclass(frozen=True, eq=False)
class Buckets(Nest):
    """The stage's axes are the result's rows and columns. It is `over` only the updates that `links` lists."""

    links: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [*self.stage.reads, self.links]

    def rows_of(self, buffer: Buffer) -> Dim:
        return 1 if buffer is self.links else super().rows_of(buffer)


def add_buckets(plan: Plan, stage: Stage) -> bool:
    """Schedule the stage if it is such a sum and is large enough, and say whether it was."""
    if not (stage.update and stage.combine and len(stage.axes) > 1 and expr.lookups(stage.offset)):
        return False
    *outer, column = stage.axes
    width, lanes, count = column.extent, plan.target.lanes(stage.out.dtype), extent(outer)
    if not isinstance(width, int) or width < _LEAST_WIDTH or dims.stride(stage.offset, column) != 1:
        return False
    place, rows = (dims.exact_quotient(size, width) for size in (stage.offset - column.dim, stage.out.size))
    cycles = 3 * estimate(stage.points) // lanes
    if place is None or rows is None or cycles < max(4 * PARALLEL_CYCLES, 4 * estimate(rows)):
        return False
    if 4 * estimate(count) > plan.target.l3_bytes // 8:  # each step along a list would wait for memory
        return False
    if stage.out.overwrites and not isinstance(rows, int):  # in place, the time must not follow the rows left alone
        return False
    row, update = Var("i0", rows), Var("update", count)
    dtype = dtypes.int32 if dims.surely_at_most(count, dtypes.int32.limits[1]) else dtypes.int64
    links, lanes = plan.new_buffer(rows + count, dtype), plan.target.lanes(dtype)
    empty = Stage(links, row.dim, (row,), expr.constant(_END, dtype), line=stage.line)
    number = expr.index(dims.offset([var.dim for var in outer], dims.row_major(tuple(var.extent for var in outer))))
    index = dict(zip(outer, dims.unflatten(update.dim, tuple(var.extent for var in outer)), strict=True))
    value = expr.substitute(stage.value, index)
    total = Stage(stage.out, row.dim * width + column.dim, (row, column), value, "add", (update,), True, stage.line)
    plan.steps += [
        Loops(empty, (), estimate(rows) // lanes, row, lanes, 1),
        Link(Stage(links, place, tuple(outer), number, update=True, line=stage.line), (), 3 * estimate(count)),
        Buckets(total, (row,), cycles + estimate(rows), links),
    ]
    return True


def emit_link(e: VectorEmitter, nest: Link, ranges: Ranges, depth: int = 0) -> None:
    f, stage = e.f, nest.stage
    if depth < len(stage.axes):
        var = stage.axes[depth]
        with f.loop(*ranges[var]) as step, e.scope({var: f.sub(e.index(var.extent - 1), step)}):  # last to first
            return emit_link(e, nest, ranges, depth + 1)
    update, links = stage.value.position, stage.out
    e.store(links, links.size - stage.points + update, e.load(links, stage.offset, 1), 1)
    return e.store(links, stage.offset, e.value(stage.value.convert(links.dtype)), 1)


def _follow(e: VectorEmitter, links: Buffer, place: Dim) -> str:
    return e.convert(e.load(links, place, 1), links.dtype, dtypes.int64, 1)


def emit_buckets(e: VectorEmitter, nest: Buckets, ranges: Ranges) -> None:
    f, (row, column) = e.f, nest.stage.axes
    width, most = int(column.extent), e.target.lanes(nest.stage.out.dtype) * e.target.registers // 2
    with f.loop(*ranges[row]) as position, e.scope({row: position}):
        head = _follow(e, nest.links, row.dim)
        with f.when(f.compare("ne", head, _END)):
            if whole := width - width % most:
                with f.loop(0, whole, most) as start:
                    _add_list(e, nest, head, start, most)
            if width > whole:
                _add_list(e, nest, head, whole, width - whole)


def _add_list(e: VectorEmitter, nest: Buckets, head: str, start: Int, width: int) -> None:
    """Add a row's updates to some of its columns."""
    f, stage, (row, column), (update,) = e.f, nest.stage, nest.stage.axes, nest.stage.over
    value, dtype = instructions.expand(stage.value, e.target), stage.out.dtype
    lanes, totals = e.target.lanes(dtype), {}

    def vector_at(first: int) -> Any:
        real = min(lanes, width - first)
        mask = f.first_lanes(real, lanes) if real < lanes else None
        return e.scope({column: f.add(start, first)}, Lanes(column, lanes, mask, real))

    for first in range(0, width, lanes):
        with vector_at(first):
            totals[first] = f.variable(vector(register_type(dtype), lanes), e.load(stage.out, stage.offset, lanes))
    current = f.variable("i64", head)
    with f.repeat() as go_on_if, e.scope({update: current.get()}):
        e.hoist([value])
        for first, total in totals.items():
            with vector_at(first):
                total.set(e.combine("add", dtype, total.get(), e.value(value, lanes), lanes))
        current.set(_follow(e, nest.links, row.extent + update.dim))
        go_on_if(f.compare("ne", current.get(), _END))
    for first, total in totals.items():
        with vector_at(first):
            e.store(stage.out, stage.offset, total.get(), lanes)
