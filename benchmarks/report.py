"""Measurements as tables, for a terminal or in Markdown."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from benchmarks.measure import LATE_STEP, SOAK_STEPS, Comparison, Measurement


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def show(self) -> None:
        table = RichTable(*self.header, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for row in self.rows:
            table.add_row(*row)
        console = Console(width=200, markup=False, highlight=False)  # a figure must never be cut short
        console.print(self.title, table)


def show(tables: Iterable[Table], as_markdown: bool) -> None:
    for table in tables:
        if as_markdown:
            print(table.markdown())
        else:
            table.show()


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns")]
    scale, unit = next(((scale, unit) for scale, unit in units if seconds >= 0.9995 * scale), units[-1])
    return f"{seconds / scale:#.3g}".rstrip(".") + f" {unit}"


def mebibytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:.0f}"


def seconds_of(comparison: Comparison, runner: str | None) -> float | None:
    """A wrong result has no time worth comparing."""
    measurement = comparison.runners.get(runner or "")
    return measurement.seconds if measurement and not measurement.error else None


def quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def speedups(comparison: Comparison) -> dict[str, float | None]:
    pairs = {
        "plait vs best peer": (comparison.best_peer, "plait"),
        "plait-eager vs torch-eager": ("torch-eager", "plait-eager"),
        "all threads vs one": ("plait-1-thread", "plait"),
    }
    return {
        name: quotient(seconds_of(comparison, other), seconds_of(comparison, ours))
        for name, (other, ours) in pairs.items()
    }


def geometric_means(comparisons: list[Comparison]) -> dict[str, tuple[float, int]]:
    """Each speedup's mean, and how many workloads are in it."""
    found: dict[str, list[float]] = {}
    for comparison in comparisons:
        for name, speedup in speedups(comparison).items():
            if speedup:
                found.setdefault(name, []).append(speedup)
    return {name: (geometric_mean(values), len(values)) for name, values in found.items()}


def summary(comparisons: list[Comparison]) -> Table:
    names = list(speedups(comparisons[0]))
    rows = []
    for c in comparisons:
        shares = [quotient(c.limit, seconds_of(c, runner)) for runner in ("plait", c.best_peer)]
        ratios = [f"{speedup:.2f}x" if speedup else "-" for speedup in speedups(c).values()]
        percents = [f"{share:.0%}" if share else "-" for share in shares]
        rows.append([c.workload, c.best_peer or "-", *ratios, f"{duration(c.limit)} ({c.bound_by})", *percents])
    means = {name: f"{mean:.2f}x (of {count})" for name, (mean, count) in geometric_means(comparisons).items()}
    rows.append(["geometric mean", "", *(means.get(name, "-") for name in names), "", "", ""])
    header = ["workload", "best peer", *names, "hardware limit", "plait's share", "best peer's share"]
    return Table("Speedups, and share of the hardware's limit", header, rows)


def tables(comparisons: list[Comparison], runners: list[str], missing: list[str]) -> Iterator[Table]:
    def by_runner(title: str, cell: Callable[[Measurement], str]) -> Iterator[Table]:
        rows = [
            [c.workload, *(cell(c.runners[name]) if name in c.runners else "-" for name in runners)]
            for c in comparisons
        ]
        if rows := [row + ["missing"] * len(missing) for row in rows if set(row[1:]) != {"-"}]:
            yield Table(title, ["workload", *runners, *missing], rows)

    def late(m: Measurement) -> str:
        return f"{duration(m.late_seconds)} ({m.late_seconds / m.seconds:.2f})" if m.late_seconds and m.seconds else "-"

    def peak(m: Measurement) -> str:
        return f"{mebibytes(m.memory_growth)} / {mebibytes(m.peak_memory)}" if m.peak_memory else "-"

    checks = [[c.workload, c.sizes, c.reference or "not compared", worst_difference(c)] for c in comparisons]
    yield Table("Workloads", ["workload", "sizes", "results compared with", "worst difference"], checks)
    yield from by_runner("First call", lambda m: duration(m.first_call))
    yield from by_runner("Peak host memory in MiB: growth after imports / total", peak)
    yield from by_runner(
        f"Memory gained in the second half of {SOAK_STEPS:,} steps",
        lambda m: "-" if m.drift is None else f"{m.drift / 2**20:+.2f} MiB",
    )
    yield from by_runner(f"A training step after {LATE_STEP:,} or more (and as a multiple of an early one)", late)
    yield from by_runner("Time for a call", lambda m: "FAILED" if m.error else duration(m.seconds))
    yield summary(comparisons)


def worst_difference(comparison: Comparison) -> str:
    found = [(m.difference, name) for name, m in comparison.runners.items() if m.difference is not None]
    return "{:.0e} ({})".format(*max(found)) if found else "-"
