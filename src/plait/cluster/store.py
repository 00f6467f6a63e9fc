"""Bytes by name, for all the clients of a cluster. The first task holds them."""

from collections.abc import Callable

from plait.base.errors import InvalidArgument, ResourceExhausted
from plait.cluster.net import frames
from plait.cluster.net import messages as m

MAX_VALUE_BYTES = 1 << 26


class Store:
    def __init__(self, ask: Callable[[m.Question], m.Reply]) -> None:
        self._ask = ask

    def set(self, key: str, value: bytes, overwrite: bool = False) -> None:
        """Raises `AlreadyExists` if the key has a value, unless `overwrite`."""
        if not isinstance(value, bytes | bytearray | memoryview):
            raise InvalidArgument(f"a value in the store must be bytes, not {type(value).__name__}")
        if memoryview(value).nbytes > MAX_VALUE_BYTES:
            raise ResourceExhausted(f"a value in the store may have {MAX_VALUE_BYTES:,} bytes")
        self._ask(m.Set(0, m.require_name(key, "a key"), frames.as_array(bytes(value)), bool(overwrite)))

    def get(self, key: str, timeout: float = m.COLLECTIVE_SECONDS) -> bytes:
        """Wait for a value. Raises `DeadlineExceeded` if none comes in time, or `NotFound` if `timeout` is 0."""
        question = m.Get(0, m.require_name(key, "a key"), m.require_seconds(timeout, "timeout"))
        return self._ask(question).arrays[0].tobytes()

    def delete(self, key: str) -> None:
        """Remove the key and every key below it: `a` takes `a/b`, but not `ab`."""
        self._ask(m.Delete(0, m.require_name(key, "a key")))
