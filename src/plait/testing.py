"""Checks for tests: of values against a reference, and of derivatives against finite differences."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.array import statistics, tree
from plait.array.convert import as_tensor, asarray
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.errors import InvalidArgument
from plait.transforms.autodiff import vjp
from plait.transforms.forward import jvp
from plait.transforms.rules import is_inexact

__all__ = ["assert_close", "check_grads", "numerical_grad"]

_STEP = 6e-6  # about the cube root of float64's precision, which balances rounding and truncation
_TOLERANCES = {dtypes.bfloat16: 2e-2, dtypes.float16: 2e-3, dtypes.float32: 1e-5, dtypes.complex64: 1e-5}


def _array(leaf: Any) -> np.ndarray:
    """In 64 bits, if it is a float."""
    array = leaf.numpy() if isinstance(leaf, Tensor) else np.asarray(leaf)
    dtype = dtypes.from_numpy(array.dtype)
    return array.astype(dtypes.promote(dtype, dtypes.float64).dtype) if dtype.kind in dtypes.INEXACT else array


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None, what: str = ""
) -> None:
    """Raise `AssertionError`, naming the worst entry, unless two trees have one structure, shapes and near values.

    Floats may differ by `atol + rtol * abs(expected)`; both default to a few roundings of `actual`'s dtype. NaNs and
    infinities must be at the same places. All else must be equal.
    """
    leaves, structure = tree.flatten(actual)
    try:
        references = tree.matching_leaves(structure, expected)
    except InvalidArgument as error:
        raise AssertionError(f"{what}{error}") from None
    for path, leaf, reference in zip(structure.paths(), leaves, references, strict=True):
        where = what + "".join(f"[{step!r}]" for step in path) + ": " * bool(path)
        got, wanted = _array(leaf), _array(reference)
        if got.shape != wanted.shape:
            raise AssertionError(f"{where}the shape is {got.shape}, but should be {wanted.shape}")
        excess = np.asarray(got != wanted, float)
        if got.dtype.kind in "fc":
            usual = _TOLERANCES.get(dtypes.as_dtype(getattr(leaf, "dtype", dtypes.float64)), 1e-12)
            with np.errstate(all="ignore"):
                allowed = (usual if atol is None else atol) + (usual if rtol is None else rtol) * np.abs(wanted)
                excess = np.nan_to_num(np.abs(got - wanted) - allowed, nan=np.inf, posinf=np.inf)
            excess = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, excess)
        if (excess > 0).any():
            worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            raise AssertionError(
                f"{where}{np.count_nonzero(excess > 0)} of {got.size} entries differ; "
                f"the worst, at {worst}, is {got[worst]} but should be {wanted[worst]}"
            )


def _widened(given: Any) -> Any:
    """Every float in the tree as a tensor of 64 bits."""
    return tree.map(
        lambda x: asarray(_array(x)) if isinstance(x, Tensor | np.ndarray | np.inexact | float | complex) else x, given
    )


def _slope(total: Callable[[np.ndarray], float], x: np.ndarray, index: tuple[int, ...], direction: complex) -> float:
    """Near zero, a step in proportion to `x` suits `log` and is lost in `exp`; so both sizes are tried."""

    def difference(step: float) -> tuple[float, float]:
        """The quotient, and the error that rounding may have put in it."""
        above, below = x.copy(), x.copy()
        above[index] += step * direction
        below[index] -= step * direction
        high, low, width = total(above), total(below), float(abs(above[index] - below[index]))
        return (high - low) / width, 4e-16 * (abs(high) + abs(low)) / width

    size = float(abs(x[index]))
    wide, _ = difference(_STEP * max(size, 1))
    if not 1e-300 < size < 0.01:
        return wide
    narrow, noise = difference(_STEP * size)
    return wide if abs(wide - narrow) <= 8 * noise or not math.isfinite(narrow) else narrow


def numerical_grad(fn: Callable[..., Any], *args: Any, wrt: int = 0) -> Any:
    """The gradient of `sum(fn(*args))` for the argument at `wrt`, by central differences in float64.

    For a complex entry it is the slope along the real axis, less `1j` times the slope along the imaginary axis.
    """
    if not -len(args) <= wrt < len(args):
        raise InvalidArgument(f"wrt={wrt} does not name one of {len(args)} arguments").at("numerical_grad")
    given = list(_widened(args))
    leaves, structure = tree.flatten(given[wrt])
    if not all(isinstance(leaf, Tensor) and is_inexact(leaf) for leaf in leaves):
        raise InvalidArgument("only floats have gradients").at("numerical_grad")

    def gradient(position: int) -> Tensor:
        def total(moved: np.ndarray) -> float:
            own = [asarray(moved if n == position else leaf) for n, leaf in enumerate(leaves)]
            given[wrt] = structure.unflatten(own)
            return float(sum(_array(leaf).real.sum() for leaf in tree.leaves(fn(*given))))

        x = leaves[position].numpy()
        result = np.zeros_like(x)
        with np.errstate(all="ignore"):
            for index in np.ndindex(x.shape):
                result[index] = _slope(total, x, index, 1)
                if x.dtype.kind == "c":
                    result[index] -= 1j * _slope(total, x, index, 1j)
        return asarray(result)

    return structure.unflatten(map(gradient, range(len(leaves))))


def check_grads(
    fn: Callable[..., Any],
    *args: Any,
    order: int = 1,
    modes: Sequence[str] = ("forward", "reverse"),
    rtol: float = 1e-5,
    atol: float = 1e-6,
) -> None:
    """Raise `AssertionError` with the worst entry unless the derivatives of `fn` match finite differences in float64.

    Every float among the arguments is an input. With `order=2`, the derivatives' own derivatives are checked too.
    """
    if order < 1 or not modes or not set(modes) <= {"forward", "reverse"}:
        raise InvalidArgument("the order must be 1 or more, and the modes 'forward', 'reverse' or both").at(
            "check_grads"
        )
    leaves, structure = tree.flatten(_widened(args))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and is_inexact(leaf)]

    def flat(inputs: list[Tensor]) -> list[Tensor]:
        given = dict(enumerate(leaves)) | dict(zip(places, map(asarray, inputs), strict=True))
        return list(filter(is_inexact, map(as_tensor, tree.leaves(fn(*structure.unflatten(given.values()))))))

    _check(flat, [leaves[n] for n in places], order, modes, {"rtol": rtol, "atol": atol}, "")


def _check(
    fn: Callable[[list[Tensor]], list[Tensor]],
    inputs: list[Tensor],
    order: int,
    modes: Sequence[str],
    tolerances: dict[str, Any],
    subject: str,
) -> None:
    """Each mode is compared with differences of `fn` itself, along a random direction on one side and every entry."""
    random = np.random.default_rng(order)

    def like(x: Tensor) -> Tensor:
        real, imaginary = random.normal(size=(2, *x.shape))
        return asarray(np.asarray(real + 1j * imaginary if x.dtype.kind == "complex" else real), dtype=x.dtype)

    tangents, cotangents = list(map(like, inputs)), list(map(like, fn(inputs)))
    if not tangents or not cotangents:
        raise InvalidArgument("the function must have a float among its arguments and its results").at("check_grads")
    derivatives = {
        "forward": lambda xs: jvp(fn, (xs,), (tangents,))[1],
        "reverse": lambda xs: vjp(fn, xs)[1](cotangents)[0],
    }
    for mode in modes:
        if mode == "reverse":
            expected = numerical_grad(
                lambda xs: [statistics.sum(y * c) for y, c in zip(fn(xs), cotangents, strict=True)], inputs
            )
        else:
            expected = _directional(fn, inputs, tangents)
        name = f"the {mode}-mode derivative{subject}"
        assert_close(
            derivatives[mode](inputs),
            expected,
            **tolerances,
            what=f"{name}, {'input' if mode == 'reverse' else 'result'} ",
        )
        if order > 1:
            _check(derivatives[mode], inputs, order - 1, modes, tolerances, f" of {name}")


def _directional(fn: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor], tangents: list[Tensor]) -> list[Any]:
    above, below = (fn([x + sign * _STEP * t for x, t in zip(inputs, tangents, strict=True)]) for sign in (1, -1))
    with np.errstate(all="ignore"):
        return [(_array(a) - _array(b)) / (2 * _STEP) for a, b in zip(above, below, strict=True)]
