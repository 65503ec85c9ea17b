"""Detects labels and categories that were probably meant to be the same."""

from collections.abc import Iterable
from typing import Any

from amserve.cli.datafiles.names import normalize_name

_MAX_COMPARED_ITEMS = 100_000


class SpellingChecker:
    """Finds the first two items that differ only in case, Unicode form or a final period."""

    def __init__(self) -> None:
        self._items: dict[str, Any] = {}
        self._has_reported = False

    def check_items(self, items: Iterable[Any], plural: str) -> str | None:
        """Return a warning the first time that two of the `plural` seen so far look alike."""
        if self._has_reported or len(self._items) > _MAX_COMPARED_ITEMS:
            return None
        for item in dict.fromkeys(items):
            other = self._items.setdefault(normalize_name(str(item)).rstrip("."), item)
            if other != item and None not in (other, item):
                self._has_reported = True
                return f"{other!a} and {item!a} look alike, but are different {plural}"
        return None
