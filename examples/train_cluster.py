"""Train the transformer of train_lm.py on several workers, and carry on from a checkpoint when one of them dies."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import train_lm
from data_parallel import training_step

import plait as pt

SAVE_EVERY = 20
LOST = (pt.errors.Unavailable, pt.errors.DeadlineExceeded)


def train_from_checkpoint(cluster, ids, steps, checkpoint):
    """Gives each step's number and loss. A batch depends only on its number, so a step that is redone is the same."""
    group = pt.ParallelDevice(cluster.cpus)
    pt.random.seed(0)
    model = group.replicate(train_lm.Transformer(int(ids.max()) + 1))
    with pt.device(group):
        optimizer = pt.optim.Adam(model, lr=3e-3)
    state = {"model": model, "optimizer": optimizer}
    if checkpoint.exists():
        pt.checkpoint.restore(checkpoint, state)
    step, context = training_step(model, optimizer, is_parallel=True), train_lm.CONTEXT
    for number in range(int(group.unpack(optimizer.step)[0]) + 1, steps + 1):
        starts = np.random.default_rng(number).integers(0, len(ids) - context, (train_lm.BATCH, 1))
        loss = step(group.shard(ids[starts + np.arange(context + 1)]))
        if number % SAVE_EVERY == 0 or number == steps:  # the members are alike, so one speaks for all
            pt.checkpoint.save(checkpoint, pt.tree.map(lambda variable: group.unpack(variable)[0], state))
        yield number, float(group.unpack(loss)[0])


def train(cluster, ids, steps, checkpoint):
    while True:
        try:
            return (yield from train_from_checkpoint(cluster, ids, steps, checkpoint))
        except LOST as error:
            print(f"recovering from: {error}", file=sys.stderr, flush=True)
            cluster.recover(timeout=600)


def start(args):
    if args.connect:
        return pt.cluster.connect({"worker": args.connect}, key=args.key)
    if args.kubernetes:
        return pt.cluster.from_kubernetes(args.kubernetes, key=args.key, workers=args.workers)
    return (pt.cluster.on_ray if args.ray else pt.cluster.local)(workers=args.workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the Python language reference)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to and resume from (default: a temporary one)")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--key", type=Path, help="the cluster's key, for --connect and --kubernetes")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--connect", nargs="+", metavar="HOST:PORT", help="use workers that `plait worker` started")
    where.add_argument("--kubernetes", metavar="SELECTOR", help="use the pods that have these labels")
    where.add_argument("--ray", action="store_true", help="start the workers on Ray (default: on this machine)")
    args = parser.parse_args()
    workers = len(args.connect) if args.connect else args.workers
    if args.steps < 1 or workers < 1 or train_lm.BATCH % workers:
        sys.exit(f"error: --steps must be at least 1, and the number of workers must divide {train_lm.BATCH}")
    _, ids = np.unique(np.frombuffer(train_lm.read_text(args.text).encode("utf-32-le"), np.uint32), return_inverse=True)

    try:
        with tempfile.TemporaryDirectory() as folder, start(args) as cluster:
            print(f"the workers are the processes {', '.join(map(str, cluster.pids))}; kill one to see", flush=True)
            for number, loss in train(cluster, ids, args.steps, args.checkpoint or Path(folder, "state.safetensors")):
                if number % SAVE_EVERY == 0 or number == args.steps:
                    print(f"step {number} loss {loss:.2f}", flush=True)
    except (pt.errors.Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
