"""`x[key] = value`, in place if nothing else can see the memory."""

from typing import Any, NamedTuple

from plait.array.convert import Operand, operands, paired
from plait.array.elementwise import astype, where
from plait.array.indexing import MANY_INDICES, is_mask, key_for_host, parse_key, resolve_masks, selection
from plait.array.manipulation import reshape
from plait.array.promotion import SCALARS, result_type
from plait.array.tensor import Tensor
from plait.base.dims import Shape
from plait.base.errors import InvalidArgument
from plait.core import dispatch
from plait.core.handler import Handler
from plait.core.op import Op
from plait.core.value import Value
from plait.devices.cpu.excerpts import overwrite_at
from plait.primitives import assembly, indexing, views


def assignable(x: Tensor, new: Operand) -> Tensor:
    """`new` in the dtype of `x`, if that loses no kind or width."""
    if type(new) is Tensor and new._value.spec.dtype is x.dtype:
        return new
    new = operands(x, new)[1]
    if result_type(x, new) is not x.dtype:
        raise InvalidArgument(f"{new.dtype} values do not fit in {x.dtype}; convert them with astype")
    return astype(new, x.dtype)


class Update(NamedTuple):
    """`x[key] = new` as one primitive, whose first input is `x` in the shape `shape`."""

    op: Op
    rest: list[Value]
    attrs: dict[str, Any]
    shape: Shape


class HostUpdate(NamedTuple):
    """`x[key] = new` where NumPy can do it, and `host_key` is the key for that."""

    key: Any
    new: Value
    host_key: tuple[Any, ...]


def plan_update(x: Tensor, key: Any, new: Operand) -> Update | HostUpdate:
    old = x._value
    # A scalar through a large mask is a `where`, which has no branches to mispredict.
    is_choice = type(key) is Tensor and key._value.spec.size >= MANY_INDICES and isinstance(new, SCALARS)
    if not is_choice and (host_key := key_for_host(old, key)) is not None:
        value = paired(x, new)[1]._value
        if value.spec.dtype is old.spec.dtype and value.spec.device is old.spec.device:
            return HostUpdate(key, value, host_key)
    return _plan_primitive(x, key, new)


def _plan_primitive(x: Tensor, key: Any, new: Operand) -> Update:
    items, new = parse_key(key), assignable(x, new)
    if len(items) == 1 and is_mask(items[0]) and new.ndim == 0 and items[0].shape == x.shape[: items[0].ndim]:
        mask = reshape(items[0], items[0].shape + (1,) * (x.ndim - items[0].ndim))
        items, new = (), where(mask, new, x)  # needs no count of the true elements, so it can be traced
    shape, items = resolve_masks(x.shape, items)
    chosen = selection(Tensor(views.reshaped(x._value, shape)), items)
    extra = max(0, new.ndim - len(chosen.shape))
    part = views.reshaped(new._value, new.shape[extra:]) if set(new.shape[:extra]) == {1} else new._value
    part = views.reshaped(views.spread(part, chosen.shape), tuple(chosen.raw_shape[n] for n in chosen.order))
    part = views.transposed(part, views.inverse_order(chosen.order))
    if chosen.indices:
        return Update(indexing.scatter, [part, *chosen.indices], {**chosen.attrs, "mode": "set"}, shape)
    return Update(assembly.place, [part], chosen.attrs, shape)


def highest(first: Value, second: Value) -> Handler:
    """The one of their handlers that would get an op on both."""
    return first.handler if first.handler.level >= second.handler.level else second.handler


def apply_update(old: Value, update: Update | HostUpdate, is_alone: bool) -> Value:
    """The updated value. If nothing else holds `old`, that may be `old` itself, changed in place."""
    if isinstance(update, HostUpdate):
        key, new, host_key = update
        if is_alone and overwrite_at(old, host_key, new):
            return old
        if (result := highest(old, new).put(old, host_key, new)) is not None:
            return result
        update, is_alone = _plan_primitive(Tensor(old), key, Tensor(new)), False  # which names any fault
    device = old.spec.device
    is_plain = dispatch.is_direct(old) and all(value.handler is device for value in (old, *update.rest))
    if (
        is_alone
        and is_plain
        and device
        and update.shape == old.shape
        and device.overwrite(update.op, [old, *update.rest], update.attrs)
    ):
        return old
    return views.reshaped(update.op(views.reshaped(old, update.shape), *update.rest, **update.attrs), old.shape)
