"""Ops that give each member of a parallel device a result from the parts of all.

A gradient is that of the sum of the members' results.
"""

import functools
from collections.abc import Callable
from typing import Any

from plait.array import elementwise, manipulation, statistics, ties, tree
from plait.array.arguments import as_int, located
from plait.array.composite import Composite
from plait.array.promotion import inexact
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.errors import InvalidArgument
from plait.parallel.uneven import part_shape
from plait.primitives.collectives import collective, not_parallel

_OF_STACKED: dict[str, Callable[[Tensor], Tensor]] = {
    "prod": lambda parts: functools.reduce(elementwise.multiply, manipulation.unstack(parts)),
    "max": lambda parts: statistics.max(parts, axis=0),
    "min": lambda parts: statistics.min(parts, axis=0),
}


@located
def all_reduce(x: Any, /, op: str = "sum") -> Any:
    """The "sum", "mean", "prod", "max" or "min" of the members' parts of each tensor in a tree. All get equal bits."""
    if op not in ("sum", "mean", *_OF_STACKED):
        raise InvalidArgument(f"the reduction must be sum, mean, prod, max or min, not {op!r}")
    return _collective(x, op)


@located
def all_gather(x: Any, /) -> Any:
    """For each tensor in a tree, the members' parts stacked in order along a new first axis."""
    return _collective(x, "gather")


@located
def broadcast_from(x: Any, /, root: int = 0) -> Any:
    """For each tensor in a tree, the part of the member whose position is `root`."""
    return _collective(x, "broadcast", as_int(root, "the root"))


def _collective(values: Any, kind: str, root: int = 0) -> Any:
    leaves, structure = tree.flatten(values)
    if not leaves:
        return values
    size, inputs = _group_size(leaves), [leaf._value for leaf in leaves]
    if not size and (kind == "gather" or kind in _OF_STACKED):
        raise InvalidArgument("the number of members is not known; a device that wraps a parallel one must set `group`")
    if ties.has_ties(leaves):
        structure = ties.noted(structure, leaves)
    key = kind, size, root, *[value.spec for value in inputs]
    return structure.unflatten(_COMBINING.apply(key, inputs, lambda parts: _combined(parts, kind, size, root)))


def _combined(parts: list[Tensor], kind: str, size: int, root: int) -> list[Tensor]:
    operands = [_operand(part, kind)._value for part in parts]
    results = map(Tensor, collective(*operands, kind="gather" if kind in _OF_STACKED else kind, size=size, root=root))
    return list(map(_OF_STACKED[kind], results) if kind in _OF_STACKED else results)


_COMBINING = Composite(_combined, "collective")


def _operand(part: Tensor, kind: str) -> Tensor:
    counts = part.dtype is dtypes.bool_ and kind in ("sum", "prod")
    wanted = inexact(part.dtype) if kind == "mean" else dtypes.int64 if counts else part.dtype
    return part if wanted is part.dtype else elementwise.astype(part, wanted)


def _group_size(leaves: list[Any]) -> int:
    """0 if the tensors' device does not say."""
    size = 0
    for leaf in leaves:
        spec = leaf._value.spec if isinstance(leaf, Tensor) else None
        if spec is None or (spec.device is not None and not spec.device.wraps):
            raise not_parallel()
        if group := spec.device and (spec.device.group or leaf.backing_device.group):
            size = len(group.members)
            if (
                not spec.is_static
                and len(set(shapes := [part_shape(spec.shape, n, group.depth) for n in range(size)])) > 1
            ):
                raise InvalidArgument(f"the parts must have one shape, not {' and '.join(map(str, shapes))}")
    return size
