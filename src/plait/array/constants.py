"""Names that an array namespace has."""

from math import e, inf, nan, pi

from plait.base.dtypes import bool_ as bool

newaxis = None
__array_api_version__ = "2025.12"

__all__ = ["__array_api_version__", "bool", "e", "inf", "nan", "newaxis", "pi"]
