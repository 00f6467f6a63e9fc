import pytest
from cluster.workers import PATIENCE, eventually, in_thread, spin

import plait as pt
from plait import errors


def test_the_store_is_shared_and_sets_once(cluster, other):
    waiting = in_thread(other.store.get, "a", timeout=PATIENCE)
    values = {"a": b"\0x", "a/b": b"", "ab": bytes(range(256)) * 1000}
    for key, value in values.items():
        cluster.store.set(key, value)
    assert waiting.result(PATIENCE) == b"\0x"
    assert {key: other.store.get(key, timeout=0) for key in values} == values
    with pytest.raises(errors.AlreadyExists, match="'a'"):
        other.store.set("a", b"new")
    other.store.set("a", b"new", overwrite=True)
    assert cluster.store.get("a") == b"new"
    cluster.store.delete("a")
    assert cluster.store.get("ab") == values["ab"]
    with pytest.raises(errors.NotFound):
        cluster.store.get("a/b", timeout=0)
    with pytest.raises(errors.DeadlineExceeded, match="'a'"):
        cluster.store.get("a", timeout=0.05)


def test_bad_arguments_are_refused_and_cost_no_connection(cluster):
    for call in (
        lambda: cluster.store.set("k", "text"),
        lambda: cluster.store.set(1, b""),
        lambda: cluster.store.get("k" * 5000),
        lambda: cluster.store.get("\ud800"),
        lambda: cluster.store.get("k", timeout=-1),
        lambda: cluster.store.get("k", timeout=float("nan")),
        lambda: cluster.barrier("b", 0),
        lambda: cluster.report_error("oops"),
    ):
        with pytest.raises(errors.InvalidArgument):
            call()
    with pytest.raises(errors.ResourceExhausted):
        cluster.store.set("k", bytes((1 << 26) + 1))
    assert set(cluster.states().values()) == {"ready"}


def test_a_barrier_frees_all_at_the_last_arrival_and_is_reusable(cluster, other):
    with pytest.raises(errors.DeadlineExceeded, match="1 of 3"):
        cluster.barrier("b", 3, timeout=0.05)
    for _ in range(2):
        early = [in_thread(client.barrier, "b", 3, PATIENCE) for client in (cluster, other)]
        with pytest.raises(TimeoutError):
            early[0].result(0.1)
        cluster.barrier("b", 3, PATIENCE)
        assert [each.result(PATIENCE) for each in early] == [None, None]


def test_a_reported_error_ends_every_clients_waits(cluster, other):
    x = pt.ones(1, device=other.cpus[1])
    spin(-x).numpy()
    waits = [
        in_thread(other.store.get, "never", PATIENCE),
        in_thread(other.barrier, "never", 2, PATIENCE),
        in_thread(lambda: spin(x).numpy()),
    ]
    eventually(lambda: cluster.report_error(errors.DataLoss("the disk is gone")) or all(w.done() for w in waits))
    for wait in waits:
        with pytest.raises(errors.DataLoss, match="the disk is gone"):
            wait.result()
    assert (x + 1).item() == 2
