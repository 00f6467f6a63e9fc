"""A large eager op does not compile again for each new number or size."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait as pt
from plait.devices.cpu import native

DATA = np.random.default_rng(0).standard_normal((400, 331), np.float32)


@pytest.fixture
def compiles(monkeypatch):
    made, compile = [], native.Native.compile
    monkeypatch.setattr(native.Native, "compile", lambda self, key: made.append(key) or compile(self, key))
    return made


def test_a_new_slope(compiles):
    for slope in (0.1, 0.25, 3.5, 1e-40):
        assert_array_equal(pt.nn.leaky_relu(DATA, slope), np.where(DATA <= 0, np.float32(slope) * DATA, DATA))
        slopes = pt.grad(lambda x, slope=slope: pt.sum(pt.nn.leaky_relu(x, slope)))(DATA)
        assert_array_equal(slopes, np.where(DATA <= 0, np.float32(slope), 1))
        if slope == 0.1:
            compiles.clear()
    assert compiles == []


def test_a_new_rate(compiles):
    draws = pt.random.Generator(1).uniform(DATA.shape).numpy()
    for rate in (0.1, 0.2, 0.35):
        wanted = np.where(draws < np.float32(rate), 0, DATA * np.float32(1 / (1 - rate)))
        assert_array_equal(pt.nn.dropout(DATA, rate, generator=pt.random.Generator(1)), wanted)
        if rate == 0.1:
            compiles.clear()
    assert compiles == []


def test_a_new_shift(compiles):
    for shift in (3, 7, -30):
        assert_array_equal(pt.roll(DATA, shift, axis=1), np.roll(DATA, shift, 1))
        assert_array_equal(pt.roll(DATA, (shift, 5), axis=(0, 1)), np.roll(DATA, (shift, 5), (0, 1)))
    assert compiles == []


def test_a_new_number_of_rows(compiles):
    for rows in (400, 390, 299):
        assert_allclose(pt.mean(DATA[:rows], 0), DATA[:rows].mean(0, np.float64), atol=1e-6)
        assert_array_equal(pt.pad(DATA[:rows], 1), np.pad(DATA[:rows], 1))
        if rows == 400:
            compiles.clear()
    assert compiles == []


def test_attention_over_a_growing_length(compiles):
    data = np.random.default_rng(0).standard_normal((2, 12, 400, 32), np.float32)
    q = pt.asarray(data[:, :, :1])
    for length in (298, 299, 310, 333):
        keys = data[:, :, :length]
        weights = np.exp(data[:, :, :1].astype(np.float64) @ keys.mT / 32**0.5)
        wanted = weights / weights.sum(-1, keepdims=True) @ keys
        turned = pt.permute_dims(pt.asarray(keys.swapaxes(1, 2)), (0, 2, 1, 3))
        for k in (pt.asarray(keys), pt.asarray(data)[:, :, :length], turned):
            assert_allclose(pt.nn.softmax(q @ k.mT / 32**0.5) @ k, wanted, atol=1e-5)
            assert_allclose(pt.nn.attention(q, k, k, causal=True), wanted, atol=1e-5)
        if length == 298:
            compiles.clear()
    assert compiles == []


@pytest.mark.parametrize("seed", range(4))
def test_views_of_any_layout(seed):
    rng = np.random.default_rng(seed)
    for _ in range(6):
        data = rng.standard_normal(rng.integers(90, 110, 3), np.float32)
        key = tuple(
            slice(rng.choice([None, 1, 7]), None) if step == 1 else slice(None, None, step)
            for step in rng.choice([1, 1, 2, -1], 3)
        )
        order = tuple(map(int, rng.permutation(3)))
        x, wanted = pt.permute_dims(pt.asarray(data)[key], order), data[key].transpose(order)
        assert_array_equal(x * x[:1] - x[:, :1], wanted * wanted[:1] - wanted[:, :1])


def test_a_sequence_of_a_new_length(compiles):
    cell, start = pt.nn.LSTMCell(331, 16), pt.zeros((2, 16))

    def last(xs):
        return pt.sum(pt.nn.lstm(xs, start, start, *cell.parameters())[1])

    def last_by_cells(xs):
        return pt.sum(pt.scan(lambda state, x: (cell(x, state), None), (start, start), xs)[0][0])

    for length in (33, 35, 41):
        xs = DATA[: 2 * length].reshape(length, 2, 331)
        wanted = pt.value_and_grad(last_by_cells)(xs)
        compiles.clear()
        for actual, expected in zip(pt.value_and_grad(last)(xs), wanted, strict=True):
            assert_allclose(actual, expected, atol=1e-5)
        assert length == 33 or compiles == []


def test_a_batch_of_a_new_length(compiles):
    def loss(table, ids):
        x = pt.nn.dropout(pt.nn.embedding(ids, table), 0.5, generator=pt.random.Generator(0))
        return pt.sum(pt.nn.layer_norm(x, table[0], table[1]) * table[2])

    table, compiled = pt.asarray(DATA[:, :320]), pt.function(pt.grad(loss))
    for length in (35, 37, 41):
        ids = pt.asarray(np.arange(6 * length).reshape(6, length))
        compiles.clear()
        gradient = pt.grad(loss)(table, ids)
        assert length == 35 or compiles == []
    assert_allclose(gradient, compiled(table, ids), atol=1e-3)


def test_a_draw_of_a_new_size(compiles):
    whole, parts = pt.random.Generator(1).uniform(90_007), pt.random.Generator(1)
    first = parts.uniform(30_001)
    compiles.clear()
    assert_array_equal(np.concatenate([first, parts.uniform(30_003), parts.uniform(30_003)]), whole)
    assert compiles == []
