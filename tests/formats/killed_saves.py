"""Run by test_storage.py: kills a saving process at each line of `storage` in turn, and checks what is left."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import fsspec
import numpy as np

import plait as pt
from plait.base import storage


class Crude(fsspec.AbstractFileSystem):
    """A store on the local disk with nothing atomic about it: a write can be cut off after any half."""

    protocol, root_marker = "crude", "/"
    local = fsspec.filesystem("file")
    ls, info, makedirs, rm_file = local.ls, local.info, local.makedirs, local.rm_file

    def _open(self, path, mode, **_):
        return open(path, mode, buffering=0)

    def pipe_file(self, path, value):
        with self._open(path, "wb") as file:
            file.write(value[: len(value) // 2])
            file.write(value[len(value) // 2 :])

    def cp_file(self, source, path):
        self.pipe_file(path, Path(source).read_bytes())


def save(path, number):
    pt.checkpoint.save(path, {"a": np.full(3000, number), "b": np.full(3000, number)})


def saved_number(path):
    (number,) = np.unique([x.numpy() for x in pt.checkpoint.load(path).values()])
    return number


def lines_of_a_save(path, number, act):
    """Save, and call `act` before each line that may touch a file."""

    def trace(frame, event, _):
        code = frame.f_code
        is_writer = code.co_filename == storage.__file__ and code.co_name.startswith(
            ("_write", "_try", "_move", "_settle")
        )
        if not is_writer and code.co_name not in ("pipe_file", "pieces"):
            return None
        if event == "line":
            act()
        return trace

    sys.settrace(trace)
    save(path, number)


def is_killed(path, number, line):
    if (child := os.fork()) == 0:
        lines = itertools.count()
        lines_of_a_save(path, number, lambda: next(lines) == line and os.kill(os.getpid(), signal.SIGKILL))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def main(folder, protocol):
    fsspec.register_implementation("crude", Crude)
    url, outcomes = protocol + folder, set()
    save(path := f"{url}/latest", 0)
    for line in range(200):  # over an old file, and whatever the last killed save left
        old, killed = saved_number(path), is_killed(path, line + 1, line)
        now = saved_number(path)
        assert now in (old, line + 1)
        assert pt.checkpoint.find(url, hidden=True) == [path]
        if not killed:
            break
        outcomes.add(now == old)
    assert (outcomes, now, os.listdir(folder)) == ({True, False}, line + 1, ["latest"])

    for line in itertools.count():  # into a new folder
        killed = is_killed(f"{url}/step-1/model", 1, line)
        for found in pt.checkpoint.find(url, "step-*", kind="dir"):
            is_bare = protocol and not os.listdir(f"{folder}/step-1")  # an object store has no such folder
            assert is_bare or saved_number(f"{found}/model") == 1
        shutil.rmtree(f"{folder}/step-1", ignore_errors=killed)
        if not killed:
            break


if __name__ == "__main__":
    main(*sys.argv[1:])
