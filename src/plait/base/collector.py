"""Holds off Python's search for cycles while many lasting objects are made, which it would visit again and again."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = (
    500_009  # new objects, which bounds the garbage; it is no round number, so no user's setting is taken for it
)
_usual = gc.get_threshold()[0]


@contextmanager
def paused() -> Iterator[None]:
    """Only the block that began the pause ends it. Whether the collector is enabled stays the user's choice."""
    global _usual
    if not 0 < (threshold := gc.get_threshold()[0]) < _PATIENCE:
        yield
        return
    _usual = threshold
    try:
        gc.set_threshold(_PATIENCE)
        yield
    finally:
        _resume()


def take_as_lasting() -> None:
    """Move every object to the oldest generation unvisited. Garbage waits long there, so this is for rare use."""
    if not gc.get_freeze_count():  # or it would thaw what the user froze
        gc.freeze()
        gc.unfreeze()


def _resume() -> None:
    if gc.get_threshold()[0] == _PATIENCE:
        gc.set_threshold(_usual)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
