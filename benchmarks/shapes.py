"""Time eager programs whose shapes never repeat, beside PyTorch."""

import argparse
from collections.abc import Callable, Iterable
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.report import Table, duration, show

WARM_UP, CALLS, WIDTH = 40, 100, 32
Program = Callable[[Any, Any, Any], Any]


def plait() -> Any:
    import plait as pt

    return SimpleNamespace(
        asarray=pt.asarray,
        tanh=pt.tanh,
        softmax=pt.nn.softmax,
        concat=lambda parts, axis: pt.concat(parts, axis=axis),
        attention=pt.nn.attention,
        grad=lambda loss, w: pt.grad(loss)(w),
    )


def torch() -> Any:
    import torch

    return SimpleNamespace(
        asarray=torch.tensor,
        tanh=torch.tanh,
        softmax=torch.softmax,
        concat=torch.cat,
        attention=torch.nn.functional.scaled_dot_product_attention,
        grad=lambda loss, w: torch.autograd.grad(loss(leaf := w.detach().requires_grad_()), leaf)[0],
    )


def masked_mean(xp: Any, x: Any, w: Any) -> Any:
    chosen = x[x > 0]
    return (chosen * chosen).mean()


def decode(xp: Any, x: Any, w: Any) -> Any:
    cache = xp.concat([x[None, None], w[None, None, :1]], 2)
    return xp.attention(w[None, None, 1:2], cache, cache)


PROGRAMS: dict[str, Program] = {
    "add": lambda xp, x, w: x + x,
    "sum": lambda xp, x, w: x.sum(),
    "softmax": lambda xp, x, w: xp.softmax(x, -1),
    "layer": lambda xp, x, w: xp.tanh(x @ w + w[0]),
    "masked mean": masked_mean,
    "decode with a growing cache": decode,
    "gradient of a layer": lambda xp, x, w: xp.grad(lambda w: xp.tanh(x @ w + w[0]).mean(), w),
}


def timed(xp: Any, program: Program, data: np.ndarray, lengths: Iterable[int]) -> tuple[float, np.ndarray]:
    """The median seconds for a call, and the last result."""
    w, seconds = xp.asarray(data[:WIDTH] / WIDTH), []
    for length in lengths:
        x = xp.asarray(data[:length])
        start = perf_counter()
        result = program(xp, x, w)
        seconds.append(perf_counter() - start)
    return median(seconds[WARM_UP:]), np.asarray(result)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the lengths and the data")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    arguments = parser.parse_args()
    rng, libraries, rows = np.random.default_rng(arguments.seed), (plait(), torch()), []
    for least in (8, 2500):
        for name, program in PROGRAMS.items():
            lengths = (least + rng.permutation(WARM_UP + CALLS)).tolist()
            data = rng.standard_normal((max(lengths), WIDTH), np.float32)
            (ours, actual), (theirs, wanted) = (timed(xp, program, data, lengths) for xp in libraries)
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3, err_msg=name)
            rows.append([name, f"{least} to {max(lengths)}", duration(ours), duration(theirs), f"{theirs / ours:.2f}"])
    header = ["program", f"rows of {WIDTH}", "plait", "PyTorch", "speedup"]
    show([Table("A new shape at each call", header, rows)], arguments.markdown)


if __name__ == "__main__":
    main()
