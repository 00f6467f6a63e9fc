"""Emits a kernel as the code of one thread. Its parameters are the buffers that it writes, then those that it reads."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import NamedTuple

from plait.base import dtypes, expr
from plait.base.dims import Dim, Var
from plait.base.dtypes import DType
from plait.base.expr import Expr
from plait.compiler.gpu import forms, teams
from plait.compiler.gpu.expressions import DeviceEmitter, expand
from plait.compiler.gpu.kernels import Kernel, passes
from plait.compiler.gpu.spaces import has_columns
from plait.compiler.llvm.builder import Function, Int, Module, Variable, vector
from plait.compiler.llvm.expressions import Lanes, identity, register_type
from plait.compiler.program import Stage

_SHORT_SUM = 128  # the most terms that one float32 takes; longer sums are emptied into a float64 at each trip


def emit(module: Module, kernel: Kernel) -> Function:
    """The function is named `kernel`."""
    pointers = {buffer: f"%b{n}" for n, buffer in enumerate(kernel.writes + kernel.reads)}
    shared = {each for buffer in kernel.writes if buffer.overwrites for each in (buffer, buffer.overwrites)}
    marks = dict.fromkeys(kernel.reads, "noalias readonly") | dict.fromkeys(kernel.writes, "noalias")
    parameters = [f"ptr {'' if buffer in shared else marks[buffer]} {name}" for buffer, name in pointers.items()]
    f = module.function("kernel", parameters, flags="ptx_kernel")
    f.header += f' "nvvm.reqntid"="{kernel.layout.threads}"'
    e, space, layout = DeviceEmitter(f, pointers, kernel.starts, {}), kernel.space, kernel.layout
    if kernel.guard:
        with f.when(e.load(kernel.guard, 0, 1), unlikely=True):
            f.leave()
    place = teams.locate(f, space, layout)
    whole, rest = divmod(space.rows, layout.lanes)
    if space.columns == 1 and rest:
        with f.when(f.compare("sge", place.row, whole), unlikely=True):
            _Writer(e, kernel, place._replace(row=f.sub(place.row, whole)), 1, rest, whole * layout.lanes).write()
            f.leave()
    _Writer(e, kernel, place, layout.lanes, whole if space.across else space.rows, 0).write()
    return f


class _Chunk(NamedTuple):
    """One vector of a row. A thread that is past the end works on the last one, and its results are dropped."""

    e: DeviceEmitter
    is_real: str | None


class _Writer:
    def __init__(self, e: DeviceEmitter, kernel: Kernel, place: teams.Place, lanes: int, rows: int, start: int) -> None:
        """The threads cover `rows` rows, or vectors of rows, from `start` on."""
        self.f = f = e.f
        self.kernel, self.place = kernel, place
        space, lane = kernel.space, Var("lane", lanes)
        self.columns = space.columns if space.across else space.columns // lanes
        row, self.column = Var("rows", rows), Var("columns", self.columns)
        bindings: dict[Var, Dim] = {space.row: row.dim + start, space.column: self.column.dim}
        if lanes > 1:
            wide = space.row if space.across else space.column
            bindings[wide] = bindings[wide] * lanes + lane.dim
        self.stages = [s.substituted(bindings, s.axes, (self.column,) if s.over else ()) for s in kernel.stages]
        self.values = {stage: expand(stage.value) for stage in self.stages}
        self.lanes, self.row_lanes = lanes, lanes if space.across else 1
        is_real: str | None = f.compare("slt", place.row, rows)
        if kernel.layout.team == 1:  # nobody waits for this thread
            with f.when(f.compare("sge", place.row, rows)):
                f.leave()
            is_real = None
        position = f.least(place.row, rows - 1) if is_real else place.row
        self.row = _Chunk(e.inner({row: position, lane: 0, space.split: place.split}), is_real)
        self.row.e.lanes = Lanes(lane, lanes)
        self.held: list[_Chunk] = []

    def write(self) -> None:
        levels = passes(self.stages)
        for level in range(max(levels.values()) + 1):
            stages = [stage for stage in self.stages if levels[stage] == level]
            singles = [stage for stage in stages if not has_columns(stage)]
            self._load_ahead(singles, [self.row])
            for stage in singles:
                self._finish(stage, self.row.e.value(forms.unwrapped(self.values[stage]), self.row_lanes))
            if wide := [stage for stage in stages if has_columns(stage)]:
                self._pass(wide)

    def _load_ahead(self, stages: Sequence[Stage], chunks: Sequence[_Chunk]) -> None:
        """Loads that start together wait for memory together."""
        made = {stage.out for stage in stages}
        loads = [x for stage in stages for x in stage.loads if x.attr[0] not in made and not expr.lookups(x.position)]
        for chunk in chunks:
            for load in loads:
                chunk.e.value(load)

    def _pass(self, stages: list[Stage]) -> None:
        """One walk along the row."""
        f, e, layout = self.f, self.row.e, self.kernel.layout
        totals = {stage: self._total(stage) for stage in stages if stage.over}
        value = self.values[stages[0]]
        stop: Int = e.value(value.args[0]) if value.op == "first" else self.columns
        e.hoist([forms.unwrapped(self.values[stage]) for stage in stages])
        with self._trips(stop) as chunks:
            self._load_ahead(stages, chunks)
            for stage in stages:
                if stage.is_running:
                    self._run(stage, chunks, *totals.pop(stage))
                elif stage.over:
                    self._accumulate(stage, chunks, *totals[stage])
                else:
                    for chunk in chunks:
                        result = chunk.e.value(self.values[stage], self.lanes)
                        self._put(stage, chunk, result, stage.value.dtype, self.lanes, self.row.is_real)
        for stage, (total, dtype) in totals.items():
            assert stage.combine
            combine, scalar = partial(e.combine, stage.combine, dtype, lanes=1), register_type(dtype)
            parts = e.split(total.get(), scalar, self.lanes)
            parts = parts if self.kernel.space.across else [reduce(combine, parts)]
            parts = teams.combine(f, self.place, layout, parts, scalar, combine)
            self._finish(stage, e.convert(e.join(parts, scalar), dtype, stage.value.dtype, self.row_lanes))

    @contextmanager
    def _trips(self, stop: Int) -> Iterator[list[_Chunk]]:
        f, layout = self.f, self.kernel.layout
        reach = layout.team * self.kernel.space.splits
        first, stride = f.add(f.mul(self.place.split, layout.team), self.place.member), reach * layout.unroll

        def chunk(start: Int, n: int) -> _Chunk:
            position = f.add(f.add(first, start), n * reach)
            if isinstance(stop, int) and (layout.trips - 1) * stride + (n + 1) * reach <= stop:
                return _Chunk(self.row.e.inner({self.column: position}), None)
            inside = f.least(position, f.sub(stop, 1))
            return _Chunk(self.row.e.inner({self.column: inside}), f.compare("slt", position, stop))

        if layout.trips == 1 and isinstance(stop, int):
            self.held = self.held or [chunk(0, n) for n in range(layout.unroll)]
            for each in self.held:
                each.e.learn(self.row.e)
            yield self.held
        else:
            with f.loop(0, stop, stride) as start:
                yield [chunk(start, n) for n in range(layout.unroll)]

    def _neutral(self, stage: Stage, dtype: DType) -> str:
        assert stage.combine
        if stage.combine == "add" and dtype.kind == "float" and (stage.update or stage.is_running):
            return self.row.e.value(expr.constant(-0.0, dtype), self.lanes)  # which leaves even -0.0 as it is
        start = identity(stage.combine, dtype)
        return self.f.splat(register_type(dtype), start, self.lanes) if self.lanes > 1 else start

    def _total(self, stage: Stage) -> tuple[Variable, DType]:
        dtype, layout = stage.value.dtype, self.kernel.layout
        is_long = stage.is_running or layout.trips * layout.unroll > _SHORT_SUM
        dtype = dtypes.float64 if is_long and stage.combine == "add" and dtype.kind == "float" else dtype
        return self.f.variable(vector(register_type(dtype), self.lanes), self._neutral(stage, dtype)), dtype

    def _accumulate(self, stage: Stage, chunks: list[_Chunk], total: Variable, wide: DType) -> None:
        assert stage.combine
        f, lanes, dtype = self.f, self.lanes, stage.value.dtype
        value, kind = forms.unwrapped(self.values[stage]), vector(register_type(dtype), lanes)
        result = total.get() if wide is dtype else self._neutral(stage, dtype)
        for e, is_real in chunks:
            if stage.value.op == "mul" and dtype.kind == "float":  # only a contraction multiplies outside a call
                new = f.intrinsic("fma", kind, *[e.value(arg, lanes) for arg in value.args], result)
            else:
                new = e.combine(stage.combine, dtype, result, e.value(value, lanes), lanes)
            result = f.select(is_real, new, result, kind) if is_real else new
        if wide is not dtype:
            result = e.combine(stage.combine, wide, total.get(), e.convert(result, dtype, wide, lanes), lanes)
        total.set(result)

    def _run(self, stage: Stage, chunks: list[_Chunk], total: Variable, wide: DType) -> None:
        assert stage.combine
        merge, team = partial(self.row.e.combine, stage.combine, wide, lanes=1), self.kernel.layout.team
        for chunk in chunks:  # terms past the end spoil only the results past the end
            term = chunk.e.convert(chunk.e.value(forms.unwrapped(self.values[stage])), stage.value.dtype, wide, 1)
            running, whole = teams.scan(self.f, self.place, team, term, register_type(wide), merge)
            self._put(stage, chunk, merge(total.get(), running), wide, 1, self.row.is_real)
            total.set(merge(total.get(), whole))

    def _finish(self, stage: Stage, value: str) -> None:
        """Every thread of the team has the row's value, and the first writes it."""
        is_first = self.f.compare("eq", self.place.member, 0) if self.kernel.layout.team > 1 else None
        self._put(stage, self.row, value, stage.value.dtype, self.row_lanes, is_first)

    def _put(
        self, stage: Stage, chunk: _Chunk, value: str, dtype: DType, lanes: int, wanted: str | None = None
    ) -> None:
        e, out, form = chunk.e, stage.out, self.values[stage]
        value = e.convert(value, dtype, out.dtype, lanes)
        if forms.is_plain(stage):
            e.hold(out, stage.offset, value)
        if out in self.kernel.local:
            return
        with ExitStack() as inside:
            for condition in filter(None, (chunk.is_real, wanted, _condition(e, form))):
                inside.enter_context(self.f.when(condition))
            inside.enter_context(e.scope({}))
            if form.op == "atomic":
                pointer = e.address(out, stage.offset)
                self.f.op(f"atomicrmw {stage.combine} ptr {pointer}, {register_type(dtype)} {value} monotonic")
                return
            if stage.update and stage.combine:
                value = e.combine(stage.combine, out.dtype, e.load(out, stage.offset, lanes), value, lanes)
            e.store(out, stage.offset, value, lanes)


def _condition(e: DeviceEmitter, form: Expr) -> str | None:
    if form.op == "only_if":
        return e.value(form.args[0])
    return e.value(form.args[0] > 0) if form.op == "first" else None
