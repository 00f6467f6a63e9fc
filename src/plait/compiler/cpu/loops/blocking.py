"""Chooses an axis of which plain loops take several steps at once, where one at a time would waste work."""

from dataclasses import replace

from plait.base import dims, expr
from plait.base.dims import Var, estimate
from plait.compiler.cpu.loops import borders
from plait.compiler.cpu.nests import PARALLEL_CYCLES, Loops
from plait.compiler.cpu.target import Target

_BLOCK = 4
_SHORT_ROW = 2  # in vectors: up to here, folding the lanes is much of a reduction's work
_LIGHT = 48  # the most that a point may cost, since compile time follows the copies
_BRIEF, _LONG = (
    PARALLEL_CYCLES // 8,
    2 * PARALLEL_CYCLES,
)  # the work that repays compiling a large gain, and a small one
_WORTHWHILE = 0.8  # of the work before


def blocked(nest: Loops, target: Target) -> Loops:
    stage = nest.stage
    if nest.vector is None or stage.update or stage.is_running:
        return nest
    return _short_rows(nest) or _side_by_side(nest, nest.vector, target) or nest


def _short_rows(nest: Loops) -> Loops | None:
    """Rows that would leave many lanes idle lie end to end in the vectors."""
    stage = nest.stage
    if len(stage.axes) < 2 or stage.over or stage.is_guarded:
        return None
    *_, outer, inner = stage.axes
    length, steps = inner.extent, [dims.stride(stage.offset, var) for var in (outer, inner)]
    if not isinstance(length, int) or steps != [length, 1]:
        return None
    for load in stage.loads:
        across, within = (dims.stride(load.position, var) for var in (outer, inner))
        if not (isinstance(across, int) and isinstance(within, int) and abs(across) <= 2 * length and abs(within) <= 2):
            return None
    most = min(estimate(outer.extent), 2 * nest.lanes * nest.unroll // length)
    vectors = {rows: -(-rows * length // nest.lanes) / rows for rows in range(max(1, most), 0, -1)}
    rows = min(vectors, key=vectors.__getitem__)
    if vectors[rows] > _WORTHWHILE * vectors[1]:
        return None
    tiled = nest.tiled[: len(stage.axes) - 1]
    cycles = int(nest.cycles * vectors[rows] / vectors[1]) if nest.vector is inner else nest.cycles
    return replace(nest, tiled=tiled, cycles=cycles, vector=outer, blocked=outer, block=rows, inner=inner)


def _side_by_side(nest: Loops, vector: Var, target: Target) -> Loops | None:
    stage = nest.stage
    outer = stage.axes[: stage.axes.index(vector)] if vector in stage.axes else stage.axes
    if not outer or estimate(outer[-1].extent) < _BLOCK or stage.cost > _LIGHT * (1 if stage.over else 2):
        return None
    if nest.cycles < _BRIEF:
        return None
    var = outer[-1]
    if stage.is_guarded and borders.axis(stage) not in (var, vector):
        return None
    loads = _loads(nest, var, 1)
    shares_loads = _loads(nest, var, _BLOCK) <= 0.7 * _BLOCK * loads > 0
    if vector in stage.over:
        block = 2 * _BLOCK if estimate(var.extent) >= 16 * _BLOCK and not shares_loads else _BLOCK
        is_short = estimate(vector.extent) <= _SHORT_ROW * nest.lanes
        return replace(nest, unroll=1, blocked=var, block=block) if is_short or shares_loads else None
    if not shares_loads or not (stage.over or (loads >= 3 and nest.cycles > _LONG)):
        return None
    unroll = target.registers // 2 // _BLOCK if stage.over else 2 if loads < 8 else 1
    return replace(nest, unroll=min(nest.unroll, unroll), blocked=var, block=_BLOCK)


def _loads(nest: Loops, var: Var, steps: int) -> int:
    """How many vectors that many steps of `var` read, in the innermost loop."""
    stage = nest.stage
    loads = [each for each in stage.loads if nest.vector in each.unknowns]
    loads = [each for each in loads if not stage.over or not each.unknowns.isdisjoint(stage.over)]
    return len({expr.substitute(each, {var: var.dim + n}) for each in loads for n in range(steps)})
