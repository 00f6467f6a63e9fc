"""Limits on the size of gradients."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import plait as pt
from plait.array import ties, tree
from plait.array.composite import composite
from plait.array.convert import default_dtype
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.errors import InvalidArgument


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all the floats in a tree. The gradient of a tied weight counts once."""
    return _global_norm(_distinct(grads))


def clip_by_global_norm(grads: Any, max_norm: float | Tensor) -> Any:
    """The tree, scaled down if need be so that its `global_norm` is at most `max_norm`."""
    if not isinstance(max_norm, Tensor) and not max_norm > 0:
        raise InvalidArgument(f"max_norm must be positive, not {max_norm}").at("clip_by_global_norm")
    found = _floats(tree.leaves(grads))
    results = _clip_by_global_norm(found, _distinct(grads), pt.asarray(max_norm, dtype=pt.float64))
    clipped = dict(zip(map(id, found), results, strict=True))
    return tree.map(lambda leaf: clipped.get(id(leaf), leaf), grads)


def _floats(leaves: Iterable[Any]) -> list[Any]:
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)}
    return [x for x in arrays.values() if dtypes.as_dtype(x.dtype).kind in dtypes.INEXACT]


def _distinct(grads: Any) -> list[Any]:
    pairs = zip(tree.leaves(grads), ties.repeats(grads), strict=True)
    return _floats(leaf for leaf, is_repeat in pairs if not is_repeat)


def _precise_norm(grads: Sequence[Tensor]) -> Tensor:
    """In float64, since the exploding gradients that need clipping have squares too large for float32."""
    squares = [pt.sum(pt.square((abs(x) if x.dtype.kind == "complex" else x).astype(pt.float64))) for x in grads]
    return pt.sqrt(sum(squares, pt.zeros((), dtype=pt.float64)))


@composite(0)
def _global_norm(grads: Sequence[Tensor]) -> Tensor:
    is_double = any(x.dtype in (pt.float64, pt.complex128) for x in grads)
    return _precise_norm(grads).astype(pt.float64 if is_double else default_dtype("float"))


@composite(0)
def _clip_by_global_norm(grads: Sequence[Tensor], distinct: Sequence[Tensor], max_norm: Tensor) -> list[Tensor]:
    norm = _precise_norm(distinct)
    factor = pt.where(norm <= max_norm, 1, max_norm / norm)
    return [(x * factor.astype(x.dtype.widened)).astype(x.dtype) for x in grads]
