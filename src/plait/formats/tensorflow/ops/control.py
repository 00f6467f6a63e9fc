"""Calls, branches, checks, and ops that pass their inputs on."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Shape
from plait.base.errors import FailedPrecondition, InvalidArgument, OutOfRange
from plait.formats.symbolic.values import Known, tensor
from plait.formats.tensorflow.ops.lists import TensorList
from plait.formats.tensorflow.ops.registry import op
from plait.formats.tensorflow.ops.sizes import elements, in_shape
from plait.formats.tensorflow.routine import Routine
from plait.transforms.control import build


@op("NoOp")
def nothing() -> tuple[()]:
    return ()


@op("Identity", "Snapshot")
def identity(x: Any) -> Any:
    return x


@op("IdentityN")
def identities(*inputs: Any) -> Sequence[Any]:
    return inputs


@op("PlaceholderWithDefault")
def default(x: Any, *, shape: tuple[int | None, ...] | None) -> Any:
    return x


@op("StopGradient")
def stop_gradient(x: Any) -> Any:
    return pt.stop_gradient(x) if isinstance(x, Tensor) else x


@op("Assert", has_effect=True)
def check(condition: Any, *data: Any) -> tuple[()]:
    if truth(condition) is not True:
        texts = [text for x in data if isinstance(x, Known) and x.dtype is pt.string for text in elements(x)]
        pt.check(tensor(condition), f"an assertion failed: {b' '.join(texts).decode(errors='replace')!r:.500}")
    return ()


@op("CheckNumerics", has_effect=True)
def check_finite(x: Tensor, *, message: str) -> Tensor:
    pt.check(pt.isfinite(x), f"a tensor holds NaN or infinity: {message!r:.500}")
    return x


@op("PartitionedCall", "StatefulPartitionedCall")
def call(*inputs: Any, f: Routine) -> list[Any]:
    return f(*inputs)


def flag(x: Any) -> Tensor:
    """As in TensorFlow, a scalar is true unless it is zero, and any other tensor unless it is empty."""
    x = tensor(x)
    return pt.asarray(x.size) > 0 if x.ndim else pt.astype(x, pt.bool)


def truth(x: Any) -> bool | None:
    """None if it is not known here."""
    if isinstance(x, Known) and not x.is_symbolic:
        return bool(x.array.size if x.shape else x.array)
    return build.truth(flag(x)._value)


def as_leaf(x: Any) -> Tensor:
    return x.stacked() if isinstance(x, TensorList) else tensor(x)


def from_leaf(leaf: Tensor, like: Any) -> Any:
    return TensorList.of(leaf) if isinstance(like, TensorList) else leaf


def kept_in_shape(x: Tensor, shape: Shape) -> Tensor:
    """This error makes the model run op by op, where shapes are free to change."""
    if list(map(dims.estimate, x.shape)) != list(map(dims.estimate, shape)):
        raise FailedPrecondition(f"a shape may be {shape} or {x.shape}, depending on a branch or a loop")
    return in_shape(x, shape)


def _branch(condition: Any, if_true: Any, if_false: Any) -> list[Any]:
    if (known := truth(condition)) is not None:
        return (if_true if known else if_false)()
    first: list[tuple[Any, Shape]] = []

    def leaves(arm: Any) -> list[Tensor]:
        try:
            results = arm()
        except (InvalidArgument, OutOfRange) as error:  # which is no fault in a call that takes the other branch
            raise FailedPrecondition(f"a branch cannot be traced: {error}") from None
        found = list(map(as_leaf, results))
        first[:] = first or [(result, leaf.shape) for result, leaf in zip(results, found, strict=True)]
        return [kept_in_shape(leaf, shape) for leaf, (_, shape) in zip(found, first, strict=True)]

    results = pt.cond(flag(condition), partial(leaves, if_true), partial(leaves, if_false))
    return [from_leaf(leaf, like) for leaf, (like, _) in zip(results, first, strict=True)]


@op("If", "StatelessIf")
def branch(condition: Any, *inputs: Any, then_branch: Routine, else_branch: Routine) -> list[Any]:
    return _branch(condition, partial(then_branch, *inputs), partial(else_branch, *inputs))


@op("Case", "StatelessCase")
def switch(index: Tensor, *inputs: Any, branches: tuple[Routine, ...]) -> list[Any]:
    """An index out of range takes the last branch."""
    chosen = pt.where(index < 0, len(branches), index)

    def among(start: int, stop: int) -> list[Any]:
        if (middle := (start + stop) // 2) == start:
            return branches[start](*inputs)
        return _branch(chosen < middle, partial(among, start, middle), partial(among, middle, stop))

    return among(0, len(branches))
