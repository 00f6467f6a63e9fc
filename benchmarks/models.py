"""Times ONNX models in Plait beside ONNX Runtime. Run it as `python -m benchmarks.models`.

Each measurement has a process of its own. The models are fetched, or exported from PyTorch, on the first run.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

NAMES = ["minilm", "resnet18", "vit", "distilgpt2"]

Inputs = dict[str, np.ndarray]


def model_file(name: str, folder: Path) -> Path:
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if not (path := folder / f"{name}.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _export(name, path)
    return path


def _export(name: str, path: Path) -> None:
    """The two image models have random weights. The ViT is the size that is known as ViT-Tiny."""
    import torch
    import transformers as hf

    class Logits(torch.nn.Module):
        def __init__(self, inner: Any) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, x: Any) -> Any:
            return self.inner(x).logits

    torch.manual_seed(0)
    sizes, key, example = {0: torch.export.Dim("batch")}, "pixels", torch.randn(2, 3, 224, 224)
    if name == "distilgpt2":
        model = hf.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)
        sizes, key, example = sizes | {1: torch.export.Dim("time", max=1024)}, "ids", torch.randint(1000, (2, 8))
    else:
        if name == "resnet18":
            widths = [64, 128, 256, 512]
            config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=widths, num_labels=1000)
        else:
            config = hf.ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768, num_labels=1000)
        model = hf.AutoModelForImageClassification.from_config(config)
        for parameter in model.parameters():  # the exporter would drop biases of zero, and merge equal scales
            if parameter.ndim == 1:
                parameter.data += 0.05 * torch.randn_like(parameter)
    names = {"input_names": [key], "output_names": ["logits"]}
    torch.onnx.export(Logits(model).eval(), (example,), path, **names, dynamic_shapes=(sizes,), verbose=False)


def inputs(name: str, batch: int, tokens: int = 128) -> Inputs:
    rng = np.random.default_rng([batch, tokens])
    if name in ("resnet18", "vit"):
        return {"pixels": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    ids = rng.integers(1000, 9000, (batch, tokens))
    if name == "distilgpt2":
        return {"ids": ids}
    mask = np.arange(tokens) < rng.integers(tokens // 2, tokens, (batch, 1)) + 1
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def plait(path: Path, threads: int) -> Callable[[Inputs], np.ndarray]:
    import plait as pt

    model = pt.load(path)
    return lambda given: next(iter(model(**given).values())).numpy()


def onnxruntime(path: Path, threads: int) -> Callable[[Inputs], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda given: session.run(None, given)[0]


class Result(NamedTuple):
    inference: float
    """The median, in milliseconds."""
    memory: float
    """The peak, in MiB."""
    start: float
    """Seconds from before the runtime is imported to its first answer."""
    sample: np.ndarray


def measure(runtime: Callable[..., Any], path: Path, given: Inputs, threads: int, seconds: float) -> Result:
    sys.dont_write_bytecode = False  # or each start would pay to parse the modules that it loads
    started = time.perf_counter()
    run = runtime(path, threads)
    sample = run(given).ravel()[::97].copy()
    start, times = time.perf_counter() - started, []
    while sum(times) < seconds or (seconds and len(times) < 3):
        started = time.perf_counter()
        run(given)
        times.append(time.perf_counter() - started)
    # The peak that getrusage gives is inherited from the parent.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return Result(1e3 * statistics.median(times or [0]), int(status["VmHWM"].split()[0]) / 1024, start, sample)


def alone(fn: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(fn, *args).result()


def warm_up(path: Path, given: Inputs, threads: int, cache: Path) -> None:
    """Have Plait use that empty folder for its cache, and fill it. The first answer with no cache is printed."""
    os.environ["PLAIT_CACHE_DIR"] = str(cache)
    cold = alone(measure, plait, path, given, threads, 0)
    print(f"{cache.name}, with Plait's cache empty: {cold.start:.2f} s to the first answer, {cold.memory:.0f} MiB")


def main() -> None:
    from platformdirs import user_cache_path

    from plait.devices.cpu.threads import thread_count

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--seconds", type=float, default=3, help="for how long to repeat each inference")
    parser.add_argument("--folder", type=Path, default=user_cache_path("plait-benchmarks"))
    args, threads, ratios = parser.parse_args(), thread_count(), {}
    print(f"{threads} threads; texts have 128 tokens. Each pair is Plait, then ONNX Runtime.")
    print(f"{'model':<11}{'batch':>6}{'inference, ms':>20}{'speed':>8}{'peak, MiB':>15}{'first answer, s':>18}")
    caches = TemporaryDirectory()
    for name in args.models:
        path = alone(model_file, name, args.folder)
        warm_up(path, inputs(name, 1), threads, Path(caches.name, name))
        for batch in args.batches:
            job = path, inputs(name, batch), threads, args.seconds
            ours, theirs = alone(measure, plait, *job), alone(measure, onnxruntime, *job)
            if not np.abs(ours.sample - theirs.sample).max() <= 1e-4 * max(1, np.abs(theirs.sample).max()):
                sys.exit(f"error: the two give different answers for {name}")
            ratios.setdefault(batch, []).append(speed := theirs.inference / ours.inference)
            print(
                f"{name:<11}{batch:>6}{ours.inference:>11.1f}{theirs.inference:>9.1f}{speed:>7.2f}x"
                f"{ours.memory:>9.0f}{theirs.memory:>6.0f}{ours.start:>12.2f}{theirs.start:>6.2f}",
                flush=True,
            )
    caches.cleanup()
    for batch, speeds in ratios.items():
        print(f"At batch {batch}, Plait is {statistics.geometric_mean(speeds):.2f} times as fast (the goal is 1.1).")


if __name__ == "__main__":
    main()
