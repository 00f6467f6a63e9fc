"""Joining the members' tensors or variables into one, and taking one apart. Nothing is copied."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from plait.base.errors import InvalidArgument, Unimplemented
from plait.core import scope
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.core.state import Cell, holding, write_all
from plait.core.value import Value, full
from plait.parallel.uneven import joint_shape, part_shape
from plait.primitives.families import Tangents, batch_all


def _infer_pack(*parts: Spec, group: Any) -> Spec:
    if len(parts) != len(group.members):
        raise InvalidArgument(f"{group} has {len(group.members)} members, but there are {len(parts)} parts")
    return Spec(joint_shape(parts, group.depth), parts[0].dtype, group)


def _pack(parts: Sequence[Value], group: Any) -> tuple[Value]:
    _infer_pack(*[part.spec for part in parts], group=group)
    return (group.joined([member.receive(part) for member, part in zip(group.members, parts, strict=True)])._value,)


def _infer_unpack(whole: Spec, *, group: Any) -> list[Spec]:
    device: Any = whole.device
    if device is not group:
        raise InvalidArgument(f"the tensor is on {device or 'no parallel device'}, not on {group}")
    return [Spec(part_shape(whole.shape, n, group.depth), whole.dtype, each) for n, each in enumerate(group.members)]


def _unpack(inputs: Sequence[Value], group: Any) -> tuple[Value, ...]:
    _infer_unpack(inputs[0].spec, group=group)
    return group.payload_of(inputs[0])


def _kernel(*arrays: Any, group: Any) -> Any:
    raise Unimplemented("a traced branch or loop cannot pack or unpack; do that outside it")


def _packed(terms: Tangents, like: Sequence[Value], group: Any) -> Value:
    return pack(*[full(x.spec, 0) if term is None else term for term, x in zip(terms, like, strict=True)], group=group)


def parts_of(value: Value, group: Any) -> Sequence[Value]:
    """A value of another device stands for a copy on each member."""
    return unpack(value, group=group) if value.spec.device is group else [value] * len(group.members)


pack: Op = register(
    Op(
        "pack",
        _infer_pack,
        _kernel,
        jvp=lambda tangents, inputs, result, group: _packed(tangents, inputs, group),
        vjp=lambda cotangent, inputs, result, wanted, group: parts_of(cotangent, group),
        batch=lambda inputs, batched, size, group: pack(*batch_all(inputs, batched, size), group=group),
        move=_pack,
    )
)
unpack: Op = register(
    Op(
        "unpack",
        _infer_unpack,
        _kernel,
        jvp=lambda tangents, inputs, results, group: parts_of(tangents[0], group),
        vjp=lambda cotangents, inputs, results, wanted, group: [_packed(cotangents, results, group)],
        batch=lambda inputs, batched, size, group: unpack(inputs[0], group=group),
        move=_unpack,
        many_results=True,
    )
)


class _Locks(AbstractContextManager[None]):
    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = cells
        self.held: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        (held := holding(self.cells)).__enter__()
        self.held.append(held)

    def __exit__(self, *error: Any) -> None:
        self.held.pop().__exit__(*error)


class PackedCell(Cell):
    """The storage of a variable that is the members' own variables. Transforms and compiled calls see only those."""

    __slots__ = ("cells", "group")

    def __init__(self, cells: Sequence[Cell], group: Any) -> None:
        self.cells, self.group, self.spec = cells, group, _infer_pack(*[cell.spec for cell in cells], group=group)
        self.lock, self.order, self.is_deleted = _Locks(cells), min(cell.order for cell in cells), False  # type: ignore[assignment]

    def read(self) -> Value:
        frame = scope.current().frame
        while frame is not None:  # `pt.grad` binds the variables that it differentiates
            if self in frame.bound:
                return frame.bound[self]
            frame = frame.parent
        return pack(*[cell.read() for cell in self.cells], group=self.group)

    def writes(self, value: Value) -> dict[Cell, Value]:
        parts = zip(self.cells, parts_of(value, self.group), strict=True)
        return {target: new for cell, part in parts for target, new in cell.writes(part).items()}

    def write(self, value: Value) -> None:
        write_all({self: value})
