"""The mapping between a channel's non-empty scopes and the integer codes that its memory uses."""

from collections.abc import Iterable, Mapping

from amserve.api.messages import Identifier
from amserve.kernels.columns import IndexAllocator

type Scope = Identifier | None


class ScopeEncoder:
    """Assigns the lowest free code to a new scope, and frees the code of an emptied one.

    Attributes:
        codes: The code of each scope.
        scopes: The scope of each code.
        entry_counts: The number of entries, expired ones included, by code.
    """

    def __init__(self) -> None:
        self.codes: dict[Scope, int] = {}
        self.entry_counts: dict[int, int] = {}
        self.scopes: dict[int, Scope] = {}
        self._allocator = IndexAllocator()
        self._largest_code: int | None = None  # None if it must be searched for

    def find_largest_code(self) -> int:
        """Return the code of the scope with the most entries, the lowest among equals, or -1."""
        if (code := self._largest_code) is None:
            counts = self.entry_counts.copy()  # metrics read without a lock
            code = max(counts, key=lambda code: (counts[code], -code), default=-1)
            if counts == self.entry_counts:
                self._largest_code = code
        return code

    def propose_codes(self, scopes: Iterable[Scope]) -> dict[Scope, int]:
        """Return the code of each scope, with free codes for new ones. Changes nothing."""
        codes = {scope: self.codes.get(scope, -1) for scope in scopes}
        if -1 in codes.values():
            new_scopes = [scope for scope, code in codes.items() if code < 0]
            codes.update(zip(new_scopes, self._allocator.find_free(len(new_scopes)), strict=True))
        return codes

    def update_counts(self, codes: Mapping[Scope, int], count_deltas: Mapping[int, int]) -> None:
        """Apply `count_deltas`, by code, and adopt the proposed `codes` that gain entries."""
        for scope, code in codes.items():
            if code not in self.entry_counts and code in count_deltas:
                self.codes[scope], self.scopes[code], self.entry_counts[code] = code, scope, 0
                self._allocator.update([], [code])
        for code, delta in count_deltas.items():
            self.entry_counts[code] += delta
            if (largest := self._largest_code) == code and delta < 0:
                self._largest_code = None
            elif largest is not None:
                counts = self.entry_counts
                if (counts[code], -code) > (counts.get(largest, 0), -largest):
                    self._largest_code = code
            if not self.entry_counts[code]:
                del self.codes[self.scopes.pop(code)], self.entry_counts[code]
                self._allocator.update([code], [])
