"""`While`. One that counts up to a bound, as a recurrent layer's does, becomes a `scan` over its lists."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.core import scope
from plait.formats.symbolic.values import Known
from plait.formats.tensorflow.ops.control import as_leaf, flag, from_leaf, kept_in_shape, truth
from plait.formats.tensorflow.ops.lists import TensorList
from plait.formats.tensorflow.ops.registry import op
from plait.formats.tensorflow.ops.sizes import elements
from plait.formats.tensorflow.routine import Ref, Routine
from plait.transforms.control.staged import Staged


@op("While", "StatelessWhile")
def repeat(*state: Any, cond: Routine, body: Routine) -> Sequence[Any]:
    if len(body.results) != len(state):
        raise ValueError(f"the body gives {len(body.results)} values for {len(state)}")
    while scope.current().trace is None and (going := truth(cond(*state)[0])) is not None:
        if not going:
            return state
        state = tuple(body(*state))
    loop = _Loop(cond, body, state)
    trips = None if cond.has_effect else loop.trips(cond.results[0])
    final = loop.until_false() if trips is None else loop.counted(trips)
    return [final.get(argument, initial) for argument, initial in loop.initial.items()]


class _Loop:
    """Each part of the state goes by the body's argument for it."""

    def __init__(self, cond: Routine, body: Routine, state: Sequence[Any]) -> None:
        self.cond, self.body, self.initial = cond, body, body.bound(state)
        self.tested = cond.bound(body.arguments)
        self.next = dict(zip(body.arguments, map(body.source, body.results), strict=True))
        self.moving = [argument for argument, result in self.next.items() if result != argument]
        self._varying = body.affected_by(self.moving)
        self.counters = {argument: found for argument in self.moving if (found := self._counter(argument))}

    def _counter(self, argument: Ref) -> tuple[Dim, int] | None:
        """Its start and its step."""
        match self.body.made_by(self.next[argument], "Add", "AddV2"):
            case [old, amount] if old == argument and amount.node not in self._varying:
                step = _integer(self.body.evaluate([amount], self.initial, effects=False)[0])
                if (start := _integer(self.initial[argument])) is not None and isinstance(step, int) and step > 0:
                    return start, step
        return None

    def trips(self, test: Ref) -> Dim | None:
        """How often the test holds, if it is made of counters that must stay below fixed bounds."""
        if both := self.cond.made_by(test, "LogicalAnd"):
            a, b = (None if self.cond.made_by(each, "LogicalAnd") else self.trips(each) for each in both)
            return None if a is None or b is None else dims.least(a, b)
        varying = self.cond.affected_by(ref for ref, argument in self.tested.items() if argument in self.moving)
        match self.cond.made_by(test, "Less"):
            case [low, high] if self.tested.get(low) in self.counters and high.node not in varying:
                start, step = self.counters[self.tested[low]]
                bound = _integer(self.cond.evaluate([high], self.cond.bound(list(self.initial.values())))[0])
                return None if bound is None else dims.ceil_divide(dims.greatest(bound - start, 0), step)
        return None

    def until_false(self) -> dict[Ref, Any]:
        def holds(leaves: Sequence[Tensor]) -> Tensor:
            return flag(self.cond(*(self.initial | self._state(self.moving, leaves)).values())[0])

        def trip(leaves: Sequence[Tensor]) -> list[Tensor]:
            return self._trip(self.moving, leaves, {}, [])[0]

        return self._state(self.moving, pt.while_loop(holds, trip, self._first_leaves(self.moving)))

    def counted(self, trips: Dim) -> dict[Ref, Any]:
        sequences = {
            argument: pt.astype(pt.arange(trips) * step + start, self.initial[argument].dtype)
            for argument, (start, step) in self.counters.items()
        }
        sequences |= self._products(self._items_read(trips))
        written = self._items_written(trips)
        carried = [argument for argument in self.moving if argument not in self.counters and argument not in written]
        _, uses = self.body.plan([*[self.next[ref] for ref in carried], *written.values()], sequences)
        sequences = {ref: sequence for ref, sequence in sequences.items() if uses[ref]}

        def trip(leaves: Sequence[Tensor], items: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            return self._trip(carried, leaves, dict(zip(sequences, items, strict=True)), list(written.values()))

        leaves, stacks = pt.scan(trip, self._first_leaves(carried), list(sequences.values()), length=trips)
        counts = {
            ref: Known(start + trips * step, self.initial[ref].dtype) for ref, (start, step) in self.counters.items()
        }
        return self._state(carried, leaves) | counts | dict(zip(written, map(TensorList.of, stacks), strict=True))

    def _items_read(self, trips: Dim) -> dict[Ref, Tensor]:
        """The body's reads that go once through a list, with all that each gives."""
        found = {}
        for ref in map(Ref, self.body.steps):
            match self.body.source(ref) == ref and self.body.made_by(ref, "TensorListGetItem"):
                case [source, index, _] if source not in self.moving and self.counters.get(index) == (0, 1):
                    items = self.initial.get(source)
                    if isinstance(items, TensorList) and items.stack is not None and items.length == trips:
                        found[ref] = items.stack
        return found

    def _products(self, items: Mapping[Ref, Tensor]) -> dict[Ref, Tensor]:
        """Adds the products of items with fixed matrices, since one large product is faster than many small ones."""
        found = dict(items)
        for ref in map(Ref, self.body.steps if not self.body.has_effect else ()):
            match self.body.source(ref) == ref and self.body.made_by(ref, "MatMul"):
                case [item, matrix] if item in items and matrix.node not in self._varying:
                    found[ref] = pt.vmap(functools.partial(self._given_item, ref, item))(items[item])
        return found

    def _given_item(self, wanted: Ref, ref: Ref, item: Tensor) -> Tensor:
        return self.body.evaluate([wanted], self.initial | {ref: item})[0]

    def _items_written(self, trips: Dim) -> dict[Ref, Ref]:
        """The lists that the body fills in order and never reads, each with the value that goes into it."""
        found = {}
        for argument in self.moving:
            match self.body.made_by(result := self.next[argument], "TensorListSetItem"):
                case [old, index, item] if old == argument and self.counters.get(index) == (0, 1):
                    users = self.body.affected_by([argument]) - {argument.node, result.node}
                    is_private = all(self.body.steps[name].op in ("Identity", "NoOp") for name in users) and not any(
                        self.next[other] in (argument, result) for other in self.moving if other != argument
                    )
                    length = self.initial[argument].length
                    grows = self.body.steps[result.node].attributes.get("resize_if_index_out_of_bounds")
                    if is_private and (length == trips or (grows and dims.surely_at_most(length, trips))):
                        found[argument] = item
        return found

    def _first_leaves(self, carried: Sequence[Ref]) -> list[Tensor]:
        """Only a trial trip can tell the shape of the items in a list that is still blank."""
        state = dict(self.initial)
        blank = [ref for ref in carried if isinstance(x := state[ref], TensorList) and x.item_shape is None]

        def trial() -> list[Any]:
            unknown = {ref: as_leaf(state[ref]) for ref in self.moving if isinstance(state[ref], Known)}
            results = self.body.evaluate([self.next[ref] for ref in blank], state | unknown, effects=False)
            return [as_leaf(result)._value for result in results]

        for ref, spec in zip(blank, Staged(trial, ()).specs if blank else (), strict=True):
            state[ref] = state[ref].stacked(spec.shape[1:])
        return [as_leaf(state[ref]) for ref in carried]

    def _state(self, carried: Sequence[Ref], leaves: Sequence[Tensor]) -> dict[Ref, Any]:
        return {ref: from_leaf(leaf, self.initial[ref]) for ref, leaf in zip(carried, leaves, strict=True)}

    def _trip(
        self, carried: Sequence[Ref], leaves: Sequence[Tensor], given: Mapping[Ref, Tensor], others: Sequence[Ref]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The next leaves, and the other values."""
        wanted = [*[self.next[ref] for ref in carried], *others]
        results = list(
            map(as_leaf, self.body.evaluate(wanted, {**self.initial, **self._state(carried, leaves), **given}))
        )
        return [kept_in_shape(new, old.shape) for new, old in zip(results, leaves, strict=False)], results[
            len(leaves) :
        ]


def _integer(x: Any) -> Dim | None:
    return elements(x)[0] if isinstance(x, Known) and not x.shape and x.dtype in (pt.int32, pt.int64) else None
