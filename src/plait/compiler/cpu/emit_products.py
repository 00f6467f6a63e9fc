"""Emits the calls of the shared matrix routines."""

from plait.base.dims import Var
from plait.compiler.cpu import gemm
from plait.compiler.cpu.nests import Pack, Product
from plait.compiler.cpu.ranges import Ranges, around, stride
from plait.compiler.llvm.builder import Int
from plait.compiler.llvm.expressions import Emitter


def emit_pack(e: Emitter, nest: Pack, ranges: Ranges) -> None:
    f, b, (n, k) = e.f, nest.stage.value, nest.stage.axes
    with f.loop(*_whole_panels(e, n, nest.width, ranges), nest.width) as start, e.scope({n: start, k: 0}):
        sizes = e.index(k.extent), f.least(nest.width, e.index(n.extent - n.dim))
        strides = [("i64", stride(e, b.position, var)) for var in (k, n)]
        panel = e.address(nest.stage.out, n.dim * k.extent)
        arguments = *[("i64", size) for size in sizes], ("ptr", e.address(*b.attr)), *strides, ("ptr", panel)
        f.call("void", f"pack.{b.dtype}", *arguments)


def _whole_panels(e: Emitter, n: Var, width: int, ranges: Ranges) -> tuple[Int, Int]:
    """A packed panel goes whole to the range in which it starts, wherever that was cut."""
    f = e.f
    low, high = (f.least(f.mul(f.div(f.add(end, width - 1), width), width), e.index(n.extent)) for end in ranges[n])
    return low, high


def emit_product(e: Emitter, nest: Product, ranges: Ranges) -> None:
    stage, p = nest.stage, nest.parts
    # Packed, a panel's rows follow one another, and the panel of column n starts at n * k.
    b_offset = p.b.position
    if nest.panels is gemm.Panels.PACKED:
        b_offset = p.n.dim * p.k.extent + p.k.dim * nest.width
        ranges = {**ranges, p.n: _whole_panels(e, p.n, nest.width, ranges)}
    with around(e, ranges, (p.m, p.n, p.k)) as sizes:
        arguments: list[tuple[str, Int]] = [("i64", size) for size in sizes]
        operands = (p.a.attr, (p.m, p.k)), ((p.b.attr[0], b_offset), (p.k, p.n)), ((stage.out, stage.offset), (p.m,))
        for (buffer, offset), axes in operands:
            arguments += [("ptr", e.address(buffer, offset)), *[("i64", stride(e, offset, var)) for var in axes]]
        options = (
            ("i1", "%adds" if nest.crosses else 0),
            ("i64", nest.depth),
            ("i64", int(nest.panels)),
            ("ptr", "%spare"),
        )
        e.f.call("void", f"gemm.{stage.out.dtype}", *arguments, *options, ("ptr", "%queue"))
