"""Ops that pick or place elements by position."""

import itertools
from typing import Any, Literal

import plait as pt
from plait.array.arguments import as_axis
from plait.array.checks import check_indices
from plait.array.indexing import as_index
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.formats.symbolic.sizes import is_negative
from plait.formats.symbolic.values import Known, tensor
from plait.formats.tensorflow.ops.registry import Axis, Moved, Size, Sizes, op
from plait.formats.tensorflow.ops.sizes import elements, in_shape, part
from plait.primitives import indexing

Policy = Literal["", "DEFAULT", "ERROR"]


def _bound(bounds: Any, n: int) -> Dim:
    """In a form that shows whether it counts from the start or from the end."""
    bound = elements(bounds)[n]
    return dims.least(bound, -1) if is_negative(bound) else dims.greatest(bound, 0)


@op("StridedSlice")
def strided_slice(
    x: Moved,
    begin: Any,
    end: Any,
    strides: Sizes,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    def item(n: int, stride: Dim) -> Any:
        if ellipsis_mask >> n & 1:
            return ...
        if new_axis_mask >> n & 1:
            return None
        if shrink_axis_mask >> n & 1:
            return _bound(begin, n) if isinstance(begin, Known) else tensor(begin)[n]
        start = None if begin_mask >> n & 1 else _bound(begin, n)
        return slice(start, None if end_mask >> n & 1 else _bound(end, n), stride)

    return Tensor(x[tuple(itertools.starmap(item, enumerate(strides)))]._value)


@op("Slice")
def block(x: Moved, begin: Any, sizes: Sizes) -> Tensor:
    for axis, (length, count) in enumerate(zip(x.shape, sizes, strict=True)):
        if isinstance(begin, Known) or count == -1:
            start = elements(begin)[axis]
            x = part(x, axis, start, length - start if count == -1 else count)
        else:
            x = gather(x, tensor(begin)[axis] + pt.arange(count), axis)
    return x


@op("GatherV2")
def gather(x: Moved, indices: Tensor, axis: Axis, *, batch_dims: int = 0) -> Tensor:
    axis, shared = as_axis(axis, x.ndim), batch_dims + indices.ndim * (batch_dims < 0)
    if not 0 <= shared <= axis:
        raise InvalidArgument(f"{batch_dims} batch axes cannot come before axis {axis}")
    check_indices(indices, x.shape[axis])
    indices = in_shape(indices, (*x.shape[:shared], *indices.shape[shared:]))

    def take(x: Tensor, indices: Tensor) -> Tensor:
        return pt.take(x, indices, axis=axis - shared)

    for _ in range(shared):
        take = pt.vmap(take)
    return take(x, indices)


@op("Gather", "ResourceGather")
def gather_rows(x: Moved, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return gather(x, indices, batch_dims + indices.ndim * (batch_dims < 0), batch_dims=batch_dims)


def _coordinates(x: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
    coordinates = pt.unstack(as_index(indices), axis=-1)
    for axis, each in enumerate(coordinates):
        check_indices(each, x.shape[axis])
    return coordinates


@op("GatherNd", "ResourceGatherNd")
def gather_points(x: Tensor, indices: Tensor, *, bad_indices_policy: Policy = "") -> Tensor:
    shape = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
    return pt.broadcast_to(x[_coordinates(x, indices)], shape)


def _scattered(x: Tensor, indices: Tensor, updates: Tensor, mode: str) -> Tensor:
    updates = in_shape(updates, (*indices.shape[:-1], *x.shape[indices.shape[-1] :]))
    coordinates = [each._value for each in _coordinates(x, indices)]
    return Tensor(indexing.scatter(x._value, updates._value, *coordinates, axis=0, mode=mode))


@op("TensorScatterUpdate")
def scatter_set(x: Tensor, indices: Tensor, updates: Tensor, *, bad_indices_policy: Policy = "") -> Tensor:
    return _scattered(x, indices, updates, "set")


@op("TensorScatterAdd")
def scatter_add(x: Tensor, indices: Tensor, updates: Tensor, *, bad_indices_policy: Policy = "") -> Tensor:
    return _scattered(x, indices, updates, "add")


@op("ScatterNd")
def scatter(indices: Tensor, updates: Tensor, shape: Sizes, *, bad_indices_policy: Policy = "") -> Tensor:
    return _scattered(pt.zeros(shape, dtype=updates.dtype), indices, updates, "add")


@op("UnsortedSegmentSum")
def segment_sum(x: Tensor, segments: Tensor, count: Size) -> Tensor:
    """What has a negative segment is summed into a spare row, and dropped."""
    rows = pt.maximum(as_index(segments), -1)[..., None] + 1
    return part(scatter(rows, x, (count + 1, *x.shape[segments.ndim :])), 0, 1, count)


@op("Where")
def nonzero(x: Tensor) -> Tensor:
    return pt.stack(pt.nonzero(x), axis=1)


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int = 0) -> Tensor:
    x = pt.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    check_indices(lengths, x.shape[1] + 1)
    times, ends = pt.arange(x.shape[1]), lengths[:, None]
    reversed_ = gather(x, pt.where(times < ends, ends - 1 - times, times), 1, batch_dims=1)
    return pt.moveaxis(reversed_, (0, 1), (batch_dim, seq_dim))


@op("MatrixBandPart")
def band(x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    offsets = pt.arange(x.shape[-1]) - pt.arange(x.shape[-2])[:, None]
    return pt.where(((below < 0) | (-offsets <= below)) & ((above < 0) | (offsets <= above)), x, pt.zeros_like(x))
