"""A model's inputs and outputs, as a command line names them."""

import io
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np

from plait.array.convert import asarray
from plait.array.tensor import Tensor
from plait.base import dims, dtypes, storage
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.core.graph import bind_symbols, substitute_attr
from plait.core.spec import Spec
from plait.formats import checkpoint
from plait.formats.model import Model

_ARCHIVES = ".npz", ".safetensors"
_DAMAGE = ValueError, TypeError, OverflowError, SyntaxError, TokenError, EOFError, RuntimeError, BadZipFile, zlib.error


def read(model: Model, files: Sequence[str]) -> dict[str, Tensor]:
    """From `name=file`, where a name may hold `=` itself. An archive, or a model's only input, needs no name."""
    inputs, specs = {}, model.inputs
    for text in files:
        named = max((name for name in specs if text.startswith(f"{name}=")), key=len, default=None)
        path, wanted = (text, list(specs)) if named is None else (text[len(named) + 1 :], [named])
        is_unknown_name = named is None and "=" in text and not os.path.exists(text)
        if is_unknown_name or (len(wanted) != 1 and not path.lower().endswith(_ARCHIVES)):
            raise InvalidArgument(f"{text} is not NAME=FILE for any of the inputs {list(specs)}")
        for name, x in _tensors_in(path, wanted).items():
            if name in inputs:
                raise InvalidArgument(f"the input {name!r} is given twice")
            inputs[name] = _converted(x, spec.dtype if isinstance(spec := specs[name], Spec) else spec, path)
    return inputs


def _tensors_in(path: str, wanted: Sequence[str]) -> dict[str, Tensor]:
    if path.lower().endswith(".safetensors"):
        stored = checkpoint.load(path)
        return {name: stored[key] for name, key in _keys(list(stored), wanted, path).items()}
    with storage.reading(path) as file:
        if not path.lower().endswith(".npz"):
            with _parsing(f"{path} is not a .npy file of numbers or text (.npz and .safetensors are read too)"):
                return {wanted[0]: asarray(np.lib.format.read_array(file, allow_pickle=False))}
        with _parsing(fault := f"{path} is not a .npz file of numbers or text"):
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
        with archive:
            keys = _keys(archive.files, wanted, path)
            with _parsing(fault):
                return {name: asarray(archive[key]) for name, key in keys.items()}


@contextmanager
def _parsing(fault: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InvalidArgument(f"{fault}: {getattr(error, 'reason', None) or error}") from None


def _keys(stored: Sequence[str], wanted: Sequence[str], path: str) -> dict[str, str]:
    """Which of an archive's tensors each input takes: the one of its name, or the only one."""
    keys = {wanted[0]: stored[0]} if len(wanted) == len(stored) == 1 else {x: x for x in wanted if x in stored}
    if not keys:
        raise InvalidArgument(f"{path} has none of the inputs {list(wanted)}; it holds {stored!s:.200}")
    return keys


def _converted(x: Tensor, dtype: DType, path: str) -> Tensor:
    """NumPy saves float64 unless told otherwise, and a command line has no way to cast. Floats may be rounded."""
    if x.dtype is dtype or not (x.dtype.kind in dtypes.REAL and dtype.kind in dtypes.REAL):
        return x
    result = x.astype(dtype)
    before, after = x.numpy(), result.numpy()
    if not np.all(np.isfinite(before) == np.isfinite(after) if dtype.kind == "float" else before == after):
        raise InvalidArgument(f"{path} has {x.dtype} values that the input's dtype, {dtype}, cannot hold")
    return result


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
        raise InvalidArgument(f"the shape of {unranked[0]!r} is not known; give it as NAME=FILE")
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
