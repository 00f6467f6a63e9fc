"""examples/gpt2.py against transformers, on distilgpt2 from Hugging Face."""

import sys

import numpy as np
import pytest

import plait as pt
from examples import gpt2

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

NAME, PROMPT = "distilbert/distilgpt2", "Café owners in Zürich say that the best way to start a day is"


@pytest.fixture(scope="module")
def peer():
    folder = gpt2.locate(NAME)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    return folder, tokenizer, transformers.GPT2LMHeadModel.from_pretrained(folder).eval().requires_grad_(False)


def test_logits_match_for_a_prompt_and_for_each_later_token(peer):
    folder, tokenizer, theirs = peer
    tokens = tokenizer.encode(PROMPT)
    expected, ours = theirs(torch.tensor([tokens])).logits[0].numpy(), gpt2.GPT2(folder, len(tokens) + 10)
    for start, stop in [(0, 7), *[(n, n + 1) for n in range(7, len(tokens))]]:
        logits = ours.read(pt.asarray(tokens[start:stop]), pt.asarray(start))
        np.testing.assert_allclose(logits.numpy(), expected[stop - 1], rtol=0, atol=1e-3, strict=True)


def test_the_command_writes_the_same_text(peer, monkeypatch, capsys):
    _, tokenizer, theirs = peer
    tokens = theirs.generate(torch.tensor([tokenizer.encode(PROMPT)]), max_new_tokens=10, do_sample=False)
    monkeypatch.setattr(sys, "argv", ["gpt2.py", PROMPT, "--model", NAME, "--tokens", "10", "--temperature", "0"])
    gpt2.main()
    assert capsys.readouterr().out.startswith(f"{tokenizer.decode(tokens[0])}\n\n")
