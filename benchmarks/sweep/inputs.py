"""The names that the table's expressions use: sizes, and seeded arrays."""

import zlib
from typing import Any

import numpy as np

SIZES = {
    # rows, columns, the side of one matrix, a count and side of many, an image's side, channels, and a batch
    "small": {"R": 5, "C": 7, "S": 6, "M": 3, "K": 4, "H": 4, "D": 3, "B": 2},
    "large": {"R": 1100, "C": 900, "S": 300, "M": 500, "K": 16, "H": 40, "D": 48, "B": 12},
}


def draw(name: str, size: str) -> Any:
    """The size or array of that name. For any other name, None."""
    if name in SIZES[size]:
        return SIZES[size][name]
    R, C, S, M, K, H, D, B = SIZES[size].values()
    rng = np.random.default_rng(zlib.crc32(name.encode()))

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def weights(*shape: int) -> np.ndarray:
        return normal(*shape) * float(np.prod(shape[:-1])) ** -0.5

    def definite(a: np.ndarray) -> np.ndarray:
        return (a @ a.mT + np.eye(a.shape[-1], dtype=a.dtype)) * 0.54  # which keeps the determinant in range

    recipes = {
        "N": lambda: R * C,
        "x y target": lambda: normal(R, C),
        "flat": lambda: normal(R * C),
        "row bias": lambda: normal(C),
        "column": lambda: normal(R),
        "rising": lambda: np.sort(normal(C)),
        "unit": lambda: rng.uniform(0.05, 0.95, (R, C)).astype(np.float32),
        "big": lambda: rng.uniform(1.5, 9, (R, C)).astype(np.float32),
        "near_one": lambda: 1 + 0.01 * normal(R, C),
        "z": lambda: normal(R, C) + 1j * normal(R, C),
        "i j": lambda: rng.integers(1, 20, (R, C)),
        "ids": lambda: rng.integers(R, size=R * C),
        "p q": lambda: rng.random((R, C)) < 0.5,
        "rows": lambda: rng.permutation(R),
        "labels": lambda: rng.integers(C, size=R),
        "columns": lambda: rng.integers(C, size=(R, C)),
        "host": lambda: normal(R, C),
        "u v": lambda: normal(R * C // 3, 3),
        "a b": lambda: weights(S, S),
        "spd": lambda: definite(weights(S, S)),
        "many": lambda: weights(M, K, K),
        "spds": lambda: definite(weights(M, K, K)),
        "signal": lambda: normal(B, H * H, D),
        "image": lambda: normal(B, H, H, D),
        "taps": lambda: weights(3, D, D),
        "filters": lambda: weights(3, 3, D, D),
        "queries keys values": lambda: normal(B, 2, S, K),
        "h c": lambda: normal(S, S),
        "steps": lambda: normal(B, S, S),
        "w3 u3": lambda: weights(S, 3 * S),
        "w4 u4": lambda: weights(S, 4 * S),
        "b1": lambda: normal(S),
    }
    return next((recipe() for names, recipe in recipes.items() if name in names.split()), None)


def for_torch(name: str, array: np.ndarray) -> np.ndarray:
    """Channels come second, though they stay last in memory, which is PyTorch's fastest; weights are (out, in, ...)."""
    if name in ("signal", "image"):
        return np.moveaxis(array, -1, 1)
    if name in ("taps", "filters", "w3", "u3", "w4", "u4"):
        return np.moveaxis(np.moveaxis(array, -1, 0).copy(), -1, 1)
    return array
