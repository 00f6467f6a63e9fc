"""Programs at the edges of fusion, in-place updates, named sizes and length."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait as pt
from plait.compiler.order import dependencies
from plait.compiler.program import Buffer, LibraryCall

N, M = pt.Spec(("n",), pt.float32), pt.Spec(("m",), pt.int64)


def placed(x, key, new):
    x = x * 1
    x[key] = new
    return x


UPDATES = {
    "flip": lambda xp, a, b: (xp.flip(a), b),
    "transpose": lambda xp, a, b: (a.T, b + a),
    "swap": lambda xp, a, b: (b, a),
    "swap and change": lambda xp, a, b: (b + 1, a * 2),
    "one value for both": lambda xp, a, b: (a + b,) * 2,
    "product": lambda xp, a, b: (a @ b, b @ a),
    "shift": lambda xp, a, b: (xp.concat([a[-1:], a[:-1]]), xp.concat([b[:, 1:], a[:, :1]], axis=1)),
    "part of the old in the new": lambda xp, a, b: (placed(a * 2, np.s_[2:4], a[2:4]), placed(b, np.s_[1:], b[:-1])),
    "own first row": lambda xp, a, b: (a - a[0], b - xp.sum(b, axis=0)),
    "both from both": lambda xp, a, b: (a * b + 1, a - xp.max(b, axis=1, keepdims=True)),
    "neighbours": lambda xp, a, b: (a * 2, b + xp.roll(a, 1, axis=0) - xp.roll(b, -1, axis=1)),
    "running": lambda xp, a, b: (xp.cumulative_sum(a, axis=0), xp.cumulative_sum(b, axis=1)),
    "gather": lambda xp, a, b: (a[xp.argmax(b, axis=1)], placed(b, xp.argmin(a, axis=1), a)),
}


@pytest.mark.parametrize("size", [5, 200])
def test_variables_are_overwritten_only_after_their_last_use(size):
    data = np.random.default_rng(0).integers(-2, 3, (2, size, size)).astype(np.float32)
    variables = {name: [pt.Variable(x) for x in data] for name in UPDATES}

    @pt.function
    def step():
        for name, pair in variables.items():
            for variable, new in zip(pair, UPDATES[name](pt, *[v.read() for v in pair]), strict=True):
                variable.assign(new)

    step()
    step()
    for name, update in UPDATES.items():
        assert_array_equal([v.numpy() for v in variables[name]], update(np, *update(np, *data)), name)


def test_branches_overwrite_variables_and_carries_only_after_their_last_use():
    data = np.random.default_rng(0).integers(-2, 3, (2, 70, 70))
    arms = [*UPDATES.values(), lambda xp, a, b: (placed(a, 0, b[1] + a[2]), placed(b, 1, a[0]))]
    pairs = [(arm, arms[-1]) for arm in arms]
    variables = [[pt.Variable(x) for x in data] for _ in pairs]

    def trip(pair, state, flag):
        return pt.cond(flag, *[partial(arm, pt) for arm in pair], *state), None

    @pt.function
    def step(flags):
        for pair, (a, b) in zip(pairs, variables, strict=True):
            new = trip(pair, (a.read(), b.read()), flags[0])[0]
            a.assign(new[0]), b.assign(new[1])
        return [pt.scan(partial(trip, pair), tuple(pt.asarray(data)), flags)[0] for pair in pairs]

    step(np.array([True, True]))
    for (first, second), held, carried in zip(pairs, variables, step(np.array([False, True])), strict=True):
        assert_array_equal(held, second(np, *first(np, *data)))
        assert_array_equal(carried, first(np, *second(np, *data)))


def test_a_computed_operand_is_packed_whole():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((700, 200)), rng.standard_normal((100, 200))
    assert_allclose(pt.function(lambda a, b: a @ (b + 1).T)(a, b), a @ (b + 1).T, atol=1e-11)


def test_a_last_narrowed_lane_leaves_its_neighbour_alone():
    def narrow(x, base):
        parts = [pt.astype(x, pt.int8), pt.astype(x, pt.int16), pt.round(pt.astype(x, pt.bfloat16))]
        return [placed(pt.astype(base, part.dtype), np.s_[:65], part) for part in parts]

    for result in pt.function(narrow)(np.full(65, 3, np.int32), np.full(260, 7)):
        assert result.tolist() == [3] * 65 + [7] * 195


def test_views_whose_strides_hash_alike():
    assert pt.function(lambda x: x[8:4:-1] + x[8:0:-2])(pt.arange(9)).tolist() == [16, 13, 10, 7]


def test_a_sum_of_no_gathered_terms_is_zero():
    g = pt.function(lambda x, i: pt.sum(pt.stack([x, x])[:, i], axis=1), signature=[N, M])
    for size, count in [(3, 2), (0, 0), (3, 4), (3, 0)]:
        assert g(pt.ones(size), pt.zeros(count, dtype=pt.int64)).tolist() == [count, count]
    with pytest.raises(pt.errors.OutOfRange):
        g(pt.ones(0), pt.zeros(1, dtype=pt.int64))


@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (pt.max, pt.errors.InvalidArgument),
        (pt.argmin, pt.errors.InvalidArgument),
        (lambda x: x[0], pt.errors.OutOfRange),
        (lambda x: x[-1], pt.errors.OutOfRange),
        (lambda x: pt.broadcast_to(x[:, None], (x.shape[0], 9))[pt.arange(2)], pt.errors.OutOfRange),
        (lambda x: pt.sum(pt.ones(x.shape[0] - 1)), pt.errors.InvalidArgument),
    ],
)
def test_a_named_size_of_zero_raises_as_it_does_eagerly(fn, error):
    g, x = pt.function(fn, signature=[N]), pt.asarray([3.0, 1.0, 2.0])
    assert_array_equal(g(x), fn(x))
    for run in (fn, g):
        with pytest.raises(error):
            run(pt.zeros(0))


def test_slices_of_slices_of_a_named_size():
    def trim(x):
        for _ in range(40):
            x = x[1:][:-1]
        return x

    g = pt.function(trim, signature=[N])
    for size in (100, 81, 80, 3, 0):
        assert g(pt.arange(float(size))).tolist() == list(range(40, size - 40))


def test_strides_upon_strides_of_a_named_size_work_or_are_refused():
    def halve(x):
        for _ in range(5):
            x = pt.nn.conv2d(x, pt.ones((3, 3, 1, 1)), stride=2)
        return x

    def thin(x):
        for _ in range(30):
            x = x[1:-1:2][::-1]
        return x

    x = pt.ones((1, 70, 45, 1))
    assert_array_equal(pt.function(halve, signature=[pt.Spec((1, "h", "w", 1), pt.float32)])(x), halve(x))
    with pytest.raises(pt.errors.ResourceExhausted, match="too complicated"):
        pt.function(thin, signature=[N])(pt.ones(9))


def test_a_long_chain_of_views():
    def shuffle(x):
        for _ in range(100):
            x = x.T.reshape(6, 35)[::-1].reshape(10, 21).T.reshape(14, 15)
        return x

    x = np.arange(210).reshape(14, 15)
    assert_array_equal(pt.function(shuffle)(x), shuffle(x))


def test_twenty_thousand_ops():
    def chain(x, y):
        for _ in range(5000):
            x = (x * y + y) ^ x
            x = x - y
        return x

    x, y = np.arange(5, dtype=np.uint32), np.full(5, 77, np.uint32)
    assert_array_equal(pt.function(chain)(x, y), chain(x, y))


def test_many_writers_of_one_buffer_make_few_dependencies():
    buffer = Buffer("joined", 1000, pt.float32)
    steps = [LibraryCall(None, (), (buffer,)) for _ in range(1000)]
    assert sum(map(len, dependencies(steps).values())) < 2000


def test_long_sums_do_not_drift():
    def sums(x):
        return pt.sum(x, axis=0), pt.sum(x.T, axis=1)

    x = pt.full((20_000_000, 2), 0.3)
    for result in (*sums(x), *pt.function(sums)(x)):
        assert_allclose(result, 6e6, rtol=1e-5)


def test_indices_past_two_to_the_31():
    def search(line):
        z = pt.reshape(pt.broadcast_to(line, (2, line.shape[0])), -1)
        z = pt.where(pt.arange(z.shape[0]) == z.shape[0] - 2, 5, z)  # never in memory
        return pt.argmax(z), pt.sum(z)

    found = pt.function(search)(pt.zeros(2**30 + 4, dtype=pt.int8))
    assert [x.item() for x in found] == [2**31 + 6, 5]


def test_stores_at_a_short_stride_leave_the_gaps_alone():
    def interleave(x):
        results = []
        for step in (2, 3, 4):
            y = pt.full((x.shape[0] * step,), 7, dtype=x.dtype) + pt.zeros_like(x[0])
            y[step - 1 :: step] = x
            results.append(y)
        return results

    for dtype in (np.int8, np.float16, np.float32, np.float64):
        x = (np.arange(259) % 100).astype(dtype)
        for step, actual in zip((2, 3, 4), pt.function(interleave)(x), strict=True):
            expected = np.full(259 * step, 7, dtype)
            expected[step - 1 :: step] = x
            np.testing.assert_array_equal(actual.numpy(), expected)
