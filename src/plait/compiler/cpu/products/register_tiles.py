"""The innermost part of a matrix product: the rows of the first operand against one panel of the second.

A register tile is a few rows by a few vectors. The first operand is broadcast from wherever it lies.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from plait.base.dtypes import DType
from plait.compiler.cpu.products import fetch_queue, pairs
from plait.compiler.cpu.products.operands import UNBOUNDED, Form, Operands
from plait.compiler.cpu.target import Target
from plait.compiler.llvm.builder import Function, Int, Variable, vector
from plait.compiler.llvm.expressions import register_type

HEIGHT = 6
_TALLEST = 10  # each row takes one of the integer registers


def panel_width(target: Target, dtype: DType) -> int:
    return target.panel_bytes // dtype.itemsize


def column_step(target: Target, dtype: DType) -> int:
    """A panel's columns are rounded up to this. Some processors do the widest vectors in two halves."""
    return target.lanes(dtype) // (2 if target.has_avx512 else 1)


class Tiles:
    """Writes the code for a panel whose `n` rounds up to `columns`."""

    def __init__(self, f: Function, target: Target, form: Form, given: Operands, columns: int) -> None:
        self.f, self.target, self.form, self.given, self.scalar = f, target, form, given, register_type(form.dtype)
        lanes = target.lanes(form.dtype)
        self.vectors = {start: min(lanes, columns - start) for start in range(0, columns, lanes)}
        last = max(self.vectors)
        self.masks = {} if given.n == columns else {last: f.first_lanes(f.sub(given.n, last), self.vectors[last])}
        self.queues: tuple[str, str] | None = None
        self.is_far = False
        self.multiply_add = pairs.multiply_add if form.is_paired else self._multiply_add

    def write_plain(self, is_far: bool) -> None:
        """Tiles as tall, and if the rows are known as even, as the registers allow. `a` may be far away."""
        rows, vectors, self.is_far = self.given.m, len(self.vectors), is_far
        tallest = min(_TALLEST, (self.target.registers - vectors - 1) // vectors)
        if not isinstance(rows, int):
            return self._descend(self.f.variable("i64", 0), [tallest, 2, 1])
        short, taller = divmod(rows, -(-rows // tallest))
        for start, stop, height in (0, taller * (short + 1), short + 1), (taller * (short + 1), rows, short):
            if start < stop:
                with self.f.loop(start, stop, height) as row:
                    self._tile(row, height)

    def write(self, copy: str | None, queues: tuple[str, str]) -> None:
        """Unless `copy` is null, the first tile copies the panel there as it goes, and the others read that."""
        f, given, self.queues = self.f, self.given, queues
        done = f.variable("i64", 0)
        if copy:
            b, b_k = f.variable("ptr", given.b), f.variable("i64", given.b_k)
            with f.when(f.compare("ne", copy, "null", "ptr")):
                self.given = given._replace(k_from=-UNBOUNDED, k_to=UNBOUNDED)
                self._tile(0, HEIGHT, copy)
                done.set(HEIGHT)
                b.set(copy)
                b_k.set(panel_width(self.target, self.form.dtype))
            self.given = given._replace(b=b.get(), b_k=b_k.get())
        self._descend(done, [HEIGHT, 4, 2, 1])

    def _descend(self, done: Variable, heights: list[int]) -> None:
        """Take the rows that are not yet done in tiles of each height in turn."""
        f = self.f
        for height in heights:
            with f.repeat() as go_on_if:
                row = done.get()
                left = f.sub(self.given.m, row)
                fits = f.compare("sge", left, height)
                if height == HEIGHT and 4 in heights:  # two tiles of 4 keep the units busier than 6 and 2
                    fits = f.op(f"and i1 {fits}, {f.compare('ne', left, 8)}")
                go_on_if(fits)
                self._tile(row, height)
                done.set(f.add(row, height))

    def _at(self, pointer: str, offset: Int) -> str:
        return self.f.at(pointer, offset, self.scalar)

    def _a_offset(self, index: Int, step: Int) -> Int:
        f = self.f
        if not self.form.is_listed:
            return f.mul(index, step)
        return f.load("i64", f.at(f.op(f"inttoptr i64 {step} to ptr"), index, "i64"))

    def _tile(self, top: Int, height: int, copy: str | None = None) -> None:
        f, given, rows = self.f, self.given, [self.f.add(top, row) for row in range(height)]
        kinds = {start: vector(self.scalar, lanes) for start, lanes in self.vectors.items()}
        sums = [{start: f.variable(kind, "zeroinitializer") for start, kind in kinds.items()} for _ in rows]
        a_rows = [self._at(given.a, self._a_offset(row, given.a_m)) for row in rows]
        c_rows = [self._at(given.c, f.mul(row, given.c_m)) for row in rows]
        for row in c_rows if self.queues else ():
            for start in range(0, sum(self.vectors.values()), fetch_queue.LINE // self.form.dtype.itemsize):
                f.prefetch(self._at(row, start), nearest=True)
        read_masks = self.masks if self.target.has_avx512 or not self.queues else {}
        with self._steps(rows) as k:
            b_row, column = self._at(given.b, f.mul(k, given.b_k)), self._a_offset(k, given.a_k)
            right = {n: f.load(kind, self._at(b_row, n), read_masks.get(n)) for n, kind in kinds.items()}
            if copy:
                copied_row = self._at(copy, f.mul(k, panel_width(self.target, self.form.dtype)))
                for n, kind in kinds.items():
                    f.store(kind, right[n], self._at(copied_row, n))
            for pointer, totals in zip(a_rows, sums, strict=True):
                widest = f.splat(self.scalar, f.load(self.scalar, self._at(pointer, column)), self.vectors[0])
                if len(set(kinds.values())) > 1:  # or LLVM would broadcast again for the half, in place of a multiply
                    widest = f.op(f'call {kinds[0]} asm "", "=v,0"({kinds[0]} {widest})')
                for n, total in totals.items():
                    is_widest = kinds[n] == kinds[0]
                    left = widest if is_widest else f.shuffle(kinds[0], widest, "poison", range(self.vectors[n]))
                    total.set(self.multiply_add(f, kinds[n], left, right[n], total.get()))
        places = [
            (total, self._at(row, n), self.masks.get(n))
            for row, totals in zip(c_rows, sums, strict=True)
            for n, total in totals.items()
        ]
        if given.adds != "false":
            add = "fadd" if self.form.dtype.kind == "float" else "add"
            with f.when(given.adds):
                for total, pointer, mask in places:
                    total.set(f.op(f"{add} {total.kind} {f.load(total.kind, pointer, mask)}, {total.get()}"))
        if self.queues and self.form.dtype.kind == "float":
            # A sum that underflows to -0.0 may lose its sign to a zero term, and which are skipped follows the tiles.
            for total, _, _ in places:
                total.set(f.op(f"fadd {total.kind} {total.get()}, zeroinitializer"))
        for total, pointer, mask in places:
            f.store(total.kind, total.get(), pointer, mask)

    @contextmanager
    def _steps(self, rows: list[Int]) -> Iterator[Int]:
        """The loop along `k`, which stops now and then to prefetch."""
        f, given = self.f, self.given
        first: Int = 0
        last, turn, fetches = given.k, fetch_queue.LINE // self.form.dtype.itemsize, []
        if self.queues:
            first = f.intrinsic("smax", "i64", f.add(rows[0], given.k_from), 0)
            last, turn = f.least(f.add(rows[-1], given.k_to), given.k), 6 * 256 // max(128, self.target.panel_bytes)
            turns = f.div(f.intrinsic("smax", "i64", f.add(f.sub(last, first), turn - 1), 0), turn)
            fetches.append(fetch_queue.take(f, self.target, self.queues, turns))
        if (self.queues or self.is_far) and not self.form.is_listed:
            fetches.append(self._later_rows(rows))
        with f.loop(first, last, turn) if fetches else nullcontext(first) as start:
            for fetch in fetches:
                fetch(start)
            with f.loop(start, f.least(f.add(start, turn), last) if fetches else last) as k:
                yield k

    def _later_rows(self, rows: list[Int]) -> Callable[[Int], None]:
        """Code to fetch a later tile's part of `a`. No processor foresees so many short runs that are read in step."""
        f, given = self.f, self.given
        ahead = f.select(f.compare("eq", given.a_k, 1), len(rows), 4 * len(rows))  # by columns, tiles share lines
        later = self._at(given.a, f.mul(f.add(rows[0], ahead), given.a_m))
        apart = f.intrinsic("smax", "i64", given.a_m, given.a_k)

        def fetch(k: Int) -> None:
            start = self._at(later, f.mul(k, given.a_k))
            for n in range(len(rows)):
                f.prefetch(self._at(start, f.mul(n, apart)), nearest=False)

        return fetch

    def _multiply_add(self, f: Function, kind: str, left: str, right: str, total: str) -> str:
        if self.form.dtype.kind == "float":
            return f.intrinsic("fmuladd", kind, left, right, total)
        return f.op(f"add {kind} {f.op(f'mul {kind} {left}, {right}')}, {total}")
