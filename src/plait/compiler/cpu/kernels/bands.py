"""Finds the work that a triangular mask makes needless.

A comparison of two indices splits a stage's points in two. Where it is false the stage may be a constant, which its
readers can know in turn; or it may ignore an operand, whose writer can then leave that part out. What is made from a
masked value, as a softmax is, may also be zero there without that being plain: a product looks when it runs.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from plait.base import dims, expr
from plait.base.dims import Dim, Var
from plait.base.expr import Expr
from plait.compiler.contraction import matrix_strides
from plait.compiler.cpu.nests import Band, Loops, Nest, Product
from plait.compiler.program import Buffer, Stage, Step, all_steps, extent
from plait.core.value import PRIMITIVES

_LEAST_ROWS, _LEAST_COLUMNS = 32, 128  # of a product, and of plain loops
_MOST_ATOMS = 16  # in a slack, which each view of a buffer can make several times longer
_COMPARISONS = {"less": 1, "less_equal": 0}
_FOLDED = {"add", "subtract", "multiply", "divide", "negative", "bitwise_and", "bitwise_or"}


def find_bands(steps: list[Step], kept: Collection[Buffer]) -> list[Step]:
    """Give a band to each nest that has one. `kept` holds the buffers that are used outside these steps."""
    steps = [step.with_blocks(lambda block: find_bands(block, kept)) for step in steps]
    nests = [step for step in steps if isinstance(step, Loops | Product)]
    if not any(next(_compared(nest.stage), None) is not None for nest in nests):
        return steps
    finder = _Finder(steps, kept)
    for nest in nests:
        finder.follow_constants(nest)
    for nest in reversed(nests):
        finder.follow_needs(nest)
    return [dataclasses.replace(s, band=finder.bands[s]) if s in finder.bands else s for s in steps]  # type: ignore[type-var]


class _Triangle(NamedTuple):
    """The masked part of a buffer: where `slack`, a function of the position, is negative."""

    slack: Dim
    constant: Expr | None
    """What it holds, if that is known."""


class _Finder:
    def __init__(self, steps: list[Step], kept: Collection[Buffer]) -> None:
        self.kept = kept
        self.readers: dict[Buffer, list[Step]] = defaultdict(list)
        self.writers: dict[Buffer, list[Step]] = defaultdict(list)
        for step in all_steps(steps):
            for buffer in step.reads:
                self.readers[buffer].append(step)
            for buffer in step.writes:
                self.writers[buffer].append(step)
        self.bands: dict[Step, Band] = {}
        self.triangles: dict[Buffer, _Triangle] = {}

    def _constant(self, buffer: Buffer) -> Expr | None:
        return self.triangles[buffer].constant if buffer in self.triangles else None

    def _slack_at(self, load: Expr) -> Dim | None:
        buffer = load.attr[0]
        if buffer not in self.triangles or expr.lookups(load.position):  # other stages could not follow its data
            return None
        slack = dims.substitute(self.triangles[buffer].slack, {_position_in(buffer): load.position})
        return slack if len(dims.atoms(slack)) <= _MOST_ATOMS else None

    def _slacks(self, stage: Stage) -> list[Dim]:
        found = [*_compared(stage), *map(self._slack_at, stage.loads)]
        return [slack for slack in dict.fromkeys(found) if slack is not None]

    def _outside(self, stage: Stage, slack: Dim) -> Expr:
        """The stage's value where the slack is negative."""

        def change(part: Expr) -> Expr:
            if part.op == "load" and (known := self._constant(part.attr[0])) is not None:
                return known if self._slack_at(part) == slack else part
            return expr.constant(0, part.dtype) if _slack_of(part) == slack else _folded(part)

        return expr.rewrite(stage.value, change)

    def _by_position(self, stage: Stage, slack: Dim) -> Dim | None:
        """The slack as a function of the position in the stage's result, if nothing else writes or aliases that."""
        out = stage.out
        strides = [dims.stride(stage.offset, var) for var in stage.axes]
        if out.home or len(self.writers[out]) != 1 or extent(stage.axes) != out.size or stage.update:
            return None
        if not dims.unknowns(slack).isdisjoint(stage.over) or stage.is_running:
            return None
        if not all(step is not None and dims.surely_at_most(0, step) for step in strides):
            return None
        position = _position_in(out).dim
        steps = zip(stage.axes, strides, strict=True)
        return dims.substitute(slack, {var: position // step % var.extent for var, step in steps if step is not None})

    def follow_constants(self, nest: Nest) -> None:
        stage = nest.stage
        for slack in self._slacks(stage):
            outside = self._outside(stage, slack)
            is_open = not stage.over and self._constant(stage.out) is None
            if is_open and (general := self._by_position(stage, slack)) is not None:
                self.triangles[stage.out] = _Triangle(general, outside if outside.op == "const" else None)
            if _can_skip(nest, band := Band(slack, outside)):
                self.bands.setdefault(nest, band)

    def follow_needs(self, nest: Nest) -> None:
        """Let the nest leave out the part of its result that every reader ignores."""
        stage, readers = nest.stage, self.readers[nest.stage.out]
        if stage.out in self.kept or self._constant(stage.out) is not None:  # a reader may still load what it knows
            return
        if not readers or not all(isinstance(reader, Loops) for reader in readers):
            return
        wanted: set[Dim | None] = set()
        for reader in readers:
            assert isinstance(reader, Loops)
            loads = [load for load in reader.stage.loads if load.attr[0] is stage.out]
            slack = next(filter(lambda slack: self._ignores(reader, slack, loads), self._slacks(reader.stage)), None)
            wanted |= {None if slack is None else _as_written(stage, slack, load, reader.stage) for load in loads}
        slack = wanted.pop() if len(wanted) == 1 else None
        if slack is not None and self._by_position(stage, slack) is not None and _can_skip(nest, Band(slack, None)):
            self.bands[nest] = Band(slack, None)

    def _ignores(self, reader: Nest, slack: Dim, loads: list[Expr]) -> bool:
        indices = [atom.expr for atom in expr.lookups(reader.stage.offset)]
        return set(expr.walk([self._outside(reader.stage, slack), *indices])).isdisjoint(loads)


def _position_in(buffer: Buffer) -> Var:
    return Var("position", buffer.size)


def _as_written(writer: Stage, slack: Dim, load: Expr, reader: Stage) -> Dim | None:
    """A reader's slack in the writer's own variables, if it depends only on which element is loaded."""
    names: dict[Var, Dim] = {}
    for var in writer.axes:
        if (step := dims.stride(writer.offset, var)) is None or not dims.surely_at_most(0, step):
            return None
        index = load.position // step % var.extent
        names |= {own: var.dim for own in reader.axes + reader.over if own.dim == index}
    is_known = all(atom in names for atom in dims.unknowns(slack) if atom.varies)
    return dims.substitute(slack, names) if is_known else None


def _compared(stage: Stage) -> Iterator[Dim]:
    return (slack for part in stage.exprs if (slack := _slack_of(part)) is not None)


def _slack_of(part: Expr) -> Dim | None:
    """For a comparison of two loop variables, a number that is negative just where it is false."""
    if part.op != "call" or part.attr.name not in _COMPARISONS or part.args[0].dtype.kind != "int":
        return None
    left, right = map(_as_dim, part.args)
    if left is None or right is None:
        return None
    slack = right - left - _COMPARISONS[part.attr.name]
    return slack if sum(isinstance(atom, Var) for atom in dims.unknowns(slack)) == 2 else None


def _as_dim(part: Expr) -> Dim | None:
    """An integer that is plain arithmetic on indices, and cannot wrap in any tensor that fits in memory."""
    result: Dim | None = None
    if part.dtype.kind != "int" or part.dtype.bits < 32:
        return None
    if part.op == "const":
        result = int(expr.value_of(part))
    elif part.op == "index" and not expr.lookups(part.attr):
        result = part.attr
    elif part.op == "call" and None not in (args := list(map(_as_dim, part.args))):
        signs = {"add": (1, 1), "subtract": (1, -1), f"to_{part.dtype}": (1,)}.get(part.attr.name)
        result = dims.offset(args, signs) if signs else None  # type: ignore[arg-type]
    is_small = result is not None and sum(map(abs, dims.terms(dims.total(dims.bounds(result))).values())) < 1 << 30
    return result if is_small else None


def _folded(part: Expr) -> Expr:
    name = part.attr.name if part.op == "call" else part.op
    known = [expr.value_of(arg) if arg.op == "const" else None for arg in part.args]
    if not known or all(number is None for number in known):
        return part
    if name in ("where", "select") and known[0] is not None:
        return part.args[1 if known[0] else 2]
    if name in ("scale", "unscale") and known[0] is not None and known[0] == 0:
        return part.args[0]
    is_zero = [number is not None and number.tobytes() == bytes(number.nbytes) for number in known]
    if (name == "exp" and known[0] == -np.inf) or (name in ("bitwise_and", f"to_{part.dtype}") and any(is_zero)):
        return expr.constant(0, part.dtype)
    if name in _FOLDED and part.op == "call" and all(number is not None for number in known):
        with np.errstate(all="ignore"):
            return expr.constant(PRIMITIVES[name].kernel(*known), part.dtype)
    return part


def _is_zero(part: Expr) -> bool:
    return part.op == "const" and bool(expr.value_of(part) == 0)


def _can_skip(nest: Nest, band: Band) -> bool:
    stage = nest.stage
    if not dims.unknowns(band.slack) <= {*stage.axes, *stage.over, *stage.symbols}:
        return False
    if isinstance(nest, Product):
        return _product_can_skip(nest, band)
    return isinstance(nest, Loops) and _loops_can_skip(nest, band)


def _product_can_skip(nest: Product, band: Band) -> bool:
    m, _, k = nest.matrix_axes
    if nest.form.is_paired or dims.estimate(m.extent) < _LEAST_ROWS:
        return False
    steps = tuple(dims.stride(band.slack, var) for var in nest.matrix_axes)
    if band.outside is None:
        return steps == (1, -1, 0)
    a = band.outside.args[0]
    may_be_zero = a.dtype.kind == "float" and not nest.form.is_listed and 1 in (matrix_strides(a, m, k) or ())
    return (_is_zero(a) or may_be_zero) and steps in ((1, 0, -1), (-1, 0, 1)) and nest.is_b_by_rows


def _loops_can_skip(nest: Loops, band: Band) -> bool:
    stage, column, outside = nest.stage, nest.vector, band.outside
    if column is None or dims.stride(band.slack, column) != -1 or dims.estimate(column.extent) < _LEAST_COLUMNS:
        return False
    if stage.over not in ((), (column,)) or nest.crosses or nest.inner or stage.update or stage.is_running:
        return False
    if outside is None:
        return True
    return _is_zero(outside) if stage.combine == "add" else stage.combine != "mul" and column not in outside.unknowns
