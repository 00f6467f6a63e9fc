"""Updates that may hit one place twice, done in parallel with a result that never depends on timing."""

import dataclasses
import math
from typing import TYPE_CHECKING, cast

from plait.base import dims, dtypes, expr
from plait.base.dims import Dim, Var
from plait.base.expr import Expr
from plait.compiler.gpu import forms
from plait.compiler.gpu.spaces import count, flat, spread
from plait.compiler.program import Buffer, Stage

if TYPE_CHECKING:
    from plait.compiler.gpu.schedule import Scheduler

_RUN = 512  # keys that are sorted by comparing each with all


def add_update(scheduler: "Scheduler", stage: Stage) -> None:
    clashing = tuple(var for var in stage.axes if not _tells_apart(stage.offset, var))
    if not clashing:
        return scheduler.add_loops(stage)
    if stage.combine and stage.value.dtype.kind != "float":
        return scheduler.add_loops(dataclasses.replace(stage, value=forms.atomic(stage.value)))
    # The offset is `place * step + rest`, where `place` is all that the clashing variables and the data decide.
    apart = tuple(var for var in stage.axes if var not in clashing)
    moving = {term: n for term, n in dims.terms(stage.offset).items() if term and term[0] not in apart}
    step = math.gcd(*moving.values()) or 1
    low, high = cast(tuple[int, int], dims.bounds(scaled := dims.from_terms({t: n // step for t, n in moving.items()})))
    place, target = scaled - low, Var("place", high - low + 1)
    if stage.combine is None:
        return _add_last_wins(scheduler, stage, clashing, place, count([target]))
    offset = stage.offset + (target.dim - place) * step
    outer = tuple(var for var in apart if abs(cast(int, dims.stride(offset, var))) > step)
    gathered = dataclasses.replace(stage, offset=offset, axes=(*outer, target, *[v for v in apart if v not in outer]))
    is_regular = not expr.lookups(place) and all(_tells_apart(offset, var) for var in apart)
    if is_regular and (digits := _digits(place, clashing)):
        distance = target.dim - dims.substitute(place, dict.fromkeys(digits, 0))
        others = tuple(var for var in clashing if var not in digits)
        gathered = dataclasses.replace(gathered, value=_solved(stage.value, digits, distance), over=others)
        if others and count(gathered.axes) == stage.out.size and scheduler.take_back_zeros(stage.out):
            gathered = dataclasses.replace(gathered, update=False)
        return scheduler.add_loops(gathered)
    total = count(clashing)
    keys = _sorted(scheduler, expr.index(place * total + flat(clashing)), clashing, stage.line)
    edge, term = Var("edge", target.extent + 1), Var("term", total)
    found = forms.search(keys, expr.index(0), expr.index(total), expr.index(edge.dim * total))
    edges = scheduler.stored(found, [edge], stage.line).attr[0]
    start, stop = expr.load(edges, target.dim), expr.load(edges, target.dim + 1)
    key = expr.load(keys, expr.lookup(start + expr.index(term.dim), total))
    value = expr.substitute(stage.value, spread(expr.lookup(key - expr.index(target.dim * total), total), clashing))
    scheduler.add_loops(dataclasses.replace(gathered, value=forms.first(stop - start, value), over=(term,)))


def _tells_apart(offset: Dim, var: Var) -> bool:
    """Whether the offset gives the variable's value away, as a number does one of its digits."""
    step = dims.stride(offset, var)
    if not isinstance(step, int) or step == 0:
        return False
    others = {term: abs(n) for term, n in dims.terms(offset).items() if term and term != (var,)}
    below = cast(int, dims.bounds(dims.from_terms({term: n for term, n in others.items() if n <= abs(step)}))[1])
    above = math.gcd(*[n for n in others.values() if n > abs(step)])
    return below < abs(step) and (above == 0 or below + abs(step) * (count([var]) - 1) < above)


def _digits(place: Dim, clashing: tuple[Var, ...]) -> dict[Var, int]:
    """The longest variables that can be read off `place` once the others are known, by falling stride."""
    chosen: list[tuple[Var, int]] = []
    for var in sorted(clashing, key=lambda var: -count([var])):
        if isinstance(stride := dims.stride(place, var), int) and stride > 0:
            trial = sorted([*chosen, (var, stride)], key=lambda pair: -pair[1])
            if all(sum((count([v]) - 1) * s for v, s in trial[n + 1 :]) < unit for n, (_, unit) in enumerate(trial)):
                chosen = trial
    return dict(chosen)


def _solved(value: Expr, digits: dict[Var, int], distance: Dim) -> Expr:
    """The value where the digits add up to `distance`, and a zero that changes no sum if they never do."""
    first = max(digits.values())
    shift = -(cast(int, dims.bounds(distance)[0]) // first)  # only what is not negative can be divided
    rest, is_hit, bindings = distance + shift * first, expr.index(distance) >= 0, {}
    for var, stride in digits.items():
        position, rest, shift = expr.index(rest // stride - shift), rest % stride, 0
        is_hit, bindings[var] = is_hit & (position < count([var])), expr.lookup(position, var.extent)
    return expr.select(is_hit & expr.index(rest).eq(0), expr.substitute(value, bindings), -0.0)


def _add_last_wins(scheduler: "Scheduler", stage: Stage, clashing: tuple[Var, ...], place: Dim, places: int) -> None:
    """Each place that is hit learns the number of its last writer, and only that one writes."""
    last, number = scheduler.buffer(places, dtypes.int64), expr.index(flat(clashing))
    scheduler.add_loops(Stage(last, place, clashing, expr.index(0), update=True, line=stage.line))
    scheduler.add_loops(Stage(last, place, clashing, forms.atomic(number), "max", update=True, line=stage.line))
    scheduler.add_loops(dataclasses.replace(stage, value=forms.only_if(expr.load(last, place).eq(number), stage.value)))


def _sorted(scheduler: "Scheduler", key: Expr, axes: tuple[Var, ...], line: str | None) -> Buffer:
    """Distinct keys in order. Each key finds its own rank: first in a short run, then in runs of twice the length."""
    total = count(axes)
    i, other, run = Var("key", total), Var("other", min(_RUN, total)), _RUN
    keys = scheduler.stored(key, axes, line).attr[0]
    start = i.dim // run * run
    is_less = expr.load(keys, dims.least(start + other.dim, total - 1)) < expr.load(keys, i.dim)
    is_counted = is_less & (expr.index(start + other.dim) < total)
    ranks = scheduler.buffer(total, dtypes.int32)
    scheduler.add_loops(Stage(ranks, i.dim, (i,), is_counted.convert(dtypes.int32), "add", (other,), line=line))
    position = expr.index(start) + expr.load(ranks, i.dim).convert(dtypes.int64)
    while True:
        moved = scheduler.buffer(total, dtypes.int64)
        scheduler.add_loops(Stage(moved, expr.lookup(position, total), (i,), expr.load(keys, i.dim), line=line))
        if run >= total:
            return moved
        keys, partner = moved, expr.index(i.dim // run * run) ^ run
        stop = expr.select(partner + run < total, partner + run, total)
        before = forms.search(keys, partner, stop, expr.load(keys, i.dim)) - partner
        position, run = expr.index(i.dim // (2 * run) * (2 * run) + i.dim % run) + before, 2 * run
