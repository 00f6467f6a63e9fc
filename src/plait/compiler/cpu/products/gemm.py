"""The matrix product that all programs share. It walks through the second operand a panel at a time."""

from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial

from plait.compiler.cpu import transposer
from plait.compiler.cpu.products import fetch_queue, pairs
from plait.compiler.cpu.products.operands import PARAMETERS, UNBOUNDED, Form, Operands
from plait.compiler.cpu.products.register_tiles import HEIGHT, Tiles, column_step, panel_width
from plait.compiler.cpu.target import Target
from plait.compiler.llvm.builder import Function, Int, Module, Variable, vector
from plait.compiler.llvm.expressions import register_type
from plait.compiler.llvm.jit import Unit

_COLLIDING_BYTES = 2048  # rows that are a multiple of this apart push one another out of the cache


class Panels(IntEnum):
    """How the second operand is read."""

    PACKED = 0  # it is in panels already
    DIRECT = 1  # where it lies
    STREAMED = 2  # each panel is prefetched during the one before, and copied if many rows share it


@cache
def routines(target: Target, form: Form) -> dict[str, Unit]:
    """`gemm.<form>` and `pack.<form>`."""
    writer = _Writer(target, form)
    writer.pack()
    writer.gemm()
    imports = transposer.routines(target, form.dtype.itemsize)
    return target.routines(writer.module, [f"gemm.{form.name}", f"pack.{form.name}"], imports)


@cache
def panel_routine(target: Target, form: Form, columns: int) -> dict[str, Unit]:
    """All the rows against a panel of this many columns. Few programs need every width, so each is compiled apart.

    Only a whole panel is copied as it is read: a narrower one is the last of its rows, and counts for little.
    """
    module = Module()
    f = _function(module, f"panel{columns}.{form.name}", "ptr %copy, ptr %queue, ptr %later")
    copy = "%copy" if columns == panel_width(target, form.dtype) else None
    Tiles(f, target, form, PARAMETERS, columns).write(copy, ("%queue", "%later"))
    return target.routines(module, [f.name])


def _function(module: Module, name: str, extras: str) -> Function:
    return module.function(name, [*[f"{kind} {x}" for kind, x in PARAMETERS.arguments()], extras])


def _either(f: Function, first: str, second: str) -> str:
    return f.op(f"or i1 {first}, {second}")


class _Writer:
    def __init__(self, target: Target, form: Form) -> None:
        self.module, self.target, self.form, dtype = Module(), target, form, form.dtype
        self.width, self.step = panel_width(target, dtype), column_step(target, dtype)
        self.lanes, self.scalar = target.lanes(dtype), register_type(dtype)
        self.kind = vector(self.scalar, self.lanes)

    def _at(self, f: Function, pointer: str, offset: Int) -> str:
        return f.at(pointer, offset, self.scalar)

    def pack(self) -> None:
        """Copy `k` by `n` elements, with `n` at most the width, into a panel. The rest of its last vector is zero."""
        f = self.module.function(f"pack.{self.form.name}", ["i64 %k, i64 %n, ptr %b, i64 %b_k, i64 %b_n, ptr %panel"])
        whole = f.mul(f.div("%n", self.lanes), self.lanes)
        with f.when(f.compare("ne", "%b_n", 1)):
            with f.when(f.compare("ne", whole, "%n")), f.loop(0, "%k") as k:
                f.store(self.kind, "zeroinitializer", self._at(f, "%panel", f.add(f.mul(k, self.width), whole)))
            transposer.call(f, self.form.dtype.itemsize, "%b", "%b_n", "%panel", self.width, "%n", "%k")
            f.leave()
        masks = [f.first_lanes(f.sub("%n", start), self.lanes) for start in range(0, self.width, self.lanes)]
        with f.loop(0, "%k") as k:
            source, row = self._at(f, "%b", f.mul(k, "%b_k")), self._at(f, "%panel", f.mul(k, self.width))
            for n, mask in enumerate(masks):
                values = f.load(self.kind, self._at(f, source, n * self.lanes), mask)
                f.store(self.kind, values, self._at(f, row, n * self.lanes))

    def gemm(self) -> None:
        """`c = a @ b`, or `c += a @ b` if `adds`. Row `i` of `c` is needed only up to `i + n_to`.

        If it `doubts` that `a` is zero outside its band, it looks.
        `panel` has room for `depth` rows of a panel, and the queue `later` is prefetched when nothing else is.
        `table` has the routine for each width of panel that can come up.
        """
        extras = "i1 %doubts, i64 %n_to, i64 %depth, i64 %mode, ptr %table, ptr %panel, ptr %later"
        f = _function(self.module, f"gemm.{self.form.name}", extras)
        if self.form.is_paired:
            self._unless_tiny(f)
        whole = self._skipping_zeros(f) if self.form.dtype.kind == "float" else PARAMETERS
        with f.loop(0, f.intrinsic("smax", "i64", "%k", 1), "%depth") as k:
            part = whole.terms(f, self.form, k, "%depth")
            is_idle = f.both(part.adds, f.compare("sle", f.add("%m", part.k_to), 0))
            rows = f.select(is_idle, 0, f.select(part.adds, f.least("%m", f.sub(part.k, part.k_from)), "%m"))
            with f.when(f.compare("sgt", rows, 0)), f.loop(0, f.least("%n", f.add("%m", "%n_to")), self.width) as n:
                self._one_panel(f, part._replace(m=rows).columns(f, self.form, n, self.width), k, n)

    def _unless_tiny(self, f: Function) -> None:
        """If pairs could make a subnormal number, do the whole product without the instruction for them, and return."""
        matrices = ("%a", "%m", "%a_m", "%k"), ("%b", "%k", "%b_k", "%n")
        is_safe = pairs.are_safe(f, *[pairs.least_exponent(f, self.lanes, *matrix) for matrix in matrices])
        with f.when(f.op(f"xor i1 {is_safe}, true"), unlikely=True):
            with f.loop(0, "%k", "%depth") as k, f.loop(0, "%n", self.lanes) as n:
                part = PARAMETERS.terms(f, self.form, k, "%depth").columns(f, self.form, n, self.lanes)
                tiles = Tiles(f, self.target, self.form, part, self.lanes)
                tiles.multiply_add = pairs.multiply_add_apart
                tiles.write(None, ("%later", "%later"))
            f.leave()

    def _skipping_zeros(self, f: Function) -> Operands:
        """Keep the band of `a` only if every term that it leaves out is zero."""
        is_cut = _either(f, f.compare("sgt", f.add("%m", "%k_from"), 0), f.compare("slt", "%k_to", "%k"))
        is_needed = f.variable("i1", "false")
        with f.when(is_cut, unlikely=True):
            with f.when("%doubts"):
                is_needed.set(self._is_filled_outside(f))
            with f.when(f.compare("eq", is_needed.get(), 0, "i1")):
                is_needed.set(self._could_make_nans(f))
        k_from, k_to = f.select(is_needed.get(), -UNBOUNDED, "%k_from"), f.select(is_needed.get(), UNBOUNDED, "%k_to")
        return PARAMETERS._replace(k_from=k_from, k_to=k_to)

    def _is_filled_outside(self, f: Function) -> str:
        """Whether `a` holds more than zeros outside its band. One of its strides is 1, and it is read along that."""
        by_rows = f.compare("eq", "%a_k", 1)
        turned = "%k", "%m", "%a_k", f.sub(1, "%k_to"), f.sub(1, "%k_from")
        lines, length, stride, start, stop = map(
            partial(f.select, by_rows), ("%m", "%k", "%a_m", "%k_from", "%k_to"), turned
        )
        found = f.variable("i1", "false")
        with f.loop(0, lines) as i, f.when(f.compare("eq", found.get(), 0, "i1")):
            before, after = (f.least(f.intrinsic("smax", "i64", f.add(i, end), 0), length) for end in (start, stop))
            line, flags = self._at(f, "%a", f.mul(i, stride)), self._flags(f)
            for low, high in (0, before), (after, length):
                self._flag_nonzeros(f, flags, line, low, high, lambda values: values)
            found.set(f.any(flags.get(), self.lanes))
        return found.get()

    def _could_make_nans(self, f: Function) -> str:
        """Whether a row of `b` that meets a zero from outside the band holds an infinity or a NaN."""
        has_start, flags = f.compare("sgt", f.add("%m", "%k_from"), 0), self._flags(f)
        with f.loop(f.select(has_start, 0, f.intrinsic("smax", "i64", "%k_to", 0)), "%k") as k:
            row = self._at(f, "%b", f.mul(k, "%b_k"))
            self._flag_nonzeros(f, flags, row, 0, "%n", lambda values: f.op(f"fsub {self.kind} {values}, {values}"))
        return f.any(flags.get(), self.lanes)

    def _flags(self, f: Function) -> Variable:
        return f.variable(vector("i1", self.lanes), "zeroinitializer")

    def _flag_nonzeros(
        self, f: Function, flags: Variable, line: str, start: Int, stop: Int, change: Callable[[str], str]
    ) -> None:
        """Set the lanes in which `change` makes anything but zero of a range of elements."""
        middle = f.sub(stop, f.op(f"urem i64 {f.sub(stop, start)}, {self.lanes}"))
        for span, mask in ((start, middle), None), ((middle, stop), f.first_lanes(f.sub(stop, middle), self.lanes)):
            with f.loop(*span, self.lanes) as at:
                values = change(f.load(self.kind, self._at(f, line, at), mask))
                nonzeros = f.op(f"fcmp une {self.kind} {values}, zeroinitializer")
                flags.set(f.op(f"or {flags.kind} {flags.get()}, {nonzeros}"))

    def _one_panel(self, f: Function, x: Operands, k: Int, n: Int) -> None:
        b, b_k = f.variable("ptr", x.b), f.variable("i64", x.b_k)
        copies, queue = f.variable("i1", "false"), f.variable("ptr", "%later")
        with f.when(f.compare("eq", "%mode", Panels.STREAMED.value)):
            queue.set(self._queue_for_next_panel(f, k, n))
            collides = f.compare("eq", f.op(f"urem i64 %b_k, {_COLLIDING_BYTES // self.form.dtype.itemsize}"), 0)
            # A panel one line wide would take two for each row where it lies.
            least_rows = f.select(collides, 2, 20) if self.target.panel_bytes > fetch_queue.LINE else 2
            copies.set(f.compare("sgt", x.m, f.mul(least_rows, HEIGHT)))
        packs = _either(f, f.compare("ne", x.b_n, 1), f.both(copies.get(), f.compare("slt", "%n_to", "%n")))
        if not self.target.has_avx512:
            packs = _either(f, packs, f.compare("ne", f.op(f"urem i64 {x.n}, {self.step}"), 0))
        with f.when(f.both(packs, f.compare("ne", "%mode", Panels.PACKED.value))):
            source = ("i64", x.k), ("i64", x.n), ("ptr", x.b), ("i64", x.b_k), ("i64", x.b_n)
            f.call("void", f"pack.{self.form.name}", *source, ("ptr", "%panel"))
            b.set("%panel")
            b_k.set(self.width)
            copies.set("false")
        x = x._replace(b=b.get(), b_k=b_k.get())
        extras = [("ptr", each) for each in (f.select(copies.get(), "%panel", "null", "ptr"), queue.get(), "%later")]
        # Where `c` is a triangle, the rows that need only a part of the panel go first, a vector more each time.
        slant = f.sub(n, "%n_to")
        top = f.variable("i64", f.intrinsic("smax", "i64", f.add(slant, 1), 0))
        with f.repeat() as go_on_if:
            go_on_if(f.compare("slt", row := top.get(), x.m))
            needed = f.least(f.mul(f.div(f.add(f.sub(row, slant), self.lanes - 1), self.lanes), self.lanes), x.n)
            top.set(f.select(f.compare("eq", needed, x.n), x.m, f.least(f.add(f.add(slant, needed), 1), x.m)))
            arguments = x._replace(n=needed).rows(f, self.form, row, top.get()).arguments() + extras
            routine = f.load("ptr", f.at("%table", f.div(f.sub(needed, 1), self.step), "ptr"))
            f.do(f"call void {routine}({', '.join(f'{kind} {value}' for kind, value in arguments)})")

    def _queue_for_next_panel(self, f: Function, k: Int, n: Int) -> str:
        """Past the last panel comes what lies after the columns, which a neighbouring tile is likely to want."""
        n = f.add(n, self.width)
        wraps = f.both(f.compare("sge", n, "%n"), f.compare("slt", f.add(k, "%depth"), "%k"))
        k, n = f.select(wraps, f.add(k, "%depth"), f.select(f.compare("sge", n, "%n"), 0, k)), f.select(wraps, 0, n)
        start, itemsize = self._at(f, "%b", f.add(f.mul(k, "%b_k"), f.mul(n, "%b_n"))), self.form.dtype.itemsize
        queue = f.variable("ptr", "null")
        with f.when(f.compare("eq", "%b_n", 1)):  # a line that two panels share came with the first
            rows = f.at(start, fetch_queue.LINE - 1), f.mul("%b_k", itemsize), "%depth"
            queue.set(fetch_queue.write_queue(f, [rows]))
        with f.when(f.compare("ne", "%b_n", 1)):
            whole = f.mul(f.least("%b_n", f.mul("%depth", 2)), self.width * itemsize)
            queue.set(fetch_queue.write_queue(f, [fetch_queue.contiguous(f, self.target, start, whole)]))
        return queue.get()
