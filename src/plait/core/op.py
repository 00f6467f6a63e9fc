"""The record that holds everything about one primitive."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from plait.base.dims import Dim
from plait.base.errors import AlreadyExists, NotFound
from plait.base.expr import Expr
from plait.base.loops import Check, Loops
from plait.core import dispatch
from plait.core.value import PRIMITIVES, Value


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """A primitive. It neither promotes nor broadcasts. Every rule also takes the op's attributes by keyword.

    Where a rule speaks of the result, that is one object, or a tuple if the op has `many_results`.
    """

    name: str
    infer: Callable[..., Any]
    """`(*specs)`: the result's spec, or `InvalidArgument` saying what is wrong."""
    kernel: Callable[..., Any]
    """`(*arrays)`: the reference, in NumPy. It may return a view of an input, but never writes to one."""
    jvp: Callable[..., Any] | None = None
    """`(tangents, inputs, result)`: the result's tangent. None stands for zeros, here and in `vjp`."""
    vjp: Callable[..., Any] | None = None
    """`(cotangent, inputs, result, wanted)`: a cotangent for each input whose flag in `wanted` is set."""
    batch: Callable[..., Any] | None = None
    """`(inputs, batched, size)`: the result with a leading batch axis, which the flagged inputs have too."""
    element: Callable[..., Expr] | None = None
    """`(index, *sources)`: the loop form of an op whose elements can be computed one by one, where they are used."""
    loops: Callable[..., Loops] | None = None
    """`(*sources)`: the loop form of an op that must fill a buffer. With neither form, compiled code calls `kernel`."""
    expansion: Callable[..., Any] | None = None
    """`(*inputs)`: the result in other primitives, or None. The CPU compiles that in place of a call of `kernel`."""
    shown_operands: tuple[Any, ...] = ()
    """The specs that its errors show, if it raises them for another op whose expansion it is part of."""
    checks: Callable[..., list[Check]] | None = None
    """`(*sources)`: the loop form of the conditions under which `kernel` raises."""
    bind: Callable[..., Callable[..., Any]] | None = None
    """`(*specs)`: `kernel` for such operands, as a quicker function of the arrays alone."""
    overwrite: Callable[..., None] | None = None
    """`(*arrays)`: like `kernel`, but leaves the result in the first array."""
    work: Callable[..., Dim] | None = None
    """`(*specs)`: roughly how many additions `kernel` is worth, if that is not one for each element."""
    run: Callable[..., Any] | None = None
    """`(inputs)`: the results of an op that holds graphs, by calling them; None if it cannot read its predicate."""
    move: Callable[..., Any] | None = None
    """`(inputs)`: the results of an op that only regroups values of several devices. `infer` says where they are."""
    is_elementwise: bool = False
    is_view: bool = False
    has_effect: bool = False
    """It runs once for each call, in program order, even if nothing uses its result."""
    many_results: bool = False

    def __call__(self, *inputs: Value, **attrs: Any) -> Any:
        return self.packed(dispatch.execute(self, inputs, attrs))

    def bound(self, *specs: Any, **attrs: Any) -> Callable[..., Any]:
        """`kernel` for operands of these specs, as a function of the arrays alone."""
        return self.bind(*specs, **attrs) if self.bind else partial(self.kernel, **attrs) if attrs else self.kernel

    def packed(self, results: tuple[Any, ...]) -> Any:
        """A tuple of results in the form that the rules use."""
        return results if self.many_results else results[0]

    def unpacked(self, result: Any) -> tuple[Any, ...]:
        return tuple(result) if self.many_results else (result,)

    def __repr__(self) -> str:
        return self.name


def register(op: Op) -> Op:
    if PRIMITIVES.setdefault(op.name, op) is not op:
        raise AlreadyExists(f"there is already an op named {op.name!r}")
    return op


def no_such_op(name: str, known: list[str]) -> NotFound:
    import difflib

    close = difflib.get_close_matches(str(name), known)
    return NotFound(f"there is no op named {name!r}" + (f"; did you mean {' or '.join(close)}?" if close else ""))
