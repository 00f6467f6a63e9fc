"""The one op by which the members of a parallel device share values. Every kind of it is linear.

Each member gets, for each operand: the `sum` or `mean` of the members' parts; the parts stacked (`gather`); its own
row of their sum (`scatter`); the root's part (`broadcast`); or the sum at the root and zeros elsewhere (`collect`).
"""

from collections.abc import Sequence
from typing import Any

from plait.base import dtypes
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.core.value import Value
from plait.primitives import views
from plait.primitives.families import Tangents

_TRANSPOSES = {
    "sum": "sum",
    "mean": "mean",
    "gather": "scatter",
    "scatter": "gather",
    "broadcast": "collect",
    "collect": "broadcast",
}


def not_parallel() -> InvalidArgument:
    return InvalidArgument("a collective takes tensors of a pt.ParallelDevice; make them with pack, shard or replicate")


def _infer(*parts: Spec, kind: str, size: int, root: int) -> list[Spec]:
    """`size` is the number of members, or 0 if that is not known yet."""
    if kind not in _TRANSPOSES or root < 0 or (root >= size and (size or kind in ("gather", "scatter"))):
        raise InvalidArgument(f"there is no collective {kind!r} with the root {root} among {size} members")
    kinds = {"mean": dtypes.INEXACT, "gather": None, "broadcast": None}.get(kind, dtypes.INEXACT | dtypes.INTEGER)
    for part in parts:
        if (kinds and part.dtype.kind not in kinds) or (kind == "scatter" and part.shape[:1] != (size,)):
            raise InvalidArgument(f"the collective {kind!r} cannot take {part}")
    shapes = {"gather": lambda shape: (size, *shape), "scatter": lambda shape: shape[1:]}
    return [part.with_shape(shapes.get(kind, tuple)(part.shape)) for part in parts]


def _kernel(*arrays: Any, **attrs: Any) -> Any:
    raise not_parallel()


def _on_present(terms: Tangents, **attrs: Any) -> Tangents:
    present = [term for term in terms if term is not None]
    results = iter(collective(*present, **attrs) if present else ())
    return [None if term is None else next(results) for term in terms]


def _batch(inputs: Sequence[Value], batched: Sequence[bool], _: Dim, kind: str, **attrs: Any) -> list[Value]:
    def swapped(values: Sequence[Value], applies: bool) -> list[Value]:
        return [views.moved(x, 0, 1) if flag and applies else x for x, flag in zip(values, batched, strict=True)]

    return swapped(collective(*swapped(inputs, kind == "scatter"), kind=kind, **attrs), kind == "gather")


collective: Op = register(
    Op(
        "collective",
        _infer,
        _kernel,
        jvp=lambda tangents, inputs, results, **attrs: _on_present(tangents, **attrs),
        vjp=lambda cts, inputs, results, wanted, kind, **attrs: _on_present(cts, kind=_TRANSPOSES[kind], **attrs),
        batch=_batch,
        many_results=True,
    )
)
