"""`plait worker`, `keygen`, `token` and `devices`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from plait.base.errors import Error, Unavailable
from plait.cli import output
from plait.cli.app import Json, command

KeyFile = Annotated[Path | None, typer.Option(help="The cluster's key, from `plait keygen`.", metavar="FILE")]


@command
def worker(
    listen: Annotated[str, typer.Option(help="HOST:PORT, or unix:PATH, which needs no key.")] = "127.0.0.1:7000",
    key: KeyFile = None,
    metrics_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Serve /metrics on this port.")] = None,
) -> None:
    """Serve this machine's devices to clients that have the key, until SIGTERM."""
    from plait.cluster.worker import process

    process.run(listen, key, metrics_port)


@command
def keygen(file: Annotated[Path, typer.Argument()] = Path("cluster.pem")) -> None:
    """Make the key that a cluster's workers and clients share."""
    from plait.cluster import keys

    keys.keygen(file)
    print(f"wrote {output.printable(str(file))}")


@command
def token(
    key: Annotated[Path, typer.Option(help="The cluster's key.", metavar="FILE")],
    seconds: Annotated[float, typer.Option(help="How long it lasts.")] = 3600,
) -> None:
    """Print a bearer token for the workers' /metrics."""
    from plait.cluster.keys import Key

    print(Key(key).token(seconds))


@command
def devices(
    addresses: Annotated[list[str] | None, typer.Argument(help="Workers, as HOST:PORT or unix:PATH.")] = None,
    key: KeyFile = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds to wait for each worker.")] = 5,
    json: Json = False,
) -> None:
    """List this machine's devices or, given addresses, each worker's state and devices."""
    if not addresses:
        import plait

        names = list(map(str, plait.devices()))
        return output.show_json({"devices": names}) if json else output.show_table("Devices", zip(names))
    found = _survey(addresses, key, timeout)
    if json:
        output.show_json({"workers": found})
    else:
        output.show_table("Workers", map(_row, found))
    if failed := sum(each["state"] != "ready" for each in found):
        raise Unavailable(f"{failed} of {len(found)} workers cannot be used")


def _survey(addresses: list[str], key_file: Path | None, timeout: float) -> list[dict[str, Any]]:
    from msgspec.structs import asdict

    from plait.cluster import membership
    from plait.cluster.keys import Key
    from plait.cluster.net import messages
    from plait.cluster.net.link import Link

    tasks, key = membership.parse({"worker": addresses}), None if key_file is None else Key(key_file)

    def look(name: Any) -> dict[str, Any]:
        known = {"task": str(name), "address": tasks[name]}
        try:
            with closing(Link(str(name), tasks[name], key, timeout, None, timeout)) as link:
                usage = asdict(messages.Usage(*link.ask(messages.Status(0)).info))
        except Error as error:
            return known | {"state": type(error).__name__, "error": str(error)}
        return known | {"state": "ready", "pid": link.welcome.pid, "devices": link.welcome.devices} | usage

    return list(membership.at_once(look, tasks).values())


def _row(found: dict[str, Any]) -> list[str]:
    detail = found.get("error") or (
        f"{' '.join(found['devices'])}; {found['clients']} clients hold {output.in_bytes(found['live_bytes'])}"
    )
    return [found["task"], found["address"], found["state"], detail]
