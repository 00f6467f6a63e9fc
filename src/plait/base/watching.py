"""Lets Plait's own code step out from under the hook that watches a trace, which doubles the cost of Python."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_IS_CHEAP = sys.version_info < (3, 12)  # later versions rewrite the bytecode of every function when the hook changes


def let_pause(hook: Any) -> None:
    """Allow `unwatched` to take this profile hook away."""
    hook.may_pause = _IS_CHEAP


def unwatched(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)`, which must run no code of the user's whose reads matter."""
    hook = sys.getprofile()
    if not getattr(hook, "may_pause", False):
        return fn(*args)
    try:
        sys.setprofile(None)
        return fn(*args)
    finally:
        sys.setprofile(hook)
