"""Helps a kernel of plain loops whose buffers do not fit the last level of cache."""

from dataclasses import replace

from plait.base import dims, expr
from plait.base.dims import Dim, Var, estimate
from plait.compiler.cpu.kernels.tiling import Kernel
from plait.compiler.cpu.loops.vectors import VectorEmitter
from plait.compiler.cpu.nests import Loops, Nest, Product, Stream
from plait.compiler.cpu.ranges import Ranges
from plait.compiler.cpu.target import LINE_BYTES, Target
from plait.compiler.llvm.builder import Int, vector
from plait.compiler.program import Buffer, Stage, extent

_LEAST_AHEAD = 1024  # elements, so that a line has time to arrive


def streaming_out(
    nests: tuple[Nest, ...], rows: Dim, target: Target, threads: int
) -> tuple[tuple[Nest, ...], set[Buffer]]:
    """Make each huge result in scratch and then write it past the caches, which spares reading its old contents.

    It gives the new nests, and that scratch.
    """
    # The tiles of a nest that crosses them set the order of its sum, so they must not follow the number of threads.
    if not target.can_stream or any(isinstance(nest, Product) or nest.crosses for nest in nests):
        return nests, set()
    cached = target.l3_bytes * max(4, threads) // 8  # many threads are likely to have several such caches
    result: list[Nest] = []
    for nest in nests:
        out, size = nest.stage.out, estimate(nest.stage.out.nbytes)
        is_huge = cached < size <= estimate(rows) * target.l2_bytes // 8
        if (
            is_huge
            and _fills_by_rows(nest, rows)
            and all(out not in n.reads + n.writes for n in nests if n is not nest)
        ):
            made, i = Buffer(f"{out}'", out.size, out.dtype), Var("i0", out.size)
            copy = Stage(out, i.dim, (i,), expr.load(made, i.dim), line=nest.stage.line)
            result += [replace(nest, stage=replace(nest.stage, out=made)), Stream(copy, (i,), 2 * size // LINE_BYTES)]
        else:
            result.append(nest)
    return tuple(result), {nest.reads[0] for nest in result if isinstance(nest, Stream)}


def _fills_by_rows(nest: Nest, rows: Dim) -> bool:
    stage, out = nest.stage, nest.stage.out
    is_fresh = not (out.overwrites or stage.update)
    return is_fresh and extent(stage.axes) == out.size and dims.exact_quotient(nest.rows_of(out), rows) is not None


def emit_stream(e: VectorEmitter, nest: Stream, ranges: Ranges) -> None:
    """The pool's locked instructions order these stores before any other thread's reads."""
    f, out, (i,) = e.f, nest.stage.out, nest.stage.axes
    start, stop = (f.mul(end, out.dtype.itemsize) for end in ranges[i])
    source, result, line = e.pointers[nest.reads[0]], e.pointers[out], vector("i64", LINE_BYTES // 8)
    address = f.op(f"ptrtoint ptr {f.at(result, start)} to i64")
    first = f.least(f.add(start, f.op(f"and i64 {f.sub(0, address)}, {LINE_BYTES - 1}")), stop)
    last = f.add(first, f.op(f"and i64 {f.sub(stop, first)}, {-LINE_BYTES}"))

    def copy(low: Int, high: Int) -> None:
        with f.loop(low, high, out.dtype.itemsize) as at:
            f.store(kind := f"i{8 * out.dtype.itemsize}", f.load(kind, f.at(source, at)), f.at(result, at))

    copy(start, first)
    with f.loop(first, last, LINE_BYTES) as at:
        value = f.load(line, f.at(source, at))
        f.do(f"store {line} {value}, ptr {f.at(result, at)}, align {LINE_BYTES}, !nontemporal !{{i32 1}}")
    copy(last, stop)


def fetching_ahead(kernel: Kernel, target: Target) -> Kernel:
    """Within a tile the nests take turns, so memory would idle during arithmetic unless that fetched the next tile."""
    loops = [nest for nest in kernel.nests if isinstance(nest, Loops) and nest.flat_position is not None]
    if not loops or any(isinstance(nest, Product) for nest in kernel.nests):
        return kernel
    heaviest = max(loops, key=lambda nest: nest.cycles)
    size, streamed = heaviest.stage.points, {nest.stage.out for nest in kernel.nests if isinstance(nest, Stream)}
    alike = [buffer for buffer in dict.fromkeys(kernel.reads + kernel.writes) if buffer.size == size]
    is_tiled = len(kernel.nests) > 1 or heaviest.crosses
    if not is_tiled or sum(estimate(buffer.nbytes) for buffer in alike) < target.l3_bytes // 2:
        return kernel
    ahead = max(kernel.tile * estimate(size) // estimate(kernel.rows), _LEAST_AHEAD)
    fetching = replace(heaviest, fetched=tuple(buffer for buffer in alike if buffer not in streamed), ahead=ahead)
    return replace(kernel, nests=tuple(fetching if nest is heaviest else nest for nest in kernel.nests))
