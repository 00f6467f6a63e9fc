"""Some arguments take a quicker way, which must give what the general one does."""

import numpy as np
import pytest

import plait as pt

SPECIAL = np.array([0.0, -0.0, 2.0, -2.0, np.inf, -np.inf, np.nan], np.float32)


def test_a_power_of_one_half_keeps_the_special_cases_of_a_power():
    result = (pt.asarray(SPECIAL) ** 0.5).numpy()
    np.testing.assert_array_equal(result, np.float32([0, 0, np.sqrt(2), np.nan, np.inf, np.inf, np.nan]))
    assert not np.signbit(result[1])
    assert pt.grad(lambda x: x**0.5)(pt.asarray(4.0)).item() == 0.25


@pytest.mark.parametrize("count", [0, 7, 5000])
def test_isin_for_tables_of_every_size(count):
    table = np.concatenate([SPECIAL[[1, 4, 6]], np.arange(count, dtype=np.float32) + 2])[:count]
    assert pt.isin(SPECIAL, table).tolist() == np.isin(SPECIAL, table).tolist()


@pytest.mark.parametrize("shape", [(5000,), (5000, 3)])
def test_a_scalar_goes_through_a_large_mask(shape):
    rng = np.random.default_rng(0)
    expected, mask = rng.standard_normal(shape, np.float32), rng.random(5000) < 0.5
    x, before = pt.asarray(expected), expected.copy()
    earlier = x[...]
    x[pt.asarray(mask)] = expected[mask] = 1.5
    np.testing.assert_array_equal(x.numpy(), expected)
    np.testing.assert_array_equal(earlier.numpy(), before)


def test_diagonals_beyond_32_bits():
    assert pt.eye(2, k=1 << 40).tolist() == [[0, 0], [0, 0]]
    assert pt.tril(pt.ones((2, 2)), k=1 << 40).tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize(("dtype", "low"), [("int8", -128), ("uint8", 0), ("int64", -(1 << 63)), ("uint64", -256)])
def test_unique_integers_that_lie_close_together(dtype, low):
    x = np.random.default_rng(0).integers(256, size=(20, 30)).astype(dtype) + np.array(low).astype(dtype)
    for actual, expected in zip(pt.unique_all(x), np.unique(x, True, True, True), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected, strict=True)


@pytest.mark.parametrize("rows", [3, 4000])
def test_the_few_greatest_are_those_of_a_sort(rows):
    x = pt.asarray(np.random.default_rng(0).choice(SPECIAL, (rows, 6)))
    assert pt.top_k(x, 5).indices.tolist() == pt.argsort(x, descending=True)[:, :5].tolist()


@pytest.mark.parametrize("shape", [(6000,), (3, 2000), (1500, 4)])
@pytest.mark.parametrize("dtype", ["float64", "int64", "uint64"])
def test_long_orders_of_wide_values(dtype, shape):
    rng = np.random.default_rng(0)
    bits = rng.integers(1 << 64, size=shape, dtype=np.uint64)
    close = (
        rng.choice(bits.ravel()[:40], shape) ^ bits >> 59
    )  # runs that differ in their last bits alone, or not at all
    cases = [each.view(dtype) for each in (bits, close, bits >> 56, bits * 0)]
    for x in [*cases, rng.choice(SPECIAL, shape).astype(np.float64)]:
        ranks = np.unique(x, return_inverse=True)[1].reshape(shape)
        np.testing.assert_array_equal(pt.argsort(x), ranks.argsort(kind="stable"))
        np.testing.assert_array_equal(pt.argsort(x, descending=True), (-ranks).argsort(kind="stable"))
        np.testing.assert_array_equal(pt.argsort(x, axis=0), ranks.argsort(0, kind="stable"))
