"""One HTTP request and the decoding of its response, for each kind of call. No socket I/O."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from amserve.api.errors import AmserveError, InvalidArgument, Unavailable
from amserve.api.messages import RecallRequest, WriteResponse
from amserve.transport.chunking import PART_BYTES, estimate_message_bytes
from amserve.transport.codecs import RESPONSE_CODECS, copy_read_only_arrays, to_proto
from amserve.transport.connect_protocol import (
    END_STREAM_FLAG,
    FRAME_PREFIX,
    MAX_UNARY_RESPONSE_BYTES,
    METHODS,
    STREAM_PROTO,
    UNARY_PROTO,
    decode_error_object,
)
from amserve.transport.http_endpoint import Endpoint
from amserve.transport.http_response import ResponseReader, parse_json
from amserve.transport.merging import get_merge_key
from amserve.transport.multiplexer import Attempt, Multiplexer
from amserve.transport.retry import ConnectionLost, RetryState
from amserve.v1 import amserve_pb2 as pb

_UNARY_TYPE, _STREAM_TYPE = UNARY_PROTO.encode(), STREAM_PROTO.encode()
# A recall with more results is streamed, so that both ends convert its response in slices.
_MAX_UNARY_RESULTS = 4096
_MAX_CACHED_TEMPLATES = 1024
_RESPONSE_CODECS_BY_VERB = {
    verb: codec
    for verb, method in METHODS.items()
    for codec in RESPONSE_CODECS.values()
    if codec.proto.DESCRIPTOR is method.output_type
}


class Call:
    """A request and its response.

    Attributes:
        buffers: The bytes to send. An iterator produces them on demand.
    """

    buffers: Iterable[bytes]

    def consume_body(self, reader: ResponseReader) -> None:
        """Process the part of an incomplete response that has arrived."""

    def get_result(self, reader: ResponseReader) -> Any:
        """Return the result of the complete response, or raise its error."""
        raise NotImplementedError


class HealthCall(Call):
    """A GET request for `path`, whose result is the status code."""

    def __init__(self, endpoint: Endpoint, path: str = "/healthz") -> None:
        self.buffers = (endpoint.build_get_request(path),)

    def get_result(self, reader: ResponseReader) -> int:
        return reader.status


class _UnaryCall(Call):
    def __init__(self, verb: str, data: bytes) -> None:
        self.buffers = (data,)
        self._codec = _RESPONSE_CODECS_BY_VERB[verb]

    def get_result(self, reader: ResponseReader) -> Any:
        if not reader.is_successful(_UNARY_TYPE):
            raise reader.build_error()
        try:
            response = self._codec.read(self._codec.proto.FromString(b"".join(reader.chunks)))
        except DecodeError as error:
            raise _build_malformed_error(reader, error) from None
        return copy_read_only_arrays(response)


class _StreamingCall(Call):
    """A call of the streaming method `verb`, whose request is the serialized `messages`."""

    def __init__(self, endpoint: Endpoint, verb: str, messages: Iterable[bytes]) -> None:
        self.buffers = _generate_chunks(endpoint.heads[verb], messages)
        self._unparsed = bytearray()
        self._end_of_stream: Any = None
        self._outcome: Any = None

    def consume_body(self, reader: ResponseReader) -> None:
        if not reader.is_successful(_STREAM_TYPE):
            return
        unparsed = self._unparsed
        for chunk in reader.chunks:
            unparsed += chunk
        reader.chunks.clear()
        while len(unparsed) >= FRAME_PREFIX.size:
            flags, length = FRAME_PREFIX.unpack_from(unparsed)
            if len(unparsed) < (end := FRAME_PREFIX.size + length):
                break
            message = bytes(memoryview(unparsed)[FRAME_PREFIX.size : end])
            del unparsed[:end]
            if flags & END_STREAM_FLAG:
                self._end_of_stream = parse_json(message)
                continue
            try:
                self._receive_message(message)
            except DecodeError as error:
                raise _build_malformed_error(reader, error) from None

    def get_result(self, reader: ResponseReader) -> Any:
        if not reader.is_successful(_STREAM_TYPE):
            raise reader.build_error()
        self.consume_body(reader)
        outcome, end = self._outcome, self._end_of_stream
        if outcome is None:
            if not isinstance(end, dict):
                raise ConnectionLost(f"{reader.address} sent an incomplete stream")
            outcome = self._get_final_outcome(reader, end.get("error"))
        if isinstance(outcome, AmserveError):
            raise outcome
        return outcome

    def _receive_message(self, message: bytes) -> None:
        """Process one response message, and set `_outcome` if it decides the call."""
        raise NotImplementedError

    def _get_final_outcome(self, reader: ResponseReader, error_object: Any) -> Any:
        """Return the outcome of a call that no message decided."""
        error = decode_error_object(error_object)
        return error or ConnectionLost(f"{reader.address} closed the stream")


class MultipartCall(_StreamingCall):
    """A request or a response of any size, as the only call of a Stream RPC."""

    def __init__(self, endpoint: Endpoint, retry: RetryState) -> None:
        self._multiplexer = Multiplexer(lambda: None)
        self._attempt = Attempt(retry.request, retry.deadline, lambda _: None)
        self._multiplexer.add_attempt(self._attempt)
        super().__init__(endpoint, "stream", iter(self._multiplexer.pop_message, b""))

    def _receive_message(self, message: bytes) -> None:
        self._multiplexer.receive_message(message)
        self._outcome = self._attempt.outcome

    def _get_final_outcome(self, reader: ResponseReader, error_object: Any) -> Any:
        error = super()._get_final_outcome(reader, error_object)
        # The server is shutting down, so a retry may reach the restarted one.
        return ConnectionLost(*error.args) if type(error) is Unavailable else error


class SnapshotCall(_StreamingCall):
    """A download that replaces the contents of `file`."""

    def __init__(self, file: BinaryIO, endpoint: Endpoint, retry: RetryState) -> None:
        super().__init__(endpoint, "snapshot", [to_proto(retry.request).SerializeToString()])
        self._file = file
        file.seek(0)
        file.truncate()

    def _receive_message(self, message: bytes) -> None:
        self._file.write(pb.SnapshotChunk.FromString(message).data)

    def _get_final_outcome(self, reader: ResponseReader, error_object: Any) -> Any:
        return None if error_object is None else super()._get_final_outcome(reader, error_object)


class RestoreCall(_StreamingCall):
    """An upload of `file` from its start."""

    def __init__(self, file: BinaryIO, endpoint: Endpoint, retry: RetryState) -> None:
        def generate_messages() -> Iterator[bytes]:
            yield to_proto(retry.request).SerializeToString()
            file.seek(0)
            while data := file.read(PART_BYTES):
                yield pb.RestoreRequest(data=data).SerializeToString()

        super().__init__(endpoint, "restore", generate_messages())

    def _receive_message(self, message: bytes) -> None:
        self._outcome = WriteResponse(pb.WriteReply.FromString(message).position)


def build_call(endpoint: Endpoint, retry: RetryState) -> Call:
    """Return a unary call for `retry.request`, or a multipart call if it is large."""
    request = retry.request
    if type(request) is RecallRequest:
        cues = request.cues
        if len(cues) * request.k > _MAX_UNARY_RESULTS:
            return MultipartCall(endpoint, retry)
        if key := get_merge_key(request):
            templates, key = endpoint.recall_templates, (key, len(cues))
            if (template := templates.get(key)) is None:
                if len(templates) >= _MAX_CACHED_TEMPLATES:
                    templates.clear()
                template = templates[key] = _encode_recall_template(endpoint, request)
            return _UnaryCall("recall", cues.tobytes().join(template))
    if estimate_message_bytes(request) > PART_BYTES:
        return MultipartCall(endpoint, retry)
    body = to_proto(request).SerializeToString()
    return _UnaryCall(request.verb, _format_unary_request(endpoint, request.verb, body))


def build_cached_recall(endpoint: Endpoint, request: Any) -> Call | None:
    """Return the call for a recall that differs from an earlier valid one only in its cues."""
    template = endpoint.recall_templates.get((get_merge_key(request), len(request.cues)))
    return _UnaryCall("recall", request.cues.tobytes().join(template)) if template else None


def needs_multipart_call(error: AmserveError) -> bool:
    """Return whether `error` reports a response that is too large for a unary call."""
    return isinstance(error, InvalidArgument) and error.limit == MAX_UNARY_RESPONSE_BYTES


def _encode_recall_template(endpoint: Endpoint, request: RecallRequest) -> tuple[bytes, bytes]:
    """Return the parts of the HTTP request for `request` before and after the bytes of its cues.

    The fields are in ascending order, which the server's fast decoder requires.
    """
    proto = to_proto(request)
    data = _format_unary_request(endpoint, "recall", proto.SerializeToString())
    proto.ClearField("channel")
    proto.ClearField("cues")
    stop = len(data) - proto.ByteSize() - pb.Vectors(dim=request.cues.shape[1]).ByteSize()
    return data[: stop - request.cues.nbytes], data[stop:]


def _format_unary_request(endpoint: Endpoint, verb: str, body: bytes) -> bytes:
    return b"%b%d\r\n\r\n%b" % (endpoint.heads[verb], len(body), body)


def _generate_chunks(head: bytes, messages: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `head`, then a body in chunked transfer coding with one frame per message."""
    yield head
    for message in messages:
        prefix = FRAME_PREFIX.pack(0, len(message))
        yield b"".join([b"%x\r\n" % (len(prefix) + len(message)), prefix, message, b"\r\n"])
    yield b"0\r\n\r\n"


def _build_malformed_error(reader: ResponseReader, error: DecodeError) -> Unavailable:
    return Unavailable(f"{reader.address} sent a malformed response: {error}")
