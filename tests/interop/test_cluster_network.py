"""Workers on hosts of their own, joined by a bridge inside the test's namespace, with TLS."""

import signal
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from cluster.isolation import isolated
from cluster.workers import PATIENCE, Worker, after, in_thread, spin

import plait as pt
from plait import errors

SILENCE = 3


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


def make_hosts(count):
    ip("link add name hub type bridge", "addr add 10.77.0.100/24 dev hub", "link set hub up")
    for n in range(count):
        ip(f"netns add host{n}", f"link add cable{n} type veth peer name eth netns host{n}")
        ip(f"-n host{n} addr add 10.77.0.{n + 1}/24 dev eth", f"-n host{n} link set eth up")
        ip(f"link set cable{n} master hub up")


def fails(error, fn, *args):
    """Within the deadline, give or take a busy machine."""
    with pytest.raises(error, match="task:2"):
        in_thread(fn, *args).result(5 * SILENCE)


@isolated
def test_kill_stop_restart_and_partition(tmp_path):
    make_hosts(3)
    pt.cluster.keygen(key := tmp_path / "cluster.pem")
    addresses = [f"10.77.0.{n + 1}:7000" for n in range(3)]
    with ExitStack() as stack:

        def start(n):
            return stack.enter_context(Worker(addresses[n], key, prefix=["ip", "netns", "exec", f"host{n}"]))

        *_, victim = [start(n) for n in range(3)]
        cluster = stack.enter_context(
            pt.cluster.connect({"w": addresses}, key, timeout=PATIENCE, silence_timeout=SILENCE)
        )
        first, second, third = cluster.cpus
        everyone, others = pt.ParallelDevice(cluster.cpus), pt.ParallelDevice([first, second])
        kept = pt.asarray(np.arange(1 << 20), device=first)
        endless = pt.function(lambda x: pt.all_reduce(spin(x), "sum"))

        def total(group):
            parts = group.pack([kept.to_device(member) for member in group.members])
            sums = group.unpack(pt.all_reduce(parts, "sum"))
            np.testing.assert_array_equal(sums[-1], len(sums) * np.arange(1 << 20))

        def carries_on(error):
            total(others)
            states = list(cluster.states().values())
            assert states[:2] == ["ready"] * 2 and isinstance(states[2], error)

        def heals():
            lost = third.stream
            cluster.update({"w": addresses}, timeout=PATIENCE)
            assert third.stream is not lost
            total(everyone)
            endless(everyone.pack([-1.0] * 3))
            return everyone.pack([-1.0, -1.0, 1.0])

        total(everyone)
        old = pt.asarray(1.0, device=third)
        with after(0.3, victim.process.kill):
            fails(errors.Unavailable, endless, everyone.pack([-1.0, -1.0, 1.0]))
        carries_on(errors.Unavailable)
        victim = start(2)
        parts = heals()
        fails(errors.Unavailable, old.numpy)

        with after(0.3, victim.process.send_signal, signal.SIGSTOP):
            fails(errors.DeadlineExceeded, endless, parts)
        carries_on(errors.DeadlineExceeded)
        victim.process.send_signal(signal.SIGCONT)
        parts = heals()

        with after(0.3, ip, "link set cable2 nomaster"):
            fails(errors.DeadlineExceeded, endless, parts)
        carries_on(errors.DeadlineExceeded)
        with pytest.raises(errors.Unavailable, match="task:2"):
            cluster.update({"w": addresses}, timeout=0.5)
        ip("link set cable2 master hub")
        heals()

        ip(*[f"link set cable{n} type bridge_slave isolated on" for n in (0, 2)])  # the client still reaches both
        fails((errors.DeadlineExceeded, errors.Unavailable), pt.asarray(1, device=third).to_device(first).numpy)
        with pytest.raises((errors.DeadlineExceeded, errors.Unavailable), match=r"task:[02]"):
            in_thread(pt.all_reduce, everyone.device_ids(), "sum").result(5 * SILENCE)
        total(others)
        assert set(cluster.states().values()) == {"ready"}
        ip("link set cable2 type bridge_slave isolated off")
        total(everyone)
