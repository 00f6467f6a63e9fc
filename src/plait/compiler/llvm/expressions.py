"""Emits expressions and indices, on scalars or along one loop variable as vectors."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from plait.base import dims, dtypes, expr
from plait.base.dims import Atom, Dim, Least, Quotient, Var
from plait.base.dtypes import DType
from plait.base.expr import Expr, Lookup
from plait.base.loops import Combine, neutral
from plait.compiler.llvm.builder import Function, Int, flags_for, mangled, vector, vector_of

SHORT_STEPS = (2, 3, 4)
"""The strides at which a vector moves as a block of memory, which is far quicker than a gather or a scatter."""

_INTRINSICS = {"sqrt": "sqrt", "fma": "fma", "abs": "fabs", "copysign": "copysign"}
_INTRINSICS |= {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "rint": "roundeven"}
_INSTRUCTIONS = {  # for floats, signed integers, and the rest
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "", ""),
    "frem": ("frem", "", ""),
    "quot": ("", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}


def register_type(dtype: DType) -> str:
    if dtype.kind == "float" and not dtype.is_half:
        return "float" if dtype is dtypes.float32 else "double"
    return "i1" if dtype is dtypes.bool_ else f"i{dtype.bits}"


def memory_type(dtype: DType) -> str:
    return "i8" if dtype is dtypes.bool_ else register_type(dtype)


def literal(constant: Expr) -> str:
    if constant.dtype is dtypes.float32:  # LLVM spells a float as the double of equal value
        (number,) = struct.unpack("f", struct.pack("I", constant.attr))
        return "0x" + struct.pack(">d", number).hex().upper()
    return f"0x{constant.attr:016X}" if constant.dtype is dtypes.float64 else str(constant.attr)


def identity(combine: Combine, dtype: DType) -> str:
    return literal(neutral(combine, dtype))


def instruction(op: str, dtype: DType) -> str:
    return _INSTRUCTIONS[op][{"float": 0, "int": 1}.get(dtype.kind, 2)]


@dataclass(frozen=True)
class Lanes:
    """`count` consecutive values of `var` at once, of which `mask` picks the real ones."""

    var: Var | None = None
    count: int = 1
    mask: str | None = None


class Emitter:
    """Computes each expression once, as a scalar unless it varies across the lanes."""

    def __init__(self, function: Function, pointers: Mapping[Any, str], atoms: Mapping[Any, Int]) -> None:
        self.f, self.pointers = function, pointers
        self.lanes = Lanes()
        self._known: dict[Any, Any] = dict(atoms)

    @contextmanager
    def scope(self, atoms: Mapping[Any, Int], lanes: Lanes | None = None) -> Iterator[None]:
        """The body of a loop or branch: what is computed inside is forgotten after it."""
        saved = self._known, self.lanes
        self._known, self.lanes = {**self._known, **atoms}, lanes or self.lanes
        yield
        self._known, self.lanes = saved

    def hoist(self, roots: Iterable[Expr]) -> None:
        """Compute now the parts that do not depend on a loop which has yet to begin."""
        stack, seen = list(roots), set()
        while stack:
            each = stack.pop()
            if each not in seen and each not in self._known:
                seen.add(each)
                if all(atom in self._known for atom in each.unknowns):
                    self.value(each)
                else:
                    stack += [*_needed(each), *map(_clamped, expr.lookups(each.position))]

    def width(self, unknowns: frozenset[Atom]) -> int:
        return self.lanes.count if self.lanes.var in unknowns else 1

    def value(self, root: Expr, lanes: int | None = None) -> str:
        """The register that holds `root`, spread over `lanes` if it is a scalar."""
        stack = [root]
        while stack:
            top = stack[-1]
            if missing := [arg for arg in _needed(top) if arg not in self._known]:
                stack += reversed(missing)
            elif stack.pop() not in self._known:
                self._known[top] = self._emit(top, self.width(top.unknowns))
        if lanes in (None, self.width(root.unknowns)):
            return self._known[root]
        assert lanes is not None
        if (root, lanes) not in self._known:
            self._known[root, lanes] = self.f.splat(register_type(root.dtype), self._known[root], lanes)
        return self._known[root, lanes]

    def _emit(self, node: Expr, lanes: int) -> str:
        f, op = self.f, node.op
        kind = vector(register_type(node.dtype), lanes)
        if op == "const":
            return literal(node)
        if op == "index":
            return self._indices(node.position) if lanes > 1 else str(self.index(node.position))
        if op == "load":
            return self.load(node.attr[0], node.position, lanes)
        if op == "rarely":
            return self._rarely(node, lanes)
        args = [self.value(arg, lanes) for arg in node.args]
        source = node.args[0].dtype
        given = vector(register_type(source), lanes)
        if op == "select":
            return f.op(f"select {given} {args[0]}, {kind} {args[1]}, {kind} {args[2]}")
        if op == "convert":
            return self.convert(args[0], source, node.dtype, lanes)
        if op == "bitcast":
            return args[0] if given == kind else f.op(f"bitcast {given} {args[0]} to {kind}")
        if op == "neg":
            return f.op(
                f"fneg {kind} {args[0]}" if source.kind == "float" else f"sub {kind} zeroinitializer, {args[0]}"
            )
        if op in _INTRINSICS:
            return f.intrinsic(_INTRINSICS[op], kind, *args)
        return f.op(f"{instruction(op, source)} {given} {args[0]}, {args[1]}")

    def _rarely(self, node: Expr, lanes: int) -> str:
        f, kind = self.f, vector(register_type(node.dtype), lanes)
        flags, usual = self.value(node.args[0], lanes), self.value(node.args[2], lanes)
        result, needed = f.variable(kind, usual), flags
        if lanes > 1:
            real = f.op(f"and {flags_for(kind)} {flags}, {self.lanes.mask}") if self.lanes.mask else flags
            needed = f.call("i1", f"llvm.vector.reduce.or.v{lanes}i1", (flags_for(kind), real))
        with f.when(needed, unlikely=True), self.scope({}):
            slow = self.value(node.args[1], lanes)
            result.set(f.op(f"select {flags_for(kind)} {flags}, {kind} {slow}, {kind} {usual}"))
        return result.get()

    def convert(self, value: str, source: DType, target: DType, lanes: int) -> str:
        old, new = (vector(register_type(dtype), lanes) for dtype in (source, target))
        half, op = vector("half", lanes), self.f.op
        if source is dtypes.float16 and target is dtypes.float32:
            return op(f"fpext {half} {op(f'bitcast {old} {value} to {half}')} to {new}")
        if source is dtypes.float32 and target is dtypes.float16:
            return op(f"bitcast {half} {op(f'fptrunc {old} {value} to {half}')} to {new}")
        if old == new:
            return value
        grows = source is dtypes.bool_ or target.itemsize > source.itemsize
        if source.kind == "float":
            name = {"float": "fpext" if grows else "fptrunc", "int": "fptosi"}.get(target.kind, "fptoui")
        elif target.kind == "float":
            name = "sitofp" if source.kind == "int" else "uitofp"
        else:
            name = "trunc" if not grows else "sext" if source.kind == "int" else "zext"
        return self.f.op(f"{name} {old} {value} to {new}")

    def combine(self, how: Combine, dtype: DType, a: str, b: str, lanes: int) -> str:
        kind = vector(register_type(dtype), lanes)
        if how in ("add", "mul"):
            return self.f.op(f"{instruction(how, dtype)} {kind} {a}, {b}")
        if dtype is dtypes.bool_:
            return self.f.op(f"{'or' if how == 'max' else 'and'} {kind} {a}, {b}")
        return self.f.intrinsic(("s" if dtype.kind == "int" else "u") + how, kind, a, b)

    def index(self, position: Dim) -> Int:
        """An index as a scalar. If it varies across the lanes, this is its value in the first."""
        if isinstance(position, int):
            return position
        if position not in self._known:
            result: Int = 0
            for term, factor in dims.sorted_terms(position):
                part: Int = factor
                for atom in term:
                    part = self.f.mul(self._atom(atom), part)
                result = self.f.add(result, part)
            self._known[position] = result
        return self._known[position]

    def _atom(self, atom: Atom) -> Int:
        if atom not in self._known:
            if isinstance(atom, Lookup):
                self._known[atom] = self.value(_clamped(atom))
            else:
                assert isinstance(atom, Least | Quotient), f"{atom} has no value here"
                pair = self.index(atom.left), self.index(atom.right)
                self._known[atom] = self.f.least(*pair) if isinstance(atom, Least) else self.f.div(*pair)
        return self._known[atom]

    def _indices(self, position: Dim) -> str:
        """An index in every lane."""
        f, var, lanes = self.f, self.lanes.var, self.lanes.count
        assert var is not None
        if position == var.dim:
            return f.op(
                f"add <{lanes} x i64> {f.splat('i64', self.index(position), lanes)}, {vector_of('i64', range(lanes))}"
            )
        varying = {term: n for term, n in dims.sorted_terms(position) if any(var in atom.unknowns for atom in term)}
        result = expr.index(position - dims.from_terms(varying))
        for term, factor in varying.items():
            part = expr.index(dims.product(atom.dim for atom in term if var not in atom.unknowns) * factor)
            for atom in term:
                if var in atom.unknowns:
                    part = _as_expr(atom) if part is expr.index(1) else part * _as_expr(atom)
            result = result + part
        return self.value(result, lanes)

    def _step(self, offset: Dim, lanes: int) -> Dim | None:
        return 1 if lanes == 1 or self.lanes.var is None else dims.stride(offset, self.lanes.var)

    def _scattered(self, buffer: Any, offset: Dim, lanes: int) -> tuple[str, tuple[str, str], tuple[str, str]]:
        """The suffix, pointers and mask of a gather or scatter."""
        scalar, offsets = memory_type(buffer.dtype), self.value(expr.index(offset), lanes)
        pointers = self.f.op(f"getelementptr {scalar}, ptr {self.pointers[buffer]}, <{lanes} x i64> {offsets}")
        mask = (f"<{lanes} x i1>", self.lanes.mask or "splat (i1 1)")
        return f"{mangled(vector(scalar, lanes))}.v{lanes}p0", (f"<{lanes} x ptr> align 1", pointers), mask

    def address(self, buffer: Any, offset: Dim) -> str:
        return self.f.at(self.pointers[buffer], self.index(offset), memory_type(buffer.dtype))

    def load(self, buffer: Any, offset: Dim, lanes: int) -> str:
        f, kind = self.f, vector(memory_type(buffer.dtype), lanes)
        step, mask = self._step(offset, lanes), self.lanes.mask if lanes > 1 else None
        if step == 1:
            value = f.load(kind, self.address(buffer, offset), mask)
        elif step == -1 and mask is None:
            value = f.shuffle(
                kind, f.load(kind, self.address(buffer, offset - (lanes - 1))), "poison", range(lanes)[::-1]
            )
        elif step in SHORT_STEPS and mask is None:
            width = lanes << (int(step) - 1).bit_length()
            wide, reach = vector(memory_type(buffer.dtype), width), (lanes - 1) * int(step) + 1
            block = f.load(wide, self.address(buffer, offset), f.first_lanes(reach, width))
            value = f.shuffle(wide, block, "poison", range(0, reach, step))
        else:
            suffix, *arguments = self._scattered(buffer, offset, lanes)
            value = f.call(kind, f"llvm.masked.gather.{suffix}", *arguments, (kind, "zeroinitializer"))
        return f.compare("ne", value, "zeroinitializer", kind) if buffer.dtype is dtypes.bool_ else value

    def store(self, buffer: Any, offset: Dim, value: str, lanes: int) -> None:
        kind = vector(memory_type(buffer.dtype), lanes)
        if buffer.dtype is dtypes.bool_:
            value = self.convert(value, dtypes.bool_, dtypes.uint8, lanes)
        step = self._step(offset, lanes)
        if step == 1:
            self.f.store(kind, value, self.address(buffer, offset), self.lanes.mask if lanes > 1 else None)
        elif isinstance(step, int) and step in SHORT_STEPS and self.lanes.mask is None:
            places = range(lanes << (step - 1).bit_length())
            spread = self.f.shuffle(kind, value, "poison", [min(place // step, lanes - 1) for place in places])
            mask = vector_of("i1", [int(place % step == 0 and place < lanes * step) for place in places])
            self.f.store(vector(memory_type(buffer.dtype), len(places)), spread, self.address(buffer, offset), mask)
        else:
            suffix, *arguments = self._scattered(buffer, offset, lanes)
            self.f.call("void", f"llvm.masked.scatter.{suffix}", (kind, value), *arguments)


def _needed(node: Expr) -> tuple[Expr, ...]:
    return node.args[::2] if node.op == "rarely" else node.args


def _least(a: Expr, b: Expr) -> Expr:
    return expr.select(a < b, a, b)


def _clamped(atom: Lookup) -> Expr:
    position = _least(expr.expand(atom.expr), expr.index(atom.extent - 1))
    return expr.select(position < 0, 0, position)


def _as_expr(atom: Atom) -> Expr:
    if isinstance(atom, Lookup):
        return _clamped(atom)
    if isinstance(atom, Least):
        return _least(expr.index(atom.left), expr.index(atom.right))
    if isinstance(atom, Quotient):
        sides = [expr.index(side).bitcast(dtypes.uint64) for side in (atom.left, dims.greatest(atom.right, 1))]
        return sides[0].apply("quot", sides[1]).bitcast(dtypes.int64)
    return expr.index(atom.dim)
