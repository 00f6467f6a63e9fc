"""Schedules a stage as plain loops: chooses its vector axis, and where it is cut among tiles."""

import dataclasses
import math
from collections.abc import Sequence

from plait.base import dims, dtypes, expr
from plait.base.dims import Var, estimate
from plait.base.expr import Expr
from plait.compiler.axes import normalize
from plait.compiler.cpu.nests import PARALLEL_CYCLES, Loops, Transpose
from plait.compiler.cpu.plan import Plan, is_outer, leading
from plait.compiler.llvm.expressions import SHORT_STEPS
from plait.compiler.program import Stage, extent, span

_HALF_AND_FULL = {dtypes.float16, dtypes.float32}
REPACK_CYCLES = 4  # for each vector that a transposition moves
_REPACK_PENALTY = 32  # a transposed copy costs more than its cycles, since it usually ends a kernel
_ACROSS_LANES_CYCLES = 10  # to combine the lanes of a vector


def stored(plan: Plan, value: Expr, axes: Sequence[Var], line: str | None) -> Expr:
    """A load of `value` from a new buffer, laid out along `axes`. Equal copies are made once."""
    offset = dims.offset([var.dim for var in axes], dims.row_major(tuple(var.extent for var in axes)))
    stage = normalize(Stage(plan.new_buffer(extent(axes), value.dtype), offset, tuple(axes), value, line=line))
    buffer = plan.copies.setdefault((stage.axes, stage.value), stage.out)
    if buffer is stage.out:
        add_loops(plan, stage)
    return expr.load(buffer, offset)


def add_loops(plan: Plan, stage: Stage) -> None:
    if plan.target.converts_halves and any(part.dtype is dtypes.float16 for part in stage.exprs):
        stage = dataclasses.replace(stage, value=expr.rewrite(stage.value, _convert_natively))
    widest = max(
        (e.dtype for e in stage.exprs if e.op not in ("index", "const")),
        key=lambda d: d.itemsize,
        default=stage.out.dtype,
    )
    lanes = plan.target.lanes(widest)
    points = estimate(stage.points)
    if stage.value.op == "load" and stage.axes and not (stage.over or stage.update):
        written = stage.axes[-1]
        if dims.stride(stage.offset, written) == 1 and (read := _transposable(stage.value, written, stage)):
            cycles = 2 * REPACK_CYCLES * points // lanes
            tiled = leading(stage.axes)[: stage.axes.index(read) + 1]  # a tile needs a range of both axes
            plan.steps.append(Transpose(stage, tiled, cycles, read, written))
            return
    choices = [*stage.over[::-1] * (not stage.is_running), *stage.axes[::-1], None]
    costs = {var: _cycles_per_point(stage, var, lanes) for var in choices}
    vector = min(costs, key=costs.__getitem__)
    if vector is not None:
        stage = _repacked(plan, stage, vector)
    cycles = int(points * costs[vector])
    unroll = 4 if stage.cost <= 16 else 2 if stage.cost <= 100 else 1
    if cycles > PARALLEL_CYCLES and (outer := _axis_to_cross(stage)):
        stage = dataclasses.replace(stage, over=(outer, *[var for var in stage.over if var is not outer]))
        is_sum = stage.combine == "add" and stage.value.dtype.kind == "float"
        plan.add_crossing(
            Loops(stage, (outer,), cycles, vector, lanes, unroll), dtypes.float64 if is_sum else stage.value.dtype
        )
    else:
        plan.steps.append(Loops(stage, leading(stage.axes), cycles, vector, lanes, unroll))


def _repacked(plan: Plan, stage: Stage, vector: Var) -> Stage:
    """Replace each load that would have to gather along the vector by one from a transposed copy."""
    order = [*[var for var in stage.axes + stage.over if var is not vector], vector]

    def repack(part: Expr) -> Expr:
        if part.op == "load" and _transposable(part, vector, stage):
            return stored(plan, part, [var for var in order if var in part.unknowns], stage.line)
        return part

    value = expr.rewrite(stage.value, repack)
    return stage if value is stage.value else dataclasses.replace(stage, value=value)


def _convert_natively(part: Expr) -> Expr:
    is_cast = part.op == "call" and part.attr.name == f"to_{part.dtype}"
    return part.args[0].convert(part.dtype) if is_cast and {part.dtype, part.args[0].dtype} == _HALF_AND_FULL else part


def _axis_to_cross(stage: Stage) -> Var | None:
    """The reduction axis to share among tiles: one that is outermost in memory, or any if the results are few."""
    if not stage.over or stage.is_running:
        return None
    results = estimate(extent(stage.axes))
    for var in stage.over:
        is_outermost = all(is_outer(stage.value, var, other) for other in stage.axes)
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
