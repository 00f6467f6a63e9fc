"""Shapes that must agree, where a file may know one size by several names."""

from collections.abc import Hashable, Sequence
from typing import Any

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.formats.symbolic import values
from plait.formats.symbolic.sizes import assume_at_most, fitted, simplest
from plait.primitives import views

MAX_SETTINGS = 1 << 16


def elements(x: Any) -> tuple[Any, ...]:
    """Those of a tensor that holds a shape, axes or other settings."""
    if isinstance(x, Tensor) and dims.surely_at_most(MAX_SETTINGS + 1, x.size):
        raise InvalidArgument(f"{x.size} numbers stand where there should be a shape or a setting")
    return tuple(values.sizes(x))


def in_shape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x`, assuming that it has this shape."""
    for axis, size in enumerate(shape if len(shape) == x.ndim else ()):
        x = fitted(x, axis, size)
    if x.shape != tuple(shape):
        raise InvalidArgument(f"a tensor has the shape {x.shape}, and should have {tuple(shape)}")
    return x


def part(x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    for low, high in ((0, start), (0, count), (start + count, x.shape[axis])):
        assume_at_most(low, high)
    return Tensor(views.sliced(x._value, axis, start, count))


def reshaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """One size may be -1. As in TensorFlow, sizes of 0 are left out when that one is worked out."""
    sizes = list(shape)
    if sizes.count(-1) == 1:
        whole = dims.product(size for size in x.shape if size != 0 or 0 not in sizes)
        sizes[sizes.index(-1)] = whole // dims.product(size for size in sizes if size not in (0, -1))
    count = dims.product(sizes)
    return pt.reshape(x if count == x.size else fitted(pt.reshape(x, -1), 0, count), sizes)


def matched_by_label(tensors: Sequence[Tensor], labels: Sequence[Sequence[Hashable]]) -> list[Tensor]:
    """The tensors, with one name for the sizes of the axes that share a label and do not broadcast."""
    places: dict[Hashable, list[tuple[int, int]]] = {}
    for n, (x, names) in enumerate(zip(tensors, labels, strict=True)):
        for axis, (size, name) in enumerate(zip(x.shape, names, strict=True)):
            if size != 1:
                places.setdefault(name, []).append((n, axis))
    result = list(tensors)
    for group in places.values():
        size = simplest([tensors[n].shape[axis] for n, axis in group])
        for n, axis in group:
            result[n] = fitted(result[n], axis, size)
    return result
