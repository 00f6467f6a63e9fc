from math import inf, nan

import ml_dtypes
import numpy as np
import pytest

import plait as pt

A = pt.asarray
pytestmark = pytest.mark.parametrize("run", [lambda f: f, pt.function], ids=["eager", "compiled"])


def assert_equal(results, wanted):
    for result, truth in zip(results, wanted, strict=True):
        assert result.shape == np.shape(truth)
        np.testing.assert_array_equal(result.numpy(), truth)


def test_nan_wins_and_sorts_last(run):
    def f(x):
        return pt.max(x), pt.min(x), pt.maximum(x, 3), pt.argmax(x), pt.argmin(x), pt.sort(x), pt.argsort(x)

    wanted = nan, nan, [3, nan, 9, nan, 3], 1, 1, [-4, 2, 9, nan, nan], [4, 0, 2, 1, 3]
    assert_equal(run(f)(A([2, nan, 9, nan, -4])), wanted)


def test_division_rounds_down(run):
    f = run(lambda a, b: (a // b, a % b))
    assert_equal(f(A([-11, 11, -11, 13]), A([4, -4, -4, 0])), ([-3, -3, 2, 0], [1, -1, -3, 0]))
    assert_equal(f(A([-5.5, 5.5]), A([2, -2])), ([-3, -3], [0.5, -0.5]))


def test_long_sums_are_accurate_along_any_axis(run):
    x = pt.full((20_000_000, 2), 0.3)
    for total in (run(lambda x: pt.sum(x, axis=0))(x), run(lambda x: pt.sum(x, axis=1))(x.T)):
        np.testing.assert_allclose(total.numpy(), [6e6, 6e6], 1e-5)


def test_empty_tensors_and_those_with_no_axes(run):
    empty = pt.zeros((0, 3))
    assert_equal(run(lambda x: (pt.exp(x), pt.max(x, axis=1)))(empty), (np.zeros((0, 3)), np.zeros(0)))
    with pytest.raises(pt.errors.InvalidArgument, match="empty axis"):
        run(lambda x: pt.max(x, axis=0))(empty)
    assert_equal(run(lambda x: (pt.max(x), pt.argmax(x), x[None]))(A(7.0)), (7, 0, [7]))


def test_16_bit_floats_are_summed_in_float32(run):
    mean, total = run(lambda x: (pt.mean(x), pt.sum(x)))(pt.full((3000,), 50, dtype=pt.float16))
    assert (mean.dtype, total.dtype, mean.item(), total.item()) == (pt.float16, pt.float16, 50, inf)
    total = run(pt.sum)(A(np.ones(1536, ml_dtypes.bfloat16)))
    assert (total.dtype, float(total)) == (pt.bfloat16, 1536)


def test_strings_keep_every_byte(run):
    items = [b"p\0q\0", b"", b"\xff\xfe", b"x" * 2**20]
    x = A(np.array(items, object))
    assert run(lambda x: pt.concat([x, x[:1]]).reshape(1, -1))(x).tolist() == [[*items, items[0]]]
    assert run(lambda x: x == b"p\0q")(x).tolist() == [False] * 4
    assert run(lambda x: x[0])(x).item() == items[0]
    with pytest.raises(pt.errors.InvalidArgument, match="string"):
        run(lambda x: x * x)(x)


def test_norms_neither_overflow_nor_vanish(run):
    for dtype, size in [(pt.float32, 1e30), (pt.float32, 1e-30), (pt.float64, 1e300), (pt.complex64, 1e-30)]:
        assert float(run(pt.linalg.vector_norm)(A([3 * size, 4 * size], dtype=dtype))) == pytest.approx(
            5 * size, abs=0, rel=1e-6
        )
    assert run(pt.grad(pt.linalg.vector_norm))(pt.zeros(2)).tolist() == [0, 0]


def test_a_constant_has_a_finite_gradient_of_std(run):
    assert run(pt.grad(pt.std))(pt.ones(2)).tolist() == [0, 0]


def test_a_long_sort_keeps_both_zeros(run):
    data = np.random.default_rng(0).choice(np.float32([0.0, -0.0, 1, nan]), 5000)
    assert run(pt.sort)(A(data)).numpy().tobytes() == np.sort(data, kind="stable").tobytes()
