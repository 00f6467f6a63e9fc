"""Operators that read or write at indices."""

from collections.abc import Sequence
from typing import Literal

import plait as pt
from plait.array.arguments import as_axis
from plait.array.creation import positions
from plait.array.indexing import as_index
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.errors import InvalidArgument
from plait.formats.onnx.operators.registry import Number, Raw, operator
from plait.formats.symbolic.sizes import fitted
from plait.formats.symbolic.values import Known, tensor
from plait.primitives import indexing

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


@operator("Gather")
def gather(x: Tensor, indices: Raw, *, axis: int) -> Tensor:
    axis = as_axis(axis, x.ndim)
    if isinstance(indices, Known) and not indices.shape and not indices.is_symbolic:  # a view, with nothing to check
        return x[(slice(None),) * axis + (indices.array.item(),)]
    return pt.take(x, tensor(indices), axis=axis)


def _along(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """A full index for each element of `indices`, which replaces its own position along one axis."""
    if indices.ndim != x.ndim:
        raise InvalidArgument("the indices must have as many axes as the data")
    axis = as_axis(axis, x.ndim)
    return [as_index(indices) if n == axis else positions(indices.shape, n) for n in range(x.ndim)]


def _tuples(indices: Tensor) -> list[Tensor]:
    if indices.shape[-1] > 64:
        raise InvalidArgument(f"an index cannot have {indices.shape[-1]} parts")
    return list(pt.unstack(as_index(indices), axis=-1))


def _picked(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    return Tensor(indexing.gather(x._value, *[place._value for place in places], axis=0))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return _picked(x, _along(x, indices, axis))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return _picked(x, [*[positions(indices.shape[:-1], n) for n in range(batch_dims)], *_tuples(indices)])


def _scattered(x: Tensor, places: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    for axis, size in enumerate((*places[0].shape, *x.shape[len(places) :])):
        updates = fitted(updates, axis, size)
    if reduction in ("none", "add"):
        mode = "set" if reduction == "none" else "add"
        return Tensor(indexing.scatter(x._value, updates._value, *[p._value for p in places], axis=0, mode=mode))
    if reduction == "mean":
        wide = pt.float64 if x.dtype.kind == "float" else pt.uint64 if x.dtype.kind == "uint" else pt.int64
        total = _scattered(x.astype(wide), places, updates.astype(wide), "add")
        count = _scattered(pt.ones_like(total), places, pt.ones_like(updates, dtype=wide), "add")
        return (total / count if wide is pt.float64 else total // count).astype(x.dtype)
    combine = {"mul": pt.multiply, "max": pt.maximum, "min": pt.minimum}[reduction]

    def step(result: Tensor, item: tuple[list[Tensor], Tensor]) -> tuple[Tensor, None]:
        return _scattered(result, item[0], combine(_picked(result, item[0]), item[1]), "none"), None

    trips = dims.product(places[0].shape)
    items = [place.reshape(trips) for place in places], updates.reshape(trips, *x.shape[len(places) :])
    return pt.scan(step, x, items)[0]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    return _scattered(x, _along(x, indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    if places := _tuples(indices):
        return _scattered(x, places, updates, reduction)
    return _scattered(x[None], [pt.zeros(indices.shape[:-1], dtype=pt.int64)], updates, reduction)[0]


@operator("TensorScatter")
def update_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: Literal["linear", "circular"]
) -> Tensor:
    axis = as_axis(axis, cache.ndim)
    places = [positions(update.shape[: axis + 1], n) for n in range(axis + 1)]
    if starts is not None:
        places[axis] = places[axis] + starts.reshape(*starts.shape, *[1] * axis)
    if mode == "circular":
        places[axis] = places[axis] % cache.shape[axis]
    return _scattered(cache, places, update, "none")


@operator("OneHot")
def one_hot(indices: Tensor, depth: Number, values: Tensor, *, axis: int, version: int) -> Tensor:
    chosen = pt.expand_dims(indices.astype(pt.int64), axis := as_axis(axis, indices.ndim + 1))
    chosen = pt.where(chosen < 0, chosen + int(depth), chosen) if version >= 11 else chosen
    classes = pt.arange(int(depth)).reshape(int(depth), *[1] * (indices.ndim - axis))
    return pt.where(chosen == classes, values[1], values[0])


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    diagonal = positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)
    limit = 0 if k is None else k.reshape(())
    return pt.where(diagonal >= limit if upper else diagonal <= limit, x, pt.zeros_like(x))


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1], time_axis: Literal[0, 1]) -> Tensor:
    time, batch = positions(x.shape[:2], time_axis), positions(x.shape[:2], batch_axis)
    length = pt.expand_dims(fitted(as_index(lengths), 0, x.shape[batch_axis]), time_axis)
    time = pt.where(time < length, length - 1 - time, time)
    return _picked(x, (batch, time) if time_axis else (time, batch))
