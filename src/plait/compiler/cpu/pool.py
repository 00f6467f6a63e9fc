"""The native thread pool.

Each thread has a range of chunks in one atomic word. It takes from the front of its own and then steals from the
back of the others'. The caller is thread 0; it waits for chunks, never for threads, so a worker that is asleep or
descheduled costs nothing. A job's description is read only after a chunk of it is won, while it cannot change.
"""

import _thread
import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from plait.base.builtin import keep_forever
from plait.base.forking import after_fork
from plait.compiler.cpu.target import host
from plait.compiler.llvm.builder import Function, Int, Module
from plait.compiler.llvm.jit import Unit

# The pool's memory, in 64-bit words. What different threads write is kept 128 bytes apart.
_THREADS, _STOPPED, _BUSY, _LEFT, _SLOTS, _SLOT_WORDS = 0, 1, 16, 32, 48, 32
_RANGE, _KERNEL, _FRAME, _ASLEEP, _LOCK = 0, 1, 2, 16, 17

_SPINS_BEFORE_THEFT = 512  # a stolen chunk must fetch its data from another core, so give its owner a moment
_SPINS_BEFORE_YIELD = 4096
_SPINS_BEFORE_SLEEP = 16_384


class Pool:
    """`spawn(work)` starts a thread. By default it is one that `threading` does not list."""

    def __init__(self, threads: int, spawn: Callable[[Callable[[], None]], threading.Thread] | None = None) -> None:
        self.threads, self._spawn = threads, spawn
        self._workers: list[threading.Thread] = []
        self._words = np.zeros(_SLOTS + _SLOT_WORDS * threads + 16, np.int64)
        self._words = self._words[-self._words.ctypes.data % 128 // 8 :]
        self._words[_THREADS] = 1
        self.address = self._words.ctypes.data
        self._starting = threading.Lock()
        self._is_needed = False
        _pools.add(self)

    def start(self) -> None:
        """Start the workers, when the first program that can use them is ready."""
        with self._starting:
            if not self._is_needed and not self._words[_STOPPED]:
                self._is_needed = True
                self._start_workers()

    def stop(self) -> None:
        """End the workers. A program that still uses the pool takes their chunks, as if they were asleep."""
        release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
        with self._starting:
            workers, self._workers, self._is_needed, self._words[_STOPPED] = self._workers, [], False, 1
        for thread, worker in enumerate(workers, 1):
            while worker.is_alive():
                release(int(self._words[_SLOTS + _SLOT_WORDS * thread + _LOCK]))
                worker.join(0.01)

    def _start_workers(self) -> None:
        serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(routines()["serve"].address("serve"))
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        for thread in range(1, self.threads):
            self._words[_SLOTS + _SLOT_WORDS * thread + _LOCK] = new_lock()
            if self._spawn is None:
                keep_forever(self._words)
                _thread.start_new_thread(serve, (self.address, thread))
            else:
                self._workers.append(self._spawn(partial(self._serve, serve, thread)))
        self._words[_THREADS] = self.threads

    def _serve(self, serve: Callable[[int, int], None], thread: int) -> None:
        serve(self.address, thread)  # the thread holds the pool, whose memory it reads

    def _restart(self) -> None:
        self._words[_BUSY:] = 0
        self._starting, self._workers = threading.Lock(), []
        if self._is_needed:
            self._start_workers()


def _restart_all() -> None:
    for pool in list(_pools):
        pool._restart()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
after_fork(_restart_all)


@cache
def routines() -> dict[str, Unit]:
    """`parallel(pool, kernel, frame, chunks)`, and the workers' `serve(pool, thread)`."""
    module = Module()
    _write_work(module)
    _write_parallel(module)
    _write_serve(module)
    return host().routines(module, ["parallel", "serve"])


def _word(f: Function, index: int, thread: Int | None = None) -> str:
    return f.at("%pool", index if thread is None else f.add(f.mul(thread, _SLOT_WORDS), _SLOTS + index), "i64")


def _read(f: Function, pointer: str) -> str:
    return f.op(f"load atomic i64, ptr {pointer} seq_cst, align 8")


def _swap(f: Function, pointer: str, value: Int) -> str:
    return f.op(f"atomicrmw xchg ptr {pointer}, i64 {value} seq_cst")


def _bounds(f: Function, word: str) -> tuple[str, str]:
    return f.op(f"and i64 {word}, {(1 << 32) - 1}"), f.op(f"lshr i64 {word}, 32")


def _has_work(f: Function, thread: Int) -> str:
    return f.compare("ult", *_bounds(f, _read(f, _word(f, _RANGE, thread))))


def _relax(f: Function, spins: Int) -> None:
    """Wait a moment. Now and then offer the core, in case the thread that we wait for needs it."""
    if host().triple.startswith("x86"):
        f.call("void", "llvm.x86.sse2.pause")
    else:
        f.call("void", "llvm.aarch64.hint", ("i32", 1))
    with f.when(f.compare("eq", f.op(f"urem i64 {spins}, {_SPINS_BEFORE_YIELD}"), _SPINS_BEFORE_YIELD - 1)):
        f.call("i32", "SwitchToThread" if os.name == "nt" else "sched_yield")


def _write_work(module: Module) -> None:
    """Run this thread's chunks, and then the others' if it `steals`."""
    f = module.function("work", ["ptr %pool", "i64 %thread", "i1 %steals"], flags="internal")
    threads = f.load("i64", _word(f, _THREADS))
    with f.loop(0, f.select("%steals", threads, 1)) as distance:
        slot = _word(f, _RANGE, f.op(f"urem i64 {f.add('%thread', distance)}, {threads}"))
        is_own, done = f.compare("eq", distance, 0), f.variable("i64", 0)
        with f.repeat() as go_on_if:
            word = _read(f, slot)
            front, back = _bounds(f, word)
            go_on_if(f.compare("ult", front, back))
            rest = f.add(word, f.select(is_own, 1, -(1 << 32)))
            attempt = f.op(f"cmpxchg ptr {slot}, i64 {word}, i64 {rest} seq_cst seq_cst")
            with f.when(f.op(f"extractvalue {{i64, i1}} {attempt}, 1")):
                kernel, frame = (f.load("ptr", f.at(slot, word, "i64")) for word in (_KERNEL, _FRAME))
                f.do(f"call void {kernel}(ptr {frame}, i64 {f.select(is_own, front, f.sub(back, 1))}, i64 %thread)")
                done.set(f.add(done.get(), 1))
        with f.when(f.compare("ne", done.get(), 0)):
            f.op(f"atomicrmw sub ptr {_word(f, _LEFT)}, i64 {done.get()} seq_cst")


def _steal_in_time(f: Function, thread: Int, spins: Int) -> None:
    with f.when(f.compare("eq", spins, _SPINS_BEFORE_THEFT)):
        f.call("void", "work", ("ptr", "%pool"), ("i64", thread), ("i1", 1))


def _write_parallel(module: Module) -> None:
    f = module.function("parallel", ["ptr %pool", "ptr %kernel", "ptr %frame", "i64 %chunks"])
    threads = f.least(f.load("i64", _word(f, _THREADS)), "%chunks")
    is_alone = f.variable("i1", f.compare("sle", threads, 1))
    with f.when(f.compare("sgt", threads, 1)):
        is_alone.set(f.compare("ne", _swap(f, _word(f, _BUSY), 1), 0))
    with f.when(is_alone.get()):
        with f.loop(0, "%chunks") as chunk:
            f.do(f"call void %kernel(ptr %frame, i64 {chunk}, i64 0)")
        f.leave()
    f.store("i64", "%chunks", _word(f, _LEFT))
    has_woken = f.variable("i1", 0)
    with f.loop(0, threads) as countdown:
        thread = f.sub(f.sub(threads, 1), countdown)
        front, back = (f.div(f.mul(n, "%chunks"), threads) for n in (thread, f.add(thread, 1)))
        f.store("ptr", "%kernel", _word(f, _KERNEL, thread))
        f.store("ptr", "%frame", _word(f, _FRAME, thread))
        _swap(f, _word(f, _RANGE, thread), f.add(front, f.mul(back, 1 << 32)))
        asleep = _word(f, _ASLEEP, thread)
        with f.when(f.compare("ne", _read(f, asleep), 0)), f.when(f.compare("ne", _swap(f, asleep, 0), 0)):
            f.call("void", "PyThread_release_lock", ("ptr", f.load("ptr", _word(f, _LOCK, thread))))
            has_woken.set(1)
    f.call("void", "work", ("ptr", "%pool"), ("i64", 0), ("i1", has_woken.get()))
    spins = f.variable("i64", 0)
    with f.repeat() as go_on_if:
        go_on_if(f.compare("ne", _read(f, _word(f, _LEFT)), 0))
        _steal_in_time(f, 0, spins.get())
        _relax(f, spins.get())
        spins.set(f.add(spins.get(), 1))
    f.do(f"store atomic i64 0, ptr {_word(f, _BUSY)} release, align 8")


def _write_serve(module: Module) -> None:
    f = module.function("serve", ["ptr %pool", "i64 %thread"])
    asleep, lock = _word(f, _ASLEEP, "%thread"), f.load("ptr", _word(f, _LOCK, "%thread"))

    def sleep() -> None:
        f.call("i32", "PyThread_acquire_lock", ("ptr", lock), ("i32", 1))

    sleep()  # the lock starts free; held, it blocks until a caller releases it
    spins = f.variable("i64", _SPINS_BEFORE_SLEEP)
    with f.repeat() as go_on_if:
        go_on_if(f.compare("eq", _read(f, _word(f, _STOPPED)), 0))
        with f.when(_has_work(f, "%thread")):
            f.call("void", "work", ("ptr", "%pool"), ("i64", "%thread"), ("i1", 0))
            spins.set(0)
        _steal_in_time(f, "%thread", spins.get())
        _relax(f, spins.get())
        spins.set(f.add(spins.get(), 1))
        with f.when(f.compare("sgt", spins.get(), _SPINS_BEFORE_SLEEP)):
            # Whoever clears the flag decides: a caller that does so releases the lock, which must then be taken.
            _swap(f, asleep, 1)
            must_sleep = f.variable("i1", 1)
            with f.when(_has_work(f, "%thread")):
                must_sleep.set(f.compare("eq", _swap(f, asleep, 0), 0))
            with f.when(must_sleep.get()):
                sleep()
            spins.set(0)
