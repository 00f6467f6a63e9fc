"""The primitives that move, reduce or check elements. Each rule takes the node, and a wire for each of its inputs."""

import math
from collections.abc import Callable, Sequence

from plait.base import dims, dtypes
from plait.base.dims import Dim, Shape
from plait.core.graph import Node
from plait.formats.onnx.export.builder import Builder, Wire
from plait.primitives.views import Windows, inverse_order, window_count

Rule = Callable[..., Wire | None]

_BEFORE_THE_START = -(1 << 63)


def _transposed(b: Builder, x: Wire, order: Sequence[int]) -> Wire:
    return x if list(order) == sorted(order) else b("Transpose", x, perm=list(order))


def _numbered(b: Builder, shape: Shape) -> Wire:
    """Each element's position in row-major order."""
    return b.reshape(b("Range", 0, dims.product(shape), 1), shape)


def _iota(b: Builder, node: Node, shape: Shape, axis: int) -> Wire:
    line = _numbered(b, (shape[axis], *[1] * (len(shape) - axis - 1)))
    return b.expand(line, shape) if len(shape) > 1 else line


def sliced(b: Builder, x: Wire, whole: Shape, starts: Shape, steps: Sequence[int], shape: Shape) -> Wire:
    for axis, (size, start, step, count) in enumerate(zip(whole, starts, steps, shape, strict=True)):
        if (start, step, count) != (0, 1, size):
            if step < 0:  # an end of -1 would count from the other side
                x, start = b("Slice", x, [-1], [_BEFORE_THE_START], [axis], [-1]), size - 1 - start
            x = b("Slice", x, [start], [start + abs(step) * count], [axis], [abs(step)])
    return x


def _windowed(b: Builder, x: Wire, whole: Shape, axis: int, windows: Windows) -> Wire:
    for n, (size, step, gap) in reversed(list(enumerate(windows))):
        count = window_count(whole[axis + n], size, step, gap)
        firsts = b("Mul", _numbered(b, (count, 1)), step)
        x = b("Gather", x, b("Add", firsts, list(range(0, size * gap, gap))), axis=axis + n)
    end = axis + 2 * len(windows)
    rank = len(whole) + len(windows)
    return _transposed(b, x, (*range(axis), *range(axis, end, 2), *range(axis + 1, end, 2), *range(end, rank)))


def _written(b: Builder, x: Wire, shape: Shape, places: Wire, updates: Wire, count: Dim, mode: str) -> Wire:
    """`x` with updates at row-major positions. ONNX Runtime's ScatterND would race where a position repeats."""
    flat = b.reshape(x, [dims.product(shape)]), b.reshape(places, [count]), b.reshape(updates, [count])
    return b.reshape(b("ScatterElements", *flat, reduction="add" if mode == "add" else "none"), shape)


def _place(b: Builder, node: Node, x: Wire, part: Wire, starts: Shape, steps: tuple[int, ...]) -> Wire:
    whole, region = (value.spec for value in node.inputs)
    places = sliced(b, _numbered(b, whole.shape), whole.shape, starts, steps, region.shape)
    return _written(b, x, whole.shape, places, part, region.size, "set")


def pad(b: Builder, node: Node, fill: Wire, part: Wire) -> Wire:
    """A `place` of a block into a constant."""
    whole, region, starts = node.inputs[0].shape, node.inputs[1].shape, node.attrs["starts"]
    afters = [size - start - count for size, start, count in zip(whole, starts, region, strict=True)]
    return b("Pad", part, [*starts, *afters], fill)


def _fold(b: Builder, node: Node, x: Wire, axis: int, windows: Windows, shape: Shape) -> Wire:
    places = _windowed(b, _numbered(b, shape), shape, axis, windows)
    return _written(b, b.expand(b.number(0, x.dtype), shape), shape, places, x, node.inputs[0].spec.size, "add")


def _gathered(b: Builder, x: Wire, rank: int, indices: Sequence[Wire], index_rank: int, axis: int) -> Wire:
    if len(indices) == 1:
        return b("Gather", x, indices[0], axis=axis)

    def to_the_front(count: int, total: int) -> tuple[int, ...]:
        return (*range(axis, axis + count), *range(axis), *range(axis + count, total))

    tuples = b("Concat", *[b("Unsqueeze", index, [index_rank]) for index in indices], axis=index_rank)
    picked = b("GatherND", _transposed(b, x, to_the_front(len(indices), rank)), tuples)
    return _transposed(b, picked, inverse_order(to_the_front(index_rank, rank - len(indices) + index_rank)))


def _gather(b: Builder, node: Node, x: Wire, *at: Wire, axis: int) -> Wire:
    return _gathered(b, x, node.inputs[0].ndim, at, node.inputs[1].ndim, axis)


def _scatter(b: Builder, node: Node, x: Wire, updates: Wire, *indices: Wire, axis: int, mode: str) -> Wire:
    whole, part, index = (value.spec for value in node.inputs[:3])
    places = _gathered(b, _numbered(b, whole.shape), whole.ndim, indices, index.ndim, axis)
    return _written(b, x, whole.shape, places, updates, part.size, mode)


def _count(b: Builder, flags: Wire, axes: Sequence[int] | None = None) -> Wire:
    given = () if axes is None else (list(axes),)
    return b("ReduceSum", b.cast(flags, dtypes.int64), *given, keepdims=0)


def _reducing(kind: str) -> Rule:
    def rule(b: Builder, node: Node, x: Wire, axes: tuple[int, ...]) -> Wire:
        if not axes:
            return x
        if x.dtype is dtypes.bool_:
            return b("Greater", _count(b, x, axes), 0) if kind == "Max" else b("Equal", _count(b, b("Not", x), axes), 0)
        if x.dtype.kind != "float" and kind == "Sum":  # ONNX Runtime's ReduceSum adds integers as floats
            whole, kept = node.inputs[0].shape, node.outputs[0].spec
            order, count = (
                (*[n for n in range(len(whole)) if n not in axes], *axes),
                dims.product(whole[n] for n in axes),
            )
            ones = b.expand(b.number(1, x.dtype), [count, 1])
            return b.reshape(b("MatMul", b.reshape(_transposed(b, x, order), [kept.size, count]), ones), kept.shape)
        result = b(f"Reduce{kind}", x, list(axes), keepdims=0)
        if x.dtype.kind == "float" and kind in ("Max", "Min"):  # which may overlook a NaN
            return b.where(b("Greater", _count(b, b("IsNaN", x), axes), 0), math.nan, result)
        return result

    return rule


def _argsort(b: Builder, node: Node, x: Wire, count: Dim, descending: bool) -> Wire:
    def order_of(keys: Wire, wanted: Dim) -> Wire:
        return b.several("TopK", [keys, [wanted]], [keys.dtype, dtypes.int64], largest=int(descending))[1]

    if count == 0:  # which TopK refuses
        return b.expand(b.number(0, dtypes.int64), node.outputs[0].shape)
    if x.dtype.kind != "float":
        return order_of(b.cast(x, dtypes.int64), count)
    # NaN is above infinity, so a second stable pass tells the two apart.
    first = order_of(b.where(is_nan := b("IsNaN", x), math.inf, x), node.inputs[0].shape[-1])
    second = order_of(b("GatherElements", b.cast(is_nan, dtypes.int32), first, axis=-1), count)
    return b("GatherElements", first, second, axis=-1)


def _check(b: Builder, node: Node, ok: Wire, message: str) -> None:
    """ONNX has no assertion, but an index out of range is an error, which names the node."""
    b("Gather", [0], _count(b, b("Not", ok)), name=b.fresh(dtypes.int64, f"check: {message}").name)


def _check_range(b: Builder, node: Node, indices: Wire, size: Dim) -> None:
    _check(b, node, b("And", b("GreaterOrEqual", indices, 0), b("Less", indices, size)), "an index is out of range")


RULES: dict[str, Rule] = {
    "iota": _iota,
    "reshape": lambda b, node, x, shape: b.reshape(x, shape),
    "transpose": lambda b, node, x, axes: _transposed(b, x, axes),
    "slice": lambda b, node, x, **region: sliced(b, x, node.inputs[0].shape, **region),
    "window": lambda b, node, x, **layout: _windowed(b, x, node.inputs[0].shape, **layout),
    "fold": _fold,
    "concat": lambda b, node, *parts, axis: b("Concat", *parts, axis=axis),
    "place": _place,
    "gather": _gather,
    "gather_ranked": _gather,
    "scatter": _scatter,
    "dot": lambda b, node, x, y: b("MatMul", x, y),
    **{f"reduce_{kind.lower()}": _reducing(kind) for kind in ("Sum", "Prod", "Max", "Min")},
    "cumulative_sum": lambda b, node, x, axis: b("CumSum", x, b.number(axis, dtypes.int64)),
    "argsort": _argsort,
    "sort": lambda b, node, x: b("GatherElements", x, _argsort(b, node, x, node.inputs[0].shape[-1], False), axis=-1),
    "check": _check,
    "check_range": _check_range,
}
