"""Branches and loops against Python's own, alone and under nestings of transforms."""

import contextlib
import select
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest

import plait as pt
from plait.core.trace import trace
from plait.testing import assert_close, check_grads

A = pt.asarray
X, W = A(np.array([0.5, -0.8, 1.2])), A(np.random.default_rng(0).normal(size=(3, 3)) / 2)
XS = A(np.array([[0.5, -0.8, 1.2], [-2.0, 0.3, 0.1], [0.2, 0.1, 0.4], [3.0, 4.0, 5.0]]))


class Python:
    """The three as plain Python, which share no code with Plait's."""

    @staticmethod
    def cond(pred, f, g, *xs):
        return f(*xs) if pred else g(*xs)

    @staticmethod
    def while_loop(condition, body, state):
        while condition(state):
            state = body(state)
        return state

    @staticmethod
    def scan(fn, carry, xs=None, length=None, reverse=False):
        ys = {}
        for n in range(length or len(pt.tree.leaves(xs)[0]))[:: -1 if reverse else 1]:
            carry, ys[n] = fn(carry, pt.tree.map(lambda x, n=n: x[n], xs))
        return carry, pt.tree.map(lambda *rows: pt.stack(rows), *[ys[n] for n in sorted(ys)])


def assigned(x, key, new):
    x = A(x)
    x[key] = new
    return x


def branch(c, x, w):
    return c.cond(pt.sum(x) > 0, lambda y: (pt.log(pt.sum(y)) * (y @ w), y), lambda y: (pt.sin(y), w[0]), x)


def recurrent(c, x, w):
    return c.scan(lambda h, row: (pt.tanh(h @ w + row), {"y": h * row, "w": w[1], "r": row}), x, w * 2, reverse=True)


def shuffled(c, x, w):
    """Carries that swap, pass through, alias each other, and are reached by a derivative only after two trips."""

    def step(state, _):
        a, b, same, twin, late, later = state
        return (b, a * w[0], same, b, twin + same, late[::-1]), later

    zeros = pt.zeros_like(x)
    return c.scan(step, (x, zeros + 1, w[2], zeros, zeros, zeros), length=4)


def growing(c, x, w):
    def body(state):
        return state[0] * 1.3 + pt.tanh(state[0] @ w) / 9, state[1] + 1

    return c.while_loop(lambda state: pt.sum(state[0] ** 2) < 30, body, (x, 0))[0]


def indexed(c, x, w):
    def body(state):
        n, y = state
        return n + 1, assigned(y, n, y[n - 1] * x[n] + w[n, n])

    return c.while_loop(lambda state: state[0] < 3 - pt.argmin(x), body, (0, x))[1]


def nested(c, x, w):
    def outer(total, row):
        def inner(y):
            return c.cond(
                y[0] > y[1], lambda: y * 2 + row / 50, lambda: c.scan(lambda z, v: (z * 1.2 + v / 90, None), y, w)[0]
            )

        return pt.sin(c.while_loop(lambda y: pt.sum(y * y) < 9, inner, total + 2 * pt.cos(row))), pt.sum(total)

    return c.scan(outer, x, w[:2])


PROGRAMS = [branch, recurrent, shuffled, growing, indexed, nested]


def total(fn):
    return lambda x, w: sum(pt.sum(pt.sin(leaf)) for leaf in pt.tree.leaves(fn(x, w)))


def grad(fn):
    return pt.grad(total(fn), (0, 1))


def jvp(fn):
    return lambda x, w: pt.jvp(fn, (x, w), (pt.cos(x), w.T))


def vmap(fn):
    return lambda x, w: pt.vmap(fn, (0, None))(XS * x, w)


def vmap_of_weights(fn):
    return lambda x, w: pt.vmap(fn, (None, 0))(x, pt.stack([w, -w.T]))


def traced(fn):
    """The graph of `fn`, given to the transforms outside it op by op and run through NumPy, which is quick."""

    def replayed(x, w):
        structures = []

        def flat(*values):
            leaves, structure = pt.tree.flatten(fn(*map(pt.Tensor, values)))
            structures.append(structure)
            return [leaf._value for leaf in leaves]

        graph, captured = trace(flat, [x._value.spec, w._value.spec])
        graph.verify()
        return structures[0].unflatten(map(pt.Tensor, graph.replay([x._value, w._value, *captured])))

    return replayed


def stacked(results):
    return pt.tree.map(lambda *rows: pt.stack(rows), *results)


IN_PYTHON = {
    vmap: lambda fn: lambda x, w: stacked([fn(row, w) for row in XS * x]),
    vmap_of_weights: lambda fn: lambda x, w: stacked([fn(x, each) for each in (w, -w.T)]),
    traced: lambda fn: fn,
    pt.function: lambda fn: fn,
}
NESTINGS = [
    [],
    [grad],
    [vmap],
    [grad, vmap],
    [vmap, grad],
    [pt.function],
    [pt.function, vmap, grad],
    [traced, grad, traced],
    [traced, jvp, traced],
    [traced, vmap_of_weights],
    [grad, pt.function],
    [jvp, grad, traced],
    [grad, jvp, traced],
    [traced, grad, vmap],
    [vmap_of_weights, vmap, traced],
    [grad, grad, traced],
]


@pytest.mark.parametrize("nesting", NESTINGS, ids=lambda nesting: "-".join(each.__name__ for each in nesting))
@pytest.mark.parametrize("program", PROGRAMS)
def test_nestings_agree_with_python(program, nesting):
    ours, truth = partial(program, pt), partial(program, Python)
    for transform in nesting[::-1]:
        ours, truth = transform(ours), IN_PYTHON.get(transform, transform)(truth)
    assert_close(ours(X, W), truth(X, W), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("program", [branch, recurrent, growing])
def test_compiled_derivatives_match_differences(program):
    check_grads(pt.function(partial(program, pt)), X, W)


both = pytest.mark.parametrize("wrap", [lambda fn: fn, pt.function], ids=["eager", "compiled"])


@both
def test_collatz_and_doubling(wrap):
    def steps(n):
        def step(state):
            return pt.cond(state[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, state[0]), state[1] + 1

        return pt.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    assert [wrap(steps)(A(n)).item() for n in (6, 1)] == [8, 0]
    assert wrap(pt.vmap(steps))(A([6, 1, 27])).tolist() == [8, 0, 111]
    slope = wrap(pt.grad(lambda x: pt.while_loop(lambda x: x <= 10, lambda x: x * 2, x)))
    assert [slope(A(x)).item() for x in (1.0, 11.0)] == [16, 1]


def test_going_back_through_any_number_of_trips():
    def run(x, count):
        return pt.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, pt.sin(s[1]) + x / 9), (0, x))[1]

    slope, y, expected = pt.function(pt.grad(run)), 0.001, 1.0
    for count in range(70):
        assert_close(slope(A(np.float64(0.001), dtype=pt.float64), A(count)), expected)
        y, expected = np.sin(y) + 0.001 / 9, np.cos(y) * expected + 1 / 9


def test_named_lengths_compile_once():
    def loss(xs, w):
        carry, ys = pt.scan(lambda h, x: (pt.tanh(h @ w + x), h), pt.ones(3, dtype=w.dtype), xs, reverse=True)
        wide = pt.scan(lambda rows, _: (pt.sin(rows) @ w, None), xs, length=xs.shape[0])[0]
        return pt.sum(carry) + pt.sum(ys * xs) + pt.sum(wide)

    signature = [pt.Spec(("n", 3), pt.float64), pt.Spec((3, 3), pt.float64)]
    both = partial(pt.value_and_grad, argnums=(0, 1))
    inside, outside = pt.function(both(loss), signature=signature), both(pt.function(loss, signature=signature))
    for length in (4, 1, 0):
        assert_close([inside(XS[:length], W), outside(XS[:length], W)], [both(loss)(XS[:length], W)] * 2)


@both
def test_empty_loops_and_values(wrap):
    def fn(x):
        none = pt.scan(lambda c, row: (c + 1, row * c), x, pt.zeros((0, 3), dtype=x.dtype))
        hollow = pt.scan(lambda c, row: (c * 2, row), x[:0], pt.zeros((2, 0)))
        return (
            none,
            hollow,
            pt.scan(lambda c, _: (c, None), (), length=2),
            pt.cond(x[0] > 0, lambda: x[:0], lambda: -x[:0]),
        )

    expected = (X, np.zeros((0, 3))), (np.zeros(0), np.zeros((2, 0))), ((), None), np.zeros(0)
    assert_close(wrap(fn)(X), expected)


def test_large_carries_that_read_their_neighbours():
    def fn(c, grid, w):
        def step(state, _):
            u, v, m = state
            inner = assigned(u * 0.5, slice(1, -1), (u[2:] + u[:-2]) / 2)
            return (inner, assigned(v * 2, slice(1, 9), v[1:9]), pt.tanh(m.T @ w)), pt.sum(u)

        return c.scan(step, (grid, grid, w), length=3)

    random = np.random.default_rng(0)
    args = A(random.normal(size=(300, 200))), A(random.normal(size=(70, 70)))
    assert_close(pt.function(partial(fn, pt))(*args), fn(Python, *args), atol=1e-10)


def test_a_scans_gradient_stacks_nothing_that_is_the_same_at_each_trip():
    def loss(w, xs):
        def step(carry, x):
            h, passed = carry
            return (pt.tanh(h @ (w @ w) + x @ passed), passed), None

        return pt.sum(pt.scan(step, (xs[0], w), xs)[0][0])

    graph = pt.function(pt.grad(loss)).lower(pt.ones((5, 5)), pt.ones((100, 5))).graph
    stacks = [value.spec.size for node in graph.nodes if node.op.name == "scan" for value in node.outputs]
    assert max(stacks) == 500 and sum(stacks) < 1600


@both
def test_effects_happen_once_and_only_where_the_program_goes(wrap, capsys):
    count, tests, seen = pt.Variable(0), pt.Variable(0), pt.Variable(0.0)

    def taken(x):
        pt.check(x < 5, "too large")
        pt.debug.print("{:.0f}", x)
        count.assign_add(1)
        seen.assign(seen + x)
        return x * 2

    def condition(x):
        tests.assign_add(1)
        return x < 6

    def fn(x):
        x = pt.while_loop(condition, lambda x: pt.cond(x > 1, taken, lambda x: x + 1, x), x)
        return pt.scan(lambda c, _: (pt.cond(c < 0, taken, pt.positive, c), None), x, length=2)[0] + seen

    assert pt.tree.map(float, wrap(pt.value_and_grad(fn))(A(1.0))) == (14, 7)
    assert (count.item(), tests.item(), seen.item(), capsys.readouterr().out) == (2, 4, 6, "2\n4\n")
    with pytest.raises(pt.errors.InvalidArgument, match=rf"{__file__}:{taken.__code__.co_firstlineno + 1}.*too large"):
        wrap(fn)(A(2.5))
    assert count.item() == (2 if wrap is pt.function else 3)


def test_draws_in_bodies_and_branches_match_eager_ones():
    def fn(c, x):
        def step(total, flag):
            return total + c.cond(flag, pt.random.normal, lambda: pt.zeros(())), pt.random.uniform((2,))

        count = c.while_loop(lambda n: pt.random.uniform() < 0.9, lambda n: n + 1, A(0))
        return c.scan(step, A(0.0), x), count, pt.random.uniform()

    results = []
    for each in (partial(fn, Python), pt.function(partial(fn, pt))):
        pt.random.seed(2)
        results.append([each(A([True, False, True])) for _ in range(2)])
    assert_close(*results)


@both
def test_lanes_that_are_not_active_have_no_effect(wrap, capsys):
    def guarded(x):
        pt.check(x > 0, "not positive")
        return pt.while_loop(lambda y: y < 8, lambda y: y * 2, x) + pt.sum(pt.log(x)[None, None] @ x[None, None])

    def noisy(x):
        return pt.while_loop(lambda y: y < 2, lambda y: (pt.debug.print("{:.0f}", y), y + 1)[1], x)

    def lane(x):
        return pt.cond(x > 0, guarded, pt.negative, x) + pt.cond(
            x > 9, lambda: X[x.astype(pt.int64)] * 0, lambda: x * 0
        )

    x = A(np.array([-1.0, 1.0, 0.0, 2.0]))
    slopes = wrap(pt.grad(lambda x: pt.sum(pt.vmap(lane)(x) + pt.vmap(noisy)(x))))(x)
    assert_close(slopes, np.array([0, 10, 0, 6 + np.log(2)]))
    assert capsys.readouterr().out.split() == ["-1", "0", "1", "1", "0", "1"]
    assert wrap(pt.vmap(lane))(x[:0]).shape == (0,)
    with pytest.raises(pt.errors.OutOfRange, match="index 10"):
        wrap(pt.vmap(lane))(x + 8)


@both
def test_tensors_changed_in_place_in_a_body(wrap):
    def fn(x):
        table, total = pt.zeros(3, dtype=x.dtype), pt.zeros_like(x[0])
        alias = A(table)

        def step(n, item):
            nonlocal total
            own = A([1.0, 1.0])
            own[0] = 2
            total += item * own[0]
            pt.cond(item > 0, lambda: table.__setitem__(n, total), lambda: None)
            n += 1
            return n, None

        start = A(0)
        pt.scan(step, start, x)
        return table, total, alias, start

    assert_close(wrap(fn)(X), (np.array([1.0, 0, 1.8]), 1.8, np.zeros(3), 0))
    assert_close(wrap(pt.grad(lambda x: pt.sum(fn(x)[0])))(X), np.array([4.0, 2, 2]))


def test_a_name_rebound_in_a_traced_body_cannot_be_lost():
    def fn(x):
        total = x * 0

        def step(carry, _):
            nonlocal total
            total = total + x
            return carry, None

        pt.scan(step, 0, length=3)
        return total

    with pytest.raises(pt.errors.FailedPrecondition, match="after it ended"):
        pt.function(fn)(X)


@both
def test_a_variable_made_in_a_body_is_new_at_each_trip(wrap):
    def step(carry, _):
        fresh = pt.Variable(np.zeros(()))
        fresh.assign_add(1)
        return carry, fresh

    assert wrap(lambda: pt.scan(step, 0, length=2))()[1].tolist() == [1, 1]


def test_work_that_no_trip_changes_is_done_once():
    def fn(c, x, w):
        return c.scan(
            lambda h, _: (c.scan(lambda g, _: (pt.tanh(g @ (w @ w)), None), h, length=2)[0], None), x, length=3
        )

    compiled = pt.function(partial(fn, pt))
    with pt.profile() as profile:
        result = compiled(X, W)
    assert_close(result, fn(Python, X, W))
    kernels = compiled.lower(X, W).kernels
    timed = {kernels[int(each.name.split()[-1])]: each.calls for each in profile.events[0].kernels}
    assert {calls for kernel, calls in timed.items() if "in1[" in str(kernel)} == {1}


def test_writing_one_element_of_a_carry_takes_no_second_copy():
    def fill(y):
        return pt.scan(lambda y, n: (assigned(y, n, y[n - 1] + 1), None), y, pt.arange(1, 1000))[0]

    compiled = pt.function(fill)
    assert compiled(pt.zeros(1000)).tolist() == list(range(1000))
    assert any(buffer.overwrites for kernel in compiled.lower(pt.zeros(1000)).kernels for buffer in kernel.writes)


@pytest.mark.parametrize("nesting", [[grad], [grad, pt.function], [pt.function, grad]])
def test_results_that_get_no_cotangent_are_not_differentiated(nesting):
    def unused(y):
        return y @ pt.full((3, 3), np.inf, dtype=y.dtype) + pt.callback(np.sin, y, y)

    def fn(x, w):
        y, _ = pt.scan(lambda y, _: (y * 2, unused(y)), x, length=2)
        y, _ = pt.cond(y[0] > 0, lambda: (y * 2, unused(y)), lambda: (y, y))
        y, _ = pt.while_loop(lambda s: s[0][0] < 9, lambda s: (s[0] * 2, unused(s[0])), (y, y))
        return y, unused(y)

    for transform in nesting[::-1]:
        fn = grad(lambda x, w, fn=fn: fn(x, w)[0]) if transform is grad else transform(fn)
    assert_close(fn(X, W), (32 * pt.cos(32 * X), W * 0))


def deep(depth, x):
    return x + 1 if depth == 0 else pt.scan(lambda c, _: (deep(depth - 1, c) * 1, None), x, length=1)[0]


@both
def test_nesting_has_a_limit(wrap):
    assert wrap(pt.grad(partial(deep, 32)))(A(1.0)).item() == 1
    with pytest.raises(pt.errors.ResourceExhausted, match="nested 32 deep"):
        wrap(partial(deep, 33))(A(1.0))


@both
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pt.cond(x > 0, pt.exp, pt.exp, x), r"bool with no axes, not bool\[3\]"),
        (lambda x: pt.while_loop(pt.sum, pt.exp, x), r"bool with no axes, not float64\[\]"),
        (lambda x: pt.while_loop(lambda y: y[0] > 0, lambda y: y[1:], x), r"float64\[2\] stands where"),
        (lambda x: pt.while_loop(lambda y: y[0] > 0, lambda y: y > 0, x), r"bool\[3\] stands where"),
        (lambda x: pt.while_loop(lambda y: y[0] > 0, lambda y: [y], x), "differ in structure"),
        (lambda x: pt.scan(lambda c, y: ((c,), y), (x, x), x), "differ in structure"),
        (lambda x: pt.scan(lambda c, y: c, x, x), "must return a pair"),
        (lambda x: pt.scan(lambda c, y: (c, y), x, x, length=2), "lengths differ"),
        (lambda x: pt.scan(lambda c, y: (c, y), x), "needs a length"),
        (lambda x: pt.scan(lambda c, y: (c, y), x, length=-1), "negative"),
        (lambda x: pt.scan(lambda c, y: (c, y), x, x[0]), "no axes"),
    ],
)
def test_errors(wrap, call, message):
    with pytest.raises(pt.errors.InvalidArgument, match=rf"{__file__}.*{message}"):
        wrap(call)(X)


def test_traced_branches_must_agree():
    with pytest.raises(pt.errors.InvalidArgument, match=r"branches, float64\[\] stands where there was float64\[3\]"):
        pt.function(lambda x: pt.cond(x[0] > 0, pt.exp, pt.sum, x))(X)


INTERRUPTED = """
import plait as pt
count = pt.Variable(0)
def spin(x, depth):
    return x + 1 if depth == 0 else pt.scan(lambda c, _: (spin(c, depth - 1), None), x, length=50)[0]
def endless(x):
    return pt.while_loop(lambda s: s < 9, lambda s: (s + 1) % 5, x)
for loop in (endless, lambda x: pt.cond(x < 9, lambda: spin(x, 9), lambda: x)):
    fn = pt.function(lambda x: (count.assign_add(1), pt.debug.print("{}", x), loop(x))[2])
    try:
        fn(pt.asarray(0))
    except KeyboardInterrupt:
        fn(pt.asarray(9))
print(count.item())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_stops_a_native_loop():
    child = subprocess.Popen([sys.executable, "-uc", INTERRUPTED], stdout=subprocess.PIPE, text=True)
    with child, contextlib.ExitStack() as stack:
        stack.callback(child.kill)
        for _ in range(2):
            assert child.stdout.readline() == "0\n"
            time.sleep(0.1)  # until it is well inside the loop
            child.send_signal(signal.SIGINT)
            assert select.select([child.stdout], [], [], 30)[0] and child.stdout.readline() == "9\n"
        assert child.stdout.read() == "2\n"


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_carry_that_is_never_used_may_overflow(length):
    """Each value passes through two carries before it is used, so those from the last two trips never are."""
    xs = np.random.default_rng(0).normal(size=(length, 3))
    xs[-2:] = np.inf

    def by_scan(flow, w):
        return pt.sum(flow.scan(lambda c, x: ((x @ w, c[0] @ w), c[1] @ w), (X, X), A(xs))[1])

    def by_while(flow, w):
        def body(state):
            n, a, b, total = state
            return n + 1, A(xs)[n] @ w, a @ w, total + pt.sum(b @ w)

        return flow.while_loop(lambda state: state[0] < length, body, (A(0), X, X, X[0]))[3]

    actual = pt.function(lambda w: [pt.grad(partial(fn, pt))(w) for fn in (by_scan, by_while)])(W)
    expected = pt.grad(partial(by_while, Python))(W)
    assert np.isfinite(expected.numpy()).all()
    assert_close(actual, [expected, expected])


def test_a_gradient_passes_through_carries_that_take_turns():
    def rotated(count, flow, w):
        return pt.sum(flow.scan(lambda c, _: ((*c[1:], c[0] @ w), None), (X,) * count, length=23)[0][0])

    actual = pt.function(lambda w: [pt.grad(partial(rotated, count, pt))(w) for count in (3, 10)])(W)
    assert_close(actual, [pt.grad(partial(rotated, count, Python))(W) for count in (3, 10)])


def test_branches_update_carries_and_variables_in_place():
    def sieve(flow, x):
        def changed(x, y, n):
            x, y = x * 1, y * 1
            x[n], y[n] = x[n - 1] + y[n], x[n] * 2
            return x, y

        def body(state):
            n, x, y, total = state
            x, y = flow.cond(n % 3 > 0, changed, lambda x, y, n: (x, y), x, y, n)
            return n + 1, x, y, total + x[n // 2]

        return flow.while_loop(lambda state: state[0] < 30, body, (A(1), x, x + 1, A(0)))

    def swap(flow, x):
        def step(pair, n):
            return flow.cond(n % 3 > 0, lambda a, b: (b + 1, pt.flip(a)), lambda a, b: (a + b, b), *pair), pair[0][0]

        return flow.scan(step, (x, x * 2), pt.arange(7))

    x, v = pt.arange(1000), pt.Variable(pt.arange(1000))
    assert_close(pt.function(lambda x: [sieve(pt, x), swap(pt, x)])(x), [sieve(Python, x), swap(Python, x)])

    def bump(n):
        v[n] = v[n + 1] + v[n]

    guarded = pt.function(lambda n: pt.cond(n > 0, bump, lambda n: None, n))
    for fn, given, count in [(partial(sieve, pt), x, 4), (bump, A(1), 1), (guarded, A(1), 2)]:
        written = {b for kernel in pt.function(fn).lower(given).kernels for b in kernel.writes if b.size == 1000}
        assert sum(bool(buffer.overwrites) for buffer in written) == count
    guarded(A(3)), guarded(A(0)), pt.function(bump)(A(2))
    with pytest.raises(pt.errors.OutOfRange):
        guarded(A(999))
    assert v.tolist() == [0, 1, 9, 7, *range(4, 1000)]


@pytest.mark.parametrize("dtype", [pt.float64, pt.bfloat16])
def test_the_gradient_of_a_lookup_in_a_loop_costs_only_its_rows(dtype):
    tokens, table = A([[0, 7, 7], [999, -1, 3], [7, 2, 0]]), pt.ones((1000, 2), dtype=dtype)

    def by_scan(flow, table, scale=0):
        def step(total, rows):
            return 2 * total + pt.sum(table[rows] * table[rows[0]]) + (scale and pt.sum(table[:3] * scale)), None

        return flow.scan(step, table[0, 0] * 0, tokens)[0]

    def by_while(flow, table):
        return flow.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + table[tokens[s[0]]].sum()), (A(0), table[0, 0])
        )[1]

    def gradients(flow, table):
        return [pt.grad(partial(fn, flow))(table) for fn in (by_scan, partial(by_scan, scale=2), by_while)]

    assert_close(pt.function(partial(gradients, pt))(table), gradients(Python, table), rtol=0, atol=0)
    steps = pt.function(pt.grad(partial(by_scan, pt))).lower(table).graph.nodes
    body = [node for node in steps if node.op.name == "scan"][-1].attrs["body"]
    assert {node.op.name for node in body.nodes if node.outputs[0].shape == table.shape} == {"scatter"}


def test_a_loop_saves_the_elements_that_it_read_and_not_the_whole_carry():
    def filled(flow, x):
        def step(row, n):
            row = row * 1
            row[n] = x * row[n - 1]
            return row, None

        return pt.sum(flow.scan(step, pt.ones(100, dtype=x.dtype), pt.arange(20))[0])

    compiled = pt.function(pt.grad(partial(filled, pt)))
    assert_close(compiled(X[0]), pt.grad(partial(filled, Python))(X[0]))
    assert max(value.spec.size for node in compiled.lower(X[0]).graph.nodes for value in node.outputs) == 100
