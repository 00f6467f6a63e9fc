"""Saves and restores trees. A leaf's name is its path, joined by dots: `blocks.0.weight`."""

from typing import Any

import numpy as np

from plait.array import tree as trees
from plait.array.convert import asarray
from plait.array.promotion import SCALARS
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base import dtypes, storage
from plait.base.errors import DataLoss, Error, InvalidArgument
from plait.base.storage import Location
from plait.core import context, scope, state
from plait.core.value import Value
from plait.formats.calls import FileCall
from plait.formats.checkpoint import encoding, safetensors
from plait.formats.checkpoint.opening import Decoder, opened

_LONE_NAME = "tensor"


def save(path: Location, tree: Any) -> None:
    """Write the tensors, NumPy arrays, numbers and strings of a tree. An interrupted save keeps the old file."""
    with _Call("checkpoint.save", path):
        leaves = _named_leaves(tree)
        with state.holding({x._cell for x in leaves.values() if isinstance(x, Variable)}):  # all from one step
            contents = {id(leaf): _contents(name, leaf) for name, leaf in leaves.items()}
        names = {id(leaf): name for name, leaf in leaves.items()}
        arrays = {
            key: state.for_file(names[key], each._value) if isinstance(each, Tensor) else np.asarray(each)
            for key, each in contents.items()
        }
        storage.write(path, encoding.encode({name: arrays[id(leaf)] for name, leaf in leaves.items()}))


def load(path: Location) -> dict[str, Tensor]:
    """The tensors of a checkpoint, of any safetensors file or of a TensorFlow checkpoint, by name."""
    with _Call("checkpoint.load", path), opened(path) as decoder:
        device = scope.current().device or context.default_device()
        values = {source: device.from_numpy(decoder.read(source)) for source in dict.fromkeys(decoder.sources.values())}
        return {name: Tensor(values[source]) for name, source in decoder.sources.items()}


def restore(path: Location, tree: Any, *, partial: bool = False) -> None:
    """Give each variable and tensor of the tree its saved value, or raise and change none.

    Names, shapes and dtypes must match. With `partial`, the file may hold more than the tree does.
    """
    with _Call("checkpoint.restore", path), opened(path) as decoder:
        places = _places(tree)
        _require_same_names(places, decoder.sources, partial)
        updates = [(tensor, _saved_value(decoder, tensor, names)) for tensor, names in places]
    state.write_all({tensor._cell: value for tensor, value in updates if isinstance(tensor, Variable)})
    for tensor, value in updates:
        if not isinstance(tensor, Variable):
            tensor._rebind(value)


class _Call(FileCall):
    """No user's function runs inside it, so every error is the call's own."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, DataLoss):
            error.reason = f"the file is damaged, or is not safetensors or a TensorFlow checkpoint: {error}"
        if isinstance(error, Error):
            error.at(self.text)


def _named_leaves(tree: Any) -> dict[str, Any]:
    """Within a module only tensors count, since the rest are its settings and functions."""
    named: dict[str, Any] = {}
    nodes, outline = trees.flatten(tree, trees.is_container)
    for node, start in zip(nodes, outline.paths(), strict=True):
        leaves, structure = trees.flatten(node)
        for leaf, rest in zip(leaves, structure.paths(), strict=True):
            name = ".".join(map(str, start + rest)) if start + rest else _LONE_NAME
            if leaf is node or isinstance(leaf, Tensor):
                if name in named or name == safetensors.METADATA:
                    raise InvalidArgument(f"the name {name!r} is taken by another leaf or by the format; change a key")
                named[name] = leaf
    return named


def _contents(name: str, leaf: Any) -> Tensor | np.ndarray:
    if isinstance(leaf, Tensor):
        return Tensor(leaf._value)
    if not isinstance(leaf, (np.ndarray, *SCALARS)):
        raise InvalidArgument(f"{name} is a {type(leaf).__name__}; only tensors, numbers and strings can be saved")
    array = leaf if isinstance(leaf, bytes | str) else np.asarray(leaf)  # so that a Python float keeps its 64 bits
    if isinstance(array, np.ndarray) and array.dtype.isnative and dtypes.from_numpy(array.dtype) is not dtypes.string:
        return array
    return asarray(array)


def _places(tree: Any) -> list[tuple[Tensor, list[str]]]:
    """Each tensor, with all the names that it has."""
    places: dict[int, tuple[Tensor, list[str]]] = {}
    for name, leaf in _named_leaves(tree).items():
        if not isinstance(leaf, Tensor):
            raise InvalidArgument(f"{name} is of type {type(leaf).__name__}, which cannot be filled; use a pt.Variable")
        places.setdefault(id(leaf), (leaf, []))[1].append(name)
    return list(places.values())


def _require_same_names(places: list[tuple[Tensor, list[str]]], saved: dict[str, str], partial: bool) -> None:
    if missing := [names[0] for _, names in places if saved.keys().isdisjoint(names)]:
        raise InvalidArgument(f"the file lacks {_listed(missing)}; it has {_listed(list(saved)) or 'nothing'}")
    wanted = {name for _, names in places for name in names}
    if not partial and (extra := [name for name in saved if name not in wanted]):
        raise InvalidArgument(f"the tree has no place for {_listed(extra)}; pass partial=True to leave those out")


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name!r:.100}" for name in names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)


def _saved_value(decoder: Decoder, tensor: Tensor, names: list[str]) -> Value:
    first, *others = dict.fromkeys(decoder.sources[name] for name in names if name in decoder.sources)
    array = decoder.read(first)
    if not all(_is_same(array, decoder.read(other)) for other in others):
        raise InvalidArgument(f"{_listed(names)} are one tensor in the tree, but differ in the file")
    value = tensor.device.from_numpy(array)
    if not value.spec.fits(tensor._value.spec):
        raise InvalidArgument(f"{names[0]} is {value.spec} in the file, but {tensor._value.spec} in the tree")
    return value


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return np.array_equal(a, b) if a.dtype == object else list(safetensors.pieces(a)) == list(safetensors.pieces(b))
