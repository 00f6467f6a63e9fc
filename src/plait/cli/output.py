"""What commands show. Text that came from a file stays text: it is never markup, and holds no escape code."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def printable(text: str) -> str:
    """One line, with each character that could steer a terminal or break XML spelled as in Python."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show_json(result: Any) -> None:
    print(json.dumps(result, allow_nan=False))


def show_table(title: str, rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[Text(printable(str(cell))) for cell in row] for row in rows] or [[Text("none")]]
    table = Table.grid(*[Column(overflow="fold") for _ in cells[0]], padding=(0, 2))
    for row in cells:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    console.print(Text(printable(title), style="bold"))
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


@contextmanager
def progress(stage: str) -> Iterator[Callable[..., None]]:
    """Show on a terminal what is going on, and for how long. Gives `update(stage, share_done=None)`."""
    if not sys.stderr.isatty():
        yield lambda stage, share_done=None: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as display:
        task = display.add_task(printable(stage), total=None)

        def update(stage: str, share_done: float | None = None) -> None:
            display.update(task, description=printable(stage), total=share_done and 1, completed=share_done)

        yield update


def in_bytes(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))
