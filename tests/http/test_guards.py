"""Authentication, TLS, the checks against web pages, and malformed requests."""

import signal
import ssl

import pytest
import trustme
from click.testing import CliRunner

from amserve.api.errors import InvalidArgument
from amserve.cli.commands.serve import serve
from amserve.server import access, run
from amserve.server.config import ServerConfig
from tests.http.raw_client import (
    READ_KEY,
    STREAM_JSON,
    WRITE_KEY,
    RawClient,
    encode_frame,
    encode_request,
)
from tests.support.server import Server
from tests.support.waiting import wait_until

CHANNELS = encode_request("Admin/Channels", b"{}")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:50080"}, 200),
        ({"host": "db.example.test."}, 200),
        ({"host": "badexample.test"}, 403),
        ({"host": "127.0.0.1.invalid"}, 403),
        ({"host": None}, 400),
        ({"host": "localhost\r\nhost: localhost"}, 400),
        ({"origin": "http://127.0.0.1"}, 200),
        ({"origin": "http://page.invalid"}, 403),
        ({"origin": "null"}, 403),
        ({"content_type": "Application/JSON; charset=utf-8"}, 200),
        ({"content_type": "text/plain"}, 415),
        ({"content_type": "application/json;, text/plain"}, 415),
        ({"content_type": "application/x-www-form-urlencoded"}, 415),
        ({"content_type": STREAM_JSON}, 415),
        ({"content_type": None}, 415),
        ({"connect_protocol_version": 1, "connect_timeout_ms": 9_999_999_999}, 200),
        ({"connect_protocol_version": 2}, 400),
        ({"connect_timeout_ms": 10**10}, 400),
        ({"connect_timeout_ms": "-1"}, 400),
        ({"content_encoding": "br"}, 501),
        ({"accept_encoding": "br"}, 200),
        ({"host": "localhost\r\nempty:"}, 200),
        ({"connection": "Upgrade", "upgrade": "h2c"}, 200),
        ({"content_length": (32 << 20) + 1}, 413),
        ({"content_length": "0" * 5000 + "2"}, 200),
        ({"content_length": "2\r\ncontent-length: 2"}, 400),
        ({"content_length": 2, "transfer_encoding": "chunked"}, 400),
        ({"transfer_encoding": "gzip, chunked"}, 400),
        ({"padding": "x" * (16 << 10)}, 431),
    ],
    ids=lambda value: str(value)[:60],
)
def test_header_decides_the_status(http_server, headers, status):
    with RawClient(http_server.http_address) as client:
        response = client.post("Admin/Channels", b"{}", **headers)
        assert response.status == status
        assert not [name for name in response.headers if name.lower().startswith("access-control")]
        assert status == 200 or (response.get_error_info() and client.wait_for_close())


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /healthz HTTP/1.0\r\n\r\n", 200),
        (b"GET /readyz?x HTTP/1.1\r\n\r\n", 200),
        (CHANNELS.replace(b"HTTP/1.1", b"HTTP/1.0"), 200),
        (CHANNELS.replace(b"POST", b"OPTIONS"), 405),
        (CHANNELS.replace(b"Channels", b"channels"), 404),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
        (b"\x16\x03\x01", 400),
        (b"\r\n\r\n", 400),
    ],
)
def test_request_line_decides_the_status(http_server, data, status):
    with RawClient(http_server.http_address) as client:
        assert client.send(data).read_response().status == status
        assert client.wait_for_close()


def test_continue_is_sent_before_the_body(client):
    client.send(encode_request("Admin/Channels", content_length=2, expect="100-continue"))
    assert client.reader.read(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert client.send(b"{}").read_response().parse_json()["names"] == ["c"]


def test_api_keys_are_checked_before_the_body():
    writer, reader = ({"authorization": f"Bearer {key}"} for key in (WRITE_KEY, READ_KEY))
    create = {"channel": "c", "kind": "sparse", "options": {"key_dim": 2}}
    with Server(None, "--api-key", WRITE_KEY, "--read-only-key", READ_KEY) as server:
        for header in (None, "Bearer wrong-key-123", f"Basic {WRITE_KEY}"):
            with RawClient(server.http_address) as client:
                client.call("Admin/Channels", {}, **writer)
                response = client.post("Data/Store", content_length=1 << 20, authorization=header)
                assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        with RawClient(server.http_address) as client:
            assert client.post("Admin/Create", create, **reader).status == 403
            client.call("Admin/Create", create, host="any.invalid", **writer)
            assert client.call("Data/Count", {"channel": "c"}, **reader) == {"count": "0"}
            for headers, code in ((reader, "permission_denied"), ({}, "unauthenticated")):
                body = encode_frame(b'{"channel": "d"}')
                _, end = client.post("Admin/Restore", body, STREAM_JSON, **headers).split_frames()
                assert end["error"]["code"] == code
        labels = {"status": "UNAUTHENTICATED", "transport": "http"}
        assert server.read_metric("amserve_call_seconds_count", **labels) == 4
        assert server.read_metric("amserve_errors_total", reason="UNAUTHENTICATED") == 4


def test_mutual_tls_and_certificate_reload(tmp_path):
    first_ca, second_ca = trustme.CA(), trustme.CA()

    def install_certificate(authority):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_path)

    def is_served(trusted_ca, client_ca):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusted_ca.configure_trust(context)
        if client_ca:
            client_ca.issue_cert("client.test").configure_cert(context)
        try:
            with RawClient(server.http_address, context) as client:
                return client.post("Admin/Channels", b" " * (1 << 20) + b"{}").status == 200
        except ssl.SSLError, ConnectionError:
            return False

    pem_path, ca_path = tmp_path / "server.pem", tmp_path / "ca.pem"
    install_certificate(first_ca)
    first_ca.cert_pem.write_to_path(ca_path)
    flags = ["--tls-cert", pem_path, "--tls-key", pem_path, "--tls-client-ca", ca_path]
    with Server(None, *flags) as server:
        assert is_served(first_ca, first_ca)
        assert not is_served(first_ca, None)
        assert not is_served(first_ca, second_ca)
        pem_path.write_text("invalid")
        assert is_served(first_ca, first_ca)
        install_certificate(second_ca)
        assert is_served(second_ca, first_ca)
        assert not is_served(first_ca, first_ca)
        wait_until(lambda: server.read_metric("amserve_http_connections") == 0)
    assert not [line for line in server.log if "Traceback" in line]


def test_non_loopback_address_requires_auth():
    """Tests the configuration check only; no socket is bound."""
    with pytest.raises(InvalidArgument, match="beyond loopback") as caught:
        access.resolve_listen_addresses(ServerConfig(http="0.0.0.0:50080"), "http")
    assert caught.value.argument == "http"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "127.0.0.1:50080"),
        (["--listen", "127.0.0.1:0"], None),
        (["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"], "127.0.0.1:0"),
        (["--http", "off"], None),
    ],
)
def test_default_address_follows_listen(monkeypatch, flags, expected):
    configs = []
    monkeypatch.setattr(run, "serve", configs.append)
    monkeypatch.setattr("amserve.cli.logs.configure_logs", lambda *_: None)
    CliRunner().invoke(serve, flags, catch_exceptions=False)
    assert [config.http for config in configs] == [expected]


def test_sighup_is_logged_and_ignored(http_server, client):
    http_server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: any("SIGHUP" in line for line in http_server.log))
    assert client.call("Admin/Channels", {})["names"] == ["c"]
