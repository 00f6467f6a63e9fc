"""Takes a call's arguments apart into tensors, which become inputs, and everything else, which the trace depends on."""

import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.containers import Container
from plait.array.convert import asarray
from plait.array.promotion import SCALARS
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.errors import InvalidArgument
from plait.core import scope
from plait.core.graph import Graph, bind_symbols, require_names, substitute_attr
from plait.core.spec import Spec
from plait.transforms.function.replay import Replay
from plait.transforms.guards import snapshot_key


class Interface:
    """What is known of a function before any call."""

    def __init__(
        self, fn: Callable[..., Any] | Graph, signature: Sequence[Spec] | None, output_names: Sequence[str] | None
    ) -> None:
        if isinstance(fn, Graph):
            signature = [value.spec.on(None) for value in fn.inputs] if signature is None else signature
            output_names = (fn.output_names or None) if output_names is None else output_names
            fn = Replay(fn)
        if not callable(fn):
            raise InvalidArgument(f"it takes a function or a graph, not {type(fn).__name__}")
        for items, kind, what in ((signature, Spec, "signature"), (output_names, str, "output_names")):
            if items is not None and not (isinstance(items, list | tuple) and all(isinstance(x, kind) for x in items)):
                raise InvalidArgument(f"{what} must be a list of {kind.__name__}")
        self.fn, self.name = fn, getattr(fn, "__qualname__", type(fn).__name__)
        self.signature, self.output_names = tuple(signature or ()), output_names and tuple(output_names)
        if self.output_names:
            require_names(self.output_names, len(self.output_names))
        self.positional, every = (fn.names, fn.names) if isinstance(fn, Replay) else _parameters(fn)
        self.places = {name: place for place, name in enumerate(every)}

    def in_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """In the order of the parameters, which is that of the signature."""
        return kwargs and dict(sorted(kwargs.items(), key=lambda item: self.places.get(item[0], len(self.places))))


def _parameters(fn: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """The names of those that can be given by position, and of all."""
    try:
        parameters = inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return [], []
    return [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD], list(parameters)


OWNERS = (Container, Variable)
"""The kinds of argument that own memory. A trace must not keep one alive, and is dropped when one dies."""


def leaf_key(leaf: Any) -> Hashable:
    return id(leaf) if isinstance(leaf, OWNERS) else snapshot_key(leaf)


class Arguments:
    """Variables and modules count by identity. With a signature, the first leaves are tensors that must match it."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], interface: Interface) -> None:
        self.given = args, kwargs
        self.interface, signature, kwargs = interface, interface.signature, interface.in_order(kwargs)
        self.leaves, self.structure, self.settings = tree.flatten_values((args, kwargs))
        self.is_flat = not kwargs and len(args) == len(self.leaves) == self.structure.num_nodes - 3
        patterns = iter(signature)
        self.copied: list[int] = []
        """The leaves that are mutable, and of which the function gets only a copy."""
        self.specs: dict[int, Spec] = {}
        for position, leaf in enumerate(self.leaves):
            pattern = next(patterns, None) if isinstance(leaf, (Tensor, np.ndarray, *SCALARS)) else None
            if pattern is not None or isinstance(leaf, np.ndarray):
                self.copied += [position] * isinstance(leaf, np.ndarray | Variable)
                dtype = pattern.dtype if pattern is not None and isinstance(leaf, SCALARS) else None
                leaf = self.leaves[position] = leaf if type(leaf) is Tensor else asarray(leaf, dtype=dtype)
            if type(leaf) is Tensor:
                self.specs[position] = leaf._value.spec if pattern is None else pattern.on(leaf._value.spec.device)
        if next(patterns, None) is not None:
            raise InvalidArgument(f"the signature has {len(signature)} tensors, but the call has fewer")
        keys = [self.specs.get(position) or leaf_key(leaf) for position, leaf in enumerate(self.leaves)]
        text = self.is_flat or repr(self.structure)  # to a structure, the dict keys 1 and 1.0 are equal
        self.key: Hashable = (
            (self.structure, text, snapshot_key(tuple(self.settings))),
            *keys,
            scope.current()[scope.SITE],
        )

    def require_signature(self) -> None:
        names, specs = self.names(), [self.leaves[n]._value.spec for n in self.specs]
        match_signature(self.interface.name, [names[n] for n in self.specs], list(self.specs.values()), specs)

    def as_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call itself, unless it has arrays or scalars to convert."""
        self.require_signature()
        given = tree.flatten_values((args, kwargs := self.interface.in_order(kwargs)))[0]
        leaves = [old if isinstance(old, Tensor) else new for old, new in zip(given, self.leaves, strict=True)]
        return (args, kwargs) if all(map(operator.is_, given, leaves)) else self.structure.unflatten(leaves)

    def names(self) -> list[str]:
        """What the function calls each leaf."""
        parameters, result = self.interface.positional, []
        for is_keyword, name, *inside in self.structure.paths():
            if not is_keyword:
                name = parameters[name] if name < len(parameters) else f"argument {name}"
            result.append(name + "".join(f"[{step!r}]" for step in inside))
        return result


def match_signature(
    function: str, names: Sequence[str], patterns: Sequence[Spec], specs: Sequence[Spec]
) -> dict[Any, Any]:
    """The size of each symbol, if the tensors fit."""
    sizes = bind_symbols(patterns, specs)
    for name, pattern, spec in zip(names, patterns, specs, strict=True):
        if not spec.fits(sized := substitute_attr(pattern, sizes)):
            detail = f", which here is {sized}" if sized is not pattern and spec.ndim == pattern.ndim else ""
            raise InvalidArgument(f"{name} is {spec}, but the signature has {pattern}{detail}").at(function)
    return sizes
