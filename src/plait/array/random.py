"""Random numbers that are the same eagerly, compiled and on every device.

The generator is SplitMix64: its nth output is a hash of the state plus n times a constant, so all are made at once.
"""

import math
import secrets
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from plait.array import elementwise, statistics
from plait.array.arguments import as_axis, as_int, as_shape, located
from plait.array.checks import check
from plait.array.composite import composite
from plait.array.containers import Container
from plait.array.convert import Operand, as_tensor, paired, scalar_beside, scalar_tensor
from plait.array.creation import full, positions
from plait.array.elementwise import astype
from plait.array.indexing import take
from plait.array.manipulation import reshape
from plait.array.promotion import default_dtype, result_type
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base import dims, dtypes
from plait.base.dims import Shape
from plait.base.dtypes import DType, uint64
from plait.base.errors import FailedPrecondition, InvalidArgument
from plait.core import scope
from plait.core.spec import Spec
from plait.core.state import Cell
from plait.core.value import Value

_GAMMA = 0x9E3779B97F4A7C15
_MASK = (1 << 64) - 1
_PRECISION = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}


def _mix(z: Any) -> Any:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> shift) * factor
        z = z & _MASK if isinstance(z, int) else z
    return z ^ z >> 31


def _words(state: Tensor, shape: Shape, count: int) -> tuple[list[Tensor], Tensor]:
    """`count` tensors of random uint64, and the state after them."""
    size = Spec(shape, uint64).size
    numbers = astype(reshape(positions(size, 0, state), shape), uint64) * (count * _GAMMA & _MASK) + state
    words = [_mix(numbers + ((n + 1) * _GAMMA & _MASK)) for n in range(count)]
    return words, state + full((), size * count, dtype=uint64) * _GAMMA


def _fraction(word: Tensor, dtype: DType, shift: int = 0) -> Tensor:
    """A multiple of the dtype's precision in [0, 1), from the bits that come after the first `shift`."""
    bits = _PRECISION[dtype]
    whole = astype((word << shift if shift else word) >> 64 - bits, dtypes.int64 if bits > 31 else dtypes.int32)
    return astype(astype(whole, dtype.widened) * 2.0**-bits, dtype)


@composite()
def _offset(member: Tensor) -> Tensor:
    """How far along the stream a member of a parallel device draws. The first draws what one device would."""
    return _mix(astype(member, uint64))


def beside(x: Tensor) -> AbstractContextManager[None]:
    """Where to draw numbers for `x`, so that each member of a parallel device gets its own even with no scope."""
    return scope.changed(device=x.device) if x.device.group and not scope.current().device else nullcontext()


@composite()
def _bits(state: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    (word,), state = _words(state, shape, 1)
    return word, state


@composite()
def _uniform(state: Tensor, shape: Shape, dtype: DType) -> tuple[Tensor, Tensor]:
    (word,), state = _words(state, shape, 1)
    return _fraction(word, dtype), state


@composite()
def _normal(state: Tensor, shape: Shape, dtype: DType) -> tuple[Tensor, Tensor]:
    """By the Box-Muller transform. The radius has 32 or more bits, so the tails reach past six deviations."""
    wide = dtype.widened
    words, state = _words(state, shape, wide.itemsize // 4)
    bits = 32 if wide is dtypes.float32 else 53
    level = (
        astype(astype(words[0] >> 64 - bits, dtypes.uint32 if bits == 32 else dtypes.int64), wide) + 1
    ) * 2.0**-bits
    angle = _fraction(words[-1], wide, 32 * (len(words) == 1)) * (2 * math.pi)
    return astype(elementwise.sqrt(-2 * elementwise.log(level)) * elementwise.cos(angle), dtype), state


@composite(3)
def _between(fraction: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """What rounds up to `high` goes to `low`, which makes up for nothing rounding up to that."""
    dtype = result_type(fraction, low, high)
    start, stop = astype(low, dtype.widened), astype(high, dtype.widened)
    result = astype(fraction * (stop - start) + start, dtype)
    return elementwise.where(result == high, low, result)


@composite(2)
def _categorical(state: Tensor, logits: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The greatest logit after adding Gumbel noise."""
    scores = statistics.in_full_precision(logits)[0]
    check(statistics.max(scores, axis) > -math.inf, "the logits hold NaN, or are all -inf")
    level, state = _uniform(state, scores.shape, scores.dtype)
    noise = -elementwise.log(-elementwise.log(elementwise.maximum(level, 1e-30)))
    return statistics.argmax(scores + noise, axis), state


def _multiply_high(a: Tensor, b: Tensor) -> Tensor:
    low = (1 << 32) - 1
    middle = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    return (a >> 32) * (b >> 32) + (middle >> 32) + ((a & low) * (b >> 32) + (middle & low) >> 32)


@composite(3)
def _integers(state: Tensor, low: Tensor, largest: Tensor, shape: Shape, dtype: DType) -> tuple[Tensor, Tensor]:
    """A 128-bit fraction times the count, which leaves a bias below 2**-64 with no need to draw again."""
    (first, second), state = _words(state, shape, 2)
    count = largest + 1
    middle = first * count
    carry = astype(middle + _multiply_high(second, count) < middle, uint64)
    return astype(elementwise.where(count == 0, first, _multiply_high(first, count) + carry) + low, dtype), state


def _float_dtype(dtype: Any) -> DType:
    result = default_dtype("float") if dtype is None else dtypes.as_dtype(dtype)
    if result.kind != "float":
        raise InvalidArgument(f"the dtype must be a float, not {result}")
    return result


class Stream(Cell):
    """The storage of a generator's state, which `pt.vmap` splits among its lanes."""

    __slots__ = ()

    @staticmethod
    def split(state: Value, count: dims.Dim) -> tuple[Value, Value]:
        """The states of `count` new streams, and this one's state after making them."""
        starts, after = _bits(Tensor(state), (count,))
        return starts._value, after._value


class _State(Variable):
    __slots__ = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cell = Stream(self._cell.stored())


class Generator(Container):
    """A stream of random numbers. With no seed, it starts from the operating system's entropy."""

    def __init__(self, seed: int | None = None) -> None:
        with scope.changed(device=None):
            self.state = _State(scalar_tensor(_start(seed), uint64), trainable=False)

    def seed(self, seed: int | None = None) -> None:
        """Start the stream again."""
        self.state.assign(_start(seed))

    def _draw(self, sampler: Any, *args: Any) -> Tensor:
        active = scope.current()
        if active.placement != "silent":  # the state is no input of the user's
            with scope.changed(placement="silent"):
                return self._draw(sampler, *args)
        group = (active.device or self.state.device).group
        with self.state._cell.lock:
            if group is None:
                result, state = sampler(self.state, *args)
            else:
                result, state = sampler(self.state + (offset := _offset(group.numbers)), *args)
                state = state - offset
            self.state._cell.write(state._value)
        return result

    @located
    def uniform(self, shape: Any = (), low: Operand = 0, high: Operand = 1, *, dtype: Any = None) -> Tensor:
        """Floats spread evenly over [low, high)."""
        result = self._draw(_uniform, _shape_first(shape, low, high), _float_dtype(dtype))
        return (
            result
            if _is(low, 0) and _is(high, 1)
            else _between(result, paired(result, low)[1], paired(result, high)[1])
        )

    @located
    def normal(self, shape: Any = (), mean: Operand = 0, std: Operand = 1, *, dtype: Any = None) -> Tensor:
        """Normally distributed floats."""
        result = self._draw(_normal, _shape_first(shape, mean, std), _float_dtype(dtype))
        return result if _is(mean, 0) and _is(std, 1) else result * std + mean

    @located
    def integers(self, low: Any, high: Any, shape: Any = (), *, dtype: Any = dtypes.int64) -> Tensor:
        """Integers spread evenly over [low, high)."""
        dtype = dtypes.as_dtype(dtype)
        low, high = (n if isinstance(n, dims.Poly) else as_int(n, "a bound") for n in (low, high))
        if dtype.kind not in dtypes.INTEGER:
            raise InvalidArgument(f"the dtype must be an integer, not {dtype}")
        if isinstance(low, int) and isinstance(high, int):
            if not dtype.limits[0] <= low < high <= dtype.limits[1] + 1:
                raise InvalidArgument(f"[{low}, {high}) is empty, or does not fit in {dtype}")
            bounds = [scalar_beside(n & _MASK, self.state._cell.spec) for n in (low, high - low - 1)]
        else:
            check(full((), high) > low, "the range of random integers is empty")
            bounds = [astype(full((), n), uint64) for n in (low, high - low - 1)]
        return self._draw(_integers, *bounds, as_shape(shape), dtype)

    @located
    def categorical(self, logits: Operand, axis: int = -1) -> Tensor:
        """An index along `axis`, drawn with the probabilities `softmax(logits)`."""
        with beside(logits := as_tensor(logits)):
            return self._draw(_categorical, logits, axis)

    @located
    def permutation(self, x: Operand, axis: int = 0) -> Tensor:
        """`arange(x)` for a number, else the slices of `x` along an axis, in an order of which all are as likely."""
        from plait.array.sorting import argsort

        if isinstance(x, int | np.integer | dims.Poly):
            return argsort(self._draw(_bits, as_shape(x)))  # ties among 64 bits are too rare to bias it
        x = as_tensor(x)
        return take(x, self.permutation(x.shape[as_axis(axis, x.ndim)]), axis=axis)


def _shape_first(shape: Any, first: Operand, second: Operand) -> Shape:
    if type(second) is tuple and isinstance(shape, int | float) and isinstance(first, int | float):
        raise InvalidArgument(f"the shape goes first, unlike NumPy's; did you mean ({second}, {shape}, {first})?")
    return as_shape(shape)


def _is(operand: Operand, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number


def _start(seed: int | None) -> int:
    """Nearby seeds must not give nearby states, whose streams would overlap."""
    if seed is None and scope.current().trace is not None:
        reason = "every call of a traced function would get the same entropy; give a seed, or do this outside it"
        raise FailedPrecondition(reason).at("Generator")
    return secrets.randbits(64) if seed is None else _mix((as_int(seed, "a seed") + _GAMMA) & _MASK)


with scope.changed(**scope.PLAIN._asdict()):  # this module may first be imported in a trace or another context
    default = Generator()
seed, uniform, normal, integers = default.seed, default.uniform, default.normal, default.integers
categorical, permutation = default.categorical, default.permutation

__all__ = ["Generator", "categorical", "default", "integers", "normal", "permutation", "seed", "uniform"]
