"""The main example, shrunk to a size that trains in a moment."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import plait as pt
from examples import train_lm

SIZES = {"BATCH": 4, "CONTEXT": 8, "WIDTH": 16, "HEADS": 2, "LAYERS": 1}
TEXT = "the quick brown fox\njumps over the lazy dög\n" * 5
STALLING = f"""
import time
from examples import train_lm

def track(steps, *_, **__):
    yield from steps[:250]
    print("stalled", flush=True)
    time.sleep(60)

vars(train_lm).update({SIZES}, track=track)
train_lm.main()
"""


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_bytes(TEXT.encode())
    return path


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*args):
        for name, size in SIZES.items():
            monkeypatch.setattr(train_lm, name, size)
        monkeypatch.setattr(sys, "argv", ["train_lm.py", *map(str, args)])
        train_lm.main()
        return capsys.readouterr().out

    return run


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+) loss (\S+)$", output, re.MULTILINE)}


def test_a_killed_run_resumes_and_ends_with_the_bits_of_an_unbroken_one(run, text, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    options = ["--text", text, "--steps", "1000", "--checkpoint"]
    unbroken = run(*options, whole)
    assert losses(unbroken)[1000] < 0.5
    assert "brown fox" in unbroken
    assert re.search(r"\d tokens a second", unbroken)

    command = [sys.executable, "-c", STALLING, *options, broken]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as process:
        assert "stalled\n" in process.stdout
        process.kill()

    resumed = run(*options, broken)
    assert losses(resumed) == {step: loss for step, loss in losses(unbroken).items() if step > 200}
    assert broken.read_bytes() == whole.read_bytes()
    assert resumed.split("\n\n", 1)[1].rsplit("\n\n", 1)[0] in unbroken

    for other in (TEXT[::-1], TEXT + "#"):
        text.write_bytes(other.encode())
        with pytest.raises(SystemExit, match="trained on another text"):
            run(*options, broken)


def test_bfloat16_learns_with_float32_weights(run, text, tmp_path):
    assert losses(run("--text", text, "--steps", 400, "--bfloat16", "--checkpoint", tmp_path / "saved"))[400] < 1
    assert pt.checkpoint.load(tmp_path / "saved")["model.head.weight"].dtype is pt.float32


def test_line_endings_and_a_byte_order_mark_make_no_difference(text):
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert train_lm.read_text(text) == TEXT


def test_the_default_text_is_the_language_reference():
    assert "assignment" in train_lm.read_text(None)


@pytest.mark.parametrize(
    ("contents", "options", "reason"),
    [
        (b"", [], "has 0 characters"),
        (b"12345678", [], "has 8 characters"),
        (bytes(range(256)), [], "as UTF-8"),
        (TEXT.replace("ö", "o").encode("utf-16-le"), [], "NUL bytes"),
        (None, ["--text", "absent"], "cannot read absent"),
        (None, ["--text", "."], "cannot read"),
        (None, ["--steps", "0"], "at least 1"),
        (None, ["--device", "CPU:9"], "no device"),
        (None, ["--checkpoint", "text.txt"], "not safetensors"),
        (None, ["--checkpoint", "."], "is a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(run, text, monkeypatch, contents, options, reason):
    monkeypatch.chdir(text.parent)
    if contents is not None:
        text.write_bytes(contents)
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{reason}.*\Z"):
        run("--text", text, *options)
