"""Collects ONNX nodes. Runtimes lack kernels for most narrow types, so each dtype is carried in a wide one."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from plait.base import dims, dtypes
from plait.base.dims import Atom, Dim, Least, Poly, Quotient, Symbol
from plait.base.dtypes import DType
from plait.base.errors import Unimplemented
from plait.core.spec import Spec
from plait.formats.onnx.tensors import CODES

OPSET, IR_VERSION = 21, 10

_GIVE_BOOL = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}


class Wire(NamedTuple):
    name: str
    dtype: DType


def carrier(dtype: DType) -> DType:
    if dtype.kind in ("complex", "string") or dtype is dtypes.uint64:
        raise Unimplemented(f"the dtype {dtype}")
    return dtypes.int64 if dtype.kind in dtypes.INTEGER and dtype is not dtypes.int32 else dtype.widened


def described(name: str, spec: Spec) -> ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in spec.shape]
    return helper.make_tensor_value_info(name, CODES[spec.dtype], shape)


class Builder:
    """Constants and sizes go in the `prelude` of the outermost graph, where every inner graph can see them."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.taken, self._numbers = set(taken), itertools.count()
        self.prelude: list[NodeProto] = []
        self.nodes: list[NodeProto] = []
        self.symbols: dict[Atom, tuple[Wire, int]] = {}
        self._shared: dict[Hashable, Wire] = {}

    def fresh(self, dtype: DType, wish: str = "") -> Wire:
        while not wish or wish in self.taken:
            wish = f"v{next(self._numbers)}"
        self.taken.add(wish)
        return Wire(wish, dtype)

    def __call__(self, kind: str, *inputs: Any, dtype: DType | None = None, **attrs: Any) -> Wire:
        """A node with one result. A number among its inputs takes their dtype, and a list is a vector of sizes."""
        wires = [x for x in inputs[kind == "Where" :] if isinstance(x, Wire)]
        own = wires[0].dtype if wires else dtype or dtypes.int64
        return self.several(kind, inputs, [dtype or (dtypes.bool_ if kind in _GIVE_BOOL else own)], own, **attrs)[0]

    def several(
        self, kind: str, inputs: Sequence[Any], results: Sequence[DType], own: DType = dtypes.int64, **attrs: Any
    ) -> list[Wire]:
        names = ["" if x is None else self._operand(x, own).name for x in inputs]
        outputs = [self.fresh(dtype) for dtype in results]
        self.nodes.append(helper.make_node(kind, names, [wire.name for wire in outputs], **attrs))
        return outputs

    def _operand(self, x: Any, dtype: DType) -> Wire:
        return x if isinstance(x, Wire) else self.sizes(x) if isinstance(x, list) else self.number(x, dtype)

    def cast(self, x: Wire, dtype: DType) -> Wire:
        return x if x.dtype is dtype else self("Cast", x, dtype=dtype, to=CODES[dtype])

    def carried(self, x: Wire, dtype: DType) -> Wire:
        """`x` wrapped or rounded to `dtype`, in the carrier of that."""
        return self.cast(self.cast(x, dtype), carrier(dtype))

    def where(self, condition: Wire, if_true: Any, if_false: Any) -> Wire:
        if getattr(if_true, "dtype", None) is dtypes.bool_:
            return self("Or", self("And", condition, if_true), self("And", self("Not", condition), if_false))
        return self("Where", condition, if_true, if_false)

    def reshape(self, x: Wire, shape: Iterable[Dim]) -> Wire:
        return self("Reshape", x, list(shape), allowzero=1)

    def expand(self, x: Wire, shape: Sequence[Dim]) -> Wire:
        if 0 in shape and all(isinstance(size, int) for size in shape):  # ONNX Runtime would optimize that Expand away
            return self.constant(np.zeros(shape, x.dtype.dtype))
        return self("Expand", x, list(shape))

    def constant(self, array: np.ndarray) -> Wire:
        return self("Constant", dtype=dtypes.from_numpy(array.dtype), value=numpy_helper.from_array(array))

    def _once(self, key: Hashable, make: Callable[[], Wire]) -> Wire:
        if key not in self._shared:
            nodes, self.nodes = self.nodes, self.prelude
            try:
                self._shared[key] = make()
            finally:
                self.nodes = nodes
        return self._shared[key]

    def number(self, number: Any, dtype: DType) -> Wire:
        if isinstance(number, Poly):
            return self._once((number, dtype), lambda: self.cast(self._polynomial(number), dtype))
        return self._once((repr(number), dtype), lambda: self.constant(np.array(number, dtype.dtype)))

    def sizes(self, sizes: Sequence[Dim]) -> Wire:
        def make() -> Wire:
            if all(isinstance(size, int) for size in sizes):
                return self.constant(np.array(sizes, np.int64))
            if len(sizes) == 1:
                return self("Unsqueeze", sizes[0], [0])
            return self("Concat", *[[size] for size in sizes], axis=0)

        return self._once(tuple(sizes), make)

    def _polynomial(self, size: Poly) -> Wire:
        def product(atoms: Iterable[Atom], factor: int) -> Wire:
            parts = [self._once(atom, functools.partial(self._atom, atom)) for atom in atoms]
            parts += [self.number(factor, dtypes.int64)] if factor != 1 or not parts else []
            return functools.reduce(lambda a, b: self("Mul", a, b), parts)

        return functools.reduce(lambda a, b: self("Add", a, b), [product(*term) for term in dims.sorted_terms(size)])

    def _atom(self, atom: Atom) -> Wire:
        if isinstance(atom, Least):
            return self("Min", atom.left, atom.right)
        if isinstance(atom, Quotient):
            return self("Div", atom.left, atom.right if isinstance(atom.right, int) else self("Max", atom.right, 1))
        assert isinstance(atom, Symbol)
        source, axis = self.symbols[atom]
        return self("Gather", self("Shape", source, dtype=dtypes.int64), axis)

    def graph(self, inputs: Sequence[Spec], build: Callable[..., Sequence[tuple[Wire, Spec]]]) -> GraphProto:
        """An inner graph. `build` takes a wire for each input, and gives each output with its spec."""
        wires = [self.fresh(carrier(spec.dtype)) for spec in inputs]
        outer, self.nodes = self.nodes, []
        try:
            outputs = [(self("Identity", wire), spec) for wire, spec in build(*wires)]
            sides = [
                [described(wire.name, spec.with_dtype(wire.dtype)) for wire, spec in side]
                for side in (zip(wires, inputs, strict=True), outputs)
            ]
            return helper.make_graph(self.nodes, "body", sides[0], sides[1])
        finally:
            self.nodes = outer
