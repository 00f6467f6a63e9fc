"""Conditions that are tested when the program runs."""

import numpy as np

from plait.base import dtypes, expr
from plait.base.dims import Dim
from plait.base.errors import Error, InvalidArgument
from plait.base.loops import Check, Source, loop_over
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.primitives.indexing import out_of_range


def _infer(ok: Spec, message: str) -> tuple[()]:
    if ok.dtype is not dtypes.bool_:
        raise InvalidArgument(f"the condition must be bool, not {ok.dtype}")
    return ()


def _kernel(ok: np.ndarray, message: str) -> tuple[()]:
    if not ok.all():
        raise InvalidArgument(message)
    return ()


def all_hold(ok: Source, message: str, error: type[Error] = InvalidArgument) -> list[Check]:
    axes, index = loop_over(ok.shape)
    return [Check(axes, ok(index), expr.index(0), lambda witness: error(message))]


check: Op = register(
    Op(
        "check",
        _infer,
        _kernel,
        batch=lambda inputs, batched, size, message: check(*inputs, message=message),
        checks=all_hold,
        has_effect=True,
        many_results=True,
    )
)


def _infer_range(indices: Spec, size: Dim) -> tuple[()]:
    if indices.dtype is not dtypes.int64:
        raise InvalidArgument(f"the indices must be int64, not {indices.dtype}")
    return ()


def _range_kernel(indices: np.ndarray, size: int) -> tuple[()]:
    if indices.size and np.maximum.reduce(indices.view(np.uint64), None) >= size:
        raise out_of_range(indices[(indices < 0) | (indices >= size)].max(), size)
    return ()


def _range_checks(indices: Source, size: Dim) -> list[Check]:
    axes, index = loop_over(indices.shape)
    return [
        Check(axes, (indices(index) >= 0) & (indices(index) < expr.index(size)), indices(index), out_of_range, (size,))
    ]


check_range: Op = register(
    Op(
        "check_range",
        _infer_range,
        _range_kernel,
        batch=lambda inputs, batched, _, size: check_range(*inputs, size=size),
        checks=_range_checks,
        has_effect=True,
        many_results=True,
    )
)
