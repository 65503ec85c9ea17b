"""A queued request, and the conversion of its failures to public errors."""

import logging
import math
import time
from collections.abc import Callable, Hashable
from typing import Any

from amserve.api import messages
from amserve.api.errors import AmserveError, DeadlineExceeded
from amserve.api.messages import Request
from amserve.engine.idempotency import add_queue_time

logger = logging.getLogger(__name__)


class PendingCall:
    """A request that is queued or running.

    Args:
        parts: The request, in one or more parts that are concatenated by row.
        arrival_time: `time.perf_counter()` at its arrival.
        timeout: Seconds within which it must start. None or 0 means no limit.
        on_complete: Called once, on the event loop, with the response or the `AmserveError`.
        client: Identifies the connection, for fair scheduling.
        transport: The listener's name in the metrics.
        key_name: The name of the caller's API key, for the audit log.

    Attributes:
        cancelled: Set it to skip the request if it has not started, or to stop a sliced recall.
    """

    __slots__ = (
        "arrival_time",
        "cancelled",
        "client",
        "key_name",
        "on_complete",
        "parts",
        "request",
        "timeout",
        "transport",
    )

    def __init__(
        self,
        parts: list[Request],
        arrival_time: float,
        timeout: float | None,
        on_complete: Callable[[Any], object],
        client: Hashable,
        transport: str,
        key_name: str,
    ) -> None:
        self.transport = transport
        self.client = client
        self.parts = parts
        self.request = parts[0]
        self.arrival_time = arrival_time
        self.timeout = timeout or math.inf
        self.cancelled = False
        self.key_name = key_name
        self.on_complete = on_complete

    def prepare_request(self) -> Request | AmserveError:
        """Return the whole request, or the reason not to start it. Runs in a worker thread."""
        if self.cancelled:
            return self.build_deadline_error("was cancelled")
        if time.perf_counter() > self.arrival_time + self.timeout:
            return self.build_deadline_error(f"exceeded timeout={self.timeout:g} s")
        request = catch_errors(messages.concatenate_rows, self.parts)
        self.parts.clear()
        if not isinstance(request, AmserveError):
            self.request = add_queue_time(request, self.arrival_time)
        return request

    def build_deadline_error(self, cause: str) -> DeadlineExceeded:
        """Return the error for a call that is given up. `cause` is a predicate."""
        request = self.request
        return DeadlineExceeded(
            f"{request.verb} on channel {request.channel!r} {cause} while queued"
        )


def to_public_error(error: Exception) -> AmserveError:
    """Return the error to send to the client. An unexpected `error` is logged and not exposed."""
    if isinstance(error, AmserveError):
        return error
    logger.error("a call failed", exc_info=error)
    return AmserveError("internal server error; see the server's log")


def catch_errors[T](function: Callable[..., T], *arguments: Any) -> T | AmserveError:
    """Return `function(*arguments)`, or the public form of the error that it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        return to_public_error(error)
