"""Finds where a stage's guarded reads all pass, which is nearly everywhere, so that loops can leave the guards out."""

from plait.base import dims, expr
from plait.base.dims import Dim, Var
from plait.base.expr import Expr
from plait.compiler.program import Stage


def _margins(value: Expr) -> list[Dim]:
    """While none of these is negative, `value` is `unguarded(value)`."""
    found: dict[Expr, dict[Dim, None]] = {}
    for part in expr.walk([value]):
        inner = [atom.expr for atom in expr.lookups(part.position)]
        if part.op == "guarded":
            found[part] = found[part.args[0]] | {margin.position: None for margin in part.args[2:]}
        else:
            found[part] = {margin: None for arg in (*part.args, *inner) for margin in found[arg]}
    return list(found[value])


def unguarded(value: Expr) -> Expr:
    return expr.rewrite(value, lambda part: part.args[0] if part.op == "guarded" else part)


def axis(stage: Stage) -> Var | None:
    """The innermost axis along which the stage meets a border, if the margins are plain enough to tell where."""
    edges = _margins(stage.value) if stage.is_guarded else []
    if not all(isinstance(dims.stride(edge, var), int) for edge in edges for var in stage.axes + stage.over):
        return None
    return next((var for var in stage.axes[::-1] if any(var in dims.unknowns(edge) for edge in edges)), None)


def least_margins(stage: Stage, steps: dict[Var, int]) -> list[Dim]:
    """The least that the margins become in that many steps of some axes and in the loops of the reduction."""
    last: dict[Var, Dim] = {var: var.dim + n - 1 for var, n in steps.items()} | {
        each: each.extent - 1 for each in stage.over
    }
    least = []
    for edge in _margins(stage.value):
        falling = {each: end for each, end in last.items() if dims.surely_at_most(dims.stride(edge, each) or 0, -1)}
        least.append(dims.substitute(edge, dict.fromkeys(stage.over, 0) | falling))
    return least
