"""The client's state machine for one stream: batching of requests and matching of responses.

It does no I/O. One thread or task sends and one receives at a time; any may add or cancel requests.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import msgspec

from amserve.api import messages
from amserve.api.errors import AmserveError
from amserve.api.messages import Request, concatenate_rows, slice_rows
from amserve.transport.chunking import MESSAGE_BYTES, split_message
from amserve.transport.codecs import RESPONSE_CODECS, copy_read_only_arrays
from amserve.transport.envelope import encode_envelope
from amserve.transport.error_codec import decode_error
from amserve.transport.merging import (
    MAX_MERGED_REQUESTS,
    depends_on_batch,
    get_merge_key,
    split_response,
)
from amserve.transport.retry import get_remaining_seconds
from amserve.v1 import amserve_pb2 as pb

# Further requests queue in the client rather than in the server's memory.
_MAX_IN_FLIGHT = 256


class Attempt(msgspec.Struct, eq=False):
    """One attempt at a request.

    Attributes:
        request: The request to send.
        deadline: The `time.monotonic()` at which it times out, or None.
        notify: Called with None to wake the caller.
        outcome: Once `done` is true, the response or the `AmserveError`.
    """

    request: Request
    deadline: float | None
    notify: Callable[[None], object]
    done: bool = False
    outcome: Any = None
    can_merge: bool = True
    call_id: int = 0
    queued_at: float = msgspec.field(default_factory=time.monotonic)


class _InFlightRequest(msgspec.Struct):
    """A request that has been sent. It has several `attempts` if it is a merged recall."""

    attempts: list[Attempt]
    is_multipart: bool = False
    response_parts: list[Any] = msgspec.field(default_factory=list)


class Multiplexer:
    """Carries concurrent requests on one stream.

    Args:
        wake_sender: Called when `pop_message` may have something to return.

    Attributes:
        failure: The error that ended the stream, or None while it is open.
    """

    def __init__(self, wake_sender: Callable[[], object]) -> None:
        self.failure: AmserveError | None = None
        self._wake_sender = wake_sender
        self._incomplete: set[Attempt] = set()
        self._send_queue: deque[Attempt] = deque()
        self._cancelled_ids: deque[int] = deque()
        self._in_flight: dict[int, _InFlightRequest] = {}
        # Multipart requests are sent one at a time, interleaved with the small requests.
        self._uploads: deque[tuple[int, Iterator[tuple[Request, bool]]]] = deque()
        self._call_ids = itertools.count(1)

    @property
    def has_pending_attempts(self) -> bool:
        """Whether any attempt is queued or awaits its response."""
        return bool(self._incomplete)

    def add_attempt(self, attempt: Attempt) -> None:
        """Queue `attempt`, or complete it with `failure` if the stream has ended."""
        self._incomplete.add(attempt)
        if self.failure:
            self._complete_attempt(attempt, self.failure)
        else:
            self._send_queue.append(attempt)
            self._wake_sender()

    def cancel_attempt(self, attempt: Attempt) -> None:
        """Abandon `attempt`, and cancel its request on the server if no other caller shares it."""
        self._complete_attempt(attempt, None)
        in_flight = self._in_flight.get(attempt.call_id)
        if in_flight and all(other.done for other in in_flight.attempts):
            self._in_flight.pop(attempt.call_id, None)
            self._cancelled_ids.append(attempt.call_id)
            self._wake_sender()

    def fail_attempts(self, error: AmserveError) -> None:
        """End the stream: complete all current and future attempts with the first `error`."""
        self.failure = self.failure or error
        for attempt in list(self._incomplete):
            self._complete_attempt(attempt, self.failure)

    def pop_message(self) -> bytes:
        """Return the next serialized StreamRequest, or empty bytes if there is nothing to send."""
        envelopes: list[bytes] = []
        size = 0
        while self._cancelled_ids:
            cancellation = pb.Call(call_id=self._cancelled_ids.popleft(), cancel=True)
            envelopes.append(pb.StreamRequest(calls=[cancellation]).SerializeToString())
        for attempts in self._pop_batches():
            if size >= MESSAGE_BYTES:
                self._send_queue.extendleft(reversed(attempts))
                break
            envelopes.append(self._start_request(attempts))
            size += len(envelopes[-1])
        while self._uploads and size < MESSAGE_BYTES:
            call_id, parts = self._uploads[0]
            if call_id in self._in_flight and (part := next(parts, None)):
                envelopes.append(encode_envelope(call_id, *part))
                size += len(envelopes[-1])
            else:
                self._uploads.popleft()
        return b"".join(envelopes)

    def receive_message(self, data: bytes) -> None:
        """Complete the attempts whose responses end in the serialized StreamReply `data`."""
        for reply in pb.StreamReply.FromString(data).replies:
            in_flight = self._in_flight.get(reply.call_id)
            if in_flight is None:
                continue
            name = reply.WhichOneof("result")
            if name == "error":
                self._deliver_error(in_flight.attempts, decode_error(reply.error))
                if in_flight.is_multipart:  # the server may be waiting for the remaining parts
                    self._cancelled_ids.append(reply.call_id)
            else:
                in_flight.response_parts.append(RESPONSE_CODECS[name].read(getattr(reply, name)))
                if reply.more:
                    continue
                response = concatenate_rows(in_flight.response_parts)
                self._deliver_response(in_flight.attempts, response)
            self._in_flight.pop(reply.call_id, None)
        if self._send_queue or self._cancelled_ids:
            self._wake_sender()

    def _pop_batches(self) -> Iterator[list[Attempt]]:
        """Yield the queued attempts in order, except that compatible recalls are grouped."""
        queue = self._send_queue
        while queue and len(self._in_flight) < _MAX_IN_FLIGHT:
            batch = [queue.popleft()]
            if batch[0].done:
                continue
            if queue and (key := _get_merge_key(batch[0])):
                skipped: list[Attempt] = []
                for _ in range(min(len(queue), MAX_MERGED_REQUESTS - 1)):
                    attempt = queue.popleft()
                    (batch if _get_merge_key(attempt) == key else skipped).append(attempt)
                queue.extendleft(reversed(skipped))
            yield batch

    def _start_request(self, attempts: list[Attempt]) -> bytes:
        """Register `attempts` as one in-flight request, and return its first envelope."""
        call_id = next(self._call_ids)
        in_flight = self._in_flight[call_id] = _InFlightRequest(attempts)
        for attempt in attempts:
            attempt.call_id = call_id
        request = attempts[0].request
        if len(attempts) > 1:
            request = concatenate_rows([attempt.request for attempt in attempts])
        if isinstance(request, messages.MutationRequest) and request.retry_age:
            request.retry_age += time.monotonic() - attempts[0].queued_at
        parts = split_message(request)
        first_part, has_more = next(parts)
        if has_more:
            in_flight.is_multipart = True
            # An empty first part reserves no server memory while the upload is queued here.
            self._uploads.append((call_id, itertools.chain([(first_part, has_more)], parts)))
            first_part = slice_rows(first_part, 0, 0)
        timeout = get_remaining_seconds(attempts[-1].deadline) or 0
        return encode_envelope(call_id, first_part, has_more, timeout)

    def _deliver_response(self, attempts: list[Attempt], response: Any) -> None:
        copy_read_only_arrays(response)
        if len(attempts) == 1:
            self._complete_attempt(attempts[0], response)
            return
        parts = split_response([attempt.request for attempt in attempts], response)
        for attempt, part in zip(attempts, parts, strict=True):
            self._complete_attempt(attempt, part)

    def _deliver_error(self, attempts: list[Attempt], error: AmserveError) -> None:
        if len(attempts) > 1 and depends_on_batch(error):
            for attempt in attempts:
                attempt.can_merge = False
            self._send_queue.extend(attempts)
            return
        for attempt in attempts:
            self._complete_attempt(attempt, error)

    def _complete_attempt(self, attempt: Attempt, outcome: Any) -> None:
        self._incomplete.discard(attempt)
        if not attempt.done:
            attempt.outcome, attempt.done = outcome, True
            attempt.notify(None)


def _get_merge_key(attempt: Attempt) -> Hashable:
    """Return a key that is equal for recalls that can share a batch, or None for other requests."""
    return get_merge_key(attempt.request) if attempt.can_merge else None
