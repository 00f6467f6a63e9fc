"""The application that commands join, and how it ends."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import plait
from plait.base.errors import Error, user_line
from plait.cli.output import printable

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def command(fn: Callable[..., None]) -> Callable[..., None]:
    """Make `fn` a command of that name. A Plait error or a system error ends it with one line and status 1."""

    @functools.wraps(fn)
    def run(**options: Any) -> None:
        try:
            fn(**options)
        except (Error, OSError, MemoryError) as error:
            if not isinstance(error, BrokenPipeError):  # the reader has seen enough
                _complain(str(error).removeprefix(f"{user_line()}: ") or type(error).__name__)
            raise typer.Exit(1) from None

    return app.command()(run)


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Inspect, run, convert and time models, and start the workers of a cluster."""
    if version or context.invoked_subcommand is None:
        print(f"plait {plait.__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    try:
        return app(arguments, prog_name="plait", standalone_mode=False) or 0
    except typer.TyperException as error:
        _complain(f"{error.format_message()} (see plait --help)")
        return 2


def _complain(message: str) -> None:
    print(f"plait: {printable(message)}", file=sys.stderr)
