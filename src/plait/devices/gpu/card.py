"""One physical GPU: its context, memory and copies.

All work goes to the legacy default stream, which PyTorch and CuPy also use unless told otherwise. So memory that was
freed here, or shared with them, is never written before the work that still reads it has run.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t, c_void_p
from functools import partial
from typing import Any, NoReturn

import numpy as np

from plait.base.cache import Cache, cached_property
from plait.base.errors import FailedPrecondition, NotFound, ResourceExhausted
from plait.devices.gpu import code_sizes, driver

_PIECE_BYTES = 1 << 22
_LEAST_PINNED_BYTES = 1 << 16  # the driver stages a smaller copy by itself
_WORKSPACE_BYTES = 1 << 25  # what NVIDIA recommends for cuBLAS on Hopper
_MAX_GARBAGE = 64
_MAJOR, _MINOR = 75, 76  # attributes of a device
_SUMS_IN_FULL_PRECISION = 16  # or the parts of a split sum would be rounded to 16 bits
_NO_TIMING, _NON_BLOCKING = 2, 1


class Card:
    """`with card:` makes its context current and keeps other threads from launching. Most methods need that."""

    def __init__(self, index: int) -> None:
        self.index, self._process = index, os.getpid()
        handle = driver.number("cuDeviceGet", index)
        self.capability = sum(
            n * driver.number("cuDeviceGetAttribute", a, handle) for n, a in ((10, _MAJOR), (1, _MINOR))
        )
        self._context = driver.create("cuDevicePrimaryCtxRetain", handle)
        self.push = partial(driver.cuda().cuCtxPushCurrent_v2, self._context)
        self.pop = partial(driver.cuda().cuCtxPopCurrent_v2, None)
        self.lock = threading.RLock()
        self._garbage: list[tuple[str, c_void_p]] = []
        self.pool = driver.cupy().cuda.MemoryPool()
        self._modules: Cache[str, c_void_p] = Cache(256)
        self._arena: Any = None
        self._arena_bytes = 0
        self._peers: set[int] = set()

    def __enter__(self) -> None:
        self.lock.acquire()
        if status := self.push():
            self.lock.release()
            self.refuse(status)

    def __exit__(self, *error: object) -> None:
        self.pop()
        self.lock.release()

    def refuse(self, status: int) -> NoReturn:
        """Raise for a context that could not be made current."""
        if self.is_inherited:
            raise FailedPrecondition("a GPU cannot be used after fork; start the process with spawn")
        driver.fail(status)

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def target(self, known: tuple[str, ...]) -> str:
        """The latest of these that the card can run."""
        usable = [name for name in known if int(name.removeprefix("sm_")) <= self.capability]
        if not usable:
            raise NotFound(f"GPU:{self.index} is an sm_{self.capability}, and Plait needs at least {known[0]}")
        return usable[-1]

    def allocate(self, size: int) -> Any:
        """CuPy's `MemoryPointer`."""
        try:
            return self.pool.malloc(size)
        except MemoryError:
            self.trim()
        try:
            return self.pool.malloc(size)
        except MemoryError:
            raise ResourceExhausted(f"GPU:{self.index} has no memory for {size:,} more bytes") from None

    def arena(self, size: int) -> int:
        """Scratch memory for one run of launches. All programs share it, since their launches never overlap."""
        if size > self._arena_bytes:
            self._arena, self._arena_bytes = None, 0
            self._arena, self._arena_bytes = self.allocate(size), size
        return self._arena.ptr if size else 0

    def trim(self) -> None:
        self._arena, self._arena_bytes = None, 0
        self.sweep()
        self.pool.free_all_blocks()

    def own(self, destroy: str, handle: c_void_p) -> c_void_p:
        """Have the driver's object destroyed some time after the last reference to `handle` is gone."""
        weakref.finalize(handle, self._garbage.append, (destroy, c_void_p(handle.value))).atexit = False
        if len(self._garbage) > _MAX_GARBAGE:
            self.sweep()
        return handle

    def sweep(self) -> None:
        if self._garbage:
            self.wait()  # queued work may still need them
        while self._garbage:
            driver.call(*self._garbage.pop())

    def wait(self) -> None:
        driver.call("cuStreamSynchronize", None)

    def event(self) -> c_void_p:
        return self.own("cuEventDestroy_v2", driver.create("cuEventCreate", _NO_TIMING))

    def pinned(self, size: int) -> np.ndarray:
        """Bytes of the host's memory that kernels and the copy engines can reach."""
        return np.frombuffer(driver.cupy().cuda.alloc_pinned_memory(size), np.uint8, size)

    @cached_property
    def _staging(self) -> list[tuple[np.ndarray, c_void_p]]:
        """Two buffers, so that the host fills or empties one while the other travels."""
        return [(self.pinned(_PIECE_BYTES), self.event()) for _ in range(2)]

    def upload(self, address: int, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if data.size < _LEAST_PINNED_BYTES:
            return driver.copy("cuMemcpyHtoDAsync_v2", address, data.ctypes.data, data.size) if data.size else None
        for start in range(0, data.size, _PIECE_BYTES):
            self._staging.reverse()
            (stage, is_free), piece = self._staging[0], data[start : start + _PIECE_BYTES]
            driver.call("cuEventSynchronize", is_free)
            stage[: piece.size] = piece
            driver.copy("cuMemcpyHtoDAsync_v2", address + start, stage.ctypes.data, piece.size)
            driver.call("cuEventRecord", is_free, None)

    def download(self, address: int, shape: Any, dtype: np.dtype[Any]) -> np.ndarray:
        array = np.empty(shape, dtype)
        data = array.reshape(-1).view(np.uint8)
        pieces = [data[start : start + _PIECE_BYTES] for start in range(0, data.size, _PIECE_BYTES)]
        for n in range(len(pieces) + 1):
            if n < len(pieces):
                stage, has_arrived = self._staging[n % 2]
                driver.copy("cuMemcpyDtoHAsync_v2", stage.ctypes.data, address + n * _PIECE_BYTES, pieces[n].size)
                driver.call("cuEventRecord", has_arrived, None)
            if n:
                stage, has_arrived = self._staging[(n - 1) % 2]
                driver.call("cuEventSynchronize", has_arrived)
                pieces[n - 1][...] = stage[: pieces[n - 1].size]
        return array

    def fetch(self, address: int, source: "Card", start: int, size: int) -> None:
        """Copy from another card. The driver puts the copy after the queued work of both, and before all later work."""
        with holding([self, source]), self:
            if source.index not in self._peers:
                self._peers.add(source.index)
                driver.cuda().cuCtxEnablePeerAccess(source._context, 0)  # if refused, the driver goes through the host
            target, origin = (c_void_p(address), self._context), (c_void_p(start), source._context)
            driver.call("cuMemcpyPeer", *target, *origin, c_size_t(size))

    def load(self, key: str, ptx: Callable[[], str]) -> c_void_p:
        """A module, which stays on the card as long as its handle is alive."""
        if found := self._modules.get(key):
            return found
        code = ptx().encode()
        module = self.own("cuModuleUnload", driver.create("cuModuleLoadData", code))
        weakref.finalize(module, code_sizes.pop, id(module), None)
        code_sizes[id(module)] = len(code)
        return self._modules.put(key, module)

    @cached_property
    def _workspace(self) -> Any:
        return self.allocate(_WORKSPACE_BYTES)

    def _new_cublas(self, stream: c_void_p | None) -> c_void_p:
        handle = c_void_p()
        driver.call_cublas("cublasCreate_v2", byref(handle))
        driver.call_cublas("cublasSetMathMode", handle, _SUMS_IN_FULL_PRECISION)
        driver.call_cublas("cublasSetStream_v2", handle, stream)
        driver.call_cublas("cublasSetWorkspace_v2", handle, c_void_p(self._workspace.ptr), c_size_t(_WORKSPACE_BYTES))
        return handle

    @cached_property
    def cublas(self) -> c_void_p:
        return self._new_cublas(None)

    @cached_property
    def _recorder(self) -> tuple[c_void_p, c_void_p]:
        stream = driver.create("cuStreamCreate", _NON_BLOCKING)
        return stream, self._new_cublas(stream)

    def record(self, work: Callable[[c_void_p], None]) -> c_void_p:
        """The graph of what `work` asks of the cuBLAS handle that it is given."""
        (stream, handle), graph, relaxed = self._recorder, c_void_p(), 2
        driver.call("cuStreamBeginCapture_v2", stream, relaxed)
        try:
            work(handle)
        finally:
            status = driver.cuda().cuStreamEndCapture(stream, byref(graph))
        return driver.fail(status) if status else self.own("cuGraphDestroy", graph)


@contextmanager
def holding(cards: Iterable[Card]) -> Iterator[None]:
    """Enter several cards, in the same order on every thread."""
    with ExitStack() as stack:
        for card in sorted(cards, key=id):
            stack.enter_context(card)
        yield
