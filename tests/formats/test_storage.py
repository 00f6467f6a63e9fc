"""Replacing files whole, and finding them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from plait.base import storage
from plait.base.errors import InvalidArgument, NotFound
from plait.formats.checkpoint import find

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, links and modes")


@pytest.fixture(params=["", "file://", "memory://"])
def folder(request, tmp_path):
    return f"{request.param}{tmp_path.as_posix()}/runs [1]"


def read(path):
    with storage.reading(path) as file:
        return file.read()


def names(*args, **kwargs):
    return [os.path.basename(path) for path in find(*args, **kwargs)]


@posix
@pytest.mark.parametrize("protocol", ["", "crude://"])
def test_a_save_killed_at_any_line_leaves_the_old_checkpoint_or_the_new(tmp_path, protocol):
    script = Path(__file__).with_name("killed_saves.py")
    subprocess.run([sys.executable, script, tmp_path, protocol], check=True, timeout=120)


def test_a_write_that_fails_keeps_the_old_file_and_shows_no_new_one(folder):
    def pieces():
        yield b"new"
        raise KeyboardInterrupt

    storage.write(f"{folder}/old", [b"old"])
    for name in ("old", "new", "step-1/deep/new"):
        with pytest.raises(KeyboardInterrupt):
            storage.write(f"{folder}/{name}", pieces())
    assert [read(path) for path in find(folder, hidden=True)] == [b"old"]


def test_find(folder):
    for name in ["step-10/a", "step-9/a", "step-100", "step-[2]", "step-3", ".step-4", "Step-5"]:
        storage.write(f"{folder}/{name}", [name.encode()])
    assert names(folder, "step-*", kind="dir") == ["step-9", "step-10"]
    assert names(folder, "step-?") == ["step-3", "step-9"]
    assert names(folder, "*step-?", kind="file", hidden=True) == [".step-4", "step-3"]
    assert [read(path) for path in find(f"{folder}/", "step-[2]")] == [b"step-[2]"]
    assert find(folder, "step") == []
    for absent in ("absent", "step-3"):
        with pytest.raises(NotFound, match=absent):
            find(f"{folder}/{absent}")
    for bad in ({"kind": "folder"}, {"pattern": "step-*/a"}):
        with pytest.raises(InvalidArgument):
            find(folder, **bad)


def test_find_judges_each_entry_itself():
    class Careless(fsspec.AbstractFileSystem):
        protocol = "careless"

        def isdir(self, path):
            return True

        def ls(self, path, detail):
            entries = [("top/", "directory", False), ("top/a", "file", True), ("top/b", "file", False)]
            return [{"name": name, "type": kind, "hidden": hidden} for name, kind, hidden in entries]

    fsspec.register_implementation("careless", Careless)
    assert (find("careless://top"), find("careless://top", kind="dir")) == (["careless://top/b"], [])


@posix
def test_a_link_is_followed_and_a_private_file_stays_private(tmp_path):
    real, link = tmp_path / ("x" * 255), tmp_path / "a::b"
    real.touch(0o600)
    link.symlink_to(real)
    storage.write(link, [b"new"])
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o600)


def test_racing_writers_all_succeed_and_one_wins(tmp_path):
    def write(number):
        for attempt in range(5):
            storage.write(tmp_path / str(attempt) / "deep" / "file", [bytes([number]) * 50_000] * 4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert [len(set(path.read_bytes())) for path in tmp_path.rglob("*") if path.is_file()] == [1] * 5


def test_a_system_error_names_the_target(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: .*model\.plait"):
        storage.write(tmp_path / "model.plait", [b"new"])
