"""The commands that take a model."""

import os
import statistics
import time
from typing import Annotated

import typer

import plait as pt
from plait.cli import output
from plait.cli.app import Json, command

Source = Annotated[str, typer.Argument(metavar="MODEL", help="A .plait, .onnx, .pb or .pbtxt file, or a SavedModel.")]
Files = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME=FILE]...", help="Inputs: .npy, .npz or .safetensors.")
]
Sizes = Annotated[list[str] | None, typer.Option("--size", metavar="NAME=N", help="The value of a named size.")]
Device = Annotated[str, typer.Option(help="Where to run it, such as GPU:0.")]


@command
def inspect(
    source: Source,
    svg: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the graph in this file.")] = None,
    sizes: Sizes = None,
    json: Json = False,
) -> None:
    """List a model's inputs, outputs, ops and size."""
    from plait.base import storage
    from plait.cli import drawing, summary, tensors

    with output.progress(f"Loading {source}") as update:
        model = tensors.with_sizes(pt.load(source), sizes or [])
        update("Tracing")
        facts = summary.of(model, source)
        if svg is not None:
            update("Drawing")
            storage.write(svg, [drawing.draw(model).encode()])
    (output.show_json if json else summary.show)(facts)


@command
def run(
    source: Source,
    files: Files = None,
    target: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write the outputs: .safetensors, or one .npy.")
    ] = None,
    device: Device = "CPU:0",
    json: Json = False,
) -> None:
    """Call a model once, and print or write its outputs."""
    from plait.cli import tensors

    if target is not None:
        _require_suffix(target, ".safetensors", ".npy")
    with output.progress(f"Loading {source}") as update, pt.device(device):
        model = pt.load(source)
        inputs = tensors.read(model, files or [])
        if missing := [name for name in model.inputs if name not in inputs]:
            raise pt.errors.InvalidArgument(f"its inputs are {list(model.inputs)}; add {missing[0]}=FILE")
        update("Compiling and running")
        results = model(**inputs)
        if target:
            tensors.write(target, results)
    if json:
        return output.show_json({name: tensors.as_json(x, with_values=not target) for name, x in results.items()})
    for name, x in results.items():
        print(f"{output.printable(name)}: {x.dtype}{list(x.shape)}")
        if not target:
            print(x.numpy())


@command
def convert(
    source: Source,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="The .plait or .onnx file to write.")],
    sizes: Sizes = None,
    json: Json = False,
) -> None:
    """Write a model in another format."""
    from plait.cli import summary, tensors

    _require_suffix(target, ".plait", ".onnx")
    with output.progress(f"Loading {source}") as update:
        model = tensors.with_sizes(pt.load(source), sizes or [])
        update(f"Writing {target}")
        pt.save(target, model)
    size = summary.stored_bytes(target)
    if json:
        return output.show_json({"path": target, "bytes": size})
    print(f"Wrote {output.printable(target)} ({output.in_bytes(size)})")


@command
def bench(
    source: Source,
    files: Files = None,
    sizes: Sizes = None,
    seconds: Annotated[float, typer.Option(min=0, max=86_400, help="How long to go on calling it.")] = 2,
    device: Device = "CPU:0",
    json: Json = False,
) -> None:
    """Time a model. An input with no file is made up, and a size with no value is 1."""
    from plait.cli import tensors

    with output.progress(f"Loading {source}") as update, pt.device(device):
        start = time.perf_counter()
        model = pt.load(source)
        loading = time.perf_counter() - start
        inputs = tensors.completed(model, tensors.read(model, files or []), sizes or [])
        context = pt.context()

        def timed() -> float:
            before = time.perf_counter()
            model(**inputs)
            context.wait()
            return time.perf_counter() - before

        update("Compiling")
        first, start, times = timed(), time.perf_counter(), [timed()]
        while (spent := time.perf_counter() - start) < seconds:
            update("Timing", spent / seconds)
            times.append(timed())
    times.sort()
    figures = {"load": loading, "first_call": first, "fastest": times[0], "median": statistics.median(times)}
    figures["p90"] = times[len(times) * 9 // 10]
    if json:
        given = {name: tensors.as_json(x, with_values=False) for name, x in inputs.items()}
        return output.show_json({"inputs": given, "device": device, "calls": len(times), "seconds": figures})
    output.show_table("Inputs", [(name, f"{x.dtype}{list(x.shape)}") for name, x in inputs.items()])
    rows = [(name.replace("_", " "), f"{1000 * figure:9.3f} ms") for name, figure in figures.items()]
    output.show_table(f"{os.path.basename(source)}: {len(times):,} calls on {device}", rows)


def _require_suffix(path: str, *suffixes: str) -> None:
    if not path.lower().endswith(suffixes):
        raise pt.errors.InvalidArgument(f"cannot write {path!r}; give a name that ends in {' or '.join(suffixes)}")
