"""Emits one nest as a function of its buffers, its symbols and a range of its tiled axes."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from plait.base import dims, expr
from plait.base.dims import Var
from plait.compiler.cpu import transposer
from plait.compiler.cpu.loops.emit import emit_loops
from plait.compiler.cpu.loops.scatters import Buckets, Link, emit_buckets, emit_link
from plait.compiler.cpu.loops.streams import emit_stream
from plait.compiler.cpu.loops.vectors import VectorEmitter
from plait.compiler.cpu.nests import Loops, Nest, Pack, Product, Stream, Transpose
from plait.compiler.cpu.products.emit import emit_pack, emit_product
from plait.compiler.cpu.ranges import Ranges, around, maybe_empty, stride
from plait.compiler.cpu.target import Target
from plait.compiler.llvm.builder import Int, Module
from plait.compiler.llvm.expressions import Emitter
from plait.compiler.program import extent


def buffers_of(nest: Nest) -> list[Any]:
    return list(dict.fromkeys([nest.stage.out, *nest.reads, *(nest.fetched if isinstance(nest, Loops) else ())]))


def code_key(nest: Nest) -> Hashable:
    """Equal for nests that differ only in their buffers, and so can share one function."""
    stage, slots = nest.stage, {buffer: n for n, buffer in enumerate(buffers_of(nest))}
    outside = [nest.band.outside] if nest.band and nest.band.outside is not None else []
    numbers = {each: n for n, each in enumerate(dict.fromkeys([*stage.exprs, *expr.walk(outside)]))}
    parts = tuple(
        (e.op, e.dtype, *[numbers[arg] for arg in e.args], (slots[e.attr[0]], e.position) if e.op == "load" else e.attr)
        for e in numbers
    )
    choices = {each.name: getattr(nest, each.name) for each in fields(nest) if each.name not in ("stage", "cycles")}
    choices["fetched"] = tuple(slots[buffer] for buffer in choices.get("fetched", ()))
    choices["band"] = nest.band and (nest.band.slack, *[numbers[each] for each in (stage.value, *outside)])
    shape = stage.offset, stage.axes, stage.over, stage.combine, stage.update, stage.out.dtype
    return type(nest).__name__, tuple(choices.values()), shape, parts


def emit(module: Module, name: str, nest: Nest, depth: int, target: Target) -> None:
    """It takes the buffers, the symbols, a range, whether to add to a partial result, spare memory and a queue."""
    pointers = {buffer: f"%b{n}" for n, buffer in enumerate(buffers_of(nest))}
    symbols = {symbol: f"%n{n}" for n, symbol in enumerate(nest.stage.symbols)}
    parameters = [*[f"ptr {p}" for p in pointers.values()], *[f"i64 {s}" for s in symbols.values()]]
    f = module.function(
        name, [*parameters, "i64 %low", "i64 %high", "i1 %adds", "ptr %spare", "ptr %queue"], flags="internal"
    )
    e, stage = VectorEmitter(f, pointers, symbols, target), nest.stage
    if stage.is_identity:
        with f.when(f.compare("eq", "%b0", "%b1", "ptr")):
            f.leave()
    # Loads are moved out of loops, and indices are clamped: neither is safe on an empty axis.
    # An index into an empty axis is about to raise, unless it is in a reduction of no terms, which must still be done.
    no_terms = 1 - dims.least(1, extent(stage.over))
    for size in dict.fromkeys([*[var.extent for var in stage.axes], *[n + no_terms for n in maybe_empty(stage)]]):
        if not isinstance(size, int):
            with f.when(f.compare("sle", e.index(size), 0), unlikely=True):
                f.leave()
    with _segments(e, nest, depth) as ranges:
        _WRITERS[type(nest)](e, nest, ranges)


@contextmanager
def _segments(e: Emitter, nest: Nest, depth: int) -> Iterator[Ranges]:
    """Cut the flat range into runs along the innermost axis that it reaches, and give the axes still to loop over."""
    f, cut = e.f, nest.tiled[:depth]
    ranges: dict[Var, tuple[Int, Int]] = {v: (0, e.index(v.extent)) for v in nest.stage.axes + nest.stage.over}
    if depth <= 1:
        yield ranges | dict.fromkeys(cut, ("%low", "%high"))
        return
    size = e.index(cut[-1].extent)
    with f.loop(f.div("%low", size), f.div(f.add("%high", f.sub(size, 1)), size)) as line:
        start = f.mul(line, size)
        ranges[cut[-1]] = f.intrinsic("smax", "i64", f.sub("%low", start), 0), f.least(f.sub("%high", start), size)
        bound: dict[Var, Int] = {}
        for var in cut[-2::-1]:
            outer = f.div(line, ranges[var][1]) if var is not cut[0] else 0
            bound[var], line = f.sub(line, f.mul(outer, ranges.pop(var)[1])), outer
        with e.scope(bound):
            yield ranges


def _emit_banded(e: VectorEmitter, nest: Loops, ranges: Ranges) -> None:
    """Each row goes just past the band's edge, so that a maximum sees what lies outside, and the rest is filled."""
    f, column = e.f, nest.vector
    if nest.band is None or column is None:
        return emit_loops(e, nest, ranges)
    (slack, outside), (start, stop) = nest.band, ranges[column]
    with around(e, {var: span for var, span in ranges.items() if var is not column}, ()), e.scope({}):
        reach = f.intrinsic("smax", "i64", e.index(slack + column.dim + 2), 1)
        edge = f.mul(f.div(f.add(reach, nest.lanes - 1), nest.lanes), nest.lanes)
        edge = f.intrinsic("smax", "i64", f.least(edge, stop), start)
        emit_loops(e, nest, {column: (start, edge)})
        if outside is not None and not nest.stage.over:
            emit_loops(e, replace(nest, stage=replace(nest.stage, value=outside)), {column: (edge, stop)})


def _emit_transpose(e: Emitter, nest: Transpose, ranges: Ranges) -> None:
    stage = nest.stage
    with around(e, ranges, (nest.written, nest.read)) as (rows, columns):
        source = e.address(*stage.value.attr), stride(e, stage.value.position, nest.written)
        result = e.address(stage.out, stage.offset), stride(e, stage.offset, nest.read)
        transposer.call(e.f, stage.out.dtype.itemsize, *source, *result, rows, columns)


_WRITERS: dict[type, Callable[[VectorEmitter, Any, Ranges], None]] = {
    Loops: _emit_banded,
    Transpose: _emit_transpose,
    Stream: emit_stream,
    Link: emit_link,
    Buckets: emit_buckets,
    Pack: emit_pack,
    Product: emit_product,
}
