"""The events that the engine reports."""


class Observer:
    """Receives events in the threads where they occur. The base class ignores them."""

    def on_log_sync(self, seconds: float, write_count: int, /) -> None:
        """Report that a group of `write_count` writes took `seconds` to become durable."""

    def on_state_saved(self, operation: str, seconds: float, /) -> None:
        """Report that a "checkpoint", "snapshot", "restore" or "recovery" took `seconds`."""

    def on_entries_removed(self, channel: str, evicted_count: int, expired_count: int, /) -> None:
        """Report how many entries a write evicted from `channel`, and how many it purged."""
