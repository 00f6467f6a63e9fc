"""Every kernel is a loop over rows and, inside each, over columns that its reductions combine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from plait.base import dims
from plait.base.dims import Dim, Var
from plait.compiler.program import Stage, extent, span


@dataclass(frozen=True)
class Space:
    rows: int
    columns: int = 1
    across: bool = True
    """Neighbouring threads take neighbouring rows, not neighbouring columns of one row."""
    splits: int = 1
    """How many blocks share a row. Each writes a partial result."""

    @property
    def row(self) -> Var:
        return Var("row", self.rows)

    @property
    def column(self) -> Var:
        return Var("column", self.columns)

    @property
    def split(self) -> Var:
        return Var("split", self.splits)


def count(axes: Sequence[Var]) -> int:
    """The number of points, which on a GPU is always known."""
    return cast(int, extent(axes))


def flat(axes: Sequence[Var]) -> Dim:
    """The place of a point in row-major order."""
    return dims.offset([var.dim for var in axes], dims.row_major(tuple(var.extent for var in axes)))


def spread(position: Dim, axes: Sequence[Var]) -> dict[Var, Dim]:
    """The point that is at `position` in row-major order."""
    return dict(zip(axes, dims.unflatten(position, tuple(var.extent for var in axes)), strict=True))


def space_of(stage: Stage) -> Space:
    """The space that suits a normalized stage."""
    if not stage.over:
        return Space(count(stage.axes))
    splits = count([v for v in dims.unknowns(stage.offset) if isinstance(v, Var) and v not in stage.axes + stage.over])
    if stage.is_running:
        across = dims.stride(stage.offset, stage.over[-1]) != 1 or not may_regroup(stage)
    else:
        across = bool(stage.axes) and gaps(stage, stage.axes[-1]) <= gaps(stage, stage.over[-1])
    return Space(count(stage.axes), count(stage.over), across, splits)


def may_regroup(running: Stage) -> bool:
    """A part of a running product of floats might overflow where the whole does not."""
    return running.combine == "add" or running.value.dtype.kind != "float"


def gaps(stage: Stage, var: Var) -> int:
    """The elements that would be loaded from scattered places if neighbouring threads went along `var`."""
    return sum(dims.estimate(span(load)) for load in stage.loads if dims.stride(load.position, var) not in (-1, 0, 1))


def bind(stage: Stage, space: Space) -> Stage | None:
    """The stage in the space's variables: a value for each row, one for each point, or a reduction of each row."""
    size, row, column = count(stage.axes), space.row.dim if space.rows > 1 else 0, space.column.dim
    if stage.over:
        bindings = spread(row, stage.axes) | spread(column, stage.over)
        return stage.substituted(bindings, (space.row,), (space.column,)) if space_of(stage) == space else None
    if size == space.rows and space.splits == 1:
        return stage.substituted(spread(row, stage.axes), (space.row,), ())
    if size == space.rows * space.columns:
        position = column * space.rows + row if space.across else row * space.columns + column
        return stage.substituted(spread(position, stage.axes), (space.row, space.column), ())
    return None


def has_columns(bound: Stage) -> bool:
    return len(bound.axes + bound.over) == 2
