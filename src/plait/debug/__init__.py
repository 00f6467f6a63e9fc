"""Looking inside a running program."""

from plait.debug.nan_search import NanError, nans
from plait.debug.printing import print

__all__ = ["NanError", "nans", "print"]
