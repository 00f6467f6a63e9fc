"""Turns a graph of complex numbers into one of real numbers.

Within the graph a complex value is a pair of real ones. At its edges, in control flow and in library calls it is
packed: one real value with a last axis of two, which is how complex numbers lie in memory.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from plait.base import dtypes
from plait.base.dims import Shape
from plait.core import dispatch, scope
from plait.core.graph import Graph, Node
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.trace import Trace
from plait.core.value import Value, full
from plait.primitives import views
from plait.primitives.arithmetic import absolute
from plait.primitives.assembly import concat
from plait.primitives.casts import as_dtype
from plait.primitives.complex_formulas import product, quotient
from plait.primitives.complex_parts import complex_dtype, real_dtype
from plait.primitives.dot import dot
from plait.primitives.logic import where
from plait.primitives.transcendental import cos, exp, sin

Pair = tuple[Value, Value]


def _is_complex(value: Value | Spec) -> bool:
    return value.dtype.kind == "complex"


def _touches_complex(node: Node) -> bool:
    return any(map(_is_complex, node.inputs + node.outputs)) or any(map(_has_complex, node.subgraphs))


def _has_complex(graph: Graph) -> bool:
    return any(map(_is_complex, graph.inputs)) or any(map(_touches_complex, graph.nodes))


def _packed_spec(spec: Spec) -> Spec:
    return Spec((*spec.shape, 2), real_dtype(spec.dtype), spec.device) if _is_complex(spec) else spec


def packed_strides(graph: Graph, strides: Mapping[int, Shape]) -> Mapping[int, Shape]:
    """The strides of the inputs of `split_complex(graph)`, from those of the graph's own."""
    return {
        n: (*[2 * step for step in steps], 1) if _is_complex(graph.inputs[n]) else steps for n, steps in strides.items()
    }


def split_complex(graph: Graph) -> Graph:
    """The same program on the same memory, with no complex value. It leaves dead code for `simplify`."""
    if not _has_complex(graph):
        return graph
    tracer = Trace(records_lines=False)
    inputs = [tracer.placeholder(_packed_spec(value.spec)) for value in graph.inputs]
    packed: dict[Value, Value] = {}
    parts: dict[Value, Value | Pair] = {}

    def keep(value: Value, new: Value | Pair) -> None:
        """Hold a value in both forms. The one that nothing uses is dead code."""
        if isinstance(new, tuple):
            packed[value] = concat(*[views.reshaped(part, (*part.shape, 1)) for part in new], axis=value.ndim)
            parts[value] = new
        elif _is_complex(value):
            re, im = (views.reshaped(views.sliced(new, value.ndim, n, 1), value.shape) for n in (0, 1))
            packed[value], parts[value] = new, (re, im)
        else:
            packed[value] = parts[value] = new

    with scope.changed(device=None), tracer.active():
        for value, new in zip(graph.inputs, inputs, strict=True):
            keep(value, new)
        for node in graph.nodes:
            start = len(tracer.nodes)
            if (rule := _rule_for(node)) is not None:
                results: Sequence[Value | Pair] = [rule(*[parts[value] for value in node.inputs], **node.attrs)]
            else:
                results = _on_packed(node, [packed[value] for value in node.inputs])
            for value, result in zip(node.outputs, results, strict=True):
                keep(value, result)
            tracer.nodes[start:] = [dataclasses.replace(each, line=node.line) for each in tracer.nodes[start:]]
        return tracer.finish(inputs, [packed[value] for value in graph.outputs])[0]


def _rule_for(node: Node) -> Callable[..., Value | Pair] | None:
    if not _touches_complex(node):
        return None
    if node.op.name in _BY_PARTS or (node.op.is_view and node.inputs):
        return functools.partial(_by_parts, node.op)
    return _RULES.get(node.op.name)


def _by_parts(op: Op, *inputs: Value | Pair, **attrs: Any) -> Pair:
    re, im = (op(*[x[n] if isinstance(x, tuple) else x for x in inputs], **attrs) for n in (0, 1))
    return re, im


def _on_packed(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    if node.subgraphs or not _touches_complex(node):
        return dispatch.execute(node.op, inputs, node.attrs_with(split_complex))
    return _packed_call(node.op)(*inputs, packed=tuple(map(_is_complex, node.inputs)), **node.attrs)


@functools.lru_cache(maxsize=256)
def _packed_call(op: Op) -> Op:
    """A library call of the op's kernel, whose complex operands, flagged in `packed`, and results are packed."""

    def infer(*specs: Spec, packed: tuple[bool, ...], **attrs: Any) -> list[Spec]:
        pairs = zip(specs, packed, strict=True)
        whole = [Spec(s.shape[:-1], complex_dtype(s.dtype), s.device) if flag else s for s, flag in pairs]
        return list(map(_packed_spec, op.unpacked(op.infer(*whole, **attrs))))

    def kernel(*arrays: np.ndarray, packed: tuple[bool, ...], **attrs: Any) -> list[np.ndarray]:
        pairs = zip(arrays, packed, strict=True)
        whole = [a.view(f"c{2 * a.itemsize}")[..., 0] if flag else a for a, flag in pairs]
        results = map(np.asarray, op.unpacked(op.kernel(*whole, **attrs)))
        return [r[..., None].view(r.real.dtype) if r.dtype.kind == "c" else r for r in results]

    return Op(op.name, infer, kernel, has_effect=op.has_effect, many_results=True)


def _full(fill: Any, shape: Shape, dtype: dtypes.DType) -> Pair:
    spec = Spec(shape, real_dtype(dtype))
    return (
        (full(spec, fill.real), full(spec, fill.imag))
        if isinstance(fill, complex)
        else (full(spec, fill), full(spec, 0))
    )


def _cast(x: Value | Pair, dtype: dtypes.DType) -> Value | Pair:
    if not isinstance(x, tuple):
        re = as_dtype(x, real_dtype(dtype))
        return re, re.like(0)
    if dtype.kind == "complex":
        return as_dtype(x[0], real_dtype(dtype)), as_dtype(x[1], real_dtype(dtype))
    return ~_is_zero(x) if dtype is dtypes.bool_ else as_dtype(x[0], dtype)


def _is_zero(z: Pair) -> Value:
    return z[0].eq(0) & z[1].eq(0)


def _exp(z: Pair) -> Pair:
    """With C's results for infinities and NaN. A huge power goes in halves, since the angle may bring it into range."""
    x, y = z
    is_huge, is_angle = x > math.log(np.finfo(x.dtype.dtype).max) - 1, (y - y).eq(0)
    half = exp(where(is_huge, x * 0.5, x))
    other = where(is_huge, half, x.like(1))
    is_lost = ~is_angle & absolute(x).eq(math.inf)
    re, im = (part * half * other for part in (cos(y), sin(y)))
    return where(is_lost, half, re), where(y.eq(0), y, where(is_lost & (x < 0), half, im))


_divide = functools.partial(quotient, where=where, size=absolute)


def _keeping_zeros(rule: Callable[[Pair, Pair], Pair]) -> Callable[[Pair, Pair], Pair]:
    return lambda tangent, slope: _by_parts(where, _is_zero(tangent), tangent, rule(tangent, slope))


_BY_PARTS = {
    *("add", "subtract", "negative", "where", "stop_gradient", "reduce_sum", "cumulative_sum"),
    *("concat", "place", "fold", "gather", "scatter"),
}
_RULES: dict[str, Callable[..., Value | Pair]] = {
    "full": _full,
    "cast": _cast,
    "imag": lambda z: z[1],
    "conj": lambda z: (z[0], -z[1]),
    "from_parts": lambda re, im: (re, im),
    "equal": lambda a, b: a[0].eq(b[0]) & a[1].eq(b[1]),
    "not_equal": lambda a, b: a[0].ne(b[0]) | a[1].ne(b[1]),
    "exp": _exp,
    "multiply": product,
    "divide": _divide,
    "scale": _keeping_zeros(product),
    "unscale": _keeping_zeros(_divide),
    "dot": functools.partial(product, times=dot),
}
