"""Straight-line Python functions, generated where a loop over a description would cost more than the work."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType
from typing import Any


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

    def build(self, parameters: Iterable[str]) -> Callable[..., Any]:
        exec(_compile("\n    ".join([f"def generated({', '.join(parameters)}):", *self.lines])), self.names)
        return self.names.pop("generated")  # left there, it would keep its own globals alive in a cycle


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


@lru_cache(maxsize=512)
def _compile(text: str) -> CodeType:
    return compile(text, "<plait generated>", "exec")
