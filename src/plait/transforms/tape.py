"""Reverse-mode autodiff on values: a handler that notes each op as it passes it down."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from plait.array.indexing import planned, selected, with_fixed_bounds
from plait.array.tensor import Tensor
from plait.array.updates import apply_update, highest, plan_update
from plait.base import dtypes
from plait.base.builtin import allocator
from plait.base.errors import Unimplemented, user_line
from plait.core import dispatch, scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Transform, Values
from plait.core.op import Op
from plait.core.scope import blamed, current
from plait.core.spec import Spec
from plait.core.value import Value, full
from plait.devices.cpu.excerpts import Excerpt
from plait.transforms.rules import HigherOrder, Pull, Tangents, derived
from plait.transforms.split import Split
from plait.transforms.sums import added

_BACKWARD = " (backward)"


class Watched(Value):
    """A value that depends on a differentiated input. The tape holds its number alone, so it can be freed."""

    __slots__ = ("number",)
    number: int


_blank_watched = allocator(Watched)

_Entry: TypeAlias = tuple[list[int | None], list[int | None], Callable[..., Any], str | None]
"""The numbers of a step's inputs and of its outputs, its way from cotangents of those to these, and the user's line."""


def no_derivative(op: Op, inputs: Sequence[Value]) -> Unimplemented:
    reason = "it has no derivative; give it one with pt.custom_vjp, or use pt.stop_gradient on its inputs"
    error = Unimplemented("it has a vjp rule but no jvp rule, which forward mode needs" if op.vjp else reason)
    return error.at(dispatch.describe_call(op.name, [value.spec for value in inputs]), scope.blamed())


def _has_parts(value: Value) -> bool:
    device = value.spec.device
    return device is not None and device.group is device


def _pooled(value: Value) -> Value:
    device: Any = value.spec.device
    return _pooled(device.pooled(value)) if _has_parts(value) else value


def _line() -> str | None:
    active = current()
    is_shown = active.trace.records_lines if active.trace else active.observer is not None
    return blamed() or (user_line() if is_shown else None)


def _excerpt(spec: Spec, key: tuple[Any, ...], cotangents: Sequence[Value]) -> list[Excerpt]:
    return [Excerpt(spec, key, cotangents[0])]


def _take_back(key: tuple[Any, ...], wants_rest: bool, wants_part: bool, cotangents: Sequence[Any]) -> Tangents:
    (whole,) = cotangents
    rest = apply_update(whole, plan_update(Tensor(whole), key, 0), False) if wants_rest else None
    return rest, selected(whole, key) if wants_part else None


def _in_zeros(excerpt: Excerpt) -> Value | None:
    """The whole cotangent, by the rules of the primitives that the key stands for."""
    tape = Tape()
    whole = tape.watch(full(excerpt.spec, 0))
    part = planned(whole, excerpt.key)
    return tape.pull_back(tape.close(), [part], [excerpt.values], [whole])[0]


class Tape(Transform):
    """Once it is closed, its values act as the plain values inside them."""

    name = "pt.grad"

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[_Entry] = []
        self._count = 0
        self._in_parts: set[int | None] = set()
        """The values that have a part on each of several devices. Any other's cotangent is the sum of such parts."""

    def require_open(self) -> None:
        pass

    def watch(self, value: Value) -> Value:
        spec = value.spec
        if spec.dtype.kind not in dtypes.INEXACT:
            return value
        watched = _blank_watched()
        watched.spec, watched.handler, watched.payload = spec, self, value
        watched.number = self._count = self._count + 1
        if (device := spec.device) and device.group:
            self._in_parts.add(watched.number)
        return watched

    def unwrap(self, value: Value) -> Value:
        return value.payload if value.handler is self else value

    def _number(self, value: Any) -> int | None:
        return value.number if value.handler is self else None

    def record(self, inputs: Sequence[Value], results: Sequence[Value], pull: Pull) -> Values:
        """Watch the results of a step whose `pull` maps their cotangents to those of its inputs."""
        if not self.is_open:
            return tuple(results)
        outputs = tuple(map(self.watch, results))
        self._entries.append((list(map(self._number, inputs)), list(map(self._number, outputs)), pull, _line()))
        return outputs

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        inner, wanted = list(map(self.unwrap, inputs)), [value.handler is self for value in inputs]
        if isinstance(op, HigherOrder) and self.is_open:
            return self.record(inputs, *op.with_pullback(inner, tuple(wanted), **attrs))
        results = dispatch.execute(op, inner, attrs)

        def pull(cotangents: Tangents) -> Tangents:
            if op.vjp is None:
                raise no_derivative(op, inner)
            return op.vjp(op.packed(tuple(cotangents)), inner, op.packed(results), wanted, **attrs)

        return self.record(inputs, results, pull)

    def call(self, graph: Graph, inputs: Sequence[Any]) -> Values:
        """One step for the whole graph, so that the device below still gets whole graphs."""
        known, wanted, sources = [], [], []  # every eager op comes here, and loops cost less than comprehensions
        for value in inputs:
            wanted.append(is_watched := value.handler is self)
            if is_watched:
                sources.append(value.number)
                value = value.payload
            known.append(value)
        if not self.is_open or not (parts := derived(graph, Split, tuple(wanted))).places:
            return dispatch.call(graph, known)
        results = dispatch.call(parts.forward, known)
        known, outputs, numbers, saved = [*known, *results], [*results[: len(parts.reached)]], [], []
        for place in parts.places:
            watched: Any = self.watch(results[place])
            outputs[place] = watched
            numbers.append(watched.number)
        for place in parts.kept:
            saved.append(known[place])
        self._entries.append((sources, numbers, partial(parts.step_back, saved), _line()))
        return tuple(outputs)

    def pick(self, value: Any, key: tuple[Any, ...]) -> Value | None:
        inner = value.payload
        result = inner.handler.pick(inner, key)
        if result is None or not self.is_open:
            return result
        watched: Any = self.watch(result)
        pull = partial(_excerpt, value.spec, with_fixed_bounds(key))
        self._entries.append(([value.number], [watched.number], pull, None))
        return watched

    def put(self, value: Value, key: tuple[Any, ...], new: Value) -> Value | None:
        old, part = self.unwrap(value), self.unwrap(new)
        place = None if np.ndarray in map(type, key) else old.handler.pick(old, key)
        if place is None or (part is not new and place.shape != part.shape):  # the pull would have to sum or choose
            return None
        result = highest(old, part).put(old, key, part)
        pull = partial(_take_back, with_fixed_bounds(key), old is not value, part is not new)
        return None if result is None else self.record((value, new), (result,), pull)[0]

    def is_differentiated(self, value: Value) -> bool:
        return self.is_open or value.payload.handler.is_differentiated(value.payload)

    def takes_family(self, value: Value) -> bool:
        return value.payload.handler.takes_family(value.payload)

    def to_numpy(self, value: Value) -> np.ndarray:
        return value.payload.handler.to_numpy(value.payload)

    def close(self) -> list[_Entry]:
        """Stop recording, and hand over the steps: a watched value that outlives the call must not keep them."""
        self.is_open, entries, self._entries = False, self._entries, []
        return entries

    def pull_back(
        self, entries: list[_Entry], outputs: Sequence[Value], cotangents: Tangents, inputs: Sequence[Value]
    ) -> Tangents:
        """The cotangents of `inputs`. It empties `entries` as it goes, which frees what each step saved."""
        if scope.current().placement != "silent":  # the forward pass has met the policy
            with scope.changed(placement="silent"):
                return self.pull_back(entries, outputs, cotangents, inputs)
        totals: dict[int | None, Value] = {}
        own: dict[int | None, Value] = {}  # the totals whose memory nothing else can see
        in_parts, take = self._in_parts, totals.pop
        # If each member has a result of its own, it keeps its own gradient too.
        is_whole = bool(in_parts) and in_parts.isdisjoint(map(self._number, outputs))

        def gather(numbers: Sequence[int | None], terms: Sequence[Any]) -> None:
            for number, term in zip(numbers, terms):  # noqa: B905
                if number is None or term is None:
                    continue
                total = totals.get(number)
                if type(term) is Excerpt:
                    if (patched := term.added_to(total, total is own.get(number))) is not None:
                        totals[number] = own[number] = patched
                        continue
                    term = _in_zeros(term)
                is_single = in_parts and number not in in_parts
                if is_single and (is_whole or (total is not None and _has_parts(total) != _has_parts(term))):
                    total, term = None if total is None else _pooled(total), _pooled(term)
                totals[number] = term if total is None else added(total, term)

        gather(list(map(self._number, outputs)), cotangents)
        while entries:
            sources, numbers, pull, line = entries.pop()
            arriving, is_reached = [], False
            for number in numbers:
                arriving.append(cotangent := take(number, None))
                if cotangent is not None:
                    is_reached = True
                    if own:
                        own.pop(number, None)
            if not is_reached:
                continue
            if line is None:
                gather(sources, pull(arriving))
            else:
                with scope.blaming(line.removesuffix(_BACKWARD) + _BACKWARD):
                    gather(sources, pull(arriving))
        return [totals.get(self._number(value)) for value in inputs]
