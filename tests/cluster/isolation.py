"""Runs a test in network, mount and process namespaces of its own. It can reach nothing, and leaves nothing."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SET_UP = "mount -t tmpfs tmpfs /run && ip link set lo up"
_INSIDE = "PLAIT_TEST_IS_ISOLATED"


def isolated(test):
    """Its fixtures are set up outside as well, so they must be idle ones. /run is empty, and its own."""

    @functools.wraps(test)
    def run(**fixtures):
        if os.environ.get(_INSIDE):
            return test(**fixtures)
        if (
            not shutil.which("unshare")
            or subprocess.run([*_UNSHARE, "sh", "-c", _SET_UP], capture_output=True).returncode
        ):
            pytest.skip("making namespaces needs Linux, root, unshare and ip")
        name = f"{test.__code__.co_filename}::{test.__name__}"
        inner = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider", "--basetemp=/run/t", name]
        result = subprocess.run(
            [*_UNSHARE, "sh", "-c", f'{_SET_UP} && "$@"', "sh", *inner],
            cwd=Path(__file__).parents[2],
            env=os.environ | {_INSIDE: "1"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr

    return run
