import itertools

import numpy as np
import pytest
import scipy.stats
from op_table import FLOAT, INTEGER

import plait as pt

UNLIKELY = 1e-4


@pytest.fixture
def rng():
    return pt.random.Generator(0)


def test_the_stream_is_splitmix64(rng):
    rng.state.assign(1234567)
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert rng.uniform(3, dtype=pt.float64).tolist() == [(word >> 11) / 2**53 for word in published]


@pytest.mark.parametrize("name", INTEGER)
def test_integers_fill_any_range_of_their_dtype(rng, name):
    info = np.iinfo(name)
    top = rng.integers(info.max - 2, info.max + 1, 100, dtype=name)
    assert (top.dtype, set(top.tolist())) == (info.dtype, {info.max - 2, info.max - 1, info.max})
    whole = rng.integers(info.min, info.max + 1, 400, dtype=name).tolist()
    quarters = np.bincount([(n - info.min) >> info.bits - 2 for n in whole], minlength=4)
    assert scipy.stats.chisquare(quarters).pvalue > UNLIKELY
    for low, high in [(3, 3), (info.min - 1, 5), (0, info.max + 2)]:
        with pytest.raises(pt.errors.InvalidArgument, match="empty, or does not fit"):
            rng.integers(low, high, dtype=name)


def test_integers_are_unbiased(rng):
    below = int(pt.sum(rng.integers(0, 3 * 2**62, 9000, dtype=pt.uint64) < 2**62))
    assert scipy.stats.binomtest(below, 9000, 1 / 3).pvalue > UNLIKELY


@pytest.mark.parametrize("name", FLOAT)
def test_uniform_never_reaches_its_upper_bound(rng, name):
    for low, high in [(0, 1), (100, 101)]:
        draws = rng.uniform(20_000, low, high, dtype=name)
        assert draws.dtype is getattr(pt, name)
        assert low <= float(pt.min(draws)) and float(pt.max(draws)) < high
    assert float(pt.mean(rng.uniform(20_000, dtype=name))) == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize("name", ["float32", "float64"])
def test_distributions(rng, name):
    assert (
        scipy.stats.kstest(rng.uniform(5000, -1, 3, dtype=name).numpy(), scipy.stats.uniform(-1, 4).cdf).pvalue
        > UNLIKELY
    )
    assert scipy.stats.kstest(rng.normal(5000, 2, 3, dtype=name).numpy(), scipy.stats.norm(2, 3).cdf).pvalue > UNLIKELY
    logits = pt.log(pt.broadcast_to(pt.asarray([0.2, 0, 0.8], dtype=name), (3000, 3)))
    counts = np.bincount(rng.categorical(logits).numpy())
    assert counts[1] == 0
    assert scipy.stats.binomtest(counts[0], 3000, 0.2).pvalue > UNLIKELY


@pytest.mark.parametrize("logits", [[0, np.nan], [-np.inf, -np.inf]])
def test_logits_that_are_no_distribution_are_refused(rng, logits):
    for draw in (rng.categorical, pt.function(rng.categorical)):
        with pytest.raises(pt.errors.InvalidArgument, match="NaN, or are all -inf"):
            draw(pt.asarray(logits))


def test_entropy_cannot_be_frozen_into_a_trace():
    with pytest.raises(pt.errors.FailedPrecondition, match="give a seed"):
        pt.function(lambda: pt.random.Generator().uniform())()


def test_every_order_is_as_likely(rng):
    draws = [tuple(rng.permutation(3).tolist()) for _ in range(600)]
    assert scipy.stats.chisquare([draws.count(order) for order in itertools.permutations(range(3))]).pvalue > UNLIKELY
    rows = pt.arange(40).reshape(20, 2)
    shuffled = rng.permutation(rows).tolist()
    assert shuffled != rows.tolist() == sorted(shuffled)


def test_a_compiled_function_draws_anew_what_eager_code_would():
    def draw():
        return (
            pt.random.uniform(4),
            pt.random.integers(0, 99, 4),
            pt.random.permutation(9),
        )

    runs = []
    for f in (draw, pt.function(draw)):
        pt.random.seed(3)
        runs.append([[x.tolist() for x in f()] for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
