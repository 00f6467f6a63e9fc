"""One runner on one workload, in a process of its own. Every runner is measured by this same code."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from time import perf_counter
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.runners import Runner
from benchmarks.workloads import Case, leaves

CHECKED_STEPS = 5
SAMPLE_SECONDS = 0.002  # short calls are timed in batches this long
ROUND_SECONDS = 0.08
ROUND_STEPS = 80  # keeps a quick runner's early training steps early
DEADLINE_SECONDS = 900
PR_SET_PDEATHSIG = 1


def memory(field: str) -> int:
    """Bytes resident in this process: now (VmRSS), or at most (VmHWM)."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status[field].split()[0])


def import_quietly(name: str) -> ModuleType:
    """TensorFlow's native code prints a banner that no setting turns off."""
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            return import_module(name)
        finally:
            os.dup2(stderr.fileno(), 2)


class Probe:
    """The side inside the process. Its methods are the requests that a `Worker` can make."""

    def __init__(self) -> None:
        self.scope = ExitStack()

    def load(self, runner: Runner, make_case: Callable[[], Case], device: str, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self.scope.close()
        self.runner, self.device, self.calls, self.call, self.result = runner, device, 0, None, None
        sys.dont_write_bytecode = False  # or each first call would pay to parse the modules that it loads
        self.framework = import_quietly(f"benchmarks.frameworks.{runner.framework}")
        self.case = make_case()
        self.memory_at_start = memory("VmRSS")

    def first_call(self) -> float:
        """Seconds from holding the inputs in the framework's arrays to holding the first result."""
        self.scope.enter_context(self.framework.scope(self.device))
        self.call = self.framework.prepare(self.case, self.runner.mode, self.device)
        seconds = self.run(1)
        self.losses = []
        if self.case.is_training:
            for _ in range(CHECKED_STEPS):
                self.losses.append(self.framework.to_numpy(self.result).copy())
                self.run(1)
        return seconds

    def run(self, calls: int) -> float:
        """Make some calls, and give the seconds that each took."""
        call, self.result = self.call, None
        start = perf_counter()
        for _ in range(calls - 1):
            call()
        self.result = call()
        self.framework.wait(self.result)
        self.calls += calls
        return (perf_counter() - start) / calls

    def time_round(self) -> float:
        """The median seconds for a call, over a short burst."""
        deadline = perf_counter() + ROUND_SECONDS
        last_call = self.calls + ROUND_STEPS if self.case.is_training else float("inf")
        samples = [self.run(1)]
        while len(samples) < 3 or (perf_counter() < deadline and self.calls < last_call):
            samples.append(self.run(max(1, int(min(SAMPLE_SECONDS / samples[-1], last_call - self.calls)))))
        return median(samples[1:])  # the first only warms the caches and wakes the threads

    def run_until(self, calls: int) -> int:
        """Go on until that many calls have been made in all, and give the bytes then resident."""
        while self.calls < calls:
            self.run(1)
        return memory("VmRSS")

    def peak_memory(self) -> tuple[int, int]:
        """The most bytes ever resident, and how far that is above the level after imports."""
        peak = memory("VmHWM")
        return peak, peak - self.memory_at_start

    def results(self) -> list[np.ndarray]:
        if self.case.is_training:
            return [np.stack(self.losses)]
        return [self.framework.to_numpy(leaf) for leaf in leaves(self.result)]


def serve(connection: Connection, kind: type) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then closes its workers
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))  # a stopped process cannot notice the parent's death
    probe = kind()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((getattr(probe, method)(*arguments), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


class WorkerFailed(Exception):
    """The process raised, died or hung."""


class Worker:
    """The side outside the process. It is stopped between requests, so its spinning threads slow nobody else."""

    def __init__(self, probe: type = Probe) -> None:
        context = get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, probe))
        self.process.start()
        theirs.close()

    def send(self, method: str, *arguments: Any) -> None:
        with suppress(ProcessLookupError, ConnectionError):  # `receive` reports a dead process
            os.kill(self.process.pid, signal.SIGCONT)
            self.connection.send((method, arguments))

    def receive(self) -> Any:
        if not self.connection.poll(DEADLINE_SECONDS):
            raise WorkerFailed(f"no answer in {DEADLINE_SECONDS} s")
        try:
            answer, error = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise WorkerFailed(f"the process died with exit code {self.process.exitcode}") from None
        os.kill(self.process.pid, signal.SIGSTOP)
        if error:
            raise WorkerFailed(error)
        return answer

    def ask(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def close(self) -> None:
        self.connection.close()
        if self.process.is_alive():
            os.kill(self.process.pid, signal.SIGCONT)
        self.process.join(timeout=5)  # a clean exit releases the framework's semaphores and subprocesses
        self.process.kill()
        self.process.join()
