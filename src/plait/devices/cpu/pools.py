"""Which native threads a compiled program gets."""

import threading
from functools import cache, partial
from weakref import WeakKeyDictionary

from plait.base.forking import hold_during_fork
from plait.compiler.cpu.pool import Pool
from plait.core import scope
from plait.core.context import context
from plait.core.derived import forget_derived
from plait.core.handler import Device
from plait.core.threads import Threads
from plait.devices.cpu.threads import thread_count

_own: WeakKeyDictionary[Threads, dict[tuple[int, int], Pool]] = WeakKeyDictionary()
_lock = threading.RLock()
hold_during_fork(lambda: _lock)


@cache
def _common(threads: int) -> Pool:
    return Pool(threads)


_default_count = cache(thread_count)


def threads_for(device: Device) -> int:
    """How many threads one op may keep busy. Members that run at once each get a part."""
    return max(1, ((device.context or context()).threads.count or _default_count()) // scope.current().cores[1])


def pool_for(device: Device) -> Pool:
    """Contexts with no thread options share one pool. Members that run at once each get one of a part of its size."""
    owner, cores = device.context or context(), scope.current().cores
    count = threads_for(device)
    with _lock:
        if count == 1 or owner.is_closed:
            return _common(1)
        if owner.threads.is_default and cores[1] == 1:
            return _common(count)
        pools = _own.setdefault(owner.threads, {})
        if cores not in pools:
            pools[cores] = pool = Pool(count, partial(owner.threads.start, name="plait-pool"))
            owner.on_close(partial(forget_derived, lambda part: part is pool))
            owner.on_close(pool.stop)
            owner.on_close(pools.clear)
        return pools[cores]
