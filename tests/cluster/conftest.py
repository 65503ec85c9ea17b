import pytest

from tests.support.cluster import NATS_SERVER_PATH, Cluster


@pytest.fixture(autouse=True, scope="session")
def require_nats():
    if NATS_SERVER_PATH is None:
        pytest.skip("needs nats-server, from Debian or conda-forge")


@pytest.fixture(scope="module")
def cluster(require_nats, tmp_path_factory):
    """Three NATS nodes, and two shards of two replicas."""
    with Cluster(tmp_path_factory.mktemp("nats"), flags=["--max-staleness", 3]) as running:
        yield running
    assert not [line for replica in running.replicas for line in replica.log if "Traceback" in line]
