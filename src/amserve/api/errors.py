"""The errors that amserve raises, which are the same for embedded and remote databases."""

from collections.abc import Callable
from typing import ClassVar


class AmserveError(Exception):
    """Base class of every amserve error.

    Programs read the attributes, never the message text.

    Attributes:
        reason: Stable identifier of the class, sent as `google.rpc.ErrorInfo.reason`.
        status: Name of the gRPC status code.
        detail: The message without its location. With a `row`, it is the predicate of a sentence
            whose subject is that row, such as "contains NaN".
        argument: Name of the invalid argument or option, or None.
        row: Index of the offending row within the request, or None.
        other_row: Index of a second row that conflicts with `row`, or None.
        limit: The limit that was exceeded, in the unit of `argument`, or None.
    """

    reason: ClassVar[str] = "INTERNAL"
    status: ClassVar[str] = "INTERNAL"

    def __init__(
        self,
        detail: str = "",
        *,
        argument: str | None = None,
        row: int | None = None,
        other_row: int | None = None,
        limit: float | None = None,
    ) -> None:
        self.detail = detail
        self.argument = argument
        self.row = None if row is None else int(row)
        self.other_row = None if other_row is None else int(other_row)
        self.limit = limit
        super().__init__(self.format_message())

    def format_message(self, describe_row: Callable[[int], str] = "row {}".format) -> str:
        """Return the message, with `describe_row(index)` as the name of each row."""
        if self.row is None:
            return self.detail
        rows = " and ".join(
            describe_row(row) for row in (self.row, self.other_row) if row is not None
        )
        prefix = f"{self.argument}: " if self.argument else ""
        return f"{prefix}{rows} {self.detail}"


class InvalidArgument(AmserveError, ValueError):
    """The request is malformed, exceeds a limit, or is unsupported by the channel's kind."""

    reason = status = "INVALID_ARGUMENT"


class NotFound(AmserveError, LookupError):
    """The channel or file does not exist."""

    reason = status = "NOT_FOUND"


class AlreadyExists(AmserveError):
    """The channel name is in use, or the key is stored under another id."""

    reason = status = "ALREADY_EXISTS"


class KeyTooClose(AlreadyExists):
    """The key is too similar to another key for both to be recalled correctly."""

    reason = "KEY_TOO_CLOSE"


class CapacityExceeded(AmserveError):
    """The channel or the memory quota is full."""

    reason = "CAPACITY_EXCEEDED"
    status = "RESOURCE_EXHAUSTED"


class CorruptData(AmserveError):
    """A snapshot or log is corrupt."""

    reason = "CORRUPT_DATA"
    status = "DATA_LOSS"


class Unavailable(AmserveError):
    """The database is closed, locked or unreachable, or cannot write to its disk."""

    reason = status = "UNAVAILABLE"


class Overloaded(Unavailable):
    """The server rejected the request without applying it. It is safe to retry."""

    reason = "OVERLOADED"


class CutOff(Unavailable):
    """The replica cannot reach its log. A write was applied either completely or not at all."""

    reason = "CUT_OFF"


class WrongShard(AmserveError):
    """The channel belongs to a different shard than the server that received the request.

    Attributes:
        shard: Index of the shard that owns the channel.
        asked: Index of the server's shard.
        shards: Number of shards in the cluster.
        target: The channel to send the request to, if it named an alias of that channel.
    """

    reason = "WRONG_SHARD"
    status = "FAILED_PRECONDITION"

    def __init__(self, message: str, shard: int = 0, asked: int = 0, shards: int = 1) -> None:
        super().__init__(message)
        self.shard, self.asked, self.shards = shard, asked, shards
        self.target: str | None = None


class DeadlineExceeded(Unavailable):
    """The timeout elapsed. A write was applied either completely or not at all."""

    reason = status = "DEADLINE_EXCEEDED"


class OutcomeUnknown(AmserveError):
    """A write was retried too late to determine whether its first attempt was applied."""

    reason = "OUTCOME_UNKNOWN"
    status = "FAILED_PRECONDITION"


class Unauthenticated(AmserveError):
    """The API key is missing or invalid."""

    reason = status = "UNAUTHENTICATED"


class PermissionDenied(AmserveError):
    """The API key's role, channels or scopes do not allow the request."""

    reason = status = "PERMISSION_DENIED"
