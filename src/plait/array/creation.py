"""Functions that make tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.array.arguments import as_shape, located
from plait.array.composite import composite
from plait.array.convert import Operand, as_tensor, asarray, scalar_beside, scalar_key
from plait.array.elementwise import astype, floor, isinf, on_parts, where
from plait.array.manipulation import broadcast_to
from plait.array.promotion import SCALARS, default_dtype, inexact, python_scalar, result_type, scalar_kind
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.base.cache import Cache
from plait.base.dims import Dim, Poly
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.core import context, dispatch
from plait.core.handler import Handler
from plait.core.scope import PLAIN, SITE, current
from plait.core.spec import Spec
from plait.core.value import Value
from plait.devices.cpu.device import Cpu
from plait.primitives import creation
from plait.primitives.families import require_matrices

_INT, _SHORT, _HALF = {int}, 1 << 20, 1 << 63
_REALS, _DOUBLE = (int, float), Spec((), dtypes.float64)
_constants: Cache[Any, tuple[Spec, Handler, Any]] = Cache(1024)


def made_on(make: Callable[..., Any], device: Any, *args: Any, **attrs: Any) -> Any:
    if device is None or (current() is PLAIN and device is context.default_device()):
        return make(*args, **attrs)
    with context.device(context.context().find(device)):
        return make(*args, **attrs)


def _dtype(dtype: Any, kind: dtypes.Kind = "float") -> DType:
    return default_dtype(kind) if dtype is None else dtypes.as_dtype(dtype)


@located
def full(shape: Any, fill_value: Operand, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor with `fill_value` in every element."""
    if not isinstance(fill_value, SCALARS):
        return broadcast_to(asarray(fill_value, dtype=dtype, device=device), as_shape(shape))
    return _filled(shape, fill_value, dtype, device, None)


def _filled(shape: Any, fill: Any, dtype: Any, device: Any, kind: dtypes.Kind | None) -> Tensor:
    """On the CPU a constant is one element seen many times, so the same call can be given it again."""
    sizes = (shape,) if type(shape) is int else shape
    site = () if (active := current()) is PLAIN else active[SITE] if active.is_direct() else None
    is_plain = site is not None and type(sizes) is tuple and _INT.issuperset(map(type, sizes))
    key = (sizes, scalar_key(fill), type(fill), dtype, device, kind, site) if is_plain and dtype.__hash__ else None
    if found := _constants.get(key):
        return Tensor(Value(*found))
    dtype = _dtype(dtype, kind or scalar_kind(fill))
    fill = b"" if kind and fill == 0 and dtype is dtypes.string else python_scalar(fill)
    value = made_on(creation.full, device, fill=fill, shape=as_shape(shape), dtype=dtype)
    if key and type(value.handler) is Cpu:
        _constants.put(key, (value.spec, value.handler, value.payload))
    return Tensor(value)


@located
def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor of zeros."""
    return _filled(shape, 0, dtype, device, "float")


@located
def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor of ones."""
    return _filled(shape, 1, dtype, device, "float")


def _beside(spec: Spec, device: Any) -> Any:
    return current().device or spec.device if device is None else device


def full_like(x: Operand, /, fill_value: Operand, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor like `x` with `fill_value` in every element."""
    spec = as_tensor(x)._value.spec
    return full(spec.shape, fill_value, dtype=spec.dtype if dtype is None else dtype, device=_beside(spec, device))


def zeros_like(x: Operand, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    spec = as_tensor(x)._value.spec
    return zeros(spec.shape, dtype=spec.dtype if dtype is None else dtype, device=_beside(spec, device))


def ones_like(x: Operand, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Ones with the shape, dtype and device of `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


empty, empty_like = zeros, zeros_like  # nothing in Plait is undefined


def positions(shape: Any, axis: int, like: Tensor | None = None, device: Any = None) -> Tensor:
    """Each element's index along `axis`."""
    device = device if like is None else dispatch.place([like._value])
    return Tensor(made_on(creation.iota, device, shape=as_shape(shape), axis=axis))


def narrow_positions(shape: Any, axis: int, like: Tensor | None = None) -> Tensor:
    """`positions` in 32 bits if they fit, since twice as many then go in a vector."""
    places = positions(shape, axis, like)
    return astype(places, dtypes.int32) if dims.surely_at_most(places.shape[axis], dtypes.int32.limits[1]) else places


@located
def arange(start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Tensor:
    """Evenly spaced values from `start` up to, but not including, `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    is_simple = dtype is device is None and type(start) is type(stop) is type(step) is int and current() is PLAIN
    if is_simple and 0 < step <= _SHORT and 0 <= start <= stop <= _SHORT:  # bounds vary too much for a plan each
        return Tensor(context.default_device().from_numpy(np.arange(start, stop, step, dtype=np.int64)))
    start, stop, step = (x.item() if isinstance(x, Tensor) else python_scalar(x) for x in (start, stop, step))
    if not isinstance(step, Poly) and step == 0:
        raise InvalidArgument("the step must not be 0")
    dtype = result_type(start, stop, step) if dtype is None else dtypes.as_dtype(dtype)
    return made_on(_arange, device, start, stop, step, dtype)


@composite(0)
def _arange(start: Any, stop: Any, step: Any, dtype: DType) -> Tensor:
    if any(isinstance(x, float) for x in (start, stop, step)):
        if not math.isfinite(count := (stop - start) / step):
            raise InvalidArgument("the bounds and the step must be finite")
        count = max(0, math.ceil(count))
    else:
        count = dims.greatest(-((start - stop) // step), 0)
    steps = positions(count, 0)
    if count == 0 or ((start, step) == (0, 1) and dtype.kind not in dtypes.INTEGER):
        return astype(steps, dtype)
    if dtype.kind not in dtypes.INTEGER or isinstance(start + step, float):
        return astype(astype(steps, dtypes.float64) * step + start, dtype)
    for end in (start, start + step * (count - 1)):
        creation.full.infer(end, (), dtype)  # refuses what does not fit
    first, stride = ((n + _HALF) % (2 * _HALF) - _HALF if isinstance(n, int) else n for n in (start, step))
    return astype(steps if (first, stride) == (0, 1) else steps * stride + first, dtype)


@located
def linspace(
    start: Operand, stop: Operand, /, num: Any, *, dtype: Any = None, device: Any = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, which is the last of them if `endpoint`."""
    if device is None and type(start) in _REALS and type(stop) in _REALS and type(num) is int:
        first, last = scalar_beside(start, _DOUBLE), scalar_beside(stop, _DOUBLE)
        return _linspace(first, last, num, _dtype(dtype), bool(endpoint))
    ends = [x if isinstance(x, SCALARS) else as_tensor(x) for x in (start, stop)]
    common = inexact(result_type(*ends))
    first, last = (asarray(x, dtype=dtypes.promote(common, dtypes.float64), device=device) for x in ends)
    return _linspace(
        first, last, as_shape([num])[0], common if dtype is None else dtypes.as_dtype(dtype), bool(endpoint)
    )


@composite(2)
def _linspace(first: Tensor, last: Tensor, count: Dim, dtype: DType, endpoint: bool) -> Tensor:
    steps = positions((count, *[1] * max(first.ndim, last.ndim)), 0, first)
    gaps = dims.greatest(count - endpoint, 1)
    step = on_parts(lambda part: part / gaps, last - first)
    half = on_parts(lambda part: part / gaps, last * 0.5 - first * 0.5) * steps  # the whole distance may overflow
    points = where(isinf(last - first), first + half + half, first + step * steps)
    points = where(steps == 0, first, where(steps == gaps, last, points))
    return astype(floor(points) if dtype.kind in dtypes.INTEGER else points, dtype)


@located
def eye(n_rows: Any, n_cols: Any = None, /, *, k: int = 0, dtype: Any = None, device: Any = None) -> Tensor:
    """Ones on the `k`th diagonal and zeros elsewhere."""
    return made_on(_eye, device, (n_rows, n_rows if n_cols is None else n_cols), k, _dtype(dtype))


@composite(0)
def _eye(shape: Any, k: int, dtype: DType) -> Tensor:
    return astype(narrow_positions(shape, 1) - narrow_positions(shape, 0) == k, dtype)


def _diagonal_number(x: Tensor) -> Tensor:
    require_matrices(x)
    return narrow_positions(x.shape[-2:], 1, x) - narrow_positions(x.shape[-2:], 0, x)


@composite()
def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """`x` with zeros above the `k`th diagonal."""
    return where(_diagonal_number(x) <= k, x, zeros_like(x))


@composite()
def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """`x` with zeros below the `k`th diagonal."""
    return where(_diagonal_number(x) >= k, x, zeros_like(x))
