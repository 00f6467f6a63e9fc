"""Makes a very large value again in the kernel that needs it later, where that is cheap, so that it is never whole."""

from collections import defaultdict
from collections.abc import Collection

from plait.base import dims
from plait.base.dims import Dim
from plait.compiler.cpu.nests import LONG, Nest
from plait.compiler.cpu.target import Target
from plait.compiler.program import Buffer, Step

_CYCLES_FOR_A_LINE = 24  # of memory saved, times how much larger the value is than what it is made from
_MOST_CYCLES_FOR_A_LINE = 320

Groups = list[tuple[list[Step], Dim]]


def recompute(groups: Groups, order: list[Step], kept: Collection[Buffer], target: Target) -> set[Buffer]:
    """Add nests to the groups, and give the buffers that each group which reads them now makes for itself."""
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    readers: dict[Buffer, dict[int, list[Step]]] = defaultdict(lambda: defaultdict(list))
    owners = {step: number for number, (steps, _) in enumerate(groups) for step in steps}
    for step in order:
        for buffer in step.writes:
            writers[buffer].append(step)
        for buffer in step.reads:
            readers[buffer][owners[step]].append(step)
    overwritten = {buffer.overwrites for buffer in writers}
    repeated: set[Buffer] = set()

    def sole_writer(buffer: Buffer) -> Nest | None:
        match writers[buffer]:
            case [Nest() as nest] if not (nest.crosses or nest.stage.update or buffer.home or buffer in kept):
                return nest
        return None

    def makers(nest: Nest, least: int) -> list[Nest]:
        """The nest, and those before it whose results are never whole, or are about as large and need not be."""
        found = [nest]
        for each in found:
            for buffer in each.reads:
                if (writer := sole_writer(buffer)) is None or writer in found:
                    continue
                if buffer in repeated or (_bytes(buffer) >= least and readers[buffer].keys() == {owners[writer]}):
                    found.append(writer)
        return found

    for step in order:
        if not isinstance(step, Nest) or sole_writer(out := step.stage.out) is None:
            continue
        later = readers[out].keys() - {owners[step]}
        if not later or dims.estimate(out.nbytes) <= 2 * target.l2_bytes:
            continue
        nests = makers(step, _bytes(out) // 2)
        sources = {buffer for nest in nests for buffer in nest.reads} - {nest.stage.out for nest in nests}
        saving = _bytes(out) / max(1, sum(map(_bytes, sources)))
        cycles = 64 * sum(nest.cycles for nest in nests) / dims.estimate(out.nbytes)
        is_cheap = saving >= 2 and cycles <= min(_CYCLES_FOR_A_LINE * saving, _MOST_CYCLES_FOR_A_LINE)
        fits = (_fit(nests, readers[out][number], groups[number][1]) for number in later)
        if is_cheap and overwritten.isdisjoint(sources) and all(fits):
            for number in later:
                for nest in [nest for nest in nests if nest not in groups[number][0]]:
                    groups[number][0].append(nest)
                    for buffer in nest.reads:
                        readers[buffer][number].append(nest)
            repeated.update(nest.stage.out for nest in nests)
    if repeated:
        position = {step: number for number, step in enumerate(order)}
        for steps, _ in groups:
            steps[:] = _without_unused(sorted(steps, key=position.__getitem__), repeated)
    return repeated


def _bytes(buffer: Buffer) -> int:
    return dims.small_estimate(buffer.nbytes, LONG)


def _fit(nests: list[Nest], readers: list[Step], rows: Dim) -> bool:
    """Whether all of them can be cut into these rows, each reading only its own rows of what the nests make."""
    made = {nest.stage.out for nest in nests}
    return dims.estimate(rows) > 1 and all(
        isinstance(step, Nest) and dims.exact_quotient(step.rows_of(buffer), rows) is not None
        for step in [*nests, *readers]
        for buffer in made.intersection(step.reads + step.writes)
    )


def _without_unused(steps: list[Step], repeated: set[Buffer]) -> list[Step]:
    unused, result = set(repeated), []
    for step in reversed(steps):
        if not step.writes or not unused.issuperset(step.writes):
            result.append(step)
            unused.difference_update(step.reads)
    return result[::-1]
