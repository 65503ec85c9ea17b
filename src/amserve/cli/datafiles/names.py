"""Column names: those that imply a role, and the user's lists, ranges and patterns."""

import difflib
import re
import unicodedata
from collections.abc import Collection
from fnmatch import fnmatchcase

# These are ordinary columns for a kind of channel without scopes, expiry or metadata.
ENTRY_ROLES = ("scope", "ttl", "expires_at", "metadata")
ROLE_BY_NAME = {
    **{role + s: role for role in ("key", "value", "label", "id", "payload") for s in ("", "s")},
    **dict.fromkeys(("vector", "vectors", "embedding", "embeddings"), "key"),
    **{role: role for role in ("payload_base64", *ENTRY_ROLES)},
}


def is_export(columns: Collection[str]) -> bool:
    """Return whether these are the columns that `scan` and `get` write."""
    return all(name in columns for name in ("id", "payload_base64", "expires_at", "key"))


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def get_default_role(name: str) -> str | None:
    return ROLE_BY_NAME.get(normalize_name(name))


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return alternating text and integers, so that x2 sorts before x10."""
    parts = re.split(r"([0-9]{1,18})", normalize_name(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


class ColumnIndex:
    """Resolves names and positions to column indices. Raises ValueError with the cause."""

    def __init__(self, columns: list[str]) -> None:
        self._columns = columns
        self._indices: dict[str, list[int]] = {}
        for index, name in enumerate(columns):
            if name:
                self._indices.setdefault(normalize_name(name), []).append(index)
        self._has_numeric_names = any(name.isdecimal() for name in self._indices)

    def find_column(self, name: str) -> int | None:
        matches = self._indices.get(normalize_name(name), [])
        matches = [index for index in matches if self._columns[index] == name.strip()] or matches
        if len(matches) > 1:
            raise ValueError(f"several columns are named {name!r}; give a position instead")
        return matches[0] if matches else None

    def resolve_selector(self, selector: str) -> tuple[list[int], bool]:
        """Return the columns of a selector like "a,c:f,x*,9", and whether it fixes their order."""
        columns, is_ordered = [], True
        for item in [selector] if self.find_column(selector) is not None else selector.split(","):
            if (index := self.find_column(item)) is not None:
                columns.append(index)
            elif any(wildcard in item for wildcard in "*?["):
                names = [name for name in self._indices if fnmatchcase(name, normalize_name(item))]
                if not (matches := sorted(i for name in names for i in self._indices[name])):
                    raise ValueError(f"no column matches {item!r}")
                columns += matches
                is_ordered &= len(matches) == 1
            else:
                first, colon, last = re.sub(r"^(\d+)-(\d+)$", r"\1:\2", item.strip()).partition(":")
                start = self._resolve_column(first) if first or not colon else 0
                stop = self._resolve_column(last or "-1") if colon else start
                columns += range(start, stop + 1) or range(start, stop - 1, -1)
        return columns, is_ordered

    def _resolve_column(self, name: str) -> int:
        if (index := self.find_column(name)) is not None:
            return index
        count = len(self._columns)
        if re.fullmatch(r"-?[0-9]{1,9}", name) and not (self._has_numeric_names and int(name) >= 0):
            if not 1 <= abs(position := int(name)) <= count:
                raise ValueError(f"there is no column {name}; positions are 1 to {count}")
            return position - 1 if position > 0 else count + position
        if not (names := list(filter(None, self._columns))):
            raise ValueError(f"the columns have no names; give a position from 1 to {count}")
        similar = difflib.get_close_matches(name, names[:1000], 1)
        listing = ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12)
        hint = f"did you mean {similar[0]!r}?" if similar else f"the columns are {listing}"
        raise ValueError(f"no column is named {name!r}; {hint}")
