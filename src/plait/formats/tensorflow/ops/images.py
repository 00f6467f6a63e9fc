"""Resizing, and moving blocks of pixels to other axes."""

import math
from typing import Literal

import plait as pt
from plait.array.tensor import Tensor
from plait.base.dims import Dim
from plait.formats.tensorflow.ops.registry import Sizes, op
from plait.formats.tensorflow.ops.sizes import part, reshaped
from plait.formats.tensorflow.ops.windows import Layout


def _places(old: Dim, new: Dim, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    """Where each new pixel lies among the old ones, in float32 as TensorFlow has it."""
    before, after = (pt.asarray(size, dtype=pt.float32) for size in (old, new))
    scale = pt.where(after > 1, (before - 1) / (after - 1), before / after) if align_corners else before / after
    return (pt.arange(new, dtype=pt.float32) + 0.5 * half_pixel_centers) * scale


def _pixels(x: Tensor, places: Tensor, axis: int) -> Tensor:
    return pt.take(x, pt.clip(pt.astype(places, pt.int64), 0, x.shape[axis] - 1), axis=axis)


@op("ResizeNearestNeighbor")
def resize_nearest(x: Tensor, size: Sizes, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Tensor:
    for axis, new in zip((1, 2), size, strict=True):
        places = _places(x.shape[axis], new, align_corners, half_pixel_centers)
        x = _pixels(x, pt.floor(places) + (places % 1 >= 0.5) if align_corners else places, axis)
    return x


@op("ResizeBilinear")
def resize_bilinear(x: Tensor, size: Sizes, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Tensor:
    x = pt.astype(x, pt.float32)
    for axis, new in zip((2, 1), size[::-1], strict=True):
        places = _places(x.shape[axis], new, align_corners, half_pixel_centers) - 0.5 * half_pixel_centers
        low, high = (_pixels(x, rounded(places), axis) for rounded in (pt.floor, pt.ceil))
        x = low + (high - low) * pt.reshape(places - pt.floor(places), (new, *[1] * (3 - axis)))
    return x


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Tensor:
    layout = Layout(data_format)
    batch, height, width, channels = (x := layout.inward(x)).shape
    rows, columns = height // block_size, width // block_size
    blocks = pt.moveaxis(reshaped(x, (batch, rows, block_size, columns, block_size, channels)), 2, 3)
    return layout.outward(pt.reshape(blocks, (batch, rows, columns, block_size**2 * channels)))


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Tensor:
    layout = Layout(data_format)
    batch, rows, columns, depth = (x := layout.inward(x)).shape
    channels = depth // block_size**2
    blocks = pt.moveaxis(pt.reshape(x, (batch, rows, columns, block_size, block_size, channels)), 3, 2)
    return layout.outward(pt.reshape(blocks, (batch, rows * block_size, columns * block_size, channels)))


@op("SpaceToBatchND")
def space_to_batch(x: Tensor, block: Sizes, paddings: Sizes) -> Tensor:
    rank, rest = len(block), x.shape[1 + len(block) :]
    x = pt.pad(x, [(0, 0), *zip(paddings[::2], paddings[1::2], strict=True), *[(0, 0)] * len(rest)])
    counts = [size // step for size, step in zip(x.shape[1:], block, strict=False)]
    blocks = reshaped(x, (x.shape[0], *[n for pair in zip(counts, block, strict=True) for n in pair], *rest))
    blocks = pt.moveaxis(blocks, tuple(range(2, 2 * rank + 1, 2)), tuple(range(rank)))
    return pt.reshape(blocks, (math.prod(block) * x.shape[0], *counts, *rest))


@op("BatchToSpaceND")
def batch_to_space(x: Tensor, block: Sizes, crops: Sizes) -> Tensor:
    rank, batch = len(block), x.shape[0] // math.prod(block)
    sizes = [count * step for count, step in zip(x.shape[1:], block, strict=False)]
    blocks = reshaped(x, (*block, batch, *x.shape[1:]))
    blocks = pt.moveaxis(blocks, tuple(range(rank)), tuple(range(2, 2 * rank + 1, 2)))
    x = pt.reshape(blocks, (batch, *sizes, *x.shape[1 + rank :]))
    for axis, (size, before, after) in enumerate(zip(sizes, crops[::2], crops[1::2], strict=True), 1):
        x = part(x, axis, before, size - before - after)
    return x
