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
    for shift in (1, 7, -30):
        assert_array_equal(pt.roll(DATA, shift, axis=1), np.roll(DATA, shift, 1))
        assert_array_equal(pt.roll(DATA, (shift, 2), axis=(0, 1)), np.roll(DATA, (shift, 2), (0, 1)))
    assert compiles == []


def test_a_new_number_of_rows(compiles):
    for rows in (400, 390, 299):
        assert_allclose(pt.mean(DATA[:rows], 0), DATA[:rows].mean(0, np.float64), atol=1e-6)
        assert_array_equal(pt.pad(DATA[:rows], 1), np.pad(DATA[:rows], 1))
        if rows == 400:
            compiles.clear()
    assert compiles == []
