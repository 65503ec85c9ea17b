"""Addresses, credentials, TLS and the command line."""

import asyncio
import json

import pytest
import trustme
from click.testing import CliRunner

import amserve
import amserve.aio
from amserve import TLS, InvalidArgument, Unavailable
from amserve.cli import main
from amserve.transport.settings import ConnectionSettings
from tests.support.server import Server
from tests.support.vectors import generate_unit_rows


@pytest.mark.parametrize(
    ("address", "keywords", "message"),
    [
        ("http://127.0.0.1:1,127.0.0.1:2", {}, "mixes schemes"),
        (["https://127.0.0.1:1", "http://127.0.0.1:2"], {}, "mixes schemes"),
        ("http://127.0.0.1:1", {"tls": True}, "needs an https://"),
        ("http://user:secret@127.0.0.1:1", {}, "pass api_key"),
        ("http://", {}, "must be"),
        ("http://127.0.0.1:65536", {}, "must be"),
        ("http://127.0.0.1:0", {}, "must be"),
        ("http://a..b:1", {}, "must be"),
        ("http://127.0.0.1:1/?a=b", {}, "must be"),
        ("http://127.0.0.1:1/\r\nCookie: a", {}, "must be"),
    ],
)
def test_invalid_address_is_rejected(address, keywords, message):
    with pytest.raises(InvalidArgument, match=message) as raised:
        ConnectionSettings.from_arguments(address, keywords)
    assert "secret" not in str(raised.value)


def test_open_rejects_a_url():
    with pytest.raises(InvalidArgument, match=r"use amserve\.connect"):
        amserve.open("http://127.0.0.1:1")


def test_address_of_the_other_transport_is_explained(server, connect):
    with pytest.raises(Unavailable, match="is a gRPC port"):
        connect(f"http://{server.address}")
    with pytest.raises(Unavailable, match=f"connect to {server.http_address}"):
        connect(server.http_address.removeprefix("http://"))
    with pytest.raises(Unavailable, match="check that the port serves HTTPS"):
        connect(server.http_address.replace("http", "https"), retry_for=0)


def test_api_key_is_sent_and_proxy_variables_are_ignored(private_server, connect, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://{private_server.metrics_address}")
    connect(private_server.http_address, api_key="client-secret").close()
    for key in (None, "another-secret"):
        with pytest.raises(amserve.Unauthenticated):
            connect(private_server.http_address, api_key=key)


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    """A mutual TLS server for the name 127.0.0.1, and the directory of its PEM files."""
    directory = tmp_path_factory.mktemp("certificates")
    for name in ("trusted", "other"):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(directory / f"{name}.ca")
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(directory / name)
    pem = directory / "trusted"
    flags = ["--tls-cert", pem, "--tls-key", pem, "--tls-client-ca", f"{pem}.ca"]
    with Server(None, *flags) as server:
        yield server, directory


def test_tls_accepts_only_trusted_peers(tls_server, connect):
    server, directory = tls_server
    url, ca, pem = server.http_address, directory / "trusted.ca", directory / "trusted"
    with connect(url, tls=TLS(ca, pem, pem)) as db:
        channel, keys = db.create("c", kind="sparse", key_dim=384), generate_unit_rows(1500, 384)
        channel.store(keys, ids=range(1500))
        channel.snapshot(directory / "snapshot")
        assert db.restore("c", directory / "snapshot", True).recall(keys[-1]).ids == 1499
        db.drop("c")
    for address, tls, message in [
        (url, False, "is not trusted"),
        (url, TLS(directory / "other.ca", pem, pem), "is not trusted"),
        (url.replace("127.0.0.1", "localhost"), TLS(ca, pem, pem), "Hostname mismatch"),
        (url, TLS(ca), "client certificate"),
        (url, TLS(ca, directory / "other", directory / "other"), "client certificate"),
        (url.replace("https", "http"), False, "may require https://"),
    ]:
        with pytest.raises(Unavailable, match=message):
            connect(address, tls=tls, retry_for=0)
    with pytest.raises(InvalidArgument, match="invalid PEM"):
        connect(url, tls=TLS(ca, pem, directory / "other"))
    with pytest.raises(amserve.NotFound, match="absent"):
        connect(url, tls=TLS(directory / "absent"))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_async_client_is_bound_to_its_loop_but_closes_from_another(server):
    db = asyncio.run(amserve.aio.connect(server.http_address))
    with pytest.raises(Unavailable, match="another event loop"):
        asyncio.run(db.channels())
    asyncio.run(db.close())
    with pytest.raises(Unavailable, match="closed"):
        asyncio.run(db.channels())


def test_commands_take_http_addresses(server, remote):
    def run_command(*arguments, address=server.http_address):
        return CliRunner().invoke(main, [*arguments, "--address", address])

    assert run_command("create", "c", "--kind", "total", "--key-dim", "2").exit_code == 0
    assert remote.channels() == ["c"]
    assert run_command("health").output == "serving\n"
    assert run_command("health", address=f"http://{server.address}").exit_code == 7
    result = run_command(
        "loadtest", "--duration", "0.3", "--warmup", "0", "--json", "--entries", "50"
    )
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["total"]["calls"] > 0
