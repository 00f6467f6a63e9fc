"""Train a character-level transformer, then let it write."""

import argparse
import sys
import time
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
    if len(text) <= CONTEXT:
        sys.exit(f"error: {path} has {len(text)} characters, and training needs more than {CONTEXT}")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: the Python language reference)")
    parser.add_argument("--steps", type=int, default=1500)
    args = parser.parse_args()
    if args.steps < 1:
        sys.exit("error: --steps must be at least 1")
    alphabet, ids = np.unique(np.frombuffer(read_text(args.text).encode("utf-32-le"), np.uint32), return_inverse=True)
    data = pt.asarray(ids)

    pt.random.seed(0)
    model = Transformer(len(alphabet))
    optimizer = pt.optim.Adam(model, lr=lambda step: 4e-3 * (1 - step / args.steps))

    @pt.function
    def train_step():
        starts = pt.random.integers(0, len(data) - CONTEXT, (BATCH, 1))
        batch = data[starts + pt.arange(CONTEXT + 1)]
        loss, grads = pt.value_and_grad(lambda m: pt.nn.cross_entropy(m(batch[:, :-1]), batch[:, 1:]))(model)
        optimizer.update(grads)
        return loss

    @pt.function
    def extend(window):
        return pt.concat([window[1:], pt.random.categorical(model(window[None])[:, -1] / 0.7)])

    started = time.perf_counter()
    for step in track(range(1, args.steps + 1), "training", transient=True):
        loss = train_step()
        if step % 100 == 0 or step == args.steps:
            print(f"step {step} loss {loss:.2f}")
    seconds = time.perf_counter() - started

    window, sample = data[:CONTEXT], ""
    for _ in range(500):
        window = extend(window)
        sample += chr(alphabet[int(window[-1])])
    print(f"\n{sample}\n\n{args.steps * BATCH * CONTEXT / seconds:,.0f} tokens a second")


if __name__ == "__main__":
    main()
