"""What a GPU's expressions need beyond the CPU's: aligned vectors, narrow division and an exact remainder."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from plait.base import dims, dtypes, expr
from plait.base.dims import Atom, Dim, Quotient
from plait.base.dtypes import DType
from plait.base.expr import Expr
from plait.compiler.llvm.builder import Function, Int, Module, vector
from plait.compiler.llvm.expressions import Emitter, memory_type, register_type
from plait.compiler.program import Buffer
from plait.primitives.casts import cast_expr

_VECTOR_BYTES = 16
_CONVERSIONS = {
    (dtypes.float16, dtypes.float32): "half",
    (dtypes.float32, dtypes.float16): "half",
    (dtypes.float32, dtypes.bfloat16): "bfloat",
}


def expand(root: Expr) -> Expr:
    """Like `expr.expand`, with the hardware's 16-bit conversions. They drop a NaN's sign, so that is put back."""

    def sign(x: Expr, wanted: DType) -> Expr:
        bit = x.bitcast(dtypes.sized("uint", x.dtype.itemsize)) >> x.dtype.bits - 1
        return bit.convert(wanted) << wanted.bits - 1

    def change(node: Expr) -> Expr:
        if node.op != "call":
            return node
        (x, *_), bits = node.args, dtypes.sized("uint", node.dtype.itemsize)
        if (x.dtype, node.dtype) in _CONVERSIONS and cast_expr(x, node.dtype) is node:
            return (x.convert(node.dtype).bitcast(bits) | sign(x, bits)).bitcast(node.dtype)
        return node.attr(*node.args)

    return expr.rewrite(root, change)


class DeviceEmitter(Emitter):
    def __init__(self, f: Function, pointers: Mapping[Any, str], starts: Mapping[Buffer, int], atoms: Any) -> None:
        """Each pointer is to the element of its buffer that `starts` gives."""
        super().__init__(f, pointers, atoms)
        self.starts = starts

    def address(self, buffer: Buffer, offset: Dim) -> str:
        return super().address(buffer, offset - self.starts[buffer])

    def inner(self, atoms: dict[Any, Int]) -> "DeviceEmitter":
        """An emitter that knows what this one does, and these atoms too."""
        result = DeviceEmitter(self.f, self.pointers, self.starts, {**self._known, **atoms})
        result.lanes = self.lanes
        return result

    def learn(self, other: "DeviceEmitter") -> None:
        self._known.update(other._known)

    def hold(self, buffer: Buffer, offset: Dim, value: str) -> None:
        """Let later loads of that place use a register."""
        self._known[expr.load(buffer, offset)] = value

    def _emit(self, node: Expr, lanes: int) -> str:
        if node.op == "search":
            return self._search(node.args[0].attr[0], *map(self.value, node.args[1:]))
        if node.op == "frem":
            kind = register_type(node.dtype)
            name, sides = (
                _remainder(self.f.module, kind),
                [self.split(self.value(x, lanes), kind, lanes) for x in node.args],
            )
            return self.join([self.f.call(kind, name, (kind, a), (kind, b)) for a, b in zip(*sides, strict=True)], kind)
        return super()._emit(node, lanes)

    def convert(self, value: str, source: DType, target: DType, lanes: int) -> str:
        if (source, target) not in _CONVERSIONS:
            return super().convert(value, source, target, lanes)
        f, (bits, half, wide) = self.f, [vector(each, lanes) for each in ("i16", _CONVERSIONS[source, target], "float")]
        if source.is_half:
            return f.op(f"fpext {half} {f.op(f'bitcast {bits} {value} to {half}')} to {wide}")
        return f.op(f"bitcast {half} {f.op(f'fptrunc {wide} {value} to {half}')} to {bits}")

    def split(self, value: str, scalar: str, lanes: int) -> list[str]:
        if lanes == 1:
            return [value]
        return [self.f.op(f"extractelement {vector(scalar, lanes)} {value}, i64 {n}") for n in range(lanes)]

    def join(self, values: Iterable[Int], scalar: str) -> str:
        items, result = list(values), "poison"
        if len(items) == 1:
            return str(items[0])
        for n, item in enumerate(items):
            result = self.f.op(f"insertelement {vector(scalar, len(items))} {result}, {scalar} {item}, i64 {n}")
        return result

    def _search(self, keys: Buffer, start: str, stop: str, key: str) -> str:
        f, first = self.f, self.address(keys, 0)
        low, high = f.variable("i64", start), f.variable("i64", stop)
        with f.repeat() as go_on_if:
            go_on_if(f.compare("slt", low.get(), high.get()))
            middle = f.op(f"lshr i64 {f.add(low.get(), high.get())}, 1")
            is_less = f.compare("slt", f.load("i64", f.at(first, middle, "i64")), key)
            low.set(f.select(is_less, f.add(middle, 1), low.get()))
            high.set(f.select(is_less, high.get(), middle))
        return low.get()

    def _atom(self, atom: Atom) -> Int:
        """A GPU divides 32 bits several times faster than 64."""
        if not isinstance(atom, Quotient) or atom in self._known or dims.estimate(dims.bounds(atom.left)[1]) >> 32:
            return super()._atom(atom)
        f, left = self.f, self.f.op(f"trunc i64 {self.index(atom.left)} to i32")
        self._known[atom] = f.op(f"zext i32 {f.op(f'udiv i32 {left}, {atom.right}')} to i64")
        return super()._atom(atom)

    def _in_each_lane(self, position: Dim, lanes: int) -> list[Int]:
        if any(self.lanes.var in atom.unknowns for atom in expr.lookups(position)):
            return list(self.split(super()._indices(position), "i64", lanes))
        return [self.index(dims.substitute(position, {self.lanes.var: n})) for n in range(lanes)]

    def _indices(self, position: Dim) -> str:
        return self.join(self._in_each_lane(position, self.lanes.count), "i64")

    def _pointers(self, buffer: Buffer, offset: Dim, lanes: int) -> tuple[list[str], int]:
        """One pointer and its alignment if the lanes are neighbours in memory, else a pointer for each."""
        size = buffer.dtype.itemsize
        if lanes > 1 and self.lanes.var and dims.stride(offset, self.lanes.var) != 1:
            places = self._in_each_lane(offset - self.starts[buffer], lanes)
            return [self.f.at(self.pointers[buffer], place, memory_type(buffer.dtype)) for place in places], size
        factors = [lanes, *dims.terms(dims.substitute(offset, {self.lanes.var: 0}) if lanes > 1 else 0).values()]
        part = buffer
        while part.home:
            part, start = part.home
            factors += dims.terms(start).values()
        return [self.address(buffer, offset)], min(math.gcd(*factors) * size, _VECTOR_BYTES)

    def load(self, buffer: Buffer, offset: Dim, lanes: int) -> str:
        f, scalar = self.f, memory_type(buffer.dtype)
        pointers, alignment = self._pointers(buffer, offset, lanes)
        kind = vector(scalar, lanes // len(pointers))
        value = self.join([f.op(f"load {kind}, ptr {pointer}, align {alignment}") for pointer in pointers], scalar)
        is_flag = buffer.dtype is dtypes.bool_
        return f.compare("ne", value, "zeroinitializer", vector(scalar, lanes)) if is_flag else value

    def store(self, buffer: Buffer, offset: Dim, value: str, lanes: int) -> None:
        scalar = memory_type(buffer.dtype)
        if buffer.dtype is dtypes.bool_:
            value = self.convert(value, dtypes.bool_, dtypes.uint8, lanes)
        pointers, alignment = self._pointers(buffer, offset, lanes)
        for pointer, part in zip(pointers, self.split(value, scalar, len(pointers)), strict=True):
            self.f.do(f"store {vector(scalar, lanes // len(pointers))} {part}, ptr {pointer}, align {alignment}")


def _remainder(module: Module, kind: str) -> str:
    """C's fmod by long division, in which every step is exact. LLVM's own for this target is not."""
    name = f"fmod_{kind}"
    if any(function.name == name for function in module.functions):
        return name
    f: Function = module.function(name, [f"{kind} %a", f"{kind} %b"], kind, "internal")
    size, divisor = (f.intrinsic("fabs", kind, side) for side in ("%a", "%b"))
    for fault in (f"ueq {kind} {size}, 0x7FF0000000000000", f"ueq {kind} {divisor}, 0.0"):
        with f.when(f.op(f"fcmp {fault}")):
            f.leave(f"{kind} 0x7FF8000000000000")
    rest, step = f.variable(kind, size), f.variable(kind, divisor)
    with f.repeat() as go_on_if:
        doubled = f.op(f"fmul {kind} {step.get()}, 2.0")
        go_on_if(f.op(f"fcmp ole {kind} {doubled}, {size}"))
        step.set(doubled)
    with f.repeat() as go_on_if:
        fits = f.op(f"fcmp oge {kind} {rest.get()}, {step.get()}")
        rest.set(f.select(fits, f.op(f"fsub {kind} {rest.get()}, {step.get()}"), rest.get(), kind))
        go_on_if(f.op(f"fcmp ogt {kind} {step.get()}, {divisor}"))
        step.set(f.op(f"fmul {kind} {step.get()}, 0.5"))
    f.leave(f"{kind} {f.intrinsic('copysign', kind, rest.get(), '%a')}")
    return name
