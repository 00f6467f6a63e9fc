"""Where a thread stands in its kernel, and how the threads that share a row combine their results."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from plait.compiler.gpu.kernels import WARP, Layout
from plait.compiler.gpu.spaces import Space
from plait.compiler.llvm.builder import Function, Int

_SHARED = "ptr addrspace(3)"


class Place(NamedTuple):
    thread: str
    row: Int
    split: Int
    member: Int
    gap: int
    """From one member of a team to the next, in threads."""


def locate(f: Function, space: Space, layout: Layout) -> Place:
    thread, block = (f.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}.x") for name in ("tid", "ctaid"))

    def digit(number: str, unit: int, size: int) -> Int:
        if size == 1:
            return 0
        units = f.op(f"udiv i32 {number}, {unit}")
        return f.op(f"zext i32 {f.op(f'urem i32 {units}, {size}')} to i64")

    teams, groups = layout.threads // layout.team, layout.blocks // space.splits
    gap = teams if space.across else 1
    group, split = f.op(f"zext i32 {block} to i64"), 0
    if space.splits > 1:
        group, split = digit(block, 1, groups), digit(block, groups, space.splits)  # type: ignore[assignment]
    row = f.add(f.mul(group, teams), digit(thread, 1 if space.across else layout.team, teams))
    return Place(thread, row, split, digit(thread, gap, layout.team), gap)


def combine(
    f: Function, place: Place, layout: Layout, values: list[str], kind: str, merge: Callable[[str, str], str]
) -> list[str]:
    """Merge each value over the team, in one fixed order. Every member gets the results."""
    distance, end = place.gap, place.gap * layout.team
    while distance < min(end, WARP):
        values = [merge(value, _exchanged(f, value, kind, distance)) for value in values]
        distance *= 2
    if distance >= end:
        return values
    size = len(values) * layout.threads
    name = f"shared_{kind}_{size}"
    f.module.declarations[name] = f"@{name} = internal addrspace(3) global [{size} x {kind}] undef, align 16"

    def slot(number: int, thread: str, step: int = 0) -> str:
        start = f.op(f"getelementptr {kind}, {_SHARED} @{name}, i32 {thread}")
        return f"{_SHARED} {f.op(f'getelementptr {kind}, {_SHARED} {start}, i32 {number * layout.threads + step}')}"

    _barrier(f)  # for the readers of an earlier reduction
    for n, value in enumerate(values):
        f.do(f"store {kind} {value}, {slot(n, place.thread)}")
    _barrier(f)
    first = f.op(f"and i32 {place.thread}, {~(end - distance)}")
    steps = range(0, end, distance)
    return [reduce(merge, [f.op(f"load {kind}, {slot(n, first, step)}") for step in steps]) for n in range(len(values))]


def scan(
    f: Function, place: Place, team: int, value: str, kind: str, merge: Callable[[str, str], str]
) -> tuple[str, str]:
    """For a team within a warp: the values merged up to this member's, and all of them merged."""
    running = total = value
    for distance in (1 << bit for bit in range(team.bit_length() - 1)):
        other = _exchanged(f, total, kind, distance)
        is_later = f.compare("ne", f.op(f"and i32 {place.thread}, {distance}"), 0, "i32")
        running, total = f.select(is_later, merge(other, running), running, kind), merge(total, other)
    return running, total


def _barrier(f: Function) -> None:
    f.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ("i32", 0))


def _exchanged(f: Function, value: str, kind: str, distance: int) -> str:
    """The value of the thread whose number differs in one bit. A warp exchanges 32 bits at a time."""

    def word(bits: str) -> str:
        arguments = [("i32", each) for each in (-1, bits, distance, WARP - 1)]
        return f.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", *arguments)

    if kind in ("i64", "double"):
        pair, result = f.op(f"bitcast {kind} {value} to <2 x i32>"), "poison"
        for n in (0, 1):
            half = word(f.op(f"extractelement <2 x i32> {pair}, i64 {n}"))
            result = f.op(f"insertelement <2 x i32> {result}, i32 {half}, i64 {n}")
        return f.op(f"bitcast <2 x i32> {result} to {kind}")
    there, back = ("bitcast", "bitcast") if kind in ("i32", "float") else ("zext", "trunc")
    return f.op(f"{back} i32 {word(f.op(f'{there} {kind} {value} to i32'))} to {kind}")
