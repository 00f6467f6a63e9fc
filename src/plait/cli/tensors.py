"""A model's inputs and outputs, as a command line names them."""

import io
import math
from collections.abc import Mapping, Sequence
from tokenize import TokenError
from typing import Any

import numpy as np

from plait.array.convert import asarray
from plait.array.tensor import Tensor
from plait.base import dims, dtypes, storage
from plait.base.errors import InvalidArgument
from plait.core.graph import bind_symbols, substitute_attr
from plait.core.spec import Spec
from plait.formats import checkpoint
from plait.formats.model import Model


def read(model: Model, files: Sequence[str]) -> dict[str, Tensor]:
    """From `name=file.npy`. A name may hold `=` itself, and a model's only input needs none."""
    inputs = {}
    for text in files:
        name = max((name for name in model.inputs if text.startswith(f"{name}=")), key=len, default=None)
        if name is None and (len(model.inputs) != 1 or "=" in text):
            raise InvalidArgument(f"{text} is not NAME=FILE.npy for any of the inputs {list(model.inputs)}")
        name, path = (next(iter(model.inputs)), text) if name is None else (name, text[len(name) + 1 :])
        if name in inputs:
            raise InvalidArgument(f"the input {name!r} is given twice")
        with storage.reading(path) as file:
            try:
                inputs[name] = asarray(np.lib.format.read_array(file, allow_pickle=False))
            except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
                raise InvalidArgument(f"{path} is not a .npy file of numbers or text: {error}") from None
    return inputs


def write(path: str, results: Mapping[str, Tensor]) -> None:
    if path.lower().endswith(".safetensors"):
        return checkpoint.save(path, dict(results))
    first = next(iter(results.values())) if len(results) == 1 else None
    if first is None or first.dtype in (dtypes.bfloat16, dtypes.string):
        raise InvalidArgument("give --output a .safetensors file; a .npy file holds one tensor, of a NumPy number type")
    np.save(buffer := io.BytesIO(), first.numpy())
    storage.write(path, [buffer.getbuffer()])


def completed(model: Model, given: Mapping[str, Tensor], sizes: Sequence[str]) -> dict[str, Tensor]:
    """The inputs, with random floats for those that are not given, or zeros, which are valid as any index."""
    patterns = {name: spec for name, spec in model.inputs.items() if isinstance(spec, Spec)}
    if unranked := [name for name in model.inputs if name not in patterns and name not in given]:
        raise InvalidArgument(f"the shape of {unranked[0]!r} is not known; give it as NAME=FILE.npy")
    known = [name for name in given if name in patterns]
    asked = _parsed(model, sizes)
    found = bind_symbols([patterns[name] for name in known], [given[name]._value.spec for name in known])
    for symbol, size in found.items():
        if asked.get(symbol, size) != size:
            raise InvalidArgument(f"--size gives {symbol.text} as {asked[symbol]}, but in a file it is {size}")
    bound: dict[Any, dims.Dim] = {**dict.fromkeys(_symbols(model).values(), 1), **asked, **found}
    rng = np.random.default_rng(0)

    def made_up(spec: Any) -> Tensor:
        if spec.dtype.kind in dtypes.INEXACT:
            return asarray(rng.standard_normal(spec.shape, np.float32), dtype=spec.dtype)
        return asarray(np.full(spec.shape, b"" if spec.dtype is dtypes.string else 0, spec.dtype.dtype))

    return {
        name: given[name] if name in given else made_up(substitute_attr(patterns[name], bound)) for name in model.inputs
    }


def with_sizes(model: Model, sizes: Sequence[str]) -> Model:
    """The model with some of its named sizes fixed, from `name=number`."""
    return model.with_inputs(substitute_attr(model.inputs, _parsed(model, sizes))) if sizes else model


def _symbols(model: Model) -> dict[str, dims.Atom]:
    shapes = [spec.shape for spec in model.inputs.values() if isinstance(spec, Spec)]
    return {atom.text: atom for shape in shapes for size in shape for atom in dims.unknowns(size)}


def _parsed(model: Model, sizes: Sequence[str]) -> dict[Any, dims.Dim]:
    symbols, bound = _symbols(model), {}
    for text in sizes:
        name, _, number = text.partition("=")
        if name not in symbols or not number.isdecimal() or len(number) > 18:
            raise InvalidArgument(f"--size {text} is not NAME=NUMBER for any of the sizes {sorted(symbols)}")
        bound[symbols[name]] = int(number)
    return dict(bound)


def as_json(x: Tensor, with_values: bool) -> dict[str, Any]:
    facts: dict[str, Any] = {"dtype": x.dtype.name, "shape": list(x.shape)}
    return facts | {"values": _plain(x.numpy().astype(x.dtype.widened.dtype).tolist())} if with_values else facts


def _plain(item: Any) -> Any:
    """JSON has no bytes, complex numbers, infinity or NaN."""
    if isinstance(item, list | complex):
        return list(map(_plain, item if isinstance(item, list) else (item.real, item.imag)))
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item
