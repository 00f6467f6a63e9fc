"""A compiled program as plain data: all that a call needs, and all that the disk cache keeps."""

from collections.abc import Mapping
from math import prod

from msgspec import Struct

from plait.base import dims
from plait.base.dims import Dim
from plait.compiler.llvm.jit import Code

POLL = -1
"""What a loop passes to the host function now and then, so that Python can handle signals."""


def label(symbol: dims.Atom) -> str:
    """What tells a symbol from all others, in any process."""
    assert isinstance(symbol, dims.Symbol), f"{symbol} is no symbol"
    return f"{symbol.text} {symbol.likely}"


class Size(Struct, frozen=True, array_like=True):
    """A dimension as a sum of terms. A factor is a symbol's label, or a quotient (if flagged) or minimum of two."""

    terms: tuple[tuple[int, tuple["str | tuple[bool, Size, Size]", ...]], ...]

    @staticmethod
    def of(dim: Dim) -> "Size":
        def plain(atom: dims.Atom) -> str | tuple[bool, Size, Size]:
            if isinstance(atom, dims.Pair):
                return isinstance(atom, dims.Quotient), Size.of(atom.left), Size.of(atom.right)
            return label(atom)

        return Size(tuple((factor, tuple(map(plain, term))) for term, factor in dims.sorted_terms(dim)))

    def at(self, sizes: Mapping[str, int]) -> int:
        def value(atom: str | tuple[bool, Size, Size]) -> int:
            if isinstance(atom, str):
                return sizes[atom]
            is_quotient, left, right = atom[0], atom[1].at(sizes), atom[2].at(sizes)
            return (left // right if right else 0) if is_quotient else min(left, right)

        return sum(factor * prod(map(value, term)) for factor, term in self.terms)


class Binary(Struct, frozen=True, array_like=True):
    code: Code
    symbols: tuple[str, ...]
    """The labels of the sizes that the caller gives."""
    arena_bytes: int | Size
    """0 if the caller need not give one. If it does, its first byte becomes 1 when the program has finished."""
    overwritten: tuple[int | None, ...]
    """For each output, the position of the input that may be at the same address."""
    is_parallel: bool
    is_long: bool
    """Whether a call is worth releasing the GIL for."""
