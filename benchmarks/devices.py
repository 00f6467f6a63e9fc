"""Time ops under device scopes, executors, custom devices and a parallel device, beside TensorFlow and PyTorch.

Each framework runs in a process of its own. A figure is the best of many short rounds, since noise only adds time.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

DATA = np.arange(12, dtype=np.float32).reshape(3, 4)
OPS_IN_A_CHAIN, CHAINS_IN_A_ROUND = 250, 8

Figures = dict[str, float]


def chain(x: Any, y: Any, finish: Callable[[Any], Any], rounds: int) -> float:
    """The seconds for one small addition in a chain, with the wait for the last result counted in."""
    best = float("inf")
    for _ in range(rounds * CHAINS_IN_A_ROUND):
        total, start = x, time.perf_counter()
        for _ in range(OPS_IN_A_CHAIN):
            total = total + y
        result = finish(total)
        best = min(best, time.perf_counter() - start)
        np.testing.assert_array_equal(result, DATA * (OPS_IN_A_CHAIN + 1))
    return best / OPS_IN_A_CHAIN


def plait_ops(rounds: int) -> Figures:
    import plait as pt

    class Through(pt.Device):
        def copy_in(self, tensor: Any) -> Any:
            return self.wrap(tensor, tensor.shape, tensor.dtype)

        def copy_out(self, tensor: Any, target: Any) -> Any:
            return tensor.payload.to_device(target)

        def execute(self, op: Any, inputs: Any, attrs: Any) -> Any:
            (y,) = pt.execute(op, [x.payload for x in inputs], attrs)  # one result, as PyTorch's wrapper assumes too
            return (self.wrap(y, y.shape, y.dtype),)

    def timed(device: Any = None) -> float:
        return chain(pt.asarray(DATA, device=device), pt.asarray(DATA, device=device), pt.Tensor.numpy, rounds)

    figures = {"default": timed()}
    figures["custom"] = timed(pt.register_device(Through("/job:localhost/replica:0/task:0/device:THROUGH:0")))
    with pt.Context(cpus=2), pt.device("CPU:1"):
        figures["scope"] = timed()
    with pt.Executor("async"):
        figures["async"] = timed()
    return figures


def plait_steps(rounds: int) -> Figures:
    """The step of examples/data_parallel.py. The two ways take turns, so that a spell of noise falls on both."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from data_parallel import BATCH, CONTEXT, Transformer, training_step

    import plait as pt

    batch = pt.asarray(np.random.default_rng(0).integers(0, 96, (BATCH, CONTEXT + 1)))
    with pt.Context(cpus=2):
        both, whole = pt.ParallelDevice(["CPU:0", "CPU:1"]), Transformer(96)
        split = both.replicate(whole)
        one, two = (training_step(model, pt.optim.Adam(model), model is split) for model in (whole, split))
        steps = {"one device": lambda: one(batch), "two members": lambda: both.unpack(two(both.shard(batch)))[0]}
        np.testing.assert_allclose(*[step().numpy() for step in steps.values()], rtol=1e-5)
        figures = dict.fromkeys(steps, float("inf"))
        for _ in range(rounds):
            for name, step in steps.items():
                times = []
                for _ in range(5):
                    start = time.perf_counter()
                    step()
                    times.append(time.perf_counter() - start)
                figures[name] = min(figures[name], float(np.median(times)))
    return figures


def tensorflow_ops(rounds: int) -> Figures:
    import tensorflow as tf
    from tensorflow.python.eager import context, executor

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

    def timed() -> float:
        return chain(tf.identity(DATA), tf.identity(DATA), lambda x: x.numpy(), rounds)

    with tf.device("CPU:0"):
        x, y = tf.identity(DATA), tf.identity(DATA)
    figures = {"default": chain(x, y, lambda x: x.numpy(), rounds)}
    with tf.device("CPU:1"):
        figures["scope"] = timed()
    with context.executor_scope(executor.new_executor(enable_async=True)):
        figures["async"] = chain(x, y, lambda x: x.numpy(), rounds)
    return figures


def torch_ops(rounds: int) -> Figures:
    import torch

    class Through(torch.Tensor):
        """As light as a wrapper can be: flat arguments, one result, and no `__torch_function__`."""

        __torch_function__ = torch._C._disabled_torch_function_impl

        @staticmethod
        def __new__(cls, inner: Any) -> Any:
            wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return cls(func(*[x.inner if isinstance(x, cls) else x for x in args], **kwargs or {}))

    x, y = torch.tensor(DATA), torch.tensor(DATA)
    custom = chain(Through(x), Through(y), lambda x: x.inner.numpy(), rounds)
    return {"default": chain(x, y, torch.Tensor.numpy, rounds), "custom": custom}


PARTS = {"plait": plait_ops, "steps": plait_steps, "tensorflow": tensorflow_ops, "torch": torch_ops}
ROWS = {
    "default": ("an op", "torch", None),
    "scope": ("an op in a device scope", "tensorflow", 4),
    "async": ("an op on an async executor", "tensorflow", 4),
    "custom": ("an op through a custom device", "torch", 2),
}
MOST_STEP_RATIO = 1.15


def measured(part: str, rounds: int) -> Figures:
    if part in ("tensorflow", "torch") and find_spec(part) is None:
        return {}
    command = [sys.executable, "-m", "benchmarks.devices", "--part", part, "--rounds", str(rounds)]
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{part} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def report(figures: dict[str, Figures]) -> None:
    print(f"{'microseconds':32}{'Plait':>8}{'TensorFlow':>12}{'PyTorch':>9}  speed")
    for name, (title, peer, goal) in ROWS.items():
        times = [figures[part].get(name) for part in ("plait", "tensorflow", "torch")]
        cells = [f"{f'{t * 1e6:.2f}' if t else '-':>{width}}" for t, width in zip(times, (8, 12, 9), strict=True)]
        ratio = f"{figures[peer][name] / figures['plait'][name]:.1f}x {peer}'s" if figures[peer] else ""
        print(f"{title:32}{''.join(cells)}  {ratio}" + f" (goal {goal}x)" * bool(goal and ratio))
    one, two = figures["steps"]["one device"], figures["steps"]["two members"]
    print(f"\na compiled step: {one * 1e3:.2f} ms on one device, {two * 1e3:.2f} ms on two members, ", end="")
    print(f"{two / one:.2f}x the time (goal {MOST_STEP_RATIO}x at most)")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--part", choices=PARTS, help="time only this, here, and print its seconds as JSON")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.part:
        print(json.dumps(PARTS[arguments.part](arguments.rounds)))
    else:
        report({part: measured(part, arguments.rounds) for part in PARTS})


if __name__ == "__main__":
    main()
