"""Fuzzing of the framing and the codecs, each against an independent implementation."""

import asyncio
import json
from contextlib import suppress

import httptools
import numpy as np
import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st

from amserve.api.errors import InvalidArgument
from amserve.api.messages import RecallRequest, RecallResponse, slice_rows
from amserve.kernels.recall_wire import decode_recall_request, encode_recall_reply
from amserve.server.config import ServerConfig
from amserve.server.http import json_codec
from amserve.server.http.body import ChunkedDecoder
from amserve.server.http.connection import HttpConnection
from amserve.server.http.request_head import HeadParser
from amserve.server.keys import ApiKeys
from amserve.transport.codecs import REQUEST_CODECS, to_proto
from amserve.v1 import amserve_pb2 as pb
from tests.http.raw_client import encode_chunks, encode_request

thoroughly = settings(max_examples=250)
tokens = st.sampled_from([b"\r\n", b"\r\n\r\n", b"\n", b"0", b";", b" ", b":", b"\xff", b"[", b","])
fragments = tokens | st.binary(max_size=3)
bodies = st.lists(fragments, max_size=8).map(b"".join)
identifiers = st.text(max_size=4) | st.integers(-(1 << 63), (1 << 63) - 1)


@st.composite
def mutate_bytes(draw, strategy):
    data = draw(strategy)
    for _ in range(draw(st.integers(0, 2))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(fragments) + data[start + draw(st.integers(0, 2)) :]
    return data


@st.composite
def encode_any_request(draw):
    if draw(st.booleans()):
        return encode_request("Data/Count", draw(bodies))
    chunks = encode_chunks(*draw(st.lists(bodies, max_size=3)))
    trailer = draw(st.sampled_from([b"", b"a: b\r\n"]))
    body = chunks[:-2] + trailer + b"\r\n"
    return encode_request("Data/Count", body, transfer_encoding="chunked")


class BodyRecorder:
    """Is both the transport and the handler of a connection, and records the whole bodies."""

    def __init__(self):
        self.bodies = []

    def __getattr__(self, name):
        return lambda *_: None

    def handle_small_request(self, connection, head, body):
        self.bodies.append(body)
        connection.send_response(b"", b"")

    def handle_request(self, connection, head):
        async def read_body():
            body = b""
            with suppress(InvalidArgument):
                while data := await connection.read_body():
                    body += data
                self.bodies += [body] * (not head.error)
            connection.send_response(b"", b"")

        connection.start_task(read_body())


def parse_with_connection(segments):
    async def feed_segments():
        recorder = BodyRecorder()
        connection = HttpConnection(HeadParser(ApiKeys(ServerConfig()), None), recorder, id)
        connection.connection_made(recorder)
        for segment in filter(None, segments):
            connection.data_received(segment)
            await asyncio.sleep(0)
        for _ in range(100):
            await asyncio.sleep(0)
        return recorder.bodies

    return asyncio.run(feed_segments())


def parse_with_llhttp(data):
    class Callbacks:
        def on_body(self, body):
            parsed_bodies[-1] += body

        def on_message_complete(self):
            parsed_bodies.append(b"")

    parsed_bodies = [b""]
    with suppress(httptools.HttpParserError):
        httptools.HttpRequestParser(Callbacks()).feed_data(data)
    return parsed_bodies[:-1]


def split_at(data, offsets):
    offsets = sorted(offset % (len(data) + 1) for offset in offsets)
    return [data[start:stop] for start, stop in zip([0, *offsets], [*offsets, None], strict=True)]


pipelines = st.lists(encode_any_request(), min_size=1, max_size=4)
cut_offsets = st.lists(st.integers(0, 1000), max_size=8)


@thoroughly
@given(pipelines, cut_offsets)
def test_pipelined_requests_are_framed_however_they_are_segmented(requests, offsets):
    expected = parse_with_llhttp(data := b"".join(requests))
    assert len(expected) == len(requests)
    assert parse_with_connection(split_at(data, offsets)) == expected
    assert parse_with_connection(requests * 2) == expected * 2


@thoroughly
@given(mutate_bytes(pipelines.map(b"".join)), cut_offsets)
def test_corrupt_input_yields_no_request_that_llhttp_would_frame_differently(data, offsets):
    actual = parse_with_connection(split_at(data, offsets))
    assert actual == parse_with_llhttp(data)[: len(actual)]


@pytest.mark.parametrize(
    "data",
    [b"-1\r\n", b"0x1\r\n", b" 1\r\n", b"1\nx\r\n", b"1\r\nxy\r\n", b"0\r\nx\r\n", b"1" * 20_000],
    ids=lambda data: repr(data[:10]),
)
def test_malformed_chunk_is_rejected(data):
    decoder, buffer = ChunkedDecoder(), bytearray(data)
    with pytest.raises(InvalidArgument):
        while decoder.take_data(buffer):
            pass


recall_requests = st.builds(
    RecallRequest,
    channel=st.text(min_size=1, max_size=4),
    cues=st.tuples(st.integers(1, 2), st.integers(1, 3)).map(lambda s: np.ones(s, np.float32)),
    k=st.integers(0, 2000),
    min_score=st.none() | st.floats(),
    scope=st.none() | identifiers,
    options=st.none(),
    where=st.none() | st.text(max_size=4),
    max_staleness=st.floats(0, 10),
    min_position=st.integers(0, (1 << 64) - 1),
)


def serialize_message(message):
    return to_proto(message).SerializeToString()


@thoroughly
@given(recall_requests, st.data())
def test_recall_decoder_agrees_with_protobuf(request, data):
    encoded = serialize_message(request)
    assert decode_recall_request(encoded, RecallRequest) is not None
    for body in (encoded, data.draw(mutate_bytes(st.just(encoded))), encoded + encoded):
        if actual := decode_recall_request(body, RecallRequest):
            expected = REQUEST_CODECS["recall"].read(pb.RecallRequest.FromString(body))
            assert repr(actual) == repr(expected)
            assert actual.cues.tobytes() == expected.cues.tobytes()


@thoroughly
@given(st.data(), st.integers(1, 4), st.sampled_from([0, 1, 40, 1500]))
def test_recall_encoder_agrees_with_protobuf(data, row_count, value_dim):
    def draw_column(items):
        return data.draw(st.lists(st.none() | items, min_size=row_count, max_size=row_count))

    scores = np.linspace(-1, 1, row_count, dtype=np.float32)
    values = np.outer(scores, np.ones(value_dim, np.float32)) if value_dim else None
    columns = map(draw_column, (identifiers, identifiers, st.binary(max_size=200)))
    response = RecallResponse(scores, scores > 0, values, *columns)
    response.metadata = data.draw(st.sampled_from([None, draw_column(st.just('{"é":1}'))]))
    response.probabilities = data.draw(st.sampled_from([None, abs(scores)]))
    assert len(response.__struct_fields__) == 8, "add the new field to recall_wire.pyx"
    start = data.draw(st.integers(0, row_count - 1))
    stop = data.draw(st.integers(start + 1, row_count))
    expected = serialize_message(slice_rows(response, start, stop))
    assert encode_recall_reply(response, start, stop) == expected


def test_recall_encoder_declines_what_it_cannot_encode():
    def build_response(entry_id, payload):
        scores = np.ones(1, np.float32)
        return RecallResponse(scores, scores > 0, None, [entry_id], [None], [payload])

    assert encode_recall_reply(build_response(1 << 63, None), 0, 1) is None
    assert encode_recall_reply(build_response("\ud800", None), 0, 1) is None
    responses = [build_response(1, bytes(size)) for size in range(32_700, 32_800)]
    encoded = [encode_recall_reply(response, 0, 1) for response in responses]
    assert encoded[0] and not encoded[-1]
    for data, response in zip(encoded, responses, strict=True):
        assert data in (None, serialize_message(response))


# Protobuf's parser rejects the shortest decimal form of the largest float32.
floats = st.floats(-(2.0**127), 2.0**127, width=32) | st.sampled_from([np.nan, np.inf, -np.inf])
vectors = st.builds(pb.Vectors, floats=st.lists(floats), dim=st.integers(0, 3))
store_protos = st.builds(
    pb.StoreRequest,
    channel=st.text(max_size=4),
    keys=vectors,
    values=st.none() | st.builds(pb.Vectors, packed=st.binary()),
    ids=st.builds(pb.Tags, texts=st.lists(st.text(max_size=3)), numbers=st.just([-(1 << 63)])),
    labels=st.none() | st.builds(pb.Tags, kinds=st.lists(st.integers(0, 3))),
    ttl=st.lists(st.floats()),
    scope=st.none() | st.builds(pb.Tag, number=st.integers(0, 9)),
    request_id=st.text(max_size=3),
)


@settings(max_examples=100)
@given(store_protos, st.booleans())
def test_json_codec_agrees_with_protobuf(proto, has_proto_names):
    expected = json_format.MessageToJson(proto)
    text = json_format.MessageToJson(proto, preserving_proto_field_name=has_proto_names)
    parsed = json_codec.parse_json(pb.StoreRequest, text.encode())
    assert json_format.MessageToJson(parsed) == expected
    reparsed = json_format.Parse(json_codec.encode_json(parsed), pb.StoreRequest())
    assert json_format.MessageToJson(reparsed) == expected


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda items: (
        st.lists(items, max_size=3)
        | st.dictionaries(st.sampled_from(["floats", "dim", "texts", "count", "x"]), items)
    ),
    max_leaves=6,
)


@settings(max_examples=500)
@given(st.sampled_from([pb.StoreRequest, pb.RecallRequest, pb.CreateRequest, pb.Call]), st.data())
def test_any_json_is_parsed_or_rejected_as_invalid(proto_type, data):
    name = data.draw(st.sampled_from(list(proto_type.DESCRIPTOR.fields_by_name)))
    documents = json_values.map(lambda value: json.dumps({name: value}).encode())
    try:
        assert (
            type(json_codec.parse_json(proto_type, data.draw(mutate_bytes(documents))))
            is proto_type
        )
    except InvalidArgument as error:
        assert str(error).encode()


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ('{"min_scor": 1}', "unknown field `min_scor`"),
        ('{"cues": [[1, 2], [3]]}', "cues: the rows must have the same"),
        ('{"cues": [1, [2]]}', "cues: expected an array of numbers"),
        ('{"cues": {"floats": 1}}', "cues: floats: expected an array"),
        ('{"minScore": 1, "min_score": 1}', "set twice"),
        ('{"scope": {"text": "a", "number": 1}}', "set twice"),
        ('{"options": ' + "[" * 100_000, "not a JSON RecallRequest"),
        ('{"options": [' + "0," * 300_000 + "0]}", "has over 263,168 items"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_json_names_the_cause(body, text):
    with pytest.raises(InvalidArgument, match=text):
        json_codec.parse_json(pb.RecallRequest, body.encode())


def test_long_number_array_is_parsed_in_slices():
    numbers = np.random.default_rng(0).standard_normal(20_000, np.float32)
    proto = json_codec.parse_json(pb.RecallRequest, json.dumps({"cues": numbers.tolist()}).encode())
    assert np.array_equal(proto.cues.floats, numbers)
