import pytest
from hypothesis import HealthCheck, settings

import amserve
from tests.support.blocking_adapter import BlockingAdapter
from tests.support.server import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server for the whole session. The fixtures `db` and `remote` drop its channels."""
    with Server(tmp_path_factory.mktemp("server")) as shared_server:
        yield shared_server
    assert not [line for line in shared_server.log if "Traceback" in line]


def drop_all_channels(database):
    for alias in database.list_aliases():
        database.drop_alias(alias)
    for name in database.channels():
        database.drop(name)
    return database


@pytest.fixture(params=["embedded", "sync", "async", "http", "http-async"])
def db(request, tmp_path):
    """An empty durable database: embedded, or through each client of each transport."""
    if request.param == "embedded":
        database = amserve.open(tmp_path / "data")
    else:
        connect = BlockingAdapter.connect if "async" in request.param else amserve.connect
        server = request.getfixturevalue("server")
        database = connect(server.http_address if "http" in request.param else server.address)
    with database:
        yield drop_all_channels(database)


@pytest.fixture
def remote(server):
    """The shared server with no channels, through the sync client."""
    with amserve.connect(server.address) as database:
        yield drop_all_channels(database)
