"""What the hardware allows: its multiply-add peak, and its copy bandwidth at a given working set."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Protocol

import llvmlite.binding as llvm
import numpy as np

from benchmarks.workloads import Case

TRIAL_SECONDS = 0.02
TRIALS = 12
SMALL_WORKING_SET = 1 << 16  # below this the cost of starting a copy would hide the bandwidth


class Hardware(Protocol):
    name: str
    flops: float  # a second

    def bandwidth(self, working_set: int) -> float:
        """Bytes read plus bytes written in a second, by a copy that touches that many."""


def limit(hardware: Hardware, case: Case) -> tuple[float, str]:
    """The least seconds for one call, and which resource sets it."""
    bandwidth = hardware.bandwidth(max(case.bytes, SMALL_WORKING_SET))
    seconds, resource = max((case.flops / hardware.flops, "multiply-add"), (case.bytes / bandwidth, "copy"))
    return seconds * (case.repeats or 1), resource


def best_rate(run: Callable[[int], object]) -> float:
    """Iterations a second, at best, where `run(n)` does n of them."""

    def seconds(iterations: int) -> float:
        start = perf_counter()
        run(iterations)
        return perf_counter() - start

    iterations = 1
    while any(seconds(iterations) < TRIAL_SECONDS for _ in range(TRIALS)):  # noise can make a few short runs look long
        iterations *= 2
    return iterations / min(seconds(iterations) for _ in range(TRIALS))


def loops(lanes: int, chains: int) -> str:
    """LLVM IR for `fma`, which keeps independent multiply-adds in registers, and for two ways to copy."""
    vector = f"<{lanes} x float>"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(chains))

    return f"""
    define void @fma(ptr %to, ptr %from, i64 %size, i64 %times) {{
    entry:
      %x = load {vector}, ptr %from, align 4
      {each(f"%start# = load volatile {vector}, ptr %from, align 4")}
      br label %loop
    loop:
      %i = phi i64 [0, %entry], [%i.next, %loop]
      {each(f"%sum# = phi {vector} [%start#, %entry], [%next#, %loop]")}
      {each(f"%next# = call {vector} @llvm.fmuladd.v{lanes}f32({vector} %sum#, {vector} %x, {vector} %x)")}
      %i.next = add i64 %i, 1
      %more = icmp ult i64 %i.next, %times
      br i1 %more, label %loop, label %exit
    exit:
      {each(f"store volatile {vector} %next#, ptr %to, align 4")}
      ret void
    }}

    define void @copy_vectors(ptr %to, ptr %from, i64 %size, i64 %times) {{
    entry:
      br label %outer
    outer:
      %i = phi i64 [0, %entry], [%i.next, %latch]
      br label %inner
    inner:
      %at = phi i64 [0, %outer], [%at.next, %inner]
      %source = getelementptr i8, ptr %from, i64 %at
      %target = getelementptr i8, ptr %to, i64 %at
      %lines = load <64 x float>, ptr %source, align 64
      store <64 x float> %lines, ptr %target, align 64
      %at.next = add i64 %at, 256
      %within = icmp ult i64 %at.next, %size
      br i1 %within, label %inner, label %latch
    latch:
      %i.next = add i64 %i, 1
      %more = icmp ult i64 %i.next, %times
      br i1 %more, label %outer, label %exit
    exit:
      ret void
    }}

    define void @copy_library(ptr %to, ptr %from, i64 %size, i64 %times) {{
    entry:
      br label %loop
    loop:
      %i = phi i64 [0, %entry], [%i.next, %loop]
      call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %size, i1 true)
      %i.next = add i64 %i, 1
      %more = icmp ult i64 %i.next, %times
      br i1 %more, label %loop, label %exit
    exit:
      ret void
    }}

    declare {vector} @llvm.fmuladd.v{lanes}f32({vector}, {vector}, {vector})
    declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
    """


class Cpu:
    """Native loops, run on every core that this process may use."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
        chains = 24 if features.get("avx512f") or features.get("neon") else 12  # what the registers hold
        machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features.flatten())
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(loops(lanes, chains)), machine)
        self.engine.finalize_object()
        self.cores = sorted(os.sched_getaffinity(0))
        self.name = f"{llvm.get_host_cpu_name()}, {len(self.cores)} threads"
        self.flops = 2 * lanes * chains * self.rate("fma", 256)

    def rate(self, name: str, size: int) -> float:
        """Iterations a second of one loop, over all threads, each with two buffers of `size` bytes."""
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        loop = signature(self.engine.get_function_address(name))
        buffers = {core: np.full(size // 2 + 16, 0.5, np.float32) for core in self.cores}

        def work(core: int, times: int) -> None:
            os.sched_setaffinity(0, {core})  # of this thread alone
            start = -(-buffers[core].ctypes.data // 64) * 64
            loop(start + size, start, size, times)

        with ThreadPoolExecutor(len(self.cores)) as pool:
            return len(self.cores) * best_rate(lambda times: list(pool.map(lambda c: work(c, times), self.cores)))

    def bandwidth(self, working_set: int) -> float:
        size = -(-working_set // (2 * len(self.cores) * 256)) * 256
        return 2 * size * max(self.rate("copy_vectors", size), self.rate("copy_library", size))


class Gpu:
    """Through PyTorch. A large float32 product on cuBLAS stands for the multiply-add peak."""

    def __init__(self) -> None:
        import torch

        self.torch = torch
        self.name = torch.cuda.get_device_name()
        torch.backends.cuda.matmul.allow_tf32 = False
        square = torch.randn(8192, 8192, device="cuda")
        self.flops = 2 * len(square) ** 3 * self.rate(lambda: square @ square)

    def rate(self, launch: Callable[[], object]) -> float:
        def run(times: int) -> None:
            for _ in range(times):
                launch()
            self.torch.cuda.synchronize()

        return best_rate(run)

    def bandwidth(self, working_set: int) -> float:
        source, target = (self.torch.ones(working_set // 8, device="cuda") for _ in range(2))
        return 2 * source.nbytes * self.rate(lambda: target.copy_(source))
