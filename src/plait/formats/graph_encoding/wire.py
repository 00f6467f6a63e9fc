"""The MessagePack types of an encoded graph, and the attributes of each op that may appear in one.

Files depend on this for ever: add to it, and raise `VERSION` for any other change.
"""

from functools import cache
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from plait.base.errors import InvalidArgument
from plait.core.graph import MAX_NODES
from plait.core.spec import MAX_RANK
from plait.core.value import PRIMITIVES
from plait.primitives.families import Elementwise

VERSION = 1
MAX_BYTES = 1 << 26
MAX_DEPTH = 64

T = TypeVar("T")

Int = Annotated[int, Meta(ge=-(1 << 62), le=1 << 62)]
Natural = Annotated[int, Meta(ge=0, le=1 << 62)]
Name = Annotated[str, Meta(max_length=200)]
PerAxis = Annotated[tuple[T, ...], Meta(max_length=MAX_RANK)]
Many = Annotated[list[T], Meta(max_length=MAX_NODES)]


class Tagged(Struct, tag_field="is", forbid_unknown_fields=True):
    pass


class SizeAt(Tagged, tag="size"):
    at: Natural


class GraphAt(Tagged, tag="graph"):
    at: Natural


class DTypeNamed(Tagged, tag="dtype"):
    name: Name


class Complex(Tagged, tag="complex"):
    real: float
    imag: float


class Failure(Tagged, tag="failure"):
    """Why the rules of a custom gradient could not be traced."""

    reason: str


Size = Int | SizeAt
Shape = PerAxis[Size]


class Symbol(Tagged, tag="symbol"):
    name: Name
    likely: Annotated[int, Meta(ge=1, le=1 << 40)]


class Sum(Tagged, tag="sum"):
    """Each term is a factor, and the positions of the sizes that it multiplies."""

    terms: Annotated[list[tuple[Int, PerAxis[Natural]]], Meta(max_length=4096)]


class Quotient(Tagged, tag="quotient"):
    left: Size
    right: Size


class Least(Tagged, tag="least"):
    left: Size
    right: Size


class Record(Struct, array_like=True, forbid_unknown_fields=True):
    pass


class Node(Record):
    """Values are numbered: the graph's inputs first, then each node's results, whose types are inferred."""

    op: Name
    inputs: Many[Natural]
    attrs: Raw
    line: Natural | None


class Graph(Record):
    name: str
    inputs: Many[tuple[Name, Shape]]
    nodes: Many[Node]
    outputs: Many[Natural]
    input_names: Many[str]
    output_names: Many[str]


class Body(Record):
    """A size or a graph refers only to earlier ones. The last graph is the whole; any other is used just once."""

    sizes: Many[Raw]
    lines: Many[str]
    graphs: Annotated[list[Raw], Meta(min_length=1, max_length=MAX_NODES)]


_WITHOUT_ATTRIBUTES = "cholesky cofactors conj det dot from_parts imag inv isin pinv slogdet solve sort"
_AXIS: dict[str, Any] = {"axis": Natural}
_AXES: dict[str, Any] = {"axes": PerAxis[Natural]}
_SHAPE: dict[str, Any] = {"shape": Shape}
_REGION: dict[str, Any] = {"starts": Shape, "steps": PerAxis[Int]}
_WINDOWS: dict[str, Any] = _AXIS | {"windows": PerAxis[tuple[Natural, Natural, Natural]]}
_NORM: dict[str, Any] = {"norm": Literal["backward", "ortho", "forward"]}

_ATTRIBUTES: dict[str, dict[str, Any]] = {name: {} for name in _WITHOUT_ATTRIBUTES.split()} | {
    "argsort": {"count": Size, "descending": bool},
    "bitcast": {"dtype": DTypeNamed},
    "broadcast": _SHAPE,
    "cast": {"dtype": DTypeNamed},
    "check": {"message": str},
    "check_range": {"size": Size},
    "collective": {"kind": Name, "size": Natural, "root": Natural},
    "concat": _AXIS,
    "cond": {"branches": tuple[GraphAt, GraphAt]},
    "cumulative_prod": _AXIS,
    "cumulative_sum": _AXIS,
    "custom_vjp": {"count": Natural, "primal": GraphAt, "rules": tuple[GraphAt, GraphAt] | Failure},
    "eig": {"vectors": bool},
    "eigh": {"vectors": bool},
    "fft": {"inverse": bool} | _NORM,
    "fold": _WINDOWS | _SHAPE,
    "full": {"fill": bool | int | float | bytes | Complex | SizeAt, "shape": Shape, "dtype": DTypeNamed},
    "gather": _AXIS,
    "gather_ranked": _AXIS,
    "iota": _SHAPE | _AXIS,
    "irfft": {"length": Size} | _NORM,
    "place": _REGION,
    "qr": {"complete": bool},
    "reduce_max": _AXES,
    "reduce_min": _AXES,
    "reduce_prod": _AXES,
    "reduce_sum": _AXES,
    "reshape": _SHAPE,
    "rfft": _NORM,
    "scan": {"body": GraphAt, "carries": Natural, "sequences": Natural, "length": Size, "reverse": bool},
    "scatter": _AXIS | {"mode": Literal["set", "add"]},
    "searchsorted": {"side": Literal["left", "right"]},
    "slice": _REGION | _SHAPE,
    "svd": {"vectors": bool, "complete": bool},
    "transpose": _AXES,
    "while_loop": {"body": GraphAt},
    "window": _WINDOWS,
}


def is_known(op: str) -> bool:
    """Whether a graph may hold that op. The elementwise family, which has no attributes, needs no list."""
    return op in _ATTRIBUTES or isinstance(PRIMITIVES.get(op), Elementwise)


@cache
def attributes_of(op: str) -> type[Struct]:
    return msgspec.defstruct(op, _ATTRIBUTES.get(op, {}).items(), forbid_unknown_fields=True)


def unpack(data: Any, kind: Any) -> Any:
    """MessagePack of that type, or `InvalidArgument`."""
    try:
        return _decoder(kind).decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidArgument(f"{error!s:.300}") from None


def pack(record: Any) -> bytes:
    try:
        return msgspec.msgpack.encode(record)
    except (TypeError, OverflowError, UnicodeError) as error:
        raise InvalidArgument(f"it holds something that cannot be written: {error}") from None


_decoder = cache(msgspec.msgpack.Decoder)
