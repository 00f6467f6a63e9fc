"""Each way that a matrix product can be scheduled, against NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from processes import python

import plait as pt
from plait.compiler.cpu.nests import Product

rng = np.random.default_rng(0)


def whole_numbers(*shape, dtype=np.float32):
    """Their products and sums are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def products(fn, *args):
    return [nest for kernel in fn.lower(*args).kernels for nest in kernel.nests if isinstance(nest, Product)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (9, 23, 23),
        (31, 5, 64),
        (700, 22, 13),
        (13, 3000, 22),
        (8, 700, 1100),
        (17, 600, 512),
        (131, 530, 200),
        (9, 900, 700),
    ],
)
@pytest.mark.parametrize("turned", ["", "a", "b"])
def test_sizes_and_layouts(m, k, n, dtype, turned):
    a, b = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype)
    stored = [x.T.copy() if name in turned else x for name, x in (("a", a), ("b", b))]
    product = pt.function(lambda x, y: (x.T if "a" in turned else x) @ (y.T if "b" in turned else y))
    np.testing.assert_array_equal(product(*stored).numpy(), a.astype(np.float64) @ b)


def test_a_product_cut_into_panels_waits_for_the_whole_of_a_computed_operand():
    a, b = whole_numbers(20, 90), whole_numbers(3001, 90)
    np.testing.assert_array_equal(pt.function(lambda a, b: a @ (b % 3).T)(a, b).numpy(), a @ (b % 3).T)


def agree(program, *calls, shapes=None):
    """Compile `program(xp, *arrays)` once, and compare its results with NumPy's for the arrays of each call."""
    signature = shapes and [pt.Spec(shape, pt.float32) for shape in shapes]
    compiled = pt.function(lambda *xs: program(pt, *xs), signature=signature)
    for arrays in calls:
        with np.errstate(all="ignore"):
            for actual, expected in zip(compiled(*arrays), program(np, *arrays), strict=True):
                np.testing.assert_array_equal(actual.numpy(), expected)
    return compiled


def test_a_batch_of_at_most_one_with_no_terms_gives_zeros():
    calls = [(whole_numbers(2, 20, k), whole_numbers(2, k, 64)) for k in (300, 0)]
    agree(lambda xp, a, b: [a[:1] @ b[:1] + 1], *calls, shapes=[("batch", 20, "k"), ("batch", "k", 64)])


def test_a_sum_across_no_rows_is_zero_beside_one_in_order():
    def program(xp, q):
        scores = q @ q.mT
        return scores.mT @ q, xp.sum(q * xp.sum(scores, -1, keepdims=True), (0, 1))

    calls = [[whole_numbers(batch, time, 16) % 2] for batch, time in ((2, 50), (1, 1), (0, 1), (1, 1), (1, 0))]
    kernels = agree(program, *calls, shapes=[("batch", "time", 16)]).lower(*calls[0]).kernels
    assert any(kernel.restarts and any(nest.crosses for nest in kernel.nests) for kernel in kernels)


def test_a_value_can_be_made_again_from_a_smaller_one_that_is_made_again():
    def program(xp, a, b):
        x = xp.floor(a[:, None] / b)
        y = xp.floor(x[..., None] / xp.arange(1, 17, dtype=xp.float32))
        z = xp.max(x - xp.max(x), axis=1)
        return xp.max(y - xp.max(y) - xp.max(z), axis=(1, 2)), z

    agree(program, (whole_numbers(1000), abs(whole_numbers(1000)) + 1))


def test_every_width_of_panel_with_named_sizes():
    specs = [pt.Spec(shape, pt.float32) for shape in (("m", "k"), ("k", "n"))]
    product = pt.function(lambda a, b: a @ b, signature=specs)
    for n in [*range(0, 74), 129, 1000]:
        a, b = whole_numbers(n % 19, 7 * n % 40), whole_numbers(7 * n % 40, n)
        np.testing.assert_array_equal(product(a, b).numpy(), a @ b)


def convolved(x, w, stride):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return windows[:, ::stride, ::stride], np.einsum("bhwcij,ijco->bhwo", windows[:, ::stride, ::stride], w)


@pytest.mark.parametrize("batch", [9, "batch"])
@pytest.mark.parametrize(("channels", "filters", "stride"), [(3, 28, 1), (70, 72, 2)])
def test_a_convolution_reads_its_windows_where_they_lie(batch, channels, filters, stride):
    x, w = whole_numbers(9, 13, 11, channels), whole_numbers(3, 3, channels, filters)

    def both(x, w):
        y, pull = pt.vjp(lambda w: pt.nn.conv2d(x, w, stride, padding=1), w)
        return y, pull(y)[0]

    compiled = pt.function(both, signature=[pt.Spec((batch, *x.shape[1:]), pt.float32), pt.Spec(w.shape, pt.float32)])
    windows, expected = convolved(x, w, stride)
    y, slope = compiled(x, w)
    np.testing.assert_array_equal(y.numpy(), expected)
    np.testing.assert_array_equal(slope.numpy(), np.einsum("bhwcij,bhwo->ijco", windows, expected))
    assert all(nest.form.is_listed for nest in products(compiled, x, w))


def test_large_images_go_through_the_layers_one_at_a_time():
    first, second, third = whole_numbers(3, 3, 2, 48), whole_numbers(3, 3, 48, 2), whole_numbers(3, 3, 2, 2)

    def layers(convolve, x):
        middle = convolve(convolve(x, first) % 3, second) % 3
        return middle, convolve(middle, third).sum(0)

    spec = pt.Spec(("batch", 100, 100, 2), pt.float32)
    compiled = pt.function(lambda x: layers(lambda x, w: pt.nn.conv2d(x, w, padding=1), x), signature=[spec])
    for batch in (3, 0, 1):
        x = whole_numbers(batch, 100, 100, 2)
        for actual, expected in zip(compiled(x), layers(lambda x, w: convolved(x, w, 1)[1], x), strict=True):
            np.testing.assert_array_equal(actual.numpy(), expected)
    assert isinstance(products(compiled, x)[0].stage.out.size, int)


@pytest.mark.parametrize(("rows", "k"), [((2, 50), 64), ((2, 50), 1101), ((10,), 3001)])
@pytest.mark.parametrize("scale", [1.0, 2.0**-65, 2.0**-130])
def test_bfloat16_keeps_its_tiny_numbers(rows, k, scale):
    a = (whole_numbers(*rows, k) * np.float32(scale)).astype(bfloat16)
    b = (whole_numbers(*rows[:-1], k, 70) * np.float32(scale if scale > 2.0**-100 else 2.0**20)).astype(bfloat16)
    expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32).astype(bfloat16)
    assert np.count_nonzero(expected) > expected.size // 2
    np.testing.assert_array_equal(pt.function(pt.matmul)(a, b).numpy().view(np.uint16), expected.view(np.uint16))


def test_a_tiny_bfloat16_changes_no_other_row():
    a, b = (rng.standard_normal(shape).astype(bfloat16) for shape in ((64, 300), (300, 64)))
    product = pt.function(pt.matmul)
    before = product(a, b).numpy()
    a[:, 0], b[0] = 0, 0
    usual = product(a, b).numpy()
    a[:, 0] = 1e-39
    assert not np.array_equal(before, usual)
    np.testing.assert_array_equal(product(a, b).numpy().view(np.uint16), usual.view(np.uint16))


@pytest.mark.parametrize(("rows", "columns", "diagonal"), [(70, 70, 0), (150, 333, 40), (333, 150, -100), (90, 700, 0)])
@pytest.mark.parametrize("is_finite", [True, False])
def test_a_triangle_is_skipped_only_where_that_changes_nothing(rows, columns, diagonal, is_finite):
    q, k, v = whole_numbers(3, rows, 20), whole_numbers(3, columns, 20), whole_numbers(3, columns, 70)
    if not is_finite:
        v[1, -1, 3], q[2, 0, 5] = np.inf, np.nan

    def masked(xp, q, k, v):
        seen = xp.arange(columns) <= xp.arange(rows)[:, None] + diagonal
        scores = q @ k.mT
        weights = xp.where(seen, scores * 2, 0)
        return weights @ v, weights.mT @ q, xp.sum(weights, -1), xp.max(xp.where(seen, scores - 999, -500), -1)

    compiled = pt.function(lambda *xs: masked(pt, *xs))
    with np.errstate(all="ignore"):
        for actual, expected in zip(compiled(q, k, v), masked(np, q, k, v), strict=True):
            np.testing.assert_array_equal(actual.numpy(), expected)
    assert all(nest.band for nest in products(compiled, q, k, v)[:1])


@pytest.mark.parametrize("size", [(150, 150), ("rows", "columns")])
def test_a_product_looks_whether_what_is_made_from_a_triangle_is_zero(size):
    def program(xp, x, extra, v, u):
        seen = xp.arange(x.shape[1]) <= xp.arange(x.shape[0])[:, None]
        weights = xp.where(seen, x, 0) % 5 + extra
        return weights @ v, weights.T @ u

    rows, columns = (150, 150) if size[0] == 150 else (77, 301)
    calls = []
    for place, number in [((0, 0), 0), ((0, -1), 1), ((-2, -1), 2), ((40, 41), 3), ((20, 70), np.nan)]:
        extra = np.zeros((rows, columns), np.float32)
        extra[place] = number
        calls.append((whole_numbers(rows, columns), extra, whole_numbers(columns, 40), whole_numbers(rows, 40)))
    compiled = agree(program, *calls, shapes=[size, size, (size[1], 40), (size[0], 40)])
    assert [nest.doubts_band for nest in products(compiled, *calls[0])] == [True, True]


def test_the_sign_of_a_sum_that_underflows_does_not_follow_the_skipped_zeros():
    w, v = (rng.standard_normal(shape, np.float32) * 1e-30 for shape in ((500, 500), (500, 64)))
    assert pt.function(lambda w, v: pt.tril(w) @ v)(w, v).numpy().tobytes() == bytes(v.nbytes)


def test_a_diagonal_may_follow_the_size_of_another_tensor():
    def program(xp, q, earlier):
        return [xp.where(xp.arange(200) <= xp.arange(200)[:, None] + earlier.shape[0], q @ q.T, 0)]

    agree(program, *[(whole_numbers(200, 20), whole_numbers(n)) for n in (5, 0, 300)], shapes=[(200, 20), ("n",)])


@pytest.mark.parametrize("rows", [np.array(5), rng.permutation(200)])
def test_the_rows_of_a_triangle_may_be_chosen_by_data(rows):
    def program(xp, q, rows):
        seen = xp.where(xp.arange(200) <= xp.arange(200)[:, None], q @ q.T > 0, False)
        scores = xp.floor(q @ (q + 1).T / 4) % 5
        return seen, xp.where(seen[rows], scores, 0), xp.where(seen[rows], scores + 1, 1)

    agree(program, (whole_numbers(200, 20), rows))


def test_scores_that_are_returned_are_whole():
    q = whole_numbers(200, 20)
    scores, lower = pt.function(lambda q: (s := q @ q.T, pt.tril(s) @ q))(q)
    np.testing.assert_array_equal(scores.numpy(), q @ q.T)
    np.testing.assert_array_equal(lower.numpy(), np.tril(q @ q.T) @ q)


def test_a_known_constant_is_still_written_for_the_reader_that_loads_it():
    x, v = whole_numbers(150, 200), whole_numbers(3, 200)
    seen = pt.function(lambda x, v: pt.where(pt.arange(200) <= pt.arange(150)[:, None], x @ x.T @ x, 1) @ v.T)
    np.testing.assert_array_equal(seen(x, v).numpy(), np.where(np.tri(150, 200, dtype=bool), x @ x.T @ x, 1) @ v.T)


def test_random_programs_like_attention_that_overflow_every_cache():
    python("""
        import random_programs
        random_programs.shrink_caches()
        random_programs.favour("attend", "widen")
        for seed in range(11, 24, 2):
            random_programs.check(seed, modes=["compiled"])
    """)


def test_long_sums_in_order_have_the_same_bits_on_any_number_of_threads():
    source = """
        import hashlib, numpy as np, plait as pt
        qkv = [pt.asarray(np.random.default_rng(n).standard_normal((3, 777, 16), np.float32)) for n in range(3)]
        slopes = pt.function(pt.grad(lambda qkv: pt.sum(pt.nn.attention(*qkv, causal=True) ** 2)))(qkv)
        print([hashlib.sha256(x.numpy().tobytes()).hexdigest() for x in slopes])
    """
    assert python(source, PLAIT_THREADS=1) == python(source, PLAIT_THREADS=2) == python(source, PLAIT_THREADS=5)
