"""LLVM IR as text, which is several times quicker to make than llvmlite's objects."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

Int: TypeAlias = int | str
"""An i64: a constant, or the name of a register."""


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.functions: list[Function] = []

    def function(self, name: str, parameters: Sequence[str], returns: str = "void", flags: str = "") -> "Function":
        """Start a function. Each parameter is a type and a name, such as `"ptr %out"`."""
        self.functions.append(Function(self, name, f"{flags} {returns} @{name}({', '.join(parameters)})"))
        return self.functions[-1]

    def text(self, attributes: str) -> str:
        defined = {function.name for function in self.functions}
        parts = [text for name, text in self.declarations.items() if name not in defined]
        parts += [function.text() for function in self.functions]
        return "\n".join([*parts, f"attributes #0 = {{ nounwind {attributes} }}", ""])


class Variable:
    """A mutable value. It is written as a stack slot, which LLVM turns into registers."""

    def __init__(self, function: "Function", kind: str, initial: Int) -> None:
        self.function, self.kind, self.slot = function, kind, function.reserve(kind)
        self.set(initial)

    def get(self) -> str:
        return self.function.load(self.kind, self.slot)

    def set(self, value: Int) -> None:
        self.function.store(self.kind, value, self.slot)


class Function:
    def __init__(self, module: Module, name: str, header: str) -> None:
        self.module, self.name, self.header = module, name, header
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def text(self) -> str:
        ending = "ret void" if " void @" in self.header else "unreachable"
        return "\n".join([f"define {self.header} #0 {{", *self._slots, *self._lines, ending, "}"])

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}.{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def op(self, instruction: str) -> str:
        name = self.fresh("%v")
        self._lines.append(f"{name} = {instruction}")
        return name

    def call(self, returns: str, name: str, *arguments: tuple[str, Int]) -> str:
        """Call a function of this module, an intrinsic or an import. Each argument is a type and a value."""
        kinds = ", ".join(kind.partition(" align")[0] for kind, _ in arguments)
        self.module.declarations.setdefault(name, f"declare {returns} @{name}({kinds})")
        text = f"call {returns} @{name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if returns == "void":
            self.do(text)
            return ""
        return self.op(text)

    def intrinsic(self, name: str, kind: str, *values: Int) -> str:
        """Call an intrinsic whose operands and result all have one type."""
        return self.call(kind, f"llvm.{name}.{mangled(kind)}", *[(kind, value) for value in values])

    def reserve(self, kind: str, align: int = 0) -> str:
        name = self.fresh("%s")
        self._slots.append(f"{name} = alloca {kind}" + (f", align {align}" if align else ""))
        return name

    def variable(self, kind: str, initial: Int) -> Variable:
        return Variable(self, kind, initial)

    def at(self, pointer: str, offset: Int, kind: str = "i8") -> str:
        return pointer if offset == 0 else self.op(f"getelementptr {kind}, ptr {pointer}, i64 {offset}")

    def load(self, kind: str, pointer: str, mask: str | None = None) -> str:
        """Lanes that `mask` leaves out are not read, and come back as zeros."""
        if mask is None:
            return self.op(f"load {kind}, ptr {pointer}, align {_alignment(kind)}")
        arguments = (f"ptr align {_alignment(kind)}", pointer), (flags_for(kind), mask), (kind, "zeroinitializer")
        return self.call(kind, f"llvm.masked.load.{mangled(kind)}.p0", *arguments)

    def store(self, kind: str, value: Int, pointer: str, mask: str | None = None) -> None:
        if mask is None:
            self.do(f"store {kind} {value}, ptr {pointer}, align {_alignment(kind)}")
        elif mask == self.first_lanes(1, parts_of(kind)[1]):  # LLVM 22 would store a truncated lane at its old width
            self.store(parts_of(kind)[0], self.part(kind, str(value), 0, 1), pointer)
        else:
            arguments = (kind, value), (f"ptr align {_alignment(kind)}", pointer), (flags_for(kind), mask)
            self.call("void", f"llvm.masked.store.{mangled(kind)}.p0", *arguments)

    def prefetch(self, pointer: str, nearest: bool) -> None:
        """Fetch a line into the first level of cache, or only into the second."""
        self.call("void", "llvm.prefetch.p0", ("ptr", pointer), ("i32", 0), ("i32", 2 + nearest), ("i32", 1))

    def _arithmetic(self, name: str, fold: Callable[[int, int], int], neutral: int, a: Int, b: Int) -> Int:
        if isinstance(a, int) and isinstance(b, int):
            return fold(a, b)
        return a if b == neutral else self.op(f"{name} i64 {a}, {b}")

    def add(self, a: Int, b: Int) -> Int:
        return b if a == 0 else self._arithmetic("add", operator.add, 0, a, b)

    def sub(self, a: Int, b: Int) -> Int:
        return self._arithmetic("sub", operator.sub, 0, a, b)

    def mul(self, a: Int, b: Int) -> Int:
        return 0 if 0 in (a, b) else b if a == 1 else self._arithmetic("mul", operator.mul, 1, a, b)

    def div(self, a: Int, b: Int) -> Int:
        """For operands that are not negative. A divisor of 0 acts as 1."""
        divisor = max(b, 1) if isinstance(b, int) else self.intrinsic("smax", "i64", b, 1)
        return self._arithmetic("udiv", operator.floordiv, 1, a, divisor)

    def least(self, a: Int, b: Int) -> Int:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smin", "i64", a, b)

    def compare(self, predicate: str, a: Int, b: Int, kind: str = "i64") -> str:
        return self.op(f"icmp {predicate} {kind} {a}, {b}")

    def select(self, condition: str, yes: Int, no: Int, kind: str = "i64") -> str:
        return self.op(f"select i1 {condition}, {kind} {yes}, {kind} {no}")

    def shuffle(self, kind: str, a: str, b: str, lanes: Sequence[int]) -> str:
        """A lane of -1 may hold anything. One lane comes as a scalar."""
        if len(lanes) == 1:
            return self.part(kind, a, lanes[0], 1)
        places = vector_of("i32", lanes).replace("-1", "poison")
        return self.op(f"shufflevector {kind} {a}, {kind} {b}, <{len(lanes)} x i32> {places}")

    def part(self, kind: str, value: str, start: int, count: int) -> str:
        """Some neighbouring lanes of a vector."""
        if count == parts_of(kind)[1]:
            return value
        if count == 1:
            return self.op(f"extractelement {kind} {value}, i64 {start}")
        return self.shuffle(kind, value, "poison", range(start, start + count))

    def both(self, a: str, b: str, lanes: int = 1) -> str:
        return self.op(f"and {vector('i1', lanes)} {a}, {b}")

    def any(self, flags: str, lanes: int) -> str:
        return flags if lanes == 1 else self.call("i1", f"llvm.vector.reduce.or.v{lanes}i1", (f"<{lanes} x i1>", flags))

    def splat(self, scalar: str, value: Int, lanes: int) -> str:
        if not str(value).startswith("%"):
            return f"splat ({scalar} {value})"
        kind = vector(scalar, lanes)
        first = self.op(f"insertelement {kind} poison, {scalar} {value}, i64 0")
        return self.op(f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer")

    def first_lanes(self, count: Int, lanes: int) -> str:
        """A mask of the first `count` lanes. The count may be negative, or more than there are."""
        if isinstance(count, int):
            return vector_of("i1", [int(lane < count) for lane in range(lanes)])
        limit = self.splat("i32", self.op(f"trunc i64 {self.least(count, lanes)} to i32"), lanes)
        return self.op(f"icmp slt <{lanes} x i32> {vector_of('i32', range(lanes))}, {limit}")

    def branch(self, condition: str, yes: str, no: str, unlikely: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if unlikely else ""
        self.do(f"br i1 {condition}, label %{yes}, label %{no}{weights}")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")
        self.label(self.fresh("after"))

    def label(self, name: str) -> None:
        self.do(f"{name}:")

    def enter(self, name: str) -> None:
        """Fall into a label."""
        self.do(f"br label %{name}")
        self.label(name)

    def leave(self, result: str = "void") -> None:
        self.do(f"ret {result}")
        self.label(self.fresh("after"))

    @contextmanager
    def when(self, condition: str, unlikely: bool = False) -> Iterator[None]:
        then, done = self.fresh("then"), self.fresh("done")
        self.branch(condition, then, done, unlikely)
        self.label(then)
        yield
        self.enter(done)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[str], None]]:
        """An endless loop. It gives a function that leaves the loop unless a condition holds."""
        top, done = self.fresh("top"), self.fresh("done")

        def go_on_if(condition: str) -> None:
            rest = self.fresh("rest")
            self.branch(condition, rest, done)
            self.label(rest)

        self.enter(top)
        yield go_on_if
        self.do(f"br label %{top}")
        self.label(done)

    @contextmanager
    def loop(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Int]:
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and 0 < stop - start <= step:
            yield start
            return
        counter, body, done = self.variable("i64", start), self.fresh("body"), self.fresh("done")
        self.branch(self.compare("slt", start, stop), body, done)
        self.label(body)
        position = counter.get()
        yield position
        following = self.op(f"add nsw i64 {position}, {step}")
        counter.set(following)
        self.branch(self.compare("slt", following, stop), body, done)
        self.label(done)


_VECTOR = re.compile(r"<(\d+) x (\w+)>")
_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}


def vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def vector_of(scalar: str, values: Sequence[int]) -> str:
    return f"<{', '.join(f'{scalar} {value}' for value in values)}>"


def parts_of(kind: str) -> tuple[str, int]:
    """The scalar type and the number of lanes."""
    match = _VECTOR.fullmatch(kind)
    return (match[2], int(match[1])) if match else (kind, 1)


def flags_for(kind: str) -> str:
    return vector("i1", parts_of(kind)[1])


def mangled(kind: str) -> str:
    scalar, lanes = parts_of(kind)
    return (f"v{lanes}" if lanes > 1 else "") + _MANGLED.get(scalar, scalar)


def _alignment(kind: str) -> int:
    scalar = parts_of(kind)[0]
    return 8 if scalar == "ptr" else max(1, int(mangled(scalar)[1:]) // 8)
