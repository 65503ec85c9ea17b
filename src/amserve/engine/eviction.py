"""Selection of the entries that a write evicts. The log records them, so replay selects none."""

from collections import defaultdict
from typing import NamedTuple

from amserve.api.errors import CapacityExceeded
from amserve.engine.metadata import ALL_SCOPES
from amserve.engine.settings import Limits, ScopeSettings
from amserve.kernels.eviction import EvictionOrder

# At the memory quota a write frees up to this multiple of what it adds. More than 1 makes usage
# converge; a bound keeps memory that eviction frees late, or never, from emptying the cache.
_MAX_FREED_RATIO = 2
# A memory may hold a key both as it was stored and, not yet quantised, in its index.
_VECTOR_COPIES = 2


class QuotaShortfall(NamedTuple):
    """The bytes by which a record exceeds the memory quota, and the error if it cannot evict."""

    byte_count: int
    error: CapacityExceeded


class Evictor:
    """Tracks the usage of a channel and its scopes through the writes of one record.

    Sizes come from `EntryRows.measure`, which omits the bytes that are equal for all entries.

    Args:
        order: The channel's entries before the record. It is not modified.
        limits: The channel's limits.
        entry_bytes: The bytes that the quota counts for any entry.
        vector_bytes: Size of a key and its value, which `max_bytes` counts even in a file.
        shortfall: Set if the record does not fit in the memory quota.
    """

    def __init__(
        self,
        order: EvictionOrder,
        limits: Limits,
        entry_bytes: int,
        vector_bytes: int,
        shortfall: QuotaShortfall | None = None,
    ) -> None:
        self._order, self._limits, self._shortfall = order, limits, shortfall
        self._entry_bytes, self._overhead = (
            entry_bytes,
            entry_bytes + _VECTOR_COPIES * vector_bytes,
        )
        self._new_counts: dict[int, int] = defaultdict(int)  # by scope code
        self._new_sizes: dict[int, int] = defaultdict(int)
        self._added_bytes = 0  # by all rows, removed ones included
        self._rows: list[tuple[int, int]] = []  # the scope code and size of each
        self._removed_rows: set[int] = set()

    def add_rows(self, scope_code: int, sizes: list[int]) -> None:
        """Count the record's next rows, which have these `sizes`."""
        self._rows += [(scope_code, size) for size in sizes]
        self._change_usage(scope_code, len(sizes), total_size := sum(sizes))
        self._added_bytes += total_size + len(sizes) * self._entry_bytes

    def remove_rows(self, rows: set[int]) -> None:
        """Stop counting the record's `rows`, some of which may have been removed already."""
        for row in rows - self._removed_rows:
            scope_code, size = self._rows[row]
            self._change_usage(scope_code, -1, -size)
            self._removed_rows.add(row)

    def evict_from_scope(
        self, scope_code: int, settings: ScopeSettings, excluded: set[int]
    ) -> list[int]:
        """Return the victims of a scope's limits, and add them to `excluded`.

        Args:
            scope_code: The scope's code.
            settings: Its settings.
            excluded: The slots that the record removes or replaces.

        Raises:
            CapacityExceeded: The new rows alone exceed a limit.
        """
        max_entries = settings.max_entries or self._limits.max_entries_per_scope
        return self._enforce_limits(scope_code, max_entries, settings.max_bytes, excluded)

    def evict_from_channel(self, excluded: set[int]) -> list[int]:
        """Like `evict_from_scope`, for the channel's limits."""
        limits = self._limits
        return self._enforce_limits(ALL_SCOPES, limits.max_entries, limits.max_bytes, excluded)

    def evict_for_write(
        self, scope_code: int, settings: ScopeSettings, excluded: set[int]
    ) -> list[int]:
        """Like `evict_from_scope`, for every limit that applies to a write to that scope."""
        victims = self.evict_from_scope(scope_code, settings, excluded)
        victims += self.evict_from_channel(excluded)
        if self._shortfall:
            victims += self._evict_for_quota(self._shortfall, scope_code, settings, excluded)
        return victims

    def _evict_for_quota(
        self,
        shortfall: QuotaShortfall,
        scope_code: int,
        settings: ScopeSettings,
        excluded: set[int],
    ) -> list[int]:
        """Only a channel-wide limit lets the write evict from other scopes."""
        limits, victims = self._limits, []
        if limits.evicts or settings.has_limit:
            code = ALL_SCOPES if limits.max_entries or limits.max_bytes else scope_code
            target_bytes = min(shortfall.byte_count, _MAX_FREED_RATIO * self._added_bytes)
            missing_bytes = target_bytes - self._measure_freed_bytes(excluded)
            victims = self._order.list_victims(code, 0, missing_bytes, self._entry_bytes, excluded)
            excluded.update(victims)
        if self._measure_freed_bytes(excluded) < min(shortfall.byte_count, self._added_bytes):
            raise shortfall.error
        return victims

    def _change_usage(self, scope_code: int, row_count: int, size: int) -> None:
        for code in (scope_code, ALL_SCOPES):
            self._new_counts[code] += row_count
            self._new_sizes[code] += size

    def _measure_freed_bytes(self, excluded: set[int]) -> int:
        old_size = self._order.measure(ALL_SCOPES, set())[1]
        remaining_size = self._order.measure(ALL_SCOPES, excluded)[1]
        return old_size - remaining_size + len(excluded) * self._entry_bytes

    def _enforce_limits(
        self, code: int, max_entries: int | None, max_bytes: int | None, excluded: set[int]
    ) -> list[int]:
        if not (max_entries or max_bytes):
            return []
        new_count = self._new_counts[code]
        new_bytes = self._new_sizes[code] + new_count * self._overhead
        for needed, limit, unit in (
            (new_count, max_entries, "entries"),
            (new_bytes, max_bytes, "bytes"),
        ):
            if limit and needed > limit:
                raise CapacityExceeded(
                    f"the {'channel' if code == ALL_SCOPES else 'scope'} holds at most {limit:,} "
                    f"{unit}, and this write needs {needed:,}",
                    limit=limit,
                )
        count, size = self._order.measure(code, excluded)
        excess_count = count + new_count - max_entries if max_entries else 0
        excess_bytes = size + count * self._overhead + new_bytes - max_bytes if max_bytes else 0
        victims = self._order.list_victims(
            code, excess_count, excess_bytes, self._overhead, excluded
        )
        excluded.update(victims)
        return victims
