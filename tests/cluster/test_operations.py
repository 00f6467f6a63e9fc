"""Keys, commands, metrics and logs."""

import http.client
import json
import os
import signal
import time
from contextlib import closing

import jwt
import pytest
from cluster.workers import PATIENCE, Worker, after, eventually, spin
from prometheus_client import parser
from prometheus_client.openmetrics import parser as openmetrics

import plait as pt
from plait.cli import main
from plait.cluster.keys import Key


def scrape(worker, path="/metrics", **headers):
    address = eventually(lambda: worker.events("metrics"))[0]["address"]
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.getheader("Content-Type"), response.read().decode()


def samples(families):
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


@pytest.fixture
def plait(capsys):
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


def test_a_key_is_owner_only_and_never_replaces_a_file(plait, tmp_path):
    path = tmp_path / "k.pem"
    assert plait("keygen", path)[0] == 0
    made = path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600
    assert (plait("keygen", path)[0], path.read_bytes()) == (1, made)
    path.chmod(0o644)
    with pytest.raises(pt.errors.FailedPrecondition, match="chmod 600"):
        Key(path)
    path.chmod(0o600)
    path.write_bytes(made[:-100])
    with pytest.raises(pt.errors.InvalidArgument, match=r"k\.pem"):
        Key(path)
    with pytest.raises(pt.errors.NotFound, match="keygen"):
        Key(tmp_path / "none.pem")


def test_a_key_in_no_folder_is_named(key):
    for use, path in [(pt.cluster.keygen, key.parent / "none" / "k.pem"), (Key, key / "k.pem")]:
        with pytest.raises(pt.errors.NotFound, match=r"k\.pem"):
            use(path)
        with pytest.raises(pt.errors.InvalidArgument, match="path of a file"):
            use(7)


def test_a_worker_that_cannot_be_safe_does_not_start(plait, served, key, tmp_path, monkeypatch):
    (taken := tmp_path / "file").write_text("mine")
    for arguments, reason in [
        (["--listen", "127.0.0.1:0"], "needs the cluster's key"),
        (["--listen", "7000", "--key", key], "not an address"),
        (["--listen", served.address, "--key", key], "cannot listen"),
        (["--listen", f"unix:{taken}"], "cannot listen"),
        (["--listen", f"unix:{tmp_path}/w", "--metrics-port", 0], "metrics need the cluster's key"),
    ]:
        status, _, complaint = plait("worker", *arguments)
        assert status == 1 and reason in complaint
    monkeypatch.setenv("PLAIT_METRICS_AUTH", "off")
    assert "'jwt' or 'public'" in plait("worker", "--listen", "127.0.0.1:0", "--key", key, "--metrics-port", 0)[2]
    assert (list(tmp_path.iterdir()), taken.read_text()) == ([taken], "mine")


def test_devices_shows_each_workers_state(plait, served, key, tmp_path):
    assert json.loads(plait("devices", "--json")[1])["devices"][0] == "/job:localhost/replica:0/task:0/device:CPU:0"
    status, shown, _ = plait("devices", served.address, "--key", key)
    assert status == 0 and f"{served.address}  ready  CPU:0" in shown
    status, shown, complaint = plait("devices", served.address, f"unix:{tmp_path}/none", "--key", key, "--json")
    found = json.loads(shown)["workers"]
    assert [(each["state"], each.get("pid")) for each in found] == [
        ("ready", served.process.pid),
        ("Unavailable", None),
    ]
    assert status == 1 and "1 of 2" in complaint


def test_metrics_count_ops_errors_bytes_and_time(plait, served, key):
    bearer = f"Bearer {plait('token', '--key', key)[1].strip()}"
    before = samples(parser.text_string_to_metric_families(scrape(served, Authorization=bearer)[2]))
    with pt.cluster.connect({"w": [served.address]}, key) as cluster:
        x = pt.ones(1 << 20, device=cluster.cpus[0])
        with pytest.raises(IndexError):
            pt.take(x, pt.asarray([1 << 20])).numpy()
        _, kind, text = scrape(served, Authorization=bearer, Accept="application/openmetrics-text; version=1.0.0")
    now = samples(openmetrics.text_string_to_metric_families(text))
    grown = {name: value - before.get(name, 0) for name, value in now.items()}
    assert kind.startswith("application/openmetrics-text")
    assert grown["plait_ops_total",] == grown["plait_op_seconds_bucket", "+Inf"] == 2
    assert grown["plait_errors_total", "OutOfRange"] == 1
    assert grown["plait_op_seconds_sum",] > 0 and 4 << 20 <= now["plait_live_bytes",] < 5 << 20


def test_metrics_need_an_unexpired_token_of_this_cluster(served, key, tmp_path):
    pt.cluster.keygen(tmp_path / "other.pem")
    private, audience = Key(key)._signer
    claims = {"aud": audience, "exp": time.time() + 600}
    for token in (
        "",
        "é.é.é",
        Key(tmp_path / "other.pem").token(600),
        jwt.encode(claims | {"exp": time.time() - 1}, private, "ES256"),
        jwt.encode(claims | {"aud": "another"}, private, "ES256"),
        jwt.encode({"aud": audience}, private, "ES256"),
        jwt.encode(claims, None, "none"),
    ):
        assert scrape(served, Authorization=f"Bearer {token}")[::2] == (401, "")
    assert (scrape(served)[0], scrape(served, "/")[0]) == (401, 404)
    assert scrape(served, Authorization=f"Bearer {jwt.encode(claims, private, 'ES256')}")[0] == 200


def test_public_metrics_and_a_clean_stop_in_the_middle_of_a_loop(tmp_path):
    public = os.environ | {"PLAIT_METRICS_AUTH": "public"}
    with Worker(f"unix:{tmp_path}/w", None, "--metrics-port", 0, env=public) as worker:
        with pt.cluster.connect({"w": [worker.address]}) as cluster:
            assert "plait_clients 1.0" in scrape(worker)[2]
            x = pt.ones(1, device=cluster.cpus[0])
            spin(-x).numpy()
            with pytest.raises(pt.errors.Unavailable), after(0.1, worker.process.send_signal, signal.SIGTERM):
                spin(x).numpy()
        assert worker.process.wait(PATIENCE) == 0
    assert [json.loads(line)["event"] for line in worker.log] == ["metrics", "ready", "joined", "left", "stopped"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"KUBERNETES_SERVICE_HOST": None}, pt.errors.FailedPrecondition, "KUBERNETES_SERVICE_HOST"),
        ({"KUBERNETES_SERVICE_PORT": ""}, pt.errors.FailedPrecondition, "KUBERNETES_SERVICE_PORT"),
        ({"KUBERNETES_SERVICE_PORT": "https"}, pt.errors.InvalidArgument, "KUBERNETES_SERVICE_PORT"),
        *[({name: None}, pt.errors.FailedPrecondition, name) for name in ("token", "ca.crt", "namespace")],
        ({"token": "\n"}, pt.errors.FailedPrecondition, "token is empty"),
        ({"token": "secret\nsecret"}, pt.errors.FailedPrecondition, "not a token"),
        *[({"ca.crt": text}, pt.errors.InvalidArgument, "ca.crt") for text in ("", "junk", "jünk")],
        *[({name: "7"}, pt.errors.InvalidArgument, name) for name in ("port", "workers")],
        ({"selector": {"app": "x"}}, pt.errors.InvalidArgument, "selector"),
    ],
)
def test_a_pod_that_is_set_up_wrongly_is_told_what_is_wrong(key, tmp_path, monkeypatch, change, error, named):
    files = {"token": "secret", "ca.crt": "".join(key.read_text().partition("-----BEGIN CERT")[1:]), "namespace": "n"}
    variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "1"}
    options = {"selector": "app=x", "port": 7000, "workers": 1}
    for name, usual in files.items():
        if (text := change.get(name, usual)) is not None:
            (tmp_path / name).write_text(text)
    for name, usual in variables.items():
        monkeypatch.setenv(name, change.get(name, usual) or "")
    options = {name: change.get(name, usual) for name, usual in options.items()}
    with pytest.raises(error, match=named) as raised:
        pt.cluster.from_kubernetes(**options, key=key, account_dir=tmp_path, timeout=0)
    assert "secret" not in str(raised.value)
