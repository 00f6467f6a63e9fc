"""A size that differs among the members is a symbol that holds them all, so equal ones are the same symbol."""

from collections.abc import Iterable, Sequence

from plait.base import dims
from plait.base.dims import Dim, Poly, Shape, Symbol
from plait.base.errors import InvalidArgument
from plait.core.graph import Graph
from plait.core.spec import Spec


class Uneven(Symbol):
    __slots__ = ("depth", "sizes")

    def _build(self, sizes: tuple[int, ...], depth: int) -> None:  # type: ignore[override]
        super()._build(f"({' or '.join(map(str, sizes))})", max(sizes))
        self.sizes, self.depth = sizes, depth


def joint_shape(specs: Sequence[Spec], depth: int) -> Shape:
    """`depth` tells a parallel device's symbols from those of its members, if they are parallel too."""
    if any(spec.dtype is not specs[0].dtype or spec.ndim != specs[0].ndim for spec in specs):
        raise InvalidArgument(f"the parts must have one dtype and one rank, but they are {list(specs)}")
    return tuple(_joint_size(sizes, depth) for sizes in zip(*[spec.shape for spec in specs], strict=True))


def _joint_size(sizes: tuple[Dim, ...], depth: int) -> Dim:
    if len(set(sizes)) == 1:
        return sizes[0]
    if not all(isinstance(size, int) for size in sizes):
        raise InvalidArgument(f"the parts' sizes {sizes} differ, and are not all known")
    return Uneven(sizes, depth).dim


def symbols_in(sizes: Iterable[object], depth: int) -> list[Uneven]:
    found = {atom for size in sizes if isinstance(size, Poly) for atom in dims.unknowns(size)}
    return [atom for atom in found if isinstance(atom, Uneven) and atom.depth == depth]


def symbols_of(graph: Graph, depth: int) -> list[Uneven]:
    if (Uneven, depth) not in graph.derived:
        given = [size for value in graph.inputs for size in value.shape]
        attrs = [attr for node in graph.nodes for attr in node.attrs.values()]
        graph.derived[Uneven, depth] = symbols_in([*given, *graph.named_sizes, *attrs], depth)
    return graph.derived[Uneven, depth]


def part_shape(shape: Shape, rank: int, depth: int) -> Shape:
    sizes: dims.Bindings = {symbol: symbol.sizes[rank] for symbol in symbols_in(shape, depth)}
    return tuple(dims.substitute(size, sizes) for size in shape)
