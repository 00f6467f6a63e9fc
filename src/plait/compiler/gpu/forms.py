"""Expressions that only the GPU's schedule makes. All but `search` may only be the whole value of a stage."""

from plait.base import dtypes, expr
from plait.base.expr import Expr
from plait.compiler.program import Buffer, Stage


def only_if(condition: Expr, value: Expr) -> Expr:
    """Nothing is written where the condition is false."""
    return Expr("only_if", (condition, value), value.dtype, None)


def first(count: Expr, value: Expr) -> Expr:
    """A reduction takes only its first `count` terms, and writes nothing if there are none."""
    return Expr("first", (count, value), value.dtype, None)


def atomic(value: Expr) -> Expr:
    """Several threads may update one place. Only for integers, whose result does not depend on the order."""
    return Expr("atomic", (value,), value.dtype, None)


def search(keys: Buffer, start: Expr, stop: Expr, key: Expr) -> Expr:
    """The first position of the sorted `keys[start:stop]` that holds `key` or more, else `stop`."""
    return Expr("search", (expr.load(keys, 0), start, stop, key), dtypes.int64, None)


def unwrapped(value: Expr) -> Expr:
    return value.args[-1] if value.op in ("only_if", "first", "atomic") else value


def is_plain(stage: Stage) -> bool:
    """Whether it writes each of its places once, whatever they held and whatever the data is."""
    is_special = stage.update or stage.is_running or unwrapped(stage.value) is not stage.value
    return not (is_special or expr.lookups(stage.offset) or any(each.op == "search" for each in stage.exprs))
