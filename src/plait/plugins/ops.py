"""Ops that users write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plait.array import by_name
from plait.array.convert import as_tensor
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.errors import AlreadyExists, Error, Internal, InvalidArgument
from plait.core import context
from plait.core import op as core
from plait.core.spec import Spec
from plait.core.value import Value, full


@dataclass(frozen=True, eq=False)
class Op:
    """A new primitive, for `pt.register_op`. Each rule also gets the op's attributes by keyword.

    A result is one object, or a tuple of them if the op has `many_results`.
    """

    name: str
    infer: Callable[..., Any]
    """`(*specs)`: the result's `pt.Spec`. Its parameters that are keyword-only or have defaults are the attributes."""
    kernel: Callable[..., Any]
    """`(*arrays)`: the result, in NumPy."""
    vjp: Callable[..., Any] | None = field(default=None, kw_only=True)
    """`(cotangent, inputs, result)`: a tuple with a cotangent, or None, for each input. For `pt.grad`."""
    jvp: Callable[..., Any] | None = field(default=None, kw_only=True)
    """`(tangents, inputs, result)`: the result's tangent. For `pt.jvp`."""
    element: Callable[..., Any] | None = field(default=None, kw_only=True)
    """`(index, *sources)`: the result's element at `index`, from such as `sources[0](index)`. With it, the op fuses."""
    many_results: bool = field(default=False, kw_only=True)

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        results = by_name.execute(self.name, inputs, attrs)
        return results if self.many_results else results[0]


def register_op(op: Op) -> Op:
    """Make an op known to `pt.execute` and to every transform. Calling `op` then runs it."""
    try:
        if not isinstance(op, Op) or not isinstance(op.name, str) or not op.name.isidentifier():
            raise InvalidArgument("it takes a pt.Op whose name is an identifier")
        rules = [op.infer, op.kernel, *[rule for rule in (op.vjp, op.jvp, op.element) if rule is not None]]
        if not all(map(callable, rules)) or (op.element and op.many_results):
            raise InvalidArgument("each rule must be a function, and only an op with one result can have an element")
        if op.name in by_name.list_ops() or op.name in context.context().functions:
            raise AlreadyExists(f"there is already an op or a function named {op.name!r}")
        core.register(_Rules(op).primitive())
    except Error as error:
        raise error.at("register_op") from None
    return op


class _Rules:
    """A user's rules, on values and with their results checked."""

    def __init__(self, op: Op) -> None:
        self.op = op

    def primitive(self) -> core.Op:
        op = self.op

        def infer(*specs: Spec, **attrs: Any) -> Any:
            found = self._listed(op.infer(*specs, **attrs))
            if not all(isinstance(spec, Spec) for spec in found):
                raise Internal(f"the shape rule of {op.name} gave {found}, in place of pt.Spec")
            return self._packed(found)

        infer.__wrapped__ = op.infer  # type: ignore[attr-defined]
        rules: dict[str, Any] = {name: getattr(op, name) and getattr(self, name) for name in ("vjp", "jvp", "element")}
        return core.Op(op.name, infer, self.kernel, **rules, many_results=op.many_results)

    def _listed(self, result: Any) -> list[Any]:
        return list(result) if self.op.many_results else [result]

    def _packed(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self.op.many_results else results[0]

    def _require(self, rule: str, given: Sequence[Spec], wanted: Sequence[Spec]) -> None:
        if len(given) != len(wanted) or not all(map(Spec.fits, given, wanted)):
            raise Internal(f"the {rule} of {self.op.name} gave {list(given)}, in place of {list(wanted)}")

    def kernel(self, *arrays: np.ndarray, **attrs: Any) -> Any:
        """The kernel cannot write to its inputs, and may keep its results."""
        views = [array.view() for array in arrays]
        for view in views:
            view.flags.writeable = False
        results = [np.array(result) for result in self._listed(self.op.kernel(*views, **attrs))]
        wanted = self._listed(self.op.infer(*map(_spec_of, arrays), **attrs))
        self._require("kernel", list(map(_spec_of, results)), wanted)
        return self._packed(results)

    def element(self, index: Any, *sources: Any, **attrs: Any) -> Any:
        assert self.op.element
        result = self.op.element(index, *sources, **attrs)
        wanted = self.op.infer(*[Spec(source.shape, source.dtype) for source in sources], **attrs)
        if getattr(result, "dtype", None) is not wanted.dtype:
            raise Internal(f"the element of {self.op.name} is {result!r:.100}, not an expression of {wanted.dtype}")
        return result

    def _tensors(self, given: Sequence[Value | None], like: Sequence[Value]) -> list[Tensor]:
        return [Tensor(full(x.spec, 0) if value is None else value) for value, x in zip(given, like, strict=True)]

    def _values(self, rule: str, found: Any, like: Sequence[Value]) -> list[Value | None]:
        if not isinstance(found, tuple | list) or len(found) != len(like):
            raise Internal(f"the {rule} of {self.op.name} must give a tuple of {len(like)}")
        values = [None if x is None else as_tensor(x)._value for x in found]
        self._require(
            rule,
            [(x if value is None else value).spec for value, x in zip(values, like, strict=True)],
            [x.spec for x in like],
        )
        return values

    def vjp(self, cotangent: Any, inputs: Sequence[Value], result: Any, wanted: Any, **attrs: Any) -> Any:
        assert self.op.vjp
        results = self._listed(result)
        given = self._packed(self._tensors(self._listed(cotangent), results))
        found = self.op.vjp(given, tuple(map(Tensor, inputs)), self._packed(list(map(Tensor, results))), **attrs)
        return self._values("vjp", found, inputs)

    def jvp(self, tangents: Any, inputs: Sequence[Value], result: Any, **attrs: Any) -> Any:
        assert self.op.jvp
        given, results = tuple(self._tensors(tangents, inputs)), self._listed(result)
        found = self.op.jvp(given, tuple(map(Tensor, inputs)), self._packed(list(map(Tensor, results))), **attrs)
        return self._packed(self._values("jvp", self._listed(found), results))


def _spec_of(array: np.ndarray) -> Spec:
    return Spec(array.shape, dtypes.from_numpy(array.dtype))
