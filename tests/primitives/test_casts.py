"""Casts, eager and compiled, against exact arithmetic on Python's numbers."""

import bisect
import itertools
import math
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import plait as pt

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
FLOATS = [*HALVES, np.dtype(np.float32), np.dtype(np.float64)]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


@pytest.fixture(autouse=True)
def quiet_references():
    with np.errstate(all="ignore"):
        yield


def check_casts(x, expected):
    """`expected` has an array of each dtype to cast to. Bits must match, except that any NaN is as good as another."""

    def cast_all(x):
        return [pt.astype(x, wanted.dtype) for wanted in expected]

    for run in (cast_all, pt.function(cast_all)):
        for result, wanted in zip(run(pt.asarray(x)), expected, strict=True):
            actual, bits = result.numpy(), f"u{wanted.itemsize}"
            assert actual.dtype == wanted.dtype
            wrong = (actual.view(bits) != wanted.view(bits)) & ~(np.isnan(actual) & np.isnan(wanted))
            assert not wrong.any(), f"{x[wrong][:4]} became {actual[wrong][:4]!r}, not {wanted[wrong][:4]}"


@cache
def ladder(half):
    """The values of a 16-bit float from zero up, in order of their bits, with the next power of two for infinity."""
    values = np.arange(0x8000, dtype=np.uint16).view(half).astype(np.float64)
    return [*values[np.isfinite(values)].tolist(), 2.0 ** ml_dtypes.finfo(half).maxexp]


def nearest(x, half):
    steps = ladder(half)
    midpoints = [(low + high) / 2 for low, high in itertools.pairwise(steps)]

    def bits(value):
        if value != value:
            return 0x7FFF
        below = bisect.bisect_left(midpoints, abs(value))  # Python compares an int with a float exactly
        is_tie = below < len(midpoints) and midpoints[below] == abs(value)
        return below + (is_tie and below % 2) + 0x8000 * (math.copysign(1, value) < 0)

    return np.array([bits(value) for value in x.tolist()], np.uint16).view(half)


def saturated(x, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([0 if value != value else int(min(max(value, low), high)) for value in x.tolist()], dtype)


def integers_near_ties(dtype, kept_bits):
    """Integers at and beside the midpoints between floats with that many bits, and the ends of the range."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    ties = [(2 << bits) + odd << shift for bits in kept_bits for odd in (-1, 1, 3) for shift in range(64)]
    values = [sign * tie + step for tie in [*ties, 0, low, high] for sign in (1, -1) for step in (-1, 0, 1)]
    return np.array([value for value in values if low <= value <= high], dtype)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_every_16_bit_float_converts_to_every_dtype(half):
    x = np.arange(1 << 16, dtype=np.uint16).view(half)
    exact = x.astype(np.float64)
    expected = [exact, exact.astype(np.float32), exact != 0, *[nearest(exact, other) for other in HALVES]]
    check_casts(x, expected + [saturated(exact, dtype) for dtype in INTEGERS])


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_floats_round_once_to_16_bits(source, half):
    steps, info = np.array(ladder(half)), np.finfo(source)
    ties = ((steps[1:] + steps[:-1]) / 2).astype(source)
    edges = np.array([np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], source)
    quietest_nan = (edges[:1].view(f"u{info.bits // 8}") + 1).view(source)
    x = np.concatenate([steps.astype(source), ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), edges])
    x = np.concatenate([x, -x, quietest_nan])
    check_casts(x, [nearest(x, half)])


@pytest.mark.parametrize("source", INTEGERS, ids=str)
def test_integers_round_once_or_wrap(source):
    x = integers_near_ties(source, kept_bits=(7, 10, 23, 52))

    def rounded(value, bits):
        unit = 1 << max(abs(value).bit_length() - bits, 0)
        return float(round(Fraction(value, unit)) * unit)

    floats = [np.array([rounded(v, bits) for v in x.tolist()], dtype) for dtype, bits in [("f4", 24), ("f8", 53)]]
    wrapped = [np.array([v % 256**t.itemsize for v in x.tolist()], f"u{t.itemsize}").view(t) for t in INTEGERS]
    check_casts(x, [x != 0, *floats, *wrapped, *[nearest(x, half) for half in HALVES]])


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_floats_saturate_into_integers(source):
    x = np.array([0, 0.5, 1, 1.5, 1e30, np.inf, np.nan, *[2.0**n for n in (7, 8, 15, 16, 31, 32, 63, 64)]], source)
    x = np.concatenate([x, x - 1, x - 0.5, x + 1, np.nextafter(x, 0), np.nextafter(x, np.inf)])
    x = np.concatenate([x, -x])
    check_casts(x, [x != 0, *[saturated(x, dtype) for dtype in INTEGERS]])


def test_bools_become_zero_and_one():
    check_casts(np.array([True, False]), [np.array([1, 0], dtype) for dtype in FLOATS + INTEGERS])


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [(np.nan, "int32", 0), (1e30, "uint64", 2**64 - 1), (-2.5, "int8", -2), (2**60 + 2**52 + 1, "bfloat16", 129 << 53)],
)
def test_a_scalar_converts_like_an_array(value, dtype, expected):
    check_casts(np.array(value), [np.array(expected, dtype)])
