"""Operators that read an image between its elements."""

import functools
import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import plait as pt
from plait.array.arguments import as_axes
from plait.array.creation import positions
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.base.dims import Dim
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.formats.onnx.operators.registry import Numbers, Sizes, operator
from plait.formats.onnx.operators.windows import channels_first, channels_last
from plait.formats.symbolic.values import untraced

Transform = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: pt.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: pt.floor(x + 0.5),
    "floor": pt.floor,
    "ceil": pt.ceil,
}


def _weight(distance: Tensor, mode: str, a: float = -0.75) -> Tensor:
    d = pt.abs(distance)
    if mode == "linear":
        return pt.maximum(1 - d, 0)
    return pt.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, pt.where(d < 2, ((d - 5) * d + 8) * d * a - 4 * a, 0))


@dataclass
class _Axis:
    """`scale` is None where it is just the ratio of the sizes."""

    old: Dim
    new: Dim
    scale: float | None
    region: tuple[float, float]

    def sources(self, transform: str, dtype: DType) -> Tensor:
        """Where each new element lies among the old."""
        old, new = (pt.full((), size, dtype=dtype) for size in (self.old, self.new))
        x, (start, end), scale = pt.arange(self.new).astype(dtype), self.region, self.scale or new / old
        match transform:
            case "asymmetric":
                return x / scale
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / scale
            case "align_corners":
                return x * (old - 1) / pt.maximum(new - 1, 1)
            case "tf_crop_and_resize":
                along = x * (end - start) * (old - 1) / (new - 1)
                return start * (old - 1) + pt.where(new > 1, along, (end - start) * (old - 1) / 2)
            case "pytorch_half_pixel":
                return pt.where(new > 1, (x + 0.5) / scale - 0.5, 0)
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (scale * old)) + (x + 0.5) / scale - 0.5
        return (x + 0.5) / scale - 0.5


def _targets(old: list[Any], scales: list[float], sizes: list[Any], policy: str) -> list[tuple[Dim, float | None]]:
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(old) or not all(scale > 0 for scale in scales or ()):
        raise InvalidArgument(f"it needs either a positive scale or a size for each of {len(old)} axes")
    if scales:
        pairs = zip(old, scales, strict=True)
        return [(n * int(s) if s.is_integer() else int(np.float32(int(n)) * np.float32(s)), s) for n, s in pairs]
    if policy == "stretch":
        return [(size, None) for size in sizes]
    scale = (min if policy == "not_larger" else max)(int(new) / int(n) for new, n in zip(sizes, old, strict=True))
    return [(int(scale * n + 0.5), scale) for n in old]


@operator("Resize")
def resize(
    x: Tensor,
    roi: Numbers = None,
    scales: Numbers = None,
    sizes: Sizes = None,
    *,
    version: int,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Transform = "asymmetric",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: list[int] | None = None,
) -> Tensor:
    roi, scales = (None, roi) if version < 11 else (roi, scales)
    chosen, transform, dtype = as_axes(axes, x.ndim), coordinate_transformation_mode, x.dtype
    crops = transform == "tf_crop_and_resize"
    regions = zip(roi[: len(chosen)], roi[len(chosen) :], strict=True) if crops else [(0.0, 1.0)] * len(chosen)
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    x, outside = x if mode == "nearest" else x.astype(dtypes.promote(dtype, pt.float32)), []
    for axis, (new, scale), region in zip(chosen, targets, regions, strict=True):
        old, column = x.shape[axis], (-1, *[1] * (x.ndim - axis - 1))
        if new == old and scale in (None, 1) and region == (0, 1):
            continue
        with untraced() if isinstance(old, int) and isinstance(new, int) else nullcontext():
            # A float32 scale such as 0.6 leaves a whole position whole only if the division is rounded likewise.
            is_rough = mode == "nearest" and max(dims.estimate(old), dims.estimate(new)) < 1 << 22
            sources = _Axis(old, new, scale, region).sources(transform, pt.float32 if is_rough else pt.float64)
            outside += [((sources < 0) | (sources > old - 1)).reshape(column)] if crops else []
            if mode == "nearest":
                rounding = _ROUNDINGS["ceil" if version < 11 and scale and scale < 1 else nearest_mode]
                taps: list[tuple[Tensor, Any]] = [(rounding(sources), None)]
            else:
                narrowing = min(1.0, scale or int(new) / int(old)) if antialias else 1.0
                reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
                places = pt.floor(sources) + pt.arange(1 - reach, 1 + reach)[:, None]
                weights = _weight((places - sources) * narrowing, mode, cubic_coeff_a)
                weights = pt.where((places < 0) | (places > old - 1), 0, weights) if exclude_outside else weights
                weights = (weights / pt.sum(weights, 0)).astype(x.dtype)
                taps = [(place, weight.reshape(column)) for place, weight in zip(places, weights, strict=True)]
            taps = [(pt.clip(place.astype(pt.int64), 0, old - 1), weight) for place, weight in taps]
        parts = [pt.take(x, at, axis=axis) if w is None else pt.take(x, at, axis=axis) * w for at, w in taps]
        x = functools.reduce(pt.add, parts)
    for mask in outside:
        x = pt.where(mask, pt.asarray(extrapolation_value).astype(x.dtype), x)
    return (pt.round(x) if dtype.kind in dtypes.INTEGER else x).astype(dtype)


@operator("Upsample")
def upsample(x: Tensor, scales: Numbers, *, mode: Literal["nearest", "linear"]) -> Tensor:
    return resize(x, scales, version=10, mode=mode)


def _reflected(x: Tensor, low: Any, span: Any) -> Tensor:
    folded = pt.abs(x - low) % (2 * span)
    return pt.where(span == 0, 0, pt.minimum(folded, 2 * span - folded)) + low


@operator("GridSample")
def sample_grid(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Tensor:
    image, kind = channels_last(x), mode.removeprefix("bi")
    steps = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[kind]
    taps = []
    for size, place in zip(x.shape[2:], pt.unstack(grid.astype(grid.dtype.widened), axis=-1)[::-1], strict=True):
        low, span = 0 if align_corners else -0.5, pt.full((), size - bool(align_corners), dtype=place.dtype)
        place = (place + 1) / 2 * span + low
        base, along = pt.round(place) if kind == "nearest" else pt.floor(place), []
        for at in (base + step for step in steps):
            weight = pt.ones_like(at) if kind == "nearest" else _weight(at - place, kind)
            weight = pt.where((at < 0) | (at > size - 1), 0, weight) if padding_mode == "zeros" else weight
            at = _reflected(at, low, span) if padding_mode == "reflection" else at
            along.append((pt.clip(at.astype(pt.int64), 0, size - 1), weight))
        taps.append(along)
    batch, parts = positions(grid.shape[:-1], 0), []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        weight = functools.reduce(pt.multiply, weights)[..., None]
        parts.append(pt.where(weight == 0, 0, image[batch, *places]) * (1 if kind == "nearest" else weight))
    return channels_first(functools.reduce(pt.add, parts)).astype(x.dtype)
