"""Takes a call's arguments apart into tensors, which become inputs, and everything else, which the trace depends on."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.convert import SCALARS, asarray
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.core import scope
from plait.core.graph import bind_symbols, substitute_attr
from plait.core.spec import Spec
from plait.transforms.guards import snapshot_key


class Arguments:
    """Variables and modules count by identity. With a signature, the first leaves are tensors that must match it."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], signature: Sequence[Spec] | None) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves, self.structure = tree.flatten((args, kwargs), tree.is_container)
        self.is_flat = not kwargs and len(args) == len(self.leaves) == self.structure.num_nodes - 3
        patterns = iter(signature or ())
        self.specs: dict[int, Spec] = {}
        for position, leaf in enumerate(self.leaves):
            pattern = next(patterns, None) if isinstance(leaf, (Tensor, np.ndarray, *SCALARS)) else None
            if pattern is not None or isinstance(leaf, np.ndarray):
                dtype = pattern.dtype if pattern is not None and isinstance(leaf, SCALARS) else None
                leaf = self.leaves[position] = leaf if type(leaf) is Tensor else asarray(leaf, dtype=dtype)
            if type(leaf) is Tensor:
                self.specs[position] = leaf._value.spec if pattern is None else pattern.on(leaf._value.spec.device)
        if next(patterns, None) is not None:
            raise InvalidArgument(f"the signature has {len(signature or ())} tensors, but the call has fewer")
        keys = [self.specs.get(position) or snapshot_key(leaf) for position, leaf in enumerate(self.leaves)]
        active = scope.current()
        self.key: Hashable = (self.structure, *keys, active.device, active.context)

    def names(self, fn: Callable[..., Any]) -> list[str]:
        """What the function calls each leaf."""
        try:
            parameters = [
                p.name for p in inspect.signature(fn).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD
            ]
        except (TypeError, ValueError):
            parameters = []
        result = []
        for is_keyword, name, *inside in self.structure.paths():
            if not is_keyword:
                name = parameters[name] if name < len(parameters) else f"argument {name}"
            result.append(name + "".join(f"[{step!r}]" for step in inside))
        return result


def match_signature(names: Sequence[str], patterns: Sequence[Spec], specs: Sequence[Spec]) -> dict[Any, Any]:
    """The size of each symbol, if the tensors fit."""
    sizes = bind_symbols(patterns, specs)
    for name, pattern, spec in zip(names, patterns, specs, strict=True):
        if not spec.fits(sized := substitute_attr(pattern, sizes)):
            detail = f", which here is {sized}" if sized is not pattern and spec.ndim == pattern.ndim else ""
            raise InvalidArgument(f"{name} is {spec}, but the signature has {pattern}{detail}")
    return sizes
