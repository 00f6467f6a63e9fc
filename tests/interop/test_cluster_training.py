"""examples/train_cluster.py, shrunk to a size that trains in a moment."""

import importlib
import os
import random
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import plait as pt

SIZES = {"BATCH": 6, "CONTEXT": 8, "WIDTH": 16, "HEADS": 2, "LAYERS": 1}
IDS = np.tile(np.random.default_rng(0).permutation(20), 10)
STEPS, KILLS = 400, 50


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    example = importlib.import_module("train_cluster")
    for name, size in SIZES.items():
        monkeypatch.setattr(example.train_lm, name, size)
    monkeypatch.setattr(example, "SAVE_EVERY", 3)
    return example


def children():
    return {pid for task in Path("/proc/self/task").iterdir() for pid in (task / "children").read_text().split()}


def kill(process):
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(process, signal.SIGKILL)
    os.close(process)


def test_fifty_kills_leave_the_weights_of_an_unbroken_run(example, tmp_path, capsys):
    chance, earlier, timers, pids = random.Random(0), children(), [], set()
    with pt.cluster.local(workers=2) as cluster:
        losses = [loss for _, loss in example.train(cluster, IDS, STEPS, tmp_path / "unbroken")]
        planned, victim = sorted(chance.sample(range(1, STEPS - 50), KILLS)), None
        for number, loss in example.train(cluster, IDS, STEPS, tmp_path / "broken"):
            assert loss == losses[number - 1]
            pids.update(cluster.pids)
            if planned and number >= planned[0] and victim not in cluster.pids:
                del planned[0]
                victim = chance.choice(cluster.pids)
                timers.append(threading.Timer(chance.uniform(0, 0.004), kill, [os.pidfd_open(victim)]))
                timers[-1].start()
    assert (len(timers), len(pids)) == (KILLS, KILLS + 2)
    assert capsys.readouterr().err.count("recovering") == KILLS
    assert losses[-1] < losses[0] / 10
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "unbroken").read_bytes()
    assert children() == earlier and sorted(os.listdir(tmp_path)) == ["broken", "unbroken"]


def test_the_command_trains_on_three_workers_as_on_one(example, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 5)
    weights = []
    for workers in ("1", "3"):
        options = ["--text", text, "--steps", 4, "--workers", workers, "--checkpoint", tmp_path / workers]
        monkeypatch.setattr(sys, "argv", ["train_cluster.py", *map(str, options)])
        example.main()
        assert "step 4 loss" in capsys.readouterr().out
        weights.append(pt.checkpoint.load(tmp_path / workers))
    names = [name for name in weights[0] if name.startswith("model") and name.endswith("weight")]
    assert len(names) >= 7
    for name in names:
        np.testing.assert_allclose(weights[0][name], weights[1][name], atol=1e-4, err_msg=name)
