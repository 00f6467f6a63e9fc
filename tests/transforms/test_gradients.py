"""What `grad`, `value_and_grad` and `vjp` promise, beyond each op's own derivative."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import plait as pt
from plait.base.errors import InvalidArgument
from plait.devices.cpu import buffers

A = pt.asarray


@pytest.fixture(params=[lambda fn: fn, pt.function], ids=["eager", "compiled"])
def run(request):
    return request.param


def test_used_twice_unused_and_stopped(run):
    def loss(x, unused, stopped):
        return pt.sum(x * x + x * pt.stop_gradient(stopped))

    value, grads = run(pt.value_and_grad(loss, argnums=(0, 1, 2)))(A([1.0, 2.0]), A([[1.0]]), np.float32([3, 4]))
    assert (value.item(), [g.tolist() for g in grads]) == (16, [[5, 8], [[0]], [0, 0]])


def test_gradients_nest_and_keep_their_levels_apart(run):
    def derivatives(x):
        third = pt.grad(pt.grad(pt.grad(lambda x: pt.sin(x) * x)))(x)
        return (
            third,
            pt.grad(lambda x: x * pt.grad(lambda y: x + y)(x))(x),
            pt.grad(lambda x: pt.grad(lambda y: x * y * y)(x))(x),
        )

    assert_allclose(run(derivatives)(A(0.5)), [-3 * np.sin(0.5) - 0.5 * np.cos(0.5), 1, 2], rtol=1e-6)


def test_a_gradient_through_a_compiled_function():
    weight = A(3.0)
    cube = pt.function(lambda x: weight * x**3)
    for _ in range(2):
        assert [cube(A(2.0)).item(), pt.grad(cube)(A(2.0)).item(), pt.grad(pt.grad(cube))(A(2.0)).item()] == [
            24,
            36,
            36,
        ]
        assert pt.grad(lambda w: pt.function(lambda x: w * x)(A(5.0)))(weight).item() == 5


def test_tied_variables_and_reads_through_a_closure(run):
    v = pt.Variable(2.0)
    inner = pt.function(lambda: v * v)
    grads = run(lambda: pt.grad(lambda tree: tree["a"] * tree["b"] + 10 * v + inner())({"a": v, "b": v}))()
    assert {name: g.item() for name, g in grads.items()} == {"a": 18, "b": 18}


def test_aux_and_assignments_inside(run):
    count = pt.Variable(0.0)

    def loss(x):
        count.assign_add(x)
        return x * x, {"twice": 2 * x, "tag": "kept"}

    g = run(pt.grad(loss, has_aux=True))
    for calls in (1, 2):
        gradient, aux = g(A(3.0))
        assert (gradient.item(), aux["twice"].item(), aux["tag"], count.item()) == (6, 6, "kept", 3 * calls)


def test_a_pullback_is_reusable_and_outlives_an_assignment(run):
    def pulled(v):
        _, pullback = pt.vjp(lambda v: {"square": v * v}, v)
        v.assign_add(10)
        return [pullback({"square": A(cotangent)})[0] for cotangent in ([1.0, 0.0], [0.0, 2.0])]

    assert [g.tolist() for g in run(pulled)(pt.Variable([1.0, 2.0]))] == [[2, 0], [0, 8]]


def test_repeated_indices(run):
    def written(u, i):
        y = pt.zeros(3)
        y[i] = u
        return pt.sum(y), y

    def both(u, i):
        return *pt.grad(written, has_aux=True)(u, i), pt.grad(lambda u: pt.sum(u[i]))(u)

    assert [x.tolist() for x in run(both)(A([4.0, 5.0, 6.0]), A([2, 0, 2]))] == [[0, 1, 1], [5, 0, 6], [1, 0, 2]]


def test_gradients_are_finite_where_the_function_is_smooth(run):
    functions = [
        lambda x: pt.where(x > 1, pt.log(x), 3 * x),
        lambda x: pt.where(x > 1, pt.sqrt(x) + 4 / x, 0),
        pt.nn.relu,
        lambda x: pt.max(pt.minimum(x, 0)),
    ]
    grads = run(lambda x: [pt.grad(lambda x, f=f: pt.sum(f(x)))(x) for f in functions])(A([-2.0, 0.0, 4.0]))
    assert [g.tolist() for g in grads] == [[3, 3, 0.25], [0, 0, 0], [0, 0, 1], [0, 0.25, 0]]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pt.grad(lambda x: x)(x),
        lambda x: pt.grad(pt.argmax)(x),
        lambda x: pt.grad(pt.sum)(pt.astype(x, pt.int32)),
        lambda x: pt.grad(pt.sum, argnums=1)(x),
        lambda x: pt.grad(pt.sum, has_aux=True)(x),
        lambda x: pt.vjp(pt.exp, x)[1](x[:1]),
    ],
)
def test_what_has_no_gradient_is_refused(run, call):
    with pytest.raises(InvalidArgument, match=f"^{__file__}"):
        run(call)(A([1.0, 2.0]))


def test_the_eager_gradient_of_rows_does_not_compile_for_each():
    x = pt.ones((300, 256))
    pt.grad(lambda x: x[0].sum() + x[1].sum())(x)
    before = pt.context().cache_stats()["kernels"]
    slopes = pt.grad(lambda x: sum(x[n].sum() * n for n in range(30)))(x)
    assert pt.context().cache_stats()["kernels"] < before + 10
    assert slopes[:, 0].tolist() == [*range(30), *[0] * 270]


@pytest.mark.parametrize("derive", [lambda f, x: pt.grad(f)(x), lambda f, x: pt.jvp(f, (x,), (x,))[1]])
def test_numpy_cannot_drop_a_derivative_unasked(derive):
    x, kept = pt.ones(()), []
    with pytest.raises(pt.errors.FailedPrecondition, match=r"test_gradients.py:\d+: .*drop"):
        derive(lambda x: x + np.sin(x), x)
    assert float(derive(lambda x: kept.append(x) or pt.asarray([x, x * 2]).sum() + x.numpy(), x)) == 3
    assert np.asarray(kept[0]) == 1


KEYS = [2, (1, 2), np.s_[1:3], np.s_[::-2, None, 1:], np.s_[..., 0], np.s_[0:0]]
KEYS += [A([3, 0, 3]), (A([1, 1], dtype=pt.int32), A([2, 2])), A([True, False, True, True]), A(1)]


def picks(x):
    """It also uses the whole of `x`, before and after, and gives one cotangent to two values."""
    y = x * 2
    both = pt.sum((x + y) ** 2)
    return both + sum(n * pt.sum(x[key] ** 3 + y[key]) for n, key in enumerate(KEYS, 1)) + pt.sum((y + x) * x)


@pytest.mark.parametrize("dtype", [pt.float64, pt.float16])
def test_many_selections_from_one_tensor(dtype):
    x, uses = np.arange(12.0).reshape(4, 3) / 16, np.zeros((4, 3))
    for n, key in enumerate(KEYS, 1):
        np.add.at(uses, pt.tree.map(lambda part: part.numpy() if isinstance(part, pt.Tensor) else part, key), n)
    slope, curvature = 24 * x + uses * (3 * x**2 + 2), 24 + uses * 6 * x
    x, tolerance = A(x, dtype=dtype), 4 * float(pt.finfo(dtype).eps)
    pullback, one = pt.vjp(picks, x)[1], A(1, dtype=dtype)
    for found in (pt.grad(picks)(x), *pullback(one), *pullback(one), pt.vmap(pullback)(one[None])[0][0]):
        assert_allclose(found, slope, tolerance)
    assert_allclose(pt.grad(lambda x: pt.sum(pt.grad(picks)(x)))(x), curvature, tolerance)
    assert_allclose(pt.jvp(pt.grad(picks), [x], [pt.ones_like(x)])[1], curvature, tolerance)


def test_a_selection_leaves_the_given_cotangent_as_it_is():
    ones = pt.ones((2, 2)) + 0
    (found,) = pt.vjp(lambda x: (x[0], x), ones)[1]((ones[0], ones))
    assert (found.tolist(), ones.tolist()) == ([[2, 2], [1, 1]], [[1, 1], [1, 1]])


def test_an_index_that_changes_after_its_use():
    def loss(x):
        index = A([0, 0])
        chosen = x[index]
        index[0] = 2
        return pt.sum(chosen)

    assert pt.grad(loss)(A([1.0, 2.0, 3.0])).tolist() == [2, 0, 0]


@pytest.mark.parametrize("counter", [pt.asarray, pt.Variable, np.array])
def test_a_bound_of_a_slice_that_changes_after_its_use(counter):
    def loss(x):
        start, y = counter(0), 10 * x
        chosen = x[start:2]
        y[start:2] = 3 * x[2:]
        start += 1
        return pt.sum(chosen) + pt.sum(y)

    assert pt.grad(loss)(A([1.0, 2.0, 3.0, 4.0])).tolist() == [1, 1, 13, 13]


def test_the_gradient_of_an_element_that_is_chosen_very_often():
    index = pt.zeros(300, dtype=pt.int32)
    found = pt.grad(lambda x: pt.sum(x[index[:, None], index] * 0.1))(pt.zeros((1800, 1800)))
    assert_allclose(found[0, 0], 9000, 1e-6)


def test_a_loop_over_rows_makes_its_gradient_once(monkeypatch):
    sizes, allocate = [], buffers.allocate
    x = A(np.ones((300, 4), np.float32))
    monkeypatch.setattr(buffers, "allocate", lambda *args: sizes.append(args[2]) or allocate(*args))
    assert_allclose(pt.grad(lambda x: sum(pt.sum(row * row) for row in x))(x), 2 * x)
    assert sizes.count(x.nbytes) == 1


def test_ties_share_the_gradient_of_a_sort(run):
    x, weights = A([[2, 0.0, 2, -0.0, 5, 2], [1, np.nan, 3, np.nan, 2, 0]]), A([1.0, 2, 4, 8, 12, 32])
    shares = [[8, 1.5, 8, 1.5, 32, 8], [2, 22, 8, 22, 4, 1]]
    assert run(lambda x: pt.vjp(pt.sort, x)[1](pt.stack([weights] * 2))[0])(x).tolist() == shares
    assert run(lambda x: pt.jvp(pt.sort, [x], [weights])[1])(x[1]).tolist() == [32, 1, 12, 4, 5, 5]


def _jacobian_of_top_k(row, k, largest):
    """Each result moves with the mean of all the elements that equal it."""
    chosen = (np.sort(row)[::-1] if largest else np.sort(row))[:k, None]
    ties = (chosen == row) | (np.isnan(chosen) & np.isnan(row))
    return ties / ties.sum(1, keepdims=True)


@pytest.mark.parametrize(("k", "largest", "axis"), [(1, True, 1), (3, True, 0), (4, False, 1), (11, True, 0)])
def test_ties_share_the_gradient_of_top_k(run, k, largest, axis):
    rng = np.random.default_rng(k)
    rows = rng.choice([-np.inf, -1, -0.0, 0.0, 2, 3, np.nan], (6, 14))
    rows[0], rows[1] = rng.permutation(14), 1
    tangents, cotangents = rng.standard_normal((6, 14)), rng.standard_normal((6, k))
    jacobians = np.stack([_jacobian_of_top_k(row, k, largest) for row in rows])

    def values(x):
        return pt.moveaxis(pt.top_k(pt.moveaxis(x, 1, axis), k, axis, largest=largest).values, axis, 1)

    def derivatives(x, t, ct):
        mapped = pt.vmap(lambda row: pt.top_k(row, k, largest=largest).values)
        return [(pt.jvp(fn, [x], [t])[1], pt.vjp(fn, x)[1](ct)[0]) for fn in (values, mapped)]

    for forward, backward in run(derivatives)(rows, tangents, cotangents):
        assert_allclose(forward, np.einsum("rkn,rn->rk", jacobians, tangents), atol=1e-12)
        assert_allclose(backward, np.einsum("rkn,rk->rn", jacobians, cotangents), atol=1e-12)


def test_a_saved_top_k_of_a_named_size_shares_its_gradient(tmp_path):
    best = pt.function(lambda x: pt.top_k(x, 2).values, signature=[pt.Spec(["n"], pt.float16)])
    pt.save(tmp_path / "best.plait", best)
    model = pt.load(tmp_path / "best.plait")
    gradient = pt.grad(lambda x: pt.sum(*model(x=x).values()))(A([1, 5, 1, 0], dtype=pt.float16))
    assert gradient.tolist() == [0.5, 1, 0.5, 0]


def test_assignments_into_a_tensor():
    def loss(x, y):
        z = x * x
        z[0], z[1:, ::2], z[2, 1] = y, x[:2, 1:] * y[:2], 5
        z[:2, 1], z[A([2, 2]), 0] = y[0] * y[1], y[1:]
        fresh = pt.zeros((2, 3), dtype=x.dtype)
        fresh[1] = z[0] * z[2]
        return pt.sum(z**2) + pt.sum(fresh**2)

    rng = np.random.default_rng(0)
    pt.testing.check_grads(loss, rng.standard_normal((3, 3)), rng.standard_normal(3), order=2)


def _only_if_positive(x, w):
    return pt.sqrt(x * w) * pt.log(x * w) / w


@pytest.mark.parametrize(
    "guarded",
    [
        lambda x, w: pt.where(x > 0, _only_if_positive(x, w), 0),
        lambda x, w: pt.vmap(lambda x: pt.cond(x > 0, lambda: _only_if_positive(x, w), lambda: 0 * x))(x),
        lambda x, w: pt.vmap(
            lambda x: pt.while_loop(lambda s: s[0] > 0, lambda s: (-s[0], _only_if_positive(s[0], w)), (x, 0 * x))[1]
        )(x),
    ],
    ids=["where", "cond", "while_loop"],
)
def test_a_branch_not_taken_spoils_no_higher_derivative(guarded):
    x, w, one = (pt.asarray(each, dtype=pt.float64) for each in ([-1, 2, 0, 3], 1.5, 1))

    def forward(fn):
        return lambda w: pt.jvp(fn, (w,), (one,))[1]

    for orders in [(pt.grad, pt.grad), (pt.grad, forward), (forward, pt.grad), (pt.grad,) * 3]:
        found, wanted = lambda w: pt.sum(guarded(x, w)), lambda w: pt.sum(_only_if_positive(x[1::2], w))
        for derivative in orders:
            found, wanted = derivative(found), derivative(wanted)
        assert found(w).item() == pytest.approx(wanted(w).item(), rel=1e-12)


def test_a_loss_that_gives_a_pair_is_told_of_has_aux():
    with pytest.raises(InvalidArgument, match="pass has_aux=True"):
        pt.grad(lambda x: (x * x, x))(1.0)


def test_a_cotangent_of_another_structure_is_shown_in_outline():
    _, pull = pt.vjp(lambda x: (x, x), A(1.0))
    with pytest.raises(InvalidArgument, match=r"structure: \(\*, \*\) and \{'w': \*\}$"):
        pull({"w": A(1.0)})
