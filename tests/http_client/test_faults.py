"""Stale sockets, lost responses, silent servers, proxies' responses and cancellation."""

import asyncio
import base64
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from google.rpc.error_details_pb2 import ErrorInfo

import amserve
import amserve.aio
from amserve.api.messages import RecallRequest
from amserve.kernels.recall_wire import decode_recall_request
from amserve.transport import http_calls, http_endpoint
from amserve.v1 import amserve_pb2 as pb
from tests.http_client.scripted_server import ScriptedServer, format_count, format_response
from tests.stress import lost_responses
from tests.support.connections import run_restartable_server


def get_channel(db):
    """Return the channel "c" without a request that checks that it exists."""
    if isinstance(db, amserve.Database):
        return amserve.Channel(db._backend, "c")
    return type(db)(db._target["c"], db._loop)


def script_responses(*responses):
    remaining = list(responses)
    return ScriptedServer(lambda *_: remaining.pop(0))


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr(http_endpoint, "_SILENCE_SECONDS", 0.4)


def test_retry_after_lost_response_is_idempotent(monkeypatch):
    @contextmanager
    def run_http_server(data_directory):
        with run_restartable_server(data_directory) as server:
            yield SimpleNamespace(address=server.http_address, kill=server.kill, start=server.start)

    monkeypatch.setattr(lost_responses, "run_restartable_server", run_http_server)
    assert lost_responses.run_retry_test(drop_count=50, restart_count=1)["responses dropped"] >= 50


def test_stale_socket_is_replaced_once_with_the_same_request_id(connect):
    with (
        script_responses(None, format_response(), None, None) as server,
        connect(server.url, retry_for=0) as db,
    ):
        db.drop("c")
        with pytest.raises(amserve.Unavailable, match="closed the connection") as raised:
            db.drop("c")
    assert raised.type is amserve.Unavailable and len(server.requests) == 4
    first, second = (pb.DropRequest.FromString(body) for _, body in server.requests[:2])
    assert first.request_id == second.request_id != ""
    assert first.retry_age == 0 < second.retry_age


def test_responses_rewritten_by_a_proxy_are_understood(connect):
    chunked = (
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nCONTENT-TYPE: application/proto\r\n"
        b"Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
        b"1\r\n\x08\r\n1\r\n\x07\r\n0\r\n\r\n"
    )
    outages = [format_response(b"<html>", status, "text/html") for status in (429, 502, 503, 504)]
    with (
        script_responses(chunked, *outages, format_count(8)) as server,
        connect(f"{server.url}/prefix/") as db,
    ):
        assert get_channel(db).count() == 7
        server.disconnections.get(timeout=30)
        assert get_channel(db).count() == 8
    assert {path for path, _ in server.requests} == {"/prefix/amserve.v1.Data/Count"}


@pytest.mark.parametrize(
    ("response", "error_type", "message"),
    [
        (format_response(b"", 200, "text/html"), amserve.Unavailable, "not an amserve server"),
        (format_response(b"[]", 404, "text/html"), amserve.Unavailable, "status 404"),
        (format_response(b"{}", 401, "text/html"), amserve.Unauthenticated, "status 401"),
        (format_response(b"\xff"), amserve.Unavailable, "malformed response"),
        (b"-ERR unknown command\r\n", amserve.Unavailable, "invalid HTTP response"),
    ],
    ids=["html", "404", "401", "protobuf", "redis"],
)
def test_foreign_response_fails_without_retry(connect, response, error_type, message):
    with script_responses(response) as server, connect(server.url) as db:
        with pytest.raises(error_type, match=message):
            db.drop("c")
        assert len(server.requests) == 1


def test_error_page_that_ends_with_the_connection_is_reported(connect):
    page = b"HTTP/1.0 403 Forbidden\r\nContent-Type: text/html\r\n\r\n<html>"
    with (
        script_responses(page) as server,
        connect(server.url, retry_for=0) as db,
        pytest.raises(amserve.PermissionDenied, match="status 403"),
    ):
        db.drop("c")


def test_outage_with_the_error_info_of_a_gateway_is_retried(connect):
    value = base64.b64encode(ErrorInfo(reason="X", domain="gateway").SerializeToString()).decode()
    details = [{"type": "google.rpc.ErrorInfo", "value": value}]
    body = json.dumps({"code": "unavailable", "message": "down", "details": details}).encode()
    outage = format_response(body, 503)
    with script_responses(outage, format_count(8)) as server, connect(server.url) as db:
        assert get_channel(db).count() == 8


def test_unreachable_server_raises_unavailable(connect):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(amserve.Unavailable, match=address) as raised:
            connect(address, retry_for=0.05)
    assert raised.type is amserve.Unavailable


@pytest.mark.parametrize(
    ("settings", "error_type"),
    [({"timeout": 0.7}, amserve.DeadlineExceeded), ({"retry_for": 0}, amserve.Unavailable)],
    ids=["timeout", "no timeout"],
)
def test_suspended_server_is_detected(private_server, short_silence, connect, settings, error_type):
    with connect(private_server.http_address, api_key="client-secret", **settings) as db:
        private_server.process.send_signal(signal.SIGSTOP)
        try:
            with ThreadPoolExecutor(8) as pool:
                futures = [pool.submit(get_channel(db).recall, [1, 2]) for _ in range(8)]
        finally:
            private_server.process.send_signal(signal.SIGCONT)
        assert {type(future.exception()) for future in futures} == {error_type}
        assert "c" not in db.channels()


def test_slow_call_survives_while_health_probes_succeed(short_silence, connect):
    probes = threading.Semaphore(0)

    def respond(path, _):
        if path == "/healthz":
            probes.release()
        else:
            assert probes.acquire(timeout=30) and probes.acquire(timeout=30)
        return format_count(3)

    with ScriptedServer(respond) as server, connect(server.url, retry_for=0) as db:
        assert get_channel(db).count() == 3


def test_close_fails_a_call_in_progress(connect):
    received = threading.Event()
    with ScriptedServer(lambda *_: received.set() or b"") as server, ThreadPoolExecutor() as pool:
        db = connect(server.url)
        future = pool.submit(db.drop, "c")
        assert received.wait(30)
        db.close()
        with pytest.raises(amserve.Unavailable, match="the database is closed"):
            future.result(30)


def test_abandoned_stream_closes_its_sockets():
    def generate_cues():
        yield from np.ones((3, 8, 1024), np.float32)
        raise KeyError

    with ScriptedServer(lambda *_: b"") as server, amserve.connect(server.url) as db:
        with pytest.raises(KeyError):
            next(get_channel(db).recall_stream(generate_cues()))
        for _ in range(3):
            server.disconnections.get(timeout=30)
        assert len(server.requests) == 3


def test_cancelled_tasks_close_their_sockets():
    async def cancel_recalls():
        async with await amserve.aio.connect(server.url) as db:
            tasks = [asyncio.create_task(db["c"].recall([1, 2])) for _ in range(20)]
            while len(server.requests) < 5:  # four separate recalls and one batch
                await asyncio.sleep(0.005)
            for task in tasks:
                task.cancel()
            for _ in range(5):
                await asyncio.to_thread(server.disconnections.get, timeout=30)

    with ScriptedServer(lambda *_: b"") as server:
        asyncio.run(cancel_recalls())
        assert len(server.requests) == 5


def test_response_over_the_unary_limit_is_requested_as_a_stream(
    server, remote, connect, monkeypatch
):
    remote.create("c", kind="total", key_dim=2).store([1, 2], ids="a")
    limit = http_calls.MAX_UNARY_RESPONSE_BYTES

    def reject_response(*_):
        raise amserve.InvalidArgument("the response is too large", limit=limit)

    with connect(server.http_address) as db:
        monkeypatch.setattr(http_calls._UnaryCall, "get_result", reject_response)
        assert db["c"].recall([1, 2]).ids == "a"


@pytest.mark.parametrize(
    "options", [{}, {"k": 1, "min_score": 0, "scope": "a", "where": {"b": 1}, "max_staleness": 2}]
)
def test_recall_is_sent_in_the_form_that_the_server_decodes_fastest(connect, options):
    cues = np.arange(400, dtype=np.float32).reshape(2, 200)
    reply = pb.RecallReply(scores=[0], found=[False]).SerializeToString()
    with ScriptedServer(lambda *_: format_response(reply)) as server, connect(server.url) as db:
        for cue in cues:  # the second uses the template of the first
            get_channel(db).recall(cue, **options)
    for cue, (_, body) in zip(cues, server.requests, strict=True):
        request = decode_recall_request(body, RecallRequest)
        assert np.array_equal(request.cues, [cue]) and request.scope == options.get("scope")
