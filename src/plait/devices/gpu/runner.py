"""Runs a compiled program: its launches in as few pieces as can be, and between them what only the host can do."""

import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from plait.base import dims
from plait.base.dims import Dim, Symbol
from plait.base.errors import Error
from plait.compiler.gpu.kernels import Kernel
from plait.compiler.gpu.pipeline import Compiled, is_launch
from plait.compiler.gpu.products import Product
from plait.compiler.gpu.schedule import Verdict
from plait.compiler.program import PASSED, Branch, Buffer, LibraryCall, Loop, Step, all_steps
from plait.core import scope
from plait.devices.gpu import library
from plait.devices.gpu.card import Card
from plait.devices.gpu.launches import KernelLaunch, Launch, ProductLaunch, Signal
from plait.devices.gpu.replay import Call, Replay, one_by_one

_MAX_UNROLLED = 4096  # launches of one loop in one graph
_LEAST_REPLAYED = 4  # fewer launches are quicker one by one

Trips = dict[Any, Any]
"""How many trips each loop's counter has counted. Under `_OVERWRITING`, what is known of the launch that does that."""
_OVERWRITING = "overwriting"
Action = Callable[[list[int], Trips], None]
"""It takes the addresses of the inputs, the outputs, the arena and the mailbox; and the trips that loops have made."""


class Runner:
    def __init__(self, card: Card, compiled: Compiled, replays: bool) -> None:
        """`replays` says whether the addresses are likely to stay the same from call to call."""
        program, arena = compiled.program, compiled.arena
        self.card, self.replays = card, replays
        self.overwritten = {buffer for buffer in program.outputs if buffer.overwrites}
        self.arena_bytes, self.offsets = cast(int, arena.size), cast(dict[Buffer, int], arena.offsets)
        self.slots = {buffer: n for n, buffer in enumerate((*program.inputs, *program.outputs))}
        self.arena_slot = len(self.slots)
        self.slots[compiled.mailbox] = self.arena_slot + 1
        self.edges = sorted(set(self.offsets.values()))
        self.witnesses = card.pinned(8 * dims.estimate(compiled.mailbox.size or 1)).view(np.int64)
        self.mailbox = self.witnesses.ctypes.data
        names = compiled.emitted[1]
        module = card.load(compiled.source, lambda: compiled.code) if names else None
        self.launches: dict[Step, Launch] = {}
        for step in compiled.kernels:
            if isinstance(step, Kernel):
                self.launches[step] = KernelLaunch(step, module, names[step])
            else:
                self.launches[step] = ProductLaunch(card, step)
        self.is_one_piece = all(_launch_count(step) is not None for step in program.steps)
        self.run = self._block(program.steps, {})

    def has_overwritten(self, trips: Trips) -> bool:
        """For a call that was interrupted: whether it got far enough to change its inputs."""
        statuses, first_error = trips.get(_OVERWRITING, ([], None))
        with self.card:
            return statuses == [0] and first_error() is None

    def _block(self, steps: list[Step], known: Trips) -> Action:
        """`known` has the trips of the loops that are unrolled, and gains those of the ones in this block."""
        actions: list[Action] = []
        pending: list[tuple[Step, Trips]] = []
        for step in [*steps, None]:
            if step is not None and _launch_count(step) is not None:
                pending += _unrolled([step], known)
                continue
            if pending:
                actions.append(self._piece(pending))
            if step is not None:
                actions.append(self._host_step(step, known))
            pending = []
        return actions[0] if len(actions) == 1 else partial(_in_turn, actions)

    def _place(self, buffer: Buffer, known: Trips) -> tuple[int, Dim]:
        if buffer.home:
            base, offset = self._place(buffer.home[0], known)
            return base, offset + dims.substitute(buffer.home[1], known) * buffer.dtype.itemsize
        return (self.slots[buffer], 0) if buffer in self.slots else (self.arena_slot, self.offsets[buffer])

    def _pieces_of(self, buffers: Sequence[Buffer]) -> list[Hashable]:
        """The arena is cut wherever a buffer starts, and an output goes by the name of the input that it overwrites."""
        result: list[Hashable] = []
        for buffer in buffers:
            if (start := self.offsets.get(root := buffer.root)) is not None:
                stop = start + dims.estimate(root.nbytes)
                result += range(bisect.bisect_left(self.edges, start), bisect.bisect_left(self.edges, stop))
            else:
                result.append(buffer if self.slots[root] > self.arena_slot else root.overwrites or root)
        return result

    def _piece(self, steps: list[tuple[Step, Trips]]) -> Action:
        """Launches with nothing for the host between them. It looks at their checks once they are all queued."""
        moving: dict[tuple[int, Dim], int] = {}  # the addresses that depend on a loop which the host runs
        calls: list[Call] = []
        verdicts = [step for step, _ in steps if isinstance(step, Verdict)]
        signal = Signal(self.card) if verdicts else None

        def place(buffer: Buffer, start: int, known: Trips) -> tuple[int, int]:
            base, offset = self._place(buffer, known)
            offset += start * buffer.dtype.itemsize
            if isinstance(offset, int):
                return base, offset
            return moving.setdefault((base, offset), self.arena_slot + 2 + len(moving)), 0

        for step, known in steps:
            if isinstance(step, Kernel | Product):
                places = [place(buffer, start, known) for buffer, start in step.parameters]
                writes = self._pieces_of(step.writes) + ["cuBLAS's workspace"] * isinstance(step, Product)
                calls.append(Call(self.launches[step], places, self._pieces_of(step.reads), writes))
            elif signal and step is verdicts[-1]:
                calls.append(Call(signal, (), [verdict.witness for verdict in verdicts], ()))
        overwrites = any(not self.overwritten.isdisjoint(step.writes) for step, _ in steps)
        is_replayed = overwrites or (self.replays and not moving and len(calls) >= _LEAST_REPLAYED)
        launch: Callable[..., None] = Replay(self.card, calls) if is_replayed else one_by_one(calls)
        slots = [(cast(int, self._place(verdict.witness, {})[1]) // 8, verdict) for verdict in verdicts]
        card, first_error = self.card, partial(_first_error, signal, self.witnesses, slots)

        def run(bases: list[int], trips: Trips) -> None:
            if moving:
                bases = bases + [bases[base] + cast(int, dims.substitute(offset, trips)) for base, offset in moving]
            if overwrites:
                launch(bases, trips, trips.setdefault(_OVERWRITING, ([], first_error))[0])
            else:
                launch(bases, trips)
            if signal and (error := first_error()):
                trips.pop(_OVERWRITING, None)
                raise error

        def run_alone(bases: list[int], trips: Trips) -> None:
            with card:
                run(bases, trips)

        if not self.is_one_piece:
            return run_alone
        return run if overwrites or signal else launch

    def _host_step(self, step: Step, known: Trips) -> Action:
        card = self.card

        def locator(buffer: Buffer) -> Callable[[list[int], Trips], int]:
            base, offset = self._place(buffer, known)
            return lambda bases, trips: bases[base] + cast(int, dims.substitute(offset, trips))

        if isinstance(step, LibraryCall):
            return partial(_call_library, card, step, list(map(locator, step.reads + step.writes)))
        assert isinstance(step, Branch | Loop)
        blocks = [self._block(block, dict(known)) for block in step.blocks]
        flag = partial(_read_flag, card, locator(step.flag)) if step.flag else None
        if isinstance(step, Loop):
            return partial(
                _repeat, blocks[0], step.counter, flag or (lambda _, trips: trips[step.counter] < step.count)
            )
        assert flag
        return lambda bases, trips: blocks[flag(bases, trips)](bases, trips)


def _launch_count(step: Step) -> int | None:
    """None if the host has a part in it. It has in a loop that checks, since each check has room for one witness."""
    if not isinstance(step, Loop):
        return 1 if is_launch(step) else None
    counts = list(map(_launch_count, step.blocks[0]))
    if step.count is None or None in counts or any(isinstance(each, Verdict) for each in all_steps(step.blocks[0])):
        return None
    total = dims.estimate(step.count) * max(1, sum(cast(list[int], counts)))
    return total if total <= _MAX_UNROLLED else None


def _unrolled(steps: list[Step], known: Trips) -> Iterator[tuple[Step, Trips]]:
    for step in steps:
        if isinstance(step, Loop):
            for trip in range(count := cast(int, step.count)):
                yield from _unrolled(step.blocks[0], known | {step.counter: trip})
            known[step.counter] = count
        else:
            yield step, known


def _first_error(signal: Signal | None, witnesses: np.ndarray, slots: list[tuple[int, Verdict]]) -> Error | None:
    if signal:
        signal.wait()
    for slot, verdict in slots:
        if (witness := witnesses.item(slot)) != PASSED:
            return verdict.node.blame(verdict.check.error(witness, *verdict.check.sizes))
    return None


def _in_turn(actions: list[Action], bases: list[int], trips: Trips) -> None:
    for action in actions:
        action(bases, trips)


def _repeat(body: Action, counter: Symbol, goes_on: Callable[..., Any], bases: list[int], trips: Trips) -> None:
    trips[counter] = 0
    while goes_on(bases, trips):
        scope.require_uncancelled()
        body(bases, trips)
        trips[counter] += 1


def _read_flag(card: Card, locate: Callable[[list[int], Trips], int], bases: list[int], trips: Trips) -> bool:
    with card:
        return bool(card.download(locate(bases, trips), (), np.dtype(np.uint8)))


def _call_library(card: Card, step: LibraryCall, locators: list[Any], bases: list[int], trips: Trips) -> None:
    node, addresses = step.node, [locate(bases, trips) for locate in locators]
    operands = list(zip(addresses, [value.spec for value in node.inputs + node.outputs], strict=True))
    try:
        library.run(card, node.op, node.attrs, operands[: len(node.inputs)], operands[len(node.inputs) :])
    except Error as error:
        raise node.blame(error) from None
