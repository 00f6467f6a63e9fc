"""Each ends its own connection, and no other."""

import resource
import socket
from contextlib import closing, suppress
from pathlib import Path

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
from plait.cluster.worker import group, server
from plait.core.op_graphs import OpGraphs
from plait.formats import graph_encoding
from plait.primitives.collectives import collective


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


def test_a_garbled_tls_record_ends_its_connection(served, key, bystander):
    with tls_socket(served, key) as client:
        client.sendall(transport.GREETING + HELLO)
        assert client.recv(len(transport.GREETING)) == transport.GREETING
        assert client.recv(1000)  # the welcome
        socket.socket.sendall(client, b"\x17\x03\x03\x00\x20" + bytes(32))
        with suppress(OSError):
            assert not client.recv(1000)
        eventually(
            lambda: [
                event for event in served.events("left") if event["client"].endswith(f":{client.getsockname()[1]}")
            ]
        )
    assert (bystander + 1).item() == 42


def test_a_header_alone_takes_no_memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    count, before = 1 << 25, resident()
    arrays = [("string", [count], 3 * count), ("float64", [count], 8 * count)]
    started = frames.Decoder().start(msgspec.msgpack.encode([m.Put(1, array) for array in arrays]))
    assert sum(map(len, started[1])) == 11 * count
    assert resident() - before < count


@pytest.mark.parametrize("kind", ["sum", "broadcast"])
@pytest.mark.parametrize("sent", [[], [np.ones(1, np.float32)], [np.ones(8, np.int8)], [np.ones(8, np.float32)] * 2])
def test_a_members_parts_are_held_to_their_types(served, key, kind, sent):
    x, root = np.ones(8, np.float32), int(kind == "broadcast")
    graph = OpGraphs(pt.devices()[0], 1).get(
        collective, [pt.Spec(x.shape, x.dtype)], {"kind": kind, "size": 2, "root": root}
    )
    label, *_ = group._described(kind, root, pt.Spec(x.shape, x.dtype))
    with closing(Link("w", served.address, Key(key), PATIENCE, "CPU:0")) as link:
        peer = m.Peer("w", served.address, link.welcome.secret)
        with closing(Link("member", served.address, Key(key), PATIENCE)) as member:
            for message in (m.Attach(peer.secret, b"k", 1), m.Parts(label, [x]), m.Parts(label, sent)):
                member.channel.post([message])
            assert member.channel.push()
            code = frames.as_array(graph_encoding.encode(graph))
            link.outbox += [m.Put(1, x), m.Define(2, code, False, []), m.Join(3, b"k", 0, [peer, peer])]
            link.outbox.append(m.Call(2, [1], [4], None, 3))
            assert link.ask(m.Fetch(0, 4, 0)).arrays[0].tolist() == [2 - root] * 8
            link.outbox.append(m.Call(2, [1], [5], None, 3))
            with pytest.raises(pt.errors.InvalidArgument, match="alike"):
                link.ask(m.Fetch(0, 5, 0))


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
