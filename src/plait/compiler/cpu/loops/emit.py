"""Emits plain loops: their vectors, masked tails and reductions."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from plait.base import dims, dtypes, expr
from plait.base.dims import Dim, Var
from plait.base.dtypes import DType
from plait.base.expr import Expr
from plait.compiler.contraction import is_product
from plait.compiler.cpu.loops import borders, instructions
from plait.compiler.cpu.loops.vectors import VectorEmitter, power_of_two
from plait.compiler.cpu.nests import Loops
from plait.compiler.cpu.ranges import Ranges, maybe_empty
from plait.compiler.cpu.target import LINE_BYTES
from plait.compiler.llvm.builder import Int, Variable, vector
from plait.compiler.llvm.expressions import Lanes, identity, register_type
from plait.compiler.program import extent

_SHORT_SUM = 128  # the most terms that one float accumulator takes before it is emptied into a float64


class _Row(NamedTuple):
    """One of the copies of a stage's body that are done side by side."""

    offset: Dim
    value: Expr


def emit_loops(e: VectorEmitter, nest: Loops, ranges: Ranges) -> None:
    _LoopWriter(e, nest).write(ranges)


def _may_fuse(term: Expr) -> bool:
    """Whether it is the term of a `dot`, or a square. A multiply-add could hide that any other product overflows."""
    return term.op == "mul" or (is_product(term) and term.args[0] is term.args[1])


class _LoopWriter:
    def __init__(self, e: VectorEmitter, nest: Loops) -> None:
        self.e, self.f, self.nest, self.stage, self.dtype = e, e.f, nest, nest.stage, nest.stage.value.dtype
        self.rows = [_Row(nest.stage.offset, instructions.expand(nest.stage.value, e.target))]
        self.is_float_sum = self.stage.combine == "add" and self.dtype.kind == "float"
        self.may_hoist = dims.surely_at_most(1, extent(self.stage.over)) or not maybe_empty(self.stage)
        self.border = borders.axis(self.stage)
        e.neighbours = set() if self.stage.is_guarded else set(self.stage.loads)

    def write(self, ranges: Ranges) -> None:
        stage = self.stage
        over = sorted(stage.over, key=lambda var: var is self.nest.vector)

        def point() -> None:
            lanes = self.e.lanes.count
            if stage.is_running:
                return self._run(ranges, lanes)
            if not over:
                self._fetch()
            values = self._reduce(over, ranges, lanes) if over else [self.e.value(v, lanes) for _, v in self.rows]
            for row, value in zip(self.rows, values, strict=True):
                self._store(row.offset, value, self.dtype)

        self._loops([var for var in stage.axes if var in ranges and var is not self.nest.inner], ranges, point)

    def _loops(self, axes: Sequence[Var], ranges: Ranges, body: Callable[[], None]) -> None:
        if not axes:
            return body()
        f, var = self.f, axes[0]
        if self.may_hoist and (var not in self.stage.over or isinstance(var.extent, int)):
            self.e.hoist(row.value for row in self.rows)
        if var is self.border:
            return self._around_border(axes, ranges, body)
        for start, stop, steps, is_masked in self._pieces(var, *ranges[var]):
            with f.loop(start, stop, steps) as at, self._taking(var, at, steps, f.sub(stop, at) if is_masked else None):
                self._loops(axes[1:], ranges, body)

    def _around_border(self, axes: Sequence[Var], ranges: Ranges, body: Callable[[], None]) -> None:
        """Take long steps with no guards wherever all of those would pass, and short ones elsewhere."""
        e, f, var, rows = self.e, self.f, axes[0], self.rows
        (start, stop), (long, short) = ranges[var], self._strides(var)
        position = f.variable("i64", start)
        outer_steps = ((self.nest.blocked, len(rows)), (e.lanes.var, e.lanes.count))
        side_by_side = {each: steps for each, steps in outer_steps if each}
        with f.repeat() as go_on_if:
            with f.repeat() as stay_inside_if, e.scope({var: (here := position.get())}):
                margins = f.sub(f.sub(stop, here), long)
                for margin in borders.least_margins(self.stage, side_by_side | {var: long}):
                    margins = f.op(f"or i64 {margins}, {e.index(margin)}")
                stay_inside_if(f.compare("sge", margins, 0))
                self.rows = [_Row(row.offset, borders.unguarded(row.value)) for row in rows]
                with self._taking(var, here, long):
                    self._loops(axes[1:], ranges, body)
                self.rows = rows
                position.set(f.add(here, long))
            go_on_if(f.compare("slt", here := position.get(), stop))
            with self._taking(var, here, short, f.least(f.sub(stop, here), short) if short > 1 else None):
                self._loops(axes[1:], ranges, body)
            position.set(f.add(here, short))

    def _strides(self, var: Var) -> tuple[int, int]:
        """How many steps of an axis go at once in its main loop, and in what that leaves."""
        nest = self.nest
        if var is nest.blocked:
            return nest.block, 1
        if var is not nest.vector:
            return 1, 1
        wide = nest.lanes * nest.unroll
        while wide > nest.lanes and isinstance(var.extent, int) and wide >= 2 * var.extent:
            wide //= 2
        return wide, nest.lanes

    def _pieces(self, var: Var, start: Int, stop: Int) -> list[tuple[Int, Int, int, bool]]:
        """Split a range into a loop of many steps at a time and one for the rest: bounds, steps and if masked."""
        f, (long, short) = self.f, self._strides(var)
        if long == 1:
            return [(start, stop, 1, False)]
        length = f.sub(stop, start)
        middle = f.add(start, f.mul(f.div(length, long), long))
        if not isinstance(length, int):
            return [(start, middle, long, False), (middle, stop, short, short > 1)]
        if short > 1:  # LLVM drops the vectors that a fixed mask leaves out
            short = max(short, power_of_two(length % long))
        pieces = [(start, middle, long, False), (middle, stop, short, length % long % short != 0)]
        return [piece for piece, size in zip(pieces, (length // long, length % long), strict=True) if size]

    @contextmanager
    def _taking(self, var: Var, position: Int, steps: int, real: Int | None = None) -> Iterator[None]:
        """The body of a loop that takes some steps of `var` at once, of which perhaps only the first are `real`."""
        nest, rows, lanes, bound = self.nest, self.rows, None, {var: position}
        if var is nest.vector and nest.inner:
            used, bound[nest.inner] = steps * int(nest.inner.extent), 0
            count = power_of_two(used)
            lanes = Lanes(var, count, self.f.first_lanes(used, count) if used != count else None, steps, nest.inner)
        elif var is nest.vector and steps > 1:
            lanes = Lanes(var, steps, None if real is None else self.f.first_lanes(real, steps), real or steps)
        elif steps > 1:
            moves = [{var: var.dim + n} for n in range(steps)]
            self.rows = [_Row(dims.substitute(rows[0].offset, by), expr.substitute(rows[0].value, by)) for by in moves]
        with self.e.scope(bound, lanes):
            yield
        self.rows = rows

    def _fetch(self) -> None:
        e, nest, real = self.e, self.nest, self.e.lanes.steps
        count = real * e.lanes.row if isinstance(real, int) else e.lanes.count
        if not nest.fetched or (position := nest.flat_position) is None:
            return
        for buffer, row in itertools.product(nest.fetched, range(len(self.rows))):
            moved = {nest.blocked: nest.blocked.dim + row} if nest.blocked else {}
            start = e.address(buffer, dims.substitute(position, moved) + nest.ahead)
            for byte in range(0, count * buffer.dtype.itemsize, LINE_BYTES):
                self.f.prefetch(self.f.at(start, byte), nearest=False)

    def _store(self, offset: Dim, value: str, dtype: DType) -> None:
        e, f, stage, lanes = self.e, self.f, self.stage, self.e.lanes.count
        out = stage.out
        value = e.convert(value, dtype, out.dtype, lanes)
        if stage.combine and (stage.update or self.nest.crosses):
            result = f.variable(vector(register_type(out.dtype), lanes), value)
            with f.when("true" if stage.update else "%adds"), e.scope({}):
                result.set(e.combine(stage.combine, out.dtype, e.load(out, offset, lanes), value, lanes))
            value = result.get()
        e.store(out, offset, value, lanes)

    def _total(self, dtype: DType, lanes: int) -> Variable:
        assert self.stage.combine
        scalar, start = register_type(dtype), identity(self.stage.combine, dtype)
        return self.f.variable(vector(scalar, lanes), self.f.splat(scalar, start, lanes) if lanes > 1 else start)

    def _combine(self, a: str, b: str, lanes: int, dtype: DType | None = None) -> str:
        assert self.stage.combine
        return self.e.combine(self.stage.combine, dtype or self.dtype, a, b, lanes)

    def _run(self, ranges: Ranges, lanes: int) -> None:
        e, f, (row,) = self.e, self.f, self.rows
        wide = dtypes.float64 if self.is_float_sum else self.dtype
        total, nothing = self._total(wide, lanes), expr.constant(-0.0 if self.is_float_sum else 0, wide)
        if self.is_float_sum:  # the first result is the first term, even if that is -0.0
            total.set(e.value(nothing, lanes))

        def step() -> None:
            width = e.lanes.count
            terms, before = e.convert(e.value(row.value, width), self.dtype, wide, width), total.get()
            if width == lanes:
                total.set(results := self._combine(before, terms, lanes, wide))
            else:
                kind, reach = vector(total.kind, width), 1
                while reach < width:  # each half adds the total of the one before, so sums of positives never fall
                    places = [n // reach * reach - 1 if n & reach else width + n for n in range(width)]
                    terms = self._combine(f.shuffle(kind, terms, e.value(nothing, width), places), terms, width, wide)
                    reach *= 2
                results = self._combine(f.splat(total.kind, before, width), terms, width, wide)
                total.set(self._combine(before, f.part(kind, terms, width - 1, 1), 1, wide))
            self._store(row.offset, results, wide)

        self._loops(self.stage.over, ranges, step)

    def _terms(self, axes: Sequence[Var]) -> float:
        """How many terms one accumulator would take."""
        sizes = [var.extent if isinstance(var.extent, int) else math.inf for var in axes]
        return math.prod(sizes) / (self.nest.lanes * self.nest.unroll if self.nest.vector in axes else 1)

    def _reduce(self, axes: Sequence[Var], ranges: Ranges, lanes: int) -> list[str]:
        """Long float sums go block by block, so that their error does not grow with their length."""
        if not self.is_float_sum or not self._terms(axes) > _SHORT_SUM:
            return self._accumulate(axes, ranges, lanes)
        e, f, (first, *rest) = self.e, self.f, axes
        (start, stop), inner = ranges[first], self._terms(rest)
        totals = [self._total(dtypes.float64, lanes) for _ in self.rows]
        block = int(_SHORT_SUM // max(inner, 1))
        if first is self.nest.vector:
            block *= self.nest.lanes * self.nest.unroll
        with f.loop(start, stop, max(block, 1)) as position, e.scope({} if block else {first: position}):
            if block:
                some = position, f.least(f.add(position, block), stop)
                parts = self._accumulate(axes, {**ranges, first: some}, lanes)
            else:
                parts = self._reduce(rest, ranges, lanes)
            for total, part in zip(totals, parts, strict=True):
                wide = e.convert(part, self.dtype, dtypes.float64, lanes)
                total.set(self._combine(total.get(), wide, lanes, dtypes.float64))
        return [e.convert(total.get(), dtypes.float64, self.dtype, lanes) for total in totals]

    def _accumulate(self, axes: Sequence[Var], ranges: Ranges, lanes: int) -> list[str]:
        e, f, across = self.e, self.f, self.nest.vector if self.nest.vector in axes else None
        widths = [piece[2] for piece in self._pieces(across, *ranges[across])] if across else []
        totals = {width: [self._total(self.dtype, width) for _ in self.rows] for width in widths or [lanes]}

        def step() -> None:
            width, mask = e.lanes.count, e.lanes.mask
            self._fetch()
            for row, total in zip(self.rows, totals[width], strict=True):
                old = total.get()
                if self.is_float_sum and _may_fuse(self.stage.value):
                    new = f.intrinsic("fmuladd", total.kind, *[e.value(arg, width) for arg in row.value.args], old)
                else:
                    new = self._combine(old, e.value(row.value, width), width)
                if across and mask:
                    new = f.op(f"select <{width} x i1> {mask}, {total.kind} {new}, {total.kind} {old}")
                total.set(new)

        self._loops(axes, ranges, step)
        results = {width: [total.get() for total in each] for width, each in totals.items()}
        return self._fold(results) if across else results[lanes]

    def _fold(self, totals: dict[int, list[str]]) -> list[str]:
        """Each row's vectors as one number. Halves are combined in one order, however many rows share the work."""
        f, scalar, width = self.f, register_type(self.dtype), max(totals)
        vectors = totals[width]
        while width > min(totals):
            kind, width = vector(scalar, width), width // 2
            vectors = [self._combine(f.part(kind, v, 0, width), f.part(kind, v, width, width), width) for v in vectors]
            if width in totals:
                vectors = [self._combine(a, b, width) for a, b in zip(vectors, totals[width], strict=True)]
        # From here a vector of `count` lanes holds `width` of them for each of the rows that `held` names.
        count, held = width, [[row] for row in range(len(vectors))]
        while width > 1:
            kind, width = vector(scalar, count), width // 2
            sides = (0, count) if len(vectors) > 1 else (0,)
            low = [side + start + n for start in range(0, count, 2 * width) for side in sides for n in range(width)]
            high, count = [lane + width for lane in low], len(low)
            pairs = zip(vectors[::2], vectors[1::2] or ["poison"], strict=True)
            vectors = [self._combine(f.shuffle(kind, a, b, low), f.shuffle(kind, a, b, high), count) for a, b in pairs]
            held = [[*itertools.chain(*zip(*held[n : n + 2], strict=True))] for n in range(0, len(held), 2)]
        found = {row: (each, lane) for each, rows in zip(vectors, held, strict=True) for lane, row in enumerate(rows)}
        return [f.part(vector(scalar, count), *found[row], 1) for row in range(len(found))]
