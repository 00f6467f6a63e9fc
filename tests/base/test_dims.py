"""The algebra of sizes, against Python's ints."""

import itertools
import operator
import random

import numpy as np
import pytest

import plait as pt
from plait.base import dims
from plait.base.dims import Poly, Symbol, Undecidable, Var

N, M = Symbol("n"), Symbol("m")
ROW, COLUMN = Var("i", 6), Var("j", N.dim)
POINTS = [
    {N: n, M: m, ROW: i, COLUMN: j}
    for n, m, i in itertools.product([1, 2, 7, 12], [0, 1, 5], [0, 1, 4, 5])
    for j in {0, n // 2, n - 1}
]
OPS = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (dims.least, min), (dims.greatest, max)]


def build(rng, depth, atoms=(N, M, ROW, COLUMN)):
    """A dimension, and its value at each point."""
    if depth == 0:
        leaf = rng.choice([*atoms, rng.randint(-3, 12)])
        return (leaf, [leaf] * len(POINTS)) if isinstance(leaf, int) else (leaf.dim, [p[leaf] for p in POINTS])
    a, left = build(rng, depth - 1, atoms)
    if rng.random() < 0.35:
        apply, divisor = rng.choice([operator.floordiv, operator.mod]), rng.choice([1, 2, 3, 4, 6, 12, -2])
        if rng.random() < 0.3 and dims.surely_at_most(0, a):
            return apply(a, N.dim), [apply(x, point[N]) for x, point in zip(left, POINTS, strict=True)]
        return apply(a, divisor), [apply(x, divisor) for x in left]
    (symbolic, plain), (b, right) = rng.choice(OPS), build(rng, rng.randrange(depth), atoms)
    return symbolic(a, b), list(map(plain, left, right))


def sampled(seed, count=60, **options):
    rng = random.Random(seed)
    for _ in range(count):
        yield *build(rng, rng.randint(1, 3), **options), rng.sample(range(len(POINTS)), 8)


@pytest.mark.parametrize("seed", range(5))
def test_arithmetic_and_bounds(seed):
    for dim, values, places in sampled(seed):
        for point, value in [(POINTS[n], values[n]) for n in places]:
            assert dims.substitute(dim, point) == value, dim
            assert dims.substitute(dims.substitute(dim, {ROW: point[ROW], M: point[M]}), point) == value, dim
            low, high = (dims.substitute(bound, point) for bound in dims.bounds(dim))
            assert low <= value <= high, dim
            assert all(dims.substitute(atom.dim, point) >= 0 for atom in dims.atoms(dim)), dim


@pytest.mark.parametrize("seed", range(3))
def test_what_is_claimed_of_two_dimensions_is_true(seed):
    claims = 0
    for (a, left, places), (b, right, _) in itertools.pairwise(sampled(seed, 150)):
        if dims.surely_at_most(a, b):
            claims += 1
            assert all(map(operator.le, left, right)), (a, b)
        ceiling = dims.ceiling([a, b])
        assert all(dims.substitute(ceiling, POINTS[n]) >= max(left[n], right[n]) for n in places), (a, b)
        if isinstance(b, Poly) or b:
            assert repr(dims.exact_quotient(a * b, b)) == repr(a)
    assert claims > 10


def test_strides_and_common_divisors():
    for dim, _, _ in sampled(0, 200):
        if (step := dims.stride(dim, ROW)) is not None:
            assert repr(dims.substitute(dim, {ROW: 3}) - dims.substitute(dim, {ROW: 1})) == repr(2 * step)
    sizes = [12, 18, N.dim, 4 * N.dim, 6 * N.dim * M.dim, N.dim * N.dim, 2 * N.dim + 2]
    for a, b in itertools.product(sizes, repeat=2):
        assert all(dims.exact_quotient(x, dims.common_divisor(a, b)) is not None for x in (a, b))


def test_splitting_an_index_and_joining_it_again_cancels():
    for shape in [(2, 3, 4), (N.dim, 3), (3, 1, N.dim), (M.dim, N.dim, 2)]:
        position = Var("p", dims.product(shape)).dim
        assert repr(dims.offset(dims.unflatten(position, shape), dims.row_major(shape))) == "p"


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
def test_a_comparison_is_right_for_every_size_or_raises(compare):
    decided = 0
    for (a, left, _), (b, right, _) in itertools.pairwise(sampled(1, 150, atoms=(N, M))):
        try:
            answer = compare(a, b)
        except Undecidable:
            continue
        decided += 1
        assert set(map(compare, left, right)) == {answer}, (a, b)
    assert decided > 10


@pytest.mark.parametrize(
    "use",
    [
        lambda n: n == 1,
        lambda n: n != 1.0,
        lambda n: n == np.int64(1),
        lambda n: (n, 2) == (1, 2),
        lambda n: n in [3, 4],
        lambda n: (n - 5) // M.dim,
        lambda n: 7 % (n - 5),
        bool,
        int,
        range,
    ],
)
def test_what_depends_on_a_named_size_raises(use):
    with pytest.raises(Undecidable):
        use(N.dim)


def test_a_named_size_compares_with_a_tensor():
    g = pt.function(lambda x: [x.shape[0] == x, x.shape[0] > x, x.shape[0] <= x], signature=[pt.Spec(["n"], int)])
    assert [x.tolist() for x in g(pt.asarray([1, 2]))] == [[False, True], [True, False], [False, True]]


def test_the_work_of_the_algebra_can_be_limited():
    sums = [Symbol(f"a{n}").dim + Symbol(f"b{n}").dim for n in range(40)]
    with dims.limited(10_000):
        assert len(dims.terms(dims.product(sums[:4]))) == 16
        with pytest.raises(pt.errors.ResourceExhausted):
            dims.product(sums)
    assert len(dims.terms(dims.product(sums[:11]))) == 2048


def test_equal_forms_are_one_key():
    n, m = N.dim, M.dim
    assert {(n + m) * (n - m): "found"}[n * n - m * m] == "found"
    assert len({hash(factor * n + constant) for factor in (-2, -1, 1) for constant in (-2, -1, 0)}) == 9


@pytest.mark.parametrize(
    ("factor", "first", "second"),
    [
        (2, lambda z: z[::2], lambda z: z[1::2]),
        (2, lambda z: z[2::2], lambda z: z[3::2]),
        (2, lambda z: z[1:][::2], lambda z: z[:-1:2]),
        (2, lambda z: z[::-2], lambda z: z[-2::-2]),
        (3, lambda z: z[1::3], lambda z: z[2::3]),
        (1, lambda z: z[1::2], lambda z: z[: z.shape[0] // 2]),
    ],
)
def test_slices_that_are_always_as_long_as_each_other_can_meet(factor, first, second):
    def difference(xp, x):
        z = xp.concat([x * x + n for n in range(factor)])
        return first(z) - second(z)

    g = pt.function(lambda x: difference(pt, x), signature=[pt.Spec(["n"], int)])
    for x in map(np.arange, [0, 1, 2, 7]):
        assert g(x).tolist() == difference(np, x).tolist()
