"""Branches and loops over trees. With values at hand they are Python's own; traced, they compile to native ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.arguments import as_shape
from plait.array.convert import as_tensor, scalar_tensor
from plait.array.promotion import SCALARS, result_type
from plait.array.tensor import Tensor
from plait.base.dims import Dim
from plait.base.errors import Error, InvalidArgument, ResourceExhausted
from plait.core.spec import Spec
from plait.core.value import Value
from plait.transforms.control import build
from plait.transforms.control.homes import as_one_op, beside, sent_home
from plait.transforms.control.ops import require_flag
from plait.transforms.control.staged import Staged, changed_by, commit
from plait.transforms.rules import chosen, parts

MAX_DEPTH = 32

_depth = ContextVar("plait_control_depth", default=0)


@contextmanager
def _nested(name: str) -> Iterator[None]:
    if _depth.get() >= MAX_DEPTH:
        raise ResourceExhausted(f"control flow may be nested {MAX_DEPTH} deep").at(name)
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)


class Form:
    """The structure, shapes and dtypes of the first tree that it is given, which later ones must have too."""

    def __init__(self, name: str, what: str) -> None:
        self.name, self.what = name, what
        self.structure: Any = None
        self.specs: list[Spec] = []
        self._only: Spec | None = None
        """Set if the tree is one tensor."""
        self._is_none = False

    def values(self, given: Any) -> list[Value]:
        if self._only is not None and type(given) is Tensor and (value := given._value).spec is self._only:
            return [value]
        if given is None and self._is_none:
            return []
        try:
            if self.structure is None:
                leaves, self.structure = tree.flatten(given)
                values = [as_tensor(leaf)._value for leaf in leaves]
                self.specs = [value.spec for value in values]
                self._only = self.specs[0] if self.structure.is_leaf() else None
                self._is_none = given is None
                return values
            return list(map(self._like, tree.matching_leaves(self.structure, given), self.specs))
        except InvalidArgument as error:
            raise InvalidArgument(f"in {self.what}, {error.reason or error}").at(self.name) from None

    def _like(self, leaf: Any, spec: Spec) -> Value:
        if type(leaf) is Tensor and leaf._value.spec is spec:
            return leaf._value
        if leaf is None or isinstance(leaf, tuple | list | dict):
            raise InvalidArgument(f"the trees differ in structure: one has {spec} and one {type(leaf).__name__}")
        if isinstance(leaf, SCALARS) and result_type(spec.dtype, leaf) is spec.dtype:
            leaf = scalar_tensor(leaf, spec.dtype)
        value = as_tensor(leaf)._value
        if not value.spec.fits(spec):
            raise InvalidArgument(f"{value.spec} stands where there was {spec}; shapes and dtypes must stay the same")
        return value

    def tree(self, values: Sequence[Value]) -> Any:
        return self.structure.unflatten(map(Tensor, values)) if self._only is None else Tensor(values[0])


def _flag(predicate: Any, name: str) -> Value:
    try:
        value = as_tensor(predicate)._value
        require_flag(value.spec)
    except Error as error:
        raise error.at(name) from None
    return value


def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], /, *operands: Any) -> Any:
    """`if_true(*operands)` if the scalar `pred` is true, else `if_false(*operands)`. Only that branch has effects.

    The branches must give trees of one structure, with the same shapes and dtypes.
    """
    flag, form = _flag(pred, "cond"), Form("cond", "the results of the branches")
    given = [as_tensor(x) if isinstance(x, np.ndarray | np.generic | int | float | complex) else x for x in operands]
    with _nested("cond"):
        if (known := build.truth(flag)) is not None:
            return form.tree(form.values((if_true if known else if_false)(*given)))
        arms = [Staged(lambda fn=fn: form.values(fn(*given)), ()) for fn in (if_true, if_false)]
    states = changed_by(arms)
    flag = beside(flag, [value for arm in arms for value in (*arm.captured, *arm.before.values())])
    with as_one_op():
        outputs = build.branch(flag, *[partial(arm.replay, (), states) for arm in arms[::-1]])
    results, updates = parts(sent_home(outputs, *[arm.homes(states) for arm in arms]), len(form.specs))
    commit(states, updates)
    return form.tree(results)


def _staged_loop(
    step: build.Step, initial: Sequence[Value], items: Sequence[Spec], loop: Callable[..., Sequence[Value]], fixed: int
) -> list[Value]:
    """Trace `step`, and give `loop` that and the carries: those that change, or are among the first `fixed`."""
    body, count = Staged(step, [*[value.spec for value in initial], *items]), len(initial)
    states = changed_by([body])
    moves = [n < fixed or body.graph.outputs[n] is not body.graph.inputs[n] for n in range(count)]

    def merged(moving: Sequence[Value]) -> list[Value]:
        rest = iter(moving)
        return [next(rest) if flag else value for value, flag in zip(initial, moves, strict=True)]

    def arranged(outputs: Sequence[Any]) -> list[Any]:
        carries, others, now = parts(outputs, count, len(body.specs) - count)
        return [*chosen(carries, moves), *now, *others]

    def trip(*values: Value) -> list[Value]:
        moving, now, given = parts(values, sum(moves), len(states))
        return arranged(body.replay([*merged(moving), *given], dict(zip(states, now, strict=True))))

    with as_one_op():
        outputs = loop(trip, [*chosen(initial, moves), *states.values()])
    moving, updates, others = parts(sent_home(outputs, arranged(body.homes(states, count))), sum(moves), len(states))
    commit(states, updates)
    return [*merged(moving), *others]


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any, /) -> Any:
    """`while condition(state): state = body(state)`, then the state: a tree whose shapes and dtypes stay the same."""
    form = Form("while_loop", "the state")

    def tested(values: list[Value]) -> list[Value]:
        return [_flag(condition(form.tree(values)), "while_loop"), *values]

    def step(_: Value, *values: Value) -> list[Value]:
        return tested(form.values(body(form.tree(values))))

    with _nested("while_loop"):
        carries = tested(form.values(state))
        while known := build.truth(carries[0]):
            carries = step(*carries)
        if known is None:
            carries = _staged_loop(step, carries, (), build.repeat_while, fixed=1)
    return form.tree(carries[1:])


def _length_of(sequences: Sequence[Value], length: Any) -> Dim:
    if not all(value.ndim for value in sequences):
        raise InvalidArgument("a tensor with no axes cannot be scanned")
    sizes = [value.shape[0] for value in sequences] + list(
        () if length is None else Spec(as_shape([length]), int).shape
    )
    if len(set(sizes)) != 1:
        raise InvalidArgument(f"the lengths differ: {sizes}" if sizes else "with no xs, it needs a length")
    return sizes[0]


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any = None, *, length: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """For each `x` along the first axis of the tree `xs`, `carry, y = fn(carry, x)`. Gives `carry` and the stacked `y`.

    With no `xs`, it makes `length` trips. With `reverse` it starts from the end, and each `y` stays where its `x` was.
    """
    state, items, outputs = (Form("scan", what) for what in ("the carry", "xs", "the stacked results"))
    initial, sequences = state.values(carry), items.values(xs)
    try:
        length = _length_of(sequences, length)
    except Error as error:
        raise error.at("scan") from None

    count = len(initial)

    def step(*values: Value) -> list[Value]:
        result = fn(state.tree(values[:count]), None if xs is None else items.tree(values[count:]))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise InvalidArgument("the function must return a pair: the carry, and what to stack or None").at("scan")
        return state.values(result[0]) + outputs.values(result[1])

    loop = partial(build.repeat, sequences=sequences, length=length, reverse=bool(reverse))
    with _nested("scan"):
        if build.can_unroll(length):
            results: Sequence[Value] = loop(step, initial)
        else:
            results = _staged_loop(step, initial, list(map(build.item_spec, sequences)), loop, fixed=0)
    return state.tree(results[:count]), outputs.tree(results[count:])
