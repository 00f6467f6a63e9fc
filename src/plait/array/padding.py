"""Functions that extend a tensor with constants or with copies of its own elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plait.array.arguments import as_axis, as_shape, located
from plait.array.composite import composite
from plait.array.convert import Operand, as_tensor, asarray, host_values
from plait.array.creation import arange, full, zeros
from plait.array.elementwise import clip, minimum
from plait.array.indexing import take
from plait.array.manipulation import broadcast_to, concat, expand_dims, reshape
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.primitives import assembly, views
from plait.primitives.families import replaced

_SOURCES: dict[str, Callable[[Tensor, Dim], Tensor]] = {
    "edge": lambda i, size: clip(i, 0, size - 1),
    "wrap": lambda i, size: i % size,
    "reflect": lambda i, size: minimum(i % (2 * size - 2), -i % (2 * size - 2)),
    "symmetric": lambda i, size: minimum(i % (2 * size), ~i % (2 * size)),
}
"""For each mode, from a position that may lie outside an axis to the one that it copies."""


def pad(x: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Operand = None) -> Tensor:
    """`x` with elements added before and after each axis, as by `numpy.pad`.

    `pad_width` is one number, one `(before, after)` pair, or a pair for each axis. `mode` is "constant" (zeros, or
    the scalar `constant_values`), "edge", "reflect", "symmetric" or "wrap".
    """
    is_data = isinstance(pad_width, Tensor | np.ndarray)
    return _pad(x, host_values(as_tensor(pad_width), "pad").tolist() if is_data else pad_width, mode, constant_values)


def _pairs(widths: Any, ndim: int) -> list[tuple[Dim, Dim]]:
    is_nested = isinstance(widths, tuple) and all(isinstance(each, tuple) for each in widths)
    pairs = [as_shape(each) for each in (widths if is_nested else [widths])]
    if len(pairs) not in (1, ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise InvalidArgument(f"the widths must be a number, a pair, or {ndim} pairs, not {widths}")
    if any(dims.surely_at_most(width, -1) for pair in pairs for width in pair):
        raise InvalidArgument(f"the widths must not be negative, as in {widths}; slice to remove elements")
    return [(pair[0], pair[-1]) for pair in pairs] * (ndim if len(pairs) == 1 else 1)


@composite()
def _pad(x: Tensor, widths: Any, mode: str, fill: Operand) -> Tensor:
    pairs = _pairs(widths, x.ndim)
    if mode == "constant":
        shape = tuple(size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True))
        if fill is not None and as_tensor(fill).ndim:
            raise InvalidArgument("constant_values must be a scalar")
        base = zeros(shape, dtype=x.dtype) if fill is None else full(shape, fill, dtype=x.dtype)
        starts = tuple(before for before, _ in pairs)
        return Tensor(assembly.place(base._value, x._value, starts=starts, steps=(1,) * x.ndim))
    if mode not in _SOURCES:
        raise InvalidArgument(f"the mode must be 'constant' or one of {list(_SOURCES)}, not {mode!r}")
    if fill is not None:
        raise InvalidArgument(f"the mode {mode!r} takes no constant_values")
    for axis, (size, (before, after)) in enumerate(zip(x.shape, pairs, strict=True)):
        if (before, after) != (0, 0):
            if size == 0:
                raise InvalidArgument(f"axis {axis} is empty, so it has no elements to copy")
            bounds = (-before, 0), (size, size + after)
            head, tail = (take(x, _SOURCES[mode](arange(*ends), size), axis=axis) for ends in bounds)
            x = concat([head, x, tail], axis=axis)
    return x


@composite()
def tile(x: Tensor, repetitions: Any, /) -> Tensor:
    """`x` laid end to end along each axis, that many times."""
    counts = as_shape(repetitions)
    rank = max(len(counts), x.ndim)
    result = reshape(x, (1,) * (rank - x.ndim) + x.shape)
    for axis, count in enumerate(counts, rank - len(counts)):
        result = _repeated(result, axis, count, axis)
    return result


def _repeated(x: Tensor, axis: int, count: Dim, place: int) -> Tensor:
    """An axis made `count` times as long, by a new axis at `place` that is merged with it."""
    copies = broadcast_to(expand_dims(x, place), (*x.shape[:place], count, *x.shape[place:]))
    return reshape(copies, replaced(x.shape, axis, x.shape[axis] * count))


@located
def repeat(x: Operand, repeats: Any, /, *, axis: int | None = None) -> Tensor:
    """Each slice along an axis, or each element, that many times. Counts that are data cannot be traced."""
    if isinstance(repeats, int | np.integer | dims.Poly):
        return _repeat(x, repeats, axis)
    x = as_tensor(x)
    counts = host_values(repeats, "repeat") if isinstance(repeats, Tensor) else np.asarray(repeats)
    length = x.size if axis is None else x.shape[as_axis(axis, x.ndim)]
    if counts.dtype.kind not in "iu" or counts.shape not in ((), (1,), (length,)) or (counts < 0).any():
        raise InvalidArgument(f"there must be one count, or {length}, and none negative or fractional")
    return take(x, asarray(np.arange(length).repeat(counts.astype(np.int64)), device=x.device), axis=axis)


@composite()
def _repeat(x: Tensor, count: Any, axis: int | None) -> Tensor:
    x = reshape(x, -1) if axis is None else x
    axis = as_axis(axis or 0, x.ndim)
    return _repeated(x, axis, as_shape(count)[0], axis + 1)


@composite()
def roll(x: Tensor, /, shift: Any, *, axis: Any = None) -> Tensor:
    """`x` moved along these axes, or along its flattened self, with what falls off one end entering at the other."""
    if axis is None:
        return reshape(roll(reshape(x, -1), dims.total(as_shape(shift)), axis=0), x.shape)
    shifts, axes = as_shape(shift), [as_axis(each, x.ndim) for each in as_shape(axis)]
    if len(shifts) not in (1, len(axes)):
        raise InvalidArgument("there must be one shift, or one for each axis")
    value = x._value
    for each, steps in zip(axes, shifts * len(axes), strict=False):
        size, is_forward = x.shape[each], not dims.surely_at_most(steps, 0) and steps >= 0
        # A named size divides nothing negative, and may be 0, which leaves the whole shift as the remainder.
        if size != 0 and (moved := dims.least((steps if is_forward else -steps) % size, size)) != 0:
            tail = moved if is_forward else size - moved
            parts = views.sliced(value, each, size - tail, tail), views.sliced(value, each, 0, size - tail)
            value = assembly.concat(*parts, axis=each)
    return Tensor(value)
