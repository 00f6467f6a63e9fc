"""Workers as child processes of this one."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import ExitStack

from plait.base.errors import Unavailable
from plait.base.names import DeviceName
from plait.cluster import keys, membership
from plait.cluster.cluster import Cluster, Launcher
from plait.cluster.membership import ClusterSpec
from plait.cluster.net import messages, transport
from plait.cluster.net.transport import Address
from plait.devices.cpu.threads import thread_count

_PROGRAM = "from plait.cluster.worker.process import run_as_child; run_as_child()"
_MAX_FOLDER = 70  # a socket's path has room for about 100 bytes


class _Children(Launcher):
    def __init__(self, workers: int, job: str, tls: bool) -> None:
        self._job, self._threads = job, max(thread_count() // workers, 1)
        parent, pem = tempfile.gettempdir(), keys.Identity().pem() if tls else None
        self._folder = tempfile.mkdtemp(
            prefix="plait-", dir=parent if len(os.fsencode(parent)) <= _MAX_FOLDER else "/tmp"
        )
        self.key_file = None if pem is None else os.path.join(self._folder, "cluster.pem")
        if self.key_file and pem:
            keys.write(self.key_file, pem)
        paths = [os.path.join(self._folder, f"{task}.sock") for task in range(workers)]
        self._addresses = [Address("127.0.0.1", 0) if tls else Address(path, None) for path in paths]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def find(self, silent: Collection[DeviceName], seconds: float) -> ClusterSpec:
        for task in range(len(self._addresses)):
            if DeviceName(self._job, 0, task) in silent or task not in self._processes:
                self._start(task)
        return {self._job: list(map(str, self._addresses))}

    def _start(self, task: int) -> None:
        if old := self._processes.pop(task, None):
            with old:
                old.kill()
        address = self._addresses[task]
        with transport.listen(address if address.port is None else Address(address.host, 0)) as listener:
            self._addresses[task] = transport.address_of(listener)
            arguments = [str(listener.fileno()), self._folder, *filter(None, [self.key_file])]
            environment = {"PLAIT_THREADS": str(self._threads), "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            try:
                self._processes[task] = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                    stdin=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                    env=os.environ | environment,
                    # Ctrl-C at a terminal is for the client alone. A new session would do that too, but Linux
                    # schedules each session apart, so a worker that spins could not yield its core to the client.
                    process_group=0,
                )
            except OSError as error:
                raise Unavailable(f"cannot start a worker: {error}") from None

    def close(self) -> None:
        with ExitStack() as reaping:
            for process in self._processes.values():
                reaping.enter_context(process).kill()  # a worker holds nothing that would outlast it
        shutil.rmtree(self._folder, ignore_errors=True)


def local(
    workers: int = 2,
    *,
    job: str = "worker",
    tls: bool = False,
    timeout: float = 60.0,
    silence_timeout: float = messages.SILENCE_SECONDS,
) -> Cluster:
    """Start workers on this machine, which share its cores and end with the cluster or with this process.

    They are reached through Unix sockets and shared memory or, with `tls`, as other machines would be.
    """
    membership.require_count(workers)
    membership.require_job(job)
    children = _Children(workers, job, tls)
    return Cluster(children, keys.Key(children.key_file) if children.key_file else None, timeout, silence_timeout)
