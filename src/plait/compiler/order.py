"""What must run before what, and the reordering that lets a result overwrite an input."""

import dataclasses
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from plait.base import dims, expr
from plait.base.dims import Dim
from plait.base.dtypes import DType
from plait.compiler.program import Branch, Buffer, Loop, Stage, Step

T = TypeVar("T", bound=Hashable)
NewBuffer: TypeAlias = Callable[[Dim, DType], Buffer]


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


def must_stay_apart(first: Any, later: Any) -> bool:
    """Whether a third group has to run between two, each of which has the set of those that come `after` it."""
    stack = list(first.after - {later})
    seen = set(stack)
    while stack and later not in seen:
        fresh = stack.pop().after - seen
        seen |= fresh
        stack += fresh
    return later in seen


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


def overwrite_inputs(
    steps: list[Step], pairs: Sequence[tuple[Buffer, Buffer]], new_buffer: NewBuffer, after_checks: bool = True
) -> list[Step]:
    """Mark each result that can share its input's address, and delay its writers until that is safe.

    Only an input that outlives an error needs its writers to come `after_checks`.
    """
    if not pairs:
        return steps
    olds = dict(pairs)
    steps = [part for step in steps for part in _read_first(step, olds, new_buffer)]
    before = dependencies(steps)
    after: dict[Step, list[Step]] = defaultdict(list)
    users: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for earlier in before[step]:
            after[earlier].append(step)
        for buffer in dict.fromkeys(step.reads + step.writes):
            users[buffer].append(step)
    last_effect = [step for step in steps if step.has_effect and after_checks][-1:]
    for new, old in pairs:
        writers = [step for step in users[new] if new in step.writes]
        blockers = [step for step in users[old] + last_effect if step not in writers]
        if not writers or not _reachable(writers[0], after).isdisjoint(blockers):
            continue
        if isinstance(writers[0], Branch):
            is_safe = len(writers) == 1 and _overwrite_in_arms(writers[0], new, old, new_buffer, after_checks)
        else:
            is_safe = _can_overwrite(writers, old)
        if is_safe:
            new.overwrites = old
            before[writers[0]] += blockers
            for step in blockers:
                after[step].append(writers[0])
    return in_order(before)


def _read_first(step: Step, olds: Mapping[Buffer, Buffer], new_buffer: NewBuffer) -> list[Step]:
    """Split `x[i] = f(x)` in two, so that it can work in place and cost only the part that it writes."""
    if not isinstance(step, Stage) or step.over or olds.get(step.out) not in step.reads:
        return [step]
    if step.is_identity or 2 * dims.estimate(step.points) > dims.estimate(step.out.size):
        return [step]
    part = new_buffer(step.points, step.value.dtype)
    offset = dims.offset([var.dim for var in step.axes], dims.row_major(tuple(var.extent for var in step.axes)))
    read = Stage(part, offset, step.axes, step.value, line=step.line)
    return [read, dataclasses.replace(step, value=expr.load(part, offset))]


def _overwrite_in_arms(branch: Branch, new: Buffer, old: Buffer, new_buffer: NewBuffer, after_checks: bool) -> bool:
    """If every arm can write its form of `new` over `old`, reorder the arms for that."""
    parts = [{b for step in arm for b in step.writes if b.home and b.home[0] is new} for arm in branch.blocks]
    arms = [
        overwrite_inputs(arm, [(part, old) for part in found], new_buffer, after_checks)
        for arm, found in zip(branch.blocks, parts, strict=True)
    ]
    if not all(found and all(part.overwrites for part in found) for found in parts):
        for part in set().union(*parts):
            part.overwrites = None
        return False
    for arm, reordered in zip(branch.blocks, arms, strict=True):
        arm[:] = reordered
    return True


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
