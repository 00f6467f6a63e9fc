"""Operators whose results' shapes depend on values. A model with one runs op by op."""

from typing import Literal

import numpy as np

import plait as pt
from plait.array.arguments import as_axis
from plait.array.convert import host_values
from plait.array.tensor import Tensor
from plait.formats.onnx.operators.registry import Number, operator


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return pt.stack(pt.nonzero(x)) if x.ndim else pt.zeros((0, pt.nonzero(x[None])[0].size), dtype=pt.int64)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return pt.take(x, pt.nonzero(condition)[0], axis=axis)


@operator("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> tuple[Tensor, ...]:
    axis = None if axis is None else as_axis(axis, x.ndim)
    ranks = pt.unique_inverse(x).inverse_indices.numpy()  # which NumPy can compare by rows, whatever the dtype
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    first, inverse, counts = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return pt.take(x, pt.asarray(first), axis=axis), *[
        pt.asarray(each, dtype=pt.int64) for each in (first, inverse, counts)
    ]


@operator("NonMaxSuppression")
def suppress_overlaps(
    boxes: Tensor,
    scores: Tensor,
    most: Number = None,
    overlap: Number = None,
    threshold: Number = None,
    *,
    center_point_box: Literal[0, 1],
) -> Tensor:
    corners, ratings = (host_values(x, "NonMaxSuppression") for x in (boxes, scores))
    a, b = corners[..., :2], corners[..., 2:]
    lows, highs = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    chosen = []
    for batch, kind in np.ndindex(ratings.shape[:2]):
        low, high, rating = lows[batch], highs[batch], ratings[batch, kind]
        left = np.argsort(-rating, kind="stable")
        left = left if threshold is None else left[rating[left] > threshold]
        for _ in range(min(most or 0, len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            chosen.append((batch, kind, best))
            with np.errstate(all="ignore"):
                shared = (np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])).clip(0).prod(-1)
                union = (high[left] - low[left]).prod(-1) + (high[best] - low[best]).prod() - shared
                left = left[~(shared / union > (overlap or 0))]
    return pt.asarray(np.array(chosen, np.int64).reshape(-1, 3))
