"""Takes each tile through many trips of a loop, if no row of its body ever reads what another row wrote.

The tile then stays in the cache, and threads need not wait for one another after each trip.
"""

from dataclasses import replace
from functools import reduce

from plait.base import dims
from plait.base.dims import Dim, estimate
from plait.compiler.cpu.kernels.tiling import Kernel, is_too_coarse, tile
from plait.compiler.cpu.nests import PARALLEL_CYCLES, Nest
from plait.compiler.cpu.target import Target
from plait.compiler.program import Buffer, Loop, Step

_LEAST_SHARED = PARALLEL_CYCLES // 4  # in one trip, since neighbours may still write to one cache line


def through_trips(loop: Loop, steps: list[Step], local: set[Buffer], target: Target, threads: int) -> Kernel | None:
    """The whole body as one kernel. `local` holds the buffers that only the body uses."""
    nests = tuple(step for step in steps if isinstance(step, Nest) and not step.crosses)
    if loop.count is None or not nests or len(nests) != len(steps):
        return None
    written = {buffer.root for nest in nests for buffer in nest.writes}
    cuts: list[Dim] = [nest.rows for nest in nests]
    cuts += [nest.rows_of(buffer) for nest in nests for buffer in nest.reads + nest.writes if buffer.root in written]
    rows, cycles = reduce(dims.common_divisor, dict.fromkeys(cuts)), sum(nest.cycles for nest in nests)
    if cycles < _LEAST_SHARED or cycles * estimate(loop.count) < 4 * PARALLEL_CYCLES:
        return None
    widest = max(estimate(nest.stage.out.nbytes) for nest in nests)
    if is_too_coarse(rows, cycles, widest, target) or any(nest.parts_in_order(rows) != rows for nest in nests):
        return None
    kernel = tile(nests, rows, local, target, threads, _LEAST_SHARED, is_repeated=True)
    return replace(kernel, trips=(loop.counter, loop.count))
