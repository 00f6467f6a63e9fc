import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import plait as pt


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    yield importlib.import_module
    for name in ("train_lm", "data_parallel"):
        sys.modules.pop(name, None)


@pytest.fixture
def data_parallel(example):
    train_lm = example("train_lm")
    train_lm.BATCH, train_lm.CONTEXT, train_lm.WIDTH, train_lm.HEADS, train_lm.LAYERS = 4, 8, 8, 2, 1
    return example("data_parallel")


def test_the_counting_device(example, capsys):
    with pt.Context():
        example("counting_device").main()
    dot = re.search(r"dot +(\S+) +(\S+)", capsys.readouterr().out).groups()
    assert dot == (f"{2 * 2 * 32 * 784 * 10:,}", f"{2 * 4 * (32 * 784 + 784 * 10 + 32 * 10):,}")


def test_the_low_precision_device(example, capsys):
    module, data = example("low_precision_device"), np.random.default_rng(0).normal(size=99).astype(np.float32)
    with pt.Context():
        x = pt.asarray(data, device=pt.register_device(module.LowPrecision(7)))
        narrow = pt.asarray(data).astype(pt.bfloat16)
        assert pt.function(lambda x: x * x + x)(x).tolist() == (narrow * narrow + narrow).tolist()
    module.main()
    errors = list(map(float, re.findall(r"error (\S+)", capsys.readouterr().out)))
    assert errors == sorted(errors) and errors[0] < 1e-5 < 1e-2 < errors[-1]


def test_the_pass(example, capsys):
    example("rewrite_pass").main()
    without, with_pass, graph = capsys.readouterr().out.split("\n", 2)
    assert "[0. " in without and "[9.357" in with_pass and "log1p(" in graph and "log(" not in graph


def test_data_parallel_training_matches_one_device(data_parallel):
    batches = np.random.default_rng(0).integers(0, 11, (5, 4, 9))
    with pt.Context(cpus=2):
        pt.random.seed(0)
        both, whole = pt.ParallelDevice(["CPU:0", "CPU:1"]), data_parallel.Transformer(11)
        split = both.replicate(whole)
        # The gradient of the keys' bias is only rounding error, which the usual eps would blow up to a whole step.
        one, two = (
            data_parallel.training_step(x, pt.optim.Adam(x, 1e-2, eps=1e-3), x is split) for x in (whole, split)
        )
        pairs = [(one(batch), two(both.shard(batch))) for batch in batches]
        for wanted, actual in [*pairs, *zip(whole.parameters(), split.parameters(), strict=True)]:
            first, second = (part.numpy() for part in both.unpack(actual))
            assert first.tobytes() == second.tobytes()
            np.testing.assert_allclose(first, wanted.numpy(), rtol=1e-5, atol=1e-5)


def test_data_parallel_training_learns(data_parallel, monkeypatch, capsys, tmp_path):
    (text := tmp_path / "text").write_text("abcdefghijk" * 9)
    monkeypatch.setattr(sys, "argv", ["data_parallel.py", "--steps", "200", "--text", str(text)])
    data_parallel.main()
    assert float(re.search(r"step 200 loss (\S+)", capsys.readouterr().out)[1]) < 0.3
