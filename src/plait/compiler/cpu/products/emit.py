"""Emits the calls of the shared matrix routines."""

from plait.base import dims
from plait.base.dims import Dim, Var
from plait.compiler.cpu.loops.vectors import VectorEmitter
from plait.compiler.cpu.nests import Pack, Product
from plait.compiler.cpu.products import gemm
from plait.compiler.cpu.products.operands import UNBOUNDED, Operands
from plait.compiler.cpu.products.register_tiles import Tiles, column_step
from plait.compiler.cpu.ranges import Ranges, around, stride
from plait.compiler.cpu.target import Target
from plait.compiler.llvm.builder import Int, Module
from plait.compiler.llvm.expressions import Emitter
from plait.compiler.llvm.jit import Unit
from plait.compiler.program import Buffer, span


def emit_pack(e: Emitter, nest: Pack, ranges: Ranges) -> None:
    f, b, (n, k) = e.f, nest.stage.value, nest.stage.axes
    with f.loop(*_whole_panels(e, n, nest.width, ranges), nest.width) as start, e.scope({n: start, k: 0}):
        sizes = e.index(k.extent), f.least(nest.width, e.index(n.extent - n.dim))
        strides = [("i64", stride(e, b.position, var)) for var in (k, n)]
        panel = e.address(nest.stage.out, n.dim * k.extent)
        arguments = *[("i64", size) for size in sizes], ("ptr", e.address(*b.attr)), *strides, ("ptr", panel)
        f.call("void", f"pack.{nest.form.name}", *arguments)


def _whole_panels(e: Emitter, n: Var, width: int, ranges: Ranges) -> tuple[Int, Int]:
    """A panel goes whole to the range in which it starts, wherever that was cut."""
    f = e.f
    low, high = (f.least(f.mul(f.div(f.add(end, width - 1), width), width), e.index(n.extent)) for end in ranges[n])
    return low, high


def emit_product(e: VectorEmitter, nest: Product, ranges: Ranges) -> None:
    f, stage, (m, n, k), (a, b, *tables) = e.f, nest.stage, nest.matrix_axes, nest.stage.value.args
    b_offset = b.position
    if nest.panels is gemm.Panels.PACKED:  # a panel's rows follow one another, and that of column n starts at n * k
        b_offset = n.dim * k.extent + k.dim * nest.width
    if n in nest.tiled:
        ranges = {**ranges, n: _whole_panels(e, n, nest.width, ranges)}

    def matrix(buffer: Buffer, offset: Dim, *axes: Var) -> list[Int]:
        return [e.address(buffer, offset), *[stride(e, offset, var) for var in axes]]

    with around(e, ranges, (m, n, k)) as sizes:
        if tables:
            rest = {t: x for t, x in dims.terms(a.position).items() if all(p.unknowns.isdisjoint((m, k)) for p in t)}
            first = matrix(a.attr[0], dims.from_terms(rest))
            first += [f.op(f"ptrtoint ptr {e.address(*table.attr)} to i64") for table in tables]
        else:
            first = matrix(a.attr[0], a.position, m, k)
        given = Operands(*sizes, *first, *matrix(b.attr[0], b_offset, k, n), *matrix(stage.out, stage.offset, m))
        if k in nest.tiled:
            given = given._replace(adds="%adds" if nest.crosses else f.compare("ne", ranges[k][0], 0))
        if nest.is_inline and not nest.band:
            return _emit_inline(e, nest, given)
        k_from, k_to, n_to = _edges(e, nest)
        depth, mode = e.index(nest.depth), int(nest.panels)
        shallow = gemm.Panels.DIRECT.value if nest.panels is gemm.Panels.STREAMED else mode  # the hardware follows it
        options = n_to, depth, f.select(f.compare("slt", depth, nest.room), shallow, mode)
        arguments = [*given._replace(k_from=k_from, k_to=k_to).arguments(), ("i1", int(nest.doubts_band))]
        arguments += [("i64", x) for x in options] + [("ptr", p) for p in (_table(e, nest), "%spare", "%queue")]
        f.call("void", f"gemm.{nest.form.name}", *arguments)


def _emit_inline(e: VectorEmitter, nest: Product, given: Operands) -> None:
    f, step = e.f, column_step(e.target, nest.form.dtype)
    is_far = dims.estimate(span(nest.stage.value.args[0])) * nest.form.dtype.itemsize > e.target.l3_bytes // 8
    with f.loop(0, given.k, nest.room) as k:
        terms, columns = given.terms(f, nest.form, k, nest.room), -(-int(given.n) // step) * step
        Tiles(f, e.target, nest.form, terms, columns).write_plain(is_far)


def shared_routines(module: Module, nest: Product | Pack, target: Target) -> dict[str, Unit]:
    """The shared routines that the nest's code, which is in the module, uses."""
    found: dict[str, Unit] = {}
    for columns in _widths(nest, target).values() if isinstance(nest, Product) else ():
        if f"panel{columns}.{nest.form.name}" in module.declarations:
            found |= gemm.panel_routine(target, nest.form, columns)
    return found | gemm.routines(target, nest.form) if found or isinstance(nest, Pack) else {}


def _widths(nest: Product, target: Target) -> dict[int, int]:
    """For each width of panel that the product can meet, that of the routine which serves it."""
    n, step, lanes = nest.matrix_axes[1].extent, column_step(target, nest.form.dtype), target.lanes(nest.form.dtype)
    if not isinstance(n, int):
        return {columns: -(-columns // lanes) * lanes for columns in range(step, nest.width + 1, step)}
    is_triangle = nest.band is not None and nest.band.outside is None
    whole = range(lanes if is_triangle else nest.width, min(n, nest.width) + 1, lanes)
    return {columns: columns for columns in [*whole, -(-(n % nest.width) // step) * step] if columns}


def _table(e: VectorEmitter, nest: Product) -> str:
    f, step = e.f, column_step(e.target, nest.form.dtype)
    table = f.reserve(f"[{nest.width // step} x ptr]")
    for columns, served in _widths(nest, e.target).items():
        name = f"panel{served}.{nest.form.name}"
        f.module.declarations[name] = f"declare void @{name}()"
        f.store("ptr", f"@{name}", f.at(table, columns // step - 1, "ptr"))
    return table


def _edges(e: Emitter, nest: Product) -> list[Int]:
    """For the first row: where its terms start and end, and where its result may end."""
    edges: list[Int] = [-UNBOUNDED, UNBOUNDED, UNBOUNDED]
    if nest.band:
        slack = nest.band.slack
        step = dims.stride(slack, nest.matrix_axes[2])
        edges[0 if step == 1 else 1 if step == -1 else 2] = e.index(-slack if step == 1 else slack + 1)
    return edges
