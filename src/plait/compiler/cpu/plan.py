"""The nests of one block as they are chosen, with the copies and partial results that they need."""

import dataclasses
from collections.abc import Hashable, Iterator

from plait.base import dims, expr
from plait.base.dims import Symbol, Var, estimate
from plait.base.dtypes import DType
from plait.base.expr import Expr
from plait.compiler.axes import normalize
from plait.compiler.cpu.nests import Loops, Nest
from plait.compiler.cpu.target import Target
from plait.compiler.program import Buffer, Step, extent, span


def chunks_symbol(partials: Buffer) -> Symbol:
    """The number of partial results, which is known only after fusion."""
    return Symbol(f"chunks of {partials}", 8)


class Plan:
    def __init__(self, target: Target, numbers: Iterator[int], invariant: set[Buffer], may_fuse: bool) -> None:
        self.target, self.numbers, self.may_fuse = target, numbers, may_fuse
        self.invariant = invariant
        """The buffers that are the same each time that the block runs."""
        self.steps: list[Step] = []
        self.copies: dict[Hashable, Buffer] = {}

    def new_buffer(self, size: dims.Dim, dtype: DType) -> Buffer:
        return Buffer(f"t{next(self.numbers)}", size, dtype)

    def add_crossing(self, nest: Nest, dtype: DType) -> None:
        """Let each chunk of tiles reduce into a result of its own, and combine those afterwards."""
        stage = nest.stage
        padded = dims.ceil_divide(stage.out.size, 16) * 16  # no two chunks share a cache line
        partials = self.new_buffer(padded, dtype)
        self.steps.append(dataclasses.replace(nest, stage=dataclasses.replace(stage, out=partials)))
        chunk = Var("chunk", chunks_symbol(partials).dim)
        part = expr.load(partials, chunk.dim * padded + stage.offset)
        last = normalize(dataclasses.replace(stage, value=part, over=(chunk,)))
        vector, lanes = last.axes[-1] if last.axes else None, self.target.lanes(dtype)
        cycles = 16 * estimate(extent(last.axes)) // lanes
        self.steps.append(Loops(last, leading(last.axes), cycles, vector, lanes, 4))


def leading(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    """As few axes as give many small tiles, so that the inner loops keep fixed bounds."""
    for depth in range(1, len(axes)):
        if estimate(extent(axes[:depth])) >= 32 and estimate(extent(axes[depth:])) <= 4096:
            return axes[:depth]
    return axes


def _reach(value: Expr, var: Var) -> int:
    """How far through memory the largest load in `value` moves at the first step of `var`."""
    loads = [part for part in expr.walk([value]) if part.op == "load"]
    if not loads:
        return 0
    position = max(loads, key=lambda load: estimate(span(load))).position
    others = {atom: atom.likely if isinstance(atom, Symbol) else 0 for atom in dims.unknowns(position)}
    moved = dims.substitute(position, others | {var: 1}) - dims.substitute(position, others)
    return abs(moved) if isinstance(moved, int) else 0


def is_outer(value: Expr, first: Var, second: Var) -> bool:
    return _reach(value, first) > _reach(value, second)
