"""Machine code and graphs kept between runs. A damaged entry would kill the process, so each carries a checksum."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 1 << 30


def folder() -> Path:
    return Path(os.environ.get("PLAIT_CACHE_DIR") or platformdirs.user_cache_dir("plait")) / "code"


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returned for this key before, if that is at hand."""
    if (code := read(key)) is None:
        write(key, code := make())
    return code


def read(key: str) -> bytes | None:
    name = _name(key)
    if _prepare(path := folder()):
        with suppress(OSError):
            entry = (path / name).read_bytes()
            if entry[:32] == _checksum(name, code := entry[32:]):
                os.utime(path / name)
                return code
    return None


def write(key: str, code: bytes) -> None:
    """A cache that cannot be used only costs time."""
    import tempfile  # a run that only reads need not wait for it

    name = _name(key)
    if _prepare(path := folder()):
        with suppress(OSError):
            with tempfile.NamedTemporaryFile(dir=path, delete=False) as file:
                file.write(_checksum(name, code) + code)
            os.replace(file.name, path / name)
            # Few writes pay for listing the folder, and the larger an entry is, the likelier it is to.
            if int(name[:4], 16) / (1 << 16) < max(1 / 256, 64 * len(code) / MAX_BYTES):
                prune(path, MAX_BYTES * 7 // 8)


def prune(path: Path, limit: int) -> None:
    """Delete the entries that have gone longest unused, until the rest fit in `limit` bytes."""
    for status, entry in sorted(((e.stat(), e) for e in path.iterdir()), key=lambda pair: -pair[0].st_mtime):
        limit -= status.st_size
        if limit < 0:
            entry.unlink(missing_ok=True)


def _name(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _prepare(path: Path) -> bool:
    """Whether the folder exists and only its owner, this user, can put code in it."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return False
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
