"""Time Plait beside PyTorch, JAX and TensorFlow, and compare their results. A mismatch or an error fails the run."""

import argparse
import json
import sys
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import limits, report
from benchmarks.measure import LATE_STEP, SOAK_STEPS, Comparison, Crew, Settings, compare
from benchmarks.runners import NEEDS, RUNNERS
from benchmarks.suites import ALL
from benchmarks.workloads import SCALES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, choose = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    choose("--suite", choices=[*dict.fromkeys(w.suite for w in ALL.values()), "all"], default="core")
    choose("--workloads", nargs="+", choices=ALL, metavar="NAME", help="any of %(choices)s")
    choose("--soak", action="store_true", help=f"check that memory is flat over {SOAK_STEPS:,} transformer steps")
    add("--runners", nargs="+", choices=RUNNERS, metavar="NAME", help="any of %(choices)s (all; for --soak, plait)")
    add("--seed", type=int, default=0, help="draws the sizes and the data")
    add("--scale", choices=SCALES, default="usual", help="small is a tenth of the work, and large ten times it")
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--rounds", type=int, default=7, help="turns that each runner is timed for (%(default)s)")
    add(
        "--late-seconds",
        type=float,
        default=15,
        help=f"time Plait and the best peer again after {LATE_STEP:,} steps, if those take no longer (%(default)s)",
    )
    add("--torch-cache", type=Path, metavar="FOLDER", help="reuse torch.compile's cache, so its first calls are warm")
    add("--keep-processes", action="store_true", help="a quicker run, which leaves out first calls and memory")
    add("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    arguments = parser.parse_args()
    if arguments.seed < 0 or arguments.rounds < 1:
        parser.error("--seed must be at least 0, and --rounds at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if sys.platform != "linux":
        parser.error("memory and cores are measured through Linux's interfaces, so the benchmarks need Linux")
    return arguments


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def versions() -> dict[str, str]:
    """Of the frameworks, whatever their builds are called (tensorflow-cpu, for one)."""
    return dict(sorted((d.name, d.version) for d in distributions() if d.name.removesuffix("_cpu") in NEEDS))


def progress(comparison: Comparison) -> None:
    for name, measurement in comparison.runners.items():
        outcome = f"FAILED: {measurement.error}" if measurement.error else report.duration(measurement.seconds)
        note(f"  {name:15} {outcome}")


def main() -> int:
    arguments = parse_arguments()
    suite = [workload.name for workload in ALL.values() if arguments.suite in (workload.suite, "all")]
    workloads = [ALL[name] for name in (["transformer"] if arguments.soak else arguments.workloads or suite)]
    names = arguments.runners or (["plait"] if arguments.soak else RUNNERS)
    chosen = [runner for runner in RUNNERS.values() if runner.name in names and arguments.device in runner.devices]
    missing = {runner.name: packages for runner in chosen if (packages := runner.missing_packages())}
    runners = [runner for runner in chosen if runner.name not in missing]
    for name, packages in missing.items():
        note(f"{name} is missing: it needs {' and '.join(packages)}")
    if not runners:
        note(f"none of the chosen runners can run on the {arguments.device.upper()}")
        return 1

    hardware = limits.Gpu() if arguments.device == "gpu" else limits.Cpu()
    comparisons = []
    with TemporaryDirectory() as scratch, Crew() as crew:
        # One cache serves the whole run, so only the first workload pays for torch.compile's probing of the compiler.
        torch_cache = (arguments.torch_cache or Path(scratch)).resolve()
        settings = Settings(
            arguments.seed,
            arguments.device,
            arguments.rounds,
            arguments.late_seconds,
            torch_cache,
            arguments.scale,
            crew if arguments.keep_processes else None,
        )
        for workload in workloads:
            note(workload.name)
            comparison = compare(workload, runners, hardware, settings, arguments.soak)
            comparisons.append(comparison)
            progress(comparison)

    about = {
        "hardware": hardware.name,
        "peak GFLOP/s": round(hardware.flops / 1e9),
        "seed": arguments.seed,
        "scale": arguments.scale,
        "torch.compile cache": "reused" if arguments.torch_cache else "cold",
    } | versions()
    print("; ".join(f"{key}: {value}" for key, value in about.items()), end="\n\n")
    report.show(report.tables(comparisons, [runner.name for runner in runners], list(missing)), arguments.markdown)
    if arguments.json:
        record = {
            "about": about,
            "missing": missing,
            "workloads": [asdict(c) | {"speedups": report.speedups(c)} for c in comparisons],
            "geometric_means": {name: mean for name, (mean, _) in report.geometric_means(comparisons).items()},
        }
        arguments.json.write_text(json.dumps(record, indent=1))

    failures = [(c.workload, name, m.error) for c in comparisons for name, m in c.runners.items() if m.error]
    for workload_name, name, error in failures:
        note(f"FAILED {workload_name} on {name}: {error.splitlines()[-1]}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
