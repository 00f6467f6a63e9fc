"""Finds a graph's machine code in the disk cache, and runs the compiler only if it is not there."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import llvmlite
from msgspec import msgpack

from plait.base import collector
from plait.base.cache import cached_property
from plait.base.dims import Shape
from plait.compiler import fingerprint
from plait.compiler.cpu import launcher
from plait.compiler.cpu.binary import Binary
from plait.compiler.cpu.pool import Pool
from plait.compiler.cpu.target import host
from plait.compiler.llvm import disk_cache
from plait.compiler.llvm.jit import Library
from plait.compiler.program import HostStep
from plait.core.graph import Graph

if TYPE_CHECKING:
    from plait.compiler.cpu.pipeline import Compiled


class Build:
    """`reusable` maps outputs to the inputs that they may overwrite; `strides` describes inputs that have gaps."""

    def __init__(
        self, graph: Graph, pool: Pool, reusable: Mapping[int, int] = {}, strides: Mapping[int, Shape] = {}
    ) -> None:
        self._graph, self._pool, self._reusable, self._strides = graph, pool, reusable, strides

    def passes(self) -> "Compiled":
        from plait.compiler.cpu.pipeline import Compiled  # most of the compiler, which is slow to import

        return Compiled(self._graph, self._pool.threads, self._reusable, self._strides)

    @cached_property
    def binary(self) -> Binary:
        source, graph = fingerprint.of_source(), fingerprint.of_graph(self._graph)
        settings = llvmlite.__version__, host(), self._pool.threads, dict(self._reusable), dict(self._strides)
        key = source and graph and f"{source} {settings} {graph}"
        if key and (found := disk_cache.read(key)):
            return msgpack.decode(found, type=Binary)
        with collector.paused():
            binary, self.host_steps = self._compile()
        if key and fingerprint.of_source():  # the passes may have been imported only now
            disk_cache.write(key, msgpack.encode(binary))
        return binary

    def _compile(self) -> tuple[Binary, list[HostStep]]:
        compiled = self.passes()
        return compiled.binary(), compiled.lowered.host_steps

    @cached_property
    def host_steps(self) -> list[HostStep]:
        """They hold Python functions and the user's lines, so for cached code they are found again when first used."""
        return self.passes().lowered.host_steps

    @cached_property
    def library(self) -> Library:
        return self.binary.code.link()

    def launcher(self) -> Callable[..., bool]:
        """It may be called only while `library` is alive."""
        if self.binary.is_parallel:
            self._pool.start()
        checked = 0 if self._strides else len(self._graph.inputs)
        return launcher.launcher(self.library.addresses["entry"], self._pool.address, checked, self.binary.is_long)
