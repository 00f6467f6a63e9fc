"""Train the transformer of train_lm.py on several devices, each with a part of every batch."""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from train_lm import BATCH, CONTEXT, Transformer, read_text

import plait as pt


def loss_of(model, batch):
    return pt.nn.cross_entropy(model(batch[:, :-1]), batch[:, 1:])


def training_step(model, optimizer, is_parallel):
    """With equal parts, the mean of the members' gradients is the gradient for the whole batch."""

    @pt.function
    def step(batch):
        loss, grads = pt.value_and_grad(loss_of)(model, batch)
        if is_parallel:
            loss, grads = pt.all_reduce((loss, grads), "mean")
        optimizer.update(grads)
        return loss

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the Python language reference)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--devices", nargs="+", default=["CPU:0", "CPU:1"], help="such as GPU:0 GPU:1")
    args = parser.parse_args()
    if args.steps < 1 or BATCH % len(args.devices):
        sys.exit(f"error: --steps must be at least 1, and the number of devices must divide {BATCH}")
    alphabet, ids = np.unique(np.frombuffer(read_text(args.text).encode("utf-32-le"), np.uint32), return_inverse=True)
    random = np.random.default_rng(0)

    try:
        with pt.Context(cpus=len(args.devices)):
            group = pt.ParallelDevice(args.devices)
            pt.random.seed(0)
            model = group.replicate(Transformer(len(alphabet)))  # made once, so that the members start alike
            step = training_step(model, pt.optim.Adam(model, lr=3e-3), is_parallel=True)
            started = time.perf_counter()
            for number in range(1, args.steps + 1):
                batch = ids[random.integers(0, len(ids) - CONTEXT, (BATCH, 1)) + np.arange(CONTEXT + 1)]
                loss = step(group.shard(batch))
                if number % 100 == 0 or number == args.steps:
                    print(f"step {number} loss {group.unpack(loss)[0]:.2f}", flush=True)
    except pt.errors.Error as error:
        sys.exit(f"error: {error}")
    print(f"{args.steps * BATCH * CONTEXT / (time.perf_counter() - started):,.0f} tokens a second")


if __name__ == "__main__":
    main()
