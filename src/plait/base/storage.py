"""Files at a local path or any fsspec URL, replaced so that an interruption leaves the old contents or the new."""

import hashlib
import os
import posixpath
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias

from plait.base.errors import InvalidArgument, NotFound

Location: TypeAlias = str | os.PathLike[str]
Pieces: TypeAlias = Iterable[bytes | memoryview]

_PIECE_BYTES = 1 << 24  # a remote file makes a copy of all that is asked for at once
_PARTIAL = re.compile(r"\.plait-[0-9a-f]{16}-[0-9a-f]{16}\.partial")
_MANIFEST = re.compile(r"\.plait-[0-9a-f]{16}\.manifest")


def write(location: Location, pieces: Pieces) -> None:
    """Make the pieces the contents of a file, all at once. Missing folders are made."""
    fs, path = _resolve(location)
    if str(location).endswith(("/", os.sep)) or (fs.exists(path) and not fs.isfile(path)):
        raise InvalidArgument(f"{location} is a folder or a device; give the name of a file")
    if _is_local(fs):
        try:
            _write_local(Path(os.path.realpath(path)), pieces)
        except OSError as error:
            if error.errno is not None:  # it would name the hidden file, or none
                error.filename = os.fspath(location)
            raise
    else:
        _write_remote(fs, path, pieces)


@contextmanager
def reading(location: Location) -> Iterator[BinaryIO]:
    """The contents that were last written in full."""
    fs, path = (None, path) if (path := _plain_path(location)) else _resolve(location)
    if fs and not _is_local(fs):
        with suppress(PermissionError):  # what a store says of an absent file, to those who may not list it
            path = _pending(fs, path) or path
    try:
        if not (fs.info(path)["type"] == "file" if fs else stat.S_ISREG(os.stat(path).st_mode)):
            raise InvalidArgument(f"{location} is a folder or a device; give the name of a file")
        file = (fs.open if fs else open)(path, "rb")
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"there is no file {location}") from None
    with file:
        yield file


def fill(memory: memoryview, file: BinaryIO) -> bool:
    """Read into bytes of memory. False if the file ends first."""
    while memory and (count := file.readinto(memory[:_PIECE_BYTES])):  # type: ignore[attr-defined]
        memory = memory[count:]
    return not memory


def find(
    folder: Location, pattern: str = "*", kind: Literal["file", "dir"] | None = None, hidden: bool = False
) -> list[str]:
    """The paths of the entries of `folder` whose names match `pattern`, with `step-9` before `step-10`.

    In the pattern, `*` is any text and `?` is one character. A save that did not finish is never listed.
    """
    if kind not in (None, "file", "dir"):
        raise InvalidArgument(f"the kind must be 'file', 'dir' or None, not {kind!r}").at("find")
    if "/" in pattern:
        raise InvalidArgument(f"the pattern is for names within one folder, so {pattern!r} cannot match").at("find")
    fs, path = _resolve(folder)
    if not fs.isdir(path):
        raise NotFound(f"there is no folder {folder}").at("find")
    names = []
    for name, entry in _entries(fs, path).items():
        found = {"file": "file", "directory": "dir"}.get(entry["type"])
        is_shown = hidden or not (name.startswith(".") or entry.get("hidden"))
        is_match = is_shown and found and kind in (None, found) and fnmatchcase(name, pattern.replace("[", "[[]"))
        if is_match and not _MANIFEST.fullmatch(name) and not _is_unfinished(fs, name, entry):
            names.append(name)
    join = os.path.join if _is_local(fs) else posixpath.join
    return [join(os.fspath(folder), name) for name in sorted(names, key=in_counting_order)]


def _plain_path(location: Location) -> str:
    """The absolute path, or nothing for a URL."""
    if not isinstance(location, str | os.PathLike) or not (text := os.fspath(location)):
        raise InvalidArgument(f"{repr(location)[:100]} is neither a path nor a URL")
    return "" if "://" in text else os.path.abspath(os.path.expanduser(text))


def _is_local(fs: Any) -> bool:
    from fsspec.implementations.local import LocalFileSystem

    return isinstance(fs, LocalFileSystem)


def _resolve(location: Location) -> tuple[Any, str]:
    import fsspec  # it takes as long as reading 50 MB does, so a plain path is read without it

    if path := _plain_path(location):
        return fsspec.filesystem("file"), path
    text = os.fspath(location)
    try:
        return fsspec.core.url_to_fs(text)
    except (ValueError, ImportError) as error:
        raise InvalidArgument(f"cannot open {text}: {error}") from None


def _entries(fs: Any, folder: str) -> dict[str, dict[str, Any]]:
    """By name. An object store may list the folder among its own entries."""
    fs.invalidate_cache(folder)
    paths = {entry["name"].rstrip("/"): entry for entry in fs.ls(folder, detail=True)}
    return {posixpath.basename(path): entry for path, entry in paths.items() if path.strip("/") != folder.strip("/")}


def _is_unfinished(fs: Any, name: str, entry: dict[str, Any]) -> bool:
    """Whether it is a partial file, or a remote folder that exists only to hold one."""
    if entry["type"] != "directory" or _is_local(fs):
        return bool(_PARTIAL.fullmatch(name))
    inside = {name: each for name, each in _entries(fs, entry["name"]).items() if not _MANIFEST.fullmatch(name)}
    return bool(inside) and all(_is_unfinished(fs, *item) for item in inside.items())


def in_counting_order(name: str) -> tuple[list[Any], str]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", name))], name


def _prefix(target: str) -> str:
    """How the hidden files that serve one target begin. It is short, however long the target's name is."""
    return f".plait-{hashlib.sha256(os.fsencode(target)).hexdigest()[:16]}"


def _partial_name(target: str) -> str:
    return f"{_prefix(target)}-{os.urandom(8).hex()}.partial"


def _write_local(path: Path, pieces: Pieces) -> None:
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir():
        raise InvalidArgument(f"{folder} is a file, so nothing can be saved inside it")
    target = path.relative_to(folder)
    for leftover in folder.glob(f"{_prefix(str(target))}-*.partial"):
        with suppress(OSError), open(leftover, "r+b") as file:
            _lock(file)
            leftover.unlink()
    while not _try_write(folder / _partial_name(str(target)), target, pieces):
        pass


def _try_write(partial: Path, target: Path, pieces: Pieces) -> bool:
    try:
        with open(partial, "xb") as file:
            with suppress(OSError):  # some file systems have no locks
                _lock(file, wait=True)
            if not partial.exists():  # another save took it for a leftover before it was locked
                return False
            with suppress(OSError):
                shutil.copymode(partial.parent / target, partial)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which moves no open file
                file.close()
            _move_into_place(partial, partial.parent, target)
            return True
    finally:
        partial.unlink(missing_ok=True)


def _lock(file: BinaryIO, wait: bool = False) -> None:
    """A writer holds this for as long as it lives, which tells its file from one that a killed save left."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _move_into_place(partial: Path, folder: Path, target: Path) -> None:
    """Missing folders are built under a hidden name, so that none is ever seen without the file in it."""
    first, *rest = target.parts
    if not rest:
        os.replace(partial, folder / first)
        return _sync(folder)
    top = folder / _partial_name(first)
    staged = top.joinpath(*rest)
    try:
        staged.parent.mkdir(parents=True)
        os.replace(partial, staged)
        for made in staged.parents[: len(rest)]:
            _sync(made)
        try:
            os.rename(top, folder / first)
            _sync(folder)
        except OSError:
            if not (folder / first).is_dir():
                raise
            _move_into_place(staged, folder / first, Path(*rest))  # another save made that folder meanwhile
    finally:
        shutil.rmtree(top, ignore_errors=True)


def _sync(folder: Path) -> None:
    with suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _write_remote(fs: Any, path: str, pieces: Pieces) -> None:
    """A store may have no atomic rename, so a manifest names the new file for as long as `path` is being replaced."""
    _settle(fs, path)
    folder, name = posixpath.split(path)
    partial = posixpath.join(folder, _partial_name(name))
    fs.makedirs(folder, exist_ok=True)
    try:
        with fs.open(partial, "wb") as file:
            for piece in pieces:
                file.write(piece)
    except BaseException:
        with suppress(Exception):  # emptied and not removed, since it marks a new folder as unfinished
            fs.pipe_file(partial, b"")
        raise
    fs.pipe_file(_manifest(path), posixpath.basename(partial).encode())
    _settle(fs, path)
    for leftover, entry in _entries(fs, folder).items():
        if leftover.startswith(_prefix(name)) and _PARTIAL.fullmatch(leftover):
            fs.rm_file(entry["name"])


def _manifest(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f"{_prefix(name)}.manifest")


def _pending(fs: Any, path: str) -> str | None:
    """The complete file that has yet to replace `path`, if there is one."""
    fs.invalidate_cache(folder := posixpath.dirname(path))
    try:
        fs.info(_manifest(path))  # not every file system's `open` says so plainly that a file is absent
        with fs.open(_manifest(path), "rb") as file:
            name = file.read(100).decode("latin-1")
    except FileNotFoundError:
        return None
    source = posixpath.join(folder, name)
    return source if _PARTIAL.fullmatch(name) and fs.exists(source) else None


def _settle(fs: Any, path: str) -> None:
    if source := _pending(fs, path):
        try:
            fs.cp_file(source, path)
        except NotImplementedError:
            fs.mv(source, path)
        fs.rm_file(_manifest(path))
