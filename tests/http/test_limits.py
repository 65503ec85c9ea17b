"""Slow clients, overload, cancellation and shutdown, on a server in this process."""

import asyncio
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import pytest
import uvloop

from amserve.server import run
from amserve.server.config import ServerConfig
from amserve.server.http import limits
from amserve.server.metrics import StateCollector
from amserve.transport import connect_protocol
from tests.http.raw_client import STREAM_JSON, RawClient, encode_frame, encode_request
from tests.support.waiting import wait_until

COUNT = {"channel": "c"}


def build_store(index):
    return COUNT | {"keys": [1, index], "ids": [index]}


@pytest.fixture
def start_server(monkeypatch):
    """Return a function that starts a server with the empty channel "c"."""
    monkeypatch.setattr(limits, "TIMEOUT_CHECK_SECONDS", 0.02)
    server = SimpleNamespace()

    def record_parts(engine, admission, listener, keys):
        vars(server).update(engine=engine, admission=admission, listener=listener)
        return StateCollector(engine, admission, listener, keys)

    async def serve(config, started):
        loop, stop_event = asyncio.get_running_loop(), asyncio.Event()
        loop.set_exception_handler(lambda _, context: loop_errors.append(context))
        async with run.run_server(config) as log_fields:
            server.connect = lambda: stack.enter_context(RawClient(f"http://{log_fields['http']}"))
            server.request_stop = lambda: loop.call_soon_threadsafe(stop_event.set)
            started.set()
            await stop_event.wait()

    def stop_server():
        with suppress(RuntimeError):  # the test has stopped it
            server.request_stop()
        server.thread.join()

    def start(**settings):
        addresses = dict.fromkeys(["listen", "http", "metrics"], "127.0.0.1:0")
        config, started = ServerConfig(**addresses, **settings), threading.Event()
        server.thread = threading.Thread(target=uvloop.run, args=[serve(config, started)])
        server.thread.start()
        assert started.wait(60)
        stack.callback(stop_server)
        with server.connect() as client:
            client.call("Admin/Create", COUNT | {"kind": "sparse", "options": {"key_dim": 2}})
        wait_until(lambda: server.listener.connection_count == 0)
        return server

    loop_errors = []
    monkeypatch.setattr(run, "StateCollector", record_parts)
    with ExitStack() as stack:
        yield start
    assert not loop_errors
    assert (server.admission.request_count, server.admission.reserved_bytes) == (0, 0)


@contextmanager
def block_writes(server):
    """Keep one store running, so that later ones stay queued. Yields that store's client."""
    channel, release = server.engine.get_channel("c"), threading.Event()
    is_running, write = threading.Event(), channel.write

    def write_when_released(requests):
        is_running.set()
        release.wait(60)
        return write(requests)

    channel.write = write_when_released
    client = server.connect().send(encode_request("Data/Store", build_store(0)))
    assert is_running.wait(60)
    try:
        yield client
    finally:
        release.set()


def test_silent_and_idle_connections_are_closed(start_server, monkeypatch):
    server = start_server()
    monkeypatch.setattr(connect_protocol, "IDLE_TIMEOUT_SECONDS", 0.2)
    idle_client = server.connect()
    idle_client.call("Data/Count", COUNT)
    monkeypatch.setattr(limits, "READ_TIMEOUT_SECONDS", 0.2)
    assert server.connect().wait_for_close()
    assert idle_client.wait_for_close()


@pytest.mark.parametrize("sent_bytes", [10, -1000], ids=["head", "body"])
def test_trickling_client_is_disconnected(start_server, monkeypatch, sent_bytes):
    server = start_server()
    monkeypatch.setattr(limits, "READ_TIMEOUT_SECONDS", 0.3)
    request = encode_request("Data/Count", b" " * 100_000, padding="x" * 1000)
    client = server.connect().send(request[:sent_bytes])
    with pytest.raises(ConnectionError):
        for byte in request[sent_bytes:][:500]:
            client.send(bytes([byte]))
            time.sleep(0.02)
    assert server.admission.reserved_bytes == 0


def test_declared_length_reserves_no_memory(start_server):
    server = start_server()
    client = server.connect().send(encode_request("Data/Store", b" " * 10, content_length=32 << 20))
    wait_until(lambda: server.admission.reserved_bytes)
    assert server.admission.reserved_bytes < 100
    client.close()
    wait_until(lambda: server.admission.reserved_bytes == 0)


@pytest.mark.parametrize("payload_length", [40_000, 1_000_000])
def test_non_reading_client_is_disconnected(start_server, monkeypatch, payload_length):
    server = start_server()
    client = server.connect()
    client.call("Data/Store", build_store(1) | {"payloads": {"items": ["A" * payload_length]}})
    monkeypatch.setattr(limits, "WRITE_TIMEOUT_SECONDS", 0.2)
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    client.send(encode_request("Data/Get", COUNT | {"ids": [1]}) * 400)
    wait_until(lambda: server.listener.connection_count == 0)


def test_pipelined_requests_are_answered_in_order(start_server):
    client = start_server().connect()
    for index in range(50):
        client.send(encode_request("Data/Store", build_store(index)))
        client.send(encode_request("Data/Count", COUNT))
    replies = [client.read_response().parse_json() for _ in range(100)]
    assert [int(reply["count"]) for reply in replies[1::2]] == list(range(1, 51))


def test_connection_limit_evicts_only_idle_connections(start_server):
    server = start_server(max_connections=2)
    with block_writes(server) as busy_client:
        silent_client, new_client = server.connect(), server.connect()
        assert silent_client.wait_for_close()
        new_client.send(encode_request("Data/Store", build_store(1)))
        wait_until(lambda: server.admission.request_count == 2)
        assert server.connect().wait_for_close()
    assert [client.read_response().status for client in (busy_client, new_client)] == [200, 200]


def test_connection_limit_evicts_the_longest_idle_connection(start_server):
    server = start_server(max_connections=2)
    old_client = server.connect()
    old_client.call("Data/Count", COUNT)
    new_clients = [server.connect(), server.connect()]
    assert old_client.wait_for_close()
    assert [client.post("Data/Count", COUNT).status for client in new_clients] == [200, 200]


def test_overload_sheds_writes_and_serves_small_reads(start_server):
    server = start_server(max_pending=1, max_memory=30 << 20)
    with block_writes(server):
        for body in (build_store(1), b" " * 100_000):
            response = server.connect().post("Data/Store", body)
            assert (response.status, response.get_error_info()["reason"]) == (503, "OVERLOADED")
        assert server.connect().call("Data/Count", COUNT) == {"count": "0"}
    wait_until(lambda: server.admission.request_count == 0)
    response = server.connect().post("Data/Store", b" " * (8 << 20))
    assert (response.status, response.get_error_info()["reason"]) == (429, "CAPACITY_EXCEEDED")


def test_queued_write_is_dropped_on_timeout_and_on_disconnect(start_server):
    server = start_server()
    with block_writes(server):
        client = server.connect()
        response = client.post("Data/Store", build_store(1), connect_timeout_ms=50)
        assert (response.status, response.parse_json()["code"]) == (504, "deadline_exceeded")
        body = encode_frame(b'{"calls": [{"store": {"channel": "c", "keys": [5, 1]}}]}')
        stream = server.connect().post("Data/Stream", body, STREAM_JSON, connect_timeout_ms=200)
        assert stream.split_frames()[1]["error"]["code"] == "deadline_exceeded"
        pending_count = server.admission.request_count
        with server.connect().send(encode_request("Data/Store", build_store(2))):
            wait_until(lambda: server.admission.request_count == pending_count + 1)
        wait_until(lambda: server.listener.connection_count == 3)
        client.call("Data/Count", COUNT)
    wait_until(lambda: server.admission.request_count == 0)
    assert client.call("Data/Scan", COUNT)["ids"] == {"numbers": ["0"]}


def test_graceful_stop_finishes_the_running_call(start_server):
    server = start_server()
    idle_client = server.connect()
    idle_client.call("Data/Count", COUNT)
    with block_writes(server) as client:
        server.request_stop()
        assert idle_client.wait_for_close()
        with pytest.raises(ConnectionRefusedError):
            server.connect()
    response = client.read_response()
    assert (response.status, response.headers["Connection"]) == (200, "close")


def test_stop_aborts_a_stalled_upload_after_grace(start_server):
    server = start_server(grace=0.1)
    client = server.connect().send(encode_request("Data/Store", b" ", content_length=100))
    wait_until(lambda: server.admission.reserved_bytes)
    server.request_stop()
    assert client.wait_for_close()
