"""Chooses how each stage runs, adding the copies and partial results that its way needs."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from plait.base import dims, dtypes, expr
from plait.base.dims import Symbol, Var, estimate
from plait.base.dtypes import DType
from plait.base.expr import Expr
from plait.compiler import contraction
from plait.compiler.axes import normalize, split_divisions
from plait.compiler.contraction import Contraction, matrix_strides
from plait.compiler.cpu.gemm import Panels
from plait.compiler.cpu.nests import PARALLEL_CYCLES, Loops, Nest, Pack, Product, Transpose
from plait.compiler.cpu.products import Sizes
from plait.compiler.cpu.target import Target
from plait.compiler.llvm.expressions import SHORT_STEPS
from plait.compiler.order import hoist_invariants
from plait.compiler.program import Buffer, Loop, Stage, Step, extent, span

_HALF_AND_FULL = {dtypes.float16, dtypes.float32}
_REPACK_CYCLES = 4  # for each vector that a transposition moves
_REPACK_PENALTY = 32  # a transposed copy costs more than its cycles, since it usually ends a kernel
_ACROSS_LANES_CYCLES = 10  # to combine the lanes of a vector


def chunks_symbol(partials: Buffer) -> Symbol:
    """The number of partial results, which is known only after fusion."""
    return Symbol(f"chunks of {partials}", 8)


class Scheduler:
    def __init__(self, target: Target, outer: "Scheduler | None" = None, owner: Step | None = None) -> None:
        self.target, self._may_fuse = target, outer is not None
        self._invariant = set(owner.operands) if isinstance(owner, Loop) else set()
        self.numbers: Iterator[int] = outer.numbers if outer else itertools.count()
        self.steps: list[Step] = []
        self._copies: dict[Hashable, Buffer] = {}

    def run(self, steps: list[Step]) -> list[Step]:
        self._may_fuse |= len(steps) > 2
        for step in steps:
            if isinstance(step, Stage):
                self._add(step)
            else:
                self.steps += hoist_invariants(step.with_blocks(partial(self._run_inside, step)))
        return self.steps

    def _run_inside(self, owner: Step, block: list[Step]) -> list[Step]:
        return Scheduler(self.target, self, owner).run(block)

    def _add(self, stage: Stage) -> None:
        parts = contraction.match(stage)
        if parts and (sizes := Sizes(parts, self.target)).suit_register_tiles():
            self._add_product(stage, parts, sizes)
        else:
            self._add_loops(normalize(stage))

    def _buffer(self, size: dims.Dim, dtype: DType) -> Buffer:
        return Buffer(f"t{next(self.numbers)}", size, dtype)

    def _stored(self, value: Expr, axes: Sequence[Var], line: str | None) -> Expr:
        """A load of `value` from a new buffer, laid out along `axes`. Equal copies are made once."""
        offset = dims.offset([var.dim for var in axes], dims.row_major(tuple(var.extent for var in axes)))
        stage = normalize(Stage(self._buffer(extent(axes), value.dtype), offset, tuple(axes), value, line=line))
        buffer = self._copies.setdefault((stage.axes, stage.value), stage.out)
        if buffer is stage.out:
            self._add_loops(stage)
        return expr.load(buffer, offset)

    def _add_crossing(self, nest: Nest, dtype: DType) -> None:
        """Let each chunk of tiles reduce into a result of its own, and combine those afterwards."""
        stage = nest.stage
        padded = dims.ceil_divide(stage.out.size, 16) * 16  # no two chunks share a cache line
        partials = self._buffer(padded, dtype)
        self.steps.append(dataclasses.replace(nest, stage=dataclasses.replace(stage, out=partials)))
        chunk = Var("chunk", chunks_symbol(partials).dim)
        part = expr.load(partials, chunk.dim * padded + stage.offset)
        last = normalize(dataclasses.replace(stage, value=part, over=(chunk,)))
        vector, lanes = last.axes[-1] if last.axes else None, self.target.lanes(dtype)
        cycles = 16 * estimate(extent(last.axes)) // lanes
        self.steps.append(Loops(last, _leading(last.axes), cycles, vector, lanes, 4))

    def _add_product(self, stage: Stage, parts: Contraction, sizes: Sizes) -> None:
        is_k_major = _is_outer(parts.a, parts.k, parts.m)
        cut = sizes.axis_to_cut(is_k_major)

        def laid_out(operand: Expr, *matrix: Var) -> Expr:
            return self._stored(operand, [*[v for v in parts.batch if v in operand.unknowns], *matrix], stage.line)

        a, b = parts.a, parts.b
        if matrix_strides(a, parts.m, parts.k) is None:
            a = laid_out(a, parts.k, parts.m) if is_k_major else laid_out(a, parts.m, parts.k)
        if 1 not in (matrix_strides(b, parts.k, parts.n) or ()):
            b = laid_out(b, parts.n, parts.k) if _is_outer(b, parts.n, parts.k) else laid_out(b, parts.k, parts.n)
        laid = dataclasses.replace(parts, a=a, b=b)
        panels, depth = sizes.panels(laid, cut, self._may_fuse, b.attr[0] in self._invariant)
        if panels is Panels.PACKED:
            b = self._packed(b, parts, sizes.width, stage.line)
        stage = split_divisions(dataclasses.replace(stage, value=a * b), keep=(parts.m, parts.n, parts.k))
        parts = Contraction(stage.axes[:-2], parts.m, parts.n, parts.k, *stage.value.args)
        tiled = (*parts.batch, cut) if cut is parts.m else (cut,)
        nest = Product(stage, tiled, sizes.cycles, parts, sizes.height, sizes.width, depth, panels)
        if cut is parts.k:
            self._add_crossing(nest, a.dtype)
        else:
            self.steps.append(nest)

    def _packed(self, b: Expr, parts: Contraction, width: int, line: str | None) -> Expr:
        n, k = parts.n, parts.k
        offset = (n.dim // width * k.extent + k.dim) * width + n.dim % width
        size = dims.ceil_divide(n.extent, width) * width * k.extent
        stage = Stage(self._buffer(size, b.dtype), offset, (n, k), b, line=line)
        buffer = self._copies.setdefault((Pack, stage.axes, b), stage.out)
        if buffer is stage.out:
            self.steps.append(Pack(stage, (n,), _REPACK_CYCLES * estimate(size) // self.target.lanes(b.dtype), width))
        return expr.load(buffer, offset)

    def _add_loops(self, stage: Stage) -> None:
        if self.target.converts_halves and any(part.dtype is dtypes.float16 for part in stage.exprs):
            stage = dataclasses.replace(stage, value=expr.rewrite(stage.value, _convert_natively))
        widest = max(
            (e.dtype for e in stage.exprs if e.op not in ("index", "const")),
            key=lambda d: d.itemsize,
            default=stage.out.dtype,
        )
        lanes = self.target.lanes(widest)
        points = estimate(stage.points)
        if stage.value.op == "load" and stage.axes and not (stage.over or stage.update):
            written = stage.axes[-1]
            if dims.stride(stage.offset, written) == 1 and (read := _transposable(stage.value, written, stage)):
                cycles = 2 * _REPACK_CYCLES * points // lanes
                tiled = _leading(stage.axes)[: stage.axes.index(read) + 1]  # a tile needs a range of both axes
                self.steps.append(Transpose(stage, tiled, cycles, read, written))
                return
        choices = [*stage.over[::-1] * (not stage.is_running), *stage.axes[::-1], None]
        costs = {var: _cycles_per_point(stage, var, lanes) for var in choices}
        vector = min(costs, key=costs.__getitem__)
        if vector is not None:
            stage = self._repacked(stage, vector)
        cycles = int(points * costs[vector])
        unroll = 4 if stage.cost <= 16 else 2 if stage.cost <= 100 else 1
        if cycles > PARALLEL_CYCLES and (outer := _axis_to_cross(stage)):
            stage = dataclasses.replace(stage, over=(outer, *[var for var in stage.over if var is not outer]))
            is_sum = stage.combine == "add" and stage.value.dtype.kind == "float"
            self._add_crossing(
                Loops(stage, (outer,), cycles, vector, lanes, unroll), dtypes.float64 if is_sum else stage.value.dtype
            )
        else:
            self.steps.append(Loops(stage, _leading(stage.axes), cycles, vector, lanes, unroll))

    def _repacked(self, stage: Stage, vector: Var) -> Stage:
        """Replace each load that would have to gather along the vector by one from a transposed copy."""
        order = [*[var for var in stage.axes + stage.over if var is not vector], vector]

        def repack(part: Expr) -> Expr:
            if part.op == "load" and _transposable(part, vector, stage):
                return self._stored(part, [var for var in order if var in part.unknowns], stage.line)
            return part

        value = expr.rewrite(stage.value, repack)
        return stage if value is stage.value else dataclasses.replace(stage, value=value)


def _convert_natively(part: Expr) -> Expr:
    is_cast = part.op == "call" and part.attr.name == f"to_{part.dtype}"
    return part.args[0].convert(part.dtype) if is_cast and {part.dtype, part.args[0].dtype} == _HALF_AND_FULL else part


def _leading(axes: tuple[Var, ...]) -> tuple[Var, ...]:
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


def _is_outer(value: Expr, first: Var, second: Var) -> bool:
    return _reach(value, first) > _reach(value, second)


def _axis_to_cross(stage: Stage) -> Var | None:
    """The reduction axis to share among tiles: one that is outermost in memory, or any if the results are few."""
    if not stage.over or stage.is_running:
        return None
    results = estimate(extent(stage.axes))
    for var in stage.over:
        is_outermost = all(_is_outer(stage.value, var, other) for other in stage.axes)
        if (estimate(var.extent) >= 128 and is_outermost) or (results < 8 <= estimate(var.extent)):
            return var
    return None


def _transposable(load: Expr, vector: Var, stage: Stage) -> Var | None:
    """If the load has gaps along `vector`, a long enough axis along which it has none."""
    if dims.stride(load.position, vector) in (None, -1, 0, 1, *SHORT_STEPS) or estimate(vector.extent) < 4:
        return None
    axes = stage.axes + stage.over
    return next((v for v in axes if dims.stride(load.position, v) == 1 and estimate(v.extent) >= 3), None)


def _cycles_per_point(stage: Stage, vector: Var | None, lanes: int) -> float:
    if vector is None:
        return stage.cost / 2 + (3 if stage.over else 1)
    size = estimate(vector.extent)
    cycles = stage.cost / 2 + 1.0
    for load in stage.loads:
        if _transposable(load, vector, stage):
            cycles += _REPACK_PENALTY * estimate(span(load)) / max(1, estimate(stage.points))
        elif (step := dims.stride(load.position, vector)) not in (-1, 0, 1):
            cycles += 2 * (int(step) if step in SHORT_STEPS else lanes)
    passes = -(-size // lanes)
    if vector in stage.over:
        cycles += _ACROSS_LANES_CYCLES * size / max(1, passes * estimate(extent(stage.over)))
    elif (step := dims.stride(stage.offset, vector)) != 1:
        if stage.update and not (isinstance(step, int) and step):
            return math.inf  # two lanes might hit one place
        pieces = int(step) if step is not None and step in SHORT_STEPS else lanes
        cycles += 3 * pieces / (1 if stage.is_running else max(1, estimate(extent(stage.over))))
    return cycles * passes / size if size else math.inf
