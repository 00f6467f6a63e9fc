"""What must run before what, and the reordering that lets a result overwrite an input."""

import dataclasses
import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from plait.compiler.program import Buffer, Loop, Stage, Step

T = TypeVar("T", bound=Hashable)


def dependencies(steps: Sequence[Step]) -> dict[Step, list[Step]]:
    """For each step, the earlier ones that it must wait for. A buffer's last writer stands for those before it."""
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    last_effect: list[Step] = []
    result = {}
    for step in steps:
        before = [earlier for buffer in step.reads + step.writes for earlier in writers[buffer]]
        for buffer in step.writes:
            if buffer.overwrites:
                before += readers[buffer.overwrites] + last_effect
            writers[buffer] = [step]
        for buffer in step.reads:
            readers[buffer].append(step)
        if step.has_effect:
            before, last_effect = before + last_effect, [step]
        result[step] = list(dict.fromkeys(before))
    return result


def in_order(before: Mapping[T, Iterable[T]]) -> list[T]:
    """The keys in their own order, as far as putting each after all that it waits for allows."""
    items = list(before)
    waiting = [len(set(before[item])) for item in items]
    followers: dict[T, list[int]] = defaultdict(list)
    for number, item in enumerate(items):
        for earlier in set(before[item]):
            followers[earlier].append(number)
    ready = [number for number, count in enumerate(waiting) if count == 0]
    result = []
    while ready:
        result.append(items[heapq.heappop(ready)])
        for number in followers[result[-1]]:
            waiting[number] -= 1
            if waiting[number] == 0:
                heapq.heappush(ready, number)
    assert len(result) == len(items), "the steps wait for one another in a cycle"
    return result


def hoist_invariants(step: Step) -> list[Step]:
    """For a loop, the steps that would do the same on every trip, and then the loop without them."""
    if not isinstance(step, Loop):
        return [step]
    (body,) = step.blocks
    writes = Counter(buffer for each in body for buffer in each.writes)
    changing = {*writes, *[buffer for each in body for buffer in each.reads if buffer not in step.operands]}
    hoisted = []
    for each in body:
        is_plain = each.can_move and all(writes[b] == 1 and not b.home for b in each.writes)
        if is_plain and changing.isdisjoint(each.reads):
            hoisted.append(each)
            changing.difference_update(each.writes)
    operands = (*step.operands, *[buffer for each in hoisted for buffer in each.writes])
    moved = set(hoisted)
    return [*hoisted, dataclasses.replace(step, blocks=([s for s in body if s not in moved],), operands=operands)]


def overwrite_inputs(steps: list[Step], pairs: Sequence[tuple[Buffer, Buffer]]) -> list[Step]:
    """Mark each result that can share its input's address, and delay its writers until that is safe."""
    if not pairs:
        return steps
    before = dependencies(steps)
    after: dict[Step, list[Step]] = defaultdict(list)
    users: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for earlier in before[step]:
            after[earlier].append(step)
        for buffer in dict.fromkeys(step.reads + step.writes):
            users[buffer].append(step)
    last_effect = [step for step in steps if step.has_effect][-1:]
    for new, old in pairs:
        writers = [step for step in users[new] if new in step.writes]
        blockers = [step for step in users[old] if step not in writers] + last_effect
        safe = writers and _can_overwrite(writers, old)
        if safe and _reachable(writers[0], after).isdisjoint(blockers):
            new.overwrites = old
            before[writers[0]] += blockers
            for step in blockers:
                after[step].append(writers[0])
    return in_order(before)


def _can_overwrite(writers: list[Step], old: Buffer) -> bool:
    """Whether each element of `old` is read only just before that same element is first changed."""
    is_untouched = True
    for step in writers:
        if not isinstance(step, Stage):
            return False
        offsets = {load.position for load in step.loads if load.attr[0] is old}
        if offsets and not (is_untouched and offsets == {step.offset} and not step.over and not step.update):
            return False
        is_untouched = is_untouched and bool(offsets) and step.is_identity
    return True


def _reachable(start: Step, after: Mapping[Step, list[Step]]) -> set[Step]:
    found, stack = {start}, [start]
    while stack:
        fresh = [step for step in after[stack.pop()] if step not in found]
        found.update(fresh)
        stack += fresh
    return found
