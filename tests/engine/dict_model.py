"""A channel as a dict: the oracle of the state-machine test."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count

_use_counter = count()


@dataclass(frozen=True)
class ExpectedEntry:
    key: int
    value: object
    label: object
    payload: bytes | None
    metadata: dict | None
    expires: float
    created: float
    last_use: int = field(default_factory=_use_counter.__next__)


class DictModel:
    """`entries` is by (scope, id), oldest store first. `settings` is by scope, then by name."""

    def __init__(self, options):
        self.entries, self.options, self.settings = {}, dict(options), {}

    def copy(self):
        model = DictModel(self.options)
        model.entries, model.settings = dict(self.entries), dict(self.settings)
        return model

    @property
    def is_lru(self):
        return self.options.get("eviction") == "lru"

    def select(self, scope):
        return {name[1]: entry for name, entry in self.entries.items() if name[0] == scope}

    def count_by_scope(self):
        return dict(Counter(scope for scope, _ in self.entries))

    def get_setting(self, scope, name, channel_name):
        value = self.settings.get(scope, {}).get(name)
        return self.options.get(channel_name) if value is None else value

    def change_entry(self, name, **fields):
        self.entries[name] = replace(self.entries[name], **fields)

    def use_entry(self, name, **fields):
        self.change_entry(name, last_use=next(_use_counter), **fields)

    def remove_entries(self, predicate):
        """Remove the entries for which `predicate(scope, id, entry)`, and return their number."""
        names = [name for name, entry in self.entries.items() if predicate(*name, entry)]
        for name in names:
            del self.entries[name]
        return len(names)

    def configure(self, scope, changes):
        if scope is not None:
            self.settings[scope] = self.settings.get(scope, {}) | changes
            return
        if "min_score" in changes:
            self.settings.pop(None, None)
        if not self.is_lru:
            for name in self.entries:
                self.use_entry(name)
        self.options |= changes

    def enforce_limits(self, protected=()):
        """Evict any but the `protected` names, and return whether every limit then holds."""
        groups = [
            ([scope], self.get_setting(scope, "max_entries", "max_entries_per_scope"))
            for scope in self.count_by_scope()
        ]
        for scopes, limit in (*groups, (self.count_by_scope(), self.options.get("max_entries"))):
            names = [name for name in self.entries if name[0] in scopes]
            if self.is_lru:
                names.sort(key=lambda name: self.entries[name].last_use)
            for name in names[: -limit if limit else 0]:
                if name in protected:
                    return False
                del self.entries[name]
        return len(self.entries) <= self.options.get("capacity", math.inf)
