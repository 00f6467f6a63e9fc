"""A worker as a whole process: that of `plait worker`, or a child of `pt.cluster.local`."""

import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from plait.cluster.keys import Key, Location
from plait.cluster.net import transport
from plait.cluster.net.transport import Address
from plait.cluster.worker import logs
from plait.cluster.worker.server import Worker

LOOPBACK = "127.0.0.1"


def run(listen: str, key_file: Location | None, metrics_port: int | None) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    address, key = Address.parse(listen), None if key_file is None else Key(key_file)
    if metrics_port is not None:
        from plait.cluster.worker import metrics

        guard = metrics.required_key(key)
    with transport.listen(address) as listener:
        worker = Worker(listener, key)
        logs.to_stderr(logging.INFO)
        if metrics_port is not None:
            worker.meter, host = metrics.Meter(worker), LOOPBACK if address.port is None else address.host
            logs.log("metrics", address=metrics.Server(Address(host, metrics_port), worker.meter, guard).address)
        _serve_until_signal(worker)


def _serve_until_signal(worker: Worker) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(worker, "is_stopping", True))
    worker.serve()


def run_as_child() -> None:
    """Serve on an inherited socket until standard input closes, as it does however the parent ends."""
    descriptor, folder, *key_file = sys.argv[1:]
    worker = Worker(socket.socket(fileno=int(descriptor)), Key(*key_file) if key_file else None)
    logs.to_stderr(logging.ERROR)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or a terminal could stop it for logging from the background

    def follow_parent() -> None:
        os.read(0, 1)
        worker.is_stopping = True
        for path in key_file:
            with suppress(OSError):
                os.unlink(path)

    threading.Thread(target=follow_parent, daemon=True).start()
    _serve_until_signal(worker)
    with suppress(OSError):  # only the last to leave finds it empty
        os.rmdir(folder)
    os._exit(0)
