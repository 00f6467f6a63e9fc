"""Emits plain loops: their vectors, masked tails and reductions."""

import math
from collections.abc import Callable, Sequence

from plait.base import dims, dtypes, expr
from plait.base.dims import Var
from plait.base.dtypes import DType
from plait.compiler.cpu.nests import Loops
from plait.compiler.cpu.ranges import Ranges, maybe_empty
from plait.compiler.llvm.builder import Int, Variable, vector
from plait.compiler.llvm.expressions import Emitter, Lanes, identity, register_type
from plait.compiler.program import extent

_SHORT_SUM = 128  # the most terms that one float accumulator takes before it is emptied into a float64


def emit_loops(e: Emitter, nest: Loops, ranges: Ranges) -> None:
    _LoopWriter(e, nest).write(ranges)


class _LoopWriter:
    def __init__(self, e: Emitter, nest: Loops) -> None:
        self.e, self.f, self.nest, self.stage = e, e.f, nest, nest.stage
        self.value, self.dtype = expr.expand(nest.stage.value), nest.stage.value.dtype
        self.is_float_sum = self.stage.combine == "add" and self.dtype.kind == "float"
        self.may_hoist = dims.surely_at_most(1, extent(self.stage.over)) or not maybe_empty(self.stage)

    def write(self, ranges: Ranges) -> None:
        stage = self.stage
        over = sorted(stage.over, key=lambda var: var is self.nest.vector)

        def point() -> None:
            lanes = self.e.lanes.count
            if stage.is_running:
                self._run(ranges, lanes)
            else:
                self._store(self._reduce(over, ranges, lanes) if over else self.e.value(self.value, lanes), self.dtype)

        self._loops([var for var in stage.axes if var in ranges], ranges, point)

    def _loops(self, axes: Sequence[Var], ranges: Ranges, body: Callable[[], None]) -> None:
        if not axes:
            return body()
        e, f, var = self.e, self.f, axes[0]
        if self.may_hoist and (var not in self.stage.over or isinstance(var.extent, int)):
            e.hoist([self.value])
        for start, stop, lanes, is_masked in self._pieces(var, *ranges[var]):
            with f.loop(start, stop, lanes) as position:
                mask = f.first_lanes(f.sub(stop, position), lanes) if is_masked else None
                with e.scope({var: position}, Lanes(var, lanes, mask) if lanes > 1 else None):
                    self._loops(axes[1:], ranges, body)

    def _pieces(self, var: Var, start: Int, stop: Int) -> list[tuple[Int, Int, int, bool]]:
        """Split a range into a loop of several vectors at a time and one for the rest: bounds, lanes and if masked."""
        f, lanes = self.f, self.nest.lanes
        if var is not self.nest.vector:
            return [(start, stop, 1, False)]
        length, wide = f.sub(stop, start), lanes * self.nest.unroll
        while wide > lanes and isinstance(var.extent, int) and wide >= 2 * var.extent:
            wide //= 2
        middle = f.add(start, f.mul(f.div(length, wide), wide))
        if not isinstance(length, int):
            return [(start, middle, wide, False), (middle, stop, lanes, True)]
        rest = max(lanes, 1 << (length % wide - 1).bit_length())  # LLVM drops the vectors that a fixed mask leaves out
        pieces = [(start, middle, wide, False), (middle, stop, rest, rest != length % wide)]
        return [piece for piece, size in zip(pieces, (length // wide, length % wide), strict=True) if size]

    def _store(self, value: str, dtype: DType) -> None:
        e, f, stage, lanes = self.e, self.f, self.stage, self.e.lanes.count
        out = stage.out
        value = e.convert(value, dtype, out.dtype, lanes)
        if stage.combine and (stage.update or self.nest.crosses):
            result = f.variable(vector(register_type(out.dtype), lanes), value)
            with f.when("true" if stage.update else "%adds"), e.scope({}):
                result.set(e.combine(stage.combine, out.dtype, e.load(out, stage.offset, lanes), value, lanes))
            value = result.get()
        e.store(out, stage.offset, value, lanes)

    def _total(self, dtype: DType, lanes: int) -> Variable:
        assert self.stage.combine
        scalar, start = register_type(dtype), identity(self.stage.combine, dtype)
        return self.f.variable(vector(scalar, lanes), self.f.splat(scalar, start, lanes) if lanes > 1 else start)

    def _combine(self, a: str, b: str, lanes: int, dtype: DType | None = None) -> str:
        assert self.stage.combine
        return self.e.combine(self.stage.combine, dtype or self.dtype, a, b, lanes)

    def _run(self, ranges: Ranges, lanes: int) -> None:
        wide = dtypes.float64 if self.is_float_sum else self.dtype
        total = self._total(wide, lanes)
        if self.is_float_sum:  # the first result is the first term, even if that is -0.0
            total.set(self.e.value(expr.constant(-0.0, wide), lanes))

        def step() -> None:
            term = self.e.convert(self.e.value(self.value, lanes), self.dtype, wide, lanes)
            total.set(self._combine(total.get(), term, lanes, wide))
            self._store(total.get(), wide)

        self._loops(self.stage.over, ranges, step)

    def _terms(self, axes: Sequence[Var]) -> float:
        """How many terms one accumulator would take."""
        sizes = [var.extent if isinstance(var.extent, int) else math.inf for var in axes]
        return math.prod(sizes) / (self.nest.lanes * self.nest.unroll if self.nest.vector in axes else 1)

    def _reduce(self, axes: Sequence[Var], ranges: Ranges, lanes: int) -> str:
        """Long float sums go block by block, so that their error does not grow with their length."""
        if not self.is_float_sum or not self._terms(axes) > _SHORT_SUM:
            return self._accumulate(axes, ranges, lanes)
        e, f, (first, *rest) = self.e, self.f, axes
        (start, stop), inner = ranges[first], self._terms(rest)
        total = self._total(dtypes.float64, lanes)
        block = int(_SHORT_SUM // max(inner, 1))
        if first is self.nest.vector:
            block *= self.nest.lanes * self.nest.unroll
        with f.loop(start, stop, max(block, 1)) as position, e.scope({} if block else {first: position}):
            if block:
                part = self._accumulate(
                    axes, {**ranges, first: (position, f.least(f.add(position, block), stop))}, lanes
                )
            else:
                part = self._reduce(rest, ranges, lanes)
            part = e.convert(part, self.dtype, dtypes.float64, lanes)
            total.set(self._combine(total.get(), part, lanes, dtypes.float64))
        return e.convert(total.get(), dtypes.float64, self.dtype, lanes)

    def _accumulate(self, axes: Sequence[Var], ranges: Ranges, lanes: int) -> str:
        e, f, across = self.e, self.f, self.nest.vector if self.nest.vector in axes else None
        widths = [piece[2] for piece in self._pieces(across, *ranges[across])] if across else []
        totals = {width: self._total(self.dtype, width) for width in widths or [lanes]}

        def step() -> None:
            width, mask = e.lanes.count, e.lanes.mask
            total = totals[width]
            old = total.get()
            if self.is_float_sum and self.stage.value.op == "mul":  # only a contraction multiplies outside a call
                new = f.intrinsic("fmuladd", total.kind, *[e.value(arg, width) for arg in self.value.args], old)
            else:
                new = self._combine(old, e.value(self.value, width), width)
            if across and mask:
                new = f.op(f"select <{width} x i1> {mask}, {total.kind} {new}, {total.kind} {old}")
            total.set(new)

        self._loops(axes, ranges, step)
        width = max(totals)
        result = totals[width].get()
        while across and width > 1:
            kind, width = vector(register_type(self.dtype), width), width // 2
            if width > 1:
                halves = [f.shuffle(kind, result, "poison", range(n, n + width)) for n in (0, width)]
            else:
                halves = [f.op(f"extractelement {kind} {result}, i64 {n}") for n in (0, 1)]
            result = self._combine(halves[0], halves[1], width)
            if width in totals:
                result = self._combine(result, totals[width].get(), width)
        return result
