"""A real Ray, in a namespace that has only loopback."""

import os
import signal

import pytest
from cluster.isolation import isolated
from cluster.workers import eventually

import plait as pt
from plait.cluster.net.link import Link


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.filterwarnings("ignore")  # Ray leaves files for the collector to close
@isolated
def test_ray_places_and_restarts_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    options = {"object_store_memory": 80 << 20, "_node_ip_address": "127.0.0.1", "_temp_dir": "/run/ray"}
    ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False, **options)
    try:
        with pt.cluster.on_ray(workers=2) as cluster:
            group, pids = pt.ParallelDevice(cluster.cpus), cluster.pids
            kept = pt.asarray(2.0, device=cluster.cpus[0])
            assert group.unpack(pt.all_reduce(group.pack([kept, 4.0]), "sum"))[1].item() == 6
            eventually(lambda: not ray.available_resources().get("CPU"))

            pt.cluster.keygen(tmp_path / "other.pem")
            with pytest.raises(pt.errors.Unauthenticated):
                Link("stranger", cluster.spec["worker"][0], pt.cluster.keys.Key(tmp_path / "other.pem"), 15)

            os.kill(pids[1], signal.SIGKILL)
            with pytest.raises(pt.errors.Unavailable, match="task:1"):
                pt.all_reduce(group.device_ids(), "sum")
            cluster.recover(timeout=120)
            assert cluster.pids[0] == pids[0] and cluster.pids[1] != pids[1]
            assert group.unpack(pt.all_reduce(group.pack([kept, 5.0]), "sum"))[1].item() == 7
            pids = cluster.pids
        eventually(lambda: not any(map(is_running, pids)))

        with pytest.raises(pt.errors.Unavailable, match="resources"):
            pt.cluster.on_ray(workers=1, num_cpus=64, timeout=1)
        with pytest.raises(pt.errors.InvalidArgument, match="no_such_option"):
            pt.cluster.on_ray(workers=1, no_such_option=1)
    finally:
        ray.shutdown()
