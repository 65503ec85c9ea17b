"""The retry policy: failover, capped exponential backoff with jitter, and deadlines."""

import copy
import random
import time

from amserve.api.errors import (
    AmserveError,
    CutOff,
    DeadlineExceeded,
    NotFound,
    Overloaded,
    Unavailable,
    WrongShard,
)
from amserve.api.messages import MutationRequest, Request, ensure_request_id
from amserve.api.validation import check_request
from amserve.transport.routing import ShardRouter

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.005, 0.25
# A private generator leaves the caller's global random state alone.
_jitter = random.Random()


class ConnectionLost(Unavailable):
    """The request may or may not have been applied. Callers receive a plain Unavailable."""


class StaleConnection(ConnectionLost):
    """A reused connection closed before any response, probably because it had been idle."""


def get_remaining_seconds(deadline: float | None) -> float | None:
    """Return the time until the monotonic `deadline`, or None. Never 0, which means no timeout."""
    return deadline and max(deadline - time.monotonic(), 1e-6)


class RetryState:
    """The state of one request across its attempts.

    Construction validates the request and gives a mutation a request id, so that at most one
    attempt is applied.

    Attributes:
        request: The request to send.
        address: The server for the next attempt.
        deadline: The `time.monotonic()` at which the request times out, or None.
    """

    # Class-level defaults, which a request that succeeds at once never assigns.
    _first_failure_time: float | None = None
    _backoff_seconds = 0.0
    _server_error: AmserveError | None = None
    _has_reconnected = False
    _alias = ""  # the name that another shard's `request.channel` has replaced
    _missing_target = ""

    def __init__(self, request: Request, router: ShardRouter) -> None:
        check_request(request)
        ensure_request_id(request)
        self.request = request
        self.address = router.select_address(request)
        self._router = router
        self._start_time = time.monotonic()
        timeout = router.settings.timeout
        self.deadline = timeout and self._start_time + timeout

    def restart_timeout(self, start_time: float | None = None) -> None:
        """Count the timeout from the monotonic `start_time`, or from the present."""
        timeout = self._router.settings.timeout
        self.deadline = timeout and (start_time or time.monotonic()) + timeout

    def update_retry_age(self) -> None:
        """Add the time that a retried mutation has spent queued to its `retry_age`."""
        if isinstance(self.request, MutationRequest) and self.request.retry_age:
            self.request.retry_age = time.monotonic() - self._start_time

    def record_success[T](self, response: T) -> T:
        """Update the router from `response`, and return `response`."""
        self._router.record_response(self.address, self.request, response)
        return response

    def record_timeout(self, last_error: AmserveError | None = None) -> DeadlineExceeded:
        """Mark the server as failed, and return the error to raise, which quotes `last_error`."""
        self._router.record_failure(self.address)
        timeout, cause = self._router.settings.timeout, f" ({last_error})" if last_error else ""
        return DeadlineExceeded(
            f"{self.request.verb} on {self.address} exceeded timeout={timeout:g} s{cause}",
            argument="timeout",
            limit=timeout,
        )

    def prepare_retry(self, error: AmserveError) -> float:
        """Set `address` for the attempt after `error`, and return the seconds to wait first.

        Raises:
            AmserveError: `error` is not retryable, or `timeout` or `retry_for` has elapsed.
        """
        now, request, router = time.monotonic(), self.request, self._router
        if self._redirect_request(error):
            self.address = router.select_address(request)
            return 0
        if not isinstance(error, ConnectionLost | CutOff | Overloaded):
            raise copy.copy(error) from None  # several callers may share the instance
        if self.deadline and now + self._backoff_seconds >= self.deadline:
            raise self.record_timeout(error) from None
        if isinstance(error, StaleConnection) and not self._has_reconnected:
            self._has_reconnected = True  # not a failure of the server, so `retry_for` is unused
            if isinstance(request, MutationRequest):
                request.retry_age = now - self._start_time
            return 0
        delay = self._backoff_seconds * _jitter.uniform(0.5, 1)
        may_have_applied = not isinstance(error, Overloaded)
        if may_have_applied:
            router.record_failure(self.address)
        if isinstance(request, MutationRequest) and (request.retry_age or may_have_applied):
            request.retry_age = now + delay - self._start_time
        self._first_failure_time = self._first_failure_time or now
        if not isinstance(error, ConnectionLost):
            self._server_error = error  # more informative than another replica being unreachable
        if now - self._first_failure_time >= router.settings.retry_for:
            raise copy.copy(self._server_error or Unavailable(*error.args)) from None
        doubled = max(2 * self._backoff_seconds, _MIN_BACKOFF_SECONDS)
        self._backoff_seconds = min(doubled, _MAX_BACKOFF_SECONDS)
        self.address = router.select_address(request)
        return delay

    def _redirect_request(self, error: AmserveError) -> bool:
        """Return whether `error` sends the request to another shard or name, and set that name."""
        request, alias = self.request, self._alias
        if isinstance(error, NotFound) and alias:
            # The alias may have been switched, and its previous channel dropped, since it was read.
            self._missing_target, self._alias, request.channel = request.channel, "", alias
            return True
        if not isinstance(error, WrongShard):
            return False
        if target := error.target:
            if alias or target == self._missing_target:  # shards cannot prevent a cycle of aliases
                alias, target = (alias, request.channel) if alias else (request.channel, target)
                raise NotFound(f"there is no channel {target!r} behind the alias {alias!r}")
            self._alias, request.channel = request.channel, target
        return self._router.record_wrong_shard(self.address, error)
