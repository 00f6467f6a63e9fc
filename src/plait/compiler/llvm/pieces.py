"""Cuts a large module into pieces, which LLVM can translate at once on several threads, in little memory."""

import re
from collections.abc import Collection, Iterator
from enum import IntEnum
from typing import NamedTuple

from plait.compiler.llvm.builder import Function, Module

_PIECE_LINES = 1200  # about 50 ms of work, against 2 for starting a piece
_NAME = re.compile(r"@([\w.]+)")


class Effort(IntEnum):
    """LLVM's levels of code generation."""

    HASTY = 0  # five times as quick, but values stay on the stack
    BRISK = 1  # a fifth quicker, and within 2% of the speed
    FULL = 2


class Piece(NamedTuple):
    ir: str
    effort: Effort


def cut(module: Module, attributes: str, hasty: Collection[str] = ()) -> list[Piece]:
    """`hasty` names the functions whose own speed does not matter."""
    groups = [(group, Effort.BRISK) for group in _groups([f for f in module.functions if f.name not in hasty])]
    groups += [(group, Effort.HASTY) for group in _groups([f for f in module.functions if f.name in hasty])]
    if len(groups) == 1:
        return [Piece(module.text(attributes), Effort.FULL)]
    declarations = module.declarations | {f.name: f"declare {_linkable(f.header)}" for f in module.functions}
    pieces = []
    for group, effort in groups:
        part = Module()
        part.functions = group
        text = part.text(attributes).replace("define internal ", "define hidden ")
        wanted = sorted(set(_NAME.findall(text)) - {f.name for f in group})
        pieces.append(Piece("\n".join([*[declarations[name] for name in wanted], text]), effort))
    return pieces


def lines_of(function: Function) -> int:
    return function.text().count("\n")


def _linkable(header: str) -> str:
    return header.replace("internal ", "hidden ", 1)


def _groups(functions: list[Function]) -> Iterator[list[Function]]:
    group: list[Function] = []
    lines = 0
    for function in functions:
        size = lines_of(function) + 20  # what any function costs
        if group and lines + size > _PIECE_LINES:
            yield group
            group, lines = [], 0
        group.append(function)
        lines += size
    if group:
        yield group
