"""What the schedule needs to know about the processor."""

import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

import llvmlite

from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.compiler.llvm import disk_cache, jit
from plait.compiler.llvm.builder import Module
from plait.compiler.llvm.pieces import cut

LINE_BYTES = 64

_LEVELS = {"avx2": ("x86-64-v3", "+avx2"), "sse4": ("x86-64-v2", "+sse4.2")}
_UNSTEADY = ("cpu mhz", "bogomips")


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def converts_halves(self) -> bool:
        """Whether it has instructions between float16 and float32. Without them LLVM calls code that may be absent."""
        return self.triple.startswith(("aarch64", "arm64")) or "+f16c" in self.features or self.cpu == "x86-64-v3"

    @property
    def multiplies_pairs(self) -> bool:
        """Whether one instruction adds two products of bfloat16 to each lane of float32."""
        return "+avx512bf16" in self.features and self.has_avx512

    @property
    def panel_bytes(self) -> int:
        """The width of a register tile: as many accumulators as leave room for one row of each operand."""
        return self.registers // 8 * self.vector_bytes

    @property
    def has_avx512(self) -> bool:
        return self.vector_bytes == 64

    @property
    def can_stream(self) -> bool:
        """Whether it has stores that go past the caches, and that a locked instruction puts in order."""
        return self.triple.startswith("x86")

    @property
    def _attributes(self) -> str:
        bits = 8 * self.vector_bytes
        return f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" "probe-stack"="inline-asm"'

    def source(self, module: Module) -> str:
        return module.text(self._attributes)

    def unit(
        self, module: Module, exports: list[str], imports: Mapping[str, jit.Unit] = {}, hasty: Collection[str] = ()
    ) -> jit.Unit:
        jobs = [jit.Job(self.triple, self.cpu, self.features, *piece) for piece in cut(module, self._attributes, hasty)]
        return jit.Unit(jobs, exports, imports)

    def routines(self, module: Module, exports: list[str], imports: Mapping[str, jit.Unit] = {}) -> dict[str, jit.Unit]:
        """Functions that all programs share, in the form in which they import them."""
        return dict.fromkeys(exports, self.unit(module, exports, imports))


def host() -> Target:
    """This processor, or the older level of it that `PLAIT_CPU` names."""
    return _describe(os.environ.get("PLAIT_CPU", "").lower())


@cache
def _describe(level: str) -> Target:
    triple, cpu, features = _processor()
    if level:
        usable = [name for name, (_, needed) in _LEVELS.items() if needed in features.split(",")]
        if level not in usable:
            raise InvalidArgument(f"PLAIT_CPU is {level!r}, but this processor can be held only to {usable}")
        cpu, features = _LEVELS[level]
    flags = features.split(",")
    vector_bytes = 64 if "+avx512bw" in flags else 32 if "+avx2" in flags else 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    caches = _cache_bytes(0, 32), _cache_bytes(2, 512), _cache_bytes(3, 32 << 10)
    return Target(triple, cpu, features, vector_bytes, registers, *caches)


def _processor() -> list[str]:
    """LLVM's names for it. They are kept on disk by what Linux says of it, and by what NumPy finds from within."""

    def ask() -> bytes:
        from plait.compiler.llvm import backend

        return "\n".join(backend.host()).encode()

    try:
        from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

        with open("/proc/cpuinfo") as file:
            facts = [line for line in takewhile(str.strip, file) if not line.lower().startswith(_UNSTEADY)]
    except (ImportError, OSError):
        return ask().decode().split("\n")
    key = f"{llvmlite.__version__} {sys.version} {os.uname().machine} {facts} {__cpu_features__}"
    return disk_cache.cached(key, ask).decode().split("\n")


def _cache_bytes(index: int, usual_kib: int) -> int:
    try:
        return 1024 * int(Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text().rstrip("K\n"))
    except (OSError, ValueError):
        return 1024 * usual_kib
