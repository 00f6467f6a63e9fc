"""Losses. In each, `reduction` is "mean", "sum" or "none"."""

from typing import Any

import plait as pt
from plait.array.checks import check_indices
from plait.array.composite import composite
from plait.array.creation import positions
from plait.array.promotion import default_dtype, inexact
from plait.array.statistics import in_full_precision
from plait.array.tensor import Tensor
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.nn.activations import below_the_top, softplus


def reduced(losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgument(f"the reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "mean":
        return pt.mean(losses) if count is None else pt.sum(losses) / count
    return pt.sum(losses) if reduction == "sum" else losses


@composite()
def one_hot(labels: Tensor, /, classes: int, *, dtype: Any = None) -> Tensor:
    """A new last axis with 1 at each integer label and 0 elsewhere. A label outside the classes raises `OutOfRange`."""
    check_indices(labels, classes)
    places = pt.astype(positions((*labels.shape, classes), labels.ndim, labels), pt.int32)
    return pt.astype(
        places == pt.astype(labels, pt.int32)[..., None], default_dtype("float") if dtype is None else dtype
    )


@composite(2)
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    /,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-probability of each integer label under the softmax of the last axis of `logits`.

    A label equal to `ignore_index` adds no loss and is not counted; any other outside the classes raises `OutOfRange`.
    `label_smoothing` is the share of each label that is spread evenly over all classes.
    """
    if labels.dtype.kind not in ("int", "uint") or logits.shape[:-1] != labels.shape or not logits.ndim:
        raise InvalidArgument(f"the labels must be integers of shape {logits.shape[:-1]}")
    if not 0 <= label_smoothing <= 1:
        raise InvalidArgument(f"label_smoothing must be in [0, 1], not {label_smoothing}")
    logits, dtype = in_full_precision(logits)
    labels, classes = pt.astype(labels, pt.int64), logits.shape[-1]
    counted = None if ignore_index is None else labels != ignore_index
    labels = labels if counted is None else pt.where(counted, labels, 0)
    shifted = below_the_top(logits, -1)
    expected = pt.sum(pt.where(one_hot(labels, classes, dtype=pt.bool), shifted, 0), -1)
    if label_smoothing:
        expected = (1 - label_smoothing) * expected + label_smoothing * pt.mean(shifted, -1)
    losses = pt.log(pt.sum(pt.exp(shifted), -1)) - expected
    if counted is None:
        return pt.astype(reduced(losses, reduction), dtype)
    return pt.astype(reduced(pt.where(counted, losses, 0), reduction, pt.sum(counted)), dtype)


@composite(2)
def binary_cross_entropy(logits: Tensor, targets: Tensor, /, reduction: str = "mean") -> Tensor:
    """The cross entropy between `targets`, which are in [0, 1], and `sigmoid(logits)`."""
    logits, targets, dtype = _paired(logits, targets)
    ones, zeros = _weighted(targets, softplus(-logits)), _weighted(1 - targets, softplus(logits))
    return pt.astype(reduced(ones + zeros, reduction), dtype)


def _weighted(weight: Tensor, loss: Tensor) -> Tensor:
    """An outcome that cannot happen costs nothing, even if its loss is infinite."""
    return weight * pt.where((weight == 0) & (loss == pt.inf), 0, loss)


@composite(2)
def mse_loss(predictions: Tensor, targets: Tensor, /, reduction: str = "mean") -> Tensor:
    """The squared error."""
    predictions, targets, dtype = _paired(predictions, targets)
    return pt.astype(reduced(pt.square(predictions - targets), reduction), dtype)


@composite(2)
def l1_loss(predictions: Tensor, targets: Tensor, /, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    predictions, targets, dtype = _paired(predictions, targets)
    return pt.astype(reduced(abs(predictions - targets), reduction), dtype)


@composite(2)
def huber_loss(predictions: Tensor, targets: Tensor, /, delta: float = 1.0, reduction: str = "mean") -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line beyond."""
    if not delta > 0:
        raise InvalidArgument(f"delta must be positive, not {delta}")
    predictions, targets, dtype = _paired(predictions, targets)
    error = predictions - targets
    losses = pt.where(abs(error) <= delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))
    return pt.astype(reduced(losses, reduction), dtype)


def _paired(predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, DType]:
    """Both in full precision, and the result's dtype. Broadcasting (n, 1) with (n,) would give a wrong loss unseen."""
    if predictions.shape != targets.shape:
        raise InvalidArgument(f"the targets must have the shape {predictions.shape}, not {targets.shape}")
    dtype = inexact(pt.result_type(predictions, targets))
    return pt.astype(predictions, dtype.widened), pt.astype(targets, dtype.widened), dtype
