"""Running an op by its name."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from plait.array.composite import PUBLIC_OPS
from plait.array.convert import Operand, as_tensor
from plait.array.tensor import Tensor
from plait.base.errors import Error, InvalidArgument
from plait.core import context, dispatch
from plait.core.op import Op, no_such_op
from plait.core.value import PRIMITIVES


def execute(
    op: str | Op, inputs: Sequence[Operand], attrs: Mapping[str, Any] | None = None, device: Any = None
) -> tuple[Tensor, ...]:
    """Run a public op or, failing that, a primitive of that name, and give its results as a tuple."""
    import plait  # the public ops are those that users can reach

    attrs = {name: tuple(attr) if isinstance(attr, list) else attr for name, attr in (attrs or {}).items()}
    name = op if isinstance(op, str) else op.name
    if any(operand is None for operand in inputs):
        raise InvalidArgument("an input is None").at(name)
    public: Any = next((getattr(space, name) for space in (plait, plait.nn) if name in space.__all__), None)
    with nullcontext() if device is None else context.device(device):
        if isinstance(op, str) and _is_op(public):
            operands = [inputs] if name in ("concat", "stack") else inputs
            _require_call(name, public, operands, attrs)
            results = public(*operands, **attrs)
            return () if results is None else (results,) if isinstance(results, Tensor) else tuple(results)
        if isinstance(op, str) and op not in PRIMITIVES:
            raise no_such_op(op, [*PRIMITIVES, *PUBLIC_OPS])
        primitive = PRIMITIVES[op] if isinstance(op, str) else op
        _require_call(name, primitive.infer, inputs, attrs)
        values = [as_tensor(x)._value for x in inputs]
        try:
            primitive.infer(*[value.spec for value in values], **attrs)
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            reason = str(error) if isinstance(error, Error) else f"the attributes {attrs} do not suit it: {error}"
            raise InvalidArgument(reason).at(dispatch.describe_call(name, [value.spec for value in values])) from None
        return tuple(map(Tensor, dispatch.execute(primitive, values, attrs)))


def _is_op(public: Any) -> bool:
    """Whether it is a function of tensors, unlike `grad`, `devices` or `result_type`."""
    if not inspect.isfunction(public) or public is execute:
        return False
    returns = inspect.signature(public).return_annotation
    return public.__module__.startswith(("plait.array.", "plait.nn.")) and (
        returns is None or "Tensor" in str(returns) or public in PUBLIC_OPS.values()
    )


def _require_call(name: str, fn: Any, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> None:
    try:
        inspect.signature(fn).bind(*inputs, **attrs)
    except TypeError as error:
        given = f"{len(inputs)} inputs and the attributes {list(attrs)}"
        raise InvalidArgument(f"it takes ({', '.join(inspect.signature(fn).parameters)}) but got {given}: {error}").at(
            name
        ) from None
