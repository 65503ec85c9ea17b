"""The server's limits on streams, requests and memory; deadlines and cancellation."""

import asyncio
import time
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import grpc
import pytest

import amserve
import amserve.aio
from amserve import CapacityExceeded, Overloaded
from amserve.api import messages
from amserve.server.admission import MAX_TRANSFERS
from amserve.transport.codecs import to_proto
from amserve.transport.grpc_options import MAX_MESSAGE_BYTES
from amserve.v1 import amserve_pb2 as pb
from amserve.v1.amserve_pb2_grpc import AdminStub, DataStub
from tests.stress import overload
from tests.support.connections import open_grpc_channel
from tests.support.server import Server
from tests.support.vectors import generate_unit_rows

MAX_STREAMS, MAX_PENDING, DIM = 12, 4, 64
TRAIN = to_proto(messages.TrainRequest("c", generate_unit_rows(1, DIM)))


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    flags = ["--max-streams", MAX_STREAMS, "--max-pending", MAX_PENDING, "--max-memory", "24Mi"]
    with Server(tmp_path_factory.mktemp("data"), *flags) as server:
        yield server
    assert not [line for line in server.log if "Traceback" in line]


@pytest.fixture
def channel(small_server):
    with amserve.connect(small_server.address, retry_for=0) as db:
        yield db.create("c", "total", key_dim=DIM, exist_ok=True)
    for gauge in ("streams", "pending_calls", "pending_bytes"):
        wait_for_gauge(small_server, gauge, 0)


@pytest.fixture
def grpc_channel(small_server, channel):
    with open_grpc_channel(small_server.address) as connection:
        yield connection


def wait_for_gauge(server, gauge, value):
    while server.read_metric(f"amserve_{gauge}") != value:
        time.sleep(0.01)


@contextmanager
def open_stream(method):
    """Yield a function that sends a message on a new stream, and the stream."""
    send_queue = SimpleQueue()
    stream = method(iter(send_queue.get, None))
    try:
        yield send_queue.put, stream
    finally:
        stream.cancel()
        send_queue.put(None)


def build_message(*calls):
    return pb.StreamRequest(calls=[pb.Call(**call) for call in calls])


def read_replies(stream, count):
    replies_by_id = {}
    while len(replies_by_id) < count:
        replies_by_id |= {reply.call_id: reply for reply in next(stream).replies}
    return replies_by_id


def test_streams_over_limit_are_shed(small_server, grpc_channel, channel):
    with ExitStack() as streams:
        for _ in range(MAX_STREAMS - 1):
            streams.enter_context(open_stream(DataStub(grpc_channel).Stream))
        wait_for_gauge(small_server, "streams", MAX_STREAMS)
        with pytest.raises(Overloaded, match="streams") as raised:
            amserve.connect(small_server.address, retry_for=0)
        assert raised.value.limit == MAX_STREAMS
        assert channel.count() == 0


def test_transfers_over_limit_are_shed(small_server, grpc_channel, channel, tmp_path):
    with ExitStack() as uploads:
        for _ in range(MAX_TRANSFERS):
            uploads.enter_context(open_stream(AdminStub(grpc_channel).Restore.future))
        wait_for_gauge(small_server, "streams", MAX_TRANSFERS + 1)
        with pytest.raises(Overloaded, match="snapshots"):
            channel.snapshot(tmp_path / "snapshot")


def test_requests_over_limit_are_shed_unapplied_and_retryable(small_server, grpc_channel, channel):
    position = channel.info()["position"]
    with open_stream(DataStub(grpc_channel).Stream) as (send, _):
        send(
            build_message(
                *(
                    {"call_id": call_id, "train": TRAIN, "more": True}
                    for call_id in range(MAX_PENDING)
                )
            )
        )
        wait_for_gauge(small_server, "pending_calls", MAX_PENDING)
        with pytest.raises(Overloaded):
            channel.train(generate_unit_rows(1, DIM))
        with pytest.raises(grpc.RpcError) as raised:
            DataStub(grpc_channel).Train(TRAIN)
        assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
        assert channel.recall(generate_unit_rows(1, DIM)).scores.shape == (1,)
    with amserve.connect(small_server.address) as retrying_db:
        retrying_db["c"].train(generate_unit_rows(1, DIM))
    assert channel.info()["position"] == position + 1


def test_expired_or_cancelled_request_is_not_applied(grpc_channel, channel):
    position = channel.info()["position"]
    with open_stream(DataStub(grpc_channel).Stream) as (send, stream):
        send(
            build_message(
                {"call_id": 1, "train": TRAIN, "timeout": 1e-9},
                {"call_id": 2, "train": TRAIN, "more": True},
                {"call_id": 2, "cancel": True},
                {"call_id": 3, "train": TRAIN},
            )
        )
        replies = read_replies(stream, 2)
    assert replies[1].error.reason == "DEADLINE_EXCEEDED"
    assert replies[3].written.position == channel.info()["position"] == position + 1


def test_write_cancelled_in_queue_is_not_applied(grpc_channel, channel):
    position = channel.info()["position"]
    slow = to_proto(messages.TrainRequest("c", generate_unit_rows(15000, DIM)))
    with open_stream(DataStub(grpc_channel).Stream) as (send, stream):
        send(
            build_message({"call_id": 1, "train": slow}, {"call_id": 2, "count": {"channel": "c"}})
        )
        read_replies(stream, 1)
        send(build_message({"call_id": 3, "train": TRAIN}, {"call_id": 3, "cancel": True}))
        send(build_message({"call_id": 4, "train": TRAIN}))
        assert read_replies(stream, 2)[4].written.position == position + 2


def test_oversized_requests_and_responses_are_rejected(grpc_channel, channel):
    position = channel.info()["position"]
    with pytest.raises(CapacityExceeded, match="smaller batches"):
        channel.train(generate_unit_rows(40_000, DIM))
    with pytest.raises(CapacityExceeded, match="smaller batches"):
        channel.recall(generate_unit_rows(100, DIM), k=1000)
    with pytest.raises(grpc.RpcError) as raised:
        grpc_channel.unary_unary("/amserve.v1.Data/Train")(bytes(MAX_MESSAGE_BYTES + 1))
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert channel.info()["position"] == position


def test_merged_recall_over_memory_limit_is_resent_separately(small_server):
    """32 cues with k=1000 exceed the server's limit together, but each one fits."""
    cues = generate_unit_rows(32, DIM)
    with amserve.connect(small_server.address) as db, pytest.raises(CapacityExceeded):
        db.create("top_k", "sparse", key_dim=DIM, value_dim=DIM).recall(cues, k=1000)

    async def recall_concurrently():
        async with await amserve.aio.connect(small_server.address, retry_for=60) as db:
            return await asyncio.gather(*(db["top_k"].recall(cue, k=1000) for cue in cues))

    assert [len(result.ids) for result in asyncio.run(recall_concurrently())] == [1000] * 32


def test_upload_over_max_memory_is_rejected(small_server, channel, tmp_path):
    (tmp_path / "large").write_bytes(bytes(25 << 20))
    with amserve.connect(small_server.address) as db, pytest.raises(CapacityExceeded):
        db.restore("d", tmp_path / "large")


def test_overload_is_shed_without_leaks():
    figures = overload.run_overload_test(seconds=0.3, idle_streams=20, max_pending=4, times=20)
    assert figures["answered"] and figures["shed"]
