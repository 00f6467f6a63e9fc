"""Variables change all together or not at all, and never under an earlier read."""

import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import plait as pt
from plait.base.errors import InvalidArgument, OutOfRange

both_ways = pytest.mark.parametrize("run", [lambda fn: fn, pt.function], ids=["eager", "compiled"])


def address(variable):
    return variable.numpy().ctypes.data


@pytest.fixture
def eager_switching():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def in_threads(*jobs):
    """Threads that deadlock are left behind, and fail the test."""
    errors = []

    def guarded(job):
        try:
            job()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded, args=(job,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
        assert not thread.is_alive()
    assert errors == []


@both_ways
@pytest.mark.parametrize("size", [4, 20_000])
def test_an_earlier_read_never_changes(run, size):
    v = pt.Variable(pt.zeros(size))

    def mark():
        v[1] = v[1] + 1

    readers = [pt.Variable.read, pt.Variable.numpy, pt.asarray, pt.Variable, lambda v: v[1:], lambda v: v.numpy()[1:]]
    readers += [pt.stop_gradient, run(lambda v: v.read()), run(lambda v: v.reshape(2, -1)), lambda v: v * 1]
    for update in map(run, [lambda: v.assign_add(1), lambda: v.assign(v * 2), mark]):
        for read in readers:
            update()
            earlier = read(v)
            expected = np.array(earlier)
            update()
            assert np.array_equal(earlier, expected)


@both_ways
def test_what_was_assigned_never_changes(run):
    x, array = pt.asarray(np.zeros(3, np.float32)), np.zeros(3, np.float32)
    v, w = pt.Variable(x), pt.Variable(x)
    bump, share = run(lambda: v.__setitem__(0, v[0] + 1)), run(lambda: w.assign(v))
    for source in (x, pt.asarray(array, copy=False), w):
        v.assign(source)
        bump()
        assert (v.tolist(), source.tolist()) == ([1, 0, 0], [0, 0, 0])
    share()
    bump()
    assert (v.tolist(), w.tolist()) == ([2, 0, 0], [1, 0, 0])


def test_a_returned_new_value_never_changes():
    v = pt.Variable(pt.zeros(3))
    g = pt.function(lambda: v.assign_add(1) or v.read())
    assert [x.tolist() for x in [g(), g(), g()]] == [[1] * 3, [2] * 3, [3] * 3]


@pytest.mark.parametrize("size", [4, 20_000])
def test_memory_is_reused_when_nothing_else_sees_it(size):
    v, position, gapped = pt.Variable(pt.zeros((2, size))), pt.asarray(1), pt.ones(2 * size)[::2]
    start = address(v)

    def write():
        v[:, position] = 7

    for update in (write, pt.function(write), pt.function(lambda: v.assign(v * 2 + gapped))):
        for _ in range(3):
            update()
            assert address(v) == start
    assert v[0, :3].tolist() == [7, 63, 7]


def test_a_call_that_raises_changes_no_variable():
    a, b, x = pt.Variable(pt.zeros(20_000)), pt.Variable(0), pt.zeros(2)

    def step(x, ok, index):
        a.assign_add(1)
        x += 1
        pt.check(ok, "why")
        b.assign_add(1)
        a[index]  # unused, but still checked
        return pt.sum(a)

    g = pt.function(step)
    for calls in range(2):
        for run in (g, lambda *args: pt.grad(lambda t: t * g(x, *args[1:]))(1.0)):
            for ok, index, error in [
                (False, 0, InvalidArgument),
                (True, 20_000, OutOfRange),
                (False, -(10**6), ValueError),
            ]:
                with pytest.raises(error):
                    run(x, pt.asarray(ok), pt.asarray(index))
                assert (set(a.tolist()), b.item(), x.tolist()) == ({calls}, calls, [calls] * 2)
        g(x, pt.asarray(True), pt.asarray(0))


def test_a_users_exception_is_not_taken_for_results():
    class Failure(Exception):
        results = (np.ones(1, np.float32),)

    def fail():
        raise Failure

    v = pt.Variable([0.0])
    with pytest.raises(Failure):
        pt.function(lambda: v.assign(pt.callback(fail, pt.Spec((1,), pt.float32))))()
    assert v.tolist() == [0]


def test_a_check_of_the_new_value_undoes_it():
    v = pt.Variable(pt.zeros(100))
    g = pt.function(lambda: v.assign_add(1) or pt.check(v < 3, "too large"))
    g(), g()
    with pytest.raises(InvalidArgument, match="too large"):
        g()
    assert set(v.tolist()) == {2}


@both_ways
def test_assignments_run_in_order(run):
    v = pt.Variable(1)

    def step():
        before = v.read()
        v.assign_add(2)
        local = pt.Variable(v * 3)
        local.assign_add(1)
        v.assign(local)
        return before, v + 0

    g = run(step)
    assert [x.item() for x in (*g(), *g())] == [1, 10, 10, 37]


@both_ways
def test_eight_threads_lose_no_update(run, eager_switching):
    v = pt.Variable(0)
    add = run(lambda: v.assign_add(1))
    in_threads(*[lambda: [add() for _ in range(1000)]] * 8)
    assert v.item() == 8000


def test_the_general_path_loses_no_update(eager_switching):
    v = pt.Variable(0)
    add = pt.function(lambda: v.assign_add(1))

    def job():
        with pt.debug.nans():  # which sees each call, so that none takes the short cut
            for _ in range(100):
                add()

    in_threads(*[job] * 4)
    assert v.item() == 400


def test_opposite_orders_never_deadlock_and_readers_see_whole_values(eager_switching):
    a, b = pt.Variable(pt.zeros(50_000)), pt.Variable(pt.zeros(50_000))
    forward = pt.function(lambda: (a.assign_add(1), b.assign_add(1)))
    backward = pt.function(lambda: (b.assign_add(1), a.assign_add(1)))
    spread = pt.function(lambda: pt.max(a) - pt.min(a))

    def read():
        assert np.ptp(b.numpy()) == 0 and spread().item() == 0

    jobs = [forward, backward, read, lambda: a.assign_add(0 * b), lambda: b.assign_add(0 * a)]
    in_threads(*[lambda job=job: [job() for _ in range(200)] for job in jobs])
    assert set(a.tolist()) == set(b.tolist()) == {400}


def test_threads_that_share_a_function_get_their_own_results():
    g = pt.function(lambda x: pt.sum(pt.cumulative_sum(x @ x, axis=0), axis=1)[-1])
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: g(pt.asarray(np.full((128, 128), n % 4, np.float32))).item(), range(200))
    assert list(results) == [128**3 * (n % 4) ** 2 for n in range(200)]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="there is no timer signal")
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "gapped"])
def test_an_interrupt_leaves_all_updates_or_none(step):
    variables, one = (
        [pt.Variable(pt.zeros(size)) for size in [3000, 1] * 20],
        pt.asarray(np.ones(4, np.float32))[::step],
    )
    g = pt.function(lambda one: [v.assign_add(pt.max(one)) for v in variables])
    g(one)
    gc.collect()  # Python drops an interrupt that comes while it finalizes garbage
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-6, 2e-4, 500):
            shared = variables[0].read()  # so that this one is not updated in place, while the others are
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(20_000):
                    g(one)
                pytest.fail("the interrupt was lost")
            assert len({v.numpy()[-1] for v in variables}) == 1 and shared[0] <= variables[0][0]
    finally:
        signal.signal(signal.SIGALRM, usual)
    in_threads(lambda: g(one))  # no lock was left held
