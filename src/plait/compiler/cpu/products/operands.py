"""What the routines of a matrix product are given, and the parts into which they cut it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from plait.base.dtypes import DType
from plait.compiler.llvm.builder import Function, Int

UNBOUNDED = 1 << 60
"""As the edge of a band: it cuts nothing off."""


@dataclass(frozen=True)
class Form:
    """A kind of product, which has a routine of its own."""

    dtype: DType
    is_listed: bool = False
    """The first operand has no strides: `a_m` and `a_k` are the addresses of tables of offsets."""
    is_paired: bool = False
    """Each element of an operand holds two bfloat16, which are neighbours along `k`."""

    @property
    def name(self) -> str:
        return f"{self.dtype}{'.listed' * self.is_listed}{'.paired' * self.is_paired}"


class Operands(NamedTuple):
    """Sizes, and then each matrix with its strides."""

    m: Int
    n: Int
    k: Int
    a: Any
    a_m: Int
    a_k: Int
    b: Any
    b_k: Int
    b_n: Int
    c: Any
    c_m: Int
    adds: Any = "false"
    k_from: Int = -UNBOUNDED
    k_to: Int = UNBOUNDED
    """Row `i` of `a` is zero outside `range(i + k_from, i + k_to)`."""

    def arguments(self) -> list[tuple[str, Int]]:
        kinds = {"a": "ptr", "b": "ptr", "c": "ptr", "adds": "i1"}
        return [(kinds.get(name, "i64"), value) for name, value in self._asdict().items()]

    def terms(self, f: Function, form: Form, start: Int, most: Int) -> "Operands":
        """Some of the terms of each sum, which add to those before them."""
        adds = self.adds if start == 0 else f.select(f.compare("eq", start, 0), self.adds, 1, "i1")
        a, a_k = _moved_in_a(f, form, self.a, self.a_k, start)
        band = {"k_from": f.sub(self.k_from, start), "k_to": f.sub(self.k_to, start)}
        k, b = f.least(most, f.sub(self.k, start)), _moved(f, form, self.b, self.b_k, start)
        return self._replace(k=k, a=a, a_k=a_k, b=b, adds=adds, **band)

    def columns(self, f: Function, form: Form, start: Int, most: Int) -> "Operands":
        b, c = _moved(f, form, self.b, self.b_n, start), _moved(f, form, self.c, 1, start)
        return self._replace(n=f.least(most, f.sub(self.n, start)), b=b, c=c)

    def rows(self, f: Function, form: Form, start: Int, stop: Int) -> "Operands":
        a, a_m = _moved_in_a(f, form, self.a, self.a_m, start)
        band = {"k_from": f.add(self.k_from, start), "k_to": f.add(self.k_to, start)}
        return self._replace(m=f.sub(stop, start), a=a, a_m=a_m, c=_moved(f, form, self.c, self.c_m, start), **band)


def _moved(f: Function, form: Form, pointer: str, stride: Int, steps: Int) -> str:
    return f.at(pointer, f.mul(steps, stride), f"i{form.dtype.bits}")


def _moved_in_a(f: Function, form: Form, a: str, stride: Int, steps: Int) -> tuple[str, Int]:
    return (a, f.add(stride, f.mul(steps, 8))) if form.is_listed else (_moved(f, form, a, stride, steps), stride)


PARAMETERS = Operands._make(f"%{name}" for name in Operands._fields)
