"""API keys, TLS, and the addresses that a server may listen on."""

import urllib.request
from contextlib import suppress

import grpc
import pytest
import trustme
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import amserve
from amserve import TLS, InvalidArgument, PermissionDenied, Unauthenticated, Unavailable
from amserve.api import messages
from amserve.server import access
from amserve.server.config import ServerConfig
from amserve.server.keys import ApiKeys
from amserve.server.tls import load_certificates
from amserve.transport import connect_protocol
from amserve.transport.codecs import REQUEST_CODECS
from amserve.v1 import amserve_pb2 as pb
from tests.support.connections import open_grpc_channel
from tests.support.kinds import CASES, KEY_DIM
from tests.support.server import Server
from tests.support.vectors import generate_unit_rows

WRITE_KEY, SECOND_KEY, READ_KEY, WRONG_KEY = (
    "writer-secret",
    "second-secret",
    "reader-secret",
    "writer-secreT",
)
METHODS = [
    method for service in pb.DESCRIPTOR.services_by_name.values() for method in service.methods
]
TOTAL = CASES["total"]
KEYS = generate_unit_rows(2, KEY_DIM)


@pytest.fixture(scope="module")
def auth_server():
    env = {"AMSERVE_API_KEY": f"{WRITE_KEY} {SECOND_KEY}", "AMSERVE_READ_ONLY_KEY": READ_KEY}
    with Server(env=env) as server:
        with amserve.connect(server.address, api_key=WRITE_KEY) as db:
            TOTAL.create(db).store(KEYS, **TOTAL.build_store_targets(2), ids=["a", "b"])
        yield server
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{server.metrics_address}/metrics") as response:
            assert b"secre" not in response.read()
    assert "secre" not in "".join(server.log)


@pytest.fixture(scope="module")
def pem_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    for name in ("trusted", "other"):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(directory / f"{name}.ca")
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(directory / f"{name}.cert")
        issued.private_key_pem.write_to_path(directory / f"{name}.key")
    return directory


def get_status_code(channel, method, header):
    """Return the status code of `method`. Any RPC type can be called as a one-message stream."""
    request = GetMessageClass(method.input_type)().SerializeToString()
    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    replies = call(iter([request]), metadata=[("authorization", header)] if header else [])
    try:
        list(replies)
    except grpc.RpcError as error:
        assert "secre" not in error.details()
    return replies.code()


@pytest.mark.parametrize(
    "header",
    [
        None,
        "Bearer",
        WRITE_KEY,
        f"Basic {WRITE_KEY}",
        f"Bearer {WRONG_KEY}",
        f"Bearer {WRITE_KEY[:-1]}",
    ],
)
def test_every_method_requires_valid_api_key(auth_server, header):
    with open_grpc_channel(auth_server.address) as channel:
        codes = {get_status_code(channel, method, header) for method in METHODS}
    assert codes == {grpc.StatusCode.UNAUTHENTICATED}


def test_read_only_key_is_denied_exactly_the_mutating_methods(auth_server):
    with open_grpc_channel(auth_server.address) as channel:
        codes = {
            verb: get_status_code(channel, method, f"bearer {READ_KEY}")
            for verb, method in connect_protocol.METHODS.items()
        }
    denied = {verb for verb, code in codes.items() if code == grpc.StatusCode.PERMISSION_DENIED}
    mutating = {
        verb
        for verb, codec in REQUEST_CODECS.items()
        if issubclass(codec.struct, messages.MutationRequest)
    }
    assert denied == mutating | {"checkpoint"}
    assert grpc.StatusCode.UNAUTHENTICATED not in codes.values()


def test_read_only_client_can_read_but_not_write(auth_server, tmp_path):
    with amserve.connect(auth_server.address, api_key=READ_KEY) as db:
        channel, position = db["c"], db["c"].info()["position"]
        channel.snapshot(tmp_path / "snapshot")
        large_batch = generate_unit_rows(5000, KEY_DIM)
        for mutate in (
            lambda: channel.store(KEYS, **TOTAL.build_store_targets(2)),
            lambda: channel.train(large_batch, **TOTAL.build_train_targets(large_batch)),
            lambda: channel.delete("a"),
            channel.checkpoint,
            lambda: TOTAL.create(db, "d"),
            lambda: db.restore("c", tmp_path / "snapshot", replace=True),
            lambda: db.drop("c"),
        ):
            with pytest.raises(PermissionDenied):
                mutate()
        assert channel.recall(KEYS).ids == ["a", "b"] and channel.info()["position"] == position


def test_connect_accepts_any_configured_key_and_rejects_others(auth_server):
    with amserve.connect(auth_server.address, api_key=SECOND_KEY) as db:
        assert db["c"].delete("absent") == 0
    for key in (None, WRONG_KEY):
        with pytest.raises(Unauthenticated):
            amserve.connect(auth_server.address, api_key=key)


def test_health_check_needs_no_api_key(auth_server):
    with open_grpc_channel(auth_server.address) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    "keys",
    [
        {"api_key": ("short",)},
        {"read_only_key": ("",)},
        {"api_key": ("kéy" * 4,)},
        {"api_key": (WRITE_KEY,), "read_only_key": (WRITE_KEY,)},
    ],
)
def test_invalid_api_key_config_is_rejected(keys):
    with pytest.raises(InvalidArgument, match="key"):
        ApiKeys(ServerConfig(**keys))
    assert "secre" not in repr(ServerConfig(**keys))


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "0", "192.0.2.1"])
def test_non_loopback_address_requires_auth_or_flag(host, pem_dir):
    """Tests the configuration check only; no socket is bound."""
    listen = f"{host}:50051"
    for no_auth in ({}, {"tls_cert": pem_dir / "trusted.cert", "tls_key": pem_dir / "trusted.key"}):
        with pytest.raises(InvalidArgument, match="beyond loopback"):
            access.resolve_listen_addresses(ServerConfig(listen=listen, **no_auth))
    for auth in ({"api_key": (WRITE_KEY,)}, {"tls_client_ca": pem_dir}, {"allow_anonymous": True}):
        assert access.resolve_listen_addresses(ServerConfig(listen=listen, **auth))


def test_default_addresses_are_loopback():
    assert [ip for _, ip in access.resolve_listen_addresses(ServerConfig())] == ["127.0.0.1"]
    assert ServerConfig().metrics.startswith("127.0.0.1:")


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_accepts_only_trusted_peers(pem_dir, mutual):
    flags = ["--tls-cert", pem_dir / "trusted.cert", "--tls-key", pem_dir / "trusted.key"]
    flags += ["--tls-client-ca", pem_dir / "trusted.ca"] * mutual
    anonymous = TLS(pem_dir / "trusted.ca")
    trusted, untrusted = (
        TLS(pem_dir / "trusted.ca", pem_dir / f"{name}.cert", pem_dir / f"{name}.key")
        for name in ("trusted", "other")
    )
    with Server(None, *flags) as server:
        with amserve.connect(server.address, tls=trusted if mutual else anonymous) as db:
            TOTAL.create(db).snapshot(pem_dir / "snapshot")
            assert db.restore("d", pem_dir / "snapshot").count() == 0
        for tls in [False, True, TLS(pem_dir / "other.ca"), *[anonymous, untrusted] * mutual]:
            with pytest.raises(Unavailable):
                amserve.connect(server.address, tls=tls, retry_for=0)


@pytest.mark.parametrize(
    "files",
    [
        {"tls_client_ca": "trusted.ca"},
        {"tls_cert": "trusted.cert"},
        {"tls_cert": "trusted.cert", "tls_key": "other.key"},
        {"tls_cert": "trusted.cert", "tls_key": "trusted.key", "tls_client_ca": "trusted.key"},
    ],
)
def test_invalid_tls_files_are_rejected(pem_dir, files):
    with pytest.raises(InvalidArgument, match="TLS"):
        load_certificates(
            ServerConfig(**{option: pem_dir / name for option, name in files.items()})
        )


def test_certificate_reloads_without_restart(pem_dir, tmp_path):
    def install_files(name, *parts):
        for part in parts:
            (tmp_path / part).write_bytes((pem_dir / f"{name}.{part}").read_bytes())

    def is_trusted_as(name):
        with suppress(Unavailable):
            amserve.connect(server.address, tls=TLS(pem_dir / f"{name}.ca"), retry_for=0).close()
            return True
        return False

    install_files("trusted", "cert", "key")
    with Server(None, "--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key") as server:
        install_files("other", "cert")  # does not match the installed key
        assert is_trusted_as("trusted")
        install_files("other", "key")
        assert is_trusted_as("other")
        assert not is_trusted_as("trusted")


def test_proto_has_no_path_fields():
    message_types = pb.DESCRIPTOR.message_types_by_name.values()
    names = {field.name for message in message_types for field in message.fields}
    assert not [name for name in names for word in ("path", "file", "url") if word in name]
