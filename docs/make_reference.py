"""Write reference.md from the docstrings of every public name."""

import inspect
import re
from pathlib import Path
from types import ModuleType

import plait as pt

PAGE = Path(__file__).with_name("reference.md")
HEAD = "# Reference\n\nMade from the docstrings by `python docs/make_reference.py`.\n"


def parameters(thing):
    signature = inspect.signature(thing)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(plain))).replace("(/)", "()")


def entry(name, thing, level=3):
    is_call = inspect.isroutine(thing) or (inspect.isclass(thing) and inspect.isfunction(thing.__init__))
    yield (
        f"{'#' * level} `{name}{parameters(thing) if is_call else ''}`\n\n{inspect.getdoc(thing) or ''}".rstrip() + "\n"
    )
    if inspect.isclass(thing):
        for member, value in vars(thing).items():
            if not member.startswith("_") and isinstance(value, property | type(entry)) and value.__doc__:
                yield from entry(f"{thing.__name__}.{member}", value, level + 1)


def section(prefix, module):
    found = {name: getattr(module, name) for name in module.__all__ if not name.startswith("_")}
    yield f"## `{prefix}`\n"
    if constants := [name for name, x in found.items() if not callable(x) and not isinstance(x, ModuleType)]:
        yield f"Constants: {', '.join(f'`{name}`' for name in constants)}.\n"
    for name, thing in found.items():
        if callable(thing):
            yield from entry(f"{prefix}.{name}", thing)
    for name, thing in found.items():
        if isinstance(thing, ModuleType):
            yield from section(f"{prefix}.{name}", thing)


def page():
    return "\n".join([HEAD, *section("pt", pt)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
