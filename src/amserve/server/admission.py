"""Admission control: accounting of the work in progress, and load shedding beyond its limits."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from amserve.api.errors import CapacityExceeded, Overloaded

# Each transfer keeps a file as large as its channel on the server's disk.
MAX_TRANSFERS = 8


class AdmissionController:
    """Counts streams, transfers and pending requests. Use it from the event loop only.

    Args:
        max_streams: Limit on open streams, including snapshot transfers.
        max_requests: Limit on requests that have been admitted and have no response yet.
        max_bytes: Limit on the memory of those requests and their responses, in bytes.
    """

    def __init__(self, max_streams: int, max_requests: int, max_bytes: int) -> None:
        self.stream_count = self.transfer_count = self.request_count = self.reserved_bytes = 0
        self.max_streams = max_streams
        self.max_requests = max_requests
        self.max_bytes = max_bytes

    @contextmanager
    def admit_stream(self) -> Iterator[None]:
        """Count an open stream for the duration of the block, or raise Overloaded."""
        if self.stream_count >= self.max_streams:
            raise _build_overloaded_error(self.max_streams, "open streams")
        self.stream_count += 1
        try:
            yield
        finally:
            self.stream_count -= 1

    @contextmanager
    def admit_transfer(self) -> Iterator[None]:
        """Count a snapshot transfer for the duration of the block, or raise Overloaded."""
        if self.transfer_count >= MAX_TRANSFERS:
            raise _build_overloaded_error(MAX_TRANSFERS, "snapshots in transfer")
        self.transfer_count += 1
        try:
            with self.admit_stream():
                yield
        finally:
            self.transfer_count -= 1

    def admit(self) -> Permit:
        """Return a permit for one request, which the caller must release, or raise Overloaded."""
        permit = Permit(self)
        permit.take_slot()
        return permit


class Permit:
    """The slot and the memory that one request holds in `controller`. A context manager."""

    __slots__ = ("_controller", "_future", "_has_slot", "_reserved_bytes")

    def __init__(self, controller: AdmissionController) -> None:
        self._controller: AdmissionController | None = controller
        self._future: asyncio.Future[Any] | None = None
        self._has_slot = False
        self._reserved_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._future is None or self._future.done():
            self.release()
        else:
            self._future.add_done_callback(lambda _: self.release())

    def hold_until(self, future: asyncio.Future[Any]) -> None:
        """Delay the release at the end of the `with` block until `future` is done."""
        self._future = future

    def take_slot(self) -> None:
        """Count the request as pending, or raise Overloaded. Idempotent."""
        if (controller := self._controller) and not self._has_slot:
            if controller.request_count >= controller.max_requests:
                raise _build_overloaded_error(controller.max_requests, "pending requests")
            controller.request_count += 1
            self._has_slot = True

    def reserve(self, byte_count: int) -> None:
        """Reserve `byte_count` more bytes.

        Raises:
            CapacityExceeded: This request alone exceeds the limit, so a retry cannot succeed.
            Overloaded: The pending requests together exceed the limit.
        """
        assert self._controller
        limit = self._controller.max_bytes
        if self._reserved_bytes + byte_count > limit:
            raise CapacityExceeded(
                f"the request exceeds the server's limit of {limit:,} bytes for pending requests; "
                "send it in smaller batches",
                limit=limit,
            )
        if self._controller.reserved_bytes + byte_count > limit:
            raise _build_overloaded_error(limit, "bytes of pending requests")
        self._controller.reserved_bytes += byte_count
        self._reserved_bytes += byte_count

    def release(self) -> None:
        """Release the request's slot and memory. Idempotent."""
        if self._controller:
            self._controller.request_count -= self._has_slot
            self._controller.reserved_bytes -= self._reserved_bytes
            self._controller = None


def _build_overloaded_error(limit: int, resource: str) -> Overloaded:
    return Overloaded(f"the server has reached its limit of {limit:,} {resource}", limit=limit)
