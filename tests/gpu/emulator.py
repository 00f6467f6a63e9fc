"""Stands in for the CUDA driver, cuBLAS, NCCL and CuPy's allocators, so that the GPU's schedule is tested on Linux PCs.

Each kernel's LLVM IR is compiled for this processor. The threads of a block are coroutines, which yield to one
another at barriers and shuffles. The nodes of a graph run in a random order that its edges allow, and new memory is
filled with rubbish. This says nothing of LLVM's PTX, the real driver or speed.
"""

import ctypes
import itertools
import random
import re
from functools import cache, partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from plait.base import expr
from plait.base.dims import Var
from plait.base.dtypes import bfloat16, float32
from plait.compiler.cpu.target import host
from plait.compiler.gpu.pipeline import Compiled
from plait.compiler.llvm import jit
from plait.compiler.llvm.builder import Function, Module, vector
from plait.compiler.llvm.expressions import Emitter, Lanes
from plait.devices.gpu import device, driver, library
from plait.devices.gpu.device import Gpu
from plait.primitives.approximations import halves

MEMORY_BYTES = 1 << 30
_CONTEXT, _STACK, _THREADS = 2048, 1 << 16, 1024
_LINK, _STACK_START, _STACK_SIZE = 8, 16, 32  # in glibc's ucontext_t
_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_INTRINSICS = {
    "llvm.nvvm.read.ptx.sreg.tid.x": "thread_number",
    "llvm.nvvm.read.ptx.sreg.ctaid.x": "block_number",
    "llvm.nvvm.barrier.cta.sync.aligned.all": "barrier",
    "llvm.nvvm.shfl.sync.bfly.i32": "exchange",
}


@cache
def _scheduler():
    m = Module()
    sizes = {"thread": 8, "block": 8, "main": _CONTEXT, "contexts": _CONTEXT * _THREADS, "words": 4 * _THREADS}
    sizes |= {"stacks": _STACK * _THREADS, "done": 8, "entry": 8, "parameters": 8}
    memory = {name: np.zeros(size, np.uint8) for name, size in sizes.items()}
    m.declarations |= {name: f"@{name} = external global i8" for name in sizes}
    for name in ("thread", "block"):
        f = m.function(f"{name}_number", [], "i32")
        f.leave(f"i32 {f.load('i32', f'@{name}')}")
    f = m.function("barrier", ["i32 %id"])
    own = f.at("@contexts", f.mul(f.load("i64", "@thread"), _CONTEXT))
    f.call("i32", "swapcontext", ("ptr", own), ("ptr", "@main"))
    f = m.function("exchange", ["i32 %mask", "i32 %word", "i32 %bit", "i32 %last"], "i32")
    thread = f.load("i64", "@thread")
    f.store("i32", "%word", f.at("@words", thread, "i32"))
    f.call("void", "barrier", ("i32", 0))
    word = f.load("i32", f.at("@words", f.op(f"xor i64 {thread}, {f.op('zext i32 %bit to i64')}"), "i32"))
    f.call("void", "barrier", ("i32", 0))
    f.leave(f"i32 {word}")
    f = m.function("start", [])
    f.do(f"call void {f.load('ptr', '@entry')}(ptr {f.load('ptr', '@parameters')})")
    f.store("i64", 1, "@done")
    f = m.function("grid", ["ptr %kernel", "ptr %values", "i64 %blocks", "i64 %threads", "i64 %cooperates"])
    f.store("ptr", "%kernel", "@entry")
    f.store("ptr", "%values", "@parameters")
    with f.loop(0, "%blocks") as block:
        f.store("i64", f.sub(f.sub("%blocks", 1), block), "@block")  # backwards, so that no result rests on the order
        with f.loop(0, "%threads") as thread:
            f.store("i64", thread, "@thread")
            with f.when(f.compare("eq", "%cooperates", 0)):
                f.call("void", "start")
            with f.when(f.compare("ne", "%cooperates", 0)):
                context = f.at("@contexts", f.mul(thread, _CONTEXT))
                f.call("i32", "getcontext", ("ptr", context))
                f.store("ptr", "@main", f.at(context, _LINK))
                f.store("ptr", f.at("@stacks", f.mul(thread, _STACK)), f.at(context, _STACK_START))
                f.store("i64", _STACK, f.at(context, _STACK_SIZE))
                f.call("void", "makecontext", ("ptr", context), ("ptr", "@start"), ("i32", 0))
        f.store("i64", f.sub(1, "%cooperates"), "@done")
        with f.repeat() as go_on_if:
            go_on_if(f.compare("eq", f.load("i64", "@done"), 0))
            with f.loop(0, "%threads") as thread:
                f.store("i64", thread, "@thread")
                f.call("i32", "swapcontext", ("ptr", "@main"), ("ptr", f.at("@contexts", f.mul(thread, _CONTEXT))))
    library = host().unit(m, ["grid", *_INTRINSICS.values()]).code().link({n: a.ctypes.data for n, a in memory.items()})
    grid = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 5)(library.keep_forever().addresses["grid"])
    return grid, {name: library.addresses[name] for name in _INTRINSICS.values()}, memory


class _Module:
    def __init__(self, ir):
        self.kernels, starters = {}, Module()
        for name, parameters, body in re.findall(r"@(kernel\d+)\(([^)]*)\)(.*?)\n}", ir, re.DOTALL):
            count = parameters.count("%")
            self.kernels[name] = count, "barrier" in body or "shfl" in body
            f = starters.function(f"start_{name}", ["ptr %values"])
            values = [f"ptr {f.load('ptr', f.at('%values', n, 'ptr'))}" for n in range(count)]
            f.do(f"call void @{name}({', '.join(values)})")
        for lanes in (1, 2, 4, 8):  # this processor may lack bfloat16, or flush its subnormals
            wide, bits, x = vector("float", lanes), vector("i16", lanes), Var("lane", lanes)
            f, given = starters.function(f"narrow{lanes}", [f"{wide} %x"], bits), expr.index(x.dim).convert(float32)
            e = Emitter(f, {}, {given: "%x", given.args[0]: "unused"})
            e.lanes = Lanes(x, lanes)
            f.leave(f"{bits} {e.value(halves.narrow(given, bfloat16))}")
            ir = re.sub(rf"fptrunc {wide} (\S+) to .*bfloat.*", rf"call {bits} @narrow{lanes}({wide} \1)", ir)
        for old, new in {
            **_INTRINSICS,
            "bfloat": "i16",
            "ptx_kernel": "",
            "addrspace(3)": "",
            " nounwind": ' "stackrealign"',
        }.items():
            ir = ir.replace(old, new)
        ir += "\n".join(
            [
                *[text for text in starters.declarations.values() if text not in ir],
                *map(Function.text, starters.functions),
            ]
        )
        code = jit.translate(ir, host().triple, host().cpu, host().features)
        self.library = jit.Library([code], [f"start_{name}" for name in self.kernels], _scheduler()[1])
        jit.loaded.discard(self.library)  # or `cache_stats` would count it as the CPU's too


class _Memory:
    def __init__(self, size):
        if size > MEMORY_BYTES:
            raise MemoryError
        self.array = np.full(size + 512, 0xCD, np.uint8)
        self.ptr = -(-self.array.ctypes.data // 256) * 256


class Cuda:
    """Functions that are not here have nothing to do, since all work is finished before its call returns."""

    def __init__(self):
        self.objects, self.numbers, self.random = {}, itertools.count(1), random.Random(0)
        self.recording = None

    def __getattr__(self, name):
        return lambda *arguments: 0

    def _give(self, pointer, thing):
        pointer._obj.value = number = next(self.numbers)
        self.objects[number] = thing

    def _forget(self, handle):
        self.objects.pop(handle.value)

    cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _forget

    def cuDeviceGetCount(self, count):
        count._obj.value = 1

    def cuDeviceGetAttribute(self, result, attribute, device):
        result._obj.value = {75: 9, 76: 0}[attribute]

    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        ctypes.memmove(target, source, size.value)

    cuMemcpyHtoDAsync_v2 = cuMemcpyDtoHAsync_v2 = cuMemcpyDtoDAsync_v2

    def cuMemcpyPeer(self, target, target_context, source, source_context, size):
        ctypes.memmove(target, source, size.value)

    def cuModuleLoadData(self, result, ir):
        self._give(result, _Module(ir.decode()))

    def cuModuleGetFunction(self, result, module, name):
        self._give(result, (module.value, name.decode()))

    def _kernel(self, function, sizes, table):
        module, name = self.objects[function]
        count, cooperates = self.objects[module].kernels[name]
        values = [ctypes.c_int64.from_address(p).value for p in (ctypes.c_int64 * count).from_address(table)]
        values, blocks, threads = np.array(values), sizes.grid[0], sizes.block[0]
        entry = self.objects[module].library.addresses[f"start_{name}"]
        return lambda: _scheduler()[0](entry, values.ctypes.data, blocks, threads, cooperates)

    def cuLaunchKernelEx(self, config, function, table, extra):
        self._kernel(function.value, config._obj, ctypes.addressof(table))()

    def cuGraphCreate(self, result, flags):
        self._give(result, {})

    def _add(self, result, graph, after, work):
        self._give(result, None)
        self.objects[graph.value][result._obj.value] = list(after), work

    def cuGraphAddKernelNode_v2(self, result, graph, after, count, node):
        self._add(result, graph, after, self._kernel(node._obj.function, node._obj, node._obj.parameters))

    def cuGraphAddChildGraphNode(self, result, graph, after, count, child):
        self._add(result, graph, after, self.objects[child.value])

    def cuGraphAddEventRecordNode(self, result, graph, after, count, event):
        self._add(result, graph, after, lambda: None)

    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        self._give(result, dict(self.objects[graph.value]))

    def _replace(self, executable, node, work):
        nodes = self.objects[executable.value]
        nodes[node.value] = nodes[node.value][0], work

    def cuGraphExecKernelNodeSetParams_v2(self, executable, handle, node):
        self._replace(executable, handle, self._kernel(node._obj.function, node._obj, node._obj.parameters))

    def cuGraphExecChildGraphNodeSetParams(self, executable, node, child):
        self._replace(executable, node, self.objects[child.value])

    def cuGraphLaunch(self, executable, stream):
        nodes, finished = self.objects[executable.value], set()

        def run(node):
            if node not in finished:
                finished.add(node)
                for earlier in nodes[node][0]:
                    run(earlier)
                nodes[node][1]()

        order = list(nodes)
        for node in self.random.sample(order, len(order)) if len(order) < 400 else order:
            run(node)
        return 0

    def cuStreamBeginCapture_v2(self, stream, mode):
        self.recording = []

    def cuStreamEndCapture(self, stream, result):
        (work,), self.recording = self.recording, None
        self._give(result, work)

    def cublasGemmEx(self, handle, *p):
        zero = ctypes.c_int64(0)
        self.cublasGemmStridedBatchedEx(handle, *p[:9], zero, *p[9:12], zero, *p[12:16], zero, 1, *p[16:])

    def cublasGemmStridedBatchedEx(self, handle, turn_a, turn_b, m, n, k, one, *p):
        def matrices(rows, columns, is_turned, pointer, kind, leading, stride):
            assert leading >= (columns if is_turned else rows)
            first = np.frombuffer(
                (ctypes.c_char * 8).from_address(pointer.value), f"u{np.dtype(_TYPES[kind]).itemsize}"
            )
            steps = np.array([stride.value, *([leading, 1] if is_turned else [1, leading])]) * first.itemsize
            return np.lib.stride_tricks.as_strided(first, (p[13], rows, columns), steps).view(_TYPES[kind])

        a, b, c = matrices(m, k, turn_a, *p[:4]), matrices(k, n, turn_b, *p[4:8]), matrices(m, n, False, *p[9:13])

        def work():
            with np.errstate(all="ignore"):
                c[...] = a.astype(np.float64) @ b.astype(np.float64)

        return work() if self.recording is None else self.recording.append(work)


class Nccl:
    """The calls of a group run at its end, and every rank must have made the same ones."""

    NcclError = type("NcclError", (RuntimeError,), {})

    def __init__(self):
        self.NcclCommunicator, self.queues = self, None

    def initAll(self, devices):
        assert type(devices) is list and len(set(devices)) == len(devices)
        names = ("allReduce", "allGather", "broadcast")
        return [
            SimpleNamespace(**{name: partial(self._queue, rank, name, len(devices)) for name in names})
            for rank in range(len(devices))
        ]

    def _queue(self, rank, name, size, source, target, *rest):
        self.queues.setdefault(rank, []).append((source, target, (name, size, *rest)))

    def groupStart(self):
        self.queues = {}

    def groupEnd(self):
        queues, self.queues = self.queues, None
        for calls in zip(*[queues[rank] for rank in sorted(queues)], strict=True):
            sources, targets, forms = zip(*calls, strict=True)
            ((name, size, count, kind, *option, stream),) = set(forms)
            assert (size, stream) == (len(calls), 0)
            dtype = np.dtype({1: "u1", 2: "i4", 4: "i8", 7: "f4", 8: "f8"}[kind])
            result = np.stack([np.frombuffer(ctypes.string_at(p, count * dtype.itemsize), dtype) for p in sources])
            if name != "allGather":
                result = result[option] if name == "broadcast" else {0: np.sum, 4: np.mean}[option[0]](result, 0, dtype)
            for target in targets:
                ctypes.memmove(target, result.ctypes.data, result.nbytes)


def install(patch):
    """Until the `pytest.MonkeyPatch` is undone, the device that this gives works, and new contexts list it."""
    cuda = Cuda()
    pool = SimpleNamespace(malloc=_Memory, free_all_blocks=lambda: None)
    cupy = SimpleNamespace(cuda=SimpleNamespace(MemoryPool=lambda: pool, alloc_pinned_memory=bytearray))
    for name, stand_in in {"cuda": cuda, "cublas": cuda, "cupy": cupy, "nccl": Nccl()}.items():
        patch.setattr(driver, name, lambda stand_in=stand_in: stand_in)
    patch.setattr(Compiled, "code", property(lambda self: self.source))
    patch.setattr(library, "_ON_DEVICE", {})
    gpu = Gpu(0)
    patch.setattr(device, "present", lambda: (gpu,))
    return gpu
