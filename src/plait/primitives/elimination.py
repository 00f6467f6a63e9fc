"""Small matrices solved and factored in other primitives, which beats a library call for one and for a batch alike.

The matrix's axes go first, so that vectors run along the batch. Each function gives None for operands that it leaves
to the library.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from plait.base import dtypes
from plait.base.dims import Dim
from plait.core.op import Op
from plait.core.value import Value, full
from plait.primitives import lapack, views
from plait.primitives.arithmetic import absolute, sign, sqrt
from plait.primitives.assembly import concat
from plait.primitives.casts import as_dtype
from plait.primitives.checks import all_hold, check
from plait.primitives.creation import positions
from plait.primitives.logic import where
from plait.primitives.matrices import band, only
from plait.primitives.reductions import reduce_max, reduce_min, reduce_sum
from plait.primitives.transcendental import exp, log

_MOST_ROWS = 8  # each takes several stages, and compile time follows those


def _is_small(a: Value) -> bool:
    return a.dtype.kind == "float" and a.shape[-1] in range(1, _MOST_ROWS + 1)


def _batch_last(x: Value) -> Value:
    return views.transposed(x, (x.ndim - 2, x.ndim - 1, *range(x.ndim - 2)))


def _batch_first(x: Value) -> Value:
    return views.transposed(x, (*range(2, x.ndim), 0, 1))


def _from(x: Value, axis: int, start: Dim) -> Value:
    return views.sliced(x, axis, start, x.shape[axis] - start)


def _at(x: Value, axis: int, place: int, like: Value | None = None) -> Value:
    """One row or column, with its axis kept, and perhaps spread to the shape of another value."""
    part = views.sliced(x, axis, place, 1)
    return part if like is None else views.spread(part, like.shape)


def _over_rows(reduction: Op, x: Value) -> Value:
    return views.reshaped(reduction(x, axes=(0,)), (1, *x.shape[1:]))


def _require(ok: Value, failure: str, name: str, *operands: Value) -> None:
    """Raise what the library's routine would, as that op on those operands."""
    checks, specs = partial(all_hold, error=lapack.BadMatrix), tuple(value.spec for value in operands)
    replace(check, name=name, checks=checks, shown_operands=specs)(ok, message=failure)


def _eliminate(m: Value) -> tuple[list[Value], list[Value]]:
    """With partial pivoting: the rows of U from the diagonal on, and whether each came by an exchange."""
    rows, exchanges = [], []
    while m.shape[0] != 1:
        size = absolute(_at(m, 1, 0))
        place = as_dtype(positions(size.shape, 0, m), m.dtype)
        is_top = size.eq(views.spread(_over_rows(reduce_max, size), size.shape)) | size.ne(size)
        chosen = _over_rows(reduce_min, where(is_top, place, place.like(_MOST_ROWS)))
        is_chosen = views.spread(place.eq(views.spread(chosen, size.shape)), m.shape)
        rows.append(pivots := _over_rows(reduce_sum, only(m, is_chosen)))
        exchanges.append(chosen.ne(0))
        rest = _from(m, 0, 1)
        rest = where(_from(is_chosen, 0, 1), _at(m, 0, 0, rest), rest)
        pivot = _at(pivots, 1, 0, column := _at(rest, 1, 0))
        factors, rest = only(column / pivot, pivot.ne(0)), _from(rest, 1, 1)
        m = rest - views.spread(factors, rest.shape) * views.spread(_from(pivots, 1, 1), rest.shape)
    return [*rows, m], exchanges


def _solution(a: Value, b: Value, name: str, *operands: Value) -> Value:
    rows, found = _eliminate(concat(_batch_last(a), _batch_last(b), axis=1))[0], list[Value]()
    is_regular = reduce(Value.__and__, [_at(row, 1, 0).ne(0) for row in rows])
    _require(is_regular, lapack.SINGULAR, name, *operands)
    for row in reversed(rows):
        rest = _from(row, 1, 1 + len(found))
        for place, known in enumerate(found, 1):
            rest = rest - _at(row, 1, place, known) * known
        found.insert(0, rest / _at(row, 1, 0, rest))
    return _batch_first(concat(*found, axis=0))


def solve(a: Value, b: Value) -> Value | None:
    return _solution(a, b, "solve", a, b) if _is_small(a) else None


def inv(a: Value) -> Value | None:
    return _solution(a, as_dtype(band(a).eq(0), a.dtype), "inv", a) if _is_small(a) else None


def _factors(a: Value) -> list[Value]:
    """Numbers whose product is the determinant. They are in float64, as NumPy's are."""
    rows, exchanges = _eliminate(_batch_last(as_dtype(a, dtypes.float64)))
    *pivots, last = (_at(row, 1, 0) for row in rows)
    last = reduce(lambda x, flag: where(flag, -x, x), exchanges, last)
    return [views.reshaped(pivot, a.shape[:-2]) for pivot in (*pivots, last)]


def slogdet(a: Value) -> Sequence[Value] | None:
    if not _is_small(a):
        return None
    factors = _factors(a)
    size = reduce(Value.__add__, [log(absolute(factor)) for factor in factors])
    signs = [where(factor.ne(factor), factor.like(1), sign(factor)) for factor in factors]
    return as_dtype(reduce(Value.__mul__, signs) + 0, a.dtype), as_dtype(size, a.dtype)


def det(a: Value) -> Value | None:
    if a.dtype is dtypes.float32 and _is_small(a):  # whose factors cannot overflow float64
        return as_dtype(reduce(Value.__mul__, _factors(a)) + 0, a.dtype)
    return None if (found := slogdet(a)) is None else found[0] * exp(found[1])


def cholesky(a: Value) -> Value | None:
    if not _is_small(a):
        return None
    m, columns, flags = _batch_last(a), [], []
    for done in range(int(a.shape[-1])):
        corner, below = _at(_at(m, 0, 0), 1, 0), _from(_at(m, 1, 0), 0, 1)
        flags.append(~(corner <= 0))
        below = below / views.spread(root := sqrt(corner), below.shape)
        columns.append(concat(full(root.spec.with_shape((done, *root.shape[1:])), 0), root, below, axis=0))
        m = _from(_from(m, 0, 1), 1, 1)
        m = m - views.spread(below, m.shape) * views.spread(views.moved(below, 0, 1), m.shape)
    _require(reduce(Value.__and__, flags), lapack.INDEFINITE, "cholesky", a)
    return _batch_first(concat(*columns, axis=1))
