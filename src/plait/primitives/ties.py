"""Derivatives that equal elements share, along the last axis. NaN ties with NaN, and 0.0 with -0.0."""

from collections.abc import Sequence
from dataclasses import replace

from plait.base import dims, dtypes
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.core.op import Op, register
from plait.core.spec import Spec
from plait.core.value import Value, full
from plait.primitives import views
from plait.primitives.assembly import concat
from plait.primitives.casts import as_dtype
from plait.primitives.creation import positions
from plait.primitives.families import Tangents, batch_all, require_kind
from plait.primitives.indexing import gather, scatter
from plait.primitives.logic import where
from plait.primitives.reductions import cumulative_sum, reduce_sum

_FEW = 8  # up to so many elements, comparing every pair beats finding the runs


def _are_tied(a: Value, b: Value) -> Value:
    return a.eq(b) | (a.ne(a) & b.ne(b))


def _total(terms: Value, among: Value) -> Value:
    """The sum of the marked terms of each row, in at least 32 bits."""
    terms = as_dtype(views.spread(terms, among.shape), terms.dtype.widened)
    return reduce_sum(where(among, terms, terms.like(0)), axes=(among.ndim - 1,))


def _share(terms: Value, givers: Value, takers: Value) -> Value:
    """For each row, the total of the marked givers over the number of marked takers."""
    count = _total(full(takers.spec.with_dtype(terms.dtype), 1), takers)
    return as_dtype(_total(terms, givers) / count, terms.dtype)


def _along(row: Value, length: Dim) -> Value:
    """Each element repeated along a new last axis."""
    return views.spread(views.reshaped(row, (*row.shape, 1)), (*row.shape, length))


def shared_among_ties(terms: Value, ordered: Value) -> Value:
    """Each term replaced by the mean of those at which `ordered` has the same value."""
    axis, length = ordered.ndim - 1, ordered.shape[-1]
    places, wide = positions(ordered.shape, axis, ordered), ordered.dtype.widened
    rows = [positions(ordered.shape, each, ordered) for each in range(axis)]
    before = concat(
        *[views.sliced(ordered, axis, 0, n) for n in (dims.least(length, 1), dims.greatest(length - 1, 0))], axis=axis
    )
    is_tied = _are_tied(ordered, before) | places.eq(0)
    runs = [*rows, cumulative_sum(as_dtype(~is_tied, dtypes.int64), axis=axis)]
    zeros = full(ordered.spec.with_dtype(wide), 0)
    totals, counts = (
        gather(scatter(zeros, each, *runs, axis=0, mode="add"), *runs, axis=0)
        for each in (as_dtype(terms, wide), zeros.like(1))
    )
    return as_dtype(totals / counts, terms.dtype)


def _shared_among_chosen(terms: Value, chosen: Value) -> Value:
    """The same, quicker for a few. Not for a sort, whose eager calls of many lengths must share one way to round."""
    if not dims.surely_at_most(count := chosen.shape[-1], _FEW):
        return shared_among_ties(terms, chosen)
    terms, others = (views.reshaped(x, (*x.shape[:-1], 1, count)) for x in (terms, chosen))
    pairs = _are_tied(_along(chosen, count), views.spread(others, (*chosen.shape, count)))
    return _share(terms, pairs, pairs)


def _infer_ranked(x: Spec, *indices: Spec, axis: int) -> Spec:
    require_kind(x.dtype, dtypes.FLOAT)
    result = gather.infer(x, *indices, axis=axis)
    is_by_rows = len(indices) == x.ndim == result.ndim and x.shape[:-1] == result.shape[:-1]
    if not is_by_rows or not dims.surely_at_most(1, result.shape[-1]):
        raise InvalidArgument("there must be an index for each axis, and they must pick from every row")
    return result


def _tied_with_last(x: Value, chosen: Value) -> tuple[Value, Value]:
    """Which of all the elements, and which of the chosen. No other tie can have members that were not chosen."""
    last = views.sliced(chosen, chosen.ndim - 1, chosen.shape[-1] - 1, 1)
    return _are_tied(x, views.spread(last, x.shape)), _are_tied(chosen, views.spread(last, chosen.shape))


def _ranked_jvp(tangents: Sequence[Value], inputs: Sequence[Value], chosen: Value, axis: int) -> Value:
    (x, *indices), tangent = inputs, tangents[0]
    of_all, of_chosen = _tied_with_last(x, chosen)
    earlier = _shared_among_chosen(gather(tangent, *indices, axis=axis), chosen)
    return where(of_chosen, _along(_share(tangent, of_all, of_all), chosen.shape[-1]), earlier)


def _ranked_vjp(ct: Value, inputs: Sequence[Value], chosen: Value, wanted: Sequence[bool], axis: int) -> Tangents:
    x, *indices = inputs
    of_all, of_chosen = _tied_with_last(x, chosen)
    earlier = scatter(full(x.spec, 0), _shared_among_chosen(ct, chosen), *indices, axis=axis, mode="set")
    return [where(of_all, _along(_share(ct, of_chosen, of_all), x.shape[-1]), earlier), *[None] * len(indices)]


def _batch_ranked(inputs: Sequence[Value], batched: Sequence[bool], size: Dim, axis: int) -> Value:
    x, *indices = batch_all(inputs, batched, size)
    return gather_ranked(x, positions(indices[0].shape, 0, x), *indices, axis=axis)


# A `gather` of the first elements of each row in some order, with the derivatives of that part of a sort.
gather_ranked: Op = register(
    replace(gather, name="gather_ranked", infer=_infer_ranked, jvp=_ranked_jvp, vjp=_ranked_vjp, batch=_batch_ranked)
)
