"""Emits a fused program as one native entry point.

The entry point takes the pool, the host function, then the data of the inputs, the outputs, the symbols' sizes if
there are any, and the arena if it is too large for the stack. It gives false if Python has an exception pending.
The host function gets a position in the program's `host_steps`, and the address of that step's pointers and then the
symbols' sizes.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache

from plait.base import dims, dtypes
from plait.base.dims import Dim, Symbol
from plait.compiler import memory
from plait.compiler.cpu import emit_nest, transposer
from plait.compiler.cpu.binary import POLL
from plait.compiler.cpu.kernels.tiling import Kernel
from plait.compiler.cpu.nests import Nest, Pack, Product, Transpose
from plait.compiler.cpu.products import fetch_queue, gemm, prefetch
from plait.compiler.cpu.products.emit import shared_routines
from plait.compiler.cpu.target import Target
from plait.compiler.llvm.builder import Function, Int, Module
from plait.compiler.llvm.expressions import Emitter, memory_type
from plait.compiler.llvm.jit import Unit
from plait.compiler.llvm.pieces import lines_of
from plait.compiler.program import PASSED, Branch, Buffer, HostStep, LibraryCall, Loop, Program, Raise, Step, all_steps

_STACK_BYTES = 1 << 13
_POLL_CYCLES = 50_000_000
_LONG_LINES = 100
_CYCLES_TO_HIDE_A_LINE = 100


@dataclass(frozen=True)
class Emitted:
    module: Module
    imports: dict[str, Unit]
    arena_bytes: Dim
    hasty: set[str]
    """The long functions that only call others, and whose own time is lost beside that of those."""


def emit(program: Program, target: Target, threads: int) -> Emitted:
    return _Writer(program, target, threads).write()


def cycles_of(steps: list[Step]) -> int:
    """The work that the steps are likely to be, if each loop among them made one trip."""
    return sum(nest.cycles + 20 for step in all_steps(steps) if isinstance(step, Kernel) for nest in step.nests)


def _cycles_in_call(steps: list[Step]) -> Dim:
    """Like `cycles_of`, for the sizes that the symbols have."""
    nests = [nest for step in all_steps(steps) if isinstance(step, Kernel) for nest in step.nests]
    rates = [max(1, 64 * nest.cycles // max(1, dims.estimate(nest.stage.points))) for nest in nests]
    return 20 * (len(nests) + 1) + dims.offset([nest.stage.points for nest in nests], rates) // 64


def _least_work(kernel: Kernel) -> tuple[int, int]:
    """Its cycles and the passes that it makes through its nests, if every symbol turns out to be 1."""
    points = [(nest.cycles, nest.stage.points) for nest in kernel.nests]
    cycles = sum(likely * dims.small_estimate(each, 1) // max(1, dims.estimate(each)) for likely, each in points)
    rows, tile, chunks = (dims.small_estimate(size, 1) for size in (kernel.rows, kernel.tile, kernel.chunks))
    return cycles, max(1, -(-rows // tile), chunks)


def _plan_scratch(kernel: Kernel) -> tuple[memory.Arena, Dim]:
    """One thread's memory for a kernel: the scratch buffers, and the size with a panel for products after them."""
    alive = {b: span for b, span in memory.lifetimes(list(kernel.nests)).items() if b in kernel.scratch}
    arena = memory.plan(alive, {b: _row_bytes(b, kernel) * dims.least(kernel.tile, kernel.rows) for b in alive})
    products = [nest for nest in kernel.nests if isinstance(nest, Product) and nest.panels is not gemm.Panels.PACKED]
    return arena, arena.size + max((p.room * p.width * p.stage.out.dtype.itemsize for p in products), default=0)


def _row_bytes(buffer: Buffer, kernel: Kernel) -> Dim:
    size = dims.exact_quotient(buffer.nbytes, kernel.rows)
    assert size is not None, f"{buffer} is not cut into {kernel.rows} rows"
    return size


def _after_pass(e: Emitter, counter: Symbol, body: list[Step]) -> Int:
    """A loop's counter after one pass through its body, which may make as many trips as Ctrl-C can wait for."""
    f, trip = e.f, e.index(counter.dim)
    match body:
        case [Kernel(trips=(_, count))]:
            trips = f.add(f.div(4 * _POLL_CYCLES, e.index(_cycles_in_call(body))), 1)
            return f.least(f.add(trip, trips), e.index(count))
    return f.add(trip, 1)


@contextmanager
def _tiles(f: Function, kernel: Kernel, start: Int, stop: Int, grain: Int) -> Iterator[tuple[Int, Int]]:
    with f.loop(start, stop, grain) if kernel.restarts else nullcontext(start) as first:
        last = f.add(first, grain) if kernel.restarts else stop
        with f.loop(first, last, kernel.tile) as low:
            yield low, f.least(f.add(low, kernel.tile), last)


class _Writer:
    def __init__(self, program: Program, target: Target, threads: int) -> None:
        self.program, self.target, self.module = program, target, Module()
        steps = list(all_steps(program.steps))
        self.arguments = {buffer: 2 + n for n, buffer in enumerate(program.inputs + program.outputs)}
        self.symbols = [*program.symbols, *[step.counter for step in steps if isinstance(step, Loop)]]
        self.arena = memory.plan(memory.lifetimes(program.steps, self.arguments))
        self.scratch = {step: _plan_scratch(step) for step in steps if isinstance(step, Kernel)}
        scratch = {size * (1 if kernel.chunks == 1 else threads): None for kernel, (_, size) in self.scratch.items()}
        self.size = memory.ALIGNMENT + self.arena.size + dims.ceiling(scratch)
        self.functions: dict[Hashable, str] = {}
        self.by_text: dict[str, str] = {}
        self.work: Counter[Function] = Counter()
        """The least that is done in one pass through the lines of each function that calls stages."""
        self.imports: dict[str, Unit] = {}
        self.requests = {step: n for n, step in enumerate(program.host_steps)}

    def write(self) -> Emitted:
        program = self.program
        f = self.module.function("entry", ["ptr %arguments"], "i1")
        f.do(f"%frame = alloca [{2 + len(self.symbols)} x i64]")
        self.patience = f.variable("i64", _POLL_CYCLES)  # the work that loops may do before Python sees signals
        extras = 2 + len(self.arguments)
        is_small = isinstance(self.size, int) and self.size <= _STACK_BYTES
        on_stack = is_small and not any(b.overwrites for b in program.outputs)
        if on_stack:
            arena = f.reserve(f"[{self.size} x i8]", memory.ALIGNMENT)
        else:
            arena = f.load("ptr", f.at("%arguments", extras + bool(program.symbols), "ptr"))
        f.store("ptr", "%arguments", "%frame")
        f.store("ptr", arena, f.at("%frame", 1, "ptr"))
        for n, symbol in enumerate(program.symbols):
            sizes = f.load("ptr", f.at("%arguments", extras, "ptr"))
            f.store("i64", f.load("i64", f.at(sizes, n, "i64")), self._slot(f, symbol))
        self._block(f, program.steps)
        f.store("i8", 1, arena)
        f.leave("i1 1")
        return Emitted(self.module, self.imports, 0 if on_stack else self.size, self._hasty())

    def _hasty(self) -> set[str]:
        has_loops = len(self.symbols) > len(self.program.symbols)  # whose trips may each do little
        return {
            f.name
            for f, cycles in self.work.items()
            if _LONG_LINES <= lines_of(f) <= cycles // _CYCLES_TO_HIDE_A_LINE and not (has_loops and f.name == "entry")
        }

    def _slot(self, f: Function, symbol: Symbol) -> str:
        return f.at("%frame", 2 + self.symbols.index(symbol), "i64")

    def _emitter(self, f: Function) -> Emitter:
        return Emitter(f, {}, {symbol: f.load("i64", self._slot(f, symbol)) for symbol in self.symbols})

    def _in_arena(self, e: Emitter, offset: Dim) -> str:
        return e.f.at(e.f.load("ptr", e.f.at("%frame", 1, "ptr")), e.index(memory.ALIGNMENT + offset))

    def _address(self, e: Emitter, buffer: Buffer) -> str:
        f = e.f
        if buffer.home:
            return f.at(self._address(e, buffer.home[0]), e.index(buffer.home[1]), memory_type(buffer.dtype))
        if buffer in self.arguments:
            return f.load("ptr", f.at(f.load("ptr", "%frame"), self.arguments[buffer], "ptr"))
        return self._in_arena(e, self.arena.offsets[buffer])

    def _block(self, f: Function, steps: list[Step]) -> None:
        for step in steps:
            e = self._emitter(f)
            if isinstance(step, Kernel):
                self._launch(e, step)
            elif isinstance(step, Raise):
                with f.when(f.compare("ne", f.load("i64", self._address(e, step.witness)), PASSED), unlikely=True):
                    self._call_host(e, step)
            elif isinstance(step, LibraryCall):
                self._call_host(e, step)
            elif isinstance(step, Branch):
                flag = self._flag(e, step.flag)
                for wanted, block in enumerate(step.blocks):
                    with f.when(f.compare("eq", flag, wanted, "i1")):
                        self._block(f, block)
            else:
                assert isinstance(step, Loop)
                self._loop(f, step)

    def _flag(self, e: Emitter, flag: Buffer | None) -> str:
        assert flag is not None and flag.dtype is dtypes.bool_
        return e.f.compare("ne", e.f.load("i8", self._address(e, flag)), 0, "i8")

    def _loop(self, f: Function, loop: Loop) -> None:
        slot = self._slot(f, loop.counter)
        f.store("i64", 0, slot)
        with f.repeat() as go_on_if:
            e = self._emitter(f)
            trip = e.index(loop.counter.dim)
            go_on_if(self._flag(e, loop.flag) if loop.count is None else f.compare("slt", trip, e.index(loop.count)))
            self._block(f, loop.blocks[0])
            f.store("i64", following := _after_pass(e, loop.counter, loop.blocks[0]), slot)
            spent = f.mul(f.sub(following, trip), e.index(_cycles_in_call(loop.blocks[0])))
            self.patience.set(left := f.sub(self.patience.get(), spent))
            with f.when(f.compare("slt", left, 0), unlikely=True):
                self.patience.set(_POLL_CYCLES)
                self._ask_host(f, POLL, "null")

    def _call_host(self, e: Emitter, step: HostStep) -> None:
        values: list[tuple[str, Int]] = [("ptr", self._address(e, buffer)) for buffer in step.reads + step.writes]
        values += [("i64", e.index(symbol.dim)) for symbol in self.program.symbols]
        table = e.f.reserve(f"[{len(values)} x i64]")
        for n, (kind, value) in enumerate(values):
            e.f.store(kind, value, e.f.at(table, n, "i64"))
        self._ask_host(e.f, self.requests[step], table)

    def _ask_host(self, f: Function, request: int, table: str) -> None:
        host = f.load("ptr", f.at("%arguments", 1, "ptr"))
        succeeded = f.call("i1", "call_host", ("ptr", host), ("i64", request), ("ptr", table))
        with f.when(f.compare("eq", succeeded, 0, "i1"), unlikely=True):
            f.leave("i1 0")

    def _launch(self, e: Emitter, kernel: Kernel) -> None:
        cycles, tiles = _least_work(kernel)
        self.work[e.f] += cycles // (tiles if kernel.chunks == 1 else 1)
        if kernel.chunks == 1:
            return self._chunk(e, kernel, 0, 0)
        name = f"kernel{len(self.module.functions)}"
        body = self.module.function(name, ["ptr %frame", "i64 %chunk", "i64 %thread"], flags="internal")
        self.work[body] = cycles // tiles
        self._chunk(self._emitter(body), kernel, "%chunk", "%thread")
        pointers = [("ptr", value) for value in (e.f.load("ptr", "%arguments"), f"@{name}", "%frame")]
        e.f.call("void", "parallel", *pointers, ("i64", e.index(kernel.chunks)))

    def _chunk(self, e: Emitter, kernel: Kernel, chunk: Int, thread: Int) -> None:
        f, (scratch, size) = e.f, self.scratch[kernel]
        units, chunks, grain = map(e.index, (dims.ceil_divide(kernel.rows, kernel.grain), kernel.chunks, kernel.grain))
        start, stop = (f.mul(f.div(f.mul(n, units), chunks), grain) for n in (chunk, f.add(chunk, 1)))
        stop = f.least(stop, e.index(kernel.rows))
        is_whole = kernel.chunks == 1 and dims.surely_at_most(kernel.rows, kernel.tile)
        own = f.at(self._in_arena(e, self.arena.size), f.mul(thread, e.index(size)))
        partials = {nest.stage.out for nest in kernel.nests if nest.crosses}
        fetches = prefetch.plan(kernel, self.target)
        with _tiles(f, kernel, start, stop, grain) as (low, high), self._trips(e, kernel) as e:

            @cache
            def address(buffer: Buffer) -> str:
                if buffer in kernel.scratch:  # moved back, so that the tile's own rows land in the scratch
                    shift = f.mul(low, e.index(_row_bytes(buffer, kernel)))
                    return f.at(own, f.sub(e.index(scratch.offsets[buffer]), shift))
                shift = f.mul(chunk, e.index(buffer.size)) if buffer in partials else 0
                return f.at(self._address(e, buffer), shift, memory_type(buffer.dtype))

            def extent(fetch: prefetch.Fetch) -> tuple[str, Int]:
                buffer = fetch.buffer
                if not fetch.is_cut:
                    return address(buffer), e.index(buffer.size * buffer.dtype.itemsize)
                row = e.index(_row_bytes(buffer, kernel))
                return f.at(address(buffer), f.mul(low, row)), f.mul(f.sub(high, low), row)

            scaled = cache(lambda steps: [("i64", f.mul(row, e.index(steps))) for row in (low, high)])
            shared = [("i1", f.compare("ne", low, start)), ("ptr", f.at(own, e.index(scratch.size)))]
            for nest in kernel.nests:
                ahead = [fetch_queue.contiguous(f, self.target, *extent(fetch)) for fetch in fetches.get(nest, [])]
                queue = fetch_queue.write_queue(f, ahead) if isinstance(nest, Product) else "null"
                depth, steps = (0, 0) if is_whole else nest.cut(kernel.rows)
                arguments: list[tuple[str, Int]] = [("ptr", address(b)) for b in emit_nest.buffers_of(nest)]
                arguments += [("i64", e.index(symbol.dim)) for symbol in nest.stage.symbols]
                f.call("void", self._function(nest, depth), *arguments, *scaled(steps), *shared, ("ptr", queue))

    @contextmanager
    def _trips(self, e: Emitter, kernel: Kernel) -> Iterator[Emitter]:
        """The trips that a tile makes, each with an emitter that knows nothing of the others."""
        sizes = {symbol: e.index(symbol.dim) for symbol in self.symbols}
        if kernel.trips is None:
            yield Emitter(e.f, {}, sizes)
            return
        counter = kernel.trips[0]
        with e.f.loop(sizes[counter], _after_pass(e, counter, [kernel])) as trip:
            yield Emitter(e.f, {}, sizes | {counter: trip})

    def _function(self, nest: Nest, depth: int) -> str:
        key = emit_nest.code_key(nest), depth
        if key not in self.functions:
            emit_nest.emit(self.module, name := f"stage{len(self.functions)}", nest, depth, self.target)
            text = self.module.functions[-1].text().replace(f"@{name}(", "", 1)
            self.functions[key] = self.by_text.setdefault(text, name)
            if self.functions[key] != name:  # different nests can come to the same code
                self.module.functions.pop()
            if isinstance(nest, Product | Pack):
                self.imports |= shared_routines(self.module, nest, self.target)
            elif isinstance(nest, Transpose):
                self.imports |= transposer.routines(self.target, nest.stage.out.dtype.itemsize)
        return self.functions[key]
