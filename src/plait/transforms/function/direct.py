"""Lets a call reach a trace's generated code without the general handling of trees."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, Literal, TypeAlias

from plait.base.codegen import Source, tuple_of
from plait.transforms.function.arguments import Arguments
from plait.transforms.function.caller import MISS

General: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_MISS = "return general(args, kwargs)"


def direct_caller(caller: Any, arguments: Arguments, general: General) -> Callable[..., Any] | Literal[False]:
    """A function of a call itself, which passes to `general` any that `caller` cannot serve.

    There is none if the arguments hold other trees than tuples, lists and dicts with text for keys.
    """
    if arguments.is_flat:
        return FunctionType(caller.__code__.replace(), caller.__globals__ | {"miss": general})
    source, (args, kwargs) = Source(caller=caller, general=general, MISS=MISS), arguments.given
    leaves: list[tuple[str, Any]] = []
    _unpack(source, "args", args, leaves)
    source.add(f"if tuple(kwargs) != {source.name(tuple(kwargs))}: {_MISS}")
    for n, (key, item) in enumerate(arguments.interface.in_order(kwargs).items()):
        source.add(f"k{n} = kwargs[{source.name(key)}]")
        _unpack(source, f"k{n}", item, leaves)
    if [id(leaf) for _, leaf in leaves] != list(map(id, arguments.leaves)):
        return False
    source.add(f"result = caller({', '.join(name for name, _ in leaves)})", f"if result is MISS: {_MISS}")
    source.add("return result")
    return source.build(["*args", "**kwargs"])


def _unpack(source: Source, name: str, node: Any, leaves: list[tuple[str, Any]]) -> None:
    kind = type(node)
    if node is None:
        return source.add(f"if {name} is not None: {_MISS}")
    if kind is dict and all(type(key) is str for key in node):
        source.add(f"if type({name}) is not dict or tuple({name}) != {source.name(tuple(node))}: {_MISS}")
    elif kind in (tuple, list):
        source.add(f"if type({name}) is not {kind.__name__} or len({name}) != {len(node)}: {_MISS}")
    else:
        return leaves.append((name, node))
    children = {f"{name}_{n}": child for n, child in enumerate(node.values() if kind is dict else node)}
    source.add(f"{tuple_of(children)} = {name}{'.values()' * (kind is dict)}")
    for part, child in children.items():
        _unpack(source, part, child, leaves)
