"""Conditions that are tested when the program runs."""

import numpy as np

from plait.base import dtypes, expr
from plait.base.errors import InvalidArgument
from plait.base.loops import Check, Source, loop_over
from plait.core.op import Op, register
from plait.core.spec import Spec


def _infer(ok: Spec, message: str) -> tuple[()]:
    if ok.dtype is not dtypes.bool_:
        raise InvalidArgument(f"the condition must be bool, not {ok.dtype}")
    return ()


def _kernel(ok: np.ndarray, message: str) -> tuple[()]:
    if not ok.all():
        raise InvalidArgument(message)
    return ()


def _checks(ok: Source, message: str) -> list[Check]:
    axes, index = loop_over(ok.shape)
    return [Check(axes, ok(index), expr.index(0), lambda witness: InvalidArgument(message))]


check: Op = register(
    Op(
        "check",
        _infer,
        _kernel,
        batch=lambda inputs, batched, size, message: check(*inputs, message=message),
        checks=_checks,
        has_effect=True,
        many_results=True,
    )
)
