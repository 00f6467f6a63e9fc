"""Machine code and graphs kept between runs. A damaged entry would kill the process, so each carries a checksum."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 1 << 30

_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.partial)?")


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
                with suppress(OSError):  # a folder that is read-only still serves
                    os.utime(path / name)
                return code
    return None


def write(key: str, code: bytes) -> None:
    """A cache that cannot be used only costs time. No entry is kept that would push out much of the rest."""
    name = _name(key)
    if len(code) > MAX_BYTES // 8 or not _prepare(path := folder()):
        return
    partial = path / f"{name}.{os.urandom(8).hex()}.partial"
    with suppress(OSError):
        try:
            with open(partial, "xb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
                file.write(_checksum(name, code) + code)
            os.replace(partial, path / name)
        finally:
            partial.unlink(missing_ok=True)
        # Few writes pay for listing the folder, and the larger an entry is, the likelier it is to.
        if int(name[:4], 16) / (1 << 16) < max(1 / 256, 64 * len(code) / MAX_BYTES):
            prune(path, MAX_BYTES * 7 // 8)


def entries(path: Path) -> dict[Path, os.stat_result]:
    """The entries, and what killed writers left. The folder may also hold a user's files, which are none of ours."""
    found = {}
    for entry in path.glob("*"):
        if _OURS.fullmatch(entry.name):
            with suppress(FileNotFoundError):  # another process has just removed it
                found[entry] = entry.stat()
    return found


def prune(path: Path, limit: int) -> None:
    """Delete the entries that have gone longest unused, until the rest fit in `limit` bytes."""
    for entry, status in sorted(entries(path).items(), key=lambda pair: -pair[1].st_mtime):
        limit -= status.st_size
        if limit < 0:
            entry.unlink(missing_ok=True)


def _name(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()  # a path in it need not be UTF-8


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
