"""Dimensions and indices: an int, or a canonical polynomial of atoms that are never negative.

One algebra serves shapes (whose atoms are symbols) and the compiler's addresses (which add loop variables).
There is no remainder atom: `a % d` is `a - d * (a // d)`, so that splitting an index and joining it again cancels.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from plait.base.errors import FailedPrecondition, ResourceExhausted, is_ours
from plait.base.interned import Interned

UNKNOWN = 256  # the likely value of a symbol about which nothing is known
_MAX_PROOF_STEPS = 5  # each may double the work
_MAX_TEXT = 20_000  # of one atom, which each slice of a slice with a step can make several times longer

_NOTHING: frozenset[Any] = frozenset()
_steps_left: ContextVar[list[int] | None] = ContextVar("plait_algebra_steps", default=None)


class Undecidable(FailedPrecondition):
    """The answer depends on the value of a symbol."""


@contextmanager
def limited(steps: int) -> Iterator[None]:
    """Raise `ResourceExhausted` if the algebra in the block takes more steps, as sizes from outside could make it."""
    token = _steps_left.set([steps])
    try:
        yield
    finally:
        _steps_left.reset(token)


def _spend(steps: int) -> None:
    if left := _steps_left.get():
        left[0] -= steps
        if left[0] < 0:
            raise ResourceExhausted("its symbolic sizes are too complicated")


class Atom(Interned):
    """A factor of a polynomial. `unknowns` holds the symbols and loop variables that it depends on."""

    __slots__ = ("_dim", "text", "unknowns", "varies")
    text: str
    unknowns: frozenset[Atom]
    varies: bool  # with a loop variable or with data, and not only with symbols

    @property
    def dim(self) -> Poly:
        try:
            return self._dim
        except AttributeError:
            self._dim: Poly = Poly({(self,): 1})
            return self._dim

    def greatest(self) -> Dim:
        """An upper bound in symbols alone."""
        return self.dim

    def substitute(self, bindings: Bindings) -> Dim:
        return bindings.get(self, self.dim)

    def __repr__(self) -> str:
        return self.text


class Symbol(Atom):
    """A size that is known only when a function is called. Schedules suit its `likely` value, and work for any."""

    __slots__ = ("likely",)

    def _build(self, name: str, likely: int = UNKNOWN) -> None:
        self.text, self.likely, self.unknowns, self.varies = name, likely, frozenset({self}), False


class Var(Atom):
    """A loop variable that runs from 0 up to `extent`."""

    __slots__ = ("extent",)

    def _build(self, name: str, extent: Dim) -> None:
        self.text, self.extent, self.unknowns, self.varies = name, extent, frozenset({self}), True

    def greatest(self) -> Dim:
        return self.extent - 1


class Pair(Atom):
    """An atom that is a function of two dimensions."""

    __slots__ = ("left", "right")
    FORMAT = ""

    def _build(self, left: Dim, right: Dim) -> None:
        self.left, self.right, self.text = left, right, self.FORMAT.format(left, right)
        _spend(len(self.text) // 16)
        if len(self.text) > _MAX_TEXT:
            raise ResourceExhausted("a size made from a named one is too complicated; fix that size in the signature")
        self.unknowns = unknowns(left) | unknowns(right)
        self.varies = any(atom.varies for side in (left, right) for atom in atoms(side))


class Quotient(Pair):
    __slots__ = ()
    FORMAT = "(({}) // ({}))"

    def greatest(self) -> Dim:
        return bounds(self.left)[1] // self.right

    def substitute(self, bindings: Bindings) -> Dim:
        divisor = substitute(self.right, bindings)
        return 0 if divisor == 0 else substitute(self.left, bindings) // divisor


class Least(Pair):
    __slots__ = ()
    FORMAT = "min({}, {})"

    def greatest(self) -> Dim:
        return least(bounds(self.left)[1], bounds(self.right)[1])

    def substitute(self, bindings: Bindings) -> Dim:
        return least(substitute(self.left, bindings), substitute(self.right, bindings))


def _division(swap: bool = False, remainder: bool = False) -> Callable[[Poly, Dim], Dim]:
    def method(self: Poly, other: Dim) -> Dim:
        if not isinstance(other, (int, Poly)):
            return NotImplemented
        a, b = (other, self) if swap else (self, other)
        # Plait's own indices are never negative, even where that cannot be shown.
        if isinstance(b, Poly) and not is_ours(sys._getframe(1)) and not (a >= 0 and b >= 0):
            raise Undecidable(f"{a} cannot be divided by {b} until the function is called")
        return a - b * _floor_divide(a, b) if remainder else _floor_divide(a, b)

    return method


class Poly:
    """A sum of monomials with integer coefficients, never a plain constant."""

    __slots__ = ("_atoms", "_bounds", "_hash", "terms", "unknowns")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        unknowns = _NOTHING
        for term in terms:
            for atom in term:
                unknowns = unknowns | atom.unknowns if unknowns else atom.unknowns
        self.terms, self.unknowns = terms, unknowns
        self._hash = hash(frozenset([(term, 2 * factor) for term, factor in terms.items()]))  # -1 and -2 hash alike
        self._atoms: tuple[Atom, ...] | None = None
        self._bounds: tuple[Dim, Dim] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if type(other) is Poly and self.terms == other.terms:
            return True
        if not isinstance(other, (int, float, Poly)):
            return NotImplemented
        # To Plait's own code, unequal forms are unequal. A user's `if n == 1` must not silently take one branch.
        if is_ours(sys._getframe(1)) or (isinstance(other, float) and not other.is_integer()):
            return False
        return not self - (int(other) if isinstance(other, float) else other)

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, (int, Poly)):
            return NotImplemented
        return total((self, other)) if type(other) is Poly or other else self

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, (int, Poly)):
            return NotImplemented
        if isinstance(other, int):
            return self if other == 1 else from_terms({term: f * other for term, f in self.terms.items()})
        _spend(len(self.terms) * len(other.terms))
        result: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                term = tuple(sorted(left + right, key=repr)) if left and right else left or right
                result[term] = result.get(term, 0) + a * b
        return from_terms(result)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    __floordiv__, __rfloordiv__ = _division(), _division(swap=True)
    __mod__, __rmod__ = _division(remainder=True), _division(swap=True, remainder=True)

    def __ge__(self, other: Dim) -> bool:
        if not isinstance(other, (int, Poly)):
            return NotImplemented
        if surely_at_most(other, self):
            return True
        if surely_at_most(self + 1, other):
            return False
        raise Undecidable(f"how {self} compares with {other} is not known until the function is called")

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1 if isinstance(other, (int, Poly)) else NotImplemented

    def __le__(self, other: Dim) -> bool:
        return not self > other if isinstance(other, (int, Poly)) else NotImplemented

    def __lt__(self, other: Dim) -> bool:
        return not self >= other if isinstance(other, (int, Poly)) else NotImplemented

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> int:
        raise Undecidable(f"the size {self} is not known until the function is called")

    def __repr__(self) -> str:
        parts = [
            "*".join([str(factor)] * (factor != 1 or not term) + [atom.text for atom in term])
            for term, factor in sorted_terms(self)
        ]
        return " + ".join(parts).replace("+ -1*", "- ").replace("+ -", "- ")


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[Atom, ...]
Bindings: TypeAlias = Mapping[Any, Dim]


def terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Poly) else {(): dim} if dim else {}


def sorted_terms(dim: Dim) -> list[tuple[Monomial, int]]:
    return sorted(terms(dim).items(), key=lambda item: (not item[0], repr(item[0])))


def from_terms(parts: Mapping[Monomial, int]) -> Dim:
    if _steps_left.get():
        _spend(1 + sum(map(len, parts)))
    kept = {term: factor for term, factor in parts.items() if factor} if 0 in parts.values() else dict(parts)
    return Poly(kept) if any(kept) else kept.get((), 0)


def total(dims: Iterable[Dim]) -> Dim:
    result: dict[Monomial, int] = {}
    constant = 0
    for dim in dims:
        if isinstance(dim, Poly):
            for term, factor in dim.terms.items():
                result[term] = result[term] + factor if term in result else factor
        else:
            constant += dim
    if not result:
        return constant
    if constant:
        result[()] = result.get((), 0) + constant
    return from_terms(result)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def atoms(dim: Dim) -> tuple[Atom, ...]:
    """Every atom of `dim`, inner ones first."""
    if not isinstance(dim, Poly):
        return ()
    if dim._atoms is None:
        found: list[Atom] = []
        for term, _ in sorted_terms(dim):
            for atom in term:
                found += (*atoms(atom.left), *atoms(atom.right), atom) if isinstance(atom, Pair) else (atom,)
        dim._atoms = tuple(found)
    return dim._atoms


def unknowns(dim: Dim) -> frozenset[Atom]:
    return dim.unknowns if isinstance(dim, Poly) else _NOTHING


def substitute(dim: Dim, bindings: Bindings) -> Dim:
    """Replace symbols and loop variables, all at once."""
    if not isinstance(dim, Poly) or dim.unknowns.isdisjoint(bindings):
        return dim
    return total([product([atom.substitute(bindings) for atom in term]) * f for term, f in dim.terms.items()])


def stride(dim: Dim, var: Var) -> Dim | None:
    """How far `dim` moves for each step of `var`, or None if that is not the same at every step."""
    if not isinstance(dim, Poly) or var not in dim.unknowns:
        return 0
    result: dict[Monomial, int] = {}
    for term, factor in dim.terms.items():
        if len(term) == 1 and term[0] is var:
            result[()] = factor
        elif term and (var in term[0].unknowns or any(var in atom.unknowns for atom in term[1:])):
            if [atom for atom in term if atom.varies] != [var]:
                return None
            result[tuple(atom for atom in term if atom is not var)] = factor
    return from_terms(result)


def bounds(dim: Dim) -> tuple[Dim, Dim]:
    """A lower and an upper bound over all values of the loop variables."""
    if not isinstance(dim, Poly):
        return dim, dim
    if dim._bounds is None:
        dim._bounds = _find_bounds(dim)
    return dim._bounds


def _find_bounds(dim: Poly) -> tuple[Dim, Dim]:
    low: list[Dim] = []
    high: list[Dim] = []
    for term, factor in terms(dim).items():
        extreme = product(atom.greatest() if atom.varies else atom.dim for atom in term) * factor
        fixed = not any(atom.varies for atom in term)
        low.append(extreme if fixed or factor < 0 else 0)
        high.append(extreme if fixed or factor > 0 else 0)
    return total(low), total(high)


def surely_at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` can be shown for every value of every atom."""
    return _is_never_negative(b - a, _MAX_PROOF_STEPS)


def _is_never_negative(gap: Dim, steps: int) -> bool:
    if isinstance(gap, int):
        return gap >= 0
    if all(factor > 0 for factor in gap.terms.values()):
        return True
    if any(atom.varies for term in gap.terms for atom in term):
        return _is_never_negative(bounds(gap)[0], steps)
    pairs = [(term[0], factor) for term, factor in gap.terms.items() if len(term) == 1 and isinstance(term[0], Pair)]
    if not pairs or not steps:
        return False
    atom, factor = max(pairs, key=lambda pair: (len(pair[0].text), pair[0].text))  # one that no other holds
    rest = gap - atom.dim * factor
    if isinstance(atom, Least):
        sides = (_is_never_negative(rest + side * factor, steps - 1) for side in (atom.left, atom.right))
        return any(sides) if factor < 0 else all(sides)
    if isinstance(atom.right, int):
        slack = atom.right - 1  # the most that rounding takes off, of the quotient and of the gap
        if _is_never_negative(rest * atom.right + (atom.left - slack * (factor > 0)) * factor + slack, steps - 1):
            return True
    return factor > 0 and _is_never_negative(rest, steps - 1)


def least(a: Dim, b: Dim) -> Dim:
    if surely_at_most(a, b):
        return a
    if surely_at_most(b, a):
        return b
    # Take out what both share, which also leaves two sides that are never negative.
    first, second = terms(a), terms(b)
    shared = from_terms({term: min(first.get(term, 0), second.get(term, 0)) for term in first | second})
    a, b = a - shared, b - shared
    for side, other in ((a, b), (b, a)):  # unnesting keeps a slice of a slice as short as one slice
        for term, factor in terms(side).items():
            if len(term) == 1 and isinstance(inner := term[0], Least):
                left, right = (side + (part - inner.dim) * factor for part in (inner.left, inner.right))
                if surely_at_most(other, left) or surely_at_most(other, right):
                    return shared + least(right if surely_at_most(other, left) else left, other)
    return shared + Least(*sorted((a, b), key=repr)).dim


def greatest(a: Dim, b: Dim) -> Dim:
    return a + b - least(a, b)


def ceiling(sizes: Iterable[Dim]) -> Dim:
    """A size that none of these exceeds. It may be above the greatest, but it stays short however many they are."""
    parts = list(map(terms, sizes))
    return from_terms({term: max(part.get(term, 0) for part in parts) for term in {t: 0 for p in parts for t in p}})


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` if that is a polynomial."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    quotient, rest = _long_divide(a, b)
    return quotient if rest == 0 else None


def common_divisor(a: Dim, b: Dim) -> Dim:
    """A divisor of both: the greatest one for ints and monomials."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    for small, large in ((a, b), (b, a)):
        if exact_quotient(large, small) is not None:
            return small
    both = [*terms(a).items(), *terms(b).items()]
    shared = tuple(atom for atom in dict.fromkeys(both[0][0]) if all(atom in term for term, _ in both))
    return from_terms({shared: math.gcd(*[factor for _, factor in both])})


def _long_divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """A quotient and the terms that are left over."""

    def degree(item: tuple[Monomial, int]) -> tuple[int, list[str]]:
        return len(item[0]), sorted((atom.text for atom in item[0]), reverse=True)

    lead, lead_factor = max(terms(b).items(), key=degree)
    quotient: Dim = 0
    rest: Dim = 0
    while a != 0:
        term, factor = max(terms(a).items(), key=degree)
        if factor % lead_factor == 0 and all(term.count(atom) >= lead.count(atom) for atom in lead):
            remaining = list(term)
            for atom in lead:
                remaining.remove(atom)
            step = from_terms({tuple(remaining): factor // lead_factor})
            quotient, a = quotient + step, a - step * b
        else:
            step = from_terms({term: factor})
            rest, a = rest + step, a - step
    return quotient, rest


def _floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        if b < 0:
            return -a // -b
        # Reducing the negative terms too is what keeps the atom from being negative.
        whole = from_terms({term: f // b for term, f in terms(a).items() if f % b == 0 or f < 0 or not term})
        rest = a - whole * b
        if surely_at_most(rest, b - 1):
            return whole
        for step in sorted({math.gcd(b, f) for term, f in terms(rest).items() if term} - {1}, reverse=True):
            coarse = from_terms({term: f // step for term, f in terms(rest).items() if f % step == 0 or not term})
            if surely_at_most(rest - coarse * step, step - 1):
                return whole + coarse // (b // step)
    else:
        whole, rest = _long_divide(a, b)
        for shift in (0, 1):
            if surely_at_most(0, rest + b * shift) and surely_at_most(rest + b * shift + 1, b):
                return whole - shift
        if rest == 0:
            return whole
        if not surely_at_most(0, rest):
            return Quotient(a, b).dim
    if isinstance(b, int) and (by_cases := _divide_by_cases(rest, b)) is not None:
        return whole + by_cases
    match list(terms(rest).items()):
        case [((Quotient() as inner,), 1)]:
            return whole + inner.left // (inner.right * b)
    return whole + Quotient(rest, b).dim


def _divide_by_cases(a: Dim, b: int) -> Dim | None:
    """`a // b` for a size that subtracts a minimum, as a slice's does: the greater of the quotients for its two sides.

    `a` is already reduced, so that a quotient read from a file takes the same form as one that is worked out afresh.
    """
    pairs = [atom for atom in atoms(a) if isinstance(atom, Pair)]
    if len(pairs) != 1 or not isinstance(inner := pairs[0], Least) or any(atom.varies for atom in unknowns(a)):
        return None
    if terms(a).get((inner,)) != b - 1:
        return None
    cases = [a - inner.dim * (b - 1) - side for side in (inner.left, inner.right)]
    if any(factor < 0 and factor % b for case in cases for term, factor in terms(case).items() if term):
        return None
    return inner.dim + greatest(cases[0] // b, cases[1] // b)


def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous array."""
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def offset(index: Iterable[Dim], strides: Iterable[Dim]) -> Dim:
    return total([position * step for position, step in zip(index, strides, strict=True)])


def unflatten(position: Dim, shape: Shape) -> Shape:
    """The index of the element at `position` in row-major order."""
    index: list[Dim] = []
    outer: Dim = 0
    for size, step in zip(shape, row_major(shape), strict=True):
        upto = position // step if size != 1 else outer
        index.append(upto - outer * size)
        outer = upto
    return tuple(index)


def estimate(dim: Dim) -> int:
    """A likely value of a size, for choices that affect only speed."""
    if isinstance(dim, int):
        return dim
    return max(1, int(substitute(dim, {atom: getattr(atom, "likely", 0) for atom in dim.unknowns})))


def small_estimate(dim: Dim, each: int) -> int:
    """The size if its symbols turn out as small as `each`, for choices that would then be costly."""
    return estimate(substitute(dim, {atom: each for atom in unknowns(dim) if getattr(atom, "likely", 0) == UNKNOWN}))
