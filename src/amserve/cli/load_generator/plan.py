"""Configuration of a load test."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from amserve.api.errors import InvalidArgument

OPERATIONS = ("recall", "filter", "get", "store", "update", "delete", "train")
MAX_SECONDS = 86_400

_VALID_RANGES = {
    "duration": (0.1, MAX_SECONDS),
    "warmup": (0, 3600),
    "timeout": (0.001, 3600),
    "rate": (0.01, 1e8),
    "concurrency": (1, 10_000),
    "processes": (1, 256),
    "batch": (1, 1 << 16),
    "entries": (1, 100_000_000),
    "scopes": (1, 100_000),
    "key_dim": (16, 1 << 16),  # shorter random keys can be too close to distinguish
    "value_dim": (1, 1 << 16),
}
_MAX_IN_FLIGHT_BYTES = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Validated parameters. The field names are those of the flags and of the JSON report.

    Attributes:
        duration: Length of the measurement, in seconds.
        warmup: Seconds of unmeasured load before it.
        timeout: Seconds after which a call counts as an error.
        rate: Calls per second over all processes, or None for a closed loop.
        concurrency: Callers in a closed loop; maximum concurrent writes in an open loop.
        processes: Number of worker processes.
        mix: Relative weight of each operation.
        batch: Rows per call.
        kind: Kind of the temporary channel.
        entries: Number of entries stored before the test.
        key_dim: Length of a key.
        value_dim: Length of a value.
        scopes: Number of scopes that share the entries and the calls.
        options: Other keywords of `create`.
    """

    duration: float
    warmup: float
    timeout: float
    rate: float | None
    concurrency: int
    processes: int
    mix: Mapping[str, float]
    batch: int
    kind: str
    entries: int
    key_dim: int
    value_dim: int
    scopes: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (low, high) in _VALID_RANGES.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                flag, limit = name.replace("_", "-"), low if value < low else high
                message = f"--{flag} must be from {low:,} to {high:,.0f}, got {value}"
                raise InvalidArgument(message, argument=name, limit=limit)
        if violation := self._find_violation():
            raise InvalidArgument(f"--{violation[0]} {violation[1]}", argument=violation[0])

    def _find_violation(self) -> tuple[str, str] | None:
        """Return the argument and the message of the first constraint that is not met."""
        for operation, weight in self.mix.items():
            if operation not in OPERATIONS:
                return "mix", f"has no operation {operation!r}; choose from {', '.join(OPERATIONS)}"
            if not 0 <= weight < 1e9:
                return "mix", f"weight of {operation} must be in [0, 1e9), got {weight}"
        if not self.operations:
            return "mix", "requires an operation with a weight above 0"
        if self.concurrency < self.processes:
            return (
                "concurrency",
                f"{self.concurrency} must be at least --processes {self.processes}",
            )
        if self.rate and self.rate * self.duration < 1:
            return "rate", f"{self.rate:g} schedules no call in --duration {self.duration:g}"
        if self.concurrency * self.batch * self.row_bytes > _MAX_IN_FLIGHT_BYTES:
            return "batch", f"{self.batch} × --concurrency {self.concurrency} rows exceed 1 GiB"
        return None

    @property
    def operations(self) -> list[str]:
        """The operations with a positive weight."""
        return [operation for operation in OPERATIONS if self.mix.get(operation)]

    @property
    def row_bytes(self) -> int:
        return 4 * (self.key_dim + self.value_dim)

    @property
    def modifies_entries(self) -> bool:
        return bool({"store", "update", "delete"} & set(self.operations))

    @property
    def max_entries(self) -> int:
        """Bound on the channel's size: each caller overwrites its own batch of ids."""
        return self.entries + self.modifies_entries * self.concurrency * self.batch

    def get_caller_indices(self, worker_index: int) -> range:
        """Return the indices of the callers that worker `worker_index` runs."""
        return range(worker_index, self.concurrency, self.processes)

    def get_arrival_indices(self, worker_index: int, seconds: float) -> range:
        """Return the open-loop calls of worker `worker_index` in the first `seconds`.

        Call n is scheduled n / rate seconds after the start of the warm-up.
        """
        assert self.rate
        return range(worker_index, math.ceil(round(seconds * self.rate, 6)), self.processes)
