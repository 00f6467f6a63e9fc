"""What the compiler takes out of scans, and loops whose tiles make many trips at once, against Python's own loops."""

import numpy as np
import pytest
from processes import python

import plait as pt
from plait.compiler.cpu.nests import Product
from plait.compiler.cpu.pipeline import Compiled
from plait.compiler.program import Loop, all_steps

rng = np.random.default_rng(0)


def loops(fn, *args):
    program = Compiled(pt.function(fn).lower(*args).graph, threads=2).program
    return [step for step in all_steps(program.steps) if isinstance(step, Loop)]


def products_in_loops(fn, *args):
    kernels = [kernel for loop in loops(fn, *args) for kernel in loop.blocks[0]]
    return sum(isinstance(nest, Product) for kernel in kernels for nest in kernel.nests)


def unrolled(step, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for n in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[n] = step(carry, xs[n])
    return carry, pt.stack(ys)


CELLS = {
    "plain": lambda h, x, w, u: (pt.tanh(x @ w + h @ u), h),
    "transposed": lambda h, x, w, u: (pt.tanh(x @ w.T + h @ u.T), h),
    "projected": lambda h, x, w, u: (pt.tanh(x + h @ u), h @ w),
    "tied": lambda h, x, w, u: (pt.tanh(x @ w + h @ w), x @ w),
    "chained": lambda h, x, w, u: (pt.tanh(x @ w @ u + h), pt.tanh(h @ u) @ w),
    "used twice": lambda h, x, w, u: (pt.tanh((y := h @ u) + x), y),
}


@pytest.mark.parametrize(("batch", "reverse"), [((), False), ((5,), True), ((20,), False)])
@pytest.mark.parametrize("cell", CELLS)
def test_a_recurrent_network_and_its_gradients(cell, batch, reverse):
    args = [pt.asarray(rng.normal(size=shape) / 5) for shape in [(*batch, 40), (6, *batch, 40), (40, 40), (40, 40)]]

    def results(scan):
        def loss(args):
            h, xs, w, u = args
            last, ys = scan(lambda h, x: CELLS[cell](h, x, w, u), h, xs, reverse=reverse)
            return pt.sum(last * h) + pt.sum(ys * xs), ys

        return pt.grad(loss, has_aux=True)

    found, wanted = pt.function(results(pt.scan))(args), results(unrolled)(args)
    pt.tree.map(lambda a, b: np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-12), found, wanted)


def recurrent_loss(weights, xs):
    return pt.sum(pt.scan(lambda h, x: CELLS["plain"](h, x, *weights)[:1] * 2, pt.zeros(xs.shape[1:]), xs)[1] ** 2)


def test_only_the_recurrent_products_stay_in_the_loops():
    assert products_in_loops(pt.grad(recurrent_loss), [pt.ones((64, 64))] * 2, pt.ones((9, 8, 64))) == 2


@pytest.mark.parametrize("length", [0, 1, 7])
def test_a_named_length(length):
    weights, xs = list(rng.normal(size=(2, 40, 40)).astype("f") / 5), rng.normal(size=(length, 3, 40)).astype("f")
    gradient = pt.grad(lambda w, u, xs: recurrent_loss((w, u), xs), (0, 1))
    specs = [pt.Spec((40, 40), pt.float32)] * 2 + [pt.Spec(("time", 3, 40), pt.float32)]
    for found, wanted in zip(pt.function(gradient, signature=specs)(*weights, xs), gradient(*weights, xs), strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-4)


def test_a_sum_whose_terms_would_take_far_more_memory_than_the_scan_stays_in_it():
    def total(scales, a):
        return pt.scan(lambda c, s: (c + (a * s).T @ (a + s), None), pt.zeros((64, 64)), scales)[0]

    assert products_in_loops(total, pt.ones(1000), pt.ones((8, 64))) == 1


@pytest.mark.parametrize("start", [0.0, -0.0, 3.0])
def test_a_running_sum_that_is_also_read(start):
    def totals(scan, xs):
        first = pt.full((40, 40), start)
        return scan(lambda c, x: (c + x.T @ x, c), first, xs), scan(lambda c, x: (c + x.T @ x, x), first, xs)

    xs = pt.asarray(rng.integers(-3, 4, (5, 3, 40)).astype("f"))
    pt.tree.map(np.testing.assert_array_equal, pt.function(lambda xs: totals(pt.scan, xs))(xs), totals(unrolled, xs))


def test_unused_carries_go_but_their_checks_stay():
    def last(table, places):
        return pt.scan(lambda c, i: ((c[0] + 1, pt.exp(c[1]) + table[i]), c[1]), (pt.zeros(()),) * 2, places)[0][0]

    table = pt.ones(3)
    assert "exp" not in str(Compiled(pt.function(last).lower(table, pt.arange(3)).graph, threads=1).program)
    assert pt.function(last)(table, pt.arange(3)) == 3
    with pytest.raises(pt.errors.OutOfRange):
        pt.function(last)(table, pt.arange(4))


BODIES = {
    "apart": (True, lambda xp, a, b, x: (a + x, b * 0.5)),
    "swapped": (True, lambda xp, a, b, x: (b + x, a)),
    "within rows": (True, lambda xp, a, b, x: (a[:, ::-1] + x, b - xp.max(a, axis=1, keepdims=True))),
    "across rows": (False, lambda xp, a, b, x: (a[::-1] + x, b + a)),
    "shifted": (False, lambda xp, a, b, x: (xp.roll(b, 1, axis=0) + x, a)),
    "down columns": (False, lambda xp, a, b, x: (a + x, b - xp.max(a, axis=0))),
    "one row for all": (False, lambda xp, a, b, x: (a + x, b - a[3])),
}


@pytest.mark.parametrize("body", BODIES)
def test_tiles_make_many_trips_only_if_rows_keep_apart(body):
    is_apart, update = BODIES[body]
    a, b, *xs = rng.integers(-3, 4, (9, 1501, 37)).astype(np.float32)

    def run(a, b, xs):
        return pt.scan(lambda c, x: (new := update(pt, *c, x), new[1] + c[0]), (a, b), xs)

    (loop,) = loops(run, a, b, np.stack(xs))
    assert any(kernel.trips for kernel in loop.blocks[0]) == is_apart
    last, ys = pt.function(run)(a, b, np.stack(xs))
    for x, y in zip(xs, ys, strict=True):
        old, (a, b) = a, update(np, a, b, x)
        np.testing.assert_array_equal(y, b + old)
    np.testing.assert_array_equal(pt.stack(last), [a, b])


@pytest.mark.parametrize("size", [0, 5, 100_001])
def test_more_trips_than_one_pass_makes(size):
    count = pt.function(
        lambda x: pt.scan(lambda c, _: ((c[1] + 1, c[0]), None), (x, -x), None, length=30_001)[0],
        signature=[pt.Spec(("n",), pt.int32)],
    )
    x = np.arange(size, dtype=np.int32)
    np.testing.assert_array_equal(pt.stack(count(x)), [15_001 - x, x + 15_000])


def test_ctrl_c_stops_tiles_that_make_many_trips():
    source = """
        import _thread, threading, plait as pt
        forever = pt.function(lambda x: pt.scan(lambda c, _: (c + 1, None), x, None, length=10**12)[0])
        threading.Timer(1, _thread.interrupt_main).start()
        try:
            forever(pt.zeros(100_000))
        except KeyboardInterrupt:
            print("stopped")
    """
    assert python(source).strip() == "stopped"


def test_a_scan_that_only_checks_a_product():
    @pt.function
    def checked(xs, w):
        pt.scan(lambda _, x: (None, pt.check(pt.sum(x @ w) > 0, "not positive")), None, xs)
        return xs

    xs, w = pt.ones((5, 2, 32)), pt.ones((32, 32))
    assert checked(xs, w).shape == xs.shape
    with pytest.raises(pt.errors.InvalidArgument, match="not positive"):
        checked(-xs, w)
