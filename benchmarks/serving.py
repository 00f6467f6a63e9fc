"""Times a saved model in Plait beside other runtimes, which take turns in processes of their own."""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from benchmarks.worker import Worker, memory

Inputs = dict[str, np.ndarray]
Runtime = Callable[[Path, int], Callable[[Inputs], np.ndarray]]

_ROUND_SECONDS = 0.25


def plait(path: Path, threads: int) -> Callable[[Inputs], np.ndarray]:
    import plait as pt

    model = pt.load(path)
    return lambda given: next(iter(model(**given).values())).numpy()


def alone(fn: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(fn, *args).result()


class _Server:
    def start(self, runtime: Runtime, path: Path, given: Inputs, threads: int) -> tuple[float, np.ndarray]:
        """Seconds from before the runtime is imported to its first answer, and a sample of that."""
        sys.dont_write_bytecode = False  # or each start would pay to parse the modules that it loads
        started = time.perf_counter()
        self.run, self.given = runtime(path, threads), given
        sample = self.run(given).ravel()[::97].copy()
        return time.perf_counter() - started, sample

    def time_round(self) -> float:
        times: list[float] = []
        while sum(times) < _ROUND_SECONDS:
            started = time.perf_counter()
            self.run(self.given)
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def peak(self) -> int:
        return memory("VmHWM")


class _Result(NamedTuple):
    inference: float
    peak: int
    start: float


def _side_by_side(runtimes: list[Runtime], path: Path, given: Inputs, threads: int, rounds: int) -> list[_Result]:
    with ExitStack() as stack:
        workers, starts = [], []
        for runtime in runtimes:  # one at a time, since starting is timed
            workers.append(stack.enter_context(closing(Worker(_Server))))
            starts.append(workers[-1].ask("start", runtime, path, given, threads))
        for _, sample in starts[1:]:
            if not np.abs(starts[0][1] - sample).max() <= 1e-4 * max(1, np.abs(sample).max()):
                sys.exit(f"error: the runtimes give different answers for {path.name}")
        times = [[worker.ask("time_round") for worker in workers] for _ in range(rounds)]
        return [
            _Result(min((each[n] for each in times), default=0), worker.ask("peak"), starts[n][0])
            for n, worker in enumerate(workers)
        ]


def compare(
    description: str | None,
    names: list[str],
    peers: dict[str, Runtime],
    model_file: Callable[[str, Path], Path],
    inputs: Callable[[str, int], Inputs],
) -> None:
    """The command line of a benchmark of these models."""
    from platformdirs import user_cache_path  # here, so that the timed processes do not load these

    from benchmarks.report import Table, duration, mebibytes, show
    from plait.devices.cpu.threads import thread_count

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=5, help="turns that each runtime is timed for (%(default)s)")
    parser.add_argument("--folder", type=Path, default=user_cache_path("plait-benchmarks"), help="keeps the models")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    args, threads = parser.parse_args(), thread_count()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    rows, cold_rows, speedups = [], [], {batch: [] for batch in args.batches}
    for name in args.models:
        print(name, file=sys.stderr, flush=True)
        path = alone(model_file, name, args.folder)
        with TemporaryDirectory() as os.environ["PLAIT_CACHE_DIR"]:
            (cold,) = _side_by_side([plait], path, inputs(name, 1), threads, 0)
            cold_rows.append([name, duration(cold.start), mebibytes(cold.peak)])
            for batch in args.batches:
                results = _side_by_side([plait, *peers.values()], path, inputs(name, batch), threads, args.rounds)
                speedups[batch].append(speedup := min(each.inference for each in results[1:]) / results[0].inference)
                columns = zip((duration, mebibytes, duration), zip(*results, strict=True), strict=True)
                times, *others = (" / ".join(map(text, figures)) for text, figures in columns)
                rows.append([name, str(batch), times, f"{speedup:.2f}x", *others])
    for batch, found in speedups.items():
        rows.append(["geometric mean", str(batch), "", f"{statistics.geometric_mean(found):.2f}x", "", ""])
    header = ["model", "batch", "inference", "speedup", "peak MiB", "first answer"]
    warm = Table(f"{' / '.join(['Plait', *peers])}, on {threads} threads", header, rows)
    show([warm, Table("Plait with an empty cache", ["model", "first answer", "peak MiB"], cold_rows)], args.markdown)
