"""Queues of address ranges for a nest to prefetch.

A queue is a pointer to its present entry, then entries of a position and an end. The last has an end of 0.
"""

from plait.compiler.llvm.builder import Function, Int

LINE = 64


def write_queue(f: Function, ranges: list[tuple[str, Int]]) -> str:
    """A queue of ranges, each an address and a length in bytes."""
    queue = f.reserve(f"[{2 * len(ranges) + 3} x ptr]")
    words = [f.at(queue, 8), *[word for start, size in ranges for word in (start, f.at(start, size))], queue, "null"]
    for n, word in enumerate(words):
        f.store("ptr", word, f.at(queue, 8 * n))
    return queue


def take(f: Function, queue: str, lines: Int) -> tuple[str, str]:
    """Take some lines from the queue. Gives the first, and the step to the next, which is 0 once it is empty."""
    entry = f.load("ptr", queue)
    start, end = f.load("ptr", entry), f.load("ptr", f.at(entry, 8))
    has_more = f.compare("ne", end, "null", "ptr")
    step = f.select(has_more, LINE, 0)
    following = f.at(start, f.mul(lines, step))
    f.store("ptr", following, entry)
    is_done = f.op(f"and i1 {has_more}, {f.compare('uge', following, end, 'ptr')}")
    f.store("ptr", f.at(entry, f.select(is_done, 16, 0)), queue)
    return start, step
