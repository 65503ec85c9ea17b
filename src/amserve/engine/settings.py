"""The options that `configure` changes on a live channel: its threshold and its limits."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from amserve.api.errors import InvalidArgument
from amserve.engine.options import parse_options
from amserve.engine.scopes import Scope
from amserve.memories import get_memory_type
from amserve.memories.base import Options

# The engine enforces these for a kind that has them all. Its memory sees their defaults.
_LIMIT_NAMES = ("capacity", "max_entries", "max_entries_per_scope", "max_bytes", "eviction")

# A struct, its dict entry, and the header of the scope's name.
_SETTINGS_BYTES = 300

type _Limit = Annotated[int, msgspec.Meta(ge=1, le=1 << 53)]


class ScopeSettings(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The options of one scope, which outlast its entries. None defers to the channel's."""

    min_score: Annotated[float, msgspec.Meta(ge=-1, le=1)] | None = None
    max_entries: _Limit | None = None
    max_bytes: _Limit | None = None

    @property
    def has_limit(self) -> bool:
        return bool(self.max_entries or self.max_bytes)


class Limits(msgspec.Struct, frozen=True, gc=False):
    """A channel's limits, as `SparseOptions` documents them. The defaults limit nothing."""

    capacity: int | None = None
    max_entries: int | None = None
    max_entries_per_scope: int | None = None
    max_bytes: int | None = None
    eviction: str = "fifo"

    @classmethod
    def from_options(cls, options: Options) -> Limits:
        """Return the limits among `options`."""
        return cls(**{name: getattr(options, name) for name in _list_limit_names(options)})

    @property
    def evicts(self) -> bool:
        """Whether these limits make the channel a cache."""
        has_limit = self.max_entries or self.max_entries_per_scope or self.max_bytes
        return bool(has_limit) or self.eviction == "lru"


NO_SCOPE_SETTINGS = ScopeSettings()


def estimate_settings_bytes(scope: Scope) -> int:
    """Return the memory that the settings of `scope` use."""
    return _SETTINGS_BYTES + (len(scope) if isinstance(scope, str) else 0)


def remove_limits[O: Options](options: O) -> O:
    """Return `options` with the defaults of the limits that the engine enforces."""
    defaults = {name: getattr(Limits(), name) for name in _list_limit_names(options)}
    return msgspec.structs.replace(options, **defaults)


def change_options(kind: str, options: Options, changes: Mapping[str, Any]) -> Options:
    """Return a channel's `options` with `changes`, in which None selects the default.

    Raises:
        InvalidArgument: An option cannot be changed, or its value is invalid.
    """
    _check_names(changes, ("min_score", *_list_limit_names(options)), f"a {kind} channel")
    values = msgspec.to_builtins(options) | changes
    values = {name: item for name, item in values.items() if changes.get(name, 0) is not None}
    return parse_options(values, get_memory_type(kind).options_type, f"the kind {kind}")


def change_scope_settings(settings: ScopeSettings, changes: Mapping[str, Any]) -> ScopeSettings:
    """Like `change_options`, for one scope. `max_entries_per_scope` means `max_entries` here."""
    _check_names(changes, (*ScopeSettings.__struct_fields__, "max_entries_per_scope"), "a scope")
    values = {name.removesuffix("_per_scope"): value for name, value in changes.items()}
    if len(values) < len(changes):
        message = "a scope takes max_entries or max_entries_per_scope, not both"
        raise InvalidArgument(message, argument="max_entries_per_scope")
    return parse_options(msgspec.to_builtins(settings) | values, ScopeSettings, "a scope")


def _list_limit_names(options: Options) -> tuple[str, ...]:
    return _LIMIT_NAMES if hasattr(options, "eviction") else ()


def _check_names(changes: Mapping[str, Any], names: tuple[str, ...], owner: str) -> None:
    for name in changes:
        if name not in names:
            raise InvalidArgument(
                f"configure cannot change {name!r:.60} of {owner}, only {', '.join(names)}",
                argument=name,
            )
