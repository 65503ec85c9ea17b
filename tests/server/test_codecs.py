"""Round trips of requests and errors through the protobuf codecs."""

import copy
import pickle
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from google.rpc.status_pb2 import Status
from hypothesis import given
from hypothesis import strategies as st

import amserve
from amserve.api.messages import StoreRequest, concatenate_rows
from amserve.transport import grpc_status
from amserve.transport.chunking import split_message
from amserve.transport.codecs import REQUEST_CODECS, to_proto
from amserve.transport.error_codec import decode_error, encode_error

identifiers = (
    st.text(max_size=4) | st.integers(-(2**70), 2**70) | st.sampled_from([2**63 - 1, 2**63])
)
payloads = st.none() | st.binary(max_size=3) | st.just(bytes(2**20))


@given(
    rows=st.lists(st.tuples(identifiers, st.none() | identifiers, payloads), max_size=6),
    dim=st.sampled_from([1, 3, 2**18]),
    scope=st.none() | identifiers,
)
def test_store_request_round_trips(rows, dim, scope):
    keys = np.arange(len(rows) * dim, dtype=np.float32).reshape(-1, dim)
    ids, labels, row_payloads = ([row[column] for row in rows] for column in range(3))
    request = StoreRequest(
        "c", keys, -keys, labels, row_payloads, ids, np.ones(len(rows)), scope, request_id="r"
    )
    encoded = [to_proto(part).SerializeToString() for part, _ in split_message(request)]
    assert max(map(len, encoded)) < 3.5 * 2**20
    codec = REQUEST_CODECS["store"]
    decoded = concatenate_rows([codec.read(codec.proto.FromString(part)) for part in encoded])
    if not rows:
        request.ttl = None
    np.testing.assert_equal(msgspec.structs.asdict(decoded), msgspec.structs.asdict(request))


def test_proxy_status_is_a_transport_failure():
    def decode_trailer(proto):
        details = [("grpc-status-details-bin", proto.SerializeToString())]
        return grpc_status.from_rpc_error(SimpleNamespace(trailing_metadata=lambda: details))

    assert decode_trailer(Status(code=14, message="no healthy upstream")) is None
    assert type(decode_trailer(encode_error(amserve.NotFound("x")))) is amserve.NotFound


@pytest.mark.parametrize(
    "error",
    [
        amserve.KeyTooClose("are too similar", argument="keys", row=0, other_row=7, limit=0.99),
        amserve.InvalidArgument("is too small", argument="weights", row=3, limit=-1),
        amserve.InvalidArgument("is too large", argument="values", row=3, limit=1e15),
        amserve.CapacityExceeded("the channel is full", limit=np.int64(2**53 + 1)),
        amserve.CapacityExceeded("the channel is full", limit=float("inf")),
        amserve.WrongShard("the channel belongs to shard 2", shard=2, asked=1, shards=3),
    ],
)
def test_error_fields_survive_encoding_pickling_and_copying(error):
    for clone in (
        decode_error(encode_error(error)),
        pickle.loads(pickle.dumps(error)),
        copy.copy(error),
    ):
        assert (type(clone), str(clone), vars(clone)) == (type(error), str(error), vars(error))
