import socket
import time

import numpy as np
import pytest
from cluster.workers import PATIENCE, in_thread
from processes import python

from plait.cluster.keys import Key
from plait.cluster.net import messages as m
from plait.cluster.net import spinning
from plait.cluster.net.channel import Channel
from plait.cluster.net.tls import Tls


@pytest.mark.parametrize("piece", [7, 5000, 100_000])
def test_tls_frames_survive_being_cut_anywhere(key, piece):
    """The test carries the bytes between two sockets, a piece at a time."""
    (first, near), (far, second), key = socket.socketpair(), socket.socketpair(), Key(key)
    with first, near, far, second:
        for each in (near, far):
            each.setblocking(False)
        first.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14)
        deadline = time.monotonic() + PATIENCE

        def carry():
            assert time.monotonic() < deadline
            for source, target in ((near, far), (far, near)):
                try:
                    data = source.recv(piece)
                except BlockingIOError:
                    continue
                target.sendall(data)

        sessions = Tls(first, key.client), Tls(second, key.server)
        shakes = [in_thread(session.shake_hands, deadline) for session in sessions]
        while not all(shake.done() for shake in shakes):
            carry()
        sender, receiver = Channel(first, sessions[0]), Channel(second, sessions[1])
        arrays = [np.arange(size) for size in (3, 600, 2048, 12 * piece, 1)]
        for array in arrays:
            sender.beat()
            sender.post([m.Put(0, array)])
        for array in arrays:
            while (batch := receiver.receive()) is None:
                sender.push()
                carry()
            np.testing.assert_array_equal(batch[0].array, array, strict=True)


@pytest.mark.parametrize("over_tls", [False, True])
def test_heartbeats_go_on_after_they_have_filled_the_socket(key, over_tls):
    """As they do when a client reads nothing during a long op."""
    (first, second), key, sessions = socket.socketpair(), Key(key), (None, None)
    with first, second:
        first.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 12)
        if over_tls:
            sessions = Tls(first, key.client), Tls(second, key.server)
            for shake in [in_thread(session.shake_hands, time.monotonic() + PATIENCE) for session in sessions]:
                shake.result(PATIENCE)
        sender, receiver = Channel(first, sessions[0]), Channel(second, sessions[1])
        for _ in range(2):
            before = receiver.received_bytes
            for _ in range(5000):
                sender.beat()
            assert receiver.receive() is None
            assert 0 < receiver.received_bytes - before < 4 * 5000
        sender.post([m.Free([7])])
        assert sender.push()
        assert receiver.receive() == [m.Free([7])]


def test_a_handshake_that_trickles_ends_at_its_deadline(key):
    record = iter(b"\x16\x03\x01\x40\x00" + bytes(1 << 14))

    class Trickle(socket.socket):
        def recv_into(self, place):
            time.sleep(0.0005)
            place[0] = next(record)
            return 1

    first, second = socket.socketpair()
    with first, Trickle(fileno=second.detach()) as slow, pytest.raises(TimeoutError):
        Tls(slow, Key(key).server).shake_hands(time.monotonic() + 0.05)


def test_a_worker_starts_without_the_libraries_that_are_slow_to_load():
    loaded = python("import sys, plait.cluster.worker.process; print(*sys.modules)").split()
    assert "plait.cluster.net.frames" in loaded
    assert not {"ml_dtypes", "llvmlite", "cryptography", "fsspec"}.intersection(loaded)


class Clock:
    def __init__(self, monkeypatch, yielded):
        self.now, self.yielded = 1000.0, yielded
        monkeypatch.setattr(spinning, "monotonic", lambda: self.now)
        monkeypatch.setattr(spinning.os, "sched_yield", lambda: setattr(self, "now", self.now + self.yielded))

    def waits(self, spinner, gap, count):
        """The share of the time that spinning took, and how many of the waits it ended."""
        started, spun, found = self.now, 0, 0
        for _ in range(count):
            before = self.now
            found += spinner.finds(lambda _, due=before + gap: self.now >= due)
            spun += self.now - before
            self.now = max(self.now, before + gap) + 1e-4
        return spun / (self.now - started), found


@pytest.mark.parametrize(("yielded", "gap"), [(1e-6, 1e-3), (3e-3, 3e-5)], ids=["slow answers", "a busy machine"])
def test_spinning_that_does_not_pay_all_but_stops_and_comes_back(monkeypatch, yielded, gap):
    clock, spinner = Clock(monkeypatch, yielded), spinning.Spinner()
    assert clock.waits(spinner, gap, 50_000)[0] < 1.2 * spinning.WASTED_SHARE
    clock.now, clock.yielded = clock.now + 1, 1e-6
    assert clock.waits(spinner, 3e-5, 100)[1] == 100
