"""What `plait inspect` says of a model."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from plait.base import storage
from plait.base.dtypes import DType
from plait.base.errors import FailedPrecondition
from plait.cli import output
from plait.core.graph import Graph
from plait.core.spec import Spec
from plait.formats.graph_encoding.encoder import live_nodes
from plait.formats.model import Model


def of(model: Model, path: str) -> dict[str, Any]:
    specs = [variable._value.spec for variable in model.variables.values()]
    facts = {
        "inputs": {name: _typed(spec) for name, spec in model.inputs.items()},
        "outputs": {name: _typed(spec) for name, spec in model.outputs.items()},
        "file_bytes": stored_bytes(path),
        "variables": len(specs),
        "variable_bytes": sum(spec.size * spec.dtype.itemsize for spec in specs),
        "parameters": sum(variable._value.spec.size for variable in model.parameters()),
    }
    try:
        return facts | {"ops": dict(_ops(model.graph).most_common())}
    except FailedPrecondition as error:
        return facts | {"ops": None, "note": f"{error}; --size may help"}


def show(facts: dict[str, Any]) -> None:
    for side in ("inputs", "outputs"):
        output.show_table(side.title(), [(name, _text(**typed)) for name, typed in facts[side].items()])
    sizes = [("file", output.in_bytes(facts["file_bytes"])), ("parameters", f"{facts['parameters']:,}")]
    sizes.append(("variables", f"{facts['variables']:,} ({output.in_bytes(facts['variable_bytes'])})"))
    output.show_table("Size", sizes)
    if (ops := facts["ops"]) is None:
        return output.show_table("Ops", [[facts["note"]]])
    output.show_table(f"Ops ({sum(ops.values()):,})", [(name, f"{count:,}") for name, count in ops.items()])


def stored_bytes(path: str) -> int:
    if os.path.isdir(path):
        return sum(entry.stat().st_size for entry in Path(path).rglob("*") if entry.is_file())
    with storage.reading(path) as file:
        return file.seek(0, os.SEEK_END)


def _ops(graph: Graph) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in live_nodes(graph):
        counts[node.op.name] += 1
        for inner in node.subgraphs:
            counts.update(_ops(inner))
    return counts


def _typed(spec: Spec | DType | None) -> dict[str, Any]:
    if not isinstance(spec, Spec):
        return {"dtype": spec and spec.name, "shape": None}
    return {"dtype": spec.dtype.name, "shape": [size if isinstance(size, int) else str(size) for size in spec.shape]}


def _text(dtype: str | None, shape: list[Any] | None) -> str:
    return f"{dtype}[{'...' if shape is None else ', '.join(map(str, shape))}]" if dtype else "known when it is called"
