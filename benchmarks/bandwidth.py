"""How near Plait's memory-bound kernels come to a plain copy on a GPU, counting each input and output once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import plait as pt
from benchmarks.limits import Gpu, best_rate

ROWS, COLUMNS = 1 << 16, 1 << 11

KERNELS: dict[str, Callable[..., Any]] = {
    "x * 2 + 1": lambda x: x * 2 + 1,
    "gelu": pt.nn.gelu,
    "softmax": pt.nn.softmax,
    "layer norm": pt.nn.layer_norm,
    "sum of each row": partial(pt.sum, axis=1),
    "sum of each column": partial(pt.sum, axis=0),
    "sum of all": pt.sum,
    "transpose": lambda x: x.mT,
    "odd slice": lambda x: x[1:, 1:] + 1,
    "gather of rows": lambda x: x[pt.arange(ROWS) * 7919 % ROWS],
    "running sum of each row": partial(pt.cumulative_sum, axis=1),
}


def share_of_copy(gpu: Gpu, kernel: Callable[..., Any], x: pt.Tensor) -> float:
    compiled = pt.function(kernel)

    def run(times: int) -> None:
        for _ in range(times):
            compiled(x)
        pt.context().wait()

    moved = x.nbytes + compiled(x).nbytes
    return moved * best_rate(run) / gpu.bandwidth(moved)


def main() -> None:
    gpu, dtypes = Gpu(), (pt.float32, pt.bfloat16, pt.float16)
    print(f"{gpu.name}; {ROWS} x {COLUMNS}; a copy moves {gpu.bandwidth(1 << 30) / 1e9:,.0f} GB/s\n")
    print(f"{'':24}", *[f"{dtype.name:>8}" for dtype in dtypes])
    with pt.device("GPU:0"):
        inputs = [pt.random.normal((ROWS, COLUMNS), dtype=dtype) for dtype in dtypes]
        for name, kernel in KERNELS.items():
            print(f"{name:24}", *[f"{share_of_copy(gpu, kernel, x):8.0%}" for x in inputs], flush=True)


if __name__ == "__main__":
    main()
