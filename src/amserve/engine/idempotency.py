"""Responses to recent writes by request id, so that a retry is not applied twice.

Times are passed in and stored in files as Unix times. The cache holds them as `time.monotonic()`
readings, so that a step of the system clock changes no interval.
"""

import copy
import math
import os
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable

import msgspec
import numpy as np
import xxhash

from amserve.api.conversion import as_byte_view
from amserve.api.errors import InvalidArgument, OutcomeUnknown
from amserve.api.messages import (
    CalibrateRequest,
    CommandRequest,
    DeleteRequest,
    DropLabelRequest,
    DropScopeRequest,
    Identifier,
    MutationRequest,
    Request,
    TrainRequest,
    WriteResponse,
)

# This many receipts are kept whatever their age, to outlast an outage. Further ones expire, since
# ordinary retries arrive within seconds.
MIN_RECEIPTS = 1 << 10
RECEIPT_TTL_SECONDS = 120.0
MAX_RECEIPTS = 1 << 14
MAX_RECEIPT_ROWS = 1 << 17
# Allowance for network transit, which a request's `retry_age` does not include.
_TRANSIT_SECONDS = 1.0
_RECEIPT_BYTES, _ROW_BYTES = 330, 72
# Their fingerprints describe data that may be gone. Format 1 recorded no verb.
_REMOVAL_VERBS = ("", DeleteRequest.verb, DropScopeRequest.verb, DropLabelRequest.verb)
_PARAMETER_NAMES = ("where", "all_scopes", "options", "label", "new_label", "max_error")
_GENERATED_ID = re.compile("[0-9a-f]{16}")


class Receipt(msgspec.Struct, array_like=True, gc=False):
    """The response to one write, as checkpoints store it.

    Attributes:
        fingerprint: Digest of the request, or None if it has been redacted.
        verb: The request's verb. Empty in format 1.
    """

    request_id: str
    fingerprint: int | None
    time: float
    position: int
    ids: list[Identifier] | None = None
    errors: list[float] | None = None
    deleted: int = 0
    verb: str = ""
    updated: int = 0
    min_score: float | None = None

    @property
    def row_count(self) -> int:
        return len(self.ids or self.errors or ())


def add_queue_time[R: Request](request: R, arrival_time: float) -> R:
    """Add the time spent queued to a retry's age, since its receipt may be evicted meanwhile.

    Args:
        request: The request, which is updated in place and returned.
        arrival_time: `time.perf_counter()` at its arrival.
    """
    if isinstance(request, MutationRequest) and request.retry_age:
        request.retry_age += time.perf_counter() - arrival_time
    return request


def _to_monotonic_time(unix_time: float) -> float:
    """Convert a past Unix time. One that appears to be in the future is taken as the present."""
    return time.monotonic() - max(time.time() - unix_time, 0)


def _to_unix_time(monotonic_time: float) -> float:
    return max(time.time() - (time.monotonic() - monotonic_time), 0)


def _get_first_attempt_time(request: MutationRequest, arrival_time: float) -> float:
    return _to_monotonic_time(arrival_time) - request.retry_age


def _redact_ids(ids: list[Identifier], live_ids: set[Identifier]) -> list[Identifier]:
    """Replace each removed entry's id with a random one, unless it is random already.

    A store without ids returns the id of any entry with the same key, which a user may have chosen.
    """
    return [
        entry_id
        if entry_id in live_ids or _GENERATED_ID.fullmatch(str(entry_id))
        else os.urandom(8).hex()
        for entry_id in ids
    ]


def _hash_request(request: MutationRequest) -> int:
    """Return a digest that distinguishes a retry from another write with the same request id."""
    digest = xxhash.xxh3_64(msgspec.json.encode((request.verb, getattr(request, "scope", None))))
    if isinstance(request, CommandRequest) or getattr(request, "where", None):
        parameters = [getattr(request, name, None) for name in _PARAMETER_NAMES]
        digest.update(msgspec.json.encode(parameters, order="sorted"))
    if type(request) is CalibrateRequest:  # its rows are not logged, so a replay lacks them
        return digest.intdigest()
    for name in request.columns:
        column = getattr(request, name)
        if isinstance(column, np.ndarray):
            digest.update(as_byte_view(column))
        elif name == "payloads":
            for payload in column or ():
                digest.update(payload or b"")
        elif column is not None or name != "metadata":  # as in format 1, which had no metadata
            digest.update(msgspec.json.encode(column))
    return digest.intdigest()


class IdempotencyCache:
    """The receipts of one channel, evicted oldest first.

    Args:
        receipts: The receipts of a checkpoint, oldest first. The cache keeps and modifies them.
        evicted_until: Unix time of the newest evicted receipt.
        creation_time: Unix time at which the channel was created.

    Attributes:
        removal_position: Position of the last write that removed an entry.
    """

    def __init__(
        self,
        receipts: Iterable[Receipt] = (),
        evicted_until: float = 0.0,
        creation_time: float = 0.0,
    ) -> None:
        self._receipts = OrderedDict((receipt.request_id, receipt) for receipt in receipts)
        self._row_count = sum(receipt.row_count for receipt in self._receipts.values())
        for receipt in self._receipts.values():
            receipt.time = _to_monotonic_time(receipt.time)
        self._evicted_until = _to_monotonic_time(evicted_until) if evicted_until else -math.inf
        self._creation_time = _to_monotonic_time(creation_time) if creation_time else -math.inf
        self.removal_position = -1

    @property
    def evicted_until(self) -> float:
        """Unix time of the newest evicted receipt, or 0."""
        return _to_unix_time(self._evicted_until)

    @property
    def creation_time(self) -> float:
        """Unix time at which the channel was created, or 0."""
        return _to_unix_time(self._creation_time)

    @creation_time.setter
    def creation_time(self, unix_time: float) -> None:
        self._creation_time = _to_monotonic_time(unix_time)

    @property
    def nbytes(self) -> int:
        return len(self._receipts) * _RECEIPT_BYTES + self._row_count * _ROW_BYTES

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._receipts

    def copy(self) -> IdempotencyCache:
        """Return the cache of a state that replaces this one, and so removes all its entries."""
        cache = copy.copy(self)
        cache._receipts = self._receipts.copy()
        cache.removal_position = max((item.position for item in self.to_list()), default=-1)
        return cache

    def to_list(self) -> list[Receipt]:
        return list(self._receipts.values())

    def export_receipts(self) -> Callable[[list[Identifier]], list[Receipt]]:
        """Copy the receipts for a checkpoint. Must not overlap a write.

        A fingerprint would confirm a guess of a removed entry's key, id, label, payload or scope.
        So it is redacted for every delete, and for every store that precedes a removal.

        Returns:
            A function from the ids of all entries to the redacted receipts.
        """
        receipts, removal_position = self.to_list(), self.removal_position

        def redact_receipts(entry_ids: list[Identifier]) -> list[Receipt]:
            live_ids: set[Identifier] = set()
            if receipt_ids := {item for receipt in receipts for item in receipt.ids or ()}:
                live_ids = receipt_ids.intersection(entry_ids)
            exported_receipts = list(map(copy.copy, receipts))
            for receipt in exported_receipts:
                receipt.time = _to_unix_time(receipt.time)
                receipt.ids = receipt.ids and _redact_ids(receipt.ids, live_ids)
                if receipt.verb in _REMOVAL_VERBS or (
                    receipt.verb != TrainRequest.verb and receipt.position <= removal_position
                ):
                    receipt.fingerprint = None
            return exported_receipts

        return redact_receipts

    def get_response(self, request: MutationRequest) -> WriteResponse | None:
        """Return the cached response to `request`, or None."""
        if (receipt := self._receipts.get(request.request_id)) is None:
            return None
        if receipt.verb not in ("", request.verb) or (
            receipt.fingerprint is not None and receipt.fingerprint != _hash_request(request)
        ):
            raise InvalidArgument(
                f"request_id {request.request_id!r} was used by another write",
                argument="request_id",
            )
        errors = None if receipt.errors is None else np.array(receipt.errors, np.float32)
        return WriteResponse(
            receipt.position,
            receipt.ids,
            errors,
            receipt.deleted,
            receipt.updated,
            receipt.min_score,
        )

    def reject_stale_retry(self, request: MutationRequest, arrival_time: float) -> None:
        """Reject a retry whose first attempt went to an earlier channel of the same name."""
        if (
            request.retry_age
            and _get_first_attempt_time(request, arrival_time) < self._creation_time
        ):
            raise OutcomeUnknown(
                f"the channel {request.channel!r} was created after the first attempt at this "
                f"{request.verb}, so the retry is not applied"
            )

    def deduplicate(self, request: MutationRequest, arrival_time: float) -> WriteResponse | None:
        """Return the cached response to `request`, or None if it was certainly not applied.

        Raises:
            OutcomeUnknown: The receipt of the first attempt may have been evicted.
        """
        response = self.get_response(request)
        if response is None and request.retry_age:
            self.reject_stale_retry(request, arrival_time)
            if (
                _get_first_attempt_time(request, arrival_time) - _TRANSIT_SECONDS
                <= self._evicted_until
            ):
                raise OutcomeUnknown(
                    f"the {request.verb} was retried after {request.retry_age:.1f} s, and request "
                    "ids of that age have been evicted; it was applied once or not at all"
                )
        return response

    def add(self, request: MutationRequest, response: WriteResponse, now: float) -> None:
        """Cache `response` at Unix time `now`, if `request` has a request id."""
        if not (request_id := request.request_id):
            return
        receipts, digest, now = self._receipts, _hash_request(request), _to_monotonic_time(now)
        errors = None if response.errors is None else response.errors.tolist()
        receipts[request_id] = Receipt(
            request_id,
            digest,
            now,
            response.position,
            response.ids,
            errors,
            response.deleted,
            request.verb,
            response.updated,
            response.min_score,
        )
        self._row_count += response.row_count
        expiry_time = now - RECEIPT_TTL_SECONDS
        while (
            len(receipts) > MAX_RECEIPTS
            or self._row_count > MAX_RECEIPT_ROWS + response.row_count  # the newest always fits
            or (len(receipts) > MIN_RECEIPTS and next(iter(receipts.values())).time < expiry_time)
        ):
            _, oldest = receipts.popitem(last=False)
            self._row_count -= oldest.row_count
            self._evicted_until = max(self._evicted_until, oldest.time)
