"""Lets one trace of a public op serve all the calls that differ only in some sizes.

A trace costs as much as a hundred small ops, which a shape that never comes again cannot repay. So once an op has been
traced for several shapes that are alike, it is traced once more with symbols for the sizes that varied. A later shape
of that family uses this graph until it has been seen often. No result can tell which graph gave it.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from plait.base import dims
from plait.base.cache import Cache
from plait.base.codegen import Source, tuple_of
from plait.base.dims import Dim, Poly, Symbol, Undecidable
from plait.compiler.generalize import LEAST_SIZE, structure
from plait.core.graph import Graph, substitute_attr
from plait.core.spec import Spec
from plait.devices.cpu.any_size import FamilySize
from plait.primitives.dot import dot

VOTES = 4
"""How many traced shapes show that a family is worth a trace."""
OFTEN = 32
"""After so many calls, a shape has lost as much time as a trace of its own takes."""
HUGE_PRODUCT = 1 << 20
"""From this many elements, the way to differentiate a product depends on its sizes."""
_RECENT, _FAMILIES, _SHAPES = 16, 32, 512

Pattern: TypeAlias = tuple[Dim, ...]
"""The numbers of a call, with a symbol for each that varies."""
Tracer: TypeAlias = Callable[[Sequence[Spec], Iterable[Dim]], Any]
"""From the specs of the tensors and the ints among the options, to a graph, its constants and more."""


class _Unknown(Symbol):
    """A size that cannot even be estimated, since a graph that was chosen by its sizes serves no others."""

    __slots__ = ()

    def _build(self, name: str) -> None:  # type: ignore[override]
        self.text, self.unknowns, self.varies = name, frozenset({self}), False

    @property
    def likely(self) -> int:  # type: ignore[override]
        raise Undecidable(f"the size {self} may be anything")


class _Family(NamedTuple):
    largest_product: Callable[..., int | None]
    """Of a call's numbers. None if they do not fit the pattern."""
    traced: Any


class _Kin:
    """The calls that have the same ranks, dtypes and options, apart from ints."""

    def __init__(self) -> None:
        self.recent: deque[tuple[int, ...]] = deque(maxlen=_RECENT)
        self.votes: Cache[Pattern, int] = Cache(8 * _FAMILIES)
        self.families: list[_Family] = []

    def elect(self, numbers: tuple[int, ...]) -> Pattern | None:
        """Count a vote for the ways in which this call differs from the nearest of the recent ones."""
        patterns = {_pattern(old, numbers) for old in list(self.recent) if old != numbers}
        self.recent.append(numbers)
        counts = {pattern: len({n for n in pattern if type(n) is Poly}) for pattern in patterns if pattern}
        fewest = min(counts.values(), default=0)
        nearest = [pattern for pattern, count in counts.items() if count == fewest]
        return next((p for p in nearest if self.votes.put(p, self.votes.get(p, 0) + 1) == VOTES), None)


class Families:
    """Those of one op."""

    def __init__(self) -> None:
        self._kin: Cache[Hashable, _Kin] = Cache(64)
        self._calls: Cache[Hashable, int] = Cache(_SHAPES)

    def find(self, key: tuple[Any, ...], is_taped: bool, trace: Tracer) -> Any:
        """What `trace` gave for the family of a call that has no trace yet. None if the call should get its own."""
        form: list[Any] = []
        numbers: list[int] = []
        _take_apart(key, form, numbers)
        kin = self._kin.get(form_key := tuple(form)) or self._kin.put(form_key, _Kin())
        for largest_product, traced in kin.families:
            if (size := largest_product(*numbers)) is not None:
                is_rare = self._calls.put(key, self._calls.get(key, 0) + 1) <= OFTEN
                return traced if is_rare and not (is_taped and size >= HUGE_PRODUCT) else None
        if (pattern := kin.elect(tuple(numbers))) and (family := _found(key, pattern, numbers, trace)):
            kin.families = [family, *kin.families[: _FAMILIES - 1]]
        return None


def _take_apart(key: tuple[Any, ...], form: list[Any], numbers: list[Any]) -> None:
    for part in key:
        if (kind := type(part)) is Spec:
            form += len(part.shape), part.dtype, part.device
            numbers += part.shape
        elif kind is int:
            form.append(int)
            numbers.append(part)
        elif kind is tuple:
            form += tuple, len(part)
            _take_apart(part, form, numbers)
        else:
            form.append(part)


def _refilled(key: tuple[Any, ...], numbers: Any, specs: list[Spec], options: list[Dim]) -> None:
    for part in key:
        if type(part) is Spec:
            specs.append(part.with_shape([next(numbers) for _ in part.shape]))
        elif type(part) is int:
            options.append(next(numbers))
        elif type(part) is tuple:
            _refilled(part, numbers, specs, options)


def _pattern(old: Sequence[int], new: Sequence[int]) -> Pattern | None:
    """Numbers that changed together share a symbol. None if one is small, or is equal to another by chance."""
    changes = dict.fromkeys(pair for pair in zip(old, new, strict=True) if pair[0] != pair[1])
    if min(map(min, changes)) < LEAST_SIZE or len(set(new)) < len(set(zip(old, new, strict=True))):
        return None
    symbols = {pair: _Unknown(f"n{number}").dim for number, pair in enumerate(changes)}
    return tuple(symbols.get(pair, pair[1]) for pair in zip(old, new, strict=True))


def _found(key: tuple[Any, ...], pattern: Pattern, numbers: Sequence[int], trace: Tracer) -> _Family | None:
    def traced_at(values: Sequence[Dim]) -> Any:
        specs: list[Spec] = []
        options: list[Dim] = []
        _refilled(key, iter(values), specs, options)
        return trace(specs, options)

    sizes = {atom: number for dim, number in zip(pattern, numbers, strict=True) for atom in dims.unknowns(dim)}
    try:
        traced = traced_at(pattern)
        if traced.constants or not _serves_all(traced.graph, set(sizes)):
            return None
        if structure(substitute_attr(traced.graph, sizes)) != structure(traced_at(numbers).graph):
            return None
    except Exception:  # it needs those numbers, or is a bad call, which its own trace will report
        return None
    graph = substitute_attr(traced.graph, {atom: FamilySize(atom.text, LEAST_SIZE).dim for atom in sizes})
    return _Family(_matcher(pattern, traced.graph), traced._replace(graph=graph))


def _serves_all(graph: Graph, symbols: set[Any]) -> bool:
    """Whether the inputs show every symbol, and no size can be one that ops treat specially, such as 0 or 1."""
    used = {*graph.outputs, *[value for node in graph.nodes for value in node.inputs]}
    terms = [term for size in graph.named_sizes for term in size.terms.items()]
    return (
        used.issuperset(graph.inputs)
        and symbols == {atom for value in graph.inputs for size in value.shape for atom in dims.unknowns(size)}
        and all(factor > 0 and symbols.issuperset(atoms) for atoms, factor in terms)
        and not any(node.subgraphs for node in graph.nodes)
    )


def _matcher(pattern: Pattern, graph: Graph) -> Callable[..., int | None]:
    """Ops take a symbol to differ from every other size, so a call in which it does not is no member."""
    source, names = Source(), [f"x{place}" for place in range(len(pattern))]
    taken = [str(number) for number in set(pattern) if type(number) is int]
    for name, wanted in zip(names, pattern, strict=True):
        if type(wanted) is Poly and pattern.index(wanted) == names.index(name):
            (symbol,) = wanted.unknowns
            source.add(f"if {name} < {LEAST_SIZE} or {name} in {tuple_of(taken)}: return None")
            taken.append(source.let(symbol, name))
        else:
            source.add(f"if {name} != {source.size(wanted)}: return None")
    products = [source.size(node.outputs[0].spec.size) for node in graph.nodes if node.op is dot]
    source.add(f"return max({tuple_of(products)})" if products else "return 0")
    return source.build(names)
