"""Names that an array namespace has."""

from math import e, inf, nan, pi

from plait.base.dtypes import bool_ as bool

newaxis = None

__all__ = ["bool", "e", "inf", "nan", "newaxis", "pi"]
