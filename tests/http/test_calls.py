"""Connect calls in JSON and binary protobuf, compared with the same server's gRPC answers."""

import base64
import gzip
import json
import signal
from contextlib import ExitStack

import numpy as np
import pytest
from google.protobuf import json_format
from google.rpc.error_details_pb2 import ErrorInfo

from amserve.api.messages import RecallRequest, StoreRequest
from amserve.transport.chunking import split_message
from amserve.transport.codecs import RESPONSE_CODECS, to_proto
from amserve.transport.connect_protocol import decode_error_object
from amserve.transport.envelope import encode_envelope
from amserve.v1 import amserve_pb2 as pb
from tests.http.raw_client import (
    PROTO,
    STREAM_JSON,
    STREAM_PROTO,
    RawClient,
    encode_chunks,
    encode_frame,
    encode_request,
)

COUNT = {"channel": "c"}


def test_every_unary_method_in_json(client):
    channel = {"channel": "d"}
    options = {"key_dim": 2, "value_dim": 1}
    assert client.call("Admin/Create", channel | {"kind": "elm", "options": options})["position"]
    client.call("Data/Train", channel | {"keys": [[1, 1], [2, 0]], "values": [[1], [2]]})
    entries = {"keys": [[1, 0], [0, 1]], "values": [[0.1], [0.2]], "ids": ["a", 7]}
    client.call("Data/Store", channel | entries)
    recalled = client.call("Data/Recall", channel | {"cues": [0, 1]})
    assert recalled["found"] == [True]
    assert recalled["values"] == {"floats": [pytest.approx(0.2, abs=1e-4)], "dim": 1}
    entry = client.call("Data/Get", channel | {"ids": ["a"]})
    assert (entry["values"]["floats"], entry["expires"]) == ([0.1], ["Infinity"])
    assert client.call("Data/Delete", channel | {"ids": ["a"]})["deleted"] == "1"
    assert client.call("Data/Scan", channel)["ids"] == {"numbers": ["7"]}
    assert client.call("Data/Count", channel) == {"count": "1"}
    assert client.call("Admin/Info", channel)["info"]["keyDim"] == 2
    client.call("Admin/Checkpoint", channel)
    assert client.call("Admin/Channels", b"")["names"] == ["c", "d"]
    client.call("Admin/Drop", channel)
    assert client.post("Data/Count", channel).status == 404


def test_error_has_the_fields_of_grpc(client, grpc_db):
    response = client.post("Data/Recall", COUNT | {"cues": [[1, 0, 0], [1, "NaN", 0]]})
    with pytest.raises(ValueError) as expected:
        grpc_db["c"].recall([[1, 0, 0], [1, np.nan, 0]])
    body = response.parse_json()
    assert (response.status, body["code"]) == (400, "invalid_argument")
    (detail,) = body["details"]
    assert detail["type"] == "google.rpc.ErrorInfo" and "=" not in detail["value"]
    info = ErrorInfo.FromString(base64.b64decode(detail["value"] + "=="))
    assert (info.domain, info.metadata["row"]) == ("amserve", "1")
    error = decode_error_object(body)
    assert (type(error), vars(error)) == (expected.type, vars(expected.value))


@pytest.mark.parametrize("foreign", [None, [], {"code": "unavailable"}, {"details": [1]}])
def test_foreign_error_object_is_not_decoded(foreign):
    assert decode_error_object(foreign) is None


def test_payloads_may_be_a_plain_list(client, grpc_db):
    columns = {"keys": [[1, 1, 0], [0, 1, 1]], "ids": [1, 2], "payloads": ["aGk=", None]}
    client.call("Data/Store", {"channel": "c"} | columns)
    assert [entry.payload for entry in grpc_db["c"].get([1, 2])] == [b"hi", None]


def test_method_of_the_other_service_is_suggested(client):
    assert "one is /amserve.v1.Data/DropScope" in client.post("Admin/DropScope").body.decode()


def test_request_id_applies_a_write_once(client):
    store = COUNT | {"keys": [1, 1, 0], "requestId": "once"}
    first_reply = client.call("Data/Store", store)
    assert client.call("Data/Store", store | {"retryAge": 0.01}) == first_reply
    assert client.call("Data/Count", COUNT) == {"count": "4"}


def test_concurrent_recalls_each_get_their_own_answer(http_server, grpc_db):
    """The server is suspended while they are sent, so they arrive in one loop iteration."""
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((200, 16), np.float32)
    channel = grpc_db.create("m", kind="sparse", key_dim=16, value_dim=2)
    labels = [None if row % 3 else f"label{row}" for row in range(100)]
    for rows, scope in ((slice(100), None), (slice(100, 200), "s")):
        channel.store(keys[rows], keys[rows, :2], labels=labels, ids=range(200)[rows], scope=scope)
    variants = [{}, {"k": 3}, {"scope": "s"}, {"min_score": 0.999}, {"options": {"effort": 2}}]
    cues = keys[::5, None] + 0.1 * rng.standard_normal((40, 1, 16), np.float32)
    requests = [RecallRequest("m", cue, **variants[row % 5]) for row, cue in enumerate(cues)]
    requests[1].cues[0, 0] = np.nan
    requests += [RecallRequest("m", keys[:2]), RecallRequest("m", keys[:1, :3])]
    bodies = [to_proto(request).SerializeToString() for request in requests]
    with ExitStack() as stack:
        clients = [stack.enter_context(RawClient(http_server.http_address)) for _ in bodies]
        pairs = list(zip(clients, bodies, strict=True))
        expected = [client.post("Data/Recall", body, PROTO) for client, body in pairs]
        http_server.process.send_signal(signal.SIGSTOP)
        try:
            for client, body in pairs:
                client.send(encode_request("Data/Recall", body, PROTO))
        finally:
            http_server.process.send_signal(signal.SIGCONT)
        actual = [client.read_response() for client in clients]
    assert [response.status for response in expected] == [200, 400, *[200] * 39, 400]
    assert [response.body for response in actual] == [response.body for response in expected]
    selector = {"channel": "m", "call": "recall"}
    counts = [
        http_server.read_metric("amserve_call_seconds_count", transport=transport, **selector)
        for transport in ("http", "grpc")
    ]
    assert counts == [2 * len(requests), 0]
    assert http_server.read_metric("amserve_rows_total", **selector) == 2 * 41


@pytest.mark.parametrize("form", ["packed", "floats", "json"])
def test_large_unary_reply_equals_the_streamed_one(client, grpc_db, form):
    """The reply is encoded in parts, which differ in the kinds of their labels and payloads."""
    keys = np.random.default_rng(0).standard_normal((6000, 8), np.float32)
    channel = grpc_db.create("big", kind="sparse", key_dim=8, value_dim=8)
    labels = [None] * 3500 + ["text"] * 2000 + [1, None, 1 << 80, "a"] * 125
    payloads = [None] * 4000 + [b"p" * 2000, None] * 1000
    channel.store(keys, keys, labels=labels, payloads=payloads, ids=range(6000))
    rows = np.arange(6000).repeat(3)
    request = to_proto(RecallRequest("big", keys[rows]), packed=form == "packed")
    if form == "json":
        body = client.call("Data/Recall", {"channel": "big", "cues": keys[rows].tolist()})
        reply = json_format.ParseDict(body, pb.RecallReply())
    else:
        body = client.post("Data/Recall", request.SerializeToString(), PROTO).body
        reply = pb.RecallReply.FromString(body)
    assert bool(reply.values.packed) == (form == "packed")
    assert not reply.ids.kinds
    actual = RESPONSE_CODECS["recalled"].read(reply)
    assert actual.ids == rows.tolist()
    assert actual.labels == [labels[row] for row in rows]
    assert actual.payloads == [payloads[row] for row in rows]
    assert np.array_equal(actual.values, keys[rows])
    assert np.array_equal(actual.scores, channel.recall(keys[rows]).scores)


def test_multipart_write_is_atomic(http_server, client, grpc_db):
    keys = np.random.default_rng(0).standard_normal((3000, 256), np.float32)
    channel = grpc_db.create("big", kind="sparse", key_dim=256)
    parts = split_message(StoreRequest("big", keys, ids=list(range(3000))))
    frames = [encode_frame(encode_envelope(1, part, has_more)) for part, has_more in parts]
    assert len(frames) > 2
    for body in (b"".join(frames[:-1]), b"".join(frames)[:-1]):
        with RawClient(http_server.http_address) as cut_client:
            assert cut_client.post("Data/Stream", body, STREAM_PROTO).split_frames()[0] == []
    assert channel.count() == 0
    body = encode_chunks(*frames)
    response = client.post("Data/Stream", body, STREAM_PROTO, transfer_encoding="chunked")
    (data,), end = response.split_frames()
    assert pb.StreamReply.FromString(data).replies[0].written.position == 2
    assert (end, channel.count()) == ({}, 3000)


def test_stream_in_json_keeps_the_connection(client):
    calls = [{"callId": 1, "count": COUNT}, {"callId": 2, "count": {"channel": "absent"}}]
    body = encode_frame(json.dumps({"calls": calls}).encode())
    messages, end = client.post("Data/Stream", body, STREAM_JSON).split_frames()
    counted, failed = [reply for data in messages for reply in json.loads(data)["replies"]]
    assert (counted["counted"], failed["error"]["reason"], end) == ({"count": "3"}, "NOT_FOUND", {})
    assert client.call("Data/Count", COUNT) == {"count": "3"}


def test_snapshot_download_and_upload(client, grpc_db, tmp_path):
    keys = np.random.default_rng(0).standard_normal((3000, 256), np.float32)
    grpc_db.create("big", kind="sparse", key_dim=256, value_dim=256).store(
        keys, keys, ids=range(3000)
    )
    body = encode_frame(pb.SnapshotRequest(channel="big").SerializeToString())
    chunks, end = client.post("Admin/Snapshot", body, STREAM_PROTO).split_frames()
    assert len(chunks) > 1 and end == {}
    parts = [pb.SnapshotChunk.FromString(chunk).data for chunk in chunks]
    grpc_db["big"].snapshot(tmp_path / "snapshot")
    assert b"".join(parts) == (tmp_path / "snapshot").read_bytes()
    uploads = [pb.RestoreRequest(channel="copy", data=part) for part in parts]
    body = b"".join(encode_frame(upload.SerializeToString()) for upload in uploads)
    (reply,), end = client.post("Admin/Restore", body, STREAM_PROTO).split_frames()
    assert pb.WriteReply.FromString(reply).position and end == {}
    assert grpc_db["copy"].recall(keys[7:8]).ids[0] == 7
    messages, end = client.post("Admin/Restore", body, STREAM_PROTO).split_frames()
    assert (messages, end["error"]["code"]) == ([], "already_exists")


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (b"", "is empty"),
        (b"\0\0\0", "inside a message"),
        (encode_frame(b"", 1), "flags"),
        (encode_frame(b"{}", 2), "flags"),
        (b"\0\xff\xff\xff\xff", "exceeds 33,554,432 bytes"),
        (encode_frame(b"\xff"), "not a SnapshotRequest"),
    ],
)
def test_malformed_stream_ends_with_an_error(client, body, text):
    response = client.post("Admin/Snapshot", body, STREAM_PROTO)
    messages, end = response.split_frames()
    assert (response.status, messages, end["error"]["code"]) == (200, [], "invalid_argument")
    assert text in end["error"]["message"]


def test_gzip_request_is_accepted(client):
    body = gzip.compress(json.dumps(COUNT).encode() + b" " * 500_000)
    assert client.call("Data/Count", body, content_encoding="gzip") == {"count": "3"}
    assert client.call("Admin/Channels", b"", content_encoding="gzip")["names"] == ["c"]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (b"{}", "not gzip"),
        (gzip.compress(b"{}")[:-1], "truncated"),
        (gzip.compress(b"{}") + b"x", "trailing"),
        (gzip.compress(b" " * (33 << 20), 1), "exceeds 33,554,432 bytes"),
    ],
    ids=["plain", "truncated", "trailing", "too large"],
)
def test_invalid_gzip_request_is_rejected(client, body, text):
    response = client.post("Admin/Channels", body, content_encoding="gzip")
    assert response.status == 400 and text in response.parse_json()["message"]
