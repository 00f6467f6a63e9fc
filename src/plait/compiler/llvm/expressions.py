"""Emits expressions and indices, on scalars or along one loop variable as vectors."""

import operator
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
from plait.compiler.llvm.builder import Function, Int, flags_for, vector, vector_of

_NEEDED = {"rarely": slice(0, 3, 2), "guarded": slice(1, 2), "scaled": slice(2, 3)}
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
    steps: Int | None = None
    """How many values of `var` are real, if those are the first."""
    inner: Var | None = None
    """An axis that lies whole within the lanes, once for each value of `var`."""

    @property
    def row(self) -> int:
        return int(self.inner.extent) if self.inner else 1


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
        return self.lanes.count if self.lanes.var in unknowns or self.lanes.inner in unknowns else 1

    def real(self, flags: str) -> str:
        """The flags of a whole vector, without those of lanes that are masked."""
        return self.f.both(flags, self.lanes.mask, self.lanes.count) if self.lanes.mask else flags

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
        if op == "scaled":
            return self.value(node.args[2], lanes)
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
        result = f.variable(kind, usual)
        with f.when(f.any(self.real(flags) if lanes > 1 else flags, lanes), unlikely=True), self.scope({}):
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
        f, lanes, row = self.f, self.lanes.count, self.lanes.row
        moving = {
            var: step for var, step in ((self.lanes.var, operator.floordiv), (self.lanes.inner, operator.mod)) if var
        }
        for var, step in moving.items():
            if position == var.dim:
                steps = vector_of("i64", [step(lane, row) for lane in range(lanes)])
                return f.op(f"add <{lanes} x i64> {f.splat('i64', self.index(position), lanes)}, {steps}")
        varying = {term: n for term, n in dims.sorted_terms(position) if any(a.unknowns & moving.keys() for a in term)}
        result = expr.index(position - dims.from_terms(varying))
        for term, factor in varying.items():
            part = expr.index(dims.product(atom.dim for atom in term if atom.unknowns.isdisjoint(moving)) * factor)
            for atom in term:
                if not atom.unknowns.isdisjoint(moving):
                    part = _as_expr(atom) if part is expr.index(1) else part * _as_expr(atom)
            result = result + part
        return self.value(result, lanes)

    def address(self, buffer: Any, offset: Dim) -> str:
        return self.f.at(self.pointers[buffer], self.index(offset), memory_type(buffer.dtype))

    def load(self, buffer: Any, offset: Dim, lanes: int) -> str:
        """Each kind of processor has its own ways to reach memory."""
        raise NotImplementedError


def _needed(node: Expr) -> tuple[Expr, ...]:
    """The arguments that are always computed."""
    return node.args[_NEEDED.get(node.op, slice(None))]


def _least(a: Expr, b: Expr) -> Expr:
    return expr.select(a < b, a, b)


def _clamped(atom: Lookup) -> Expr:
    """Unsigned, so that one comparison also catches what is negative."""
    sides = expr.expand(atom.expr), expr.index(dims.greatest(atom.extent - 1, 0))
    return _least(*[side.bitcast(dtypes.uint64) for side in sides]).bitcast(dtypes.int64)


def _as_expr(atom: Atom) -> Expr:
    if isinstance(atom, Lookup):
        return _clamped(atom)
    if isinstance(atom, Least):
        return _least(expr.index(atom.left), expr.index(atom.right))
    if isinstance(atom, Quotient):
        sides = [expr.index(side).bitcast(dtypes.uint64) for side in (atom.left, dims.greatest(atom.right, 1))]
        return sides[0].apply("quot", sides[1]).bitcast(dtypes.int64)
    return expr.index(atom.dim)
