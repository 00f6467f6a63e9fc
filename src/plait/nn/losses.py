"""Losses. In each, `reduction` is "mean", "sum" or "none"."""

import plait as pt
from plait.array.checks import check_indices
from plait.array.composite import composite
from plait.array.creation import positions
from plait.array.statistics import in_full_precision
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.nn.activations import below_the_top


def reduced(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgument(f"the reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "mean":
        return pt.mean(losses) if count is None else pt.sum(losses) / count
    return pt.sum(losses) if reduction == "sum" else losses


@composite(2)
def cross_entropy(
    logits: Tensor, labels: Tensor, /, ignore_index: int | None = None, reduction: str = "mean"
) -> Tensor:
    """The negative log-probability of each integer label under the softmax of the last axis of `logits`.

    A label equal to `ignore_index` adds no loss and is not counted; any other outside the classes raises `OutOfRange`.
    """
    if labels.dtype.kind not in ("int", "uint") or logits.shape[:-1] != labels.shape or not logits.ndim:
        raise InvalidArgument(f"the labels must be integers of shape {logits.shape[:-1]}")
    logits, dtype = in_full_precision(logits)
    labels, classes = pt.astype(labels, pt.int64), logits.shape[-1]
    counted = None if ignore_index is None else labels != ignore_index
    labels = labels if counted is None else pt.where(counted, labels, 0)
    check_indices(labels, classes)
    shifted = below_the_top(logits, -1)
    is_label = (
        pt.astype(positions(logits.shape, logits.ndim - 1, logits), pt.int32) == pt.astype(labels, pt.int32)[..., None]
    )
    losses = pt.log(pt.sum(pt.exp(shifted), -1)) - pt.sum(pt.where(is_label, shifted, 0), -1)
    if counted is None:
        return pt.astype(reduced(losses, reduction), dtype)
    return pt.astype(reduced(pt.where(counted, losses, 0), reduction, pt.sum(counted)), dtype)
