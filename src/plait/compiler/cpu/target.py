"""What the schedule needs to know about the processor."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.compiler.llvm import jit
from plait.compiler.llvm.builder import Module

_LEVELS = {"avx2": ("x86-64-v3", "+avx2"), "sse4": ("x86-64-v2", "+sse4.2")}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def converts_halves(self) -> bool:
        """Whether it has instructions between float16 and float32. Without them LLVM calls code that may be absent."""
        return self.triple.startswith(("aarch64", "arm64")) or "+f16c" in self.features or self.cpu == "x86-64-v3"

    @property
    def has_mask_registers(self) -> bool:
        return self.vector_bytes == 64

    def source(self, module: Module) -> str:
        bits = 8 * self.vector_bytes
        return module.text(
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" "probe-stack"="inline-asm"'
        )

    def link(self, module: Module, exports: list[str], imports: dict[str, int]) -> jit.Library:
        return jit.Library(jit.translate(self.source(module), self.triple, self.cpu, self.features), exports, imports)


def host() -> Target:
    """This processor, or the older level of it that `PLAIT_CPU` names."""
    return _describe(os.environ.get("PLAIT_CPU", "").lower())


@cache
def _describe(level: str) -> Target:
    cpu = llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems do not list them, and the name implies them
        features = ""
    if level:
        usable = [name for name, (_, needed) in _LEVELS.items() if needed in features.split(",")]
        if level not in usable:
            raise InvalidArgument(f"PLAIT_CPU is {level!r}, but this processor can be held only to {usable}")
        cpu, features = _LEVELS[level]
    triple, flags = llvm.get_process_triple(), features.split(",")
    vector_bytes = 64 if "+avx512bw" in flags else 32 if "+avx2" in flags else 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    return Target(triple, cpu, features, vector_bytes, registers, _cache_bytes(0, 32), _cache_bytes(2, 512))


def _cache_bytes(index: int, usual_kib: int) -> int:
    try:
        return 1024 * int(Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text().rstrip("K\n"))
    except (OSError, ValueError):
        return 1024 * usual_kib
