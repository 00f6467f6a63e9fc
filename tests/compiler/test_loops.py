"""Each way that plain loops are scheduled, on whole numbers so that NumPy's answer is exact."""

import ctypes
import dataclasses
import mmap
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from random_programs import assert_same

import plait as pt
from plait.base.errors import InvalidArgument
from plait.compiler.cpu import target


@pytest.fixture(params=["", "avx2", "sse4"], ids=["host", "avx2", "sse4"], autouse=True)
def level(request, monkeypatch):
    monkeypatch.setenv("PLAIT_CPU", request.param)
    try:
        target.host()
    except InvalidArgument:
        pytest.skip(f"this processor has no {request.param}")


def fenced(array, at_end):
    """A copy beside memory that cannot be read, so that a load which strays kills the process."""
    if sys.platform == "win32":
        return array
    inside = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    room = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inside - array.nbytes) * at_end
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def draw(shape, dtype):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def agree(program, *arrays, signature=None):
    """`program(xp, *arrays)` gives a list."""
    compiled = pt.function(lambda *xs: program(pt, *xs), signature=signature)
    with np.errstate(all="ignore"):
        expected = program(np, *arrays)
    for at_end in (False, True):
        results = compiled(*[pt.asarray(fenced(array, at_end), copy=False) for array in arrays])
        for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_same(actual.numpy(), np.asarray(wanted), f"result {number}")


def windows(xp, x, size, step, axis):
    if xp is pt:
        return pt.nn.sliding_windows(x, size, step, axis=axis)
    return sliding_window_view(x, size, axis).take(range(0, x.shape[axis] - size + 1, step), axis)


def with_borders(xp, x):
    around, wide = xp.pad(x, 1), xp.pad(x, ((2, 1), (0, 3)), constant_values=2)
    return [
        around[:-2, 1:-1] + around[2:, 1:-1] - around[1:-1, :-2] * around[1:-1, 2:] + around[2:, 2:],
        wide[::-1, ::2] * 2,
        xp.reshape(wide, (-1,))[3:] + 1,
        xp.roll(x, 1, axis=1) - xp.roll(x, -2, axis=0),
        xp.max(xp.roll(x, 1, axis=1) - x, axis=1),
        xp.pad(x, ((0, 0), (1, 1)), mode="edge")[:, 2:] + x,
        xp.max(windows(xp, windows(xp, around, 3, 2, 0), 3, 2, 1), axis=(2, 3)),
        xp.min(windows(xp, wide, 11, 1, 0), axis=2),
    ]


@pytest.mark.parametrize(("shape", "dtype"), [((23, 21), "int32"), ((40, 203), "float32"), ((301, 130), "int64")])
def test_borders_are_read_where_they_lie(shape, dtype):
    agree(with_borders, draw(shape, dtype))


def test_borders_of_named_sizes():
    def program(xp, x):
        around = xp.pad(x, 1)
        return [around[:-2, 1:-1] - around[1:-1, 2:], xp.sum(around * 2, axis=1)]

    for shape in [(0, 3), (3, 0), (1, 1), (5, 150)]:
        agree(program, draw(shape, "float32"), signature=[pt.Spec(("m", "n"), pt.float32)])


@pytest.mark.parametrize("rows", [8, 33])
def test_a_border_that_only_a_later_lane_meets(rows):
    def program(xp, x):
        pairs = xp.reshape(xp.stack([x, -x], axis=-1), (rows, 32))  # so the vectors run along an outer axis
        return [xp.roll(pairs, -2, axis=1) + 1, xp.roll(pairs, -1) * 2, xp.pad(pairs, ((0, 0), (0, 2)))[:, 2:] - 1]

    agree(program, draw((rows, 16), "float32"))


def test_padding_that_is_only_sliced_is_never_made():
    lowered = pt.function(lambda x: (p := pt.pad(x, 1))[2:, 2:] + p[:-2, :-2]).lower(pt.zeros((50, 60)))
    assert [len(kernel.nests) for kernel in lowered.kernels] == [1]


@pytest.mark.parametrize(("size", "step", "channels"), [(3, 1, 40), (3, 2, 7), (5, 1, 16)])
def test_depthwise_convolution(size, step, channels):
    def program(xp, x, w):
        if xp is pt:
            return [pt.nn.conv2d(x, w, step, size // 2, groups=channels)]
        padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
        return [
            np.einsum("nhwcij,ijc->nhwc", windows(np, windows(np, padded, size, step, 1), size, step, 2), w[:, :, 0])
        ]

    agree(program, draw((2, 29, 31, channels), "float32"), draw((size, size, 1, channels), "float32"))


@pytest.mark.parametrize(("length", "dtype"), [(45, "float32"), (1003, "float64"), (1500, "int16"), (20011, "int32")])
def test_strided_reads(length, dtype):
    def program(xp, x):
        n = len(x) // 6 * 6
        alone = [x[start::step] * 2 for start, step in [(0, 2), (1, 3), (0, 8), (-1, -1), (-1, -2), (-2, -5)]]
        return [*alone, x[:n:2] - x[1:n:2], x[:n:6] + x[3:n:6] * x[5:n:6], x[n - 1 :: -3] - x[n - 3 :: -3]]

    agree(program, draw((length,), dtype))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(2, "float64"), (3, "float32"), (5, "int8"), (8, "int64"), (10, "float32"), (20, "int32"), (77, "float32")],
)
def test_short_rows(length, dtype):
    def program(xp, x, row):
        places = xp.astype(xp.arange(length), x.dtype)
        totals = [xp.sum(x * row, axis=1, dtype=x.dtype), xp.any(x > 2, axis=1), xp.argmin(x, axis=1)]
        return [(x - row[::-1]) * x[:, :1], x > places, x - xp.max(x, axis=1, keepdims=True), *totals]

    agree(program, draw((1237, length), dtype), draw((length,), dtype))


@pytest.mark.parametrize(("points", "centres", "width"), [(37, 70, 13), (203, 9, 3), (40, 30, 87), (10, 6, 2500)])
def test_reductions_that_share_loads(points, centres, width):
    def program(xp, a, b):
        gaps = a[:, None] - b
        return [xp.sum(gaps * gaps, axis=2), xp.max(gaps, axis=1), a @ b[0]]

    agree(program, draw((points, width), "float32"), draw((centres, width), "float32"))


@pytest.mark.parametrize(("size", "dtype"), [(2, "float64"), (3, "float32"), (4, "int32")])
def test_products_of_tiny_matrices(size, dtype):
    agree(lambda xp, a: [a @ a.mT, a[:, 0] @ a[0], a @ a[:, :, :1]], draw((301, size, size), dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_transposed_operand_is_copied_in_blocks(dtype):
    x = draw((130, 130), dtype)
    assert "transpose" in str(pt.function(lambda x: x + x.T).lower(pt.asarray(x)).kernels[0])
    agree(lambda xp, x: [x + x.T], x)


@pytest.mark.parametrize("length", [4, 1024])
def test_products_overflow_before_they_are_summed(length):
    x = np.full((20, length, 2), 2e19, np.float32)
    x[:, length // 2 :, 1] *= -1
    agree(lambda xp, x: [xp.sum(x[..., 0] * x[..., 1], axis=1), xp.sum(xp.prod(x, axis=2), axis=1)], x)


def test_a_row_has_the_same_sum_wherever_it_lies():
    rows = np.tile(np.random.default_rng(0).standard_normal(77, np.float32), (1001, 1))
    assert len(set(pt.function(lambda x: pt.sum(x, axis=1))(pt.asarray(rows)).numpy())) == 1


@pytest.mark.parametrize(("shape", "dtype"), [((1, 1001), "float32"), ((9, 37), "float64"), ((3, 300), "int64")])
def test_running_sums(shape, dtype):
    x = draw(shape, dtype)
    x[0, :20] = -0.0
    agree(lambda xp, x: [xp.cumulative_sum(each, axis=1) for each in (x, x[:, ::-1])], x)


def test_a_running_sum_of_positive_numbers_never_falls():
    rng = np.random.default_rng(0)
    x = rng.random(5000) * (rng.random(5000) < 0.5)
    assert np.diff(pt.function(pt.cumulative_sum)(pt.asarray(x)).numpy()).min() == 0


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_division(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rng = np.random.default_rng(0)
    a, b = rng.integers(low, high, (2, 999), dtype) >> rng.integers(0, high.bit_length(), (2, 999)).astype(dtype)
    a[:2], a[500:] = (low, high), a[500:] >> high.bit_length() // 4

    def program(xp, a, b):
        return [each for divisor in (1, 7, 64, high, b) for each in (a // divisor, a % divisor)]

    agree(program, a, b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extremes_of_every_pair_of_odd_floats(dtype):
    info, bits = np.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    sizes = np.array([0, info.smallest_subnormal, 1, info.max, np.inf, np.nan], dtype).view(bits)
    sizes = np.array([*sizes, sizes[4] + 1, np.iinfo(bits).max >> 1], bits).view(dtype)  # the first NaN and the last
    values = np.concatenate([sizes, -sizes])
    rows = np.stack(np.meshgrid(values, values), -1).reshape(-1, 2)
    for x in (rows, np.tile(rows, 20)):
        greatest, least = pt.function(lambda x: (pt.max(x, axis=1), pt.min(x, axis=1)))(pt.asarray(x))
        with np.errstate(all="ignore"):
            assert_same(
                greatest.numpy(), np.copysign(x.max(1), np.where(np.signbit(x).all(1), -1, 1).astype(dtype)), "max"
            )
            assert_same(
                least.numpy(), np.copysign(x.min(1), np.where(np.signbit(x).any(1), -1, 1).astype(dtype)), "min"
            )


@pytest.mark.parametrize(("width", "shape"), [(19, (300, 70)), (67, (300, 70)), (300, (1500,))])
def test_rows_added_at_indices_keep_their_order(width, shape):
    rng = np.random.default_rng(0)
    ids, updates = rng.zipf(1.3, shape) % 400 - 200, rng.standard_normal((*shape, width))
    table = np.where(rng.random((500, width)) < 0.5, -0.0, 1.5)

    def program(xp, table, updates, ids):
        if xp is pt:
            return [pt.execute("scatter", [table, updates, ids], {"axis": 0, "mode": "add"})[0]]
        np.add.at(total := table.copy(), ids, updates)
        return [total]

    agree(program, table, updates, ids)


def test_updates_are_listed_only_where_that_is_quicker():
    def is_listed(rows, count, width):
        def trip(table, step):
            updates, ids = pt.broadcast_to(step, (count, width)), pt.arange(count) % 100
            return pt.execute("scatter", [table, updates, ids], {"axis": 0, "mode": "add"})[0], None

        signature = [pt.Spec((rows, width), pt.int32)]
        repeated = pt.function(lambda x: pt.scan(trip, x, x[:, 0])[0], signature=signature)
        return "buckets" in "".join(map(str, repeated.lower(pt.zeros((100, width), dtype=pt.int32)).kernels))

    assert is_listed(100, 10_000, 256)
    assert not any(is_listed(*case) for case in [(100, 10_000, 16), (100, 10**8, 256), ("rows", 10_000, 256)])


def test_results_larger_than_the_cache(monkeypatch):
    small = dataclasses.replace(target.host(), l3_bytes=1 << 12)
    monkeypatch.setattr(target, "_describe", lambda level: small)

    def program(xp, x):
        return [x - xp.max(x, axis=1, keepdims=True), x > 0, xp.astype(x[:, 1:], xp.int16), xp.sum(x, axis=0), x.T]

    x = draw((1003, 331), "float32")
    assert "stream" in "".join(map(str, pt.function(lambda x: program(pt, x)).lower(pt.asarray(x)).kernels))
    agree(program, x)


def test_parts_stacked_along_the_last_axis():
    def program(xp, a, b):
        pairs = xp.stack([a + b, a * b], axis=-1)
        return [xp.reshape(pairs, (-1,)), xp.stack([a, b, a - 1], axis=-1) * 2, pairs[..., 1] - pairs[:, ::-1, 0]]

    agree(program, draw((7, 101), "float32"), draw((7, 101), "float32")[::-1].copy())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_of_huge_numbers(dtype):
    x = np.geomspace(800, np.finfo(dtype).max / 2, 100_000).astype(dtype)
    agree(lambda xp, x: [xp.exp(x), xp.exp(-x), xp.exp(x[7]), xp.exp(xp.astype(-x[:3], xp.float32))], x)
