"""Seeded random programs, whose eager and compiled results must be NumPy's.

A program is grown one op at a time on real data, for several calls at once. Most programs are *exact*: floats are
rounded to small integers before a sum, so every order of adding gives the same bits and no tolerance can hide a
fault. The rest are *smooth*: they are in float64, and their derivatives are checked against finite differences.

To add an op, write a function under `@op` that picks its attributes and calls `program.apply`.
For a long run: `python tests/random_programs.py 0 5000 [--device CPU:0]`.
"""

import argparse
import hashlib
import math
import operator
import random
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

import plait as pt
from plait.compiler import fingerprint, scans
from plait.compiler.cpu import nests, target
from plait.compiler.llvm.pieces import Effort
from plait.transforms.guards import Recorder

F32, F64, I64, BOOL, BF16 = map(np.dtype, ["float32", "float64", "int64", "bool", ml_dtypes.bfloat16])
FLOATS = [F32, F64, np.dtype("float16"), BF16]
INTEGERS = [np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES = [F32] * 12 + FLOATS * 2 + INTEGERS + [BOOL]
EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 1e-7, 3e38, -65504.0, 0.5]
SIZES = {
    "small": [0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 12, 16, 17, 33],
    "large": [1, 2, 3, 4, 6, 8, 16, 31, 48, 64, 65, 96, 100, 128, 130, 200, 257, 384, 700, 1031, 5000, 40_000],
}
MAX_ELEMENTS = 300_000
LENGTHS = [3, 6, 6, 10, 10, 16, 24]
WRAPPERS = ["plain"] * 8 + ["cond", "scan", "while_loop", "vmap"]


class Unfit(Exception):
    """These operands do not suit the op, or its result would not be exact."""


def require(condition):
    if not condition:
        raise Unfit


@dataclass(eq=False)
class Item:
    """A value of a program, with what NumPy gives for it in each call."""

    name: str
    arrays: list[np.ndarray]
    run: Callable | None = None  # `(xp, *operands)`, where xp is pt or np; None for an input
    operands: tuple["Item", ...] = ()
    text: str = ""

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def ndim(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        """Each size is an int, or a tuple with one for each call if they differ."""
        sizes = zip(*[array.shape for array in self.arrays], strict=True)
        return tuple(size[0] if len(set(size)) == 1 else size for size in sizes)


class Program:
    def __init__(self, seed, wrappers=WRAPPERS):
        self.seed, self.random, self.rng = seed, random.Random(seed), np.random.default_rng(seed)
        self.pick, self.wrapper = self.random.choice, self.random.choice(wrappers)
        self.is_smooth, self.has_edges = self.chance(0.25), self.chance(0.3)
        self.sizes = [self.pick(SIZES["large" if seed % 2 else "small"]) for _ in range(4)]
        self.calls, self.names = 1 if self.wrapper == "plain" else 3, {}
        if self.wrapper in ("plain", "cond") and self.chance(0.35):
            self.calls = 4
            self.names = {(self.pick([37, 300] if seed % 2 else [9]), 0, 1, 6): "n", (5, 2, 24, 0): "m"}
            self.sizes[:2] = [*self.names][: self.pick([1, 1, 2])]
        self.items, self.inputs, self.updates = [], [], {}
        self.input(self.new_shape(), self.pick(DTYPES))
        self.grow(self.pick(LENGTHS))
        used = {operand for item in self.items for operand in item.operands}
        self.outputs = [item for item in self.items if item not in used or self.chance(0.1)]
        for old in self.inputs:
            fitting = [x for x in self.items if (x.shape, x.dtype) == (old.shape, old.dtype) and x is not old]
            if fitting and not self.is_smooth and self.names.keys().isdisjoint(old.shape) and self.chance(0.6):
                self.updates[old] = self.pick(fitting)
        self.outputs = [x for x in self.outputs if x not in self.updates.values() or self.chance(0.3)]

    def chance(self, probability):
        return self.random.random() < probability

    def grow(self, count):
        table = [fn for fn, weight, is_smooth in OPS for _ in range(weight) if is_smooth or not self.is_smooth]
        for _ in range(10 * count):
            with suppress(Unfit):
                self.pick(table)(self, self.pick(self.items[-2:] if self.chance(0.7) else self.items))
                if (count := count - 1) == 0:
                    break

    def new_shape(self):
        while True:
            shape = tuple(self.pick(self.sizes) for _ in range(self.pick([0, 1, 2, 2, 2, 2, 3, 3, 4])))
            if math.prod(int(np.max(size)) for size in shape) <= MAX_ELEMENTS:
                return shape

    def input(self, shape, dtype, draw=None):
        """A new input. Along a size that the signature cannot name, it has size 1."""
        shape = [size if isinstance(size, int) or size in self.names else 1 for size in shape]
        shapes = [tuple(s if isinstance(s, int) else s[call] for s in shape) for call in range(self.calls)]
        require(max(map(math.prod, shapes)) <= MAX_ELEMENTS)
        dtype, is_whole = F64 if self.is_smooth and not draw else dtype, self.chance(0.7)
        arrays = [draw(call, s) if draw else self._draw(s, dtype, is_whole) for call, s in enumerate(shapes)]
        is_constant = self.wrapper in ("scan", "while_loop") and self.items and self.rng.random() < 0.5
        arrays, text = (arrays[:1] * self.calls, "constant") if is_constant else (arrays, "input")
        with np.errstate(all="ignore"):
            item = Item(f"x{len(self.items)}", [np.asarray(array).astype(dtype) for array in arrays], text=text)
        self.items.append(item)
        self.inputs.append(item)
        return item

    def _draw(self, shape, dtype, is_whole):
        if self.is_smooth or (dtype in FLOATS and not is_whole):
            array = self.rng.standard_normal(shape)
        else:
            array = self.rng.integers(0 if dtype.kind in "ub" else -4, 2 if dtype == BOOL else 5, shape)
        with np.errstate(all="ignore"):
            array = np.asarray(array).astype(dtype)
            if self.has_edges and not self.is_smooth and array.size and dtype != BOOL:
                edges = EDGES if dtype in FLOATS else [np.iinfo(dtype).min, np.iinfo(dtype).max]
                for place in self.rng.integers(0, array.size, 4):
                    array.flat[place] = self.pick(edges)
        return array

    def partner(self, x, shape=None):
        """An operand of the dtype of `x` that broadcasts to its shape, or has the given one."""

        def fits(y):
            pairs = zip(y.shape[::-1], x.shape[::-1], strict=False)
            return y.shape == shape if shape is not None else y.ndim <= x.ndim and all(a in (1, b) for a, b in pairs)

        known = [y for y in self.items if y.dtype == x.dtype and fits(y) and (y is not x or self.chance(0.2))]
        if known and self.chance(0.7):
            return self.pick(known)
        if shape is None:
            shape = [1 if self.chance(0.2) else size for size in x.shape[self.pick([0, 0, 0, 1]) :]]
        require(fits(y := self.input(shape, x.dtype)))
        return y

    def axis(self, x):
        require(x.ndim)
        return self.random.randrange(x.ndim)

    def apply(self, text, run, *operands):
        with np.errstate(all="ignore"):
            arrays = [np.asarray(run(np, *[x.arrays[call] for x in operands])) for call in range(self.calls)]
        require(all(array.size <= MAX_ELEMENTS and array.ndim <= 5 for array in arrays))
        require(not self.is_smooth or all(np.all(abs(array) < 1e3) for array in arrays))
        self.items.append(Item(f"x{len(self.items)}", arrays, run, operands, text))
        return self.items[-1]

    def whole(self, x):
        """`x`, or if sums of it would round, small integers made from it."""
        if self.is_smooth or x.dtype not in FLOATS or all(_is_small_and_whole(array) for array in x.arrays):
            return x
        return self.apply("whole", _widened(lambda xp, a: xp.round(xp.minimum(xp.maximum(a, -5), 5))), x)

    def evaluate(self, xp, inputs):
        """The outputs, and then the variables' new values."""
        known = dict(zip(self.inputs, inputs, strict=True))
        for item in self.items:
            if item.run:
                result = item.run(xp, *[known[operand] for operand in item.operands])
                known[item] = np.asarray(result) if xp is np else result
        return [known[item] for item in (*self.outputs, *self.updates.values())]

    def __str__(self):
        lines = [f"{x.name}: {x.dtype}{x.shape} = {x.text} {' '.join(y.name for y in x.operands)}" for x in self.items]
        lines += [f"{old.name} <- {new.name}" for old, new in self.updates.items()]
        head = f"seed {self.seed}, {self.wrapper}, {'smooth' if self.is_smooth else 'exact'}"
        return "\n  ".join([head, *lines, "return " + " ".join(x.name for x in self.outputs)])


def _is_small_and_whole(array):
    array = array.astype(F64)
    return np.all((array == np.round(array)) & (abs(array) <= 40) | ~np.isfinite(array))


def _magnitudes(array):
    return np.nan_to_num(abs(array.astype(F64)), posinf=0)


def _require_exact(*factors, total):
    """Whether `total` of the factors' magnitudes, and so each partial sum, is an integer that float32 holds."""
    if factors[0].dtype in FLOATS:
        require(all(map(_is_small_and_whole, factors)) and np.all(total(*map(_magnitudes, factors)) < 2**24))


def _widened(run):
    """For NumPy, which should compute on 16-bit floats in float32 and round once."""

    def widened(xp, *operands):
        dtype = operands[-1].dtype
        if xp is pt or dtype not in FLOATS[2:]:
            return run(xp, *operands)
        result = np.asarray(run(np, *[x.astype(F32) if x.dtype == dtype else x for x in operands]))
        return result.astype(dtype) if result.dtype == F32 else result

    return widened


def _either(plait, numpy):
    return _widened(lambda xp, *operands: (plait if xp is pt else numpy)(*operands))


OPS = []


def op(weight, is_smooth=True):
    return lambda fn: OPS.append((fn, weight, is_smooth)) or fn


@op(3)
def unary(p, x):
    names = ["negative", "abs", "square"] if x.dtype != BOOL else ["logical_not"]
    if not p.is_smooth and x.dtype != BOOL:
        names += ["sqrt", "floor", "round", "isnan", "sign"] if x.dtype in FLOATS else ["bitwise_invert", "sign"]
    p.apply(name := p.pick(names), _widened(lambda xp, a: getattr(xp, name)(a)), x)


@op(9)
def binary(p, x):
    names = ["add", "multiply", "maximum", "minimum"] + ["add", "subtract"] * (x.dtype != BOOL)
    if not p.is_smooth and p.chance(0.4):
        names = ["less", "equal"] + (["divide"] * 3 if x.dtype in FLOATS else ["bitwise_xor", "bitwise_and"])
        names += ["floor_divide", "remainder", "bitwise_left_shift", "bitwise_right_shift"] * (x.dtype in INTEGERS)
    name = p.pick(names)

    def run(xp, a, b):
        result = getattr(xp, name)(a, b)
        return np.where(a == b, b, result) if xp is np and name in ("maximum", "minimum") else result  # 0.0 and -0.0

    p.apply(name, _widened(run), *p.random.sample([x, p.partner(x)], 2))


@op(2)
def with_scalar(p, x):
    require(x.dtype != BOOL)
    apply, number = p.pick([operator.add, operator.mul, operator.sub]), p.pick([0, 1, 2, 3])
    p.apply(f"{apply.__name__} {number}", _widened(lambda xp, a: apply(a, number)), x)


@op(2)
def function(p, x):
    require(x.dtype in (F32, F64))
    name = p.pick(["tanh", "sin", "exp", "atan"])

    def rounded(xp, a):
        result = getattr(xp, name)(a) * 8
        require(xp is pt or not np.any(np.isfinite(result) & ~(abs(result - np.round(result)) < 0.49)))
        require(xp is pt or np.all(_magnitudes(result) < 2000))
        return xp.round(result)

    p.apply(name, (lambda xp, a: getattr(xp, name)(a)) if p.is_smooth else rounded, p.whole(x))


@op(2)
def where(p, x):
    flags = p.input([1 if p.chance(0.3) else size for size in x.shape], BOOL, lambda _, s: p.rng.integers(0, 2, s))
    p.apply("where", lambda xp, c, a, b: xp.where(c, a, b), flags, x, p.partner(x))


def _masked(p, x, follows=""):
    """`x` under a mask made of indices, whose diagonal may follow a size of its own or of another value."""
    require(x.ndim >= 2 and x.dtype != BOOL)
    diagonal, fill = p.pick([0, 0, 1, -1, 20, -70]), p.pick([0, 0, 0, 1])
    compare = p.pick([operator.le, operator.le, operator.lt, operator.ge])

    def run(xp, a, b):
        rows, columns = a.shape[-2:]
        shift = diagonal + {"": 0, "own": columns - rows, "other": sum(b.shape[:1])}[follows]
        seen = compare(xp.arange(columns), xp.arange(rows)[:, None] + shift)
        return xp.where(seen, a, xp.full((), fill, dtype=a.dtype))

    text = f"triangle {compare.__name__} {diagonal} {follows} {fill}"
    return p.apply(text, run, x := p.whole(x), p.pick(p.items) if follows == "other" else x)


@op(3)
def triangle(p, x):
    """A mask, often between two products."""
    if is_between := p.chance(0.6):
        matmul(p, x)
    y = _masked(p, p.items[-1] if is_between else x)
    if is_between:
        p.pick([matmul, matmul, total, extreme])(p, y)


@op(0)
def attend(p, x):
    """Wide scores with a mask and several readers, among them the products that a gradient would make."""
    require(x.ndim >= 2 and x.dtype != BOOL)
    *batch, rows, width = x.shape
    keys = p.partner(x, (*batch, p.pick([rows, rows, *p.sizes]), width))
    found = [_multiplied(p, x, _transposed(p, keys))]
    masks = [partial(_masked, follows=follows) for follows in ("", "", "own", "other")]
    for step in p.random.choices([*masks, centre, with_scalar, binary, unary], k=p.pick([1, 2, 3])):
        step(p, found[-1])
        found += [p.items[-1]] * (p.items[-1].shape == found[0].shape and p.items[-1].dtype == x.dtype)
    for _ in range(p.pick([1, 2, 3])):
        weights = p.pick([*found, *found[-1:] * 4])
        if p.chance(0.3):
            p.pick([total, extreme, read])(p, weights)
        elif p.chance(0.5):
            _multiplied(p, weights, p.partner(keys, keys.shape))
        else:
            _multiplied(p, _transposed(p, weights), p.partner(x, x.shape))


@op(3, is_smooth=False)
def astype(p, x):
    dtype = p.pick(DTYPES)
    require(dtype != BF16 or x.dtype.itemsize <= 2 or x.dtype == F32)  # ml_dtypes would round twice

    def cast(a):
        if a.dtype not in FLOATS or dtype not in INTEGERS:
            return (a.astype(F32) if a.dtype == BF16 else a).astype(dtype)
        a, limits = np.nan_to_num(a.astype(F64)), np.iinfo(dtype)
        inside = np.where((a <= limits.min) | (a >= limits.max), 0, a).astype(dtype)
        return np.where(a >= limits.max, limits.max, np.where(a <= limits.min, limits.min, inside))

    p.apply(f"astype {dtype}", lambda xp, a: pt.astype(a, dtype) if xp is pt else cast(a), x)


@op(4)
def permute(p, x):
    require(x.ndim > 1)
    axes = p.random.sample(range(x.ndim), x.ndim)
    p.apply(f"permute {axes}", lambda xp, a: xp.permute_dims(a, axes), x)


@op(4)
def reshape(p, x):
    """Join some neighbouring axes, and split a factor off the result on either side."""
    start = p.axis(x)
    stop = p.random.randint(start + 1, x.ndim)
    fixed = math.prod(size for size in x.shape[start:stop] if isinstance(size, int))
    factor, side = p.pick([n for n in range(1, 66) if fixed % n == 0]), p.pick([1, -1])

    def run(xp, a):
        middle = (math.prod(a.shape[start:stop]) // factor, factor)[::side]
        middle = (math.prod(middle),) if factor == 1 and side == 1 else middle
        return xp.reshape(a, (*a.shape[:start], *middle, *a.shape[stop:]))

    p.apply(f"reshape {start}:{stop} by {factor * side}", run, x)


@op(1)
def broadcast(p, x):
    axis, size = p.random.randint(0, x.ndim), p.pick([2, 3, 8, 17])

    def run(xp, a):
        return xp.broadcast_to(xp.expand_dims(a, axis=axis), (*a.shape[:axis], size, *a.shape[axis:]))

    p.apply(f"broadcast {axis} to {size}", run, x)


def _basic_key(p, x):
    def part(size):
        bounds = [None, None, None, 1, 2, -1, -3, int(np.max(size)) // 2]
        if np.min(size) > 0 and p.chance(0.15):
            return p.random.randrange(-int(np.min(size)), int(np.min(size)))
        if p.chance(0.5):
            return slice(None, None, p.pick([1, 1, 1, -1]))
        step = p.pick([1, 1, 1, 2, 3, -1, -2])
        ends = p.pick([None, 1, 2, -3, bounds[-1]]), p.pick([None, None, -1, p.pick(bounds)])
        return slice(*ends[:: 1 if step > 0 else -1], step)

    require(x.ndim)
    return tuple(map(part, x.shape))


def _indices(p, x, axis, shape):
    require(min(array.shape[axis] for array in x.arrays) > 0 or 0 in shape)
    sizes = [max(1, array.shape[axis]) for array in x.arrays]
    return p.input(shape, p.pick([I64, np.dtype("int32")]), lambda n, s: p.rng.integers(-sizes[n], sizes[n], s))


def _fancy_key(p, x):
    """Index tensors, and a function from them to a key."""
    axes = sorted({p.axis(x) for _ in range(p.pick([1, 1, 2]))})
    shape = [p.pick(p.sizes) for _ in range(p.pick([0, 1, 1, 2]))]
    rest = _basic_key(p, x) if p.chance(0.3) else [slice(None)] * x.ndim
    count = math.prod(int(np.max(s)) for s in (*shape, *[s for n, s in enumerate(x.shape) if n not in axes]))
    require(count <= MAX_ELEMENTS)
    indices = [_indices(p, x, axis, shape) for axis in axes]
    return indices, lambda given: tuple(given[axes.index(n)] if n in axes else part for n, part in enumerate(rest))


def _key(p, x):
    if p.chance(0.4):
        return _fancy_key(p, x)
    key = _basic_key(p, x)
    return [], lambda given: key


@op(6)
def read(p, x):
    indices, key = _key(p, x)
    p.apply(f"read {key('ij')}", lambda xp, a, *given: a[key(given)], x, *indices)


@op(4)
def write(p, x):
    indices, key = _key(p, x)
    region = p.apply(f"read {key('ij')}", lambda xp, a, *given: a[key(given)], x, *indices)
    new = p.partner(region) if p.chance(0.7) else p.apply("flip", lambda xp, a: xp.flip(a), region)

    def run(xp, a, b, *given):
        a = pt.asarray(a) if xp is pt else a.copy()
        a[key(given)] = b if xp is pt else b.copy()
        return a

    p.apply(f"write {key('ij')}", run, x, new, *indices)
    if new is not region:
        p.items[:] = [item for item in p.items if item is not region or region in new.operands]


@op(1)
def take_along_axis(p, x):
    axis = p.axis(x)
    indices = _indices(p, x, axis, [*x.shape[:axis], p.pick([1, 3]), *x.shape[axis + 1 :]])
    p.apply(f"take_along_axis {axis}", lambda xp, a, i: xp.take_along_axis(a, i, axis=axis), x, indices)


@op(3)
def concat(p, x):
    axis = p.axis(x)
    sizes = [p.pick([*p.sizes, x.shape[axis]]) for _ in range(p.pick([1, 2]))]
    parts = [x, *[p.partner(x, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes]]
    p.random.shuffle(parts)
    p.apply(f"concat {axis}", lambda xp, *arrays: xp.concat(arrays, axis=axis), *parts)


def _axes(p, x):
    return tuple(sorted({p.axis(x) for _ in range(p.pick([1, 1, 1, 2, 4]))})), p.chance(0.6)


@op(7)
def total(p, x):
    axes, keepdims = _axes(p, x)

    def reference(a):
        if not p.is_smooth:
            _require_exact(a, total=lambda magnitudes: magnitudes.sum(axes))
        return np.sum(a, axes, keepdims=keepdims, initial=0)

    p.apply(f"sum {axes}", _either(lambda a: pt.sum(a, axis=axes, keepdims=keepdims), reference), p.whole(x))


@op(3)
def extreme(p, x):
    (axes, keepdims), name = _axes(p, x), p.pick(["max", "min"])
    require(all(np.min(x.shape[axis]) > 0 for axis in axes))

    def reference(a):
        result = getattr(np, name)(a, axes, keepdims=keepdims)
        if a.dtype not in FLOATS:
            return result
        zero = a.dtype.type(0.0 if name == "max" else -0.0)  # which wins over the other zero
        found = np.any((a == 0) & (np.signbit(a) == np.signbit(zero)), axes, keepdims=keepdims)
        return np.where(result == 0, np.where(found, zero, -zero), result)

    p.apply(f"{name} {axes}", _either(lambda a: getattr(pt, name)(a, axis=axes, keepdims=keepdims), reference), x)


@op(2, is_smooth=False)
def search(p, x):
    axis, name = p.axis(x), p.pick(["argmax", "argmin", "any", "all"])
    require(np.min(x.shape[axis]) > 0 or name in ("any", "all"))
    p.apply(f"{name} {axis}", _widened(lambda xp, a: getattr(xp, name)(a, axis=axis)), x)


@op(3)
def cumulative(p, x):
    axis, initial = p.axis(x), p.chance(0.2)

    def run(xp, a):
        if xp is np and not p.is_smooth:
            _require_exact(a, total=lambda magnitudes: magnitudes.sum(axis))
        return xp.cumulative_sum(a, axis=axis, include_initial=initial)

    p.apply(f"cumulative_sum {axis}", _widened(run), p.whole(x))


@op(1, is_smooth=False)
def product(p, x):
    require(x.dtype != BOOL)
    axis, name = p.axis(x), p.pick(["prod", "cumulative_prod"])
    p.apply(f"{name} {axis}", _widened(lambda xp, a: getattr(xp, name)(xp.sign(a), axis=axis)), x)


@op(7)
def matmul(p, x):
    """`x` on either side, against an operand that may be transposed, and may lack or share the batch axes."""
    require(x.ndim and x.dtype != BOOL)
    is_first, is_transposed = p.chance(0.6), p.chance(0.4)
    inner, free = x.shape[-1 if is_first or x.ndim == 1 else -2], p.pick(p.sizes)
    require(math.prod(int(np.max(size)) for size in (*x.shape, free)) < (3e7 if x.dtype in FLOATS else 2e6))
    require(math.prod(int(np.max(size)) for size in (*x.shape, free)) <= MAX_ELEMENTS * max(1, np.max(inner)))
    matrix = (inner, free) if is_first != is_transposed else (free, inner)
    y = p.whole(p.partner(x, (*x.shape[:-2] * p.chance(0.5), *matrix)))
    _multiplied(p, *(x, _transposed(p, y) if is_transposed else y)[:: 1 if is_first else -1])


def _transposed(p, x):
    return p.apply("transpose", lambda xp, a: a.mT, x)


def _multiplied(p, x, y):
    def reference(a, b):
        if a.ndim > 1 and b.ndim > 1:
            require(a.shape[-2] * b.size <= 3e7 and a.shape[-2] * b.shape[-1] <= MAX_ELEMENTS)
        if not p.is_smooth:
            _require_exact(a, b, total=np.matmul)
        return a @ b + a.dtype.type(0)

    return p.apply("matmul", _either(pt.matmul, reference), p.whole(x), p.whole(y))


@op(0)
def widen(p, x):
    """A value far larger than what it is made from, and needed again after a reduction: it may be made twice."""
    require(x.dtype not in (BOOL, *FLOATS[2:]))
    size = p.pick(p.sizes)
    require(max(array.size for array in x.arrays) * np.max(size) <= MAX_ELEMENTS)
    centre(p, p.apply("outer", lambda xp, a, b: abs(a[..., None] * b - b) * b, x, p.input([size], x.dtype)))


@op(2)
def centre(p, x):
    """The shape of a softmax or a norm: a reduction whose result meets its own operand again."""
    (total if p.chance(0.6) else extreme)(p, x)
    y = p.items[-1]
    require(y.ndim == x.ndim and y.dtype == x.dtype != BOOL)
    p.apply("subtract", _widened(lambda xp, a, b: a - b), x, y)


@op(2)
def rearrange(p, x):
    axis, amount, name = p.axis(x), p.pick([1, 2, 5]), p.pick(["pad", "roll", "tile", "stack"])
    widths = [(amount, 1) if n == axis or p.chance(0.3) else (0, 0) for n in range(x.ndim)]
    require(x.arrays[0].size * 3 <= MAX_ELEMENTS and (name != "roll" or isinstance(x.shape[axis], int)))
    runs = {
        "pad": lambda xp, a: xp.pad(a, widths),
        "roll": lambda xp, a: xp.roll(a, amount, axis=axis),
        "tile": lambda xp, a: xp.tile(a, tuple(2 if n == axis else 1 for n in range(x.ndim))),
        "stack": lambda xp, a: xp.stack([a, xp.flip(a, axis=axis)], axis=axis),
    }
    p.apply(f"{name} {axis} {amount} {widths}", runs[name], x)


@op(1, is_smooth=False)
def argsort(p, x):
    """A call into a library, in the middle of compiled code."""
    axis = p.axis(x)
    p.apply(f"argsort {axis}", _widened(lambda xp, a: xp.argsort(a, axis=axis, stable=True)), x)


@op(2)
def convolve(p, x):
    require(x.ndim >= 2 and x.dtype in FLOATS)
    if x.ndim < 4:
        axes = (0, 3) if x.ndim == 2 else p.pick([0, 3])
        x = p.apply(f"expand_dims {axes}", lambda xp, a: xp.expand_dims(a, axis=axes), x)
    size, stride, dilation = p.pick([1, 2, 3]), p.pick([1, 1, 2]), p.pick([1, 1, 2])
    reach, channels, margin = (size - 1) * dilation + 1, p.pick([1, 5, 32, 70]), p.pick([0, 1])
    require(x.ndim == 4 and all(isinstance(n, int) for n in x.shape[1:]) and min(x.shape[1:3]) >= reach)
    require(x.shape[3] and max(array.size for array in x.arrays) * size * size * channels < 3e6)

    def convolved(a, w):
        a = np.pad(a, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(a, (reach, reach), (1, 2))
        return np.einsum("nhwcij,ijcf->nhwf", windows[:, ::stride, ::stride, :, ::dilation, ::dilation], w) + 0

    def reference(a, w):
        if not p.is_smooth:
            _require_exact(a, w, total=convolved)
        return convolved(a, w)

    run = _either(lambda a, w: pt.nn.conv2d(a, w, stride, margin, dilation), reference)
    weights = p.whole(p.input((size, size, x.shape[3], channels), x.dtype))
    y = p.apply(f"conv2d {stride} {margin} {dilation}", run, p.whole(x), weights)
    if p.chance(0.4):
        convolve(p, y)


@op(2)
def softmax(p, x):
    require(p.is_smooth and x.dtype == F64 and np.min(x.shape[axis := p.axis(x)]) > 0)

    def reference(a):
        powers = np.exp(a - a.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    p.apply(f"softmax {axis}", _either(lambda a: pt.nn.softmax(a, axis=axis), reference), x)


def _laid_out(array, choice):
    """A tensor of the same values, perhaps with gaps, reversed or transposed in memory."""
    if choice == 0 and array.ndim:
        return pt.asarray(np.repeat(array, 2, -1))[..., ::2]
    if choice == 1:
        return pt.flip(pt.asarray(np.flip(array), dtype=array.dtype))
    return pt.permute_dims(pt.asarray(array.T), range(array.ndim)[::-1]) if choice == 2 else pt.asarray(array)


def _repeated(p, xp, inputs):
    """The program on each of several calls' inputs in turn, with the variables carried along."""
    carried = [p.inputs.index(old) for old in p.updates]
    constants = {n: inputs[n][0, ...] for n, x in enumerate(p.inputs) if x.text == "constant"}

    def step(carries, items):
        given = [carries[carried.index(n)] if n in carried else constants.get(n, x) for n, x in enumerate(items)]
        results = p.evaluate(xp, given)
        return results[len(p.outputs) :], results[: len(p.outputs)]

    carries = [inputs[n][0] for n in carried]
    if xp is np:
        rows = []
        for call in range(p.calls):
            carries, outputs = step([np.asarray(x) for x in carries], [x[call, ...] for x in inputs])
            rows.append(outputs)
        return [*(rows[-1] if p.wrapper == "while_loop" else map(np.stack, zip(*rows, strict=True))), *carries]
    if p.wrapper == "scan":
        carries, outputs = pt.scan(step, carries, list(inputs))
        return [*outputs, *carries]
    state = pt.asarray(0), carries, [pt.zeros(x.shape, dtype=x.dtype) for x in p.outputs]
    _, carries, outputs = pt.while_loop(
        lambda s: s[0] < p.calls, lambda s: (s[0] + 1, *step(s[1], [x[s[0]] for x in inputs])), state
    )
    return [*outputs, *carries]


def _wrapped(p, xp, inputs):
    if p.wrapper in ("scan", "while_loop"):
        return _repeated(p, xp, inputs)
    if p.wrapper == "vmap" and xp is np:
        rows = [p.evaluate(np, [x[call, ...] for x in inputs]) for call in range(p.calls)]
        return list(map(np.stack, zip(*rows, strict=True)))
    if p.wrapper == "vmap":
        return pt.vmap(lambda *given: p.evaluate(pt, given))(*inputs)
    if p.wrapper == "cond":
        flag = xp.sum(inputs[0] > 0) % 2 == 0
        arms = [lambda *xs: p.evaluate(xp, xs), lambda *xs: [xp.flip(y) for y in p.evaluate(xp, xs)]]
        return pt.cond(flag, *arms, *inputs) if xp is pt else list(map(np.asarray, arms[not flag](*inputs)))
    return p.evaluate(xp, inputs)


def _weights(xp, y):
    """Of both signs, and with no period that a shape is likely to share."""
    return xp.reshape(xp.astype(xp.arange(math.prod(y.shape)) * 633 & 1023, xp.float64) / 512 - 0.9, y.shape)


def _bent(x):
    """A smooth function with no symmetry, which is far quicker to compile than a sine."""
    return (x + 0.5) / (x * x + 1)


def _loss(p, xp, inputs):
    terms = [y * _weights(xp, y) if p.names == {} else _bent(y) for y in _wrapped(p, xp, inputs) if y.dtype == F64]
    return sum(map(xp.sum, terms), xp.zeros((), dtype=xp.float64))


def _along(inputs, steps):
    """The inputs, with one step added to each that is a float."""
    steps = iter(steps)
    return [x + next(steps) if x.dtype == F64 else x for x in inputs]


def _derivatives(p, inputs):
    """The loss's slope along a fixed direction, from its gradient or in forward mode, and then the gradient."""
    direction = [_bent(x) for x in inputs if x.dtype == F64]
    zeros = [pt.zeros_like(x) for x in direction]

    def loss(steps):
        return _loss(p, pt, _along(inputs, steps))

    if p.seed % 5 == 0:
        return [pt.jvp(loss, (zeros,), (direction,))[1]]
    if p.seed % 5 == 1:  # with the gradient's own slope, for eager and compiled code to agree on
        slope, curvature = pt.jvp(pt.value_and_grad(loss), (zeros,), (direction,))[1]
        return [slope, *curvature]
    gradients = pt.grad(loss)(zeros)
    return [sum(pt.sum(g * d) for g, d in zip(gradients, direction, strict=True)), *gradients]


def _slopes(p, inputs):
    """Central differences with two steps. They differ if a kink is near."""
    direction = [_bent(x) for x in inputs if x.dtype == F64]
    losses = [_loss(p, np, _along(inputs, [h * d for d in direction])) for h in (1e-6, -1e-6, 1e-7, -1e-7)]
    return (losses[0] - losses[1]) / 2e-6, (losses[2] - losses[3]) / 2e-7


def assert_same(actual, expected, what, tolerance=None):
    """With no tolerance, all but the bits of a NaN must be equal."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{what}: {actual.dtype}{actual.shape}"
    same = actual == expected
    if actual.dtype in FLOATS:
        a, b = actual.astype(F64), expected.astype(F64)
        same = same & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b)
        same = same if tolerance is None else abs(a - b) <= tolerance * (1 + np.max(abs(b), initial=0))
    place = tuple(np.argwhere(~np.asarray(same))[:1].ravel().tolist())
    assert np.all(same), f"{what}: {np.sum(~same)} differ; at {place}, {actual[place]} should be {expected[place]}"


def _calls(p):
    """The inputs and NumPy's results for each call."""
    calls = [[x.arrays[call] for x in p.inputs] for call in range(p.calls)]
    if p.wrapper not in ("plain", "cond"):
        calls = [[np.stack(x.arrays) for x in p.inputs]]
    try:
        return [(inputs, _wrapped(p, np, inputs)) for inputs in calls]
    except (Unfit, IndexError):  # a carried value has grown too large to sum exactly, or to be an index
        assert p.wrapper != "plain"
        p.wrapper = "plain"
        return _calls(p)


def _with_signature(fn, specs):
    named, plain = pt.function(fn, signature=specs), pt.function(fn)

    def call(*arguments):
        try:
            return named(*arguments)
        except (pt.errors.InvalidArgument, pt.errors.FailedPrecondition) as error:
            if "min(" not in str(error) and "//" not in str(error):
                raise
            return plain(*arguments)  # two sliced sizes agree in our calls, but not in all

    return call


def _check(p, modes, digest):
    calls = _calls(p)
    carried = [p.inputs.index(old) for old in p.updates] if p.wrapper in ("plain", "cond") else []
    variables = {n: pt.Variable(p.inputs[n].arrays[0]) for n in carried}
    passed = [n for n in range(len(p.inputs)) if n not in variables]

    def run(*arguments):
        given = {n: variable.read() for n, variable in variables.items()} | dict(zip(passed, arguments, strict=True))
        inputs = [given[n] for n in range(len(given))]
        results = _wrapped(p, pt, inputs)
        for variable, new in zip(variables.values(), results[len(p.outputs) :], strict=False):
            variable.assign(new)
        return results[: len(results) - len(variables)], _derivatives(p, inputs) if p.is_smooth else []

    specs = [pt.Spec([p.names.get(size, size) for size in p.inputs[n].shape], p.inputs[n].dtype) for n in passed]
    runners = {"eager": run, "compiled": _with_signature(run, specs) if p.names else pt.function(run)}
    layouts = [p.random.randrange(12) for _ in passed]
    for call, (inputs, expected) in enumerate(calls):
        derivatives = []
        for mode in modes:
            for n, variable in variables.items():
                variable.assign(inputs[n])
            arguments = [_laid_out(inputs[n], 3 if call else how) for n, how in zip(passed, layouts, strict=True)]
            outputs, found = runners[mode](*arguments)
            derivatives.append([x.numpy() for x in found])
            results = [x.numpy() for x in (*outputs, *variables.values())]
            for item, result, wanted in zip([*p.outputs, *p.updates.values()], results, expected, strict=True):
                assert_same(result, wanted, f"{mode} {item.name} in call {call}", 1e-10 if p.is_smooth else None)
            for n, argument in zip(passed, arguments, strict=True):
                assert_same(argument.numpy(), inputs[n], f"{mode} input {n} after call {call}")
            digest.update(b"".join(x.tobytes() for x in results + derivatives[-1]) * p.is_smooth)
        for n, (first, last) in enumerate(zip(derivatives[0], derivatives[-1], strict=True)):
            assert_same(last, first, f"derivative {n} in call {call}", 1e-7)
        if p.is_smooth and math.isclose(*(slopes := _slopes(p, inputs)), rel_tol=1e-5, abs_tol=1e-5):
            assert_same(derivatives[-1][0], np.asarray(slopes[0]), f"the slope in call {call}", 1e-3)


def check(seed, device=None, modes=("eager", "compiled"), wrappers=WRAPPERS):
    """Raise unless the program is right. Gives a digest of the results whose bits depend on the order of sums."""
    digest = hashlib.sha256()
    with np.errstate(all="ignore"):
        program = Program(seed, wrappers)
        try:
            with pt.device(device) if device else nullcontext():
                _check(program, modes, digest)
        except Exception as error:
            error.add_note(str(program))
            raise
    return digest.hexdigest()[:16]


def favour(*names):
    """Make these ops half of all, for the rest of this process. One of weight 0 comes up in no other way."""
    share = sum(weight for _, weight, _ in OPS) // len(names)
    OPS[:] = [(fn, share if fn.__name__ in names else weight, is_smooth) for fn, weight, is_smooth in OPS]


def shrink_caches():
    """For the rest of this process, which must have compiled nothing yet."""
    target._cache_bytes = lambda index, usual_kib: {0: 1024, 2: 8192, 3: 16384}[index]
    nests.PARALLEL_CYCLES, scans._LEAST_WEIGHTS = 200, 1


def hurry():
    """For the rest of this process, do without guards and LLVM's optimisations. All of Plait's passes still run."""
    cut = target.cut

    def hasty(module, *rest):
        is_program = module.functions[0].name == "entry"  # the shared routines are translated only once
        return [piece._replace(effort=Effort.HASTY) if is_program else piece for piece in cut(module, *rest)]

    target.cut, Recorder._hook = hasty, lambda *_: None
    fingerprint.of_source = lambda: None  # so that no such program is kept on disk for other processes


def main():
    parser = argparse.ArgumentParser(description="Check the random programs with seeds in a range.")
    parser.add_argument("range", type=int, nargs="+", help="start, stop and perhaps a step")
    parser.add_argument("--device")
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--wrappers", nargs="+", choices=sorted(set(WRAPPERS)), default=WRAPPERS)
    parser.add_argument("--tiny-caches", action="store_true", help="so that small programs are scheduled as huge ones")
    parser.add_argument("--favour", nargs="+", choices=[fn.__name__ for fn, *_ in OPS], metavar="OP")
    parser.add_argument("--hasty", action="store_true", help=hurry.__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS, help="how many ops a program may have")
    options, failures = parser.parse_args(), 0
    LENGTHS[:] = options.lengths
    if options.hasty:
        hurry()
    if options.favour:
        favour(*options.favour)
    if options.tiny_caches:
        shrink_caches()
    for seed in range(*options.range):
        print(seed, end=" ", flush=True)  # first, so that a crash shows its seed
        try:
            print(check(seed, options.device, options.modes, options.wrappers))
        except Exception:
            failures += 1
            print("FAILED", traceback.format_exc(limit=-4), sep="\n")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
