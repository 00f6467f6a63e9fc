"""Time remote ops and all-reduce beside PyTorch RPC, TensorFlow, Gloo and MPI, between processes on loopback.

Each figure is the best of several rounds, and each result is checked. The runners take turns, since a shared machine
has slow spells that outlast one of them.

An all-reduce by itself is issued by a client, a third process, and ends when that has heard from both workers. Gloo and
MPI have no client: their ranks call in a loop, as Plait's workers do within a compiled step.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks.report import duration

SMALL, CHAIN, LARGE = "small op out and back", "one op in a chain", "64 MiB out and back"
REDUCTIONS = {"all-reduce of 1 MiB": 1 << 18, "all-reduce of 16 MiB": 1 << 22}
COMPILED, READY = ", within a compiled step", "start of a worker"
CHAIN_OPS, REDUCTIONS_PER_STEP, ROUND_SECONDS = 1000, 20, 0.05
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
THIS_MACHINE_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo", "FI_PROVIDER": "shm", "UCX_TLS": "self,sm"}

Figures = dict[str, float]


def best(run: Callable[[], Any], rounds: int, calls: int | None = None) -> float:
    def seconds(count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            run()
        return (perf_counter() - start) / count

    run()
    calls = calls or max(round(ROUND_SECONDS / seconds(2)), 1)
    return min(seconds(calls) for _ in range(rounds))


def time_ops(local: Callable[[np.ndarray], Any], negated: Callable[[Any, int], Any], rounds: int) -> Figures:
    """`negated(x, n)` sends a local tensor, negates it n times there, and gives the result here as an array."""
    figures = {}
    for name, size, ops in ((SMALL, 4, 1), (CHAIN, 4, CHAIN_OPS), (LARGE, 1 << 24, 1)):
        x = local(data := np.arange(size, dtype=np.float32))
        np.testing.assert_array_equal(negated(x, ops), data * (-1) ** ops)
        figures[name] = best(lambda x=x, ops=ops: negated(x, ops), rounds) / ops
    return figures


def time_reductions(rank: int, summing: Callable[[np.ndarray], Callable[[], Any]], rounds: int) -> Figures:
    """Both ranks make the same number of calls."""
    figures = {}
    for name, size in REDUCTIONS.items():
        np.testing.assert_array_equal(summing(np.full(size, rank + 1, np.float32))(), 3)
        figures[name] = figures[name + COMPILED] = best(summing(np.zeros(size, np.float32)), rounds, (1 << 24) // size)
    return figures


def plait(rank: int, meeting: str, rounds: int, tls: bool = False) -> Figures:
    import plait as pt

    figures = {READY: best(lambda: pt.cluster.local(workers=1, tls=tls).close(), min(rounds, 3), 1)}
    with pt.cluster.local(workers=2, tls=tls) as cluster:
        device, group = cluster.cpus[0], pt.ParallelDevice(cluster.cpus)

        def negated(x: Any, ops: int) -> np.ndarray:
            x = x.to_device(device)
            for _ in range(ops):
                x = -x
            return x.numpy()

        @pt.function
        def step(x: Any) -> Any:
            for _ in range(REDUCTIONS_PER_STEP):
                x = pt.all_reduce(x, "sum")
            return x

        figures |= time_ops(pt.asarray, negated, rounds)
        for name, size in REDUCTIONS.items():
            x = group.pack([pt.full(size, 1.0), pt.full(size, 2.0)])
            np.testing.assert_array_equal(group.unpack(pt.all_reduce(x, "sum"))[1], 3)
            np.testing.assert_array_equal(group.unpack(step(x))[0], 3 << REDUCTIONS_PER_STEP - 1)
            figures[name] = best(lambda x=x: pt.all_reduce(x, "sum"), rounds)
            figures[name + COMPILED] = best(lambda x=x: step(x), rounds) / REDUCTIONS_PER_STEP
    return figures


def pytorch_rpc(rank: int, meeting: str, rounds: int) -> Figures:
    import torch
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{meeting}")
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)

    def negated(x: Any, ops: int) -> np.ndarray:
        for _ in range(ops):
            x = rpc.rpc_sync("rank1", torch.neg, (x,))
        return x.numpy()

    figures = {} if rank else time_ops(torch.from_numpy, negated, rounds)
    rpc.shutdown()
    return {name: seconds for name, seconds in figures.items() if name != CHAIN}  # its results do not stay there


def tensorflow(rank: int, meeting: str, rounds: int) -> Figures:
    import tensorflow as tf

    spec = tf.train.ClusterSpec({"worker": [f"127.0.0.1:{Path(meeting).name}"]})
    if rank:
        tf.distribute.Server(spec, job_name="worker").join()
    tf.config.experimental_connect_to_cluster(spec, make_master_device_default=False)

    def local(data: np.ndarray) -> Any:
        with tf.device("/job:localhost/device:CPU:0"):
            return tf.constant(data)

    def negated(x: Any, ops: int) -> np.ndarray:
        with tf.device("/job:worker/task:0/device:CPU:0"):
            for _ in range(ops):
                x = -x
        return x.numpy()

    return time_ops(local, negated, rounds)


def gloo(rank: int, meeting: str, rounds: int) -> Figures:
    import torch
    from torch import distributed

    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)

    def summing(data: np.ndarray) -> Callable[[], Any]:
        tensor = torch.from_numpy(data)
        return lambda: distributed.all_reduce(tensor) or data

    figures = time_reductions(rank, summing, rounds)
    distributed.destroy_process_group()
    return figures


def mpi(rank: int, meeting: str, rounds: int) -> Figures:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    figures = time_reductions(world.rank, lambda data: lambda: world.Allreduce(MPI.IN_PLACE, data) or data, rounds)
    return {} if world.rank else figures


RUNNERS: dict[str, tuple[Callable[[int, str, int], Figures], str, int]] = {
    "plait": (plait, "plait", 1),
    "plait-tls": (lambda *arguments: plait(*arguments, tls=True), "cryptography", 1),
    "pytorch-rpc": (pytorch_rpc, "torch", 2),
    "tensorflow": (tensorflow, "tensorflow", 2),
    "gloo": (gloo, "torch", 2),
    "mpi": (mpi, "mpi4py", 1),
}
"""What times it, the module that it needs, and how many processes to start."""


def measure(name: str, rounds: int, prefix: list[str]) -> Figures:
    with TemporaryDirectory() as folder:
        command = [*prefix, sys.executable, "-m", "benchmarks.remote", "--rounds", str(rounds), "--as", name, folder]
        result = subprocess.run(command, env=os.environ | THIS_MACHINE_ONLY, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{name} failed:\n{result.stderr[-3000:]}")
        return json.loads(Path(folder, "figures").read_text())


def run_ranks(name: str, folder: str, rounds: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = os.path.join(folder, str(probe.getsockname()[1]))  # a file for some peers, and a port for others
    # MPICH's usual launcher listens on every interface. This one talks to its ranks over socket pairs.
    launcher = [str(Path(sys.executable).with_name("mpiexec.gforker")), "-n", "2"] if name == "mpi" else []
    program = "import sys; from benchmarks.remote import run_rank; run_rank(*sys.argv[1:])"
    commands = [
        [*launcher, sys.executable, "-c", program, name, str(n), meeting, str(rounds)] for n in range(RUNNERS[name][2])
    ]
    ranks = list(map(subprocess.Popen, commands))
    try:
        return ranks[0].wait(900)
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def run_rank(name: str, rank: str, meeting: str, rounds: str) -> None:
    figures = RUNNERS[name][0](int(rank), meeting, int(rounds))
    if figures and rank == "0":
        Path(meeting).with_name("figures").write_text(json.dumps(figures))


def show(results: dict[str, Figures]) -> None:
    table = Table("", *results, caption="In brackets: how many times as long as Plait without TLS")
    ours = results.get("plait", {})
    for row in dict.fromkeys(row for figures in results.values() for row in figures):
        cells = []
        for name, figures in results.items():
            ratio = f" ({figures[row] / ours[row]:.1f}x)" if row in figures and row in ours and name != "plait" else ""
            cells.append(duration(figures[row]) + ratio if row in figures else "")
        table.add_row(row, *cells)
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote", description=__doc__)
    parser.add_argument(
        "--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS), metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--rounds", type=int, default=4, help="in each turn")
    parser.add_argument("--turns", type=int, default=3, help="how many times each runner is started")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures, in seconds, to this file")
    parser.add_argument("--as", dest="inner", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.turns) < 1:
        parser.error("--rounds and --turns must be at least 1")
    if arguments.inner:
        return run_ranks(*arguments.inner, arguments.rounds)
    # Some peers listen on every interface and ask for no key, so they get a network of their own where Linux allows.
    can_isolate = (
        shutil.which("unshare") and not subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode
    )
    results: dict[str, Figures] = {}
    for name in arguments.runners:
        if find_spec(RUNNERS[name][1]) is None:
            print(f"{name} is missing: it needs {RUNNERS[name][1]}", file=sys.stderr)
        else:
            results[name] = {}
    for name in [*results] * arguments.turns:
        for row, seconds in measure(name, arguments.rounds, LOOPBACK_ONLY if can_isolate else []).items():
            results[name][row] = min(seconds, results[name].get(row, seconds))
    show(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
