"""Continue a prompt with GPT-2. One compiled function, with a key-value cache, reads the prompt and each new token."""

import argparse
import json
import sys
import time
from pathlib import Path

import plait as pt

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def locate(name):
    """The folder of a model, which is downloaded from Hugging Face if `name` is not one already."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=FILES))


class GPT2:
    """The model, with room in its cache for `capacity` tokens."""

    def __init__(self, folder, capacity):
        self.config = config = json.loads((folder / "config.json").read_bytes())
        if any(config.get(key, value) != value for key, value in ASSUMED.items()):
            raise ValueError(f"{folder} holds another kind of model; its config.json must have {ASSUMED}")
        if capacity > config["n_positions"]:
            raise ValueError(f"the model takes {config['n_positions']} tokens in all, not {capacity}")
        saved = pt.checkpoint.load(folder / "model.safetensors")
        self.weights = {name.removeprefix("transformer."): x.astype(pt.float32) for name, x in saved.items()}
        shape = (config["n_head"], capacity, config["n_embd"] // config["n_head"])
        self.caches = [[pt.Variable(pt.zeros(shape)) for _ in "kv"] for _ in range(config["n_layer"])]

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return pt.nn.layer_norm(x, scale, bias, self.config["layer_norm_epsilon"])

    @pt.function(signature=[pt.Spec(("count",), pt.int64), pt.Spec((), pt.int64)])
    def read(self, tokens, start):
        """Add tokens to the cache from place `start` on, and give the logits of the next one."""
        places = start + pt.arange(tokens.shape[0])
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][places]
        for layer, (keys, values) in enumerate(self.caches):
            heads, capacity, width = keys.shape
            qkv = self.linear(f"h.{layer}.attn.c_attn", self.norm(f"h.{layer}.ln_1", x))
            q, k, v = pt.permute_dims(qkv.reshape(-1, 3, heads, width), (1, 2, 0, 3))
            keys[:, places], values[:, places] = k, v
            mixed = pt.nn.attention(q, keys, values, mask=pt.arange(capacity) <= places[:, None])
            x = x + self.linear(f"h.{layer}.attn.c_proj", pt.moveaxis(mixed, 0, 1).reshape(x.shape))
            hidden = self.linear(f"h.{layer}.mlp.c_fc", self.norm(f"h.{layer}.ln_2", x))
            x = x + self.linear(f"h.{layer}.mlp.c_proj", pt.nn.gelu(hidden, approximate=True))
        return self.weights.get("lm_head.weight", self.weights["wte.weight"]) @ self.norm("ln_f", x[-1])

    def generate(self, prompt, count, temperature=0.0):
        """`count` tokens that follow those of `prompt`. At temperature 0, each is the likeliest."""
        tokens, start = pt.asarray(prompt), 0
        for _ in range(count):
            logits = self.read(tokens, pt.asarray(start))
            token = pt.random.categorical(logits / temperature) if temperature else logits.argmax()
            tokens, start = token[None], start + len(tokens)
            yield int(token)


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=60, help="the most to add")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token each time")
    args = parser.parse_args()
    if not args.prompt or args.tokens < 1 or not args.temperature >= 0:
        sys.exit("error: give a prompt, at least 1 for --tokens, and at least 0 for --temperature")
    try:
        folder = locate(args.model)
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        prompt = tokenizer.encode(args.prompt).ids
        model = GPT2(folder, len(prompt) + args.tokens)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {args.model}: {error}")

    model.read(pt.asarray(prompt), pt.asarray(0))  # compile before the clock starts
    added, started = [], time.perf_counter()
    for token in model.generate(prompt, args.tokens, args.temperature):
        added.append(token)
        if token == model.config["eos_token_id"]:
            break
    print(f"{tokenizer.decode(prompt + added)}\n\n{len(added) / (time.perf_counter() - started):.0f} tokens a second")


if __name__ == "__main__":
    main()
