"""Straight-line Python functions, generated where a loop over a description would cost more than the work."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


@lru_cache(maxsize=512)
def compiled(text: str) -> CodeType:
    """The code of the one function that the text defines."""
    return next(c for c in compile(text, "<plait generated>", "exec").co_consts if isinstance(c, CodeType))


class Source:
    """The body of a function. Objects enter it through `name`, never as text."""

    def __init__(self, **names: Any) -> None:
        self.lines: list[str] = []
        self.names = names

    def name(self, value: object) -> str:
        name = f"_{len(self.names)}"
        self.names[name] = value
        return name

    def add(self, *lines: str, indent: int = 0) -> None:
        self.lines.extend("    " * indent + line for line in lines)

    def build(self, parameters: Iterable[str], code_of: Callable[[str], CodeType] = compiled) -> Callable[..., Any]:
        code = code_of("\n    ".join([f"def generated({', '.join(parameters)}):", *self.lines]))
        return FunctionType(code.replace(), self.names)  # a copy, since Python tunes code to the globals that it meets


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
