"""Measure one workload on several runners, side by side.

The runners take turns at short rounds, so that a spell of noise falls on them all. A round gives the median of its
samples, and a runner's time is its best round: noise only ever adds time, and one lucky sample cannot move a median.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.limits import Hardware, limit
from benchmarks.runners import Runner
from benchmarks.worker import Worker, WorkerFailed
from benchmarks.workloads import Case, Workload

LATE_STEP = 1000  # a dead unit's Adam moment has decayed to a subnormal by then, which some CPUs handle slowly
SOAK_STEPS = 2000
SOAK_SLACK = 2 << 20  # bytes


@dataclass(frozen=True)
class Settings:
    seed: int
    device: str
    rounds: int
    late_seconds: float
    torch_cache: Path
    scale: str = "usual"
    crew: "Crew | None" = None


@dataclass
class Measurement:
    """Times are in seconds and memory in bytes. What was not measured is None."""

    error: str | None = None
    seconds: float | None = None
    rounds: list[float] = field(default_factory=list)
    late_seconds: float | None = None
    first_call: float | None = None
    peak_memory: int | None = None
    memory_growth: int | None = None
    difference: float | None = None  # from the reference's results
    resident: list[int] = field(default_factory=list)  # every hundred steps of a soak
    drift: int | None = None


@dataclass
class Comparison:
    workload: str
    sizes: str
    limit: float  # the least seconds that the hardware allows
    bound_by: str
    runners: dict[str, Measurement]
    reference: str | None = None
    best_peer: str | None = None


class Crew(ExitStack):
    """Processes that serve one workload after another, and so say nothing of first calls or of memory."""

    def __init__(self) -> None:
        super().__init__()
        self._workers: dict[tuple[str, bool], Worker] = {}

    def worker(self, runner: Runner, is_training: bool) -> Worker:
        key = runner.name, is_training  # JAX fixes its way of dispatching at its first call
        if key not in self._workers or not self._workers[key].process.is_alive():
            self._workers[key] = self.enter_context(closing(Worker()))
        return self._workers[key]


class Lineup:
    """The workers that are still running. One that fails drops out, and its measurement says why."""

    def __init__(self, workers: dict[str, Worker]) -> None:
        self.workers = workers
        self.measurements = {name: Measurement() for name in workers}

    def each(self, request: Callable[[Worker], Any], names: Iterable[str] | None = None) -> dict[str, Any]:
        answers = {}
        for name in [name for name in self.workers if names is None or name in names]:
            try:
                answers[name] = request(self.workers[name])
            except WorkerFailed as failure:
                self.measurements[name] = Measurement(error=str(failure).strip())
                self.workers.pop(name).close()
        return answers

    def ask(self, method: str, *arguments: Any, names: Iterable[str] | None = None) -> dict[str, Any]:
        return self.each(lambda worker: worker.ask(method, *arguments), names)

    def time(self, rounds: int, names: Iterable[str] | None = None) -> dict[str, list[float]]:
        answers = [self.ask("time_round", names=names) for _ in range(rounds)]
        return {name: [answer[name] for answer in answers] for name in answers[-1]}


def environment(runner: Runner, scratch: Path, settings: Settings) -> dict[str, str]:
    """Cold caches, and peers that can share a GPU."""
    return {
        "PLAIT_CACHE_DIR": str(scratch / runner.name),
        "CUDA_CACHE_PATH": str(scratch / f"{runner.name}-cuda"),
        "CUPY_CACHE_DIR": str(scratch / f"{runner.name}-cupy"),
        "TORCHINDUCTOR_CACHE_DIR": str(settings.torch_cache),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "NVIDIA_TF32_OVERRIDE": "0",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    } | runner.environment


@contextmanager
def started(make_case: Callable[[], Case], runners: list[Runner], settings: Settings) -> Iterator[Lineup]:
    """The runners, with their first call, early rounds and peak memory measured."""
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        crew, is_training = settings.crew or stack.enter_context(Crew()), make_case().is_training
        lineup = Lineup({runner.name: crew.worker(runner, is_training) for runner in runners})
        for runner in runners:  # imports are not timed, so they can overlap
            variables = environment(runner, Path(scratch), settings)
            lineup.workers[runner.name].send("load", runner, make_case, settings.device, variables)
        lineup.each(Worker.receive)
        for name, seconds in lineup.ask("first_call").items():
            lineup.measurements[name].first_call = None if settings.crew else seconds
        for name, rounds in lineup.time(settings.rounds).items():
            lineup.measurements[name].rounds, lineup.measurements[name].seconds = rounds, min(rounds)
        for name, peak in lineup.ask("peak_memory", names=[] if settings.crew else None).items():
            lineup.measurements[name].peak_memory, lineup.measurements[name].memory_growth = peak
        yield lineup


def difference(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The worst error, relative to the element's size plus the array's typical size. NaN counts as infinite."""
    if [(a.shape, a.dtype) for a in actual] != [(e.shape, e.dtype) for e in expected]:
        return float("inf")
    pairs = [(a * 1.0, e * 1.0) for a, e in zip(actual, expected, strict=True) if not np.array_equal(a, e)]
    errors = [np.max(abs(a - e) / (abs(e) + (np.mean(abs(e)) or 1))) for a, e in pairs]
    return float(np.nan_to_num(np.max(errors, initial=0), nan=np.inf, posinf=np.inf))


def check_results(lineup: Lineup, comparison: Comparison, peers: list[str], tolerance: float) -> None:
    results = lineup.ask("results")
    if len(results) < 2:
        return
    comparison.reference = next(name for name in [*peers, *reversed(results)] if name in results)
    expected = results.pop(comparison.reference)
    for name, actual in results.items():
        measurement = lineup.measurements[name]
        measurement.difference = error = difference(actual, expected)
        if error > tolerance:
            measurement.error = f"mismatch: results differ from {comparison.reference}'s by {error:.1e}"


def soak(lineup: Lineup, names: list[str], peers: list[str]) -> None:
    """Watch memory over many steps. The first half may still be filling pools; the second must add nothing."""
    for step in range(100, SOAK_STEPS + 1, 100):
        for name, resident in lineup.ask("run_until", step, names=names).items():
            lineup.measurements[name].resident.append(resident)
    for name, measurement in lineup.measurements.items():
        if resident := measurement.resident:
            measurement.drift = max(resident[len(resident) // 2 :]) - max(resident[: len(resident) // 2])
            if measurement.drift > SOAK_SLACK and name not in peers:
                measurement.error = f"memory is not flat: it grew by {measurement.drift >> 20} MiB"


def compare(
    workload: Workload, runners: list[Runner], hardware: Hardware, settings: Settings, soaking: bool
) -> Comparison:
    make_case = partial(workload.case, settings.seed, settings.device, settings.scale)
    case = make_case()
    runners = [runner for runner in runners if workload.large or not runner.large_only]
    peers = [runner.name for runner in runners if runner.is_peer]
    with started(make_case, runners, settings) as lineup:
        comparison = Comparison(workload.name, case.sizes, *limit(hardware, case), lineup.measurements)
        check_results(lineup, comparison, peers, case.tolerance)
        times = {name: m.seconds for name, m in lineup.measurements.items() if m.seconds and not m.error}
        comparison.best_peer = min((name for name in peers if name in times), key=times.__getitem__, default=None)
        late = []
        if soaking:
            late = list(times)
            soak(lineup, late, peers)
        elif case.is_training:
            rivals = [name for name in ("plait", comparison.best_peer) if name in times]
            late = [name for name in rivals if times[name] * LATE_STEP <= settings.late_seconds]
            lineup.ask("run_until", LATE_STEP, names=late)
        for name, rounds in lineup.time(settings.rounds, late).items():
            lineup.measurements[name].late_seconds = min(rounds)
    return comparison
