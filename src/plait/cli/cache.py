"""`plait cache`."""

from enum import StrEnum
from typing import Annotated

import typer

from plait.cli import output
from plait.cli.app import Json, command


class Action(StrEnum):
    show = "show"
    clear = "clear"


@command
def cache(action: Annotated[Action, typer.Argument()] = Action.show, json: Json = False) -> None:
    """Show or clear the machine code and the graphs of models that are kept between runs."""
    from plait.compiler.llvm import disk_cache

    folder = disk_cache.folder()
    sizes = {entry: status.st_size for entry, status in disk_cache.entries(folder).items()}
    for entry in sizes if action is Action.clear else ():
        entry.unlink(missing_ok=True)
    total, limit = sum(sizes.values()), disk_cache.MAX_BYTES
    if json:
        return output.show_json({"folder": str(folder), "entries": len(sizes), "bytes": total, "limit_bytes": limit})
    output.show_table(
        "Cleared" if action is Action.clear else "Cache",
        [
            ("folder", folder),
            ("entries", len(sizes)),
            ("size", f"{output.in_bytes(total)} of {output.in_bytes(limit)}"),
        ],
    )
