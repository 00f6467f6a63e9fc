"""Each op as a line of Plait and a line of PyTorch, on the inputs that `inputs.py` names."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    name: str  # the op's name under `pt`, and after a space what sets this row apart from its others
    plait: str
    torch: str
    essence: Callable[[np.ndarray], np.ndarray] = np.asarray  # the part of a result on which the two must agree


def sizes(result: np.ndarray) -> np.ndarray:
    """Of vectors whose signs and order are arbitrary."""
    return np.sort(abs(result), None)


def channels_last(result: np.ndarray) -> np.ndarray:
    """Applied to the result of PyTorch alone, whose channels come second."""
    return np.moveaxis(result, 1, -1)


def spread(result: np.ndarray) -> np.ndarray:
    """Of random numbers. A small sample says nothing but its shape."""
    return np.array([*result.shape, *[result.std(), abs(result).mean()] * (result.size > 1000)])


def op(name: str, arguments: str, torch: str = "", essence: Callable = np.asarray) -> Row:
    path = name.split()[0]
    return Row(name, f"pt.{path}({arguments})", torch or f"torch.{path}({arguments})", essence)


def ops(names: str, arguments: str, space: str = "", essence: Callable = np.asarray) -> Iterator[Row]:
    """Ops that take the same arguments in both. `ours:theirs` gives one another name in PyTorch."""
    for ours, _, theirs in (name.partition(":") for name in names.split()):
        peer = {"nn.": "F."}.get(space, f"torch.{space}")
        yield op(space + ours, arguments, f"{peer}{theirs or ours}({arguments})", essence)


def syntax(name: str, code: str, torch: str = "") -> Row:
    return Row(name, code, torch or code)


def elementwise() -> Iterator[Row]:
    yield from ops("abs asinh atan ceil cos cosh erf erfc exp expm1 floor isfinite isinf isnan negative", "x")
    yield from ops("positive round sigmoid sign signbit sin sinh square tanh trunc", "x")
    yield from ops("acos asin atanh log log10 log1p log2 reciprocal sqrt tan", "unit")
    yield from ops("add atan2 copysign divide equal:eq greater greater_equal hypot less less_equal logaddexp", "x, y")
    yield from ops("maximum minimum multiply nextafter not_equal subtract", "x, y")
    yield from ops("bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor", "i, j")
    yield from ops("floor_divide remainder", "i, j")
    yield from ops("logical_and logical_or logical_xor", "p, q")
    yield from ops("conj:conj_physical imag real", "z")
    yield from [op("acosh", "big"), op("pow", "big, y"), op("pow square", "x, 2"), op("pow root", "big, 0.5")]
    yield from [op("floor_divide float", "x, big"), op("remainder float", "x, big"), op("logical_not", "p")]
    yield from [op("bitwise_invert", "i", "~i"), op("where", "p, x, y"), op("clip", "x, -0.5, 0.5")]
    yield from [op("abs complex", "z"), op("multiply complex", "z, z"), op("exp complex", "z")]
    yield op("astype", "x, pt.float64", "x.double()")
    yield op("stop_gradient", "x", "x.detach()")
    yield from [syntax("add scalar", "x + 1.5"), syntax("add row", "x + row"), syntax("add in place", "target += y")]


def reductions() -> Iterator[Row]:
    for axis, suffix in (("", ""), (", 0", " down"), (", 1", " across")):
        for row in [*ops("sum mean max:amax min:amin argmax argmin", f"x{axis}"), *ops("all any", f"p{axis}")]:
            yield row._replace(name=row.name + suffix)
    yield from [op("prod", "near_one, 1"), op("logsumexp", "x, 1"), op("count_nonzero", "x"), op("diff", "x")]
    yield from [op("std", "x, 1, correction=1"), op("var", "x, 1, correction=1")]
    yield op("cumulative_sum", "x, 1", "x.cumsum(1)")
    yield op("cumulative_sum down", "x, 0", "x.cumsum(0)")
    yield op("cumulative_prod", "near_one, 1", "near_one.cumprod(1)")


def creation() -> Iterator[Row]:
    yield from ops("empty:zeros ones zeros", "(R, C)")  # nothing in Plait is undefined, so `empty` is `zeros`
    yield from ops("empty_like:zeros_like ones_like tril triu zeros_like", "x")
    yield from [op("full", "(R, C), 1.5"), op("full_like", "x, 1.5"), op("eye", "R, C"), op("arange", "N")]
    yield from [op("linspace", "0.0, 1.0, N"), op("meshgrid", "column, row, indexing='ij'"), op("from_dlpack", "host")]
    yield op("asarray", "host", "torch.tensor(host)")


def manipulation() -> Iterator[Row]:
    yield from [op("reshape", "x, (C, R)"), op("moveaxis", "x, 0, 1"), op("broadcast_to", "row, (R, C)")]
    yield from [*ops("concat stack", "[x, y]"), *ops("permute_dims:permute", "x, (1, 0)"), op("tile", "x, (2, 1)")]
    yield from [*ops("broadcast_arrays:broadcast_tensors", "x, row"), *ops("expand_dims:unsqueeze", "x, 0")]
    yield from [op("squeeze", "x[None], 0"), op("matrix_transpose", "x", "x.mT"), op("unstack", "x", "x.unbind()")]
    yield from [op("flip", "x, axis=1", "x.flip(1)"), op("roll", "x, 2, axis=1", "x.roll(2, 1)")]
    yield op("reshape transposed", "x.mT, (-1,)")
    yield op("repeat", "x, 2, axis=0", "x.repeat_interleave(2, 0)")
    yield op("pad", "x, 1", "F.pad(x, (1, 1, 1, 1))")
    yield op("pad reflect", "x, 2, 'reflect'", "F.pad(x[None], (2, 2, 2, 2), 'reflect')[0]")


def indexing() -> Iterator[Row]:
    keys = {"row": "1", "element": "1, 2", "slice": "1:-1, ::2", "rows": "rows", "pairs": "rows, labels", "mask": "p"}
    for name, key in keys.items():
        yield syntax(f"getitem {name}", f"x[{key}]")
        yield syntax(f"setitem {name}", f"target[{key}] = 0.5")
    yield syntax("setitem rows to tensor", "target[rows] = y")
    yield syntax("setitem slice to tensor", "target[1:] = y[1:]")
    yield op("take", "x, rows, axis=0", "x.index_select(0, rows)")
    yield op("take_along_axis", "x, columns, axis=1", "x.gather(1, columns)")
    yield op("check", "big > 0, 'not positive'", "assert (big > 0).all()")


def searching() -> Iterator[Row]:
    yield op("sort", "x", "x.sort(stable=True).values")
    yield op("sort flat", "flat", "flat.sort(stable=True).values")
    yield op("argsort", "x", "x.argsort(stable=True)")
    yield op("argsort flat", "flat", "flat.argsort(stable=True)")
    yield from [op("top_k", "x, 3", "x.topk(3)"), op("searchsorted", "rising, x"), op("isin", "ids, labels")]
    yield op("nonzero", "p", "p.nonzero(as_tuple=True)")
    yield op("unique_values", "ids", "ids.unique()")
    yield op("unique_counts", "ids", "ids.unique(return_counts=True)")
    yield op("unique_inverse", "ids", "ids.unique(return_inverse=True)")
    first = "torch.full_like(n, N).scatter_reduce_(0, k, torch.arange(N), 'amin')"
    both = "ids.unique(return_inverse=True, return_counts=True)"
    yield op("unique_all", "ids", f"(lambda found, k, n: (found, {first}, k, n))(*{both})")


def linear_algebra() -> Iterator[Row]:
    yield from [op("matmul", "a, b"), op("matmul batched", "many, many"), op("matmul vector", "x, row")]
    yield from [op("tensordot", "a, b, axes=1", "torch.tensordot(a, b, 1)"), op("einsum", "'bij,bkj->bik', many, many")]
    yield op("vecdot", "x, y", "torch.linalg.vecdot(x, y)")
    for general, definite, suffix in (("a", "spd", ""), ("many", "spds", " batched")):
        for row in [
            *ops("cholesky det eigvalsh inv matrix_rank pinv slogdet", definite, "linalg."),
            *ops("eig eigh eigvals qr svd svdvals", general, "linalg.", sizes),
            op("linalg.solve", f"{definite}, {general}"),
            op("linalg.matrix_power", f"{general}, 3"),
        ]:
            yield row._replace(name=row.name + suffix)
    yield from [*ops("diagonal matrix_norm vector_norm", "x", "linalg."), op("linalg.cross", "u, v")]
    yield from [op("linalg.outer", "column, row", "column.outer(row)"), op("linalg.trace", "x", "x.trace()")]


def fourier() -> Iterator[Row]:
    yield from ops("fft fftn hfft ifft ifftn irfft irfftn", "z", "fft.")
    yield from ops("fftshift ifftshift ihfft rfft rfftn", "x", "fft.")
    yield from ops("fftfreq rfftfreq", "N", "fft.")


def neural() -> Iterator[Row]:
    yield from ops("elu gelu leaky_relu log_sigmoid:logsigmoid relu silu softplus", "x", "nn.")
    yield from ops("log_softmax softmax", "x, -1", "nn.")
    yield from ops("huber_loss l1_loss mse_loss", "x, y", "nn.")
    yield from ops("binary_cross_entropy:binary_cross_entropy_with_logits", "x, unit", "nn.")
    yield from [*ops("cross_entropy", "x, labels", "nn."), *ops("embedding", "rows, x", "nn.")]
    yield op("nn.one_hot", "labels, C, dtype=pt.int64", "F.one_hot(labels, C)")
    yield op("nn.linear", "a, b, b1", "torch.addmm(b1, a, b)")
    yield op("nn.layer_norm", "x, row, bias", "F.layer_norm(x, (C,), row, bias)")
    yield op("nn.rms_norm", "x, row", "F.rms_norm(x, (C,), row, 1e-6)")
    yield op("nn.batch_norm", "x, row, bias", "F.batch_norm(x, None, None, row, bias, True)")
    yield op("nn.dropout", "x, 0.25", "F.dropout(x, 0.25)", spread)
    yield op("nn.sliding_windows", "x, 3", "x.unfold(-1, 3, 1)")
    yield op("nn.gru_cell", "a, h, w3, u3", "torch.gru_cell(a, h, w3, u3)")
    yield op("nn.lstm_cell", "a, h, c, w4, u4", "torch.lstm_cell(a, (h, c), w4, u4)")
    one_layer = "False, 1, 0.0, False, False, False"
    yield Row("nn.gru", "pt.nn.gru(steps, h, w3, u3)[0]", f"torch.gru(steps, h[None], (w3, u3), {one_layer})[0]")
    start = "(h[None], c[None])"
    yield Row("nn.lstm", "pt.nn.lstm(steps, h, c, w4, u4)[0]", f"torch.lstm(steps, {start}, (w4, u4), {one_layer})[0]")
    three = "queries, keys, values"
    yield op("nn.attention", f"{three}, causal=True", f"F.scaled_dot_product_attention({three}, is_causal=True)")
    for rank, x, w in (("1d", "signal", "taps"), ("2d", "image", "filters")):
        yield op(f"nn.conv{rank}", f"{x}, {w}", f"F.conv{rank}({x}, {w}, padding=1)", channels_last)
        yield from ops(f"avg_pool{rank} max_pool{rank}", f"{x}, 2", "nn.", channels_last)


def random() -> Iterator[Row]:
    yield op("random.uniform", "(R, C)", "torch.rand(R, C)", spread)
    yield op("random.normal", "(R, C)", "torch.randn(R, C)", spread)
    yield op("random.integers", "0, 100, (R, C)", "torch.randint(0, 100, (R, C))", spread)
    yield op("random.permutation", "N", "torch.randperm(N)", spread)
    yield op("random.categorical", "x", "x.softmax(-1).multinomial(1)[:, 0]", spread)
    theirs = {"glorot": "xavier", "he": "kaiming"}
    for name in ("glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "orthogonal"):
        author = name.partition("_")[0]
        peer = name.replace(author, theirs.get(author, author), 1)
        yield op(f"nn.init.{name}", "(S, S)", f"torch.nn.init.{peer}_(torch.empty(S, S))", spread)


_GROUPS = elementwise, reductions, creation, manipulation, indexing, searching, linear_algebra, fourier, neural, random
ROWS = {row.name: row for group in _GROUPS for row in group()}
