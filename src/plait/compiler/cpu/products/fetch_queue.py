"""Queues of memory for a matrix product to prefetch, a few lines for each few steps of its innermost loop.

A queue is a pointer to its present entry, then entries of a position, a step and a count. The last has a step of 0.
It counts in pieces as wide as a panel, since memory gives neighbouring lines quickest when they are asked for together.
"""

from collections.abc import Callable

from plait.compiler.cpu.target import Target
from plait.compiler.llvm.builder import Function, Int

LINE = 64
_LINES_IN_TURN = 4


def write_queue(f: Function, runs: list[tuple[str, Int, Int]]) -> str:
    """A queue of runs, each a first address, the bytes from one piece to the next, and the number of pieces."""
    queue = f.reserve(f"[{3 * len(runs) + 4} x i64]")
    f.store("ptr", f.at(queue, 8), queue)
    for n, run in enumerate([*runs, (queue, 0, 1 << 62)]):
        for word, (kind, value) in enumerate(zip(("ptr", "i64", "i64"), run, strict=True), 3 * n + 1):
            f.store(kind, value, f.at(queue, 8 * word))
    return queue


def _lines_in_piece(target: Target) -> int:
    return max(1, target.panel_bytes // LINE)


def contiguous(f: Function, target: Target, start: str, nbytes: Int) -> tuple[str, Int, Int]:
    piece = _lines_in_piece(target) * LINE
    return start, piece, f.div(nbytes, piece)


def take(f: Function, target: Target, queues: tuple[str, str], turns: Int) -> Callable[[Int], None]:
    """Take what some turns will fetch, from the first queue or else the second, perhaps past the end of a run.

    Gives the code for one turn.
    """
    lines = _lines_in_piece(target)
    is_empty = f.compare("eq", f.load("i64", f.at(f.load("ptr", queues[0]), 8)), 0)
    queue, pieces = f.select(is_empty, queues[1], queues[0], "ptr"), f.mul(turns, _LINES_IN_TURN // lines)
    entry = f.load("ptr", queue)
    start, stride = f.load("ptr", entry), f.load("i64", f.at(entry, 8))
    left = f.sub(f.load("i64", f.at(entry, 16)), pieces)
    f.store("ptr", f.at(start, f.mul(pieces, stride)), entry)
    f.store("i64", left, f.at(entry, 16))
    f.store("ptr", f.at(entry, f.select(f.compare("sle", left, 0), 24, 0)), queue)
    position = f.variable("ptr", start)

    def fetch(_: Int) -> None:
        for _ in range(_LINES_IN_TURN // lines):
            piece = position.get()
            for line in range(lines):
                f.prefetch(f.at(piece, line * LINE), nearest=False)
            position.set(f.at(piece, stride))

    return fetch
