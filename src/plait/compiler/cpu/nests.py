"""A stage together with the way that the CPU runs it."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from plait.base import dims
from plait.base.cache import cached_property
from plait.base.dims import Dim, Var
from plait.base.expr import Expr
from plait.compiler.axes import split_divisions
from plait.compiler.cpu.products.gemm import Panels
from plait.compiler.cpu.products.operands import Form
from plait.compiler.cpu.products.register_tiles import HEIGHT
from plait.compiler.program import Buffer, Stage, Step, extent

PARALLEL_CYCLES = 10_000
"""Less work than this, about 3 microseconds, is done by one thread."""
FEW_ROWS = 16
"""A product of no more rows is bound by reading its second operand."""
LONG = 4096
"""What a symbol is taken to be, for choices that would make memory grow with its square."""


class Band(NamedTuple):
    """Where `slack` is negative, a stage's value is `outside`, or is not needed if that is None."""

    slack: Dim
    outside: Expr | None


@dataclass(frozen=True, eq=False)
class Nest(Step):
    """The axes in `tiled`, taken as one range, can be cut into pieces that run on their own.

    If they are axes of a reduction, each piece adds to a partial result, and the nest `crosses` tiles. If only the
    last is, the pieces of one sum run in order on one thread.
    """

    stage: Stage
    tiled: tuple[Var, ...]
    cycles: int
    """An estimate of its time on one core."""
    band: Band | None = field(default=None, kw_only=True)

    @property
    def reads(self) -> list[Buffer]:
        return self.stage.reads

    @property
    def writes(self) -> list[Buffer]:
        return self.stage.writes

    @property
    def crosses(self) -> bool:
        return bool(self.tiled) and self.tiled[0] in self.stage.over

    @property
    def can_move(self) -> bool:
        return not self.crosses  # it must stay in one block with the nest that combines its partial results

    @cached_property
    def rows(self) -> Dim:
        """The most pieces that it can be cut into."""
        return self.rows_of(self.stage.out) if self.stage.update else extent(self.tiled)

    def rows_of(self, buffer: Buffer) -> Dim:
        """The most pieces for which the nth piece touches only the nth equal part of `buffer`."""
        stage = self.stage
        offsets = [load.position for load in stage.loads if load.attr[0] is buffer]
        result = extent(self.tiled)
        for offset in offsets + [stage.offset] * (buffer is stage.out):
            result = dims.common_divisor(result, aligned_rows(offset, self.tiled, buffer.size))
        return result

    def cut(self, rows: Dim) -> tuple[int, Dim]:
        """For a range of `rows` pieces: how many tiled axes they reach, and the steps along those that one takes."""
        for depth in range(len(self.tiled) + 1):
            if (steps := dims.exact_quotient(extent(self.tiled[:depth]), rows)) is not None:
                return depth, steps
        raise AssertionError(f"{rows} rows do not divide {self.tiled}")

    def parts_in_order(self, rows: Dim) -> Dim:
        """Into how many parts `rows` pieces fall that threads can share, if some add to the results of earlier ones."""
        depth = self.cut(rows)[0]
        is_summing = depth and not self.crosses and self.tiled[depth - 1] in self.stage.over
        return dims.common_divisor(rows, extent(self.tiled[: depth - 1])) if is_summing else rows

    def wishes(self, axis: Var) -> tuple[int, int]:
        """The multiple, and the least number, of steps along `axis` that make an efficient tile."""
        return 1, 1

    def __str__(self) -> str:
        return f"{type(self).__name__.lower():9} {self.stage}"


@dataclass(frozen=True, eq=False)
class Loops(Nest):
    """Plain loops, with vectors along one axis or none."""

    vector: Var | None
    lanes: int
    unroll: int
    blocked: Var | None = None
    """An axis of which `block` steps are done side by side, to share their loads or the folding of their vectors."""
    block: int = 1
    inner: Var | None = None
    """If the blocked axis is the vector's: the short axis after it, whose rows lie end to end in the lanes."""
    fetched: tuple[Buffer, ...] = ()
    """Buffers with an element for each point, of which it prefetches those that are `ahead` of its own place."""
    ahead: int = 0

    @property
    def flat_position(self) -> Dim | None:
        """Where a point lies in a buffer that has an element for each, if the vectors run along one."""
        stage, along = self.stage, self.inner or self.vector
        for buffer, position in [(stage.out, stage.offset), *[load.attr for load in stage.loads]]:
            if along and buffer.size == stage.points and dims.stride(position, along) == 1:
                return position
        return None

    def wishes(self, axis: Var) -> tuple[int, int]:
        multiple = self.block if axis is self.blocked else self.lanes * self.unroll if axis is self.vector else 1
        return multiple, 8 * multiple if self.crosses else multiple


@dataclass(frozen=True, eq=False)
class Stream(Nest):
    """A copy of a whole buffer that is written past the caches."""


@dataclass(frozen=True, eq=False)
class Transpose(Nest):
    """A copy that is contiguous along `read` in its source and along `written` in its result."""

    read: Var
    written: Var

    def wishes(self, axis: Var) -> tuple[int, int]:
        return (16, 64) if axis in (self.read, self.written) else (1, 1)


@dataclass(frozen=True, eq=False)
class Pack(Nest):
    """Copies a product's second operand into panels, once for all tiles. Its axes are the columns, then `k`."""

    width: int

    @property
    def form(self) -> Form:
        return Form(self.stage.out.dtype)

    def wishes(self, axis: Var) -> tuple[int, int]:
        return self.width, self.width

    def rows_of(self, buffer: Buffer) -> Dim:
        return 1  # a piece copies the whole of each panel that starts in it


@dataclass(frozen=True, eq=False)
class Product(Nest):
    """Register-tiled matrix products. The second operand is read in panels of `width` columns.

    If the first has no strides, the stage's product has two more arguments: the offsets of its rows and its columns.
    """

    width: int
    room: int
    """The most that `depth` can be."""
    depth: Dim
    """How much of `k` one pass over a panel covers."""
    panels: Panels
    is_inline: bool
    """It is so small that calling the shared routine would be much of its time."""

    @property
    def matrix_axes(self) -> tuple[Var, ...]:
        """Those that are usually called m, n and k."""
        return *self.stage.axes[-2:], *self.stage.over

    @property
    def form(self) -> Form:
        dtype, (a, _, *tables) = self.stage.out.dtype, self.stage.value.args
        return Form(dtype, is_listed=bool(tables), is_paired=a.dtype is not dtype)

    @property
    def is_b_by_rows(self) -> bool:
        b = self.stage.value.args[1]
        return self.panels is not Panels.PACKED and dims.stride(b.position, self.matrix_axes[1]) == 1

    @property
    def doubts_band(self) -> bool:
        """Whether the first operand is only likely to be zero outside the band."""
        return self.band is not None and self.band.outside is not None and self.band.outside.args[0].op != "const"

    def wishes(self, axis: Var) -> tuple[int, int]:
        m, n, k = self.matrix_axes
        is_large = dims.estimate(self.stage.out.size) > self.room * self.width * 2  # and each tile passes through it
        rows_to_sum = (256 if is_large else 128) if self.crosses else 16 * HEIGHT
        columns = self.width * (16 if dims.small_estimate(m.extent, 1) <= FEW_ROWS else 1)  # read in long rows
        return {m: (2, 16 * HEIGHT), n: (self.width, columns), k: (1, rows_to_sum)}.get(axis, (1, 1))

    def rows_of(self, buffer: Buffer) -> Dim:
        if self.matrix_axes[1] in self.tiled:
            return 1  # a piece does the whole of each panel that starts in it
        return super().rows_of(buffer) if not self.form.is_listed else self._undivided.rows_of(buffer)

    @cached_property
    def _undivided(self) -> Nest:
        """The same loops, with the tiled axes split wherever that makes the offsets plain."""
        rest = tuple(var for var in self.stage.axes + self.stage.over if var not in self.tiled)
        stage = split_divisions(self.stage, keep=rest)
        return Nest(stage, tuple(var for var in stage.axes + stage.over if var not in rest), self.cycles)


@lru_cache(maxsize=4096)
def aligned_rows(offset: Dim, axes: tuple[Var, ...], size: Dim) -> Dim:
    """The product of as many leading `axes` as walk through a buffer in equal blocks that do not overlap."""
    rows: Dim = 1
    for var in axes:
        step = dims.stride(offset, var)
        if step is None or step * var.extent != size:
            break
        offset, size = offset - step * var.dim, step
        low, high = dims.bounds(offset)
        if not (dims.surely_at_most(0, low) and dims.surely_at_most(high + 1, size)):
            break
        rows *= var.extent
    return rows
