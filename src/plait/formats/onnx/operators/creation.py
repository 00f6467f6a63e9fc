"""Operators that make tensors, random ones too."""

from typing import Any

import numpy as np

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument, Unimplemented
from plait.formats.onnx.operators.registry import Number, Raw, Size, Sizes, operator
from plait.formats.symbolic.sizes import is_negative
from plait.formats.symbolic.values import Known, numbers, only


@operator("Constant", folds=False)
def constant(
    *,
    value: Known | None = None,
    sparse_value: Known | None = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_string: Any = None,
    value_strings: Any = None,
) -> Known:
    plain = {np.int64: (value_int, value_ints), np.float32: (value_float, value_floats)}
    given = [Known(np.array(x, kind)) for kind, pair in plain.items() for x in pair if x is not None]
    given += [Known(np.array(x, object)) for x in (value_string, value_strings) if x is not None]
    given += filter(None, (value, sparse_value))
    if len(given) != 1:
        raise InvalidArgument(f"it must have one value, not {len(given)}")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: Known | None = None) -> Tensor:
    return pt.zeros(shape, dtype=pt.float32) if value is None else pt.full(shape, value.array.item(), dtype=value.dtype)


@operator("Range")
def range_(start: Size, limit: Size, delta: Raw, *, stash_type: DType = pt.float32) -> Tensor:
    step = only(numbers(delta))
    if delta.dtype.kind == "float":
        wide = stash_type if delta.dtype.is_half else delta.dtype
        count = max(0, int(np.ceil((limit - start) / step)))
        return (pt.arange(count).astype(wide) * step + start).astype(delta.dtype)
    span = limit - start if step > 0 else start - limit
    steps = pt.arange(0 if is_negative(span) else dims.ceil_divide(span, abs(step)))
    return (steps if (start, step) == (0, 1) else steps * step + start).astype(delta.dtype)


@operator("EyeLike")
def eye_like(x: Raw, *, k: int, dtype: DType | None = None) -> Tensor:
    rows, columns = x.shape
    return pt.eye(rows, columns, k=k, dtype=dtype or x.dtype)


@operator("RandomUniform", folds=False)
def uniform(*, shape: list[int], low: float, high: float, dtype: DType) -> Tensor:
    return pt.random.uniform(shape, low, high, dtype=dtype)


@operator("RandomNormal", folds=False)
def normal(*, shape: list[int], mean: float, scale: float, dtype: DType) -> Tensor:
    return pt.random.normal(shape, mean, scale, dtype=dtype)


@operator("RandomUniformLike", folds=False)
def uniform_like(x: Raw, *, low: float, high: float, dtype: DType | None = None) -> Tensor:
    return uniform(shape=x.shape, low=low, high=high, dtype=dtype or x.dtype)


@operator("RandomNormalLike", folds=False)
def normal_like(x: Raw, *, mean: float, scale: float, dtype: DType | None = None) -> Tensor:
    return normal(shape=x.shape, mean=mean, scale=scale, dtype=dtype or x.dtype)


@operator("Bernoulli", folds=False)
def bernoulli(chance: Tensor, *, dtype: DType | None = None) -> Tensor:
    return (pt.random.uniform(chance.shape, dtype=chance.dtype.widened) < chance).astype(dtype or chance.dtype)


@operator("Multinomial", folds=False)
def multinomial(logits: Tensor, *, sample_size: int, dtype: DType) -> Tensor:
    batch, classes = logits.shape
    return pt.random.categorical(pt.broadcast_to(logits[:, None], (batch, sample_size, classes))).astype(dtype)


@operator("Dropout", folds=False)
def dropout(
    x: Tensor, ratio: Raw = None, training_mode: Number = False, *, version: int, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    rate = 0 if not training_mode else 0.5 if ratio is None else only(numbers(ratio))
    if rate == 0:
        return x, pt.ones(x.shape, dtype=pt.bool if version >= 10 else x.dtype)
    if seed is not None:
        raise Unimplemented("a node cannot have a seed of its own; call pt.random.seed")
    kept = pt.random.uniform(x.shape, dtype=pt.float32) >= rate
    return pt.where(kept, x / (1 - rate), 0), kept
