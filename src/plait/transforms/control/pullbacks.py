"""Reverse mode through control flow."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from plait.base import dtypes
from plait.base.dims import Dim
from plait.core import dispatch
from plait.core.graph import Graph
from plait.core.spec import Spec
from plait.core.value import PRIMITIVES, Value, full
from plait.primitives import views
from plait.primitives.casts import as_dtype
from plait.primitives.checks import check
from plait.primitives.creation import positions
from plait.primitives.indexing import gather, scatter
from plait.primitives.logic import where
from plait.primitives.reductions import reduce_sum
from plait.transforms.control import build
from plait.transforms.control.carries import settle
from plait.transforms.rules import Flags, Pull, Tangents, chosen, derived, either, filled, parts, placed, present
from plait.transforms.split import Split

Recorded = tuple[Sequence[Value], Pull]

_LEVELS = 32  # of checkpoints, which serve up to 2**32 trips
_PHASES = 8  # each may be one more copy of the way back through a body


def cond(inputs: Sequence[Value], wanted: Flags, branches: tuple[Graph, Graph]) -> Recorded:
    """Each branch gives what both must save, with blanks for the other's share."""
    flag, *operands = inputs
    count, splits = len(branches[0].outputs), [derived(graph, Split, wanted[1:]) for graph in branches]
    extras = [[value.spec for value in each.forward.outputs[count:]] for each in splits]

    def forward(taken: int) -> list[Value]:
        results, saved = parts(dispatch.call(splits[taken].forward, operands), count)
        blanks = list(map(build.blank, extras[1 - taken]))
        return [*results, *blanks, *saved] if taken else [*results, *saved, *blanks]

    results, *saved = parts(build.branch(flag, partial(forward, 0), partial(forward, 1)), count, len(extras[0]))

    def pull(cotangents: Tangents) -> Tangents:
        used = either(*[each.backward(present(cotangents))[1] for each in splits])

        def backward(taken: int) -> list[Value]:
            known = [*operands, *results, *saved[taken]]
            return filled(splits[taken].pull([known[n] for n in splits[taken].kept], cotangents), operands, used)

        return [None, *placed(build.branch(flag, partial(backward, 0), partial(backward, 1)), used)]

    return results, pull


def _split_loop(body: Graph, wanted: Flags, carries: int, varying: int | None) -> Split:
    flags, _ = settle(wanted, carries, lambda each: derived(body, Split, each, varying).reached)
    return derived(body, Split, flags, varying)


def _flows(split: Split, cotangents: Tangents, carries: int) -> Flags:
    """Which inputs of a loop get a cotangent, from any number of trips."""
    return settle(present(cotangents), carries, lambda arriving: split.backward(arriving)[1])[1]


def _products(graph: Graph) -> int:
    """How many of its ops may make NaN of a zero cotangent."""
    return sum((not node.op.element) + sum(map(_products, node.subgraphs)) for node in graph.nodes)


def _pull_trip(
    split: Split,
    saved: Sequence[Value],
    cotangents: Tangents,
    totals: Sequence[Value],
    flows: Flags,
    final: Flags,
    done: Value,
) -> list[Value]:
    """The cotangents of a trip's inputs at `flows`, after going back through `done` later trips.

    The last of them, those of the constants, are added to `totals`.
    At first only the carries in `final` have a cotangent. The others hold zeros, which must stay out of products.
    """
    count, phases = len(final), [final]
    whole = present(cotangents)
    while (following := split.backward(phases[-1] + whole[count:])[1][:count]) not in phases:
        phases.append(following if len(phases) < _PHASES else whole[:count])
        if len(phases) > _PHASES:
            following = phases[-1]
            break
    start = phases.index(following)
    sums = placed([*[None] * (sum(flows) - len(totals)), *totals], flows)

    def pull(flags: Flags) -> list[Value]:
        found = split.pull(saved, placed(chosen(cotangents, flags), flags), sums)
        return filled(found, split.forward.inputs, flows)

    def in_phase(number: int, flags: Flags, otherwise: build.Step) -> Sequence[Value]:
        turn = PRIMITIVES["remainder"](done - start, done.like(len(phases) - start)) + start
        return build.branch(where(done < start, done, turn).eq(number), otherwise, partial(pull, flags))

    step: build.Step = partial(pull, whole)
    for number, carried in enumerate(phases):
        if _products(split.backward(flags := carried + whole[count:])[0]) < _products(split.backward(whole)[0]):
            step = partial(in_phase, number, flags, step)
    return list(step())


def _counter(near: Value) -> Value:
    return full(Spec((), dtypes.int64, near.spec.device), 0)


def _summed(value: Value) -> Value:
    """The start of a sum over trips, which in 16 bits would soon stop growing."""
    return full(value.spec.with_dtype(value.dtype.widened), 0)


def _narrowed(totals: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    return [as_dtype(total, value.dtype) for total, value in zip(totals, values, strict=True)]


def scan(
    inputs: Sequence[Value], wanted: Flags, body: Graph, carries: int, sequences: int, length: Dim, reverse: bool
) -> Recorded:
    """The scan also stacks what each trip must save, and a scan in the other direction reads that."""
    initial, scanned, constants = parts(inputs, carries, sequences)
    varying, count = carries + sequences, len(body.outputs)
    split = _split_loop(body, wanted, carries, varying)
    forward, kept = split.forward, split.kept
    # Of all that a trip takes and gives, only the carries are not there afterwards without being stacked.
    lost = [n for n in kept if n < carries or 0 <= n - len(inputs) < carries]

    def step(*values: Value) -> list[Value]:
        known = [*values, *constants]
        known += dispatch.call(forward, known)
        return [*known[len(inputs) :], *[known[n] for n in lost]]

    results, stacked = parts(build.repeat(step, initial, scanned, length, reverse), len(forward.outputs))
    known = dict(enumerate([*inputs, *results])) | dict(zip(lost, stacked, strict=True))
    changing = [n for n in kept if not varying <= n < len(inputs)]

    def pull(cotangents: Tangents) -> Tangents:
        flows = _flows(split, cotangents, carries)
        carried, _, shared = parts(flows, carries, sequences)
        summed, arriving = chosen(constants, shared), present(cotangents[carries:])

        def step_back(done: Value, *values: Value) -> list[Value]:
            state, totals, saved, given = parts(values, sum(carried), len(summed), len(changing))
            now = known | dict(zip(changing, saved, strict=True))
            arrived = [*placed(state, carried), *placed(given, arriving)]
            saved = [now[n] for n in kept]
            found = _pull_trip(split, saved, arrived, totals, flows, present(cotangents[:carries]), done)
            state, items, totals = parts(found, len(state), sum(flows[carries:varying]))
            return [done + 1, *state, *totals, *items]

        start = [_counter(inputs[0]), *filled(cotangents[:carries], initial, carried), *map(_summed, summed)]
        rows = [*[known[n] for n in changing], *[ct for ct in cotangents[carries:] if ct is not None]]
        back = build.repeat(step_back, start, rows, length, not reverse)
        _, state, totals, items = parts(back, 1, sum(carried), len(summed))
        return placed([*state, *items, *_narrowed(totals, summed)], flows)

    return results[:count], pull


def _silenced(graph: Graph) -> Graph:
    """The graph without the checks and prints that its results do not need."""
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs):
            attrs = node.attrs_with(lambda inner: derived(inner, _silenced))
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
    split = _split_loop(quiet, wanted, count, None)

    def counting(*values: Value) -> list[Value]:
        return [*dispatch.call(body, [*values[:-1], *constants]), values[-1] + 1]

    zero = _counter(initial[0])
    *results, trips = build.repeat_while(counting, [*initial, zero])

    def step_back(final: Flags, flows: Flags, _: Value, at: Value, left: Value, *values: Value) -> list[Value]:
        """With `left` trips to go back through: undo the last if the state before it is at hand, else move on."""
        slots, sums = parts(values, count)
        slot, is_there = _slot(at), at.eq(left - 1)
        given = [*[gather(each, slot, axis=0) for each in slots], *constants]

        def undo() -> list[Value]:
            known, (state, totals) = [*given, *dispatch.call(split.forward, given)], parts(sums, sum(flows[:count]))
            saved = [known[n] for n in split.kept]
            found = _pull_trip(split, saved, placed(state, flows[:count]), totals, flows, final, trips - left)
            return [*given[:count], *found]

        moved = build.branch(is_there, lambda: [*dispatch.call(quiet, given), *sums], undo)
        slot = where(is_there, slot, _slot(at + 1))
        slots = [scatter(each, new, slot, axis=0, mode="set") for each, new in zip(slots, moved, strict=False)]
        left = where(is_there, at, left)
        return [left > 0, where(is_there, at & at - 1, at + 1), left, *slots, *moved[count:]]

    def pull(cotangents: Tangents) -> Tangents:
        check(trips < 1 << _LEVELS, message=f"a gradient can pass through fewer than 2**{_LEVELS} trips of a loop")
        slots = [views.spread(value, (_LEVELS + 1, *value.shape)) for value in initial]
        flows = _flows(split, cotangents, count)
        carried, summed = flows[:count], chosen(constants, flows[count:])
        sums = [*filled(cotangents, initial, carried), *map(_summed, summed)]
        back = build.repeat_while(
            partial(step_back, present(cotangents), flows), [trips > 0, zero, trips, *slots, *sums]
        )
        _, state, totals = parts(back, 3 + count, sum(carried))
        return placed([*state, *_narrowed(totals, summed)], flows)

    return results, pull
