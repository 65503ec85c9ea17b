import pytest

import amserve
from tests.support.blocking_adapter import BlockingAdapter
from tests.support.server import Server


@pytest.fixture(params=[amserve.connect, BlockingAdapter.connect], ids=["sync", "async"])
def connect(request):
    return request.param


@pytest.fixture(scope="package")
def private_server():
    """An in-memory server with the API key "client-secret", which tests may suspend."""
    with Server(env={"AMSERVE_API_KEY": "client-secret"}) as server:
        yield server
    assert not [line for line in server.log if "Traceback" in line]
