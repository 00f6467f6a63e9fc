"""Reverse mode through control flow."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from plait.base import dtypes
from plait.base.dims import Dim
from plait.core import dispatch
from plait.core.graph import Graph
from plait.core.handler import Values
from plait.core.spec import Spec
from plait.core.value import Value, full
from plait.primitives import views
from plait.primitives.casts import as_dtype
from plait.primitives.checks import check
from plait.primitives.creation import positions
from plait.primitives.indexing import gather, scatter
from plait.primitives.logic import where
from plait.primitives.reductions import reduce_sum
from plait.transforms.control import build
from plait.transforms.control.carries import settle
from plait.transforms.rules import Flags, Pull, Tangents, chosen, derived, filled, parts, placed
from plait.transforms.tape import split

Recorded = tuple[Sequence[Value], Pull]

_LEVELS = 32  # of checkpoints, which serve up to 2**32 trips


def cond(inputs: Sequence[Value], wanted: Flags, branches: tuple[Graph, Graph]) -> Recorded:
    """Each branch gives what both must save, with blanks for the other's share."""
    flag, *operands = inputs
    count, splits = len(branches[0].outputs), [derived(graph, split, wanted[1:]) for graph in branches]
    extras = [[value.spec for value in each.forward.outputs[count:]] for each in splits]

    def forward(taken: int) -> list[Value]:
        results, saved = parts(dispatch.call(splits[taken].forward, operands), count)
        blanks = list(map(build.blank, extras[1 - taken]))
        return [*results, *blanks, *saved] if taken else [*results, *saved, *blanks]

    results, *saved = parts(build.branch(flag, partial(forward, 0), partial(forward, 1)), count, len(extras[0]))

    def backward(taken: int, cotangents: Tangents) -> Values:
        each, known = splits[taken], [*operands, *results, *saved[taken]]
        return dispatch.call(each.backward, [known[n] for n in each.kept] + filled(cotangents, results, each.reached))

    return results, lambda cts: placed(build.branch(flag, partial(backward, 0, cts), partial(backward, 1, cts)), wanted)


def _summed(value: Value) -> Value:
    """The start of a sum over trips, which in 16 bits would soon stop growing."""
    return full(value.spec.with_dtype(value.dtype.widened), 0)


def _added(totals: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
    return [total + as_dtype(term, total.dtype) for total, term in zip(totals, terms, strict=True)]


def _narrowed(totals: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    return [as_dtype(total, value.dtype) for total, value in zip(totals, values, strict=True)]


def scan(
    inputs: Sequence[Value], wanted: Flags, body: Graph, carries: int, sequences: int, length: Dim, reverse: bool
) -> Recorded:
    """The scan also stacks what each trip must save, and a scan in the other direction reads that."""
    initial, scanned, constants = parts(inputs, carries, sequences)
    varying, count = carries + sequences, len(body.outputs)
    flags, _ = settle(wanted, carries, lambda each: derived(body, split, each, varying).reached)
    forward, backward, kept, reached, _ = derived(body, split, flags, varying)
    carried, _, shared = parts(flags, carries, sequences)
    # Of all that a trip takes and gives, only the carries are not there afterwards without being stacked.
    lost = [n for n in kept if n < carries or 0 <= n - len(inputs) < carries]

    def step(*values: Value) -> list[Value]:
        known = [*values, *constants]
        known += dispatch.call(forward, known)
        return [*known[len(inputs) :], *[known[n] for n in lost]]

    results, stacked = parts(build.repeat(step, initial, scanned, length, reverse), len(forward.outputs))
    known = dict(enumerate([*inputs, *results])) | dict(zip(lost, stacked, strict=True))
    changing = [n for n in kept if not varying <= n < len(inputs)]
    summed = chosen(constants, shared)

    def pull(cotangents: Tangents) -> Tangents:
        arriving = [n for n in range(carries, count) if reached[n] and cotangents[n] is not None]

        def step_back(*values: Value) -> list[Value]:
            state, totals, saved, given = parts(values, sum(carried), len(summed), len(changing))
            now = known | dict(zip(changing, saved, strict=True))
            items = dict(zip(arriving, given, strict=True))
            cts = [*placed(state, carried), *[items.get(n) for n in range(carries, count)]]
            found = dispatch.call(backward, [now[n] for n in kept] + filled(cts, body.outputs, reached))
            state, items_back, terms = parts(found, len(state), sum(flags[carries:varying]))
            return [*state, *_added(totals, terms), *items_back]

        start = [*filled(cotangents[:carries], initial, carried), *map(_summed, summed)]
        rows: list[Any] = [*[known[n] for n in changing], *[cotangents[n] for n in arriving]]
        state, totals, items = parts(
            build.repeat(step_back, start, rows, length, not reverse), sum(carried), len(summed)
        )
        return placed([*state, *items, *_narrowed(totals, summed)], flags)

    return results[:count], pull


def _silenced(graph: Graph) -> Graph:
    """The graph without the checks and prints that its results do not need."""

    def inside(attr: Any) -> Any:
        if isinstance(attr, tuple):
            return tuple(map(inside, attr))
        return derived(attr, _silenced) if isinstance(attr, Graph) else attr

    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs):
            attrs = {key: inside(attr) for key, attr in node.attrs.items()}
            if isinstance(rules := attrs.get("rules"), tuple):  # a custom backward rule has not run yet
                attrs["rules"] = rules[0], node.attrs["rules"][1]
            kept.append(dataclasses.replace(node, attrs=attrs))
            live.update(node.inputs)
    return graph.replace(nodes=kept[::-1])


def _slot(trip: Value) -> Value:
    """The number of trailing zero bits, up to `_LEVELS`."""
    bits = positions((_LEVELS,), 0, trip)
    remainders = views.spread(trip, bits.shape) & (bits.like(2) << bits) - 1
    return reduce_sum(as_dtype(remainders.eq(0), dtypes.int64), axes=(0,))


def while_loop(inputs: Sequence[Value], wanted: Flags, body: Graph) -> Recorded:
    """The loop counts its trips. That number is known too late to stack anything, so going back recomputes.

    The state before trip `n` is stored in the slot given by the trailing zeros of `n`. The slots then hold the
    states whose numbers are `n` with low bits cleared, and `n` trips cost `n * log2(n) / 2` more to go back through.
    """
    count = len(body.outputs)
    initial, constants = parts(inputs, count)
    quiet = derived(body, _silenced)
    flags, _ = settle(wanted, count, lambda each: derived(quiet, split, each).reached)
    carried, summed = flags[:count], chosen(constants, flags[count:])

    def counting(*values: Value) -> list[Value]:
        return [*dispatch.call(body, [*values[:-1], *constants]), values[-1] + 1]

    zero = full(Spec((), dtypes.int64, initial[0].spec.device), 0)
    *results, trips = build.repeat_while(counting, [*initial, zero])

    def step_back(_: Value, at: Value, left: Value, *values: Value) -> list[Value]:
        """With `left` trips to go back through: undo the last if the state before it is at hand, else move on."""
        slots, sums = parts(values, count)
        slot, is_there = _slot(at), at.eq(left - 1)
        given = [*[gather(each, slot, axis=0) for each in slots], *constants]

        def undo() -> list[Value]:
            forward, backward, kept, reached, _ = derived(quiet, split, flags)
            known, (state, totals) = [*given, *dispatch.call(forward, given)], parts(sums, sum(carried))
            found = dispatch.call(backward, [known[n] for n in kept] + filled(placed(state, carried), initial, reached))
            return [*given[:count], *found[: len(state)], *_added(totals, found[len(state) :])]

        moved = build.branch(is_there, lambda: [*dispatch.call(quiet, given), *sums], undo)
        slot = where(is_there, slot, _slot(at + 1))
        slots = [scatter(each, new, slot, axis=0, mode="set") for each, new in zip(slots, moved, strict=False)]
        left = where(is_there, at, left)
        return [left > 0, where(is_there, at & at - 1, at + 1), left, *slots, *moved[count:]]

    def pull(cotangents: Tangents) -> Tangents:
        check(trips < 1 << _LEVELS, message=f"a gradient can pass through fewer than 2**{_LEVELS} trips of a loop")
        slots = [views.spread(value, (_LEVELS + 1, *value.shape)) for value in initial]
        sums = [*filled(cotangents, initial, carried), *map(_summed, summed)]
        _, state, totals = parts(
            build.repeat_while(step_back, [trips > 0, zero, trips, *slots, *sums]), 3 + count, sum(carried)
        )
        return placed([*state, *_narrowed(totals, summed)], flags)

    return results, pull
