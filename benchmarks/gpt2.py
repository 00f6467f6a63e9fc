"""Times greedy generation by examples/gpt2.py beside transformers. Run it as `python -m benchmarks.gpt2`."""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tokenizers import Tokenizer

from examples import gpt2
from plait.devices.cpu.threads import thread_count

PROMPT = "The best way to learn a language is to live among the people who speak it, because"

Generate = Callable[[], list[int]]


def plait(folder: Path, prompt: list[int], count: int) -> Generate:
    model = gpt2.GPT2(folder, len(prompt) + count)
    return lambda: list(model.generate(prompt, count))


def transformers(folder: Path, prompt: list[int], count: int) -> Generate:
    import torch
    from transformers import GPT2LMHeadModel

    torch.set_num_threads(thread_count())
    model, ids = GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32).eval(), torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}

    @torch.inference_mode()
    def generate() -> list[int]:
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()

    return generate


def measure(prepare: Callable[..., Generate], runs: int, *job: object) -> tuple[list[int], list[float]]:
    """The tokens, and the seconds that each run took. The first run includes any compiling."""
    generate, seconds = prepare(*job), []
    for _ in range(runs + 1):
        started = time.perf_counter()
        tokens = generate()
        seconds.append(time.perf_counter() - started)
    return tokens, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    folder = gpt2.locate(args.model)
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT).ids
    print(f"{args.model}: {len(prompt)} tokens of prompt, {args.tokens} new ones, {thread_count()} threads")
    outputs, speeds = [], []
    for prepare in (plait, transformers):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            tokens, (first, *rest) = process.submit(measure, prepare, args.runs, folder, prompt, args.tokens).result()
        outputs.append(tokens)
        speeds.append(len(tokens) / statistics.median(rest))
        print(f"{prepare.__name__:<13}{speeds[-1]:7.1f} tokens a second (median); first run {first:.1f} s")
    if outputs[0] != outputs[1]:
        sys.exit("error: the two generated different tokens")
    print(f"The tokens are the same, and Plait is {speeds[0] / speeds[1]:.2f} times as fast.")


if __name__ == "__main__":
    main()
