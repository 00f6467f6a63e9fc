"""A model from the part of a graph that lies between some inputs and outputs."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.dtypes import DType
from plait.core.spec import Spec
from plait.formats.model import Model
from plait.formats.symbolic.values import tensor
from plait.formats.tensorflow import tensors
from plait.formats.tensorflow.graphs import Library, Nodes
from plait.formats.tensorflow.routine import Ref


def input_specs(types: Mapping[str, tuple[int, Any]]) -> dict[str, Spec | DType]:
    """From each input's dtype and shape. A size that is left open is named after its input and axis."""
    specs: dict[str, Spec | DType] = {}
    stems: set[str] = set()
    for name, (number, message) in types.items():
        stem = re.sub(r"\W|^(?=\d)", "_", name[:100], flags=re.ASCII)
        stems.add(stem := f"{stem}_{len(specs)}_" if stem in stems else stem)
        dtype, shape = tensors.dtype_of(number), tensors.partial_shape(message) if message is not None else None
        sizes = [f"{stem}_{axis}" if size is None else size for axis, size in enumerate(shape or ())]
        specs[name] = dtype if shape is None else Spec(sizes, dtype)
    return specs


def model(
    graph: Any,
    nodes: Nodes,
    inputs: Mapping[str, Ref],
    specs: Mapping[str, Spec | DType],
    outputs: Mapping[str, Ref],
    stored: Collection[str],
    variable: Callable[[str], Variable],
) -> Model:
    """`variable` makes the one that stands for a node in `stored`. It is called only for those that are used."""
    fed = [ref.node for ref in inputs.values()]
    waits = nodes.upstream([ref.node for ref in outputs.values()], [*fed, *stored])
    used = {ref.node for ref in outputs.values()}.union(*waits.values()).difference(fed)
    names = [name for name in stored if name in used]
    library = Library(graph)
    routine = library.routine(nodes, [*inputs.values(), *map(Ref, names)], list(outputs.values()), ())
    library.require_supported()
    variables = {name: variable(name) for name in names}

    def run(**given: Tensor) -> dict[str, Tensor]:
        results = routine(*[given[name] for name in inputs], *variables.values())
        return {name: Tensor(tensor(result)._value) for name, result in zip(outputs, results, strict=True)}

    return Model(run, specs, list(outputs), variables)
