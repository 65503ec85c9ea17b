"""Error text fits in gRPC's headers, whatever its characters."""

import base64
from urllib.parse import quote

import grpc
import pytest

from amserve import InvalidArgument
from amserve.api.messages import CreateRequest
from amserve.transport.codecs import to_proto
from amserve.transport.error_codec import decode_error, encode_error
from amserve.transport.grpc_status import from_rpc_error
from amserve.v1.amserve_pb2_grpc import AdminStub
from tests.support.connections import open_grpc_channel


@pytest.mark.parametrize("character", ["a", "%", "é", "語", "😀", "\ud800"])
def test_status_is_under_the_header_limit(character):
    text = character * 5000
    proto = encode_error(InvalidArgument(text, argument=text, row=3))
    header_bytes = len(quote(proto.message)) + len(base64.b64encode(proto.SerializeToString()))
    assert header_bytes < 8192 - 1024  # the other headers need less than 1 KiB
    error = decode_error(proto)
    assert error.row == 3
    assert text.encode(errors="backslashreplace").startswith(error.detail.encode())


def test_long_non_ascii_error_reaches_a_unary_caller(server):
    request = to_proto(CreateRequest("c", "sparse", None, {"key_dim": 4, "😀" * 5000: 1}))
    with open_grpc_channel(server.address) as channel, pytest.raises(grpc.RpcError) as raised:
        AdminStub(channel).Create(request)
    assert isinstance(from_rpc_error(raised.value), InvalidArgument)
