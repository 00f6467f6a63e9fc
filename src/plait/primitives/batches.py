"""Shares a library call's independent rows or matrices among threads.

The pieces depend on the shapes alone, so the bits are the same at every thread count.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from plait.core.context import context

PIECE_WORK = 1 << 21
"""In additions. It takes several times as long as starting a thread does."""


def is_worth_sharing(work: int) -> bool:
    return work >= 2 * PIECE_WORK


def pieces(count: int, work: int) -> list[slice]:
    size = -(-count // max(1, work // PIECE_WORK))
    size = size if size < 16 else size + -size % 8  # libraries may do several rows at once, in vectors
    return [slice(start, start + size) for start in range(0, count, size)]


def share(task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`task` of each item. Of several errors, the earliest item's is raised."""
    waiting, results, errors = deque(enumerate(items)), [None] * len(items), dict[int, Exception]()

    def work() -> None:
        while not errors:
            try:
                number, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[number] = task(item)
            except Exception as error:
                errors[number] = error

    owner, helpers = context(), []
    try:
        for _ in range(min(owner.cpu.thread_count(), len(items)) - 1):
            # The context holds NumPy's settings for warnings.
            helpers.append(owner.threads.start(partial(contextvars.copy_context().run, work), "plait-library"))
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[min(errors)]
    return results


def by_rows(kernel: Callable[..., Any], cost: int, rank: int = 1) -> Callable[..., Any]:
    """For a kernel whose operands and results share the leading axes that come before the first operand's last `rank`.

    `cost` is in additions for each element, and for matrices grows with their side.
    """

    def run(x: np.ndarray, *rest: np.ndarray, **attrs: Any) -> Any:
        work = x.size * cost * (min(x.shape[-2:]) if rank == 2 else 1)
        if x.ndim == rank or not is_worth_sharing(work) or not all(each.size for each in rest):
            return kernel(x, *rest, **attrs)
        batch = x.shape[:-rank]
        operands = [each.reshape(-1, *each.shape[len(batch) :]) for each in (x, *rest)]
        if len(parts := pieces(len(operands[0]), work)) == 1:
            return kernel(x, *rest, **attrs)
        results = share(lambda rows: kernel(*[each[rows] for each in operands], **attrs), parts)

        def joined(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate(arrays).reshape(*batch, *arrays[0].shape[1:])

        return tuple(map(joined, *results)) if isinstance(results[0], tuple) else joined(*results)

    return run
