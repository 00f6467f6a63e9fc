"""Times ONNX models in Plait beside ONNX Runtime. Run it as `python -m benchmarks.models`.

Texts have 128 tokens. The models are fetched, or exported from PyTorch, on the first run.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving import Inputs, compare

NAMES = ["minilm", "resnet18", "vit", "distilgpt2"]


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


def onnxruntime(path: Path, threads: int) -> Callable[[Inputs], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda given: session.run(None, given)[0]


if __name__ == "__main__":
    compare(__doc__, NAMES, {"ONNX Runtime": onnxruntime}, model_file, inputs)
