"""Feeds a worker's session mutated frames, graphs and all, in a process that cannot have much memory."""

import logging
import random
import resource
import socket
from pathlib import Path

import numpy as np

import plait as pt
from plait.cluster.net import frames, transport
from plait.cluster.net import messages as m
from plait.cluster.net.channel import Channel
from plait.cluster.net.transport import Address
from plait.cluster.worker import logs
from plait.cluster.worker.connection import Connection
from plait.cluster.worker.server import Worker
from plait.cluster.worker.session import Session
from plait.formats import graph_encoding


def sound_frame():
    """It names no peer, and one changed byte cannot make it do so: the session dials nobody."""
    x = np.ones((2, 3), np.float32)
    graph = pt.function(lambda x: pt.sum(pt.concat([x[::-1], x.T.T]), axis=0)[1:]).lower(x).graph
    requests = [
        *[m.Put(id, array) for id, array in enumerate([x, np.array([b"a", b""], object), np.array([True, False])])],
        m.Define(3, frames.as_array(graph_encoding.encode(graph, folders=False)), False, []),
        m.Call(3, [0], [4], m.Origin("line", 1, 2)),
        *[m.Offer(5, 4), m.Share(0, "v", 4), m.Read(6, "v", (2,), "float32"), m.Write("v", 6), m.Unshare(0, "v")],
        *[m.Fetch(0, 4, 1), m.Fetch(0, 1, 1), m.Sync(0, [2], None), m.Free([0, 1])],
    ]
    ((header, _),) = frames.Encoder().frames(requests)
    return header


def main(rounds):
    data, chance, faults, counts = sound_frame(), random.Random(0), [], [0, 0]
    logs.logger.addFilter(faults.append)
    logs.logger.setLevel(logging.ERROR)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 29),) * 2)
    with transport.listen(Address("127.0.0.1", 0)) as listener:
        worker = Worker(listener, key=object())
        for _ in range(rounds):
            mutated = bytearray(data)
            for _ in range(chance.choice([1, 1, 2, 5])):
                at = chance.randrange(len(mutated))
                mutated[at] = chance.choice([chance.randrange(256), chance.randrange(8), mutated[at] ^ 1])
            ours, theirs = socket.socketpair()
            with ours:
                ours.sendall(mutated)
                ours.shutdown(socket.SHUT_WR)
                connection = Connection(channel := Channel(theirs))
                session = Session(worker, connection, pt.devices()[0], "fuzzed")
                connection.handlers = session.handlers
                try:
                    connection.serve()
                    counts[0] += 1
                except pt.errors.Error:
                    counts[1] += 1
                session.close()
                channel.close()
    assert not faults, faults[0].exc_info
    print(*counts)
