"""The audit log: administrative actions and refused calls, by the name of their API key."""

import logging
import time
from typing import Any

from amserve.api import messages
from amserve.api.errors import AmserveError
from amserve.api.limits import MAX_NAME_LENGTH

# Refusals cost a client nothing, so they must not be able to fill a disk.
_MAX_REFUSALS_PER_SECOND = 200
_ROUTINE_TYPES = (
    messages.ReadRequest,
    messages.StatsRequest,
    messages.StoreRequest,
    messages.TrainRequest,
    messages.DeleteRequest,
    messages.UpdateRequest,
)
_LOGGED_FIELDS = ("channel", "scope", "target")

logger = logging.getLogger("amserve.audit")
logger.setLevel(logging.INFO)  # whatever --log-level is


def record_action(key_name: str, request: messages.Request, outcome: Any, transport: str) -> None:
    """Log `request` and its `outcome`, unless it is anonymous or only reads or writes rows."""
    request = getattr(request, "request", request)  # of a `FilteredRead`
    if not key_name or isinstance(request, _ROUTINE_TYPES):
        return
    fields = _describe_request(request)
    if isinstance(request, messages.ListChannelsRequest):
        if not request.for_backup:
            return
        fields["call"] = "backup"
    status = outcome.reason if isinstance(outcome, AmserveError) else "OK"
    logger.info("audit", extra=fields | {"key": key_name, "status": status, "transport": transport})


class RefusalLog:
    """Logs refused calls at a bounded rate. `omitted` counts those since the previous line."""

    def __init__(self) -> None:
        self._second = self._count = self._omitted_count = 0

    def record_refusal(self, fields: dict[str, Any], request: messages.Request | None) -> None:
        """Log the `fields` of a refusal, and those of its `request` if that has been read."""
        if (second := int(time.monotonic())) != self._second:
            self._second, self._count = second, 0
        self._count += 1
        if self._count > _MAX_REFUSALS_PER_SECOND:
            self._omitted_count += 1
            return
        fields = fields | (_describe_request(request) if request else {})
        logger.warning("audit", extra=fields | {"omitted": self._omitted_count})
        self._omitted_count = 0


def _describe_request(request: messages.Request) -> dict[str, Any]:
    fields = {name: getattr(request, name, None) for name in _LOGGED_FIELDS}
    return {"call": request.verb} | {
        name: value[:MAX_NAME_LENGTH] if isinstance(value, str) else value
        for name, value in fields.items()
        if value not in (None, "")
    }
