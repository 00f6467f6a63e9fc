"""Train a character-level transformer, then let it write."""

import argparse
import sys
import time
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from rich.progress import track

import plait as pt

BATCH, CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 128, 4, 3


class Block(pt.nn.Module):
    def __init__(self):
        self.norm1, self.norm2 = pt.nn.LayerNorm(WIDTH), pt.nn.LayerNorm(WIDTH)
        self.qkv, self.mix = pt.nn.Linear(WIDTH, 3 * WIDTH), pt.nn.Linear(WIDTH, WIDTH)
        self.up, self.down = pt.nn.Linear(WIDTH, 4 * WIDTH), pt.nn.Linear(4 * WIDTH, WIDTH)

    def __call__(self, x):
        qkv = self.qkv(self.norm1(x)).reshape(-1, CONTEXT, 3, HEADS, WIDTH // HEADS)
        q, k, v = pt.permute_dims(qkv, (2, 0, 3, 1, 4))
        heads = pt.nn.attention(q, k, v, causal=True)
        x = x + self.mix(pt.permute_dims(heads, (0, 2, 1, 3)).reshape(x.shape))
        return x + self.down(pt.nn.gelu(self.up(self.norm2(x))))


class Transformer(pt.nn.Module):
    def __init__(self, vocabulary):
        self.tokens, self.places = pt.nn.Embedding(vocabulary, WIDTH), pt.nn.Embedding(CONTEXT, WIDTH)
        self.blocks = [Block() for _ in range(LAYERS)]
        self.norm, self.head = pt.nn.LayerNorm(WIDTH), pt.nn.Linear(WIDTH, vocabulary)

    def __call__(self, ids):
        x = self.tokens(ids) + self.places.weight
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def read_text(path):
    try:
        text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: cannot read {path} as UTF-8 text: {error}")
    if "\0" in text:
        sys.exit(f"error: {path} holds NUL bytes, so it is not UTF-8 text")
    if len(text) <= CONTEXT:
        sys.exit(f"error: {path} has {len(text)} characters, and training needs more than {CONTEXT}")
    return text


def train(model, data, steps, dtype, checkpoint):
    optimizer = pt.optim.Adam(model, lr=pt.optim.linear_decay(4e-3, steps))
    text_id = zlib.crc32(data.numpy())
    state = {"model": model, "optimizer": optimizer, "random": pt.random.default, "text_id": pt.Variable(text_id)}
    if checkpoint and checkpoint.exists():
        pt.checkpoint.restore(checkpoint, {"text_id": state["text_id"]}, partial=True)
        if state["text_id"] != text_id:
            sys.exit(f"error: {checkpoint} was trained on another text")
        pt.checkpoint.restore(checkpoint, state)

    def loss_of(model, batch):
        working = pt.tree.map(lambda weight: weight.astype(dtype), model)  # the optimizer's copy stays float32
        return pt.nn.cross_entropy(working(batch[:, :-1]).astype(pt.float32), batch[:, 1:])

    @pt.function
    def train_step():
        starts = pt.random.integers(0, len(data) - CONTEXT, (BATCH, 1))
        loss, grads = pt.value_and_grad(loss_of)(model, data[starts + pt.arange(CONTEXT + 1)])
        optimizer.update(grads)
        return loss

    remaining, started = range(int(optimizer.step) + 1, steps + 1), time.perf_counter()
    for step in track(remaining, "training", transient=True):
        loss = train_step()
        if step % 100 == 0 or step == steps:
            if checkpoint:
                pt.checkpoint.save(checkpoint, state)
            print(f"step {step} loss {loss:.2f}", flush=True)
    return len(remaining) * BATCH * CONTEXT / (time.perf_counter() - started)


def write(model, window, count):
    @pt.function
    def extend(window):
        return pt.concat([window[1:], pt.random.categorical(model(window[None])[:, -1] / 0.7)])

    for _ in range(count):
        window = extend(window)
        yield int(window[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the Python language reference)")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to every 100 steps, and to resume from")
    parser.add_argument("--device", default="CPU:0", help="such as GPU:0")
    parser.add_argument("--bfloat16", action="store_true", help="compute in bfloat16, with float32 weights")
    args = parser.parse_args()
    if args.steps < 1:
        sys.exit("error: --steps must be at least 1")
    alphabet, ids = np.unique(np.frombuffer(read_text(args.text).encode("utf-32-le"), np.uint32), return_inverse=True)

    try:
        with pt.device(args.device):
            pt.random.seed(0)
            model, data = Transformer(len(alphabet)), pt.asarray(ids)
            speed = train(model, data, args.steps, pt.bfloat16 if args.bfloat16 else pt.float32, args.checkpoint)
            sample = "".join(chr(alphabet[n]) for n in write(model, data[:CONTEXT], 500))
    except (pt.errors.Error, OSError) as error:
        sys.exit(f"error: {error}")
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the text's characters
    print(f"\n{sample}\n\n{speed:,.0f} tokens a second")


if __name__ == "__main__":
    main()
