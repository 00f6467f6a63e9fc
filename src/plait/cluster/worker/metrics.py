"""`/metrics`, in Prometheus's text format or as OpenMetrics."""

import os
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from plait.base.errors import InvalidArgument
from plait.cluster.keys import Key, needing
from plait.cluster.net import messages, transport
from plait.cluster.net.transport import Address

with needing("cluster"):
    from prometheus_client import CollectorRegistry, Counter, Histogram
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
    from prometheus_client.exposition import choose_encoder

if TYPE_CHECKING:
    from plait.cluster.worker.server import Worker

_BUCKETS = [float(f"{digit}e{power}") for power in range(-5, 3) for digit in (1, 3)]
_MAX_SCRAPES = 16


class Meter:
    def __init__(self, worker: "Worker") -> None:
        self._worker, self.registry = worker, CollectorRegistry()
        self._ops = Counter("plait_ops", "Ops and function calls served.", registry=self.registry)
        self._errors = Counter("plait_errors", "Requests that failed, by error.", ["kind"], registry=self.registry)
        self._seconds = Histogram("plait_op_seconds", "Time for one op.", buckets=_BUCKETS, registry=self.registry)
        self.registry.register(self)

    def ran(self, seconds: float) -> None:
        self._ops.inc()
        self._seconds.observe(seconds)

    def failed(self, kind: str) -> None:
        self._errors.labels(kind).inc()

    def collect(self) -> list[Any]:
        usage = self._worker.usage()
        return [
            GaugeMetricFamily("plait_clients", "Open sessions.", usage.clients),
            GaugeMetricFamily("plait_live_tensors", "Tensors that clients hold.", usage.tensors),
            GaugeMetricFamily("plait_live_bytes", "Their size.", usage.live_bytes),
            CounterMetricFamily("plait_received_bytes", "Bytes received, collectives aside.", usage.received_bytes),
            CounterMetricFamily("plait_sent_bytes", "Bytes sent, collectives aside.", usage.sent_bytes),
        ]


def required_key(key: Key | None) -> Key | None:
    """The key whose tokens a scraper needs, or None if PLAIT_METRICS_AUTH says that it needs none."""
    mode = os.environ.get("PLAIT_METRICS_AUTH", "jwt")
    if mode not in ("jwt", "public"):
        raise InvalidArgument(f"PLAIT_METRICS_AUTH must be 'jwt' or 'public', not {mode!r}")
    if mode == "public":
        return None
    if key is None:
        raise InvalidArgument("metrics need the cluster's key to check tokens, or PLAIT_METRICS_AUTH=public")
    key.accepts("")  # fails now, and not at the first scrape, if a library is missing
    return key


class Server(ThreadingHTTPServer):
    def __init__(self, address: Address, meter: Meter, key: Key | None) -> None:
        super().__init__((address.host, 0), _Scrape, bind_and_activate=False)
        self.socket.close()
        self.socket = transport.listen(address)  # the base class would also look up the host's name
        self.address, self.meter, self.key = transport.address_of(self.socket), meter, key
        self._scrapes = threading.Semaphore(_MAX_SCRAPES)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._scrapes.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:
            pass  # the scraper has gone
        finally:
            self._scrapes.release()


class _Scrape(BaseHTTPRequestHandler):
    server: Server
    timeout = messages.CONNECT_SECONDS

    def do_GET(self) -> None:
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        if self.path.partition("?")[0] != "/metrics":
            self._answer(HTTPStatus.NOT_FOUND, {})
        elif self.server.key and not (scheme.lower() == "bearer" and self.server.key.accepts(token.strip())):
            self._answer(HTTPStatus.UNAUTHORIZED, {"WWW-Authenticate": "Bearer"})
        else:
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            self._answer(HTTPStatus.OK, {"Content-Type": kind}, encode(self.server.meter.registry))

    def _answer(self, status: HTTPStatus, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
