"""The matrix product that all programs share, compiled once for each dtype.

A register tile is `height` rows by a few vectors. The first operand is broadcast from wherever it lies, and the
second is read a panel at a time.
"""

from enum import IntEnum
from functools import cache

from plait.base.dtypes import DType
from plait.compiler.cpu import fetch_queue, transposer
from plait.compiler.cpu.target import Target
from plait.compiler.llvm.builder import Function, Int, Module, vector
from plait.compiler.llvm.expressions import register_type
from plait.compiler.llvm.jit import Unit


class Panels(IntEnum):
    """How the second operand is read."""

    PACKED = 0  # it is in panels already
    DIRECT = 1  # where it lies
    COPIED = 2  # each panel is copied first
    STREAMED = 3  # as COPIED, and from so far away that each panel is prefetched during the one before


def tile_shape(target: Target, dtype: DType) -> tuple[int, int]:
    """As many accumulators as leave registers for one row of the panel and a broadcast value."""
    return 6, target.registers // 8 * target.lanes(dtype)


@cache
def routines(target: Target, dtype: DType) -> dict[str, Unit]:
    """`gemm.<dtype>` and `pack.<dtype>`."""
    writer = _Writer(target, dtype)
    writer.pack()
    for vectors in range(1, writer.width // writer.lanes + 1):
        writer.panel(vectors)
    writer.gemm()
    imports = transposer.routines(target, dtype.itemsize)
    return target.routines(writer.module, [f"gemm.{dtype}", f"pack.{dtype}"], imports)


def _parameters(names: str) -> list[tuple[str, str]]:
    kinds = {"a": "ptr", "b": "ptr", "c": "ptr", "panel": "ptr", "queue": "ptr", "adds": "i1"}
    return [(kinds.get(name, "i64"), f"%{name}") for name in names.split()]


class _Writer:
    def __init__(self, target: Target, dtype: DType) -> None:
        self.module, self.dtype = Module(), dtype
        self.height, self.width = tile_shape(target, dtype)
        self.lanes, self.scalar = target.lanes(dtype), register_type(dtype)
        self.kind = vector(self.scalar, self.lanes)
        self.is_fused = dtype.kind == "float"

    def _function(self, name: str, parameters: str, flags: str = "") -> Function:
        return self.module.function(name, [" ".join(pair) for pair in _parameters(parameters)], flags=flags)

    def _at(self, f: Function, pointer: str, offset: Int) -> str:
        return f.at(pointer, offset, self.scalar)

    def pack(self) -> None:
        """Copy `k` by `n` elements, with `n` at most the width, into a panel. The rest of its last vector is zero."""
        f = self._function(f"pack.{self.dtype}", "k n b b_k b_n panel")
        whole = f.mul(f.div("%n", self.lanes), self.lanes)
        with f.when(f.compare("ne", "%b_n", 1)):
            with f.when(f.compare("ne", whole, "%n")), f.loop(0, "%k") as k:
                f.store(self.kind, "zeroinitializer", self._at(f, "%panel", f.add(f.mul(k, self.width), whole)))
            transposer.call(f, self.dtype.itemsize, "%b", "%b_n", "%panel", self.width, "%n", "%k")
            f.leave()
        masks = [f.first_lanes(f.sub("%n", start), self.lanes) for start in range(0, self.width, self.lanes)]
        with f.loop(0, "%k") as k:
            source, row = self._at(f, "%b", f.mul(k, "%b_k")), self._at(f, "%panel", f.mul(k, self.width))
            for n, mask in enumerate(masks):
                values = f.load(self.kind, self._at(f, source, n * self.lanes), mask)
                f.store(self.kind, values, self._at(f, row, n * self.lanes))

    def panel(self, vectors: int) -> None:
        """All the rows of the first operand against one panel."""
        f = self._function(f"panel{vectors}", "m n k a a_m a_k b b_k c c_m adds queue", "internal")
        mask = f.first_lanes(f.sub("%n", (vectors - 1) * self.lanes), self.lanes)
        done = f.variable("i64", 0)
        for height in (self.height, 4, 2, 1):
            with f.repeat() as go_on_if:
                row = done.get()
                left = f.sub("%m", row)
                fits = f.compare("sge", left, height)
                if height == self.height:  # two tiles of 4 keep the units busier than 6 and 2
                    fits = f.op(f"and i1 {fits}, {f.compare('ne', left, 8)}")
                go_on_if(fits)
                a, c = self._at(f, "%a", f.mul(row, "%a_m")), self._at(f, "%c", f.mul(row, "%c_m"))
                self._tile(f, a, c, height, vectors, mask)
                done.set(f.add(row, height))

    def _tile(self, f: Function, a: str, c: str, height: int, vectors: int, mask: str) -> None:
        kind, lanes = self.kind, self.lanes
        sums = [[f.variable(kind, "zeroinitializer") for _ in range(vectors)] for _ in range(height)]
        a_rows = [self._at(f, a, f.mul(row, "%a_m")) for row in range(height)]
        c_rows = [self._at(f, c, f.mul(row, "%c_m")) for row in range(height)]
        for row in c_rows:
            for n in range(0, vectors * lanes, 64 // self.dtype.itemsize):
                f.prefetch(self._at(f, row, n), nearest=True)
        ahead, step = fetch_queue.take(f, "%queue", "%k")
        with f.loop(0, "%k") as k:
            f.prefetch(f.at(ahead, f.mul(k, step)), nearest=False)
            b, column = self._at(f, "%b", f.mul(k, "%b_k")), f.mul(k, "%a_k")
            panel_row = [f.load(kind, self._at(f, b, n * lanes)) for n in range(vectors)]
            for pointer, totals in zip(a_rows, sums, strict=True):
                left = f.splat(self.scalar, f.load(self.scalar, self._at(f, pointer, column)), lanes)
                for right, total in zip(panel_row, totals, strict=True):
                    if self.is_fused:
                        total.set(f.intrinsic("fmuladd", kind, left, right, total.get()))
                    else:
                        total.set(f.op(f"add {kind} {f.op(f'mul {kind} {left}, {right}')}, {total.get()}"))
        places = [
            (total, self._at(f, row, n * lanes), mask if n == vectors - 1 else None)
            for row, totals in zip(c_rows, sums, strict=True)
            for n, total in enumerate(totals)
        ]
        with f.when("%adds"):
            for total, pointer, part in places:
                total.set(
                    f.op(f"{'fadd' if self.is_fused else 'add'} {kind} {f.load(kind, pointer, part)}, {total.get()}")
                )
        for total, pointer, part in places:
            f.store(kind, total.get(), pointer, part)

    def _queue_for_next_panel(self, f: Function, k: Int, n: Int) -> str:
        """Past the last panel comes what lies after the columns, which a neighbouring tile is likely to want."""
        n = f.add(n, self.width)
        wraps = f.op(f"and i1 {f.compare('sge', n, '%n')}, {f.compare('slt', f.add(k, '%depth'), '%k')}")
        k, n = f.select(wraps, f.add(k, "%depth"), f.select(f.compare("sge", n, "%n"), 0, k)), f.select(wraps, 0, n)
        start, itemsize = self._at(f, "%b", f.add(f.mul(k, "%b_k"), f.mul(n, "%b_n"))), self.dtype.itemsize
        queue = f.variable("ptr", "null")
        with f.when(f.compare("eq", "%b_n", 1)):
            offsets = range(0, self.width * itemsize + 1, fetch_queue.LINE)
            queue.set(
                fetch_queue.write_queue(f, [(f.at(start, at), f.mul("%b_k", itemsize), "%depth") for at in offsets])
            )
        with f.when(f.compare("ne", "%b_n", 1)):
            whole = f.mul(f.least("%b_n", f.mul("%depth", 2)), self.width * itemsize)
            queue.set(fetch_queue.write_queue(f, [fetch_queue.contiguous(f, start, whole)]))
        return queue.get()

    def gemm(self) -> None:
        """`c = a @ b`, or `c += a @ b` if `adds`. `panel` has room for `depth` rows of a panel."""
        f = self._function(f"gemm.{self.dtype}", "m n k a a_m a_k b b_k b_n c c_m adds depth mode panel queue")
        with f.loop(0, f.intrinsic("smax", "i64", "%k", 1), "%depth") as k, f.loop(0, "%n", self.width) as n:
            depth, columns = f.least("%depth", f.sub("%k", k)), f.least(self.width, f.sub("%n", n))
            b = f.variable("ptr", self._at(f, "%b", f.add(f.mul(k, "%b_k"), f.mul(n, "%b_n"))))
            b_k = f.variable("i64", "%b_k")
            is_ragged = f.compare("ne", f.op(f"and i64 {columns}, {self.lanes - 1}"), 0)
            copies = f.select(
                is_ragged,
                f.compare("ne", "%mode", Panels.PACKED.value),
                f.compare("sge", "%mode", Panels.COPIED.value),
                "i1",
            )
            with f.when(copies):
                sizes = ("i64", depth), ("i64", columns)
                f.call("void", f"pack.{self.dtype}", *sizes, ("ptr", b.get()), *_parameters("b_k b_n panel"))
                b.set("%panel")
                b_k.set(self.width)
            queue = f.variable("ptr", "%queue")
            with f.when(f.compare("eq", "%mode", Panels.STREAMED.value)):
                queue.set(self._queue_for_next_panel(f, k, n))
            arguments = [
                *[("i64", size) for size in ("%m", columns, depth)],
                ("ptr", self._at(f, "%a", f.mul(k, "%a_k"))),
                *_parameters("a_m a_k"),
                ("ptr", b.get()),
                ("i64", b_k.get()),
                ("ptr", self._at(f, "%c", n)),
                ("i64", "%c_m"),
                ("i1", f.select(f.compare("eq", k, 0), "%adds", 1, "i1")),
                ("ptr", queue.get()),
            ]
            needed = f.div(f.add(columns, self.lanes - 1), self.lanes)
            for vectors in range(1, self.width // self.lanes + 1):
                with f.when(f.compare("eq", needed, vectors)):
                    f.call("void", f"panel{vectors}", *arguments)
