import sys
import threading
import time

import numpy as np
import pytest
from processes import python

import plait as pt
from plait.base.errors import Cancelled, InvalidArgument, NotFound, OutOfRange
from plait.core.executor import MAX_QUEUED


def test_an_op_returns_before_it_has_run(queued, gate, m):
    (m @ m).numpy()
    seen = []
    gate.hold()
    y = pt.callback(lambda x: seen.append(x) or x, m, m @ m).to_device("CPU:1")
    assert (y.shape, y.dtype, y.device.index, y.nbytes, seen) == ((2, 2), pt.float32, 1, 16, [])
    assert queued.cache_stats()["pending_transfers"] == 1
    threading.Timer(0.01, gate.set).start()
    assert y.tolist() == [[7, 10], [15, 22]] and queued.cache_stats()["pending_transfers"] == 0


def test_async_results_equal_sync_ones():
    def run(executor):
        with pt.Context(executor=executor):
            pt.random.seed(1)
            w, x = pt.Variable(pt.random.normal((5, 5))), pt.random.normal((7, 5))

            def step():
                loss, grad = pt.value_and_grad(lambda w: pt.mean(pt.exp(pt.sin(x @ w))))(w)
                w.assign_sub(grad * pt.random.uniform(()))
                w[0, 1] = loss
                return loss

            results = [each() for each in [step, pt.function(step)] * 3]
            return [y.numpy().tobytes() for y in [*results, w, np.from_dlpack(x + 1) + pt.zeros(())]]

    assert run("async") == run("sync")


def test_ops_run_in_order_on_the_values_that_they_were_given(queued, gate):
    x, v, order = pt.asarray([1, 2]), pt.Variable([1, 2]), []
    gate.hold()
    doubled, read = x * 2, v * 2
    x[0] = v[0] = 9
    for n in range(20):
        pt.callback(order.append, None, n)
    gate.set()
    assert [y.tolist() for y in (doubled, read, x, v)] == [[2, 4], [2, 4], [9, 2], [9, 2]]
    queued.wait()
    assert order == list(range(20))


def test_an_executor_serves_one_thread_and_takes_anothers_results(gate, on_threads, m):
    with pt.Executor("async") as outer:
        gate.hold()
        y = m + 1
        assert on_threads(lambda _: (m * 2).tolist(), 1) == [[[2, 4], [6, 8]]]
        with pt.Executor("async") as inner:
            z = y * 2
            gate.set()
            inner.wait()
        with pt.Executor("sync"), pytest.raises(InvalidArgument, match="now"):
            pt.check(pt.all(z + y < 0), "now")
        outer.wait()
    assert z.tolist() == [[4, 6], [8, 10]]
    with pytest.raises(InvalidArgument, match="lazy"):
        pt.Executor("lazy")


def test_a_bad_call_raises_at_once_and_leaves_no_error(ctx, m):
    calls = [
        (InvalidArgument, lambda: m @ pt.ones(3)),
        (InvalidArgument, lambda: m & m),
        (InvalidArgument, lambda: pt.sum(m, axis=5)),
        (InvalidArgument, lambda: pt.execute("transpose", [m], {"axes": (0, 0)})),
        (InvalidArgument, lambda: pt.Variable(m).assign(pt.ones(3))),
        (NotFound, lambda: m.to_device("CPU:9")),
    ]
    for kind, call in calls:
        with pytest.raises(kind):
            call()
        assert (m + m).tolist() == [[2, 4], [6, 8]]


FAILURES = {
    "check": (InvalidArgument, lambda x: pt.check(x[0] < 0, "why")),
    "index": (OutOfRange, lambda x: x[x + 5]),
    "library": (InvalidArgument, lambda x: pt.linalg.cholesky(-pt.eye(2) * x)),
    "compiled": (OutOfRange, pt.function(lambda x: x[x + 5])),
}


@pytest.mark.parametrize(("kind", "fail"), FAILURES.values(), ids=FAILURES)
def test_a_late_failure_poisons_what_is_behind_it(queued, gate, kind, fail):
    x, v = pt.asarray([1, 2]), pt.Variable([1, 2])
    bump = pt.function(lambda: v.assign_add(100))
    earlier = x + 1
    v.assign_add(1)
    gate.hold()
    result = fail(x)
    later, ran = x + 1, []
    v.assign(x * 0)
    v.assign([7, 7])
    v[0] = 8
    bump()
    pt.callback(ran.append, None, x)
    gate.set()
    line = getattr(fail, "__wrapped__", fail).__code__.co_firstlineno
    with pytest.raises(kind, match=f"^{__file__}:{line}: ") as first:
        (later if result is None else result).numpy()
    text = str(first.value)
    for again in (later.numpy, lambda: x + 1, lambda: v.assign(x), bump, queued.wait):
        with pytest.raises(kind) as caught:
            again()
        assert str(caught.value) == text
    assert "<no value>" in repr(later) and "int64" in repr(later)
    with pt.Executor("async"):
        assert (x * 3).tolist() == [3, 6]
    queued.clear_error()
    for again in (later.numpy, lambda: later + 1):
        with pytest.raises(kind):
            again()
    assert (earlier.tolist(), v.tolist(), (x + 2).tolist(), ran) == ([2, 3], [2, 3], [3, 4], [])


@pytest.mark.parametrize("owner", [lambda: pt.Executor("async"), lambda: pt.Context(executor="async")])
def test_an_error_that_nobody_has_seen_is_raised_on_leaving(owner):
    with pytest.raises(InvalidArgument, match="why"), owner():
        pt.check(pt.asarray(False), "why")
    with owner() as entered, pytest.raises(InvalidArgument, match="why"):
        pt.check(pt.asarray(False), "why")
        entered.wait()
    with pytest.raises(KeyError), owner():
        pt.check(pt.asarray(False), "why")
        raise KeyError


def test_a_fast_producer_waits(queued, gate):
    x, issued, counts = pt.asarray(0), [0], []

    def watch():
        while issued[0] < MAX_QUEUED - 1:
            time.sleep(0.001)
        time.sleep(0.05)
        counts.append(issued[0])
        gate.set()

    gate.hold()
    threading.Thread(target=watch).start()
    for issued[0] in range(3 * MAX_QUEUED):
        x = x + 1
    assert (counts, int(x)) == ([MAX_QUEUED - 1], 3 * MAX_QUEUED)


def test_a_sync_call_waits_for_a_queued_assignment(gate):
    v = pt.Variable(1)
    bump = pt.function(lambda: v.assign_add(10))
    bump()
    with pt.Executor("async"):
        gate.hold()
        v.assign(v * 2)
        threading.Timer(0.01, gate.set).start()
        with pt.Executor("sync"):
            bump()
    assert int(v) == 32


def test_a_queued_op_that_waits_for_a_later_one_raises(queued, gate):
    v = pt.Variable(1)
    gate.hold()
    pt.callback(lambda: v.numpy(), None)
    v.assign(2)
    gate.set()
    with pytest.raises(pt.errors.FailedPrecondition, match="behind"):
        queued.wait()


def test_cancelling_queued_ops(queued, gate, m):
    v = pt.Variable(1)
    gate.hold()
    with pt.Cancellation() as cancellation:
        doomed = m + m
        v.assign(5)
    spared = m * 2
    assert not cancellation.cancelled
    for _ in range(2):
        cancellation.cancel()
    with pytest.raises(Cancelled):  # the executor is still blocked
        doomed.numpy()
    gate.set()
    queued.wait()
    assert (cancellation.cancelled, spared.tolist(), int(v)) == (True, [[2, 4], [6, 8]], 1)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_no_assignment_in_a_cancelled_block(mode):
    with pt.Context(executor=mode):
        v, ready = pt.Variable([1, 2]), pt.asarray([3, 4])
        for change in (v.assign, v.assign_add, lambda new: v.__setitem__(..., new)):
            with pytest.raises(Cancelled), pt.Cancellation() as cancellation:
                cancellation.cancel()
                change(ready)
        assert v.tolist() == [1, 2]


def endless(x):
    return pt.while_loop(lambda s: s < 9, lambda s: (s + 1) % 5, x)


@pytest.mark.parametrize("run", [endless, pt.function(endless)], ids=["eager", "compiled"])
def test_cancelling_a_loop(ctx, run):
    assert int(run(pt.asarray(9))) == 9
    with pytest.raises(Cancelled), pt.Cancellation() as outer, pt.Cancellation():
        threading.Timer(0.05, outer.cancel).start()
        run(pt.asarray(0)).numpy()
    with outer, pytest.raises(Cancelled):
        run(pt.asarray(9))
    assert int(run(pt.asarray(9))) == 9


def test_cancelling_a_collective(both):
    g = pt.function(lambda x: pt.all_reduce(endless(x)))
    assert both.unpack(g(both.pack([9, 9])))[0] == 18
    with pytest.raises(Cancelled), pt.Cancellation() as cancellation:
        threading.Timer(0.05, cancellation.cancel).start()
        both.unpack(g(both.pack([9, 0])))
    assert both.unpack(g(both.pack([9, 10])))[1] == 19


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
def test_fork_and_ctrl_c():
    printed = python("""
        import os, signal, threading, plait as pt
        endless = pt.function(lambda x: pt.while_loop(lambda s: s < 9, lambda s: (s + 1) % 5, x))
        with pt.Context(cpus=2, executor="async"):
            both = pt.ParallelDevice(["CPU:0", "CPU:1"])
            total = lambda: int(both.unpack(pt.all_reduce(both.device_ids() + 1))[0])
            total()
            if not (child := os.fork()):
                os._exit(total())
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), total())
        for executor, start in [("async", lambda: pt.asarray(0)), ("sync", lambda: both.pack([9, 0]))]:
            try:
                with pt.Context(cpus=2, executor=executor):
                    both = pt.ParallelDevice(["CPU:0", "CPU:1"])
                    endless(start() + 9).payload
                    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                    endless(start()).payload
            except KeyboardInterrupt:
                for thread in threading.enumerate()[1:]:
                    thread.join(20)
                print(threading.active_count())
    """)
    assert printed == "3 3\n1\n1\n"
