"""Functions that rearrange, split and join tensors."""

from collections.abc import Sequence
from typing import Any

from plait.array.arguments import as_axes, as_axis, as_int, as_shape, located
from plait.array.composite import composite, unary
from plait.array.convert import Operand, as_tensor, asarray
from plait.array.promotion import broadcast_shapes, result_type
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.errors import InvalidArgument
from plait.primitives import assembly, casts, views
from plait.primitives.families import replaced, require_matrices


def reshape(x: Operand, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    return asarray(_reshape(x, shape), copy=True) if copy else _reshape(x, shape)


@composite()
def _reshape(x: Tensor, shape: Any) -> Tensor:
    sizes = list(as_shape(shape))
    if sizes.count(-1) == 1:
        rest = dims.exact_quotient(x.size, dims.product(size for size in sizes if size != -1))
        if rest is None:
            raise InvalidArgument(f"{x.size} elements do not fill the shape {tuple(sizes)}")
        sizes[sizes.index(-1)] = rest
    return Tensor(views.reshaped(x._value, tuple(sizes)))


@composite()
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in the given order."""
    return Tensor(views.transposed(x._value, tuple(as_axis(axis, x.ndim) for axis in axes)))


@unary
def matrix_transpose(x: Tensor, /) -> Tensor:
    """`x` with its last two axes swapped."""
    require_matrices(x)
    return moveaxis(x, -1, -2)


@composite()
def moveaxis(x: Tensor, source: Any, destination: Any, /) -> Tensor:
    """`x` with some axes moved, and the others in their old order."""
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise InvalidArgument("there must be one destination for each source")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


@composite()
def expand_dims(x: Tensor, /, axis: Any = 0) -> Tensor:
    """`x` with new axes of size 1 at these places in the result."""
    rank = x.ndim + (len(axis) if isinstance(axis, tuple) else 1)
    axes, sizes = as_axes(axis, rank), iter(x.shape)
    return reshape(x, [1 if place in axes else next(sizes) for place in range(rank)])


@composite()
def squeeze(x: Tensor, /, axis: Any) -> Tensor:
    """`x` without these axes, which must have size 1."""
    axes = as_axes(axis, x.ndim)
    if any(x.shape[each] != 1 for each in axes):
        raise InvalidArgument(f"only axes of size 1 can be removed, and {axis} names another")
    return reshape(x, [size for each, size in enumerate(x.shape) if each not in axes])


@composite()
def broadcast_to(x: Tensor, /, shape: Any) -> Tensor:
    """`x` repeated to fill `shape`."""
    return Tensor(views.spread(x._value, as_shape(shape)))


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """The tensors, each repeated to the shape that they share."""
    return _broadcast_arrays(*map(as_tensor, arrays)) if arrays else ()


@composite(0)
def _broadcast_arrays(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = broadcast_shapes(*[x.shape for x in tensors])
    return tuple(broadcast_to(x, shape) for x in tensors)


@composite()
def flip(x: Tensor, /, *, axis: Any = None) -> Tensor:
    """`x` reversed along these axes, or all."""
    value = x._value
    for each in as_axes(axis, x.ndim):
        value = views.flipped(value, each)
    return Tensor(value)


def _tensors(arrays: Sequence[Operand]) -> list[Tensor]:
    if not (tensors := [as_tensor(x) for x in arrays]):
        raise InvalidArgument("there must be at least one tensor to join")
    return tensors


@composite(0)
def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis that they have, or flattened and joined if that is None."""
    tensors = [reshape(x, -1) if axis is None else x for x in _tensors(arrays)]
    dtype = result_type(*tensors)
    values = [casts.as_dtype(x._value, dtype) for x in tensors]
    return Tensor(assembly.concat(*values, axis=as_axis(axis or 0, tensors[0].ndim)))


@composite(0)
def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Tensor:
    """Tensors of one shape joined along a new axis."""
    tensors = _tensors(arrays)
    if len(shapes := list(dict.fromkeys(x.shape for x in tensors))) > 1:
        raise InvalidArgument(f"the shapes must be equal, not {shapes[0]} and {shapes[1]}")
    return concat([expand_dims(x, axis) for x in tensors], axis=axis)


@composite()
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along an axis."""
    axis = as_axis(axis, x.ndim)
    return tuple(squeeze(Tensor(views.sliced(x._value, axis, n, 1)), axis) for n in range(x.shape[axis]))


@composite()
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix: above the main one if `offset` is positive."""
    require_matrices(x)
    return Tensor(views.diagonal(x._value, as_int(offset, "the offset")))


@located
def meshgrid(*arrays: Operand, indexing: str = "xy") -> tuple[Tensor, ...]:
    """A grid for each vector. With "xy" the first two axes are swapped, as for a plot; with "ij" they are not."""
    if indexing not in ("xy", "ij"):
        raise InvalidArgument(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    return _meshgrid(int(indexing == "xy"), *map(as_tensor, arrays)) if arrays else ()


@composite(0)
def _meshgrid(swaps: int, *arrays: Tensor) -> tuple[Tensor, ...]:
    axes = list(range(len(arrays)))
    if swaps:
        axes[:2] = axes[:2][::-1]
    pairs = zip(arrays, axes, strict=True)
    return broadcast_arrays(*[reshape(x, replaced((1,) * len(axes), axis, x.size)) for x, axis in pairs])
