"""The `plait` command.

To add a command, decorate a function with `app.command` in a module of this package, and import that module here.
Import anything heavy inside the function, so that `plait --help` stays quick.
"""

from plait.cli import cache, cluster, models
from plait.cli.app import main

__all__ = ["cache", "cluster", "main", "models"]
