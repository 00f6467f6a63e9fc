"""Random numbers. Those made from a seed tensor are TensorFlow's own, bit for bit, by its Philox generator."""

import math
from collections.abc import Sequence
from typing import Any

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.dtypes import DType
from plait.base.errors import Unimplemented
from plait.formats.tensorflow.ops.registry import Size, Sizes, op
from plait.formats.tensorflow.ops.sizes import in_shape, part

_LOW = (1 << 32) - 1
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_SEED_KEY = (0x3EC8F720, 0x02461E29)
_PHILOX, _AUTOMATIC = 1, 3


@op("RandomUniform", has_effect=True)
def uniform(shape: Sizes, *, dtype: DType, seed: int = 0, seed2: int = 0) -> Tensor:
    return pt.random.uniform(shape, dtype=dtype)


@op("RandomStandardNormal", has_effect=True)
def normal(shape: Sizes, *, dtype: DType, seed: int = 0, seed2: int = 0) -> Tensor:
    return pt.random.normal(shape, dtype=dtype)


def _halves(*words: Tensor) -> list[Tensor]:
    return [half for word in words for half in (word & _LOW, word >> 32)]


def _philox(counter: Sequence[Tensor], key: Sequence[Any]) -> Sequence[Tensor]:
    """From four words of 32 bits, each held in 64, to four others."""
    for _ in range(_ROUNDS):
        a, b = counter[0] * _MULTIPLIERS[0], counter[2] * _MULTIPLIERS[1]
        counter = [b >> 32 ^ counter[1] ^ key[0], b & _LOW, a >> 32 ^ counter[3] ^ key[1], a & _LOW]
        key = [(word + step) & _LOW for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


@op("StatelessRandomGetKeyCounter", outputs=("key", "counter"))
def key_and_counter(seed: Tensor) -> tuple[Tensor, Tensor]:
    a, b, c, d = _philox(_halves(*pt.unstack(pt.astype(in_shape(seed, (2,)), pt.uint64))), _SEED_KEY)
    return pt.stack([a | b << 32]), pt.stack([pt.zeros_like(c), c | d << 32])


def _fractions(count: Dim, key: Tensor, counter: Tensor, algorithm: Dim, dtype: DType) -> list[Tensor]:
    """At least `count` numbers in [0, 1), dealt out to four vectors."""
    if algorithm not in (_PHILOX, _AUTOMATIC):
        raise Unimplemented(f"Plait draws by Philox, and not by algorithm {algorithm}")
    low = counter[0] + pt.arange(dims.ceil_divide(count, 4), dtype=pt.uint64)
    words = _philox(_halves(low, counter[1] + pt.astype(low < counter[0], pt.uint64)), _halves(key[0]))
    return [pt.astype(word & (1 << 23) - 1, dtype) * 2.0**-23 for word in words]


def _require_float32(dtype: DType = pt.float32) -> None:
    if dtype is not pt.float32:
        raise Unimplemented(f"the dtype {dtype}")


def _gathered(vectors: Sequence[Tensor], shape: Sizes) -> Tensor:
    return pt.reshape(part(pt.reshape(pt.stack(vectors, axis=1), -1), 0, 0, dims.product(shape)), shape)


@op("StatelessRandomUniformV2", vet=_require_float32)
def seeded_uniform(shape: Sizes, key: Tensor, counter: Tensor, algorithm: Size, *, dtype: DType = pt.float32) -> Tensor:
    return _gathered(_fractions(dims.product(shape), key, counter, algorithm, dtype), shape)


@op("StatelessRandomNormalV2", vet=_require_float32)
def seeded_normal(shape: Sizes, key: Tensor, counter: Tensor, algorithm: Size, *, dtype: DType = pt.float32) -> Tensor:
    fractions = _fractions(dims.product(shape), key, counter, algorithm, dtype)
    radii = [pt.sqrt(-2 * pt.log(pt.maximum(each, 1e-7))) for each in fractions[::2]]
    pairs = zip(radii, fractions[1::2], strict=True)
    return _gathered([radius * fn(2 * math.pi * turn) for radius, turn in pairs for fn in (pt.sin, pt.cos)], shape)
