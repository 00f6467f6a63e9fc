"""Constructors that supply the rules which a whole family of primitives shares."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plait.base import dtypes
from plait.base.dims import Dim, Shape
from plait.base.dtypes import DType, Kind
from plait.base.errors import InvalidArgument
from plait.base.expr import Expr
from plait.base.loops import Source
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.core.value import PRIMITIVES, Value, full

Tangents: TypeAlias = Sequence[Value | None]
Partial: TypeAlias = "Callable[..., Value] | Pull | float | None"

_WIDENING_COST = 8  # for NumPy to take 16-bit floats to float32 and back


class Pull(NamedTuple):
    """A partial derivative given as its action, `apply(tangent, *inputs, result)`, where a product will not do."""

    apply: Callable[..., Value | None]


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise op's loop form, as the compiler holds it until it emits code."""

    name: str
    cost: int
    loop: Callable[..., Expr]

    def __call__(self, *args: Expr) -> Expr:
        return self.loop(*args)

    def on(self, args: Sequence[Expr], dtype: DType) -> Expr:
        return Expr("call", tuple(args), dtype, self)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Elementwise(Op):
    """Its kernel broadcasts as NumPy does."""

    kinds: frozenset[Kind]
    formula: Formula


def elementwise(
    name: str,
    kinds: frozenset[Kind],
    kernel: Callable[..., Any],
    loop: Callable[..., Expr],
    partials: Sequence[Partial] = (),
    *,
    result: Callable[[DType], DType] = lambda dtype: dtype,
    cost: int = 1,
    kernel_cost: int | None = None,
    conditions: int = 0,
    complex_kernel: Callable[..., Any] | None = None,
    widens: bool = True,
) -> Elementwise:
    """An op on operands of one shape and one dtype, after the first `conditions`, which are bool.

    If it `widens`, `kernel` and `loop` never see a 16-bit float: the op is done in float32 and rounded once. Each
    partial is a number, a function of the inputs and the result, or None for zero. `cost` is roughly in additions,
    and is that of `kernel` too unless `kernel_cost` is given.
    """

    arity = len(partials) or getattr(kernel, "nin", 1)

    def infer(*specs: Spec) -> Spec:
        if len(specs) != arity:  # NumPy would take one too many as the place for its result
            raise InvalidArgument(f"it takes {arity} operands, not {len(specs)}")
        require_alike(specs[conditions:])
        if any(spec.dtype is not dtypes.bool_ or spec.shape != specs[-1].shape for spec in specs[:conditions]):
            raise InvalidArgument("the condition must be a bool tensor of the operands' shape")
        require_kind(specs[-1].dtype, kinds)
        return specs[-1].with_dtype(result(specs[-1].dtype))

    @functools.cache
    def kernel_for(dtype: DType) -> Callable[..., Any]:
        if not (widens and dtype.is_half):
            return complex_kernel if complex_kernel and dtype.kind == "complex" else kernel
        wanted = result(dtype).dtype
        return lambda *xs: kernel(*xs[:conditions], *[x.astype(np.float32) for x in xs[conditions:]]).astype(wanted)

    formula = Formula(name, cost, loop)

    def element(index: Shape, *sources: Source) -> Expr:
        from plait.primitives.casts import cast_expr  # casts are built on this module

        if not widens:
            return loop(*[source(index) for source in sources])
        dtype = result(sources[-1].dtype)
        args = [cast_expr(source(index), source.dtype.widened) for source in sources]
        return cast_expr(formula.on(args, dtype.widened), dtype)

    if not loop.__module__.startswith(("plait.base.", "plait.primitives.")):
        element.__module__ = loop.__module__  # or the cache on disk, which hashes no other source, would miss an edit

    def pull(position: int, tangent: Value, inputs: Sequence[Value], output: Value) -> Value | None:
        partial = partials[position] if partials else None
        if partial is None:
            return None
        if isinstance(partial, Pull):
            return partial.apply(tangent, *inputs, output)
        if callable(partial):
            return PRIMITIVES["scale"](tangent, partial(*inputs, output))
        return tangent if partial == 1 else -tangent if partial == -1 else tangent * partial

    op = Elementwise(
        name,
        infer,
        kernel=lambda *arrays: kernel_for(dtypes.from_numpy(arrays[-1].dtype))(*arrays),
        jvp=lambda tangents, inputs, output: add_all(
            [pull(i, tangent, inputs, output) for i, tangent in enumerate(tangents) if tangent is not None]
        ),
        vjp=lambda cotangent, inputs, output, wanted: [
            pull(i, cotangent, inputs, output) if flag else None for i, flag in enumerate(wanted)
        ],
        batch=lambda inputs, batched, size: op(*batch_all(inputs, batched, size)),
        element=element,
        bind=lambda *specs: kernel_for(specs[-1].dtype),
        work=lambda *specs: specs[0].size * ((kernel_cost or cost) + _WIDENING_COST * specs[-1].dtype.is_half),
        is_elementwise=True,
        kinds=kinds,
        formula=formula,
    )
    register(op)
    return op


def linear(
    name: str, transpose: Callable[..., Sequence[Value | None]], operands: int | None = None, **rules: Any
) -> Op:
    """An op that is linear in its first `operands` inputs together, or in all. `transpose` is its `vjp` rule."""

    def jvp(tangents: Tangents, inputs: Sequence[Value], output: Value, **attrs: Any) -> Value:
        pairs = list(zip(tangents, inputs, strict=True))[:operands]
        return op(*[full(x.spec, 0) if t is None else t for t, x in pairs], *inputs[len(pairs) :], **attrs)

    def vjp(ct: Value, inputs: Sequence[Value], output: Value, wanted: Sequence[bool], **attrs: Any) -> Tangents:
        cotangents = transpose(ct, *inputs, **attrs)
        return [*cotangents, *[None] * (len(inputs) - len(cotangents))]

    op = register(Op(name, jvp=jvp, vjp=vjp, **rules))
    return op


def library(name: str, infer: Callable[..., Any], kernel: Callable[..., Any], **rules: Any) -> Op:
    """An op with no loop form, which treats leading axes as a batch. Without rules, its derivative is zero."""
    rules.setdefault("jvp", lambda tangents, inputs, output, **attrs: None)
    rules.setdefault("vjp", lambda cotangent, inputs, output, wanted, **attrs: [None] * len(inputs))

    def batch(inputs: Sequence[Value], batched: Sequence[bool], size: Dim, **attrs: Any) -> Any:
        return op(*batch_all(inputs, batched, size), **attrs)

    op = register(Op(name, infer, kernel, batch=batch, **rules))
    return op


def add_all(terms: Tangents) -> Value | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(Value.__add__, present) if present else None


def batch_all(inputs: Sequence[Value], batched: Sequence[bool], size: Dim) -> list[Value]:
    """Give a batch axis to the inputs that lack one."""
    spread = PRIMITIVES["broadcast"]
    return [x if flag else spread(x, shape=(size, *x.shape)) for x, flag in zip(inputs, batched, strict=True)]


def require_kind(dtype: DType, kinds: frozenset[Kind]) -> None:
    if dtype.kind not in kinds:
        raise InvalidArgument(f"it takes {', '.join(sorted(kinds))} tensors, not {dtype}")


def require_alike(specs: Sequence[Spec]) -> None:
    if not all(spec.fits(specs[0]) for spec in specs):
        raise InvalidArgument("the operands must have one shape and one dtype")


def require_axes(spec: Spec, axes: Sequence[int]) -> None:
    if len(set(axes)) != len(axes) or not all(type(axis) is int and 0 <= axis < spec.ndim for axis in axes):
        raise InvalidArgument(f"{tuple(axes)} are not distinct axes of a tensor with {spec.ndim}")


def require_matrices(*operands: Any) -> None:
    if any(operand.ndim < 2 for operand in operands):
        raise InvalidArgument("a matrix needs at least two axes")


def replaced(items: Shape, axis: int, item: Dim) -> Shape:
    return (*items[:axis], item, *items[axis + 1 :])
