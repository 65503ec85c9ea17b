"""The row counts at which a learner refits what it derives from its data: 1, 2, 3, 4, 6, 8, 12, …

The intervals grow geometrically, so refits cost amortised constant time per row. They depend only
on the row count, so batch boundaries, recalls and log replay do not change a result.
"""


def _get_interval(row_count: int, max_interval: int | None) -> int:
    interval = 1 << max(row_count.bit_length() - 2, 0)
    return min(interval, max_interval or interval)


def get_last_refit(row_count: int, max_interval: int | None = None) -> int:
    """Return the largest scheduled count that is at most `row_count`, or 0 if that is 0.

    Args:
        row_count: The number of rows so far.
        max_interval: A power of two from which the schedule is periodic, or None.
    """
    return row_count - row_count % _get_interval(row_count, max_interval)


def get_next_refit(row_count: int, max_interval: int | None = None) -> int:
    """Return the smallest scheduled count above `row_count`. See `get_last_refit`."""
    return get_last_refit(row_count, max_interval) + _get_interval(row_count, max_interval)
