"""Schedules a stage as plain loops: chooses its vector axis, and where it is cut among tiles."""

import dataclasses
import math
from collections.abc import Sequence

from plait.base import dims, dtypes, expr
from plait.base.dims import Var, estimate
from plait.base.expr import Expr
from plait.compiler.axes import normalize
from plait.compiler.cpu.loops.blocking import blocked
from plait.compiler.cpu.loops.scatters import add_buckets
from plait.compiler.cpu.loops.vectors import LONGEST_READ_STEP, LONGEST_WRITE_STEP
from plait.compiler.cpu.nests import PARALLEL_CYCLES, Loops, Transpose
from plait.compiler.cpu.plan import Plan, is_outer, leading
from plait.compiler.program import Stage, cost_of, extent, span

REPACK_CYCLES = 4  # for each vector that a transposition moves
_REPACK_PENALTY = 2  # for each element: a transposed copy costs more than its cycles, since it usually ends a kernel
_COSTLY = 12  # a math function, beside which the rest of a formula matters little
_OFTEN = 32  # reads of each element, which repay a copy in the best layout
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
    if add_buckets(plan, stage):
        return
    points = estimate(stage.points)
    if stage.value.op == "load" and stage.axes and not (stage.over or stage.update):
        written = stage.axes[-1]
        if dims.stride(stage.offset, written) == 1 and (read := _transposable(stage.value, written, stage)):
            cycles = 2 * REPACK_CYCLES * points // plan.target.lanes(stage.out.dtype)
            tiled = leading(stage.axes)[: stage.axes.index(read) + 1]  # a tile needs a range of both axes
            plan.steps.append(Transpose(stage, tiled, cycles, read, written))
            return
    choices = [*stage.over[::-1] * (not stage.is_running or stage.combine == "add"), *stage.axes[::-1], None]
    costs = {var: _cycles_per_point(stage, var, _lanes(plan, stage, var)) for var in choices}
    vector = min(costs, key=costs.__getitem__)
    lanes = _lanes(plan, stage, vector)
    if vector is not None:
        stage = _repacked(plan, stage, vector)
    cycles = int(points * costs[vector])
    unroll = _unroll(stage, vector, lanes, cycles)
    if cycles > PARALLEL_CYCLES and (outer := _axis_to_cross(stage)):
        stage = dataclasses.replace(stage, over=(outer, *[var for var in stage.over if var is not outer]))
        is_sum = stage.combine == "add" and stage.value.dtype.kind == "float"
        plan.add_crossing(
            Loops(stage, (outer,), cycles, vector, lanes, unroll), dtypes.float64 if is_sum else stage.value.dtype
        )
    else:
        plan.steps.append(blocked(Loops(stage, leading(stage.axes), cycles, vector, lanes, unroll), plan.target))


def _lanes(plan: Plan, stage: Stage, vector: Var | None) -> int:
    """As many as the widest of the values that vary along the vector allows, or of the costly ones among those."""
    varying = [each for each in stage.exprs if each.op != "index" and vector in each.unknowns]
    costly = [each for each in varying if cost_of(each) >= _COSTLY]
    return min(plan.target.lanes(each.dtype) for each in costly or [stage.value, *varying])


def _unroll(stage: Stage, vector: Var | None, lanes: int, cycles: int) -> int:
    """How many vectors go at once. A processor overlaps little of one step with the next, but they slow the compile."""
    if vector is None or (stage.is_running and vector in stage.over):
        return 1
    steps = [dims.stride(load.position, vector) for load in stage.loads]
    if not all(_is_short(step, 2) for step in steps):  # one vector is then already much work
        return 1
    if stage.over and vector in stage.axes[1:] and stage.cost <= 16 and estimate(vector.extent) <= 16 * lanes:
        return 8  # short rows are then read once, from end to end
    is_plain = set(steps) <= {0, 1} and not stage.is_guarded
    is_long = is_plain and cycles > PARALLEL_CYCLES
    return 4 if stage.cost <= (200 if is_long else 16) else 2 if stage.cost <= 100 else 1


def _repacked(plan: Plan, stage: Stage, vector: Var) -> Stage:
    """Replace each load that has gaps along the vector by one from a copy without them, where that pays."""
    order = [*[var for var in stage.axes + stage.over if var is not vector], vector]

    def repack(part: Expr) -> Expr:
        if part.op == "load" and _is_repacked(part, vector, stage):
            return stored(plan, part, [var for var in order if var in part.unknowns], stage.line)
        return part

    value = expr.rewrite(stage.value, repack)
    return stage if value is stage.value else dataclasses.replace(stage, value=value)


def _is_repacked(load: Expr, vector: Var, stage: Stage) -> bool:
    if dims.stride(load.position, vector) in (None, -1, 0, 1) or estimate(vector.extent) < 4:
        return False
    is_reused = _OFTEN * estimate(span(load)) <= estimate(stage.points)
    return not stage.is_guarded and (is_reused or _transposable(load, vector, stage) is not None)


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
    step = dims.stride(load.position, vector)
    if step is None or _is_short(step, LONGEST_READ_STEP) or estimate(vector.extent) < 4:
        return None
    axes = stage.axes + stage.over
    return next((v for v in axes if dims.stride(load.position, v) == 1 and estimate(v.extent) >= 3), None)


def _is_short(step: dims.Dim | None, longest: int) -> bool:
    return isinstance(step, int) and abs(step) <= longest


def _cycles_per_point(stage: Stage, vector: Var | None, lanes: int) -> float:
    if vector is None:
        far = [load for load in stage.loads if stage.axes and _transposable(load, stage.axes[-1], stage)]
        return stage.cost / 2 + (3 if stage.over else 1 + _REPACK_PENALTY * len(far))
    size = estimate(vector.extent)
    cycles = stage.cost / 2 + 1.0
    for load in stage.loads:
        if _is_repacked(load, vector, stage):
            cycles += _REPACK_PENALTY * lanes * estimate(span(load)) / max(1, estimate(stage.points))
        elif (step := dims.stride(load.position, vector)) not in (-1, 0, 1):
            cycles += abs(step) if isinstance(step, int) and abs(step) <= LONGEST_READ_STEP else 2 * lanes
    passes = -(-size // lanes)
    if vector in stage.over and stage.is_running:
        cycles += _ACROSS_LANES_CYCLES + 3 * lanes * (dims.stride(stage.offset, vector) != 1)
    elif vector in stage.over:
        cycles += _ACROSS_LANES_CYCLES * size / max(1, passes * estimate(extent(stage.over)))
    elif (step := dims.stride(stage.offset, vector)) != 1:
        if stage.update and not (isinstance(step, int) and step):
            return math.inf  # two lanes might hit one place
        pieces = step if isinstance(step, int) and 1 < step <= LONGEST_WRITE_STEP else lanes
        cycles += 3 * pieces / (1 if stage.is_running else max(1, estimate(extent(stage.over))))
    return cycles * passes / size if size else math.inf
