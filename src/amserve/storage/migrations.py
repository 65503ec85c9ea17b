"""Versions of stored data, and the migrations between them.

`FORMAT_VERSION` versions the snapshot container and the fields that all kinds share. Each kind
versions its own options and arrays with `Memory.state_version`. To change them, increment that
attribute and call `register_migration` in the kind's package. Snapshots and checkpoints are
migrated as they are loaded; log records hold requests, so they need no migration.
"""

from collections.abc import Callable
from typing import Any

from amserve.api.errors import InvalidArgument
from amserve.arrays import Arrays

# Updates a kind's options (as decoded JSON) and arrays (without the "memory." prefix) in place.
# Both are untrusted: a migration reads arrays with `require_array`.
type StateMigration = Callable[[dict[str, Any], Arrays], None]

READABLE_FORMAT_VERSIONS = ("1", "2")
FORMAT_VERSION = READABLE_FORMAT_VERSIONS[-1]
# The `argument` of the InvalidArgument that rejects data from a newer release.
VERSION_ARGUMENT = "version"
# The entry at (kind, version) migrates that version to the next.
STATE_MIGRATIONS: dict[tuple[str, int], StateMigration] = {}


def register_migration(kind: str, version: int) -> Callable[[StateMigration], StateMigration]:
    """Return a decorator that registers the migration of `kind` from `version` to the next."""
    return lambda migration: STATE_MIGRATIONS.setdefault((kind, version), migration)


def check_format_version(version: str) -> None:
    """Raise InvalidArgument unless this release reads snapshots of format `version`."""
    if version not in READABLE_FORMAT_VERSIONS:
        raise InvalidArgument(
            f"the snapshot has format {version} and this release reads up to format "
            f"{FORMAT_VERSION}; it needs a newer amserve",
            argument=VERSION_ARGUMENT,
        )


def migrate_state(
    kind: str, stored_version: int, current_version: int, options: dict[str, Any], arrays: Arrays
) -> None:
    """Upgrade a kind's stored state in place, one version at a time.

    Args:
        kind: Name of the memory kind.
        stored_version: The `state_version` in the snapshot document.
        current_version: The `state_version` of the kind's class.
        options: The stored options, as decoded JSON.
        arrays: The kind's stored arrays, without the "memory." prefix.

    Raises:
        InvalidArgument: `stored_version` is newer than `current_version`.
    """
    if stored_version > current_version:
        raise InvalidArgument(
            f"the snapshot has {kind} state_version {stored_version} and this release reads up to "
            f"{current_version}; it needs a newer amserve",
            argument=VERSION_ARGUMENT,
            limit=current_version,
        )
    for version in range(stored_version, current_version):
        STATE_MIGRATIONS[kind, version](options, arrays)
