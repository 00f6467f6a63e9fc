"""Finds workers among the pods of the Kubernetes cluster in which this process runs."""

import json
import os
import re
import ssl
from collections.abc import Collection
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from plait.base.errors import FailedPrecondition, InvalidArgument, NotFound, Unauthenticated, Unavailable
from plait.base.names import DeviceName
from plait.cluster import membership
from plait.cluster.cluster import Cluster, Launcher
from plait.cluster.keys import Key, Location, needing
from plait.cluster.membership import ClusterSpec
from plait.cluster.net import messages
from plait.cluster.net.transport import Address
from plait.core import scope

ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"
_POLL_SECONDS = 0.1, 0.2, 0.4, 0.8


class Pods(Launcher):
    def __init__(
        self, selector: str, workers: int | None, port: int, namespace: str | None, account_dir: Location, job: str
    ) -> None:
        for name, value, kinds in (
            ("selector", selector, str),
            ("port", port, int),
            ("namespace", namespace, str | None),
            ("account_dir", account_dir, str | os.PathLike),
        ):
            if not isinstance(value, kinds) or isinstance(value, bool) or value == "":
                raise InvalidArgument(f"{name} cannot be {value!r:.100}")
        if not 0 < port < 1 << 16:
            raise InvalidArgument(f"port cannot be {port}")
        if workers is not None:
            membership.require_count(workers)
        membership.require_job(job)
        self._selector, self._workers, self._port, self._job = selector, workers, port, job
        self._folder, self._server = Path(account_dir), _server()
        self._token()
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=self._read("ca.crt") or "empty")
        except (ssl.SSLError, TypeError):
            raise InvalidArgument(f"{self._folder / 'ca.crt'} does not hold a certificate") from None
        self._namespace = namespace or self._read("namespace")

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_text("utf-8", "replace").strip()
        except OSError as error:
            raise FailedPrecondition(f"cannot read {self._folder / name}: {error.strerror}") from None

    def _token(self) -> str:
        """Read for each request, since Kubernetes rotates it."""
        token = self._read("token")
        if not re.fullmatch(r"[!-~]+", token):  # an HTTP library's complaint would quote it
            raise FailedPrecondition(f"{self._folder / 'token'} is empty, or is not a token")
        return token

    def find(self, silent: Collection[DeviceName], seconds: float) -> ClusterSpec:
        """Later calls wait for as many pods as the first found."""
        deadline, pauses = monotonic() + seconds, iter(_POLL_SECONDS)
        while True:
            try:
                hosts = self._ready_hosts(min(max(deadline - monotonic(), 1.0), messages.CONNECT_SECONDS))
                if len(hosts) >= (self._workers or 1):
                    self._workers = self._workers or len(hosts)
                    return {self._job: [str(Address(host, self._port)) for host in hosts[: self._workers]]}
                raise NotFound(
                    f"{len(hosts)} ready pods in {self._namespace!r} match {self._selector!r} after {seconds:g} s, "
                    f"and {self._workers or 1} are needed"
                )
            except (NotFound, Unavailable):
                if monotonic() >= deadline:
                    raise
            scope.require_uncancelled()
            sleep(max(min(next(pauses, _POLL_SECONDS[-1]), deadline - monotonic()), 0))

    def _ready_hosts(self, seconds: float) -> list[str]:
        with needing("kubernetes"):
            import urllib3
            from kubernetes import client

        config = client.Configuration(host=f"https://{self._server}")
        config.ssl_ca_cert, config.verify_ssl, config.retries = str(self._folder / "ca.crt"), True, False
        config.proxy = None  # the API server is inside the cluster, whatever HTTPS_PROXY says
        with client.ApiClient(config, "Authorization", f"Bearer {self._token()}") as api:
            try:
                pods: Any = client.CoreV1Api(api).list_namespaced_pod(
                    self._namespace, label_selector=self._selector, _request_timeout=seconds
                )
            except client.ApiException as error:
                raise self._explained(error.status, error.reason, error.body) from None
            except urllib3.exceptions.HTTPError as error:
                is_tls = isinstance(getattr(error, "reason", error), urllib3.exceptions.SSLError)
                raise self._explained(0 if is_tls else 503, str(error), None) from None
            finally:
                api.rest_client.pool_manager.clear()
        from plait.base.storage import in_counting_order  # loads fsspec, which no worker needs

        ready = sorted(filter(_is_ready, pods.items), key=lambda pod: in_counting_order(pod.metadata.name))
        return [pod.status.pod_ip for pod in ready]

    def _explained(self, status: int, reason: str, body: str | None) -> Exception:
        server = f"the Kubernetes API at {self._server}"
        if not status:
            return InvalidArgument(f"{self._folder / 'ca.crt'} does not vouch for {server}: {reason}")
        if status in (401, 403):
            return Unauthenticated(f"{server} refuses {self._folder / 'token'} ({reason}); it must allow listing pods")
        if status == 400:
            return InvalidArgument(f"{server} refuses the selector {self._selector!r}: {_message(body)}")
        return Unavailable(f"{server} does not answer: {reason}")


def _server() -> Address:
    names = "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"
    for name in names:
        if not os.environ.get(name):
            raise FailedPrecondition(f"{name} is not set, so this process is not in a pod")
    host, port = (os.environ[name] for name in names)
    try:
        return Address.parse(f"[{host}]:{port}" if ":" in host and "[" not in host else f"{host}:{port}")
    except InvalidArgument as error:
        raise InvalidArgument(f"{' and '.join(names)}: {error}") from None


def _message(body: str | None) -> str:
    try:
        return str(json.loads(body or "")["message"])
    except (ValueError, KeyError, TypeError):
        return "it gave no reason"


def _is_ready(pod: Any) -> bool:
    conditions = {each.type: each.status for each in pod.status.conditions or ()}
    return bool(pod.status.pod_ip) and conditions.get("Ready") == "True" and not pod.metadata.deletion_timestamp


def from_kubernetes(
    selector: str,
    key: Location,
    *,
    workers: int | None = None,
    port: int = 7000,
    namespace: str | None = None,
    account_dir: Location = ACCOUNT_DIR,
    job: str = "worker",
    timeout: float = 300.0,
    silence_timeout: float = messages.SILENCE_SECONDS,
) -> Cluster:
    """Connect to the ready pods that have these labels, such as `"app=plait-worker"`, in the order of their names.

    With `workers`, it waits for that many. The namespace is this pod's own unless one is given.
    """
    return Cluster(Pods(selector, workers, port, namespace, account_dir, job), Key(key), timeout, silence_timeout)
