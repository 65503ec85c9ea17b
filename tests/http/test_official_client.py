"""The server against Connect's own Python client, which is given only the proto."""

import pytest
from connectrpc.client import ConnectClientSync
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.compression.gzip import GzipCompression
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from google.rpc.error_details_pb2 import ErrorInfo

from amserve.v1 import amserve_pb2 as pb

# By whether the client and the server stream.
STREAM_TYPES = {
    (False, False): ("execute_unary", StreamType.UNARY),
    (True, False): ("execute_client_stream", StreamType.CLIENT_STREAM),
    (False, True): ("execute_server_stream", StreamType.SERVER_STREAM),
    (True, True): ("execute_bidi_stream", StreamType.BIDI_STREAM),
}
METHODS = {
    method.name: method
    for service in pb.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


@pytest.mark.parametrize("compression", [None, GzipCompression()], ids=["identity", "gzip"])
@pytest.mark.parametrize("create_codec", [google_protobuf_binary_codec, google_protobuf_json_codec])
def test_official_client_calls_every_method(http_server, grpc_db, create_codec, compression):
    def call_method(name, *parts, **fields):
        method = METHODS[name]
        called_names.add(name)
        types = [getattr(pb, item.name) for item in (method.input_type, method.output_type)]
        execute_name, stream_type = STREAM_TYPES[method.client_streaming, method.server_streaming]
        service_name = method.containing_service.full_name
        info = MethodInfo(
            name=name,
            service_name=service_name,
            input=types[0],
            output=types[1],
            idempotency_level=IdempotencyLevel.UNKNOWN,
            stream_type=stream_type,
        )
        request = iter(parts) if parts else types[0](**fields)
        return getattr(client, execute_name)(request=request, method=info, timeout_ms=60_000)

    called_names, url = set(), http_server.http_address
    with ConnectClientSync(url, codec=create_codec(), send_compression=compression) as client:
        call_method("Create", channel="d", kind="elm", options={"key_dim": 2})
        keys, labels = pb.Vectors(floats=[1, 0, 0, 1], dim=2), pb.Tags(texts=["a", "b"])
        call_method("Train", channel="d", keys=keys, labels=labels)
        ids = call_method("Store", channel="d", keys=keys, labels=labels).ids
        assert call_method("Recall", channel="d", cues=keys).labels == labels
        assert call_method("Get", channel="d", ids=ids).keys == keys
        assert call_method("Scan", channel="d").labels == labels
        first, second = pb.Tag(text="a"), pb.Tag(text="z")
        call_method("RenameLabel", channel="d", label=first, new_label=second)
        assert call_method("Update", channel="d", ids=ids, labels=labels).updated == 2
        assert call_method("DropLabel", channel="d", label=second).deleted == 0
        call_method("Configure", channel="d", options={"min_score": 0.5})
        examples = {"cues": pb.Vectors(floats=[1, 0] * 9, dim=2), "labels": {"texts": ["a"] * 9}}
        assert call_method("Calibrate", channel="d", **examples, max_error=0.5).min_score == 1
        assert call_method("ListScopes", channel="d").counts == [2]
        assert call_method("DropScope", channel="c", scope=second).deleted == 0
        call_method("SetAlias", channel="alias", target="d")
        assert call_method("Stats", channel="alias").cues == 2
        call_method("DropAlias", channel="alias")
        chunks = [chunk.data for chunk in call_method("Snapshot", channel="d")]
        assert call_method("Delete", channel="d", ids=ids).deleted == 2
        assert call_method("Checkpoint", channel="d").position
        call_method("Restore", *(pb.RestoreRequest(channel="e", data=data) for data in chunks))
        assert call_method("Count", channel="e").count == 2
        assert call_method("Info", channel="e").info.key_dim == 2
        calls = [pb.Call(call_id=7, count=pb.CountRequest(channel="c"))]
        (message,) = call_method("Stream", pb.StreamRequest(calls=calls))
        assert (message.replies[0].call_id, message.replies[0].counted.count) == (7, 3)
        call_method("Drop", channel="d")
        assert call_method("Channels").names == ["c", "e"]
        for name in ("Count", "Snapshot"):
            with pytest.raises(ConnectError) as caught:
                list(call_method(name, channel="d"))
            assert caught.value.code == Code.NOT_FOUND
            assert ErrorInfo.FromString(caught.value.details[0].message_bytes).reason == "NOT_FOUND"
    assert called_names == set(METHODS)
