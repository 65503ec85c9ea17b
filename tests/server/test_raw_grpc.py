"""The server, through generated gRPC stubs only."""

import queue

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.json_format import MessageToDict, ParseDict
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from amserve.v1 import amserve_pb2 as pb
from amserve.v1.amserve_pb2_grpc import AdminStub, DataStub
from tests.support.vectors import generate_unit_rows

KEY = {"floats": [1, 2, 3, 4]}


@pytest.fixture
def grpc_channel(server, remote):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        create = {"channel": "c", "kind": "total", "options": {"key_dim": 4, "value_dim": 2}}
        AdminStub(channel).Create(ParseDict(create, pb.CreateRequest()))
        yield channel


def build_store(**fields):
    fields = {"channel": "c", "keys": KEY, "values": {"floats": [5, 6]}, **fields}
    return ParseDict(fields, pb.StoreRequest())


def pack_vectors(rows):
    return pb.Vectors(packed=rows.astype("<f4").tobytes(), dim=rows.shape[1])


def send_calls(grpc_channel, *calls):
    messages = DataStub(grpc_channel).Stream(pb.StreamRequest(calls=[call]) for call in calls)
    return [reply for message in messages for reply in message.replies]


def test_float_list_vectors_round_trip(grpc_channel):
    stub = DataStub(grpc_channel)
    assert stub.Store(build_store(ids={"texts": ["a"]}, labels={"numbers": [7]})).position == 2
    reply = stub.Recall(ParseDict({"channel": "c", "cues": KEY}, pb.RecallRequest()))
    assert reply.values.floats == pytest.approx([5, 6], rel=1e-3)
    assert (reply.ids.texts, reply.labels.numbers, reply.found) == (["a"], [7], [True])
    reply = stub.Recall(pb.RecallRequest(channel="c", cues=pack_vectors(np.array([[1, 2, 3, 4]]))))
    assert np.frombuffer(reply.values.packed, "<f4") == pytest.approx([5, 6], rel=1e-3)
    page = MessageToDict(stub.Scan(pb.ScanRequest(channel="c")))
    assert page["keys"] == {**KEY, "dim": 4}
    assert stub.Count(pb.CountRequest(channel="c")).count == 1
    assert AdminStub(grpc_channel).Info(pb.InfoRequest(channel="c")).info.entries == 1


def test_request_id_is_applied_once(grpc_channel):
    stub = DataStub(grpc_channel)
    first = stub.Store(build_store(request_id="r"))
    stub.Delete(pb.DeleteRequest(channel="c", ids=first.ids))
    assert stub.Store(build_store(request_id="r")) == first
    assert stub.Count(pb.CountRequest(channel="c")).count == 0


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"channel": "missing"}, "NOT_FOUND", "'missing'"),
        ({"keys": {"floats": [1, 2, 3]}}, "INVALID_ARGUMENT", "expected 4, got 3"),
        ({"keys": {**KEY, "dim": 3}}, "INVALID_ARGUMENT", "not whole vectors"),
        ({"keys": {"packed": "AAAA"}}, "INVALID_ARGUMENT", "whole float32"),
        ({"ids": {"texts": ["a"], "numbers": [1]}}, "INVALID_ARGUMENT", "kinds must have"),
        ({"ids": {"texts": ["x"], "kinds": ["KIND_BIG_NUMBER"]}}, "INVALID_ARGUMENT", "decimal"),
        ({"payloads": {"absent": [3]}}, "INVALID_ARGUMENT", "index 3"),
        ({"scope": {}}, "INVALID_ARGUMENT", "a Tag must set"),
    ],
)
def test_errors_carry_error_info(grpc_channel, fields, code, cause):
    with pytest.raises(grpc.RpcError) as raised:
        DataStub(grpc_channel).Store(build_store(**fields))
    assert raised.value.code().name == code
    assert cause in raised.value.details()
    (streamed,) = send_calls(grpc_channel, pb.Call(call_id=9, store=build_store(**fields)))
    assert (streamed.call_id, streamed.error.reason) == (9, code)
    trailer = dict(raised.value.trailing_metadata())["grpc-status-details-bin"]
    for encoded in (trailer, streamed.error.SerializeToString()):
        status, info = status_pb2.Status.FromString(encoded), error_details_pb2.ErrorInfo()
        assert status.details[0].Unpack(info)
        assert (status.code, info.reason) == (grpc.StatusCode[code].value[0], code)
        assert info.domain == "amserve"


def test_stream_orders_writes_and_survives_errors(grpc_channel):
    calls = [
        pb.Call(
            call_id=call_id,
            store=build_store(ids={"numbers": [1]}, values={"floats": [call_id, 1]}),
        )
        for call_id in range(1, 40)
    ]
    by_id = {
        reply.call_id: reply
        for reply in send_calls(grpc_channel, *calls[:9], pb.Call(), *calls[9:])
    }
    assert by_id.pop(0).error.reason == "INVALID_ARGUMENT"
    assert [by_id[call_id].written.position for call_id in range(1, 40)] == list(range(2, 41))
    entry = DataStub(grpc_channel).Get(pb.GetRequest(channel="c", ids=pb.Tags(numbers=[1])))
    assert entry.values.floats == [39, 1]


def test_large_response_is_split_below_default_limit(grpc_channel, remote):
    remote.create("wide", kind="total", key_dim=4, value_dim=4096, capacity=1, density=2)
    recall = pb.RecallRequest(channel="wide", cues=pack_vectors(generate_unit_rows(400, 4)))
    parts = send_calls(grpc_channel, pb.Call(call_id=5, recall=recall))
    assert [part.more for part in parts] == [True] * (len(parts) - 1) + [False]
    assert {part.call_id for part in parts} == {5}
    assert sum(len(part.recalled.values.packed) for part in parts) == 400 * 4096 * 4


def test_multipart_write_is_atomic(grpc_channel):
    def build_part(call_id, key, more):
        return pb.Call(call_id=call_id, more=more, store=build_store(keys={"floats": key}))

    replies = send_calls(
        grpc_channel,
        build_part(1, [1, 0, 0, 0], True),
        build_part(2, [0, 1, 0, 0], True),  # never finished
        build_part(3, [0, 0, 1, 0], True),
        pb.Call(call_id=3, cancel=True),
        build_part(4, [0, 0, 0, 1], True),
        build_part(4, [0, 0, 1], False),
        build_part(1, [1, 1, 1, 1], False),
    )
    by_id = {reply.call_id: reply for reply in replies}
    assert by_id.keys() == {1, 4}
    assert len(by_id[1].written.ids.texts) == 2
    assert "width of keys" in by_id[4].error.message
    assert DataStub(grpc_channel).Count(pb.CountRequest(channel="c")).count == 2


def test_expired_request_is_not_applied(grpc_channel):
    (reply,) = send_calls(grpc_channel, pb.Call(call_id=1, timeout=1e-9, store=build_store()))
    assert reply.error.reason == "DEADLINE_EXCEEDED"
    assert DataStub(grpc_channel).Count(pb.CountRequest(channel="c")).count == 0


def test_slow_request_does_not_block_fast_request(grpc_channel, remote):
    channel = remote.create("slow", kind="total", key_dim=1024, density=256)
    channel.train(generate_unit_rows(1, 1024))
    slow = pb.RecallRequest(
        channel="slow", cues=pack_vectors(generate_unit_rows(100, 1024)), options={"passes": 32}
    )
    requests = queue.SimpleQueue()
    requests.put(pb.StreamRequest(calls=[pb.Call(call_id=1, recall=slow)]))
    requests.put(pb.StreamRequest(calls=[pb.Call(call_id=2, count=pb.CountRequest(channel="c"))]))
    stream = DataStub(grpc_channel).Stream(iter(requests.get, None))
    assert [next(stream).replies[0].call_id for _ in range(2)] == [2, 1]
    requests.put(None)


def test_health_and_reflection_services(grpc_channel):
    for service in ("", "amserve.v1.Data", "amserve.v1.Admin"):
        reply = health_pb2_grpc.HealthStub(grpc_channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    request_type = reflection_pb2.ServerReflectionRequest
    requests = [
        request_type(list_services=""),
        request_type(file_containing_symbol="google.rpc.ErrorInfo"),
    ]
    listing, lookup = reflection_pb2_grpc.ServerReflectionStub(grpc_channel).ServerReflectionInfo(
        iter(requests)
    )
    assert "amserve.v1.Data" in {service.name for service in listing.list_services_response.service}
    descriptor = lookup.file_descriptor_response.file_descriptor_proto[0]
    assert FileDescriptorProto.FromString(descriptor).package == "google.rpc"
