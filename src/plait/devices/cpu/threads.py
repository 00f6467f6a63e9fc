"""How many threads this process may keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path

from plait.base.errors import InvalidArgument
from plait.core.threads import MAX_THREADS


def thread_count(root: Path = Path("/")) -> int:
    if wanted := os.environ.get("PLAIT_THREADS", "").strip():
        if not wanted.isdecimal() or not 1 <= int(wanted) <= MAX_THREADS:
            raise InvalidArgument(f"PLAIT_THREADS must be a whole number from 1 to {MAX_THREADS}, not {wanted!r}")
        return int(wanted)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas(root)])


def _quotas(root: Path) -> list[int]:
    """The CPU quota of each cgroup that holds this process, in whole cores."""
    quotas = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for path in [own := Path(group.lstrip("/")), *own.parents]:
                with suppress(OSError, ValueError):  # no limit at this level
                    folder = root / "sys/fs/cgroup" / controllers / path
                    quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    quotas += [math.ceil(quota / period)] * (quota > 0)
    return quotas
