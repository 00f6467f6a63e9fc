"""Emits one nest as a function of its buffers, its symbols and a range of its tiled axes."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from plait.base import dims, dtypes, expr
from plait.base.dims import Var
from plait.base.dtypes import DType
from plait.compiler.cpu import gemm, transposer
from plait.compiler.cpu.nests import Loops, Nest, Pack, Product, Transpose
from plait.compiler.llvm.builder import Int, Module, Variable, vector
from plait.compiler.llvm.expressions import Emitter, Lanes, identity, register_type
from plait.compiler.program import Stage, extent

Ranges = Mapping[Var, tuple[Int, Int]]

_SHORT_SUM = 128  # the most terms that one float accumulator takes before it is emptied into a float64


def buffers_of(nest: Nest) -> list[Any]:
    return [nest.stage.out, *nest.reads]


def code_key(nest: Nest) -> Hashable:
    """Equal for nests that differ only in their buffers, and so can share one function."""
    stage, slots = nest.stage, {buffer: n for n, buffer in enumerate(buffers_of(nest))}
    numbers = {each: n for n, each in enumerate(stage.exprs)}
    parts = tuple(
        (e.op, e.dtype, *[numbers[arg] for arg in e.args], (slots[e.attr[0]], e.position) if e.op == "load" else e.attr)
        for e in stage.exprs
    )
    choices = tuple(value for name, value in vars(nest).items() if name not in ("stage", "parts", "cycles", "rows"))
    shape = stage.offset, stage.axes, stage.over, stage.combine, stage.update, stage.out.dtype
    return type(nest).__name__, choices, shape, parts


def emit(module: Module, name: str, nest: Nest, depth: int) -> None:
    """It takes the buffers, the symbols, a range, whether to add to a partial result, spare memory and a queue."""
    pointers = {buffer: f"%b{n}" for n, buffer in enumerate(buffers_of(nest))}
    symbols = {symbol: f"%n{n}" for n, symbol in enumerate(nest.stage.symbols)}
    parameters = [*[f"ptr {p}" for p in pointers.values()], *[f"i64 {s}" for s in symbols.values()]]
    f = module.function(
        name, [*parameters, "i64 %low", "i64 %high", "i1 %adds", "ptr %spare", "ptr %queue"], flags="internal"
    )
    e, stage = Emitter(f, pointers, symbols), nest.stage
    if stage.is_identity:
        with f.when(f.compare("eq", "%b0", "%b1", "ptr")):
            f.leave()
    # Loads are moved out of loops, and indices are clamped: neither is safe on an empty axis.
    # An index into an empty axis is about to raise, unless it is in a reduction of no terms, which must still be done.
    no_terms = 1 - dims.least(1, extent(stage.over))
    for size in dict.fromkeys([*[var.extent for var in stage.axes], *[n + no_terms for n in _maybe_empty(stage)]]):
        if not isinstance(size, int):
            with f.when(f.compare("sle", e.index(size), 0), unlikely=True):
                f.leave()
    with _segments(e, nest, depth) as ranges:
        if isinstance(nest, Loops):
            _LoopWriter(e, nest).write(ranges)
        else:
            _CALLERS[type(nest)](e, nest, ranges)


def _maybe_empty(stage: Stage) -> list[dims.Dim]:
    """The sizes of the axes that data indexes, where they may be 0."""
    sizes = [atom.extent for position in stage.positions for atom in expr.lookups(position)]
    return [size for size in sizes if not dims.surely_at_most(1, size)]


@contextmanager
def _segments(e: Emitter, nest: Nest, depth: int) -> Iterator[Ranges]:
    """Cut the flat range into runs along the innermost axis that it reaches, and give the axes still to loop over."""
    f, cut = e.f, nest.tiled[:depth]
    ranges: dict[Var, tuple[Int, Int]] = {v: (0, e.index(v.extent)) for v in nest.stage.axes + nest.stage.over}
    if depth <= 1:
        yield ranges | dict.fromkeys(cut, ("%low", "%high"))
        return
    size = e.index(cut[-1].extent)
    with f.loop(f.div("%low", size), f.div(f.add("%high", f.sub(size, 1)), size)) as line:
        start = f.mul(line, size)
        ranges[cut[-1]] = f.intrinsic("smax", "i64", f.sub("%low", start), 0), f.least(f.sub("%high", start), size)
        bound: dict[Var, Int] = {}
        for var in cut[-2::-1]:
            outer = f.div(line, ranges[var][1]) if var is not cut[0] else 0
            bound[var], line = f.sub(line, f.mul(outer, ranges.pop(var)[1])), outer
        with e.scope(bound):
            yield ranges


@contextmanager
def _around(e: Emitter, ranges: Ranges, inner: Sequence[Var]) -> Iterator[list[Int]]:
    """Loop over all axes but the `inner` ones, which are bound to their starts. Gives the lengths of those."""
    outer = [var for var in ranges if var not in inner]
    if outer:
        rest = {var: span for var, span in ranges.items() if var is not outer[0]}
        with e.f.loop(*ranges[outer[0]]) as position, e.scope({outer[0]: position}), _around(e, rest, inner) as lengths:
            yield lengths
    else:
        with e.scope({var: ranges[var][0] for var in inner}):
            yield [e.f.sub(ranges[var][1], ranges[var][0]) for var in inner]


def _stride(e: Emitter, position: dims.Dim, var: Var) -> Int:
    step = dims.stride(position, var)
    assert step is not None
    return e.index(step)


def _call_transpose(e: Emitter, nest: Transpose, ranges: Ranges) -> None:
    stage = nest.stage
    with _around(e, ranges, (nest.written, nest.read)) as (rows, columns):
        source = e.address(*stage.value.attr), _stride(e, stage.value.position, nest.written)
        result = e.address(stage.out, stage.offset), _stride(e, stage.offset, nest.read)
        transposer.call(e.f, stage.out.dtype.itemsize, *source, *result, rows, columns)


def _call_pack(e: Emitter, nest: Pack, ranges: Ranges) -> None:
    f, b, (n, k) = e.f, nest.stage.value, nest.stage.axes
    with f.loop(*_whole_panels(e, n, nest.width, ranges), nest.width) as start, e.scope({n: start, k: 0}):
        sizes = e.index(k.extent), f.least(nest.width, e.index(n.extent - n.dim))
        strides = [("i64", _stride(e, b.position, var)) for var in (k, n)]
        panel = e.address(nest.stage.out, n.dim * k.extent)
        arguments = *[("i64", size) for size in sizes], ("ptr", e.address(*b.attr)), *strides, ("ptr", panel)
        f.call("void", f"pack.{b.dtype}", *arguments)


def _whole_panels(e: Emitter, n: Var, width: int, ranges: Ranges) -> tuple[Int, Int]:
    """A packed panel goes whole to the range in which it starts, wherever that was cut."""
    f = e.f
    low, high = (f.least(f.mul(f.div(f.add(end, width - 1), width), width), e.index(n.extent)) for end in ranges[n])
    return low, high


def _call_gemm(e: Emitter, nest: Product, ranges: Ranges) -> None:
    stage, p = nest.stage, nest.parts
    # Packed, a panel's rows follow one another, and the panel of column n starts at n * k.
    b_offset = p.b.position
    if nest.panels is gemm.Panels.PACKED:
        b_offset = p.n.dim * p.k.extent + p.k.dim * nest.width
        ranges = {**ranges, p.n: _whole_panels(e, p.n, nest.width, ranges)}
    with _around(e, ranges, (p.m, p.n, p.k)) as sizes:
        arguments: list[tuple[str, Int]] = [("i64", size) for size in sizes]
        operands = (p.a.attr, (p.m, p.k)), ((p.b.attr[0], b_offset), (p.k, p.n)), ((stage.out, stage.offset), (p.m,))
        for (buffer, offset), axes in operands:
            arguments += [("ptr", e.address(buffer, offset)), *[("i64", _stride(e, offset, var)) for var in axes]]
        options = (
            ("i1", "%adds" if nest.crosses else 0),
            ("i64", nest.depth),
            ("i64", int(nest.panels)),
            ("ptr", "%spare"),
        )
        e.f.call("void", f"gemm.{stage.out.dtype}", *arguments, *options, ("ptr", "%queue"))


_CALLERS: dict[type, Callable[[Emitter, Any, Ranges], None]] = {
    Transpose: _call_transpose,
    Pack: _call_pack,
    Product: _call_gemm,
}


class _LoopWriter:
    def __init__(self, e: Emitter, nest: Loops) -> None:
        self.e, self.f, self.nest, self.stage = e, e.f, nest, nest.stage
        self.value, self.dtype = expr.expand(nest.stage.value), nest.stage.value.dtype
        self.is_float_sum = self.stage.combine == "add" and self.dtype.kind == "float"
        self.may_hoist = dims.surely_at_most(1, extent(self.stage.over)) or not _maybe_empty(self.stage)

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
