"""Workers as Ray actors. Ray places, watches and restarts them; ops and tensors never pass through it."""

import math
import os
import threading
from collections.abc import Collection
from time import monotonic
from typing import Any

from plait.base.errors import InvalidArgument, Unavailable
from plait.base.names import DeviceName
from plait.cluster import membership
from plait.cluster.cluster import Cluster, Launcher
from plait.cluster.keys import Identity, Key, needing
from plait.cluster.membership import ClusterSpec
from plait.cluster.net import messages, transport
from plait.cluster.net.transport import Address
from plait.core import scope


class PlaitWorker:
    """The actor. Its private key is made here and stays here."""

    def __init__(self, threads: int) -> None:
        os.environ["PLAIT_THREADS"] = str(threads)
        self._identity, self._address = Identity(), ""

    def request(self) -> bytes:
        return self._identity.request()

    def start(self, certificates: bytes) -> str:
        import ray

        from plait.cluster.worker.server import Worker

        if not self._address:
            key = Key.from_pem(self._identity.pem(certificates))
            worker = Worker(transport.listen(Address(ray.util.get_node_ip_address(), 0)), key)
            threading.Thread(target=worker.serve, daemon=True).start()
            self._address = str(worker.address)
        return self._address


class _Actors(Launcher):
    def __init__(self, workers: int, job: str, options: dict[str, Any]) -> None:
        with needing("ray"):
            import ray

        self.authority, self._job, self._owns_ray = Identity(), job, not ray.is_initialized()
        self._actors: list[Any] = []
        if self._owns_ray:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init(include_dashboard=False)
        try:
            actor = ray.remote(PlaitWorker).options(**options)
            self._actors = [actor.remote(max(math.floor(options["num_cpus"]), 1)) for _ in range(workers)]
        except (ValueError, TypeError) as error:
            self.close()
            raise InvalidArgument(f"Ray refuses the options: {error}") from None

    def find(self, silent: Collection[DeviceName], seconds: float) -> ClusterSpec:
        """A restarted actor has a new key and port, so each is asked again."""
        deadline = monotonic() + seconds
        requests = _results([actor.request.remote() for actor in self._actors], deadline)
        signed = zip(self._actors, map(self.authority.sign, requests), strict=True)
        return {self._job: _results([actor.start.remote(certificates) for actor, certificates in signed], deadline)}

    def close(self) -> None:
        import ray

        for actor in self._actors if ray.is_initialized() else ():
            ray.kill(actor)
        if self._owns_ray:
            ray.shutdown()


def _results(futures: list[Any], deadline: float) -> list[Any]:
    import ray

    while waiting := ray.wait(futures, num_returns=len(futures), timeout=0.1)[1]:
        scope.require_uncancelled()
        if monotonic() > deadline:
            raise Unavailable(f"Ray has not started {len(waiting)} of {len(futures)} workers; has it the resources?")
    try:
        return ray.get(futures)
    except ray.exceptions.RayError as error:
        raise Unavailable(f"a worker on Ray failed: {error}") from None


def on_ray(
    workers: int,
    *,
    num_cpus: float = 1,
    job: str = "worker",
    timeout: float = 300.0,
    silence_timeout: float = messages.SILENCE_SECONDS,
    **actor_options: Any,
) -> Cluster:
    """Start workers on the Ray cluster of `ray.init`, each with `num_cpus` cores. They end with the cluster.

    `actor_options` go to Ray: `num_gpus`, `resources`, `scheduling_strategy` and so on.
    """
    membership.require_count(workers)
    membership.require_job(job)
    actors = _Actors(workers, job, {"num_cpus": num_cpus, "max_restarts": -1} | actor_options)
    return Cluster(actors, Key.from_pem(actors.authority.pem()), timeout, silence_timeout)
