import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from cluster.workers import PATIENCE, Worker, after, eventually, in_thread, spin

import plait as pt
from plait import errors
from plait.cluster.net import messages, transport
from plait.cluster.net.link import Link
from plait.cluster.worker import server


@pytest.fixture
def closed_port():
    with socket.socket() as bound:  # and never listening
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        (["host:1"], "host:1"),
        ({}, "at least one"),
        ({"w": "host:1"}, "'w'"),
        ({"9a": ["host:1"]}, "9a"),
        ({"localhost": ["host:1"]}, "localhost"),
        ({"w": {-1: "host:1"}}, "-1"),
        *[({"w": ["[::1]:1", bad]}, "task 1 of the job 'w'") for bad in ("host", ":1", "h:99999", "::1:7", "unix:", 7)],
    ],
)
def test_a_bad_spec_names_its_entry(spec, named):
    with pytest.raises(errors.InvalidArgument, match=named):
        pt.cluster.connect(spec)


def test_update_adds_removes_and_replaces_tasks(trio):
    first, second, third = trio["worker"].values()
    with pt.cluster.connect({"w": [first, second]}) as cluster:
        kept, replaced = (pt.asarray(n, device=device) for n, device in enumerate(cluster.cpus))
        cluster.update({"w": [first, third], "ps": {4: second}})
        assert list(cluster.states()) == [
            "/job:w/replica:0/task:0",
            "/job:w/replica:0/task:1",
            "/job:ps/replica:0/task:4",
        ]
        removed = (kept + 1).to_device("/job:w/task:1").to_device("/job:ps")
        assert removed.item() == 1
        with pytest.raises(errors.Unavailable, match="lost"):
            replaced.numpy()
        cluster.update({"w": [first]})
        for use in (lambda: pt.device("/job:ps"), lambda: removed + 1, lambda: kept.to_device(removed.device)):
            with pytest.raises(errors.NotFound):
                use()
        assert kept.item() == 0
        with pytest.raises(errors.AlreadyExists, match="another job name"):
            pt.cluster.connect({"w": [second]})


def test_an_unreachable_task_fails_by_the_timeout_and_changes_nothing(trio, key, closed_port):
    first, second, _ = trio["worker"].values()
    with pytest.raises(errors.Unavailable, match=closed_port):
        pt.cluster.connect({"w": [first, closed_port]}, key, timeout=0.2)
    with pt.cluster.connect({"w": [first]}, key) as cluster, socket.create_server(("127.0.0.1", 0)) as mute:
        x = pt.asarray(1, device=cluster.cpus[0])
        with pytest.raises(errors.Unavailable, match="task:1"):
            cluster.update({"w": [second, f"127.0.0.1:{mute.getsockname()[1]}"]}, timeout=0.3)
        assert (x.item(), len(cluster.cpus)) == (1, 1)


def test_a_wrong_key_or_version_is_named(served, key, tmp_path, monkeypatch):
    pt.cluster.keygen(wrong := tmp_path / "wrong.pem")
    trusting = tmp_path / "trusting.pem"  # it accepts the worker, which must not accept it
    trusting.touch(0o600)
    trusting.write_text(wrong.read_text() + key.read_text().partition("-----END PRIVATE KEY-----\n")[2])
    for each in (wrong, trusting, None):
        with pytest.raises(errors.Unauthenticated):
            pt.cluster.connect({"w": [served.address]}, each)
    monkeypatch.setattr(transport, "GREETING", b"PLAIT\0\x63\x01")
    with pytest.raises(errors.FailedPrecondition, match=r"this Plait speaks 99\.1"):
        pt.cluster.connect({"w": [served.address]}, key)


def test_a_killed_worker_fails_its_ops_and_collectives_and_comes_back():
    with pt.cluster.local(workers=2) as cluster:
        first, second = cluster.cpus
        group, pids = pt.ParallelDevice(cluster.cpus), cluster.pids
        folder = Path(cluster.spec["worker"][0].removeprefix("unix:")).parent
        assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600, 0o600]
        step, scale = pt.function(lambda x: pt.all_reduce(spin(x), "sum")), pt.function(lambda x: x * 3)
        kept, lost, v = pt.asarray(1.0, device=first), pt.asarray(2.0, device=second), pt.Variable(3.0, device=second)
        assert (group.unpack(step(group.pack([-1.0, -1.0])))[0].item(), scale(lost + 1).item()) == (-2, 9)

        def draws():
            with pt.device(group):
                return {part.item() for part in group.unpack(pt.random.uniform(()))}

        assert len(draws()) == 2
        parts = group.pack([-1.0, 1.0])
        with pytest.raises(errors.Unavailable, match="task:1"), after(0.1, os.kill, pids[1], signal.SIGKILL):
            step(parts)
        assert (kept + 1).item() == 2
        states = list(cluster.states().values())
        assert states[0] == "ready" and isinstance(states[1], errors.Unavailable)

        cluster.recover()
        assert cluster.pids[0] == pids[0] and cluster.pids[1] != pids[1]
        for use in (lost.numpy, v.numpy, lambda: scale(lost), lambda: lost.to_device(first)):
            with pytest.raises(errors.Unavailable, match="lost"):
                use()
        assert scale(kept.to_device(second) + 1).item() == 6
        assert group.unpack(step(group.pack([-1.0, -2.0])))[1].item() == -3
        assert len(draws()) == 2
        pids += cluster.pids
    assert not folder.exists()
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_recovery_leaves_a_worker_that_is_merely_full():
    with pt.cluster.local(workers=1) as cluster, ExitStack() as links:
        x, pids = pt.asarray(1, device=cluster.cpus[0]), cluster.pids
        (task,) = cluster._tasks.values()
        waiting = in_thread(cluster.store.get, "late")  # so that asking after the worker needs a new connection
        eventually(lambda: not task._idle)
        with pytest.raises(errors.ResourceExhausted):
            for _ in range(server.MAX_CONNECTIONS):
                last = links.enter_context(closing(Link("w", task.address, None, PATIENCE)))
        cluster.recover()
        assert (cluster.pids, x.item()) == (pids, 1)
        last.ask(messages.Set(0, "late", np.zeros(1, np.uint8), False))
        assert waiting.result(PATIENCE) == b"\0"


def test_a_move_from_a_dead_worker_raises_once(trio, tmp_path):
    sound = trio["worker"][0]
    with Worker(f"unix:{tmp_path}/w") as worker, pt.cluster.connect({"w": [sound, worker.address]}) as cluster:
        kept, lost = (pt.asarray(1, device=device) for device in cluster.cpus)
        lost.numpy()
        worker.process.kill()
        worker.process.wait()
        with pytest.raises(errors.Unavailable, match="task:1"):
            lost.to_device(kept.device).numpy()
        assert kept.item() == 1


def test_a_stopped_worker_is_given_up_but_a_busy_one_is_not(trio, key, tmp_path):
    address, sound = f"unix:{tmp_path}/w", trio["worker"][0]
    with Worker(address) as worker:
        with pt.cluster.connect({"w": [worker.address]}) as cluster:  # loading LLVM can silence a busy machine
            spin(-pt.ones(1, device=cluster.cpus[0])).numpy()
        with pt.cluster.connect({"w": [sound, address]}, silence_timeout=1.5) as cluster:
            first, second = cluster.cpus
            x = pt.ones(1, device=second)
            endless = spin(x)
            moved = endless.to_device(first)
            waits = [in_thread(endless.numpy), in_thread(moved.numpy)]
            with pytest.raises(TimeoutError):
                waits[0].result(2)
            assert not any(wait.done() for wait in waits)
            worker.process.send_signal(signal.SIGSTOP)
            for wait in waits:
                with pytest.raises(errors.DeadlineExceeded, match=r"task:1.* silent"):
                    wait.result(PATIENCE)
            assert pt.asarray(2, device=first).item() == 2

            worker.process.kill()
            worker.process.wait()
            with Worker(address):  # on the socket that the other left behind
                cluster.update(cluster.spec, timeout=PATIENCE)
                assert (pt.ones(1, device=second) + 1).item() == 2


def test_local_workers_end_with_a_killed_parent():
    program = "import plait as pt, sys; c = pt.cluster.local(1, tls=True); print(*c.pids, flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        folder = Path(f"/proc/{int(parent.stdout.readline())}/cmdline").read_text().split("\0")[-3]
        assert os.listdir(folder) == ["cluster.pem"]
        parent.kill()
        assert in_thread(parent.stdout.read).result(PATIENCE) == b""  # the worker held the pipe too
    eventually(lambda: not os.path.exists(folder))


def test_ctrl_c_at_a_terminal_spares_local_workers():
    program = """
import os, signal, time, plait as pt
x = pt.asarray(7, device=pt.cluster.local(1).cpus[0])
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.3)  # a worker would have stopped by now
    print(x.item())
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, process_group=0, timeout=PATIENCE)
    assert ended.stdout == b"7\n"


def test_a_cluster_closes_with_its_context_and_leaves_no_file_or_thread(trio):
    files, threads = set(os.listdir("/proc/self/fd")), set(threading.enumerate())
    with pt.Context():
        cluster = pt.cluster.connect(trio)
        x = pt.asarray(np.ones(1 << 16), device=cluster.cpus[0])
        assert x.numpy().min() == 1
    eventually(lambda: set(os.listdir("/proc/self/fd")) <= files and set(threading.enumerate()) <= threads)
    with pytest.raises(errors.FailedPrecondition, match="closed"):
        cluster.store.get("a")
