import os
import signal
from concurrent import futures
from functools import reduce
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
from cluster.workers import PATIENCE, after, in_thread, spin

import plait as pt
from plait.cluster.net import link
from plait.cluster.net.channel import Channel
from plait.cluster.net.messages import Call, Failure
from plait.cluster.remote import together


def everything(parts):
    floats = [part for part in parts if part.dtype.kind == "float"]
    small = parts[-1]
    plain = pt.all_reduce(parts[:3], "sum"), pt.all_reduce([small[0], parts[0][::-1], parts[0][:9000]], "mean")
    others = [pt.all_reduce(small, "max"), pt.all_gather(small), pt.broadcast_from(parts[0], 1)]
    gradient = pt.grad(lambda x: pt.sum(pt.all_gather(x) ** 2) + pt.sum(pt.broadcast_from(x, 1)))(small)
    return pt.all_reduce(parts, "sum"), pt.all_reduce(floats, "mean"), plain, others, gradient


@pytest.mark.parametrize("members", [2, 3])
def test_every_member_gets_the_bits_that_local_members_do(trio, members):
    random = np.random.default_rng(0)
    kinds = [((140_001,), np.float32), ((2,), np.int32), ((0, 3), np.float32), ((7, 5), np.float16), ((3,), np.float32)]
    parts = [[(100 * random.normal(size=shape)).astype(dtype) for _ in range(members)] for shape, dtype in kinds]
    with pt.Context(cpus=members), pt.cluster.connect(trio) as cluster:
        found = []
        for devices in (cluster.cpus, pt.devices()):
            group = pt.ParallelDevice(devices[:members])
            results = pt.function(everything)([group.pack(each) for each in parts])
            found.append([part.numpy() for leaf in pt.tree.leaves(results) for part in group.unpack(leaf)])
    for remote, local in zip(*found, strict=True):
        np.testing.assert_array_equal(remote, local, strict=True)
    np.testing.assert_array_equal(found[0][0], sum(parts[0]))


@pytest.mark.parametrize("members", [2, 3])
@pytest.mark.parametrize("sizes", [[1 << 15], [1 << 18], [1_000_003], [1, 0, 70_001, 17, 300_000, 5], [1500] * 90])
def test_large_sums_on_one_machine_are_those_of_numpy(cluster, members, sizes):
    random, group = np.random.default_rng(1), pt.ParallelDevice(cluster.cpus[:members])
    for op, dtypes in [("sum", ["float32", "int8", "float64"]), ("mean", ["float32", "float64"])] * 2:
        parts = [random.integers(-99, 99, (members, size)).astype(dtype) for size, dtype in zip(sizes, cycle(dtypes))]
        parts[0] /= 7
        parts[0][:, 0] = 3e38  # NumPy must not warn of the overflow
        totals = pt.all_reduce([group.pack(list(part))[::-1] for part in parts], op)
        pt.broadcast_from(totals, 1)  # frames pass through the same shared memory
        for total, part in zip(totals, parts, strict=True):
            with np.errstate(over="ignore"):
                expected = reduce(np.add, part)[::-1]
            for found in group.unpack(total):
                np.testing.assert_array_equal(found, expected / members if op == "mean" else expected, strict=True)


def test_a_step_is_one_frame_to_each_worker_and_no_tensor_passes_the_client(cluster, monkeypatch):
    group = pt.ParallelDevice(cluster.cpus)
    v = group.replicate(pt.Variable(np.ones(1 << 18, np.float32)))
    step = pt.function(lambda: v.assign(pt.all_reduce(pt.all_reduce(v, "sum") + 1, "mean")))
    step(), step()
    frames, post = [], Channel.post
    monkeypatch.setattr(Channel, "post", lambda self, batch: (frames.append(batch), post(self, batch)))
    channels = [device.stream.link.channel for device in cluster.cpus]
    before = sum(each.sent_bytes + each.received_bytes for each in channels)
    step()
    kinds = [{type(message).__name__ for message in batch} - {"Free"} for batch in frames]
    assert list(filter(None, kinds)) == [{"Call", "Sync"}] * 3
    assert sum(each.sent_bytes + each.received_bytes for each in channels) - before < 2000
    assert group.unpack(v)[2].numpy().min() == 40


@pytest.mark.parametrize("members", [2, 3])
def test_one_members_failure_is_the_error_and_changes_no_variable(cluster, members):
    group = pt.ParallelDevice(cluster.cpus[:members])
    v = group.replicate(pt.Variable(0.0))

    @pt.function
    def step(x):
        pt.check(x != 1, "one")
        v.assign_add(pt.all_reduce(x, "sum"))
        pt.check(x != 2, "two")

    for bad, name in [(1.0, "one"), (2.0, "two"), (1.0, "one")]:
        with pytest.raises(pt.errors.InvalidArgument, match=f"on {cluster.cpus[1]}: {name}"):
            step(group.pack([5.0, bad, 5.0][:members]))
        step(group.pack([10.0] * members))
    pt.context().wait()
    assert [part.item() for part in group.unpack(v)] == [30 * members] * members


@pytest.mark.parametrize("members", [2, 3])
def test_members_in_different_collectives_are_refused(cluster, members):
    group = pt.ParallelDevice(cluster.cpus[:members])

    def total(shape):
        return lambda x: pt.sum(pt.all_reduce(pt.broadcast_to(x, shape), "sum"))

    step = pt.function(lambda x: pt.cond(x > 0, total((4, 1 << 14)), total((1 << 14, 4)), x))
    with pytest.raises(pt.errors.InvalidArgument, match="alike"):
        step(group.pack([1, -1, 1][:members]))
    assert group.unpack(step(group.pack([1] * members)))[0].item() == members << 16


def test_a_collective_in_a_loop_and_a_repeated_member(cluster):
    doubling = pt.function(lambda x: pt.while_loop(lambda x: x < 50, lambda x: pt.all_reduce(x, "sum"), x))
    for members in (cluster.cpus[:2], cluster.cpus[:1] * 2):
        group = pt.ParallelDevice(members)
        assert [part.item() for part in group.unpack(doubling(group.pack([1, 2])))] == [96, 96]


def test_threads_collectives_do_not_cross(cluster):
    groups = pt.ParallelDevice(cluster.cpus), pt.ParallelDevice(cluster.cpus[::-1])

    def work(n, group):
        return {group.unpack(pt.all_reduce(group.pack([n] * 3), "sum"))[1].item() for _ in range(10)}

    results = [in_thread(work, n, groups[n % 2]) for n in range(4)]
    assert [result.result(PATIENCE) for result in results] == [{0}, {3}, {6}, {9}]


def test_a_move_cannot_come_between_the_members_of_a_collective(cluster, monkeypatch):
    """The first would hold its offer behind the collective, and the second the collective behind its wait for that."""
    first, second, _ = cluster.cpus
    group, x, moves, queue = pt.ParallelDevice([first, second]), pt.asarray(5, device=first), [], second.stream.queue
    parts = group.pack([1, 2])

    def queue_after_a_move(request, **options):
        if type(request) is Call and not moves:
            moves.append(in_thread(x.to_device, second))
            futures.wait(moves, 0.2)
        queue(request, **options)

    monkeypatch.setattr(second.stream, "queue", queue_after_a_move)
    assert group.unpack(in_thread(pt.all_reduce, parts).result(PATIENCE))[1].item() == 3
    assert moves[0].result(PATIENCE).item() == 5


def test_a_member_that_is_busy_before_its_first_collective_is_not_silent(trio):
    with pt.cluster.connect(trio) as cluster:  # loading LLVM can silence a busy machine
        spin(-pt.ones(1, device=cluster.cpus[0])).numpy()
    with pt.cluster.connect(trio, silence_timeout=1.5) as cluster:
        group = pt.ParallelDevice(cluster.cpus[:2])
        parts = group.pack([1, 2])
        with pt.Cancellation() as holding_up:
            spin(pt.ones(1, device=cluster.cpus[0]))
        with after(2.5, holding_up.cancel):
            assert group.unpack(pt.all_reduce(parts, "sum"))[1].item() == 3


@pytest.mark.parametrize("size", [1, 1 << 19])
def test_cancelling_releases_every_member(cluster, size):
    group = pt.ParallelDevice(cluster.cpus[:2])
    step = pt.function(lambda x: pt.all_reduce(pt.broadcast_to(spin(x), size), "sum")[-1])
    step(group.pack([-1.0, -1.0]))
    with pytest.raises(pt.errors.Cancelled), pt.Cancellation() as c, after(0.1, c.cancel):
        step(group.pack([-1.0, 1.0]))
    assert group.unpack(step(group.pack([-1.0, -2.0])))[0].item() == -3


@pytest.mark.parametrize(
    ("fault", "error"), [(signal.SIGKILL, pt.errors.Unavailable), (signal.SIGSTOP, pt.errors.DeadlineExceeded)]
)
def test_a_member_that_is_lost_in_the_middle_of_a_large_sum_is_named(fault, error):
    with pt.cluster.local(workers=2, silence_timeout=3) as cluster:
        group = pt.ParallelDevice(cluster.cpus)
        x = group.replicate(np.ones(1 << 22, np.float32))
        pt.all_reduce(x)
        with pytest.raises(error, match="task:1"), after(0.05, os.kill, cluster.pids[1], fault):
            while True:
                pt.all_reduce(x)
        assert group.unpack(x)[0].numpy().min() == 1


def test_the_reply_of_one_member_does_not_put_off_the_deadline_of_a_silent_one(monkeypatch):
    """On a clock of the test's own. One member answers after 14 s, and the other may be silent for 15."""
    now = [0]

    class Member:
        name, address, silence, failure = "a member", "nowhere", 15, None

        def __init__(self, answers_at):
            self.link, self.channel, self.heard, self.waiters = self, self, 0, []
            self.answers_at, self.slot = answers_at, []

        def turn(self, listens=True):
            if now[0] == self.answers_at:
                self.heard, self.slot[:] = now[0], [SimpleNamespace(failure=None)]

        def close(self, error):
            self.failure = Failure.of(error)

    for module in (link, together):
        monkeypatch.setattr(module, "monotonic", lambda: now[0])
    monkeypatch.setattr(link.channel, "wait", lambda *arguments: now.append(now.pop() + 1))
    (error,) = together._outcomes({member: member.slot for member in (Member(14), Member(None))}, {})
    assert isinstance(error, pt.errors.DeadlineExceeded) and now == [16]
