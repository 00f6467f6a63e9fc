"""A real API server, in a namespace that has only loopback. With no kubelet, the test starts the pods' workers."""

import http.client
import json
import logging
import shutil
import ssl
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
import yaml
from cluster.isolation import isolated
from cluster.workers import Worker, eventually

import plait as pt
from plait import errors

MANIFEST = Path(__file__).parents[2] / "examples" / "kubernetes.yaml"
CERTIFICATE = "req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1,IP:::1"
SERVER = """
    --etcd-servers=http://127.0.0.1:2379 --bind-address=:: --secure-port=6443 --advertise-address=127.0.0.1
    --endpoint-reconciler-type=none --service-cluster-ip-range=10.77.0.0/24 --authorization-mode=RBAC
    --tls-cert-file=ca.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv
    --service-account-key-file=api.key --service-account-signing-key-file=api.key --service-account-issuer=test
    --disable-admission-plugins=ServiceAccount
"""


def api(method, path, body=None):
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    context = ssl.create_default_context(cafile="ca.crt")
    with closing(http.client.HTTPSConnection("127.0.0.1", 6443, context=context, timeout=30)) as connection:
        connection.request(
            method, path, body and json.dumps(body), {"Authorization": "Bearer admin", "Content-Type": kind}
        )
        response = connection.getresponse()
        text = response.read()
    assert response.status < 300, text
    return json.loads(text)


def is_up():
    with suppress(OSError, AssertionError):
        return api("GET", "/api/v1/namespaces/default")


def create(thing):
    group = "api" if thing["apiVersion"] == "v1" else "apis"
    path = f"/{group}/{thing['apiVersion']}/namespaces/default/{thing['kind'].lower()}s?fieldValidation=Strict"
    api("POST", path, thing)


def set_status(name, host, is_ready=True):
    status = {"podIP": host, "podIPs": [{"ip": host}], "conditions": [{"type": "Ready", "status": str(is_ready)}]}
    api("PATCH", f"/api/v1/namespaces/default/pods/{name}/status", {"status": status})


@pytest.mark.skipif(not shutil.which("kube-apiserver"), reason="it needs kube-apiserver and etcd on PATH")
@isolated
def test_the_manifest_is_valid_and_its_account_finds_the_ready_pods(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["openssl", *CERTIFICATE.split(), "-keyout", "api.key", "-out", "ca.crt"], check=True)
    Path("tokens.csv").write_text("admin,admin,1,system:masters\nnobody,nobody,2\n")
    Path("namespace").write_text("default")
    pt.cluster.keygen("cluster.pem")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    caplog.set_level(logging.DEBUG)

    def find(selector="app=plait-worker", **options):
        return pt.cluster.from_kubernetes(selector, key="cluster.pem", account_dir=tmp_path, **options)

    with ExitStack() as stack:
        for command in (["etcd", "--log-level=error"], ["kube-apiserver", *SERVER.split()]):
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        eventually(is_up)
        things = list(yaml.safe_load_all(MANIFEST.read_text()))
        for thing in things:
            create(thing)

        def rotate():
            path = "/api/v1/namespaces/default/serviceaccounts/plait-client/token"
            Path("token").write_text(token := api("POST", path, {"spec": {}})["status"]["token"])
            return token

        token, template = rotate(), things[1]["spec"]["template"]
        hosts = {"plait-worker-10": "127.0.0.10", "plait-worker-2": "127.0.0.2", "plait-worker-3": "127.0.0.3"}
        for name, host in hosts.items():
            create(template | {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": name}})
            set_status(name, host, is_ready=name != "plait-worker-3")
        ten, two = (stack.enter_context(Worker(f"127.0.0.{n}:7000", "cluster.pem")) for n in (10, 2))

        with find(workers=2, timeout=60) as cluster:
            assert cluster.pids == [two.process.pid, ten.process.pid]
            kept = pt.asarray(1, device=cluster.cpus[0])
            ten.process.kill()
            moved = stack.enter_context(Worker("127.0.0.11:7000", "cluster.pem"))
            set_status("plait-worker-10", "127.0.0.11")
            for refused in ("expired", "nobody"):
                Path("token").write_text(refused)
                with pytest.raises(errors.Unauthenticated, match="token"):
                    cluster.recover()
            rotate()
            assert cluster.recover().pids == [two.process.pid, moved.process.pid]
            assert (kept.to_device(cluster.cpus[1]) + 1).item() == 2

        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
        with find() as cluster:
            assert len(cluster.cpus) == 2
        for options in ({"selector": "app=other"}, {"workers": 3}):
            with pytest.raises(errors.NotFound, match="ready pods"):
                find(timeout=0.3, **options)
        with pytest.raises(errors.InvalidArgument, match="selector"):
            find("app in (")
        Path("ca.crt").write_text("".join(Path("cluster.pem").read_text().partition("-----BEGIN CERT")[1:]))
        with pytest.raises(errors.InvalidArgument, match=r"ca\.crt does not vouch"):
            find()
    assert caplog.text and token not in caplog.text
