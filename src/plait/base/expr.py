"""Scalar expressions: what one element of a result is, in operations that every target has.

| `op` | Meaning |
|---|---|
| `const`, `index`, `load` | `attr` is the bits, a `Dim`, or a buffer and an offset in elements |
| `call` | `attr(*args)`: a primitive's loop form, kept folded until code is emitted |
| `add sub mul neg` | IEEE on floats, wrapping on integers |
| `div sqrt fma abs floor ceil trunc rint copysign frem` | floats only, all correctly rounded |
| `quot rem` | truncating integer division; the divisor must not be 0, nor -1 under the least integer |
| `and or xor shl shr` | the shift must be less than the width; `shr` keeps the sign of a signed dtype |
| `lt le eq ne` | false for NaN, except `ne` |
| `select`, `rarely` | `args[1] if args[0] else args[2]`; `rarely` computes `args[1]` only when some lane needs it |
| `scaled` | `args[0] * 2 ** args[1]` for a whole float `args[1]`, or else `args[2]`, which must give the same |
| `guarded` | `args[0]` if no index in `args[2:]` is negative, else `args[1]`; only then are its loads made. CPU only |
| `convert`, `bitcast` | a float must fit the integer dtype that it converts to |

16-bit floats are storage only: they can be loaded, selected and bitcast. A target that has the instructions may also
convert between float16 and float32.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from plait.base import dims, dtypes
from plait.base.dims import Atom, Bindings, Dim
from plait.base.dtypes import DType
from plait.base.interned import Interned

Operand: TypeAlias = "Expr | int | float"


def _binary(op: str, swap: bool = False, compares: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    def method(self: "Expr", other: Operand) -> "Expr":
        args = (self.like(other), self) if swap else (self, self.like(other))
        return Expr(op, args, dtypes.bool_ if compares else self.dtype, None)

    return method


class Expr(Interned):
    """An immutable expression. Equal ones are one object, so use `.eq` and `.ne` to compare their values."""

    __slots__ = ("args", "attr", "dtype", "op", "position", "unknowns")

    def _build(self, op: str, args: tuple["Expr", ...], dtype: DType, attr: Any) -> None:
        self.op, self.args, self.dtype, self.attr = op, args, dtype, attr
        self.position: Dim = attr if op == "index" else attr[1] if op == "load" else 0
        """The dimension inside an `index` or a `load`, else 0."""
        unknowns = dims.unknowns(self.position)
        for arg in args:
            unknowns = arg.unknowns if unknowns <= arg.unknowns else unknowns | arg.unknowns
        self.unknowns: frozenset[Atom] = unknowns

    def like(self, other: Operand) -> "Expr":
        """`other` as an expression of this one's dtype."""
        if not isinstance(other, Expr):
            return constant(other, self.dtype)
        assert other.dtype is self.dtype, f"{self.dtype} meets {other.dtype}"
        return other

    def apply(self, op: str, *others: Operand) -> "Expr":
        """An operation whose operands and result all have this dtype, such as `x.apply("sqrt")`."""
        return Expr(op, (self, *map(self.like, others)), self.dtype, None)

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt", compares=True), _binary("lt", swap=True, compares=True)
    __le__, __ge__ = _binary("le", compares=True), _binary("le", swap=True, compares=True)
    eq, ne = _binary("eq", compares=True), _binary("ne", compares=True)

    def __neg__(self) -> "Expr":
        return self.apply("neg")

    def __abs__(self) -> "Expr":
        return self.apply("abs")

    def __invert__(self) -> "Expr":
        return self ^ (-1 if self.dtype.kind == "int" else self.dtype.limits[1])

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value yet; use select")

    def convert(self, dtype: DType) -> "Expr":
        return self if dtype is self.dtype else Expr("convert", (self,), dtype, None)

    def bitcast(self, dtype: DType) -> "Expr":
        return self if dtype is self.dtype else Expr("bitcast", (self,), dtype, None)

    def __repr__(self) -> str:
        return self.describe(repr)

    def describe(self, name: Callable[["Expr"], str]) -> str:
        """This operation as text, with its arguments as `name` gives them."""
        match self.op:
            case "const":
                return str(value_of(self))
            case "index":
                return f"({self.attr})"
            case "load":
                return f"{self.attr[0]}[{self.attr[1]}]"
        label = self.attr.name if self.op == "call" else self.dtype.name if self.op == "convert" else self.op
        return f"{label}({', '.join(map(name, self.args))})"


class Lookup(Atom):
    """An int64 read from data and used as an index. It is clamped into `range(extent)`, so it is always safe."""

    __slots__ = ("expr", "extent")

    def _build(self, expr: Expr, extent: Dim) -> None:
        self.expr, self.extent, self.varies = expr, extent, True
        self.text, self.unknowns = f"@{expr.describe(lambda _: '..')}", expr.unknowns | dims.unknowns(extent)

    def greatest(self) -> Dim:
        return self.extent - 1

    def substitute(self, bindings: Bindings) -> Dim:
        return lookup(substitute(self.expr, bindings), dims.substitute(self.extent, bindings))


def constant(value: int | float, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        return Expr("const", (), dtype, int(np.array(value, dtype.dtype).view(f"u{dtype.itemsize}")))


def value_of(const: Expr) -> Any:
    """A constant as a NumPy scalar."""
    return np.array(const.attr, f"u{const.dtype.itemsize}").view(const.dtype.dtype)[()]


def index(position: Dim) -> Expr:
    return Expr("index", (), dtypes.int64, position)


def load(buffer: Any, offset: Dim) -> Expr:
    return Expr("load", (), buffer.dtype, (buffer, offset))


def lookup(position: Expr, extent: Dim) -> Dim:
    """`position` as an index into an axis. One that is plain arithmetic stays so, and can be analysed."""
    is_plain = position.op == "index" and dims.surely_at_most(0, position.attr)
    if is_plain and (dims.surely_at_most(1, extent) or dims.surely_at_most(position.attr + 1, extent)):
        return dims.least(position.attr, extent - 1)
    return Lookup(position, extent).dim


def select(condition: Expr, yes: Operand, no: Operand, op: str = "select") -> Expr:
    model = yes if isinstance(yes, Expr) else no
    assert isinstance(model, Expr), "one branch must be an expression, to give the dtype"
    return Expr(op, (condition, model.like(yes), model.like(no)), model.dtype, None)


def rarely(condition: Expr, slow: Expr, usual: Expr) -> Expr:
    return select(condition, slow, usual, "rarely")


def scaled(x: Expr, power: Expr, otherwise: Expr) -> Expr:
    return x.apply("scaled", power, otherwise)


def guarded(margins: Iterable[Dim], inside: Expr, outside: Expr) -> Expr:
    doubtful = [margin for margin in margins if not dims.surely_at_most(0, margin)]
    if inside is outside or any(dims.surely_at_most(margin, -1) for margin in doubtful):
        return outside
    return Expr("guarded", (inside, outside, *map(index, doubtful)), inside.dtype, None) if doubtful else inside


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    return a.apply("fma", b, c)


def lookups(position: Dim) -> list[Lookup]:
    return [atom for atom in dims.atoms(position) if isinstance(atom, Lookup)]


def walk(roots: Iterable[Expr], into_lookups: bool = True) -> Iterator[Expr]:
    """Each distinct subexpression, arguments first."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            if expr.args:
                stack.append((expr, True))
                for arg in expr.args[::-1]:
                    stack.append((arg, False))
            elif into_lookups and type(expr.position) is not int and (found := lookups(expr.position)):
                stack += [(expr, True), *[(atom.expr, False) for atom in found]]
            else:
                yield expr


def rewrite(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Rebuild `root` from the leaves up, passing each part through `change`. It does not look inside offsets."""
    done: dict[Expr, Expr] = {}
    for expr in walk([root], into_lookups=False):
        args = tuple(map(done.__getitem__, expr.args))
        done[expr] = change(expr if args == expr.args else Expr(expr.op, args, expr.dtype, expr.attr))
    return done[root]


def substitute(root: Expr, bindings: Bindings) -> Expr:
    def change(expr: Expr) -> Expr:
        if expr.op == "load":
            return load(expr.attr[0], dims.substitute(expr.position, bindings))
        return index(dims.substitute(expr.position, bindings)) if expr.op == "index" else expr

    return root if root.unknowns.isdisjoint(bindings) else rewrite(root, change)


def expand(root: Expr) -> Expr:
    """Replace each `call` by its loop form."""
    return rewrite(root, lambda expr: expr.attr(*expr.args) if expr.op == "call" else expr)
