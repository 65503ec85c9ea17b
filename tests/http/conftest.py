import pytest

import amserve
from tests.http.raw_client import RawClient
from tests.support.server import Server


@pytest.fixture(scope="package")
def http_server():
    with Server(None, "--http-allowed-host", ".example.test") as server:
        yield server
    assert not [line for line in server.log if "Traceback" in line]


@pytest.fixture
def grpc_db(http_server):
    """The same server through gRPC, with only the channel "c", which has three entries."""
    with amserve.connect(http_server.address) as db:
        for name in db.channels():
            db.drop(name)
        keys = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
        db.create("c", kind="sparse", key_dim=3).store(keys, ids=["x", "y", "z"])
        yield db


@pytest.fixture
def client(http_server, grpc_db):
    with RawClient(http_server.http_address) as raw_client:
        yield raw_client
