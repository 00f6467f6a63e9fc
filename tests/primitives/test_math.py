"""The math functions and floor division, eager and compiled, against NumPy and SciPy in a wider type."""

import itertools
import math

import numpy as np
import pytest
import scipy.special

import plait as pt


def primitive(name):
    return lambda *xs: pt.execute(name, list(xs), {})[0]


# The op, its truth, its compiled form's greatest error in ulp, and points at which it is smooth.
ANYWHERE, POSITIVE, INSIDE = [-2.3, -0.4, 0.0, 0.7, 3.1], [0.2, 1.0, 7.5], [-0.9, -0.3, 0.0, 0.6, 0.8]
UNARY = {
    "exp": (np.exp, 2, ANYWHERE),
    "expm1": (np.expm1, 2, ANYWHERE),
    "log": (np.log, 1.5, POSITIVE),
    "log1p": (np.log1p, 1.5, INSIDE),
    "log2": (np.log2, 0.6, POSITIVE),
    "log10": (np.log10, 0.6, POSITIVE),
    "sin": (np.sin, 2, ANYWHERE),
    "cos": (np.cos, 2, ANYWHERE),
    "tan": (np.tan, 3.5, ANYWHERE),
    "asin": (np.arcsin, 2.5, INSIDE),
    "acos": (np.arccos, 1.5, INSIDE),
    "atan": (np.arctan, 2, ANYWHERE),
    "sinh": (np.sinh, 2.5, ANYWHERE),
    "cosh": (np.cosh, 1.5, ANYWHERE),
    "tanh": (np.tanh, 3, ANYWHERE),
    "asinh": (np.arcsinh, 2.5, ANYWHERE),
    "acosh": (np.arccosh, 2.5, [1.2, 2.0, 30.0]),
    "atanh": (np.arctanh, 2.5, INSIDE),
    "sech_squared": (lambda x: np.cosh(x) ** -2, 4, ANYWHERE),
    "sigmoid": (lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))), 4, ANYWHERE),
    "erf": (lambda x: np.vectorize(math.erf)(x.astype(float)), 3, ANYWHERE),
    "erfc": (lambda x: np.vectorize(math.erfc)(x.astype(float)), 3, ANYWHERE),
}
PAIRS = [(1.5, 2.0), (0.3, -1.7), (2.5, 0.4), (1.1, 1.1)]
BINARY = {
    "pow": (np.power, 1, [*PAIRS, (2.0, 0.0), (1.0, 1.0)]),
    "atan2": (np.arctan2, 2, [*PAIRS, (0.0, 1.0), (-1.0, 0.0)]),
    "hypot": (np.hypot, 1.5, [*PAIRS, (0.0, -1.0)]),
    "logaddexp": (np.logaddexp, 3, PAIRS),
}
EAGER_ULP = 4  # what NumPy promises of its own vector code
FLOATS = pytest.mark.parametrize("dtype", ["float32", "float64"])
INTEGERS = pytest.mark.parametrize("dtype", [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)])


@pytest.fixture(autouse=True)
def quiet_references():
    with np.errstate(all="ignore"):
        yield


def edges(dtype):
    info = np.finfo(dtype)
    limits = [info.smallest_subnormal, info.tiny, info.max, np.log(info.max), np.log(info.smallest_subnormal)]
    x = np.array([0, 0.5, 1, 2, 3, np.pi / 2, np.pi, np.inf, np.nan, *limits], dtype)
    x = np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, np.inf)])
    return np.concatenate([x, -x])


def sweep(dtype, count=1500):
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    parts = [
        anything[np.isfinite(anything)],
        *[rng.uniform(-reach, reach, count) for reach in (1, 4, 30, 110, 760)],
        np.exp(rng.uniform(-20, 25, count)),
        1 + rng.normal(size=count) * np.exp(rng.uniform(-30, 0, count)),
        rng.integers(0, 1 << 18, count) * (np.pi / 2),
    ]
    return np.concatenate(parts).astype(dtype)


def every_pair(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def operand_pairs(dtype):
    x, rng = sweep(dtype), np.random.default_rng(1)
    other = rng.permutation(x)
    within_range = (rng.uniform(-1.2, 1.1, x.size) * np.log(np.finfo(dtype).max) / np.log(abs(x))).astype(dtype)
    pairs = [every_pair(edges(dtype)), (x, other), (x, other.round()), (abs(x), within_range)]
    return [np.concatenate(side) for side in zip(*pairs, strict=True)]


def eager(op, *arrays):
    """In pieces, since a large eager op is compiled."""
    pieces = zip(*[np.array_split(array, max(array.size // 128, 1)) for array in arrays], strict=True)
    return np.concatenate([op(*map(pt.asarray, piece)).numpy() for piece in pieces])


def compiled(op, *arrays):
    return pt.function(op)(*map(pt.asarray, arrays)).numpy()


def assert_within(actual, truth, max_ulp, operands, least_size=0):
    """NaN, infinity and the sign of zero must match too."""
    rounded = truth.astype(operands[0].dtype)
    assert actual.dtype == rounded.dtype
    unit = np.spacing(np.clip(abs(rounded), least_size, np.finfo(actual.dtype).max / 1.5))
    is_right = (abs(actual - truth) / unit <= max_ulp) | (actual == rounded) | (np.isnan(actual) & np.isnan(truth))
    wrong = ~is_right | ((np.maximum(abs(rounded), least_size) == 0) & (np.signbit(actual) != np.signbit(rounded)))
    assert not wrong.any(), f"{[x[wrong][:4] for x in operands]} gave {actual[wrong][:4]}, not {truth[wrong][:4]}"


@FLOATS
@pytest.mark.parametrize("name", UNARY | BINARY)
def test_accuracy_over_the_whole_range(name, dtype):
    reference, max_ulp, _ = (UNARY | BINARY)[name]
    xs = [np.concatenate([edges(dtype), sweep(dtype)])] if name in UNARY else operand_pairs(dtype)
    truth = reference(*[x.astype(np.longdouble) for x in xs])
    slack = 0 if np.finfo(truth.dtype).nmant > np.finfo(dtype).nmant else 2  # where no wider type has the function
    least_size = 0.5 if name == "logaddexp" else 0  # its result is a sum that may cancel
    assert_within(compiled(primitive(name), *xs), truth, max_ulp + slack, xs, least_size)
    assert_within(eager(primitive(name), *xs), truth, EAGER_ULP + slack, xs, least_size)


@pytest.mark.parametrize(
    ("angle", "cosine"),
    [
        (np.float32(16367173 * 2.0**72), -1.614769798e-9),
        (np.float64(6381956970095103 * 2.0**797), -4.6871659242546276e-19),
    ],
)
def test_the_float_nearest_to_a_right_angle_keeps_every_digit(angle, cosine):
    x = np.array([angle])
    assert_within(compiled(primitive("cos"), x), np.array([cosine]), 2, [x])


@FLOATS
def test_results_that_can_be_exact_are(dtype):
    n = np.arange(11, dtype=dtype)
    tens, threes = (np.array([base**i for i in range(11)], dtype) for base in (10, 3))
    cases = [("log10", [tens], n), ("log2", [2**n], n), ("pow", [n * 0 + 10, n], tens), ("pow", [n * 0 + 3, n], threes)]
    cases += [(name, [n * 0], 1) for name in ("exp", "cos", "cosh", "erfc", "sech_squared")]
    cases += [(name, [n + 40], 1) for name in ("tanh", "erf", "sigmoid")]
    for name, operands, expected in cases:
        np.testing.assert_array_equal(compiled(primitive(name), *operands), expected, name)


@FLOATS
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid"])
def test_bounded_functions_never_pass_one(name, dtype):
    peaks = np.arange(8)[:, None] * np.pi / 2 + np.linspace(-1, 1, 999) * np.sqrt(np.finfo(dtype).eps)
    x = np.concatenate([peaks.ravel(), np.linspace(3, 40, 9999)]).astype(dtype)
    assert abs(compiled(primitive(name), x)).max() == 1


@pytest.mark.parametrize("run", [lambda f: f, pt.function], ids=["eager", "compiled"])
def test_a_power_of_one_half_is_not_a_square_root(run):
    result = run(lambda x: pt.pow(x, pt.asarray(0.5)))(pt.asarray([-0.0, -np.inf, 4.0])).numpy()
    assert result.tolist() == [0.0, np.inf, 2.0]
    assert not np.signbit(result).any()


@FLOATS
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "nextafter"])
def test_exact_float_functions_match_numpy(name, dtype):
    tenths = every_pair(np.arange(-30, 31, dtype=dtype) / 10)
    xs = [np.concatenate(side) for side in zip(operand_pairs(dtype), tenths, strict=True)]
    wanted = getattr(np, name)(*xs)
    if name == "floor_divide":  # here the Array API differs from NumPy
        wanted = np.where(np.isinf(xs[0]) | np.isinf(xs[1]), xs[0] / xs[1], wanted)
    for run in (eager, compiled):
        assert_within(run(primitive(name), *xs), wanted, 0, xs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_nextafter_takes_one_step_of_a_16_bit_float(dtype):
    x = pt.astype(pt.asarray([0.0, 1.0, -1.0, np.inf, 2.0]), getattr(pt, dtype)).numpy()
    toward = np.full_like(x, 2)
    for run in (eager, compiled):
        steps = run(primitive("nextafter"), x, toward).view(np.int16) - x.view(np.int16)
        assert steps.tolist() == [1, 1, -1, -1, 0]


def whole_power(base, exponent):
    return pow(base, exponent, 1 << 64) if exponent >= 0 or abs(base) == 1 else 0


@INTEGERS
def test_integer_functions_wrap_and_never_trap(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 1, -11, -4, -3, -2, -1, 0, 1, 2, 3, 4, 11, 13, 63, 64, 65, high // 2 + 1, high - 1, high]
    a, b = every_pair(np.array([value for value in values if value >= low], dtype))
    truths = {"floor_divide": lambda a, b: b and a // b, "remainder": lambda a, b: b and a % b, "pow": whole_power}
    for (name, truth), run in itertools.product(truths.items(), (eager, compiled)):
        expected = np.array([value % (1 << 64) for value in map(truth, a.tolist(), b.tolist())], np.uint64)
        np.testing.assert_array_equal(run(primitive(name), a, b), expected.astype(dtype), name, strict=True)


def partial(op, position):
    return pt.grad(lambda *xs: pt.sum(op(*xs)), argnums=position)


def difference(op, position, xs, step=1e-6):
    up, down = ([x + move * (i == position) for i, x in enumerate(xs)] for move in (step, -step))
    return (eager(op, *up) - eager(op, *down)) / (2 * step)


SMOOTH = {name: row[2] for name, row in (UNARY | BINARY).items()} | {"remainder": PAIRS[:3], "floor_divide": PAIRS[:3]}


@pytest.mark.parametrize("name", SMOOTH)
def test_first_and_second_derivatives_match_finite_differences(name):
    xs = list(np.atleast_2d(np.array(SMOOTH[name]).T))
    firsts = [partial(primitive(name), position) for position in range(len(xs))]
    for op, position in itertools.product([primitive(name), *firsts], range(len(xs))):
        np.testing.assert_allclose(eager(partial(op, position), *xs), difference(op, position, xs), 1e-6, 1e-8)


@pytest.mark.parametrize(
    ("name", "positions", "point", "expected"),
    [
        ("tanh", [0], [20], 4 * math.exp(-40)),
        ("tanh", [0, 0], [20], -8 * math.exp(-40)),
        ("tanh", [0, 0], [1e-20], -2e-20),
        ("tanh", [0, 0, 0], [0], -2),
        ("tanh", [0, 0], [math.inf], 0),
        ("sigmoid", [0], [50], math.exp(-50)),
        ("sigmoid", [0, 0], [-50], math.exp(-50)),
        ("sigmoid", [0], [-1e30], 0),
        ("expm1", [0], [-50], math.exp(-50)),
        ("erf", [0, 0], [1e30], 0),
        ("erfc", [0], [5], -2 * scipy.special.erfc(5) / scipy.special.erfcx(5) / math.sqrt(math.pi)),
        ("asin", [0], [1 - 2**-20], (2**-19 - 2**-40) ** -0.5),
        ("atanh", [0, 0], [1e-10], 2e-10),
        ("asinh", [0], [1e30], 1e-30),
        ("acosh", [0], [1e30], 1e-30),
        ("atan", [0, 0], [1e30], 0),
        ("atan2", [0], [1e-30, 1e-30], 5e29),
        ("hypot", [0], [3e30, 4e30], 0.6),
        ("hypot", [0], [0, 0], 0),
        ("logaddexp", [0], [1e30, 1e30], 0.5),
        ("logaddexp", [1], [-math.inf, -math.inf], 0.5),
        ("logaddexp", [1], [-math.inf, 0], 1),
        ("pow", [0], [0, 0], 0),
        ("pow", [0], [0, 1], 1),
        ("pow", [0, 0], [0, 1], 0),
        ("pow", [0, 0], [0, 2], 2),
        ("pow", [0], [-2, 3], 12),
        ("pow", [1], [0, 2], 0),
        ("pow", [1, 0], [0, 2], 0),
        ("pow", [0, 1], [0, 2], 0),
    ],
)
def test_derivatives_neither_cancel_nor_overflow(name, positions, point, expected):
    op = primitive(name)
    for position in positions:
        op = partial(op, position)
    for run in (eager, compiled):
        np.testing.assert_allclose(run(op, *[np.array([x], np.float32) for x in point]), expected, rtol=1e-6)
