"""The other examples reach their goals."""

import json
import re

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import softmax

import plait as pt
from examples import digits_cnn, fit_ode, gpt2


def test_the_cnn_reads_unseen_digits(capsys):
    digits_cnn.main()
    assert float(re.search(r"([\d.]+)% of", capsys.readouterr().out)[1]) > 97


def test_the_ode_is_solved_and_its_rates_are_recovered(capsys):
    a, b, c, d = fit_ode.TRUE_RATES
    times = fit_ode.DT * np.arange(1, fit_ode.STEPS + 1)
    exact = solve_ivp(lambda t, y: y * [a - b * y[1], c * y[0] - d], (0, 16), fit_ode.START, t_eval=times, rtol=1e-10)
    simulated = pt.function(fit_ode.simulate)(fit_ode.TRUE_RATES).numpy()
    np.testing.assert_allclose(simulated, exact.y.T, rtol=1e-4, strict=True)
    fit_ode.main()
    fitted = capsys.readouterr().out.split("fitted")[1].split()
    np.testing.assert_allclose(np.array(fitted, float), fit_ode.TRUE_RATES, rtol=0.02)


def gpt2_in_numpy(weights, tokens):
    """The last logits of a one-layer model with two heads, computed with no cache."""

    def linear(name, x):
        return x @ weights[f"h.0.{name}.weight"] + weights[f"h.0.{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    parts, future = np.split(linear("attn.c_attn", norm("h.0.ln_1", x)), 6, -1), np.triu(np.full(len(x), -np.inf), 1)
    heads = [softmax(q @ k.T / 2 + future, -1) @ v for q, k, v in (parts[::2], parts[1::2])]
    x = x + linear("attn.c_proj", np.hstack(heads))
    h = linear("mlp.c_fc", norm("h.0.ln_2", x))
    x = x + linear("mlp.c_proj", h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))))
    return weights["wte.weight"] @ norm("ln_f", x[-1])


def test_gpt2_generates_from_a_folder_with_one_trace(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"wte": (30, 8), "wpe": (12, 8), "ln_f": (8,), "h.0.ln_1": (8,), "h.0.ln_2": (8,)}
    shapes |= {
        "h.0.attn.c_attn": (8, 24),
        "h.0.attn.c_proj": (8, 8),
        "h.0.mlp.c_fc": (8, 32),
        "h.0.mlp.c_proj": (32, 8),
    }
    weights = {f"{name}.weight": rng.normal(size=shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": rng.normal(size=shape[-1]) for name, shape in shapes.items()}
    config = {"n_positions": 12, "n_head": 2, "n_embd": 8, "n_layer": 1, "layer_norm_epsilon": 1e-5}
    pt.checkpoint.save(tmp_path / "model.safetensors", weights)
    (tmp_path / "config.json").write_text(json.dumps(config))

    model, misses = gpt2.GPT2(gpt2.locate(tmp_path), 12), pt.context().cache_stats()["misses"]
    for tokens in ([5, 1, 7, 7], [2]):  # the second finds the first's keys in the cache
        for token in model.generate(list(tokens), 7):
            assert token == gpt2_in_numpy(weights, tokens).argmax()
            tokens.append(token)
        logits = model.read(pt.asarray(tokens[-1:]), pt.asarray(len(tokens) - 1))
        np.testing.assert_allclose(logits.numpy(), gpt2_in_numpy(weights, tokens), atol=1e-4)
    assert pt.context().cache_stats()["misses"] == misses + 1
    with pytest.raises(ValueError, match="12 tokens in all"):
        gpt2.GPT2(tmp_path, 13)
