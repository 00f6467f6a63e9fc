"""Printing values when the program runs, and not when it is traced."""

import builtins
from typing import Any

from plait.base.errors import InvalidArgument
from plait.transforms.callbacks import callback


def print(pattern: str, /, *args: Any, **kwargs: Any) -> None:
    """Print `pattern.format(*args, **kwargs)` each time that the program gets here: compiled too, and for each lane."""
    if not isinstance(pattern, str):
        raise InvalidArgument(f'the pattern must be a string such as "{{}}", not {type(pattern).__name__}').at("print")
    if (args or kwargs) and "{" not in pattern:
        raise InvalidArgument(f"the pattern {pattern!r:.100} shows no value; put a {{}} in it for each").at("print")
    callback(lambda args, kwargs: builtins.print(pattern.format(*args, **kwargs)), None, args, kwargs)
