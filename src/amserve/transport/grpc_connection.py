"""The blocking gRPC connection: all threads share one long-lived stream per server."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from amserve.api.errors import AmserveError, Unavailable
from amserve.api.messages import ListChannelsRequest, Request, RestoreRequest, WriteResponse
from amserve.runtime.signals import DeferredSignals
from amserve.transport.grpc_channel import (
    build_metadata,
    check_not_forked,
    create_channel,
    is_forked,
)
from amserve.transport.grpc_options import STREAM_METHOD
from amserve.transport.grpc_status import classify_rpc_error
from amserve.transport.grpc_transfer import download_snapshot, upload_snapshot
from amserve.transport.multiplexer import Attempt, Multiplexer
from amserve.transport.retry import ConnectionLost, RetryState, get_remaining_seconds
from amserve.transport.routing import ShardRouter
from amserve.transport.settings import ConnectionSettings

# Used as a semaphore, because SimpleQueue is implemented in C and threading.Semaphore is not.
type _WakeQueue = SimpleQueue[None]

# Keeps the watchdog from spinning on a deadline that has passed.
_MIN_WATCHDOG_SECONDS = 0.005
# How often the background reader looks for responses that no caller is reading.
_BACKGROUND_READ_SECONDS = 0.1


class _Stream:
    """One Stream RPC, read with the leader/followers pattern.

    One waiting caller reads the responses for all, which saves a single caller a thread switch.
    While no caller waits, a background thread reads, so that the server holds no unread response.
    """

    def __init__(self, channel: Any, address: str, settings: ConnectionSettings) -> None:
        self._address = address
        self._sender_wakeups: _WakeQueue = SimpleQueue()
        self.multiplexer = Multiplexer(lambda: self._sender_wakeups.put(None))
        self._waiters: dict[Attempt, None] = {}  # an ordered set
        self._read_lock = threading.Lock()
        self._leader: Attempt | None = None
        self._closed = threading.Event()
        self._has_background_reader = self._has_cancelled = False
        self._rpc: Any = channel.stream_stream(STREAM_METHOD)(
            self._generate_messages(), metadata=build_metadata(settings)
        )
        if timeout := settings.timeout:
            threading.Thread(target=self._run_watchdog, args=[timeout], daemon=True).start()

    def wait_for_outcome(self, attempt: Attempt, wakeups: _WakeQueue) -> bool:
        """Block until `attempt` completes or its deadline passes. Return whether it completed."""
        with DeferredSignals(self._abort_stream):
            self._waiters[attempt] = None
            try:
                while not attempt.done:
                    if self._read_lock.acquire(blocking=False):
                        self._leader = attempt
                        self._read_until(lambda: attempt.done)
                    else:
                        wakeups.get(timeout=get_remaining_seconds(attempt.deadline))
                return True
            except Empty:
                return False
            except BaseException:
                self._abort_stream()  # a read may be incomplete
                raise
            finally:
                del self._waiters[attempt]
                if not attempt.done:
                    self.cancel_attempt(attempt)
                    self.start_background_reader()
                if self._waiters:
                    self._promote_follower()

    def cancel_attempt(self, attempt: Attempt) -> None:
        """Cancel `attempt` on the server. Takes no lock, so a finalizer may call it."""
        self.multiplexer.cancel_attempt(attempt)
        self._has_cancelled = True

    def start_background_reader(self) -> None:
        """Start reading the responses that no caller waits for. Idempotent."""
        if not self._has_background_reader:
            self._has_background_reader = True
            threading.Thread(target=self._run_background_reader, daemon=True).start()

    def close(self, error: AmserveError) -> None:
        self.multiplexer.fail_attempts(error)
        self._closed.set()
        self._sender_wakeups.put(None)
        self._rpc.cancel()

    def _abort_stream(self) -> None:
        """Make all callers retry on a new stream."""
        error = ConnectionLost("a caller on the stream was interrupted")
        self.multiplexer.fail_attempts(error)
        # In a signal handler, this thread may hold a gRPC lock that `close` needs.
        threading.Thread(target=self.close, args=[error], daemon=True).start()

    def _generate_messages(self) -> Iterator[bytes]:
        while not self.multiplexer.failure:
            while message := self.multiplexer.pop_message():
                yield message
            self._sender_wakeups.get()

    def _promote_follower(self) -> None:
        if not self._read_lock.locked():
            for follower in list(self._waiters):
                if not follower.done:
                    follower.notify(None)
                    break

    def _run_background_reader(self) -> None:
        while not self._closed.wait(_BACKGROUND_READ_SECONDS):
            # A server that is blocked on sending a cancelled response reads no cancellation.
            has_unread = self._has_cancelled or self.multiplexer.has_pending_attempts
            if has_unread and not self._waiters and self._read_lock.acquire(blocking=False):
                self._has_cancelled = False
                self._read_until(lambda: self._waiters)
                self._promote_follower()

    def _read_until(self, should_stop: Callable[[], object]) -> None:
        """Deliver responses until `should_stop()`, then release the read lock."""
        try:
            while not should_stop():
                self.multiplexer.receive_message(next(self._rpc))
        except (grpc.RpcError, StopIteration) as error:
            rpc_error = error if isinstance(error, grpc.RpcError) else None
            self.close(classify_rpc_error(rpc_error, self._address))
        finally:
            self._leader = None
            self._read_lock.release()

    def _run_watchdog(self, timeout: float) -> None:
        """Close the stream when the leader's deadline passes, since gRPC's read has no timeout."""
        interval = timeout
        while not self._closed.wait(interval):
            deadlines = [attempt.deadline or 0 for attempt in list(self._waiters)]
            now, leader = time.monotonic(), self._leader
            if leader and not leader.done and now >= (leader.deadline or 0):
                self.close(ConnectionLost("the server is not responding"))
            interval = max(min(deadlines, default=now + timeout / 4) - now, _MIN_WATCHDOG_SECONDS)


class _SubmittedRequest:
    """A function that waits for the response to `attempt`. Discarding it cancels the request."""

    def __init__(self, stream: _Stream, attempt: Attempt, wait: Callable[[], Any]) -> None:
        self._stream, self._attempt, self._wait = stream, attempt, wait

    def __call__(self) -> Any:
        return self._wait()

    def __del__(self) -> None:
        if not self._attempt.done:
            self._stream.cancel_attempt(self._attempt)


class _StreamPool:
    """One stream per server, opened on first use and reopened after a failure."""

    def __init__(self, settings: ConnectionSettings) -> None:
        self._settings = settings
        self._channels = {
            address: create_channel(address, settings) for address in settings.addresses
        }
        self._streams: dict[str, _Stream] = {}
        self._lock = threading.Lock()

    def get_stream(self, address: str) -> _Stream:
        check_not_forked()
        stream = self._streams.get(address)
        if stream and not stream.multiplexer.failure:
            return stream
        with self._lock, DeferredSignals():
            self.check_open()
            if self._streams.get(address) is stream:
                self._streams[address] = _Stream(self._channels[address], address, self._settings)
            return self._streams[address]

    def check_open(self) -> None:
        if not self._channels:
            raise Unavailable("the database is closed")

    def close(self) -> None:
        if is_forked():
            return
        with self._lock:
            for stream in self._streams.values():
                stream.close(Unavailable("the database is closed"))
            while self._channels:
                self._channels.popitem()[1].close()


class GrpcConnection:
    """The gRPC implementation of `amserve.client.backend.Backend`, which documents the methods.

    Args:
        settings: Addresses, credentials and timeouts. Construction sends one request, which
            verifies them and discovers the shard count.
    """

    def __init__(self, settings: ConnectionSettings) -> None:
        self._router = ShardRouter(settings)
        self.build_list_requests = self._router.build_list_requests
        self._pool = _StreamPool(settings)
        self._finalizer = weakref.finalize(self, self._pool.close)
        try:
            self.execute(ListChannelsRequest(""))
        except BaseException:
            self.close()
            raise

    def execute(self, request: Request) -> Any:
        retry = RetryState(request, self._router)
        return self._wait_for_response(retry, *self._start_attempt(retry))

    def submit(self, request: Request) -> Callable[[], Any]:
        retry = RetryState(request, self._router)
        stream, attempt, wakeups = self._start_attempt(retry)
        stream.start_background_reader()
        wait = partial(self._wait_for_response, retry, stream, attempt, wakeups)
        return _SubmittedRequest(stream, attempt, wait)

    def snapshot(self, name: str, path: Path, include_training_rows: bool) -> None:
        self._pool.check_open()
        download_snapshot(self._router, name, path, include_training_rows)

    def restore(self, request: RestoreRequest, path: Path) -> WriteResponse:
        self._pool.check_open()
        return upload_snapshot(self._router, request, path)

    def close(self) -> None:
        self._finalizer()

    def _start_attempt(self, retry: RetryState) -> tuple[_Stream, Attempt, _WakeQueue]:
        stream = self._pool.get_stream(retry.address)
        wakeups: _WakeQueue = SimpleQueue()
        attempt = Attempt(retry.request, retry.deadline, wakeups.put)
        stream.multiplexer.add_attempt(attempt)
        return stream, attempt, wakeups

    def _wait_for_response(
        self, retry: RetryState, stream: _Stream, attempt: Attempt, wakeups: _WakeQueue
    ) -> Any:
        while stream.wait_for_outcome(attempt, wakeups):
            if not isinstance(attempt.outcome, AmserveError):
                return retry.record_success(attempt.outcome)
            time.sleep(retry.prepare_retry(attempt.outcome))
            stream, attempt, wakeups = self._start_attempt(retry)
        raise retry.record_timeout()
