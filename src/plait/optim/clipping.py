"""Limits on the size of gradients."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import plait as pt
from plait.array import ties, tree
from plait.array.composite import composite
from plait.array.convert import scalar_beside
from plait.array.promotion import default_dtype
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.errors import InvalidArgument
from plait.core.spec import Spec

_ARRAYS, _DOUBLE = (Tensor, np.ndarray), Spec((), dtypes.float64)


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all the floats in a tree. The gradient of a tied weight counts once."""
    return _global_norm(_taken_apart(grads)[2])


def clip_by_global_norm(grads: Any, max_norm: float | Tensor) -> Any:
    """The tree, scaled down if need be so that its `global_norm` is at most `max_norm`."""
    if not isinstance(max_norm, Tensor) and not max_norm > 0:
        raise InvalidArgument(f"max_norm must be positive, not {max_norm}").at("clip_by_global_norm")
    leaves, structure, distinct = _taken_apart(grads)
    found = _floats(leaves)
    limit = (
        scalar_beside(max_norm, _DOUBLE) if type(max_norm) in (int, float) else pt.asarray(max_norm, dtype=pt.float64)
    )
    results = _clip_by_global_norm(found, None if len(distinct) == len(found) else distinct, limit)
    clipped = dict(zip(map(id, found), results, strict=True))
    structure = ties.noted(structure, leaves) if ties.has_ties(leaves) else structure
    return structure.unflatten([clipped.get(id(leaf), leaf) for leaf in leaves])


def _floats(leaves: Iterable[Any]) -> list[Any]:
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, _ARRAYS)}
    return [x for x in arrays.values() if dtypes.as_dtype(x.dtype).kind in dtypes.INEXACT]


def _taken_apart(grads: Any) -> tuple[list[Any], tree.Structure, list[Any]]:
    """The leaves, the structure, and the floats without the later places of tied weights."""
    nodes: list[Any] = []
    leaves, structure = tree.flatten(grads, lambda node: bool(nodes.append(node)))  # type: ignore[func-returns-value]
    repeats = ties.repeats(grads) if any(map(ties.is_noted, nodes)) else [False] * len(leaves)
    return leaves, structure, _floats(leaf for leaf, is_repeat in zip(leaves, repeats, strict=True) if not is_repeat)


def _precise_norm(grads: Sequence[Tensor]) -> Tensor:
    """In float64, since the exploding gradients that need clipping have squares too large for float32."""
    squares = [pt.sum(pt.square((abs(x) if x.dtype.kind == "complex" else x).astype(pt.float64))) for x in grads]
    return pt.sqrt(sum(squares, pt.zeros((), dtype=pt.float64)))


@composite(0)
def _global_norm(grads: Sequence[Tensor]) -> Tensor:
    is_double = any(x.dtype in (pt.float64, pt.complex128) for x in grads)
    return _precise_norm(grads).astype(pt.float64 if is_double else default_dtype("float"))


@composite(0)
def _clip_by_global_norm(grads: Sequence[Tensor], distinct: Sequence[Tensor] | None, max_norm: Tensor) -> list[Tensor]:
    norm = _precise_norm(grads if distinct is None else distinct)
    factor = pt.where(norm <= max_norm, 1, max_norm / norm)
    return [(x * factor.astype(x.dtype.widened)).astype(x.dtype) for x in grads]
