"""Straight-line Python functions, generated where a loop over a description would cost more than the work."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from plait.base import dims
from plait.base.dims import Atom, Dim, Shape


@lru_cache(maxsize=512)
def compiled(text: str) -> CodeType:
    """The code of the one function that the text defines."""
    return next(c for c in compile(text, "<plait generated>", "exec").co_consts if isinstance(c, CodeType))


class Source:
    """The body of a function. Objects enter it through `name`, never as text."""

    def __init__(self, **names: Any) -> None:
        self.lines: list[str] = []
        self.names = names
        self.sizes: dict[Atom, str] = {}
        """The variable that holds the value of each symbol, quotient and minimum."""

    def name(self, value: object) -> str:
        name = f"_{len(self.names)}"
        self.names[name] = value
        return name

    def add(self, *lines: str, indent: int = 0) -> None:
        self.lines.extend("    " * indent + line for line in lines)

    def let(self, symbol: Atom, variable: str) -> str:
        return self.sizes.setdefault(symbol, variable)

    def read_sizes(self, given: Iterable[str], shapes: Iterable[Shape]) -> None:
        """Take each symbol from the first of the `given` expressions whose shape has it as a size."""
        for actual, shape in zip(given, shapes, strict=True):
            for axis, size in enumerate(shape):
                for symbol in dims.unknowns(size):
                    if symbol not in self.sizes and size == symbol.dim:
                        self.add(f"{self.let(symbol, f'n{len(self.sizes)}')} = {actual}[{axis}]")

    def size(self, dim: Dim) -> str:
        """An expression for it, which is good from here on."""
        if isinstance(dim, int):
            return str(dim)
        terms = [[*map(self._factor, term), *[str(n)] * (n != 1 or not term)] for term, n in dim.terms.items()]
        return f"({' + '.join(map(' * '.join, terms))})"

    def _factor(self, atom: Atom) -> str:
        if isinstance(atom, dims.Pair) and atom not in self.sizes:
            left, right = self.size(atom.left), self.size(atom.right)
            value = f"min({left}, {right})" if isinstance(atom, dims.Least) else f"{right} and {left} // {right}"
            self.add(f"{self.let(atom, f'n{len(self.sizes)}')} = {value}")
        return self.sizes[atom]

    def build(self, parameters: Iterable[str], code_of: Callable[[str], CodeType] = compiled) -> Callable[..., Any]:
        code = code_of("\n    ".join([f"def generated({', '.join(parameters)}):", *self.lines]))
        return FunctionType(code.replace(), self.names)  # a copy, since Python tunes code to the globals that it meets


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
