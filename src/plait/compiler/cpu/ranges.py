"""The part of a nest's axes that one call covers, and ways to walk through it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from plait.base import dims, expr
from plait.base.dims import Var
from plait.compiler.llvm.builder import Int
from plait.compiler.llvm.expressions import Emitter
from plait.compiler.program import Stage

Ranges = Mapping[Var, tuple[Int, Int]]


def maybe_empty(stage: Stage) -> list[dims.Dim]:
    """The sizes of the axes that data indexes, where they may be 0."""
    sizes = [atom.extent for position in stage.positions for atom in expr.lookups(position)]
    return [size for size in sizes if not dims.surely_at_most(1, size)]


@contextmanager
def around(e: Emitter, ranges: Ranges, inner: Sequence[Var]) -> Iterator[list[Int]]:
    """Loop over all axes but the `inner` ones, which are bound to their starts. Gives the lengths of those."""
    outer = [var for var in ranges if var not in inner]
    if outer:
        rest = {var: span for var, span in ranges.items() if var is not outer[0]}
        with e.f.loop(*ranges[outer[0]]) as position, e.scope({outer[0]: position}), around(e, rest, inner) as lengths:
            yield lengths
    else:
        with e.scope({var: ranges[var][0] for var in inner}):
            yield [e.f.sub(ranges[var][1], ranges[var][0]) for var in inner]


def stride(e: Emitter, position: dims.Dim, var: Var) -> Int:
    step = dims.stride(position, var)
    assert step is not None
    return e.index(step)
