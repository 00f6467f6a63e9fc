"""Runs Python in a process of its own, for what cannot be tested in this one."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def python(source, **environment):
    """What the program prints. It must succeed, and print nothing to stderr. A variable set to None is removed."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, **environment}
    result = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout
