import pytest
from cluster.workers import Worker

import plait as pt


@pytest.fixture(scope="session")
def key(tmp_path_factory):
    pt.cluster.keygen(path := tmp_path_factory.mktemp("keys") / "cluster.pem")
    return path


@pytest.fixture(scope="session")
def served(key):
    """A `plait worker` on TLS, which no test may end."""
    with Worker("127.0.0.1:0", key, "--metrics-port", 0) as worker:
        yield worker


@pytest.fixture(scope="session")
def trio():
    """The addresses of three local workers, which no test may end."""
    with pt.Context().active():
        cluster = pt.cluster.local(workers=3)
    with cluster:
        yield cluster.spec


@pytest.fixture
def cluster(trio):
    with pt.cluster.connect(trio) as cluster:
        yield cluster


@pytest.fixture
def remote(cluster):
    return cluster.cpus[0]


@pytest.fixture
def other(trio):
    """A second client of the same workers."""
    with pt.cluster.connect({"other": trio["worker"]}) as cluster:
        yield cluster
