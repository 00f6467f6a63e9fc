"""Each ends its own connection, and no other."""

import socket
from contextlib import closing, suppress

import msgspec
import numpy as np
import pytest
from cluster.workers import PATIENCE, eventually
from processes import python

import plait as pt
from plait.cluster.keys import Key
from plait.cluster.net import frames, transport
from plait.cluster.net import messages as m
from plait.cluster.net.link import Link
from plait.cluster.net.transport import Address
from plait.cluster.worker import server
from plait.formats import graph_encoding


def frame(*messages):
    header = msgspec.msgpack.encode(messages)
    return frames.LENGTH.pack(len(header)) + header


HELLO = frame(m.Hello(0, "CPU:0", "bad", 0.3))
BAD = {
    "oversized": (frames.LENGTH.pack((1 << 20) + 1), "header may have"),
    "garbled": (frames.LENGTH.pack(4) + b"\xc1\xff\x00\x01", "not valid"),
    "deep": (frames.LENGTH.pack(100_000) + b"\x91" * 100_000, "not valid"),
    "cut header": (frame(m.Free([1]))[:-1], "middle of a request"),
    "cut body": (frame(m.Put(1, ("uint8", [9000], 9000))) + bytes(100), "middle of a request"),
    "short array": (frame(m.Put(1, ("float32", [1000], b"1234"))), "do not suit"),
    "negative size": (frame(m.Put(1, ("uint8", [-2, -2], b"1234"))), "whole numbers"),
    "huge array": (frame(m.Put(1, ("uint8", [1 << 50], 1 << 50))), "do not fit"),
    "object dtype": (frame(m.Put(1, ("object", [1], bytes(8)))), "needs a dtype"),
    "too few strings": (frame(m.Put(1, ("string", [2], msgspec.msgpack.encode([b"abcdef"])))), "1 strings"),
    "second hello": (HELLO, "out of place"),
    "reply": (frame(m.Reply(0)), "out of place"),
    "never reads": (
        frame(m.Put(1, ("uint8", [4000], bytes(4000))), *[m.Fetch(n, 1, 0) for n in range(9000)]),
        "not read",
    ),
}


@pytest.fixture(scope="module")
def bystander(served, key):
    with pt.cluster.connect({"bystander": [served.address]}, key) as cluster:
        yield pt.asarray(41, device=cluster.cpus[0])


def tls_socket(worker, key):
    address = Address.parse(worker.address)
    return Key(key).client.wrap_socket(socket.create_connection((address.host, address.port), PATIENCE))


@pytest.mark.parametrize("name", BAD)
def test_a_client_that_breaks_the_protocol_is_dropped(served, key, bystander, name):
    (data, reason), before = BAD[name], len(served.events("dropped"))
    with tls_socket(served, key) as client:
        client.sendall(transport.GREETING + HELLO + data)
        assert reason in eventually(lambda: served.events("dropped")[before:])[0]["reason"]
    assert (bystander + 1).item() == 42


def test_a_client_without_tls_gets_nothing(served, bystander):
    address, before, answer = Address.parse(served.address), len(served.events("refused")), b""
    with socket.create_connection((address.host, address.port), PATIENCE) as client, suppress(ConnectionResetError):
        client.sendall(transport.GREETING + HELLO)
        answer = client.recv(1000)
    assert b"PLAIT" not in answer
    eventually(lambda: served.events("refused")[before:])
    assert (bystander + 1).item() == 42


def test_a_call_that_does_not_fit_its_graph_is_an_error_and_never_runs(served, key):
    rows = pt.Spec(("n", 3), pt.float32)
    graph = (
        pt.function(lambda x, y: x[2:] + y[2:], signature=[rows, rows]).lower(pt.ones((4, 3)), pt.ones((4, 3))).graph
    )
    code = frames.as_array(graph_encoding.encode(graph))
    arrays = [
        np.ones((4, 3), np.float32),
        np.ones((9, 3), np.float32),
        np.ones((4, 3), np.int8),
        np.ones(3, np.float32),
    ]
    with closing(Link("w", served.address, Key(key), PATIENCE, "CPU:0")) as link:
        link.outbox += [m.Put(id, array) for id, array in enumerate(arrays)]
        link.outbox += [
            m.Define(10, code, True, []),
            m.Define(11, code, True, [(0, 0)]),
            m.Define(12, code[:-5], True, []),
        ]
        for program, inputs, outputs in [
            *[(10, inputs, [20]) for inputs in ([0, 1], [0, 2], [0, 3], [0], [0, 99], [0, 10])],
            *[(program, [0, 0], [20]) for program in (11, 12, 13, 0)],
            (10, [0, 0], [20, 21]),
        ]:
            link.outbox.append(m.Call(program, inputs, outputs))
            with pytest.raises(pt.errors.InvalidArgument):
                link.ask(m.Fetch(0, 20, 0))
        with suppress(pt.errors.InvalidArgument):
            link.ask(m.Sync(0, [], None))
        link.outbox.append(m.Call(10, [0, 0], [20]))
        assert link.ask(m.Fetch(0, 20, 0)).arrays[0].tolist() == [[2, 2, 2]] * 2


def test_a_worker_takes_only_so_many_connections(trio):
    address, links = trio["worker"][2], []
    try:
        with pytest.raises(pt.errors.ResourceExhausted, match="256 connections"):
            for _ in range(server.MAX_CONNECTIONS + 1):
                links.append(Link("w", address, None, PATIENCE))
        assert len(links) > server.MAX_CONNECTIONS - 20
        links[0].ask(m.Status(0))
    finally:
        for link in links:
            link.close()


def test_mutated_frames_are_served_or_refused_under_a_memory_cap():
    served, refused = map(int, python("from cluster import fuzzing; fuzzing.main(1500)", PLAIT_THREADS=1).split())
    assert served > 100 and refused > 100
