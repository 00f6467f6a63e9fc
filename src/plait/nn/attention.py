"""Scaled dot-product attention."""

import math

import plait as pt
from plait.array.composite import composite
from plait.array.creation import positions
from plait.array.promotion import inexact
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument


@composite(3)
def attention(
    q: Tensor, k: Tensor, v: Tensor, /, causal: bool = False, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v`, for tensors of shape (batch, heads, time, width).

    With `causal`, the last query sees every key and each earlier one a key fewer. A bool `mask` is true where a
    query may see a key; a float one is added to the scores. A query that sees no key gives zeros. The default
    `scale` is one over the square root of the width.
    """
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise InvalidArgument("queries and keys must have one width, and keys and values one length")
    mask = None if mask is None else pt.asarray(mask)
    if mask is not None and mask.dtype.kind not in ("bool", "float"):
        raise InvalidArgument(f"a mask must be bool or float, not {mask.dtype}")
    dtype = inexact(pt.result_type(q, k, v))
    q = pt.astype(q, pt.float32 if dtype is pt.float16 else dtype)  # unscaled scores could overflow float16
    scores = pt.astype(q @ k.mT, dtype.widened)
    scores = scores * (1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale)
    if mask is not None:
        scores = pt.where(mask, scores, -math.inf) if mask.dtype is pt.bool else scores + mask
    queries, keys = scores.shape[-2:]
    query, key = (pt.astype(positions((queries, keys), axis, q), pt.int32) for axis in (0, 1))

    def seen(x: Tensor) -> Tensor:
        return pt.where(key <= query + (keys - queries), x, -math.inf) if causal else x

    top = pt.max(seen(scores), -1, keepdims=True) if keys != 0 else pt.sum(scores, -1, keepdims=True)
    top = pt.stop_gradient(pt.where(top == -math.inf, 0, top))
    weights = pt.exp(seen(scores - top))  # masked last, so that they are plainly zero there and can be skipped
    total = pt.sum(weights, -1, keepdims=True)
    factor = pt.where(total == 0, 0, 1 / total)
    if dtype.is_half:  # the unscaled sum of values could overflow
        return pt.astype(weights * factor, dtype) @ v
    return (weights @ v) * factor
