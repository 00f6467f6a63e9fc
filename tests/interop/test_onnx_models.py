"""Real models against ONNX Runtime. Set PLAIT_TEST_MODELS to a folder to keep the exported files between runs."""

import os
import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import plait as pt
from benchmarks import models, serving
from plait.devices.cpu.native import Native

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytest.importorskip("huggingface_hub")


def assert_matches(result, expected):
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", models.NAMES)
def test_one_compile_serves_eight_threads_and_every_size(name, tmp_path, monkeypatch):
    folder = Path(os.environ.get("PLAIT_TEST_MODELS", tmp_path))
    for package in ("torch", "transformers", "onnxscript") * (name != "minilm" and not any(folder.glob(f"{name}.*"))):
        pytest.importorskip(package)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = models.model_file(name, folder)
    given = [models.inputs(name, *sizes) for sizes in [(1, 1), (2, 7), (1, 40), (3, 16)]]
    expected = list(map(models.onnxruntime(path, 1), given))
    ours = serving.plait(path, 1)
    compiled, compile_ = [], Native.compile
    monkeypatch.setattr(Native, "compile", lambda self, *args: compiled.append(self) or compile_(self, *args))
    with ThreadPoolExecutor(8) as threads:
        for result, wanted in zip(threads.map(ours, given * 4), expected * 4, strict=True):
            assert_matches(result, wanted)
    assert len(compiled) == 1


def test_an_imported_model_can_be_exported_again(tmp_path):
    path, given = models.model_file("minilm", tmp_path), models.inputs("minilm", 2, 9)
    pt.save(again := tmp_path / "again.onnx", pt.load(path))
    onnx.checker.check_model(again)
    assert_matches(models.onnxruntime(again, 1)(given), models.onnxruntime(path, 1)(given))


def test_the_example_fine_tunes_a_model_that_onnx_runtime_can_serve(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tokenizers")
    from examples import fine_tune

    monkeypatch.setattr(sys, "argv", ["fine_tune.py", "--output", str(path := tmp_path / "tuned.onnx")])
    fine_tune.main()
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 3
    tokens = [x.numpy() for x in fine_tune.tokenized(list(fine_tune.UNSEEN))]
    logits = models.onnxruntime(path, 1)(dict(zip(["ids", "mask"], tokens, strict=True)))
    assert [fine_tune.TEAMS[n] for n in logits.argmax(-1)] == list(fine_tune.UNSEEN.values())
    tuned, original = pt.load(path).variables, pt.load(models.model_file("minilm", tmp_path)).variables
    name = "embeddings.LayerNorm.weight"
    assert 0 < pt.abs(tuned[f"encoder.variables.{name}"] - original[name]).max() < 0.01
