import gc
import os
import signal
from concurrent import futures
from contextlib import suppress

import numpy as np
import pytest
from cluster.workers import PATIENCE, after, eventually, in_thread, spin

import plait as pt
from plait.base import dtypes
from plait.cluster.net import frames, ring
from plait.cluster.net.messages import Define
from plait.cluster.remote import stream
from plait.core.op import Op

pytestmark = pytest.mark.filterwarnings("ignore:checked has been traced")  # each test has devices of its own

M = np.float32([[1, 2], [3, 4]])


@pt.function
def checked(x):
    pt.check(pt.all(x > 0), "not positive")
    return x * 2


def test_devices_join_the_context_and_results_stay_there(cluster, remote):
    names = [f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in range(3)]
    assert list(map(str, cluster.cpus)) == names
    assert [device for device in pt.devices() if device.name.job == "worker"] == cluster.devices
    with pt.device("/job:worker/task:0"):
        product = pt.asarray(M) @ pt.asarray(M)
    assert (product.device, (product + pt.asarray(M)).device) == (remote, remote)
    np.testing.assert_array_equal(product, M @ M, strict=True)
    cluster.close()
    assert remote not in pt.devices()
    assert "<no value>" in repr(product)
    with pytest.raises(pt.errors.Unavailable, match="closed"):
        product.numpy()


@pytest.mark.parametrize("over_tls", [False, True])
def test_every_dtype_and_size_travels_with_its_bits(trio, served, key, over_tls):
    random = np.random.default_rng(0)
    arrays = [np.array([b"p\0q\0", b"", b"\xff" * 100_000], object), np.array(b"a\0", object), np.empty((0, 2), object)]
    for dtype in [dtype for dtype in dtypes.BY_NAME.values() if dtype is not dtypes.string]:
        for shape in [(), (0, 3), (2, 1, 3, 2), (5000,)]:
            count = int(np.prod(shape)) * dtype.itemsize
            data = random.integers(0, 2 if dtype is dtypes.bool_ else 256, count, np.uint8)
            arrays.append(data.view(dtype.dtype).reshape(shape))
    whole = ring.SLOTS * ring.SLOT_BYTES
    sizes = [4096, 4097, ring.LEAST_BYTES - 1, ring.LEAST_BYTES, ring.SLOT_BYTES, ring.SLOT_BYTES + 1, 2 * whole + 3]
    arrays += [random.integers(0, 256, size, np.uint8) for size in sizes]
    with pt.cluster.connect({"w": [served.address] * 2} if over_tls else trio, key) as cluster:
        sent = [pt.asarray(array).to_device(cluster.cpus[0]).to_device(cluster.cpus[1]) for array in arrays]
        for tensor, array in zip(sent, arrays, strict=True):
            back = tensor.numpy()
            assert (back.shape, back.dtype) == (array.shape, array.dtype)
            assert back.tolist() == array.tolist() if array.dtype == object else back.tobytes() == array.tobytes()
        np.testing.assert_array_equal(pt.asarray(M).T.to_device(cluster.cpus[0]).T[::-1], M[::-1])


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_later_change_to_the_source_does_not_reach_the_worker(remote, size):
    source, local = np.ones(size, np.float32), pt.ones(size)
    first, second = pt.asarray(source, device=remote), local.to_device(remote)
    source[:], local[0] = 7, 7
    assert first.numpy().max() == second.numpy().max() == 1


def test_inputs_move_from_worker_to_worker_once(cluster):
    first, second, _ = cluster.cpus
    size = 1 << 18
    theirs = pt.full(size, 2.0, device=second) + 1
    before, heard = first.usage().received_bytes, second.stream.link.channel.received_bytes
    sent = second.usage().sent_bytes
    with pt.device(first):
        total = pt.sum(theirs * pt.asarray(2.0, device="CPU:0") + theirs)
    assert total.item() == 9 * size
    pt.context().wait()
    assert pt.context().cache_stats()["pending_transfers"] == 0
    assert 4 * size < second.usage().sent_bytes - sent < 5 * size
    assert first.usage().received_bytes - before < size > second.stream.link.channel.received_bytes - heard


def test_a_moved_copy_is_not_reused_after_its_source_is_overwritten(cluster):
    first, second, _ = cluster.cpus
    v = pt.Variable(M, device=first)
    double = pt.function(lambda: v.assign(v * 2))
    copies = []
    for _ in range(3):
        copies.append(v.read().to_device(second))
        double()
    v[0, 0] = 5
    np.testing.assert_array_equal([*copies, v.read().to_device(second)], [M, 2 * M, 4 * M, [[5, 16], [24, 32]]])


def test_a_cancelled_move_is_tried_again(cluster):
    first, second, _ = cluster.cpus
    x = pt.ones(1, device=first)
    with pt.Cancellation() as holding_up:
        spin(x)
    with pytest.raises(pt.errors.Cancelled), pt.Cancellation() as c, after(0.1, c.cancel):
        x.to_device(second).numpy()
    second.wait()
    holding_up.cancel()
    assert x.to_device(second).item() == 1


def test_ctrl_c_just_after_a_move_is_queued_leaves_nobody_waiting(cluster, monkeypatch):
    first, second, _ = cluster.cpus
    x, queue = pt.ones(1, device=first), second.stream.queue

    def queue_and_interrupt(request, **options):
        queue(request, **options)
        signal.raise_signal(signal.SIGINT)

    with pt.Cancellation() as holding_up:  # so that the target comes to the move late
        spin(pt.ones(1, device=second))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(second.stream, "queue", queue_and_interrupt)
        x.to_device(second)
    gc.collect()
    first.usage()  # by now it has freed what nothing holds
    holding_up.cancel()
    assert in_thread(lambda: x.to_device(second).item()).result(PATIENCE) == 1


def test_a_function_is_sent_once_and_serves_every_batch_size(remote):
    f = pt.function(lambda x: pt.sum(x[1:] * 2, axis=0), signature=[pt.Spec(("batch", 2), pt.float32)])
    f(pt.asarray(M, device=remote)).numpy()
    programs = remote.usage().programs
    for rows in (1, 3, 7):
        np.testing.assert_array_equal(f(pt.asarray(np.ones((rows, 2), np.float32), device=remote)), [2 * rows - 2] * 2)
    assert remote.usage().programs <= programs


def test_a_function_spans_workers_and_a_failure_in_one_part_changes_nothing(cluster):
    first, second, _ = cluster.cpus
    count = pt.Variable(0, device=second)

    @pt.function
    def f(x):
        count.assign_add(1)
        with pt.device(first):
            y = checked(x)
        with pt.device(second):
            return y + 1

    np.testing.assert_array_equal(f(pt.asarray(M)), 2 * M + 1)
    with pytest.raises(pt.errors.InvalidArgument, match="not positive"):
        f(pt.asarray(-M)).numpy()
    pt.context().wait()
    assert (f(pt.asarray(M)).device, count.item()) == (second, 2)


def test_packed_variables_alias_those_of_three_tasks(cluster):
    parts = [pt.Variable(float(n), device=device) for n, device in enumerate(cluster.cpus, 1)]
    group = pt.ParallelDevice(cluster.cpus)
    packed = group.pack(parts)
    total = pt.function(lambda: sum(group.unpack(packed)))
    assert total().item() == 6
    parts[1].assign(10.0)
    assert total().item() == 14


def test_an_error_keeps_its_class_and_names_the_line_and_device(remote):
    x = pt.asarray(M, device=remote)
    bad = pt.take(x, pt.asarray([5]), axis=0) + 1
    for _ in range(2):
        with pytest.raises(pt.errors.OutOfRange, match=rf"test_remote_device.py:\d+: take.* on {remote}: the index 5"):
            bad.numpy()
    checked(-x)
    with pytest.raises(pt.errors.InvalidArgument, match=rf"test_remote_device.py:\d+: check.* on {remote}: not pos"):
        pt.context().wait()
    checked(-x)
    pt.context().clear_error()
    np.testing.assert_array_equal(checked(x), 2 * M)


def test_an_unseen_error_comes_at_the_next_read_or_at_the_close(cluster, remote):
    x = pt.asarray(M, device=remote)
    checked(-x)
    assert in_thread(x.tolist).result(PATIENCE) == M.tolist()  # it is no other thread's business
    with pytest.raises(pt.errors.InvalidArgument, match="not positive"):
        x.numpy()
    checked(-x)
    with pytest.raises(pt.errors.InvalidArgument, match="not positive"):
        cluster.close()


def test_a_failed_call_or_assignment_leaves_the_variable(remote):
    v, x = pt.Variable(M, device=remote), pt.asarray(M, device=remote)
    step = pt.function(lambda x: v.assign_add(checked(x)))
    step(x)
    earlier = v.read()
    for fail in (lambda: step(-x), lambda: v.assign(checked(-x)), lambda: v.__setitem__(pt.asarray(9), 0.0)):
        for _ in range(2):
            with pytest.raises((pt.errors.InvalidArgument, pt.errors.OutOfRange)):
                fail()
                remote.wait()
    step(x), step(x)
    np.testing.assert_array_equal([earlier, v], [3 * M, 7 * M])


def assign(x, key, new):
    x[key] = new


def assign_from(x, key, new):
    x[0] = pt.sum(x[key])


@pytest.mark.parametrize("write", [assign, assign_from])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("place", ["beside", "here", "elsewhere", "parallel"])
def test_a_bad_index_is_raised_at_the_assignment_and_changes_nothing(cluster, write, is_compiled, is_shared, place):
    group, write = pt.ParallelDevice(cluster.cpus[:2]), pt.function(write) if is_compiled else write
    x = pt.asarray([5, 6, 7], device=group if place == "parallel" else cluster.cpus[0])
    indices = pt.asarray([0, 3], device={"here": "CPU:0", "elsewhere": cluster.cpus[1]}.get(place, x.device))
    alias = x.to_device(x.device) if is_shared else None

    def contents(x):
        return (group.unpack(x)[1] if place == "parallel" else x).tolist()

    for key in (indices, (None, indices)):
        with pytest.raises(pt.errors.OutOfRange, match=r"test_remote_device.py:\d+: .*the index 3"):
            write(x, key, 9)
        assert contents(x) == [5, 6, 7]
    write(x, indices % 2, 11)
    assert contents(x)[0] == 11
    assert alias is None or contents(alias) == [5, 6, 7]
    pt.context().wait()


@pytest.mark.parametrize("executor", ["sync", "async"])
@pytest.mark.parametrize("has_variable", [False, True])
@pytest.mark.parametrize("place", ["CPU:0", "remote", "parallel"])
def test_a_function_that_fails_leaves_the_tensor_that_it_adds_to(cluster, executor, has_variable, place):
    group = pt.ParallelDevice(cluster.cpus[:2])
    device = {"remote": cluster.cpus[0], "parallel": group}.get(place, place)
    x, y, calls = pt.asarray(M, device=device), pt.asarray(M, device=device), pt.Variable(0, device=device)

    @pt.function
    def accumulate(x, y):
        x += y
        if has_variable:
            calls.assign_add(1)
        pt.check(pt.all(y > 0), "not positive")

    for count in (1, 2):
        with pytest.raises(pt.errors.InvalidArgument, match="not positive"), pt.Executor(executor):
            accumulate(x, -y)
        with pt.Executor(executor):
            accumulate(x, y)
        found = [(group.unpack(each)[1] if place == "parallel" else each).tolist() for each in (x, calls)]
        assert found == [((count + 1) * M).tolist(), count * has_variable]
    pt.context().wait()


def test_a_function_that_raises_an_earlier_error_changes_nothing(remote):
    x, v = pt.asarray(M, device=remote), pt.Variable(M, device=remote)

    @pt.function
    def accumulate(x):
        x += 1
        v.assign_add(1)

    checked(-x)
    with pytest.raises(pt.errors.InvalidArgument, match="not positive"):
        accumulate(x)
    np.testing.assert_array_equal([x, v], [M, M])


def test_an_assignment_that_raises_an_earlier_error_changes_nothing(remote):
    v, x = pt.Variable(M, device=remote), pt.asarray(M, device=remote)
    for target in (v, x):
        checked(-x)
        with pytest.raises(pt.errors.InvalidArgument, match="not positive"):
            target[0] = pt.zeros(2, device=remote)
        np.testing.assert_array_equal(target, M)


@pytest.mark.parametrize("hidden_by", ["another thread", "a move"])
def test_a_variable_never_takes_a_failed_value(cluster, remote, hidden_by):
    v, w, x = pt.Variable(M, device=remote), pt.Variable(M, device=remote), pt.asarray(M, device=remote)
    bad = checked(-x)
    if hidden_by == "a move":
        with suppress(pt.errors.InvalidArgument):
            bad.to_device(cluster.cpus[1]).numpy()
    in_thread(w.assign, x).result(PATIENCE)
    with pytest.raises(pt.errors.InvalidArgument, match="not positive"):
        v.assign(bad)
    np.testing.assert_array_equal(v, M)


def test_assignments_stop_waiting_once_failed_values_are_gone(remote):
    v, x = pt.Variable(M, device=remote), pt.asarray(M, device=remote)
    with suppress(pt.errors.InvalidArgument):
        checked(-x).numpy()
    v.assign(x + 1)
    gc.collect()
    v.numpy()
    heard = remote.stream.link.channel.received_bytes
    v.assign(x + 1)
    assert remote.stream.link.channel.received_bytes == heard


def test_clearing_forgets_every_threads_error(remote):
    x = pt.asarray(M, device=remote)
    in_thread(checked, -x).result(PATIENCE)
    checked(-x)
    pt.context().clear_error()
    pt.context().wait()
    np.testing.assert_array_equal(x, M)


def test_rules_passes_seeds_and_exports_work_there(remote):
    x, seen = pt.asarray(1.0, device=remote), []
    doubled = pt.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, x), lambda x, cotangent: (7 * cotangent,))
    handle = pt.register_pass(lambda graph: seen.append(graph) or graph, device_type="CPU")
    try:
        slope = pt.function(pt.grad(doubled))
        assert [slope(x).item(), slope(x).item(), len(seen)] == [7, 7, 1]
    finally:
        handle.remove()
    draws = []
    for device in ("CPU:0", remote):
        pt.random.seed(1)
        with pt.device(device):
            draws.append(pt.random.uniform((5,)).tolist())
    assert draws[0] == draws[1]
    assert np.from_dlpack(x, device="cpu") == 1
    with pytest.raises(BufferError):
        np.from_dlpack(x, copy=False)


def test_a_tensor_too_large_to_fetch_costs_no_connection(remote, monkeypatch):
    x = pt.ones(1 << 16, device=remote)
    monkeypatch.setattr(frames, "MEMORY_BYTES", 1 << 16)
    with pytest.raises(pt.errors.ResourceExhausted, match="this machine's memory"):
        x.numpy()
    assert pt.sum(x).item() == 1 << 16


def test_memory_that_runs_out_on_the_worker_is_an_error_there(remote):
    with pytest.raises(pt.errors.ResourceExhausted):
        pt.exp(pt.broadcast_to(pt.arange(2.0, device=remote), (1 << 44, 2)))[0].numpy()
    with pytest.raises(pt.errors.ResourceExhausted, match="memory of"):
        pt.broadcast_to(pt.asarray(1.0), (1 << 45,)).to_device(remote)
    assert pt.asarray(2, device=remote).item() == 2


def test_dropping_a_tensor_or_leaving_frees_it(remote, other):
    size, watcher = 1 << 20, other.cpus[0]
    gc.collect()
    before = watcher.usage().live_bytes
    dropped, kept = pt.ones(size, device=remote), pt.ones(size, device=remote)
    eventually(lambda: watcher.usage().live_bytes - before > 7 * size)  # sent with no read or wait
    del dropped
    eventually(lambda: 3 * size < watcher.usage().live_bytes - before < 5 * size)
    remote.stream.link.close()
    eventually(lambda: watcher.usage().live_bytes - before < size)
    assert kept.shape == (size,)


def test_closing_stops_what_is_in_flight(cluster, remote, other, monkeypatch):
    monkeypatch.setattr("plait.cluster.cluster._CLOSING_SECONDS", 0.1)
    spin(pt.ones(1, device=remote)) + 1
    per_client = len(cluster.devices) // 3
    cluster.close()
    eventually(lambda: other.cpus[0].usage().clients == 2 * per_client)  # that of the fixture `trio` is the other


def test_a_fast_producer_waits_and_cancelling_frees_it(remote):
    x, issued = pt.ones(1, device=remote), 0
    spin(-x).numpy()
    with pt.Cancellation() as cancellation:
        endless = spin(x)

    def produce():
        nonlocal issued
        y = x
        for issued in range(3000):  # noqa: B007
            y = y + 1
        return y.item()

    result = in_thread(produce)
    eventually(lambda: remote.stream.link.waiters)
    assert issued <= stream.MAX_IN_FLIGHT + stream.BATCH
    cancellation.cancel()
    assert result.result(PATIENCE) == 3001
    with pytest.raises(pt.errors.Cancelled):
        endless.numpy()


def test_cancelling_or_ctrl_c_stops_a_wait_and_its_loop(remote):
    x = pt.ones(1, device=remote)
    spin(-x).numpy()
    with pytest.raises(pt.errors.Cancelled), pt.Cancellation() as c, after(0.1, c.cancel):
        spin(x).numpy()
    endless = spin(x)
    with pytest.raises(KeyboardInterrupt), after(0.1, os.kill, os.getpid(), signal.SIGINT):
        endless.numpy()
    assert (x + 1).item() == 2


def test_ctrl_c_inside_a_transfer_loses_no_tensor(remote):
    big = pt.asarray(np.arange(1 << 21), device=remote)
    for delay in (0.002, 0.005, 0.009):
        with pytest.raises(KeyboardInterrupt), after(delay, os.kill, os.getpid(), signal.SIGINT):
            for _ in range(5000):
                pt.asarray(big.numpy(), device=remote)
    np.testing.assert_array_equal(big, np.arange(1 << 21))


def test_threads_share_a_device(remote):
    v = pt.Variable(0, device=remote)

    def work(n):
        for step in range(50):
            v.assign_add(1)
            assert (pt.asarray(n, device=remote) * step).item() == n * step

    for result in [in_thread(work, n) for n in range(4)]:
        result.result(PATIENCE)
    assert v.item() == 200


def test_threads_that_first_call_a_program_together_define_it_once(remote, monkeypatch):
    """A second definition would free the first, which the other thread is about to call."""
    x, queue, definitions, rivals = pt.asarray(M, device=remote), remote.stream.queue, [], []

    def queue_after_a_rival(request, **options):
        if type(request) is Define:
            definitions.append(request)
            if not rivals:
                rivals.append(None)
                rivals.append(in_thread(program, [x._value]))
                futures.wait(rivals[1:], 0.2)
        queue(request, **options)

    program = remote.program(pt.function(lambda x: -x).lower(pt.asarray(M)).graph)
    monkeypatch.setattr(remote.stream, "queue", queue_after_a_rival)
    results = *program([x._value]), *rivals[1].result(PATIENCE)
    np.testing.assert_array_equal(list(map(remote.to_numpy, results)), [-M, -M])
    assert len(definitions) == 1


def test_an_async_executor_gives_the_same_results(remote):
    v = pt.Variable(M, device=remote)
    with pt.Executor("async"):
        v.assign_add(checked(v.read()))
        np.testing.assert_array_equal(v, 3 * M)


def test_python_never_travels(remote):
    double = Op("my_double", lambda x: x, lambda x: 2 * x)
    x = pt.asarray(M, device=remote)
    with pytest.raises(pt.errors.Unimplemented, match="my_double"):
        double(x._value)
    with pytest.raises(pt.errors.Unimplemented, match="callback"):
        pt.function(lambda x: pt.callback(np.negative, pt.Spec(x.shape, x.dtype), x))(x)


def test_clients_share_named_variables_and_nothing_else(trio, other):
    with pt.cluster.connect(trio) as maker:
        mine = pt.Variable(M, device=maker.cpus[0], shared_name="w")
        private = pt.asarray(M, device=maker.cpus[0])
        with pytest.raises(pt.errors.AlreadyExists):
            pt.Variable(M, device=other.cpus[0], shared_name="w")
        mine[0] = 0
        private.numpy()
        handle = other.cpus[0].stream.new_handle()
        handle.id = private._value.payload.id + 1000
        with pytest.raises(pt.errors.InvalidArgument, match="this client has no"):
            other.cpus[0].stream.fetch(handle)
    theirs = pt.Variable.lookup("w", other.cpus[0])
    assert theirs.tolist() == [[0, 0], [3, 4]]
    with pytest.raises(pt.errors.NotFound):
        pt.Variable.lookup("w", other.cpus[1])
    other.cpus[0].unshare("w")
    with pytest.raises(pt.errors.FailedPrecondition, match="deleted"):
        theirs.numpy()


def test_updates_of_a_shared_variable_are_atomic_across_clients(remote, other):
    mine = pt.Variable(0, device=remote, shared_name="count")
    theirs = pt.Variable.lookup("count", other.cpus[0])
    compiled = pt.function(lambda: theirs.assign_add(1))

    def queued():
        with pt.Executor("async"):
            mine.assign_add(1)

    adders = [in_thread(lambda f=f: [f() for _ in range(20)]) for f in (lambda: mine.assign_add(1), compiled, queued)]
    for adder in adders:
        adder.result(PATIENCE)
    assert (mine.item(), theirs.item()) == (60, 60)
    remote.unshare("count")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_cannot_disturb_the_connection(remote):
    x = pt.asarray(M, device=remote)
    if not (child := os.fork()):
        try:
            x.numpy()
        except pt.errors.FailedPrecondition:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(x, M)
