"""Conditions on sizes, which under `signature=` may not be known until the call."""

import plait as pt
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument


def require_at_least(size: Dim, least: Dim, reason: str) -> None:
    if dims.surely_at_most(size, least - 1):
        raise InvalidArgument(reason)
    if not dims.surely_at_most(least, size):
        pt.check(pt.asarray(size - least) >= 0, reason)
