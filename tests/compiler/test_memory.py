"""Temporaries that are alive together never overlap, and the others share memory, whatever the named sizes are."""

import itertools
import random

from plait.base import dims, dtypes
from plait.compiler import memory
from plait.compiler.program import Buffer

N, M = dims.Symbol("n"), dims.Symbol("m")


def test_buffers_that_are_alive_together_never_overlap():
    rng, units = random.Random(0), [0, 1, N.dim, 16 * N.dim, 16 * N.dim * M.dim, 16 * N.dim + 16, N.dim // 3]
    alive = {
        Buffer("b", rng.choice(units) * rng.randint(1, 9), dtypes.float32): (first, first + rng.randint(0, 12))
        for first in range(150)
    }
    arena = memory.plan(alive)
    for sizes in ({N: 0, M: 0}, {N: 1, M: 5}, {N: 37, M: 2}):
        starts = {b: dims.substitute(arena.offsets[b], sizes) for b in alive}
        ends = {b: starts[b] + dims.substitute(b.nbytes, sizes) for b in alive}
        assert all(starts[b] % memory.ALIGNMENT == 0 and ends[b] <= dims.substitute(arena.size, sizes) for b in alive)
        for a, b in itertools.combinations(alive, 2):
            assert alive[a][1] < alive[b][0] or max(starts[a], starts[b]) >= min(ends[a], ends[b])


def test_layers_of_different_widths_share_memory_for_any_batch():
    widths = [512, 256, 128, 64, 32]
    alive = {Buffer("b", N.dim * width, dtypes.float32): (n, n + 1) for n, width in enumerate(widths)}
    assert memory.plan(alive).size == N.dim * 4 * (512 + 256)
