"""The CPU device is a good guest: in what it loads, the threads it starts, a fork, and the disk."""

import os

import numpy as np
import pytest
from processes import python

import plait as pt
from plait.base.errors import InvalidArgument
from plait.compiler.llvm import disk_cache
from plait.devices.cpu.threads import thread_count

on_linux = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads in /proc")


def test_import_and_small_ops_print_nothing_and_load_no_compiler():
    source = """
        import sys, threading
        import plait as pt
        assert pt.grad(lambda x: pt.sum(x @ x))(pt.ones((2, 2))).tolist() == [[4, 4], [4, 4]]
        assert {"llvmlite", "cupy", "ray", "torch"}.isdisjoint(sys.modules) and threading.active_count() == 1
    """
    assert python(source) == ""


@on_linux
def test_threads_follow_affinity_unless_told_otherwise():
    source = """
        import hashlib, os, numpy as np, plait as pt
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        x = pt.asarray(np.random.default_rng(0).standard_normal((500, 500), np.float32))
        before = len(os.listdir("/proc/self/task"))
        print(hashlib.sha256((x @ x).numpy()).hexdigest(), len(os.listdir("/proc/self/task")) - before)
    """
    (bits, started), (other_bits, other_started) = (python(source, PLAIT_THREADS=n).split() for n in (None, 3))
    assert (started, other_started, bits) == ("0", "2", other_bits)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/elsewhere", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "9900000 100000"}, 8),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": "400", "cpu,cpuacct/a/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        ("", {}, 8),
    ],
)
def test_threads_follow_the_cgroup_quota(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.delenv("PLAIT_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count(tmp_path) == expected
    monkeypatch.setenv("PLAIT_THREADS", "5")
    assert thread_count(tmp_path) == 5


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_thread_count_is_refused(text, monkeypatch):
    monkeypatch.setenv("PLAIT_THREADS", text)
    with pytest.raises(InvalidArgument, match="PLAIT_THREADS"):
        thread_count()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_work_survives_a_fork_while_another_thread_trains_and_compiles():
    source = """
        import itertools, os, signal, threading, plait as pt
        x, v, stop = pt.ones((300, 300)), pt.Variable(pt.zeros((300, 300))), threading.Event()
        step = pt.function(lambda: v.assign_add(x @ x))
        step()

        def work():
            for n in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                step() if n % 50 else pt.function(lambda: v.assign_add(x * n - n))()

        def is_right():
            step()
            return bool(pt.all(x @ x == 300)) and bool(pt.all(v == v[0, 0])) and pt.function(pt.sum)(x).item() == 90000

        thread = threading.Thread(target=work)
        thread.start()
        try:
            for _ in range(6):
                if (child := os.fork()) == 0:
                    signal.alarm(100)
                    try:
                        os._exit(not is_right())
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
            thread.join()
        assert is_right()
    """
    python(source, PLAIT_THREADS=2)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    return tmp_path / "code"


@pytest.mark.parametrize(
    "damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"!", lambda entry: entry * 2]
)
def test_a_damaged_entry_is_made_again(cache, damage):
    assert disk_cache.cached("key", lambda: b"first") == disk_cache.cached("key", lambda: b"unused") == b"first"
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.cached("key", lambda: b"second") == disk_cache.cached("key", lambda: b"unused") == b"second"


def test_a_second_process_reuses_code_and_survives_its_damage(cache):
    source = """
        import plait as pt
        pt._IMPORTED_NS += 2 * 10**9  # as if the source had not just been written
        print(pt.function(lambda x: x * 3)(pt.asarray(2)).item())
    """

    def run():
        assert python(source) == "6\n"
        return {entry: entry.read_bytes() for entry in cache.iterdir()}, {e.stat().st_ino for e in cache.iterdir()}

    entries, inodes = run()
    assert run() == (entries, inodes)
    for entry, whole in entries.items():
        entry.write_bytes(whole[:50] + bytes(len(whole) - 50))
    assert run()[0] == entries


def test_pruning_spares_a_users_files_and_takes_what_a_killed_writer_left(cache):
    disk_cache.write("key", b"code")
    (entry,) = cache.iterdir()
    entry.with_suffix(f".{'0' * 16}.partial").write_text("cut")
    (cache / "thesis.py").write_text("mine")
    (cache / ("0" * 64)).symlink_to("gone")  # as an entry seems that another process has just removed
    disk_cache.prune(cache, 0)
    assert [each.name for each in cache.iterdir() if each.exists()] == ["thesis.py"]


def test_a_folder_that_is_read_only_or_full_still_serves_and_gains_nothing(cache, monkeypatch):
    def refuse(*_):
        raise OSError

    disk_cache.write("key \udcff", b"stored")
    for name in ("utime", "replace"):
        monkeypatch.setattr(os, name, refuse)
    assert [disk_cache.cached(key, lambda: b"made") for key in ("key \udcff", "other")] == [b"stored", b"made"]
    assert len(list(cache.iterdir())) == 1


def test_a_huge_entry_does_not_empty_the_cache(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 1000)
    disk_cache.write("small", b"code")
    disk_cache.write("huge", bytes(900))
    assert (disk_cache.read("small"), disk_cache.read("huge")) == (b"code", None)


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="there are no modes")
def test_a_folder_that_others_can_write_to_is_not_used(cache):
    disk_cache.cached("key", lambda: b"stored")
    assert cache.stat().st_mode & 0o777 == 0o700
    cache.chmod(0o777)
    assert [disk_cache.cached(key, lambda: b"made") for key in ("key", "other")] == [b"made"] * 2
    assert len(list(cache.iterdir())) == 1


def test_a_folder_that_cannot_be_made_only_costs_time(cache):
    cache.write_text("a file")
    assert disk_cache.cached("key", lambda: b"made") == b"made"


def test_a_few_large_entries_cannot_overfill_the_cache(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 100_000)
    for n in range(60):
        disk_cache.write(str(n), bytes(3000))
    assert sum(entry.stat().st_size for entry in cache.iterdir()) <= 100_000


def test_the_cache_is_bounded_and_keeps_what_was_used_last(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 20 * 132)
    for n in range(1500):
        disk_cache.cached(str(n), lambda: bytes(100))
    assert len(list(cache.iterdir())) <= 20
    for entry in cache.iterdir():
        os.utime(entry, (0, 0))
    disk_cache.cached("1499", lambda: b"unused")
    disk_cache.prune(cache, 132)
    assert len(list(cache.iterdir())) == 1 and disk_cache.cached("1499", lambda: b"unused") == bytes(100)


def test_tensors_that_users_make_start_on_a_cache_line():
    arrays = [np.ones(size, np.float32) for size in (300, 1001, 100_003)]
    assert [make(array).numpy().ctypes.data % 64 for array in arrays for make in (pt.asarray, pt.Variable)] == [0] * 6
