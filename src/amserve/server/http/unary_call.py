"""The encoding of one unary call's request and response."""

from time import perf_counter
from typing import Any

from amserve.api.conversion import Buffer
from amserve.api.errors import AmserveError
from amserve.api.messages import Message, RecallRequest, RecallResponse, Request
from amserve.kernels.recall_wire import decode_recall_request, encode_recall_reply
from amserve.server.admission import Permit
from amserve.server.authorization import Caller
from amserve.server.http import json_codec
from amserve.server.http.connection import HttpConnection
from amserve.server.http.request_head import RequestHead
from amserve.server.http.responses import encode_error_response
from amserve.server.unary_response import encode_large_response, is_small_response
from amserve.transport.codecs import (
    CODECS_BY_TYPE,
    REQUEST_CODECS,
    parse_proto,
    requests_packed_vectors,
    to_proto,
)


class UnaryCall:
    """One unary call, from its head to its response.

    Attributes:
        request: The decoded body.
        packed: Whether the vectors of its response are bytes rather than float lists.
        permit: Its admission, or None while it needs none.
    """

    __slots__ = ("arrival_time", "caller", "connection", "head", "packed", "permit", "request")
    request: Request
    packed: bool

    def __init__(self, connection: HttpConnection, head: RequestHead) -> None:
        self.connection = connection
        self.head = head
        self.caller = Caller("http", connection, head.key_digest)
        self.permit: Permit | None = None
        self.arrival_time = perf_counter()

    def decode_body(self, body: bytes) -> None:
        """Set `request` and `packed` from `body`, or raise InvalidArgument."""
        head = self.head
        is_binary_recall = head.verb == "recall" and not head.is_json
        if is_binary_recall and (request := decode_recall_request(body, RecallRequest)):
            self.request, self.packed = request, True
            return
        codec = REQUEST_CODECS[head.verb]
        proto = (json_codec.parse_json if head.is_json else parse_proto)(codec.proto, body)
        self.request, self.packed = codec.read(proto), requests_packed_vectors(proto)

    def release_permit(self) -> None:
        """Release the call's slot and memory, if it holds any."""
        if self.permit:
            self.permit.release()

    def try_send_rows(self, response: RecallResponse, start: int, stop: int) -> bool:
        """Send the rows `start` to `stop` of `response` and return true, if they are simple."""
        head = self.head
        if head.is_json or not self.packed:
            return False
        if body := encode_recall_reply(response, start, stop):
            self.connection.send_response(head.response_head, body)
        return bool(body)

    def try_send_outcome(self, outcome: Any) -> bool:
        """Send `outcome` and return true, if it is an error or a small response."""
        if isinstance(outcome, AmserveError):
            self.connection.send_response(*encode_error_response(outcome))
        elif outcome is None or not is_small_response(outcome):
            return False
        else:
            proto = to_proto(outcome, self.packed)
            body = json_codec.encode_json(proto) if self.head.is_json else proto.SerializeToString()
            self.connection.send_response(self.head.response_head, body)
        return True

    def encode_large_response(self, response: Message) -> list[Buffer]:
        """Return the body for `response`. Run it in a thread."""
        buffers = encode_large_response(response, self.packed)
        if not self.head.is_json:
            return buffers
        proto = CODECS_BY_TYPE[type(response)].proto.FromString(b"".join(buffers))
        return [json_codec.encode_json(proto)]
