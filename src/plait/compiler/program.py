"""The second IR: steps that read and write flat buffers."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from plait.base import dims, expr
from plait.base.cache import cached_property
from plait.base.dims import Bindings, Dim, Symbol, Var
from plait.base.dtypes import DType
from plait.base.errors import Internal
from plait.base.expr import Expr
from plait.base.loops import Check, Combine
from plait.core.graph import Node


@dataclass(eq=False, repr=False)
class Buffer:
    name: str
    size: Dim
    dtype: DType
    home: "tuple[Buffer, Dim] | None" = None
    """If it is a part of another buffer: that buffer, and an offset in elements."""
    overwrites: "Buffer | None" = None
    """An input that may be at the same address, so that writing here must wait for its readers and for every check."""
    parts: Dim = 1
    """How many copies lie end to end: one for each chunk, if it holds partial results."""

    @property
    def root(self) -> "Buffer":
        return self.home[0].root if self.home else self

    @property
    def nbytes(self) -> Dim:
        return self.parts * self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return self.name


class Step:
    """Something that a program does. The order of a list of steps is always one in which they may run."""

    has_effect = False
    """It may raise or be seen from outside, so it keeps its place among the other steps that have one."""
    blocks: "tuple[list[Step], ...]" = ()

    @property
    def reads(self) -> list[Buffer]:
        raise NotImplementedError

    @property
    def writes(self) -> list[Buffer]:
        return []

    @property
    def can_move(self) -> bool:
        """Whether it may be taken out of a loop by itself."""
        return not self.has_effect and not self.blocks

    def with_blocks(self, change: "Callable[[list[Step]], list[Step]]") -> "Step":
        """This step with each list of steps inside it changed."""
        return dataclasses.replace(self, blocks=tuple(map(change, self.blocks))) if self.blocks else self  # type: ignore[type-var]


@dataclass(frozen=True, eq=False)
class Stage(Step):
    """`out[offset] = value` over `axes`, with the meaning of `plait.base.loops.Write`."""

    out: Buffer
    offset: Dim
    axes: tuple[Var, ...]
    value: Expr
    combine: Combine | None = None
    over: tuple[Var, ...] = ()
    update: bool = False
    line: str | None = None

    @cached_property
    def exprs(self) -> list[Expr]:
        """Every subexpression, those inside indices included."""
        return list(expr.walk([self.value, *[atom.expr for atom in expr.lookups(self.offset)]]))

    @cached_property
    def loads(self) -> list[Expr]:
        return [each for each in self.exprs if each.op == "load"]

    @cached_property
    def positions(self) -> list[Dim]:
        return [self.offset, *[each.position for each in self.exprs if each.op in ("load", "index")]]

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.attr[0] for load in self.loads))

    @property
    def writes(self) -> list[Buffer]:
        return [self.out]

    @cached_property
    def symbols(self) -> list[Symbol]:
        sizes = [*self.positions, *[var.extent for var in self.axes + self.over]]
        return sorted({atom for size in sizes for atom in dims.unknowns(size) if isinstance(atom, Symbol)}, key=repr)

    @cached_property
    def points(self) -> Dim:
        return extent(self.axes + self.over)

    @cached_property
    def cost(self) -> int:
        """Roughly the additions that one point is worth."""
        return sum(map(cost_of, self.exprs))

    @cached_property
    def is_guarded(self) -> bool:
        """Whether some of its loads are safe only at some points."""
        return any(each.op == "guarded" for each in self.exprs)

    @property
    def is_running(self) -> bool:
        return not dims.unknowns(self.offset).isdisjoint(self.over)

    @property
    def is_identity(self) -> bool:
        """Whether it copies each element to the same offset, and so has nothing to do if the buffers are one."""
        return self.value.op == "load" and self.value.position == self.offset and not (self.over or self.update)

    def substituted(self, bindings: Bindings, axes: tuple[Var, ...], over: tuple[Var, ...]) -> "Stage":
        offset, value = dims.substitute(self.offset, bindings), expr.substitute(self.value, bindings)
        return dataclasses.replace(self, offset=offset, value=value, axes=axes, over=over)

    def __str__(self) -> str:
        uses = Counter(arg for each in self.exprs for arg in each.args)
        names: dict[Expr, str] = {}
        shared: list[str] = []
        for each in self.exprs:
            names[each] = each.describe(names.__getitem__)
            if each.args and uses[each] > 1:
                shared.append(f"t{len(shared)} = {names[each]}; ")
                names[each] = f"t{len(shared) - 1}"
        ranges = [" ".join(f"{var}<{var.extent}" for var in group) for group in (self.axes, self.over)]
        sign = f"{self.combine or 'set'}=" if self.update else f"= {self.combine}({ranges[1]})" if self.over else "="
        return f"for({ranges[0]}) {''.join(shared)}{self.out}[{self.offset}] {sign} {names[self.value]}"


PASSED = -(1 << 63)


@dataclass(frozen=True, eq=False)
class Raise(Step):
    """Stop with the check's error unless `witness[0]` is `PASSED`."""

    witness: Buffer
    check: Check
    node: Node
    has_effect = True

    @property
    def reads(self) -> list[Buffer]:
        return [self.witness]

    def __str__(self) -> str:
        return f"raise if {self.witness}"


@dataclass(frozen=True, eq=False)
class LibraryCall(Step):
    """Run the kernel of an op that has no loop form, on contiguous buffers."""

    node: Node
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    has_effect = True

    @property
    def reads(self) -> list[Buffer]:
        return list(self.inputs)

    @property
    def writes(self) -> list[Buffer]:
        return list(self.outputs)

    def __str__(self) -> str:
        return f"{self.writes} = {self.node.op.name}{self.reads}"


HostStep: TypeAlias = Raise | LibraryCall


@dataclass(frozen=True, eq=False)
class Control(Step):
    """A step that holds other steps. They use `operands`, and fill `results`, perhaps through parts of them."""

    blocks: tuple[list[Step], ...] = dataclasses.field()
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    flag: Buffer | None

    @cached_property
    def has_effect(self) -> bool:  # type: ignore[override]
        return isinstance(self, Loop) or any(step.has_effect for block in self.blocks for step in block)

    @property
    def reads(self) -> list[Buffer]:
        return list(self.operands)

    @property
    def writes(self) -> list[Buffer]:
        return list(self.results)


@dataclass(frozen=True, eq=False)
class Branch(Control):
    """Run `blocks[flag[0]]`."""

    def __str__(self) -> str:
        return f"branch on {self.flag}"


@dataclass(frozen=True, eq=False)
class Loop(Control):
    """Run the block `count` times, or while `flag[0]`. Afterwards `counter` holds the number of trips."""

    counter: Symbol
    count: Dim | None

    def __str__(self) -> str:
        return f"for {self.counter} " + (f"while {self.flag}" if self.count is None else f"< {self.count}")


@dataclass(frozen=True)
class Program:
    inputs: tuple[Buffer, ...]
    steps: list[Step]
    outputs: tuple[Buffer, ...]
    symbols: tuple[Symbol, ...]
    """The sizes that the caller gives."""

    @property
    def host_steps(self) -> list[HostStep]:
        """The steps that need Python."""
        return [step for step in all_steps(self.steps) if isinstance(step, HostStep)]

    def verify(self) -> None:
        """Raise `Internal` if a step reads what nothing has written, or writes to an input."""
        written = set(self.inputs)
        for step in all_steps(self.steps):
            if step.blocks:
                written.update(buffer.root for buffer in step.writes)
            if any(b.root not in written and b.size != 0 for b in step.reads) or set(step.writes) & set(self.inputs):
                raise Internal(f"the compiler made a broken step: {step}")
            written.update(buffer.root for buffer in step.writes)

    def __str__(self) -> str:
        return "\n".join([f"program{list(self.inputs)}:", *_lines(self.steps, "  "), f"  return {list(self.outputs)}"])


def _lines(steps: list[Step], indent: str) -> Iterator[str]:
    for step in steps:
        yield from (indent + line for line in str(step).splitlines())
        for block in step.blocks:
            yield f"{indent}do:"
            yield from _lines(block, indent + "  ")


def all_steps(steps: list[Step]) -> Iterator[Step]:
    """Each step, followed by those inside it."""
    for step in steps:
        yield step
        for block in step.blocks:
            yield from all_steps(block)


def extent(axes: Any) -> Dim:
    return dims.product(var.extent for var in axes)


def span(value: Expr) -> Dim:
    """The number of points at which an expression can differ."""
    return extent(atom for atom in value.unknowns if isinstance(atom, Var))


def cost_of(value: Expr) -> int:
    return value.attr.cost if value.op == "call" else 0 if value.op == "const" else 1
