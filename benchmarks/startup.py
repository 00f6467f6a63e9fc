"""Measure what a workload's steady speed leaves out: starting, calling, compiling, memory, and a busy machine."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

from benchmarks.measure import Lineup, Settings, environment, started
from benchmarks.report import Table, duration, mebibytes, show
from benchmarks.runners import RUNNERS
from benchmarks.wide import attention
from benchmarks.worker import Worker, WorkerFailed
from benchmarks.workloads import WORKLOADS, Case, Draw

STARTS = 20
FIRST_CALLS = 2
Rows = Iterator[list[str]]  # what is measured, Plait's figure, the peer's, and what they come to


def start(settings: Settings) -> Rows:
    programs = [f"import {name} as xp; xp.asarray([1.0, 2.0]) + 1" for name in ("plait", "numpy")]
    with TemporaryDirectory() as bytecode:  # as an installed package has; the first start writes it
        variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}

        def seconds(program: str) -> float:
            before = perf_counter()
            subprocess.run([sys.executable, "-c", program], env=variables, check=True)
            return perf_counter() - before

        ours, theirs = map(min, zip(*[list(map(seconds, programs)) for _ in range(STARTS)], strict=True))
    what = "Start Python, import, run one op"
    yield [what, duration(ours), f"NumPy: {duration(theirs)}", f"{ours / theirs:.2f}x NumPy's time"]


def require_success(lineup: Lineup) -> None:
    for name, measurement in lineup.measurements.items():
        if measurement.error:
            raise WorkerFailed(f"{name}: {measurement.error}")


def call(settings: Settings) -> Rows:
    case = partial(WORKLOADS["tiny_op"].case, settings.seed)
    with started(case, [RUNNERS["plait"], RUNNERS["jax-jit"]], settings) as lineup:
        require_success(lineup)
        ours, theirs = (measurement.seconds for measurement in lineup.measurements.values())
    yield ["Call a tiny compiled function", duration(ours), f"JAX: {duration(theirs)}", f"{theirs / ours:.2f}x as fast"]


class First(NamedTuple):
    seconds: float
    peak: int
    growth: int
    """How far the peak is above the level after the imports."""


def first_calls(runner: str, case: Callable[[], Case], settings: Settings, count: int) -> list[First]:
    """A first call in each of some processes that share a cache on disk."""
    results = []
    with TemporaryDirectory() as scratch:
        variables = environment(RUNNERS[runner], Path(scratch), settings) | {
            "JAX_ENABLE_COMPILATION_CACHE": str(count > 1),
            "JAX_COMPILATION_CACHE_DIR": scratch,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        for _ in range(count):
            with closing(Worker()) as worker:
                worker.ask("load", RUNNERS[runner], case, "cpu", variables)
                results.append(First(worker.ask("first_call"), *worker.ask("peak_memory")))
    return results


def first_step(settings: Settings) -> Rows:
    def cold_and_warm(runner: str) -> Iterator[float]:
        case = partial(WORKLOADS["transformer"].case, settings.seed)
        trials = [first_calls(runner, case, settings, 2) for _ in range(FIRST_CALLS)]
        return (min(trial[n].seconds for trial in trials) for n in range(2))

    (cold, warm), (their_cold, their_warm) = map(cold_and_warm, ["plait", "jax-jit"])
    for cache, ours, peer, theirs in [
        ("cold", cold, "JAX", their_cold),
        ("warm", warm, "JAX, which by default has none", their_cold),
        ("warm", warm, "JAX with its cache turned on", their_warm),
    ]:
        what = f"First transformer step, {cache} cache"
        yield [what, duration(ours), f"{peer}: {duration(theirs)}", f"{theirs / ours:.2f}x as soon"]


def step_memory(settings: Settings) -> Rows:
    case = partial(WORKLOADS["transformer"].case, settings.seed)
    (theirs,) = first_calls("torch-eager", case, settings, 1)
    for cache, ours in zip(("cold", "warm"), first_calls("plait", case, settings, 2), strict=True):
        for field, what in (
            ("peak", "Peak MiB of a process that trains a transformer"),
            ("growth", "Of that, gained after the imports"),
        ):
            a, b = getattr(ours, field), getattr(theirs, field)
            yield [f"{what}, {cache} cache", mebibytes(a), f"PyTorch: {mebibytes(b)}", f"{a / b:.2f}x PyTorch's"]


def deep_transformer(seed: int, layers: int) -> Case:
    """With a small batch, so that its first step is nearly all compiling."""
    case, draw = WORKLOADS["transformer"].case(seed, scale="small"), Draw(seed, "layers", "cpu")
    width = case.params["tokens"].shape[1]
    return replace(case, params=case.params | {"blocks": [draw.block(width) for _ in range(layers)]})


def compile_time(settings: Settings) -> Rows:
    cases = [partial(deep_transformer, settings.seed, layers) for layers in (2, 20)]
    few, many = (min(first_calls("plait", case, settings, 1)[0].seconds for _ in range(FIRST_CALLS)) for case in cases)
    what = "Compile a transformer step of 2 layers, and of 20"
    yield [what, f"{duration(few)}, {duration(many)}", "-", f"{many / few:.1f}x the time for 10x the layers"]


def attention_memory(settings: Settings) -> Rows:
    lengths = 2048, 8192
    for program, what in (("attend", "attention"), ("attention_grads", "attention's gradients")):
        cases = [partial(attention, Draw(settings.seed, program, "cpu"), program, length, 1) for length in lengths]
        ours, theirs = (
            [first_calls(runner, case, settings, 1)[0].growth for case in cases] for runner in ("plait", "torch-eager")
        )
        yield [
            f"MiB that {what} add to the peak, at lengths {lengths[0]} and {lengths[1]}",
            ", ".join(map(mebibytes, ours)),
            f"PyTorch: {', '.join(map(mebibytes, theirs))}",
            f"{ours[1] / ours[0]:.1f}x the memory for 4x the length",
        ]


def busy(settings: Settings) -> Rows:
    case = partial(WORKLOADS["transformer"].case, settings.seed)
    with started(case, [RUNNERS["plait"], RUNNERS["torch-eager"]], settings) as lineup:
        alone = lineup.time(settings.rounds)
        spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(1000))"  # it must not outlive us
        with subprocess.Popen([sys.executable, "-c", spin]) as neighbour:
            try:
                crowded = lineup.time(settings.rounds)
            finally:
                neighbour.kill()
        require_success(lineup)
    ours, theirs = (median(crowded[name]) / median(alone[name]) for name in alone)  # here the noise is the subject
    what = "A transformer step beside one busy process"
    yield [what, f"{ours:.2f}x slower", f"PyTorch: {theirs:.2f}x slower", f"{ours / theirs:.2f}x PyTorch's slowdown"]


CHECKS = {
    check.__name__: check for check in (start, call, first_step, step_memory, compile_time, attention_memory, busy)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes and the data")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        settings = Settings(arguments.seed, "cpu", rounds=7, late_seconds=0, torch_cache=Path(scratch))
        try:
            rows = [row for name in arguments.only for row in CHECKS[name](settings)]
        except WorkerFailed as failure:
            sys.exit(str(failure))
    show([Table("Other costs", ["what", "plait", "peer", "result"], rows)], arguments.markdown)


if __name__ == "__main__":
    main()
