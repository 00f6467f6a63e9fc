"""vmap against a loop over lanes, and jvp against finite differences, for every family of primitives."""

import dataclasses

import numpy as np
import pytest

import plait as pt
from plait.core.op import Op
from plait.testing import assert_close, check_grads

A = pt.asarray
LANES = 4


def floats(*shape, seed=0):
    return A(np.random.default_rng([seed, *shape]).uniform(0.3, 1.7, shape))


def assigned(x, key, new):
    x = A(x)
    x[key] = new
    return x


def picks(y):
    return pt.argmax(y, axis=0)


CASES = {
    "elementwise": lambda x, y: pt.where(x > y, pt.exp(x) / y, pt.maximum(x * y, 1.0)) + pt.pow(x, y),
    "broadcast": lambda x, y: x[:, None, :] * y[0] + y[1, 1],
    "views": lambda x, y: pt.flip(x.T, axis=0).reshape(2, 3)[:, ::2] * y[:, 1:],
    "casts": lambda x, y: (x * 3).astype(pt.int32).astype(pt.float64) * y,
    "matmul": lambda x, y: (x @ y.T, x @ y[0], y[0] @ x.T, x[0] @ y[1], x[None] @ y.T[None]),
    "reductions": lambda x, y: (pt.sum(x * y, axis=0), pt.prod(x + y), pt.max(x - y, axis=1), pt.var(x, axis=1)),
    "running": lambda x, y: (pt.cumulative_sum(x * y, axis=1), pt.cumulative_prod(x + y, axis=1)),
    "concat": lambda x, y: (pt.concat([x, y], axis=1), pt.stack([x, y])),
    "gather": lambda x, y: (x[picks(y)], x[picks(y), A([0, 1, 2])], x[:, picks(y)]),
    "scatter": lambda x, y: (assigned(x, (picks(y), 1), y[0]), assigned(x, (1, picks(x)), y[1])),
    "place": lambda x, y: assigned(x, (slice(None), slice(1, None)), y[:, :2]),
    "softmax": lambda x, y: pt.nn.softmax(x * y),
    "unused": lambda x, y: (x, pt.ones(2)),
}


def looped(fn, args, axes):
    lanes = [
        fn(*[x if axis is None else pt.unstack(x, axis=axis)[n] for x, axis in zip(args, axes, strict=True)])
        for n in range(LANES)
    ]
    return pt.tree.map(lambda *rows: pt.stack(rows), *lanes)


def everything(x, y):
    return {name: fn(x, y) for name, fn in CASES.items()}


def gradients(x, y):
    return pt.grad(lambda x, y: sum(pt.sum(z**2) for z in pt.tree.leaves(everything(x, y))), (0, 1))(x, y)


def slopes(x, y):
    return pt.jvp(everything, (x, y), (y, x))[1]


def mapped_arguments(axes):
    shapes = {None: (2, 3), 0: (LANES, 2, 3), 1: (2, LANES, 3), -1: (2, 3, LANES)}
    return [floats(*shapes[axis], seed=n) for n, axis in enumerate(axes)]


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 1), (-1, 1)])
@pytest.mark.parametrize("fn", [everything, gradients, slopes])
def test_vmap_is_a_loop(fn, axes):
    args = mapped_arguments(axes)
    assert_close(pt.vmap(fn, axes)(*args), looped(fn, args, axes))


def test_vmap_and_jvp_inside_and_outside_a_compiled_function():
    args = mapped_arguments((0, None))
    expected = looped(slopes, args, (0, None))
    assert_close(pt.function(pt.vmap(slopes, (0, None)))(*args), expected)
    compiled = pt.function(everything)
    assert_close(pt.vmap(lambda x, y: pt.jvp(compiled, (x, y), (y, x))[1], (0, None))(*args), expected)


@pytest.mark.parametrize("name", CASES)
def test_derivatives_match_differences(name):
    check_grads(CASES[name], floats(2, 3), floats(2, 3, seed=1), order=2)


def test_derivatives_of_nested_maps():
    outer = pt.vmap(pt.vmap(lambda a, b: pt.sum(pt.tanh(a * b)), (None, 0)), (0, None))
    x, y = floats(2, 3), floats(4, 3)
    assert_close(outer(x, y), np.tanh(x.numpy()[:, None] * y.numpy()).sum(-1))
    check_grads(outer, x, y)


def test_nested_derivatives_keep_their_tangents_apart():
    def derivative(fn, x):
        return pt.jvp(fn, (x,), (1.0,))[1]

    assert derivative(lambda x: x * derivative(lambda y: x + y, A(1.0)), A(1.0)).item() == 1


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def test_axes_are_trees():
    x, y = floats(2, LANES), floats(2)
    result = pt.vmap(
        lambda d, scale, shift: {"sum": d["p"].left * scale + d["p"].right + shift, "same": d["p"].right},
        in_axes=({"p": Pair(1, None)}, None),
        out_axes={"sum": -1, "same": None},
    )({"p": Pair(x.numpy(), y)}, 2, shift=1)
    assert_close(result, {"sum": x.numpy() * 2 + y.numpy()[:, None] + 1, "same": y})


def test_no_lanes_and_named_sizes():
    assert pt.vmap(lambda x: pt.sum(x) + 1)(pt.zeros((0, 3))).shape == (0,)
    rows = pt.function(pt.vmap(lambda x: x @ x), signature=[pt.Spec(("n", "m"), pt.float64)])
    columns = pt.vmap(pt.function(lambda x: x @ x, signature=[pt.Spec(("m",), pt.float64)]))
    for x in (floats(3, 2), floats(1, 5)):
        assert_close([rows(x), columns(x)], [(x.numpy() ** 2).sum(1)] * 2)


def test_an_op_with_no_rule_runs_lane_by_lane():
    op = Op("reverse_sort", lambda x, y: x, lambda x, y: -np.sort(-x) + y)
    fn = pt.vmap(lambda x, y: pt.Tensor(op(x._value, y._value)), (0, None))
    x, y = floats(LANES, 3), floats(3)
    assert_close([fn(x, y), pt.function(fn)(x, y)], [-np.sort(-x.numpy()) + y.numpy()] * 2)
    with pytest.raises(pt.errors.Unimplemented, match="reverse_sort"):
        pt.jvp(fn, (x, y), (x, y))


def draw(x):
    return pt.stack([pt.random.uniform((2,), dtype=pt.float64) for _ in range(2)])


@pytest.mark.parametrize(
    "fn",
    [
        pt.vmap(pt.vmap(pt.function(draw))),
        pt.function(pt.vmap(pt.vmap(draw))),
        pt.vmap(pt.function(pt.vmap(draw))),
        pt.vmap(pt.vmap(lambda x: pt.scan(lambda c, _: (c, draw(c)), x, length=1)[1][0])),
    ],
)
def test_each_lane_and_call_draws_its_own_numbers(fn):
    results = []
    for each in (pt.vmap(pt.vmap(draw)), fn):
        pt.random.seed(1)
        results.append([each(pt.zeros((3, 2))), each(pt.zeros((3, 2))), draw(None)])
    assert_close(*results, rtol=0, atol=0)
    assert len(np.unique(np.concatenate([x.numpy().ravel() for x in results[0]]))) == 24 + 24 + 4


@pytest.mark.parametrize("wrap", [lambda f: f, pt.function])
def test_variables_under_vmap(wrap):
    calls, last = pt.Variable(0), pt.Variable(0.0)
    pt.vmap(wrap(lambda x: calls.assign_add(1)))(pt.ones(3))
    with pytest.raises(pt.errors.InvalidArgument, match="differs between lanes"):
        pt.vmap(wrap(lambda x: (calls.assign_add(1), last.assign(x))))(pt.ones(3))
    assert (calls.item(), last.item()) == (1, 0)


def test_jvp_of_a_module_reaches_closures_and_passes_assignments_on():
    layer, seen = pt.nn.Linear(2, 1), pt.Variable(0.0)

    def fn(_):
        seen.assign(pt.sum(layer.weight))
        return layer(pt.ones(2))

    assert pt.jvp(fn, (layer,), (pt.tree.map(pt.ones_like, layer),))[1].tolist() == [3]
    assert_close(seen, layer.weight.numpy().sum())


def escape():
    kept = []
    pt.vmap(kept.append)(pt.ones(2))
    return kept[0] + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.vmap(pt.add)(pt.ones(2), pt.ones(3)), r"differ in size: \[2, 3\]"),
        (lambda: pt.vmap(pt.exp, None)(pt.ones(2)), "nothing is mapped"),
        (lambda: pt.vmap(pt.exp, 1)(pt.ones(2)), "no axis 1"),
        (lambda: pt.vmap(pt.exp, (0, 0))(pt.ones(2)), "differ in structure"),
        (lambda: pt.vmap(pt.exp, "a")(pt.ones(2)), "must be an integer"),
        (lambda: pt.vmap(pt.exp, out_axes=None)(pt.ones(2)), "its axis is None"),
        (lambda: pt.vmap(lambda x: x if x > 0 else -x)(pt.ones(2)), "pt.cond"),
        (lambda: pt.vmap(lambda x: x @ x)(pt.ones((4, 2, 3))), r"float32\[2, 3\], float32\[2, 3\]"),
        (lambda: pt.vmap(lambda x: pt.check(x > 0, "not positive"))(A([1, 0])), "not positive"),
        (lambda: pt.vmap(lambda i: pt.ones(2)[i])(A([1, 2])), "index 2 is out of range"),
        (lambda: pt.vmap(lambda x: (pt.random.seed(0), draw(x)))(pt.ones(2)), "draw the same numbers"),
        (lambda: pt.vmap(pt.function(lambda x: (pt.random.seed(0), draw(x))))(pt.ones(2)), "draw the same numbers"),
        (lambda: pt.vmap(lambda x: pt.random.Generator().uniform())(pt.ones(2)), "draw the same numbers"),
        (escape, "pt.vmap was used after it ended"),
        (lambda: pt.jvp(pt.exp, pt.ones(2), pt.ones(2)), "must be tuples"),
        (lambda: pt.jvp(pt.exp, (pt.ones(2),), (pt.ones(3),)), r"tangent of shape \(3,\)"),
        (lambda: pt.jvp(pt.exp, (A(1),), (A(1),)), "only floats"),
    ],
)
def test_errors_name_the_cause_and_the_line(call, message):
    with pytest.raises(pt.errors.Error, match=message) as caught:
        call()
    assert __file__ in str(caught.value)
