"""Named API keys: every role against every call, on both transports."""

import hashlib
import json
import signal

import numpy as np
import pytest

import amserve
from amserve.api.messages import SetAliasRequest, StatsRequest
from amserve.server.config import ServerConfig
from amserve.server.keys import ApiKeys
from amserve.transport.connect_protocol import METHODS
from tests.support.server import Server
from tests.support.waiting import wait_until

GRANTS = {
    "root": 'role = "admin"',
    "admin": 'role = "admin"\nchannels = ["a-*"]',
    "write": 'role = "write"\nchannels = ["a-*"]',
    "read": 'role = "read"\nchannels = ["a-*"]',
    "tenant": 'role = "write"\nchannels = ["a-*"]\nscopes = ["acme"]',
    "other": 'role = "admin"\nchannels = ["b-*"]',
}
ADMINS = {"root", "admin"}
CHANNEL_WRITERS = ADMINS | {"write"}
WRITERS = CHANNEL_WRITERS | {"tenant"}
READERS = WRITERS | {"read"}
CUE = [1.0, 0.0]


def format_key(name, grants):
    digest = hashlib.sha256(f"secret-{name}".encode()).hexdigest()
    return f'[[keys]]\nname = "{name}"\nsha256 = "{digest}"\n{grants}\n'


def write_keys(path, grants=GRANTS):
    path.write_text("".join(format_key(*item) for item in grants.items()))


@pytest.fixture(scope="module")
def keyed_server(tmp_path_factory):
    write_keys(path := tmp_path_factory.mktemp("keys") / "keys.toml")
    with Server(None, "--keys-file", path) as server:
        server.keys_path = path
        yield server


@pytest.fixture(params=["address", "http_address"])
def connect(request, keyed_server):
    """Connects with a named key to a server that has the channels of two teams."""
    databases = []

    def connect_as(name):
        address = getattr(keyed_server, request.param)
        databases.append(amserve.connect(address, api_key=f"secret-{name}"))
        return databases[-1]

    root = connect_as("root")
    for alias in root.list_aliases():
        root.drop_alias(alias)
    for name in root.channels():
        root.drop(name)
    for name in ("a-cache", "b-cache"):
        channel = root.create(name, "sparse", key_dim=2)
        channel.store(CUE, labels="own", ids="x", scope="acme")
        channel.store([CUE, [0, 1]], labels=["foreign"] * 2, scope="globex")
    root.set_alias("live", "a-cache")
    root.set_alias("a-disguised", "b-cache")
    yield connect_as
    for database in databases:
        database.close()


def list_calls(db, directory):
    """Return the verb of each call, the keys that may make it, and the call."""
    channel, acme = amserve.Channel(db._backend, "a-cache"), {"scope": "acme"}
    snapshot, cues = directory / "snapshot", np.tile(CUE, (30, 1))
    return [
        ("recall", READERS, lambda: channel.recall(CUE, **acme)),
        ("recall", READERS - {"tenant"}, lambda: channel.recall(CUE)),
        ("recall", READERS - {"tenant"}, lambda: channel.recall(CUE, scope="globex")),
        ("stream", READERS - {"tenant"}, lambda: channel.recall(np.tile(CUE, (5000, 1)))),
        ("get", READERS, lambda: channel.get("x", **acme)),
        ("scan", READERS, lambda: list(channel.scan(**acme))),
        ("scan", READERS - {"tenant"}, lambda: list(channel.scan(all_scopes=True))),
        ("count", READERS, lambda: channel.count(**acme)),
        ("count", READERS - {"tenant"}, lambda: channel.count(all_scopes=True)),
        ("info", READERS, channel.info),
        ("info", READERS - {"tenant"}, lambda: channel.info(scope="globex")),
        ("stats", READERS - {"tenant"}, lambda: db._backend.execute(StatsRequest("a-cache"))),
        ("list_scopes", READERS, channel.list_scopes),
        ("channels", set(GRANTS), db.channels),
        ("snapshot", READERS - {"tenant"}, lambda: channel.snapshot(directory / "copy")),
        ("snapshot", CHANNEL_WRITERS, lambda: channel.snapshot(directory / "copy", True)),
        ("store", WRITERS, lambda: channel.store(CUE, **acme)),
        ("store", CHANNEL_WRITERS, lambda: channel.store(CUE, scope="globex")),
        ("train", CHANNEL_WRITERS, lambda: channel.train(CUE, labels="x")),
        ("update", WRITERS, lambda: channel.update("x", labels="y", **acme)),
        ("delete", WRITERS, lambda: channel.delete("y", **acme)),
        ("delete", CHANNEL_WRITERS, lambda: channel.delete(where={"a": 1}, all_scopes=True)),
        ("configure", WRITERS, lambda: channel.configure(min_score=0.5, **acme)),
        ("configure", CHANNEL_WRITERS, lambda: channel.configure(max_entries=99, **acme)),
        ("configure", CHANNEL_WRITERS, lambda: channel.configure(min_score=0.5)),
        ("calibrate", WRITERS, lambda: channel.calibrate(cues, ids=["x"] * 30, **acme)),
        ("rename_label", CHANNEL_WRITERS, lambda: channel.rename_label("own", "renamed")),
        ("drop_label", CHANNEL_WRITERS, lambda: channel.drop_label("foreign")),
        ("drop_scope", WRITERS, lambda: channel.drop_scope("acme")),
        ("drop_scope", CHANNEL_WRITERS, lambda: channel.drop_scope("globex")),
        ("checkpoint", WRITERS, channel.checkpoint),
        ("create", CHANNEL_WRITERS, lambda: db.create("a-new", "sparse", key_dim=2)),
        ("restore", CHANNEL_WRITERS, lambda: db.restore("a-copy", snapshot)),
        ("drop", CHANNEL_WRITERS, lambda: db.drop("a-new")),
        ("set_alias", ADMINS, lambda: db.set_alias("a-alias", "a-cache")),
        ("drop_alias", ADMINS, lambda: db.drop_alias("a-alias")),
        ("channels", ADMINS | {"other"}, lambda: db.backup(directory / "backup")),
    ]


@pytest.mark.parametrize("name", GRANTS)
def test_each_key_makes_exactly_the_calls_that_it_is_granted(connect, name, tmp_path):
    connect("root")["a-cache"].snapshot(tmp_path / "snapshot")
    calls = list_calls(connect(name), tmp_path)
    assert {verb for verb, _, _ in calls} >= METHODS.keys()
    for index, (verb, allowed_names, call) in enumerate(calls):
        is_denied = False
        try:
            call()
        except amserve.PermissionDenied:
            is_denied = True
        except amserve.InvalidArgument, amserve.NotFound:  # raised only after authorization
            pass
        assert is_denied != (name in allowed_names), (index, verb)


def test_a_key_sees_nothing_outside_its_grants(connect, tmp_path):
    db = connect("admin")
    assert (db.channels(), db.list_aliases()) == (["a-cache"], {"live": "a-cache"})
    assert db["live"].count(scope="globex") == 2
    assert db.backup(tmp_path) == ["a-cache"]
    assert "b-cache" not in (tmp_path / "manifest.json").read_text()
    messages = set()
    for name in ("b-cache", "b-missing", "a-disguised"):
        for call in (db.__getitem__, db.drop, db.drop_alias):
            with pytest.raises(amserve.PermissionDenied) as caught:
                call(name)
            messages.add(str(caught.value).replace(name, "NAME"))
    assert len(messages) == 1
    for alias, name in [("a-x", "b-cache"), ("b-x", "a-cache"), ("a-disguised", "a-cache")]:
        with pytest.raises(amserve.PermissionDenied):
            db._backend.execute(SetAliasRequest(alias, name))

    channel = connect("tenant")["live"]
    assert (channel.list_scopes(), channel.info()["entries"]) == ({"acme": 1}, 1)
    connect("root")["live"].configure(min_score=0.25, scope="acme")
    assert channel.info()["min_score"] == 0.25


def is_allowed(call):
    try:
        call()
    except amserve.Unauthenticated, amserve.PermissionDenied:
        return False
    return True


def test_a_reload_applies_to_open_connections(connect, keyed_server):
    channel, path = connect("write")["a-cache"], keyed_server.keys_path
    try:
        write_keys(path, {name: GRANTS[name] for name in ("root", "read")})
        wait_until(lambda: not is_allowed(lambda: channel.recall(CUE)))
        path.write_text(format_key("write", 'role = "owner"'))
        keyed_server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: any("keeping the previous" in line for line in keyed_server.log))
        assert is_allowed(lambda: connect("read")) and not is_allowed(channel.count)
    finally:
        write_keys(path)
        keyed_server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: is_allowed(channel.count))


def test_the_audit_log_names_keys_and_never_shows_them(connect, keyed_server):
    connect("write").drop("a-cache")
    assert not is_allowed(lambda: connect("read").drop("a-audited"))
    assert not is_allowed(lambda: connect("unknown"))

    def has_event(**fields):
        events = [json.loads(line) for line in keyed_server.log if line.startswith("{")]
        return any((fields | {"event": "audit"}).items() <= event.items() for event in events)

    wait_until(lambda: has_event(key=None, status="UNAUTHENTICATED"))
    assert has_event(key="write", call="drop", channel="a-cache", status="OK")
    assert has_event(key="read", call="drop", channel="a-audited", status="PERMISSION_DENIED")
    assert "secret-" not in "".join(keyed_server.log)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[keys]\n", "line 1"),
        pytest.param("keys = " + "[" * 5000, "recursion|nested", id="nested"),
        (format_key("a", 'role = "read"\nscope = ["x"]'), "unknown field `scope`"),
        (format_key("a", 'role = "read"\nchannels = "a-*"'), "channels"),
        (format_key("a", 'role = "read"\nscopes = []'), "scopes"),
        (format_key("a", 'role = "read"') * 2, "are the same"),
        ('[[keys]]\nname = "a"\nsha256 = "my-plain-key"\nrole = "read"', "sha256"),
    ],
)
def test_an_invalid_file_is_rejected_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "keys.toml").write_text(text)
    with pytest.raises(amserve.InvalidArgument, match=cause) as caught:
        ApiKeys(ServerConfig(keys_file=path))
    assert "my-plain-key" not in str(caught.value)


def test_an_empty_file_admits_nobody(tmp_path):
    (path := tmp_path / "keys.toml").touch()
    with pytest.raises(amserve.Unauthenticated):
        ApiKeys(ServerConfig(keys_file=path)).authenticate([])


def test_a_file_that_cannot_be_read_is_reported(keyed_server):
    def count_errors():
        return sum("No such file" in line for line in keyed_server.log)

    keyed_server.keys_path.unlink()
    try:
        wait_until(lambda: count_errors() == 1)
    finally:
        reload_count = sum("reloaded the API keys" in line for line in keyed_server.log)
        write_keys(keyed_server.keys_path)
    wait_until(lambda: sum("reloaded the" in line for line in keyed_server.log) > reload_count)


def test_a_key_restores_its_own_backup(connect, tmp_path):
    db = connect("admin")
    db.backup(tmp_path)
    db["live"].drop_scope("acme")
    db.restore_backup(tmp_path, replace=True)
    assert db["live"].count(scope="acme") == 1
