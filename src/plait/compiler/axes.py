"""Puts a stage's loops in their plainest form: split where an index divides, merged where memory is contiguous."""

import itertools

from plait.base import dims
from plait.base.dims import Dim, Quotient, Var
from plait.compiler.program import Stage


def normalize(stage: Stage) -> Stage:
    stage = split_divisions(stage)
    groups = [_runs(stage, axes) for axes in (stage.axes, stage.over)]
    bindings: dict[Var, Dim] = {}
    merged: list[tuple[Var, ...]] = []
    for prefix, runs in zip("ir", groups, strict=True):
        merged.append(tuple(Var(f"{prefix}{n}", dims.product(v.extent for v in run)) for n, run in enumerate(runs)))
        for run, whole in zip(runs, merged[-1], strict=True):
            bindings |= dict.fromkeys(run[:-1], 0) | {run[-1]: whole.dim}
    return stage.substituted({old: new for old, new in bindings.items() if new != old.dim}, *merged)


def split_divisions(stage: Stage, keep: tuple[Var, ...] = ()) -> Stage:
    """Split each loop variable that an index divides by a factor of its extent, which removes the division."""
    while found := _find_split(stage, keep + stage.over if stage.is_running else keep):
        var, outer, inner = found
        axes, over = (
            tuple(part for each in group for part in ((outer, inner) if each is var else (each,)))
            for group in (stage.axes, stage.over)
        )
        stage = stage.substituted({var: outer.dim * inner.extent + inner.dim}, axes, over)
    return stage


def _find_split(stage: Stage, keep: tuple[Var, ...]) -> tuple[Var, Var, Var] | None:
    quotients = [atom for position in stage.positions for atom in dims.atoms(position) if isinstance(atom, Quotient)]
    for quotient, var in itertools.product(quotients, stage.axes + stage.over):
        step = dims.stride(quotient.left, var)
        inner = None if step is None or var in keep else dims.exact_quotient(quotient.right, step)
        if inner is not None and inner != 1 and dims.surely_at_most(0, inner):
            outer = dims.exact_quotient(var.extent, inner)
            if outer is not None and outer != 1:
                return var, Var(f"{var}o", outer), Var(f"{var}i", inner)
    return None


def _runs(stage: Stage, axes: tuple[Var, ...]) -> list[list[Var]]:
    """Group neighbouring axes that every index walks through as if they were one."""
    runs: list[list[Var]] = []
    for var in axes:
        if runs and all(_continues(position, runs[-1][-1], var) for position in stage.positions):
            runs[-1].append(var)
        else:
            runs.append([var])
    return runs


def _continues(position: Dim, outer: Var, inner: Var) -> bool:
    step = dims.stride(position, inner)
    return step is not None and dims.stride(position, outer) == step * inner.extent
