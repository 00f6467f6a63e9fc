"""Real `plait worker` processes, and what tests of them share."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import plait as pt

PATIENCE = 60
"""Far longer than anything should take, so that a hang fails and a busy machine does not."""


class Worker:
    def __init__(self, listen, key=None, *options, prefix=(), env=None):
        arguments = ["worker", "--listen", listen, *(["--key", key] if key else []), *options]
        command = [*prefix, sys.executable, "-m", "plait.cli", *map(str, arguments)]
        self.process, self.log = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env), []
        self._reader = threading.Thread(target=lambda: self.log.extend(iter(self.process.stderr.readline, "")))
        self._reader.start()

    def events(self, name):
        return [event for line in list(self.log) if (event := json.loads(line))["event"] == name]

    @property
    def address(self):
        return eventually(lambda: self.events("ready"))[0]["address"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self._reader.join()
        self.process.__exit__(None, None, None)


def eventually(look):
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def in_thread(fn, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(fn(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def after(seconds, fn, *args):
    timer = threading.Timer(seconds, fn, args)
    timer.start()
    try:
        yield
    finally:
        timer.join()


@pt.function
def spin(x):
    """Never ends unless x is negative."""
    return pt.while_loop(lambda x: pt.sum(x) >= 0, lambda x: x * x, x)
