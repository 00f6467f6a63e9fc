"""Time every public op eagerly beside PyTorch, at a small and a large size. Results that differ fail the run."""

import argparse
import json
import math
import re
import sys
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.measure import difference
from benchmarks.report import Table, duration, show
from benchmarks.sweep.inputs import SIZES
from benchmarks.sweep.probe import OpProbe
from benchmarks.sweep.table import ROWS, Row, channels_last, spread
from benchmarks.worker import Worker, WorkerFailed

FLOOR = 0.5
TOLERANCE = 2e-3  # float32 decompositions and sums of a million terms
RANDOM_TOLERANCE = 0.05


@dataclass
class Timing:
    op: str
    size: str
    plait: float = math.inf
    torch: float = math.inf
    is_alike: bool = True  # false where only one of the two gives a view of a large input, and so does no work
    error: str | None = None

    @property
    def speedup(self) -> float:
        return self.torch / self.plait


def check(row: Row, timing: Timing, ours: Worker, theirs: Worker) -> None:
    actual, is_our_view = ours.ask("first_call", row.plait, timing.size)
    expected, is_their_view = theirs.ask("first_call", row.torch, timing.size)
    timing.is_alike = timing.size == "small" or is_our_view == is_their_view
    essence = np.asarray if row.essence is channels_last else row.essence
    error = difference(list(map(essence, actual)), list(map(row.essence, expected)))
    if error > (RANDOM_TOLERANCE if row.essence is spread else TOLERANCE):
        timing.error = f"the results differ by {error:.1e}"


def measure(timings: list[Timing], rounds: int) -> None:
    """A round goes through the whole table, so that no spell of noise can fall on every turn of one op."""
    with closing(Worker(OpProbe)) as ours, closing(Worker(OpProbe)) as theirs:
        ours.ask("load", "plait")
        theirs.ask("load", "torch")
        for turn in range(rounds):
            for timing in (timing for timing in timings if not timing.error):
                row = ROWS[timing.op]
                try:
                    if not turn:
                        check(row, timing, ours, theirs)
                    timing.plait = min(timing.plait, ours.ask("time_round", row.plait, timing.size))
                    timing.torch = min(timing.torch, theirs.ask("time_round", row.torch, timing.size))
                except WorkerFailed as failure:
                    timing.error = str(failure).strip().splitlines()[-1]


def cells(timing: Timing) -> list[str]:
    if timing.error:
        return ["FAILED", "-", "-"]
    return [
        duration(timing.plait),
        duration(timing.torch),
        f"{timing.speedup:.2f}x" + " (view)" * (not timing.is_alike),
    ]


def tables(timings: list[Timing], sizes: list[str]) -> list[Table]:
    columns = ["plait", "torch", "speedup"]
    rows: dict[str, list[str]] = {}
    for timing in timings:
        rows.setdefault(timing.op, [timing.op]).extend(cells(timing))
    good = [timing for timing in timings if not timing.error]
    groups = {size: [t for t in good if t.size == size] for size in sizes} | {"all": good}
    means = [
        [name, str(len(alike)), f"{geometric_mean(alike):.2f}x", str(sum(t.speedup < FLOOR for t in group))]
        for name, group in groups.items()
        if (alike := [t.speedup for t in group if t.is_alike])
    ]
    slow = [[t.op, t.size, *cells(t)] for t in sorted(good, key=lambda t: t.speedup) if t.speedup < FLOOR]
    return [
        Table("Each op", ["op", *[f"{size}: {column}" for size in sizes for column in columns]], list(rows.values())),
        *[Table(f"Under {FLOOR}x", ["op", "size", *columns], slow)] * bool(slow),
        Table(
            "Speedup over PyTorch, leaving out large cases where only one gives a view",
            ["size", "cases", "geometric mean", f"under {FLOOR}x"],
            means,
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--ops", type=re.compile, default="", metavar="REGEX", help="only ops whose names match")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=4, help="turns that each framework gets (%(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    arguments = parser.parse_args()
    timings = [Timing(name, size) for name in ROWS if arguments.ops.search(name) for size in arguments.sizes]
    if not timings or arguments.rounds < 1:
        parser.error("--ops must match some op, and --rounds be at least 1")
    try:
        measure(timings, arguments.rounds)
    except WorkerFailed as failure:
        sys.exit(str(failure))
    show(tables(timings, arguments.sizes), arguments.markdown)
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(timing) for timing in timings if not timing.error], indent=1))
    failures = [f"FAILED {timing.op} ({timing.size}): {timing.error}" for timing in timings if timing.error]
    print(*failures, sep="\n", end="\n" * bool(failures), file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
