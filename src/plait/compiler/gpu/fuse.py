"""Groups stages into kernels. Two may share one if each thread reads only what it wrote, or its own row's results."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from plait.compiler.gpu import forms
from plait.compiler.gpu.kernels import Kernel, lay_out, passes
from plait.compiler.gpu.spaces import Space, bind, has_columns, space_of
from plait.compiler.order import dependencies, in_order, must_stay_apart
from plait.compiler.program import Buffer, Stage, Step

_MAX_STAGES = 24
_MAX_COST = 2000


@dataclass(eq=False)
class _Group:
    steps: list[Step]
    space: Space | None
    """None if nothing may join it."""
    before: "set[_Group]" = field(default_factory=set)
    after: "set[_Group]" = field(default_factory=set)

    def wait_for(self, other: "_Group") -> None:
        if other is not self:
            self.before.add(other)
            other.after.add(self)

    def absorb(self, other: "_Group") -> None:
        for earlier in other.before:
            earlier.after.remove(other)
            self.wait_for(earlier)
        for later in other.after:
            later.before.remove(other)
            later.wait_for(self)


def fuse(steps: list[Step], kept: set[Buffer], guard: Buffer | None = None) -> list[Step]:
    """`kept` holds the buffers that are used outside these steps. `guard` is for the kernels that overwrite inputs."""
    steps = [step.with_blocks(lambda block: fuse(block, kept)) for step in steps]
    bound = cache(bind)
    groups = _Grouper(steps, bound).run()
    users = Counter(b for group in groups for b in {b for step in group.steps for b in step.reads + step.writes})
    result: list[Step] = []
    for group in groups:
        if not isinstance(first := group.steps[0], Stage):
            result.append(first)
            continue
        space = group.space or space_of(first)
        stages: list[Stage] = [bound(step, space) for step in group.steps]  # type: ignore[misc]
        layout, level = lay_out(stages, space), passes(stages)
        local = {s.out for s in stages if users[s.out] == 1 and s.out not in kept and not s.out.home and group.space}
        if layout.trips > 1:  # the row does not fit in registers, so a later pass loads it again
            made = {stage.out: level[stage] for stage in stages if len(stage.axes) == 2}
            local -= {b for stage in stages for b in stage.reads if made.get(b, level[stage]) != level[stage]}
        overwrites = any(stage.out.overwrites for stage in stages)
        if len(local) < len(stages):
            result.append(Kernel(tuple(stages), space, layout, frozenset(local), guard if overwrites else None))
    return result


class _Grouper:
    def __init__(self, steps: list[Step], bound: Callable[[Stage, Space], Stage | None]) -> None:
        self.steps, self.bound = steps, bound
        self.position = {step: number for number, step in enumerate(steps)}
        self.writers = Counter(buffer for step in steps for buffer in step.writes)
        self.owner: dict[Step, _Group] = {}

    def run(self) -> list[_Group]:
        readers: dict[Buffer, list[Step]] = defaultdict(list)
        for step, earlier in dependencies(self.steps).items():
            is_fusible = isinstance(step, Stage) and forms.is_plain(step) and self.writers[step.out] == 1
            self.owner[step] = _Group([step], space_of(step) if is_fusible else None)  # type: ignore[arg-type]
            for other in earlier:
                self.owner[step].wait_for(self.owner[other])
            siblings = [other for buffer in step.reads if buffer.size != 1 for other in readers[buffer][-2:]]
            for other in [*sorted(earlier, key=self.position.__getitem__, reverse=True), *siblings]:
                self._try_to_join(self.owner[other], self.owner[step])
            for buffer in step.reads:
                readers[buffer].append(step)
        return in_order({group: group.before for group in self.owner.values()})

    def _try_to_join(self, first: _Group, second: _Group) -> None:
        if first is second or first.space is None or second.space is None:
            return
        space = max(first.space, second.space, key=lambda each: each.columns)
        steps = sorted(first.steps + second.steps, key=self.position.__getitem__)
        if len(steps) > _MAX_STAGES or sum(step.cost for step in steps) > _MAX_COST:  # type: ignore[attr-defined]
            return
        stages = {step: stage for step in steps if (stage := self.bound(step, space))}  # type: ignore[arg-type]
        if len(stages) < len(steps) or not _is_safe(list(stages.values()), space):
            return
        places = [set().union(*[_places(stages[step]) for step in group.steps]) for group in (first, second)]
        if places[0].isdisjoint(places[1]) or must_stay_apart(first, second) or must_stay_apart(second, first):
            return
        first.absorb(second)
        first.steps, first.space = steps, space
        self.owner.update(dict.fromkeys(second.steps, first))


def _places(stage: Stage) -> set[object]:
    """The elements that it has at hand. Stages that have none in common gain nothing by sharing a kernel."""
    return {(stage.out, stage.offset), *[load.attr for load in stage.loads]}


def _is_safe(stages: list[Stage], space: Space) -> bool:
    writers = {stage.out: stage for stage in stages}
    replacers = {stage.out.overwrites: stage for stage in stages if stage.out.overwrites}
    if replacers and space.columns > 1:  # the threads of a team would read what one of them is replacing
        return False
    for stage in stages:
        for buffer, position in (load.attr for load in stage.loads):
            writer = writers.get(buffer) or replacers.get(buffer)
            if writer and (position != writer.offset or (len(writer.axes) == 2 and not has_columns(stage))):
                return False
    return True
