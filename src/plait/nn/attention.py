"""Scaled dot-product attention."""

import math

import plait as pt
from plait.array.composite import composite
from plait.array.convert import inexact
from plait.array.creation import positions
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument

_BLOCK, _MAX_BLOCKS = 192, 8  # smaller or more blocks cost more to compile than they save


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
    queries, keys = q.shape[-2], k.shape[-2]
    if not (causal and isinstance(queries, int) and isinstance(keys, int) and keys >= queries >= 2 * _BLOCK):
        return _attend(q, k, v, causal, mask, scale)
    # A block of queries needs only the keys up to its last, which skips nearly half of the work.
    size = max(_BLOCK, -(-queries // (_MAX_BLOCKS * 64)) * 64)
    if mask is not None:
        mask = pt.broadcast_to(mask, pt.broadcast_shapes(mask.shape, (queries, keys)))
    blocks = []
    for start in range(0, queries, size):
        rows, seen = slice(start, start + size), slice(min(start + size, queries) + keys - queries)
        part = None if mask is None else mask[..., rows, seen]
        blocks.append(_attend(q[..., rows, :], k[..., seen, :], v[..., seen, :], causal, part, scale))
    return pt.concat(blocks, axis=-2)


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    dtype = inexact(pt.result_type(q, k, v))
    q = pt.astype(q, pt.float32 if dtype is pt.float16 else dtype)  # unscaled scores could overflow float16
    scores = pt.astype(q @ k.mT, dtype.widened)
    scores = scores * (1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale)
    if mask is not None:
        scores = pt.where(mask, scores, -math.inf) if mask.dtype is pt.bool else scores + mask
    queries, keys = scores.shape[-2:]
    if causal:
        query, key = (pt.astype(positions((queries, keys), axis, q), pt.int32) for axis in (0, 1))
        scores = pt.where(key <= query + (keys - queries), scores, -math.inf)
    top = pt.stop_gradient(pt.max(scores, -1, keepdims=True)) if keys != 0 else pt.sum(scores, -1, keepdims=True)
    weights = pt.exp(scores - pt.where(top == -math.inf, 0, top))
    total = pt.sum(weights, -1, keepdims=True)
    factor = pt.where(total == 0, 0, 1 / total)
    if dtype.is_half:  # the unscaled sum of values could overflow
        return pt.astype(weights * factor, dtype) @ v
    return (weights @ v) * factor
