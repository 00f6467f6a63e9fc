"""Queues of addresses for a matrix product to prefetch, one line at each step of its innermost loop.

A queue is a pointer to its present entry, then entries of a position, a step and a count. The last has a step of 0.
"""

from plait.compiler.llvm.builder import Function, Int

LINE = 64


def write_queue(f: Function, runs: list[tuple[str, Int, Int]]) -> str:
    """A queue of runs, each a first address, the bytes from one line to the next, and the number of lines."""
    queue = f.reserve(f"[{3 * len(runs) + 4} x i64]")
    f.store("ptr", f.at(queue, 8), queue)
    for n, run in enumerate([*runs, (queue, 0, 1 << 62)]):
        for word, (kind, value) in enumerate(zip(("ptr", "i64", "i64"), run, strict=True), 3 * n + 1):
            f.store(kind, value, f.at(queue, 8 * word))
    return queue


def contiguous(f: Function, start: str, nbytes: Int) -> tuple[str, Int, Int]:
    return start, LINE, f.div(nbytes, LINE)


def take(f: Function, queue: str, lines: Int) -> tuple[str, str]:
    """Take some lines from the queue, perhaps past the end of a run. Gives the first, and the step to the next."""
    entry = f.load("ptr", queue)
    start, step = f.load("ptr", entry), f.load("i64", f.at(entry, 8))
    left = f.sub(f.load("i64", f.at(entry, 16)), lines)
    f.store("ptr", f.at(start, f.mul(lines, step)), entry)
    f.store("i64", left, f.at(entry, 16))
    f.store("ptr", f.at(entry, f.select(f.compare("sle", left, 0), 24, 0)), queue)
    return start, step
