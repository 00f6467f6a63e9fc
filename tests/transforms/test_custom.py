"""Custom gradients and callbacks, under each transform."""

import numpy as np
import pytest

import plait as pt
from plait.testing import assert_close, check_grads

A = pt.asarray
X, Y = A(np.array([0.5, -0.8, 1.2])), A(np.array([2.0, 3.0, -1.0]))
both = pytest.mark.parametrize("wrap", [lambda fn: fn, pt.function], ids=["eager", "compiled"])


@pt.custom_vjp
def product(x, y, factor=3):
    """Its rule is wrong on purpose, so that using the rule shows."""
    return x * y


product.defvjp(lambda x, y, factor: (product(x, y), (x, y, factor)), lambda r, g: (r[2] * g * r[1], g * r[0], None))


def plain(x, y):
    return product(x, y, 3)


def in_scan(x, y):
    return pt.scan(lambda c, pair: (c, product(*pair, factor=3)), 0, (x, y))[1]


def in_while(x, y):
    return pt.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, plain(s[1], y)), (0, x))[1]


def in_cond(x, y):
    return pt.vmap(lambda a, b: pt.cond(a > 0, plain, lambda a, b: plain(a, b) + 0, a, b))(x, y)


def shared(x, y):
    return pt.sum(pt.vmap(plain, (0, None))(pt.eye(3, dtype=x.dtype) * x, y), axis=0)


@both
@pytest.mark.parametrize("inner", [lambda fn: fn, pt.function], ids=["plain", "of_compiled"])
@pytest.mark.parametrize("fn", [plain, pt.vmap(plain), in_scan, in_while, in_cond, shared])
def test_the_rule_is_used(fn, inner, wrap):
    fn = inner(fn)

    def derivatives(x, y):
        gradient = pt.grad(lambda x, y: pt.sum(fn(x, y)), (0, 1))
        return gradient(x, y), pt.vmap(gradient, (0, None))(x[None], y), pt.jvp(fn, (x, y), (y, x))

    x, y = X.numpy(), Y.numpy()
    expected = (3 * y, x), (3 * y[None], x[None]), (x * y, 3 * y * y + x * x)
    assert_close(wrap(derivatives)(X, Y), expected)


@pt.custom_vjp
def sine(x):
    return pt.callback(np.sin, x, x)


sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * sine(x + np.pi / 2),))


@both
def test_rules_that_call_their_own_function_have_higher_derivatives(wrap):
    check_grads(wrap(lambda x: sine(x * x)), X, order=2)


def test_traced_rules_stop_at_an_order():
    fn = pt.function(sine)
    for _ in range(3):
        fn = pt.grad(fn)
    assert_close(fn(X[0]), -np.cos(0.5))
    with pytest.raises(pt.errors.Unimplemented, match="up to order 3"):
        pt.grad(fn)(X[0])


@both
def test_closures_and_variables(wrap):
    calls = pt.Variable(0)

    def loss(x, w):
        def scaled(x):
            calls.assign_add(1)
            return {"out": x * w}

        custom = pt.custom_vjp(scaled)
        custom.defvjp(lambda x: (scaled(x), None), lambda _, g: (g["out"] * w * 10,))
        return pt.sum(custom(x)["out"])

    assert_close(pt.grad(wrap(loss), (0, 1))(X, Y), (Y * 10, X))
    assert calls.item() == 1


@both
def test_a_closure_over_an_inner_map(wrap):
    def lane(x, w):
        custom = pt.custom_vjp(lambda x: x * w)
        custom.defvjp(lambda x: (x * w, None), lambda _, g: (g * w * 10,))
        return custom(x)

    assert_close(wrap(pt.grad(lambda x: pt.sum(pt.vmap(lane, (None, 0))(x, Y))))(X[0]), 40.0)


def test_eager_rules_see_values():
    custom = pt.custom_vjp(lambda x: A(np.exp(x.numpy())))
    custom.defvjp(lambda x: (custom(x), x.numpy()), lambda x, g: (g.numpy() * np.exp(x.numpy()),))
    assert_close(pt.grad(lambda x: pt.sum(custom(x)))(X), np.exp(X.numpy()))


def test_a_change_to_what_a_rule_reads_retraces():
    custom, factor = pt.custom_vjp(lambda x: x), 2
    custom.defvjp(lambda x: (x, None), lambda _, g: (g * factor,))
    slope = pt.grad(pt.function(lambda x: custom(x)))
    assert slope(X[0]).item() == 2
    factor = 5
    assert slope(X[0]).item() == 5


@both
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ((lambda x: (x, None), lambda _, g: (g[1:],)), r"cotangent of shape \(2,\) does not match float64\[3\]"),
        ((lambda x: (x, None), lambda _, g: g), "a cotangent for each of 1 arguments"),
        ((lambda x: x, lambda _, g: (g,)), "must return a pair"),
        (None, "has no rules"),
    ],
)
def test_bad_rules_raise_when_they_are_needed(wrap, rules, message):
    custom = pt.custom_vjp(lambda x: x)
    if rules:
        custom.defvjp(*rules)
    fn = wrap(lambda x: pt.sum(custom(x)))
    assert_close(fn(X), 0.9)
    with pytest.raises(pt.errors.Error, match=f"{__file__}.*{message}"):
        pt.grad(fn)(X)


@both
def test_callbacks_run_in_order_on_arrays_of_their_own(wrap):
    kept, buffer = [], np.zeros(3)

    def host(given, tag):
        kept.append((given["x"], tag))
        buffer[...] = given["x"] * 2
        return {"twice": buffer, "count": len(kept)}

    def step(x, _):
        result = pt.callback(host, {"twice": x, "count": pt.Spec((), pt.int32)}, {"x": x + 1}, "tag")
        pt.callback(lambda x: x.fill(0), None, x)
        return result["twice"], (result, x)

    _, (results, before) = wrap(lambda x: pt.scan(step, x, length=3))(X)
    expected = np.array([X.numpy() + 1, 2 * X.numpy() + 3, 4 * X.numpy() + 7])
    assert_close([np.array([x for x, _ in kept]), results["twice"], before], [expected, 2 * expected, expected - 1])
    assert results["count"].tolist() == [1, 2, 3] and kept[0][1] == "tag"


def test_callbacks_with_lanes_and_named_sizes():
    fn = pt.function(lambda x: pt.vmap(lambda row: pt.callback(np.sort, row, row))(x), signature=[pt.Spec("nm", float)])
    for x in ([[3.0, 1.0, 2.0], [0.0, -1.0, 5.0]], [[2.0, 1.0]]):
        assert fn(A(x)).tolist() == np.sort(x).tolist()


@both
def test_callback_errors(wrap):
    count = pt.Variable(0)
    with pytest.raises(
        pt.errors.InvalidArgument, match=rf"{__file__}.*gave float64\[2\], but its spec is float64\[3\]"
    ):
        wrap(lambda x: pt.callback(lambda x: x[1:], x, x))(X)
    with pytest.raises(ZeroDivisionError):
        wrap(lambda x: (pt.callback(lambda: 1 // 0, None), count.assign_add(1)))(X)
    assert count.item() == 0
    with pytest.raises(pt.errors.Unimplemented, match="no derivative"):
        pt.grad(wrap(lambda x: pt.callback(np.sin, x, x)))(X[0])
    assert pt.grad(wrap(lambda x: x * pt.stop_gradient(pt.callback(np.abs, x, x))))(X[0]).item() == 0.5


def checked(x):
    pt.check(x > 0, "not positive")
    return x * x


@both
@pytest.mark.parametrize("inner", [lambda fn: fn, pt.function], ids=["plain", "of_compiled"])
@pytest.mark.parametrize(
    "transform",
    [pt.grad, lambda fn: lambda x: pt.jvp(fn, (x,), (1,))[1], lambda fn: lambda x: pt.vmap(pt.grad(fn))(x[None])[0]],
)
def test_checks_hold_under_transforms(wrap, inner, transform):
    fn = wrap(transform(inner(checked)))
    assert fn(X[0]).item() == 1
    with pytest.raises(pt.errors.InvalidArgument, match=rf":{checked.__code__.co_firstlineno + 1}: .*not positive"):
        fn(X[1])
