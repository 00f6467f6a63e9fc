"""Cuts a kernel's rows into chunks for the threads, and its chunks into tiles for the cache."""

import math
from dataclasses import dataclass
from functools import reduce

from plait.base import dims
from plait.base.dims import Dim, Symbol, estimate
from plait.compiler.cpu.nests import PARALLEL_CYCLES, Loops, Nest, Product
from plait.compiler.cpu.target import Target
from plait.compiler.program import Buffer, Step

_ENOUGH_ROWS = 8  # fusion may not leave fewer pieces than this to share among threads
_MAX_CHUNKS = 64
_CHUNKS_FOR_A_THREAD = 8  # enough for stealing to even out a thread that is slow or late
_ROWS_TO_HIDE_LATENCY = 8  # with fewer, each nest waits for the last sum or division of the one before
_BYTES_PER_CYCLE = 16
_CYCLES_FOR_A_PARTIAL_BYTE = 16  # the work that a chunk must do for its partial results to cost a few percent


@dataclass(frozen=True, eq=False)
class Kernel(Step):
    """`rows` are split into `chunks` for the threads, at multiples of `grain`, and each chunk into tiles."""

    nests: tuple[Nest, ...]
    rows: Dim
    chunks: Dim
    grain: Dim
    tile: int
    scratch: frozenset[Buffer]
    """The buffers that never leave a tile, of which each thread holds one tile's worth."""
    restarts: bool = False
    """Whether tiles start afresh at each multiple of `grain`, since they decide the order of a sum."""
    trips: tuple[Symbol, Dim] | None = None
    """If it is the body of a loop and each tile makes many trips at once: the loop's counter and count."""

    @property
    def reads(self) -> list[Buffer]:
        outside = self.scratch.union(self.writes)
        return [buffer for nest in self.nests for buffer in nest.reads if buffer not in outside]

    @property
    def writes(self) -> list[Buffer]:
        return [nest.stage.out for nest in self.nests if nest.stage.out not in self.scratch]

    def __str__(self) -> str:
        head = f"kernel of {self.rows} rows in {self.chunks} chunks, {self.tile} to a tile"
        head += ", through many trips" if self.trips else ""
        scratch = f"; scratch {', '.join(sorted(map(repr, self.scratch)))}" if self.scratch else ""
        return "\n  ".join([head + scratch, *map(str, self.nests)])


def is_too_coarse(rows: Dim, cycles: int, widest: int, target: Target) -> bool:
    """Whether work that is cut into these rows would leave threads idle, or spill a row of its `widest` bytes."""
    is_heavy = cycles > estimate(rows) * PARALLEL_CYCLES  # so that even one row would be worth sharing
    fewest = dims.small_estimate(rows, 1) if is_heavy else estimate(rows)
    return fewest < _ENOUGH_ROWS or widest > estimate(rows) * target.l2_bytes // 2


def tile(
    nests: tuple[Nest, ...],
    rows: Dim,
    local: set[Buffer],
    target: Target,
    threads: int,
    least_shared: int,
    is_repeated: bool = False,
) -> Kernel:
    """`local` holds the buffers that no other kernel uses. Less than `least_shared` cycles go to one thread."""
    read = {buffer for nest in nests for buffer in nest.reads}  # only a reader has shown that it is cut by rows
    scratch = frozenset(nest.stage.out for nest in nests if not nest.crosses) & read & local
    count = rows if isinstance(rows, int) else 1 << 30
    row_cycles = _cycles(nests, scratch) / estimate(rows)
    grain, least = _wishes(nests, rows)
    if is_repeated and all(isinstance(nest, Loops) for nest in nests):  # each trip waits for the one before
        least = max(least, _rows_in_cache(nests, rows, target))
    chunks = min(_MAX_CHUNKS, int(count * row_cycles) // (least_shared // 2), count)
    parts = reduce(dims.common_divisor, dict.fromkeys(nest.parts_in_order(rows) for nest in nests))
    if parts != rows:
        return _restarting(nests, rows, parts, chunks, scratch, target)
    if partials := sum(estimate(nest.stage.out.nbytes) for nest in nests if nest.crosses):
        # The order of a sum follows the chunks, so here they must not depend on the number of threads.
        affordable = int(count * row_cycles) // (_CYCLES_FOR_A_PARTIAL_BYTE * partials)
        chunks = 1 << max(1, min(chunks, max(2, min(affordable, 2 * count // least)))).bit_length() - 1
    else:
        each = min(
            _CHUNKS_FOR_A_THREAD, count // max(least, 4 * min(grain, 8)) // threads
        )  # so that the grain can stay
        chunks = min(chunks, threads * max(1, each) if threads > 1 else 1)
        chunks = max(1, chunks - chunks % threads if chunks > threads else chunks)
    while grain > 1 and count < 4 * grain * chunks and count % (grain * chunks):
        grain //= 2
    chunk_rows = -(-count // (grain * chunks)) * grain
    is_tiled = is_repeated or len(nests) > 1 or nests[0].crosses
    tiles = max(1, chunk_rows // max(least, _rows_in_cache(nests, rows, target))) if is_tiled else 1
    shared: Dim = chunks
    if not isinstance(rows, int):
        team = 2 if partials else threads
        worthwhile = dims.ceil_divide(rows, grain * math.ceil(least_shared / 2 / row_cycles / grain))
        shared = dims.least(dims.least(chunks, worthwhile), team * dims.greatest(rows // (least * team), 1))
    return Kernel(nests, rows, shared, grain, -(-chunk_rows // (tiles * grain)) * grain, scratch)


def _restarting(
    nests: tuple[Nest, ...], rows: Dim, parts: Dim, chunks: int, scratch: frozenset[Buffer], target: Target
) -> Kernel:
    """A kernel in which tiles add to the results of earlier ones, so that a thread must take whole `parts`."""
    period, (grain, least) = dims.exact_quotient(rows, parts), _wishes(nests, rows)
    assert period is not None
    size = max(least, _rows_in_cache(nests, rows, target))
    if isinstance(period, int):  # tiles of even length
        size = -(-period // max(1, period // size) // grain) * grain
    if any(nest.crosses for nest in nests):  # a chunk with no rows would leave its partial results unwritten
        chunks, parts = min(chunks, _CHUNKS_FOR_A_THREAD), dims.least(parts, rows)
    return Kernel(nests, rows, dims.least(max(chunks, 1), parts), period, size, scratch, restarts=True)


def _cycles(nests: tuple[Nest, ...], scratch: frozenset[Buffer]) -> int:
    """The time that the arithmetic or the memory traffic takes, whichever is longer."""
    moved = {
        buffer: min(estimate(buffer.nbytes), estimate(nest.stage.points) * buffer.dtype.itemsize)
        for nest in nests
        for buffer in nest.reads + nest.writes
        if buffer not in scratch
    }
    return max(1, sum(moved.values()) // _BYTES_PER_CYCLE, sum(nest.cycles for nest in nests))


def _wishes(nests: tuple[Nest, ...], rows: Dim) -> tuple[int, int]:
    """The multiple, and the least number, of rows that make an efficient tile. A light nest can afford any."""
    grain, least, heaviest = 1, 1, max(nest.cycles for nest in nests)
    for nest in nests:
        depth, steps = nest.cut(rows)
        if depth and nest.cycles * 32 >= heaviest:
            multiple, fewest = nest.wishes(nest.tiled[depth - 1])
            grain = max(grain, multiple // math.gcd(multiple, steps if isinstance(steps, int) else 1))
            least = max(least, -(-fewest // max(1, estimate(steps))))
    return grain, least


def _rows_in_cache(nests: tuple[Nest, ...], rows: Dim, target: Target) -> int:
    """Loops are quickest from the first level of cache. Products need more rows than that holds, and are content."""
    likely = estimate(rows)

    def tiled_bytes(nest: Nest) -> int:
        cut = [
            b for b in nest.reads + nest.writes if not isinstance(nest, Loops) or estimate(nest.rows_of(b)) >= likely
        ]
        return sum(estimate(buffer.nbytes) for buffer in cut)

    row_bytes = max(1, max(map(tiled_bytes, nests)) // likely)
    if any(isinstance(nest, Product) for nest in nests):
        return target.l2_bytes // 2 // row_bytes
    if len(nests) == 1:  # it crosses tiles, and passes nothing on: longer ones add to its partial result less often
        return target.l2_bytes // 8 // row_bytes
    return max(target.l1_bytes // 2 // row_bytes, min(_ROWS_TO_HIDE_LATENCY, target.l2_bytes // 4 // row_bytes))
