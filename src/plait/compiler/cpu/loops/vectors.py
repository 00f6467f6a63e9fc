"""What a CPU's expressions need: vectors that move as blocks of memory where they can, and guarded loads."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from plait.base import dims, dtypes, expr
from plait.base.dims import Dim
from plait.base.expr import Expr
from plait.compiler.cpu.target import Target
from plait.compiler.llvm.builder import Function, Int, flags_for, mangled, parts_of, vector, vector_of
from plait.compiler.llvm.expressions import Emitter, memory_type, register_type

LONGEST_READ_STEP, LONGEST_WRITE_STEP = 9, 4
"""Up to these strides a vector moves as a block of memory, which is far quicker than a gather or a scatter."""


class VectorEmitter(Emitter):
    def __init__(self, f: Function, pointers: Mapping[Any, str], atoms: Mapping[Any, Int], target: Target) -> None:
        super().__init__(f, pointers, atoms)
        self.target = target
        self.neighbours: set[Expr] = set()
        """Loads that are all safe to make. Those that interleave share one block."""

    def _emit(self, node: Expr, lanes: int) -> str:
        if node.op == "scalef":
            return self._scalef(node, lanes)
        return self._guarded(node, lanes) if node.op == "guarded" else super()._emit(node, lanes)

    def _scalef(self, node: Expr, lanes: int) -> str:
        """LLVM has this instruction only for whole registers."""
        f, scalar, whole = self.f, register_type(node.dtype), self.target.lanes(node.dtype)
        count, kind = max(lanes, whole), vector(scalar, whole)
        values = [self.value(arg, lanes) for arg in node.args]
        if lanes == 1:
            values = [f.splat(scalar, value, whole) for value in values]
        elif lanes < whole:
            values = [f.shuffle(vector(scalar, lanes), v, "poison", [n % lanes for n in range(whole)]) for v in values]
        name = f"llvm.x86.avx512.mask.scalef.p{'s' if scalar == 'float' else 'd'}.512"
        options = (kind, "zeroinitializer"), (f"i{whole}", -1), ("i32", 4)  # no mask, and the usual rounding
        parts = [
            f.call(kind, name, *[(kind, f.part(vector(scalar, count), v, start, whole)) for v in values], *options)
            for start in range(0, count, whole)
        ]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts, whole = [f.shuffle(vector(scalar, whole), a, b, range(2 * whole)) for a, b in pairs], 2 * whole
        return f.part(vector(scalar, count), parts[0], 0, lanes)

    def _guarded(self, node: Expr, lanes: int) -> str:
        f, (inside, outside, *margins) = self.f, node.args
        kind, narrowed = vector(register_type(node.dtype), lanes), self.lanes
        usual = self.value(outside, lanes)
        result = f.variable(kind, usual)
        tests: dict[int, Expr] = {}
        for margin in margins:
            width = self.width(margin.unknowns)
            tests[width] = tests[width] & (margin >= 0) if width in tests else margin >= 0
        needed = self.value(tests.pop(1)) if 1 in tests else "true"
        if tests:
            flags = self.real(self.value(tests[lanes]))
            narrowed, needed = (
                dataclasses.replace(narrowed, mask=flags, steps=None),
                f.both(needed, f.any(flags, lanes)),
            )
        with f.when(needed), self.scope({}, narrowed):
            value = self.value(inside, lanes)
            result.set(f.op(f"select {flags_for(kind)} {flags}, {kind} {value}, {kind} {usual}") if tests else value)
        return result.get()

    def _steps(self, offset: Dim, lanes: int) -> tuple[int, int] | None:
        """How far the offset moves from one step of the lanes' variable to the next, and along their inner axis."""
        var, inner = self.lanes.var, self.lanes.inner
        if lanes == 1 or var is None:
            return 1, 0
        step, within = dims.stride(offset, var), dims.stride(offset, inner) if inner else 0
        return (step, within) if isinstance(step, int) and isinstance(within, int) else None

    def _is_contiguous(self, offset: Dim, lanes: int) -> bool:
        return self._steps(offset, lanes) == ((self.lanes.row, 1) if lanes > 1 and self.lanes.inner else (1, 0))

    def load(self, buffer: Any, offset: Dim, lanes: int) -> str:
        f, kind, steps = self.f, vector(memory_type(buffer.dtype), lanes), self._steps(offset, lanes)
        if self._is_contiguous(offset, lanes):
            pointer, real, mask = self.address(buffer, offset), self.lanes.steps, self.lanes.mask if lanes > 1 else None
            if mask and isinstance(real, int):
                value = self._read_first(kind, pointer, real * self.lanes.row)
            else:
                value = f.load(kind, pointer, mask)
        elif steps and self.lanes.inner:
            value = self._read_rows(buffer, offset, *steps)
        elif steps and abs(steps[0]) <= LONGEST_READ_STEP and self.lanes.steps is not None:
            value = self._read_strided(buffer, offset, steps[0], self.lanes.steps)
        else:
            suffix, *arguments = self._scattered(buffer, offset, lanes)
            value = f.call(kind, f"llvm.masked.gather.{suffix}", *arguments, (kind, "zeroinitializer"))
        return f.compare("ne", value, "zeroinitializer", kind) if buffer.dtype is dtypes.bool_ else value

    def _read_rows(self, buffer: Any, offset: Dim, step: int, within: int) -> str:
        """For lanes that hold a fixed number of whole rows."""
        assert isinstance(self.lanes.steps, int)
        places = [row * step + n * within for row in range(self.lanes.steps) for n in range(self.lanes.row)]
        low, reach = min(places), max(places) - min(places) + 1
        kind = vector(memory_type(buffer.dtype), max(2, power_of_two(reach)))
        block = self._read_first(kind, self.address(buffer, offset + low), reach)
        return self.f.shuffle(
            kind, block, "poison", [p - low for p in places] + [-1] * (self.lanes.count - len(places))
        )

    def _read_strided(self, buffer: Any, offset: Dim, step: int, real: Int) -> str:
        f, lanes, size, scalar = self.f, self.lanes.count, abs(step), memory_type(buffer.dtype)
        before = max(n for n in range(size) if not n or expr.load(buffer, offset - n) in self.neighbours)
        first, kind = offset - before, vector(scalar, width := lanes * power_of_two(size))
        last = max(n for n in range(size) if n == before or expr.load(buffer, first + n) in self.neighbours)
        if (buffer, first, last) not in self._known:
            start = self.address(buffer, first + min(0, (lanes - 1) * step))
            end = f.add(f.mul(f.sub(real if step > 0 else lanes, 1), size), last + 1)
            if step > 0 or real == lanes:
                self._known[buffer, first, last] = self._read_first(kind, start, end)
            else:  # the real lanes are at the block's end
                late = f.op(f"xor <{width} x i1> {f.first_lanes(f.mul(f.sub(lanes, real), size), width)}, splat (i1 1)")
                self._known[buffer, first, last] = f.load(kind, start, f.both(late, f.first_lanes(end, width), width))
        block = self._known[buffer, first, last]
        places = range(before, before + lanes * size, size)
        return f.shuffle(kind, block, "poison", places[::-1] if step < 0 else places)

    def _read_first(self, kind: str, pointer: str, count: Int) -> str:
        """Where no instruction masks a load, LLVM would read the lanes one by one."""
        f, (scalar, lanes) = self.f, parts_of(kind)
        can_mask = self.target.has_avx512 or (self.target.vector_bytes == 32 and scalar not in ("i8", "i16"))
        if can_mask or not isinstance(count, int):
            return f.load(kind, pointer, f.first_lanes(count, lanes))
        result = "zeroinitializer"
        for start, size in _halvings(count):
            piece = f"<{size} x {scalar}>"
            wide = f.shuffle(
                piece, f.load(piece, f.at(pointer, start, scalar)), "poison", [n % size for n in range(lanes)]
            )
            result = f.shuffle(kind, result, wide, [n + lanes * (start <= n < start + size) for n in range(lanes)])
        return result

    def store(self, buffer: Any, offset: Dim, value: str, lanes: int) -> None:
        f, scalar, real = self.f, memory_type(buffer.dtype), self.lanes.steps
        kind, steps, mask = vector(scalar, lanes), self._steps(offset, lanes), self.lanes.mask if lanes > 1 else None
        if buffer.dtype is dtypes.bool_:
            value = self.convert(value, dtypes.bool_, dtypes.uint8, lanes)
        if self._is_contiguous(offset, lanes):
            if mask and real is not None and not self.target.has_avx512:
                self._write_first(kind, value, self.address(buffer, offset), f.mul(real, self.lanes.row))
            else:
                f.store(kind, value, self.address(buffer, offset), mask)
        elif steps and 1 < (step := steps[0]) <= LONGEST_WRITE_STEP and mask is None and not self.lanes.inner:
            places = range(lanes * power_of_two(step))
            spread = f.shuffle(kind, value, "poison", [min(place // step, lanes - 1) for place in places])
            mask = vector_of("i1", [int(place % step == 0 and place < lanes * step) for place in places])
            f.store(vector(scalar, len(places)), spread, self.address(buffer, offset), mask)
        else:
            suffix, *arguments = self._scattered(buffer, offset, lanes)
            f.call("void", f"llvm.masked.scatter.{suffix}", (kind, value), *arguments)

    def _write_first(self, kind: str, value: str, pointer: str, count: Int) -> None:
        """Without mask registers, a few plain stores are several times quicker than a masked one."""
        f, (scalar, lanes) = self.f, parts_of(kind)
        if isinstance(count, int):
            for start, size in _halvings(count):
                f.store(vector(scalar, size), f.part(kind, value, start, size), f.at(pointer, start, scalar))
            return
        with f.when(f.compare("sge", count, lanes)):
            f.store(kind, value, pointer)
        with f.when(f.compare("slt", count, lanes)):
            f.store(kind, value, pointer, f.first_lanes(count, lanes))

    def _scattered(self, buffer: Any, offset: Dim, lanes: int) -> Sequence[Any]:
        """The suffix, pointers and mask of a gather or scatter."""
        scalar, offsets = memory_type(buffer.dtype), self.value(expr.index(offset), lanes)
        pointers = self.f.op(f"getelementptr {scalar}, ptr {self.pointers[buffer]}, <{lanes} x i64> {offsets}")
        mask = (f"<{lanes} x i1>", self.lanes.mask or "splat (i1 1)")
        return f"{mangled(vector(scalar, lanes))}.v{lanes}p0", (f"<{lanes} x ptr> align 1", pointers), mask


def _halvings(count: int) -> list[tuple[int, int]]:
    """The starts and sizes of the ever smaller powers of two that make up `count`."""
    sizes = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    return [(count & -2 * size, size) for size in sizes]


def power_of_two(count: int) -> int:
    """The least one that is not below `count`."""
    return 1 << (count - 1).bit_length()
