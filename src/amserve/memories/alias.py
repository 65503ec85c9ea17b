"""The stored form of an alias: an empty channel whose options name another channel.

So an alias is logged, replaced, recovered and replicated by the code that does so for channels.
"""

from amserve.api.errors import NotFound
from amserve.arrays import Arrays, Floats, Indices
from amserve.memories.base import Memory, Options, Query, RecallResult

_ALIAS_BYTES = 1024


class AliasOptions(Options, frozen=True, kw_only=True):
    """`target` is the name of the channel behind the alias."""

    target: str


class Alias(Memory):
    """A memory without state. `Memory` documents the methods."""

    options_type = AliasOptions
    value_dim = None
    capacity = 0

    def __init__(self, options: AliasOptions) -> None:
        pass

    @classmethod
    def estimate_footprint(cls, options: AliasOptions) -> tuple[int, int]:
        return _ALIAS_BYTES, 0

    @property
    def nbytes(self) -> int:
        return _ALIAS_BYTES

    @property
    def default_min_score(self) -> float:
        return 1.0

    @property
    def max_inline_rows(self) -> int:
        return 0

    def recall(self, cues: Floats, query: Query) -> RecallResult:
        raise NotFound("an alias cannot stand for another alias")

    def export_state(self) -> Arrays:
        return {}

    def load_state(self, arrays: Arrays, slots: Indices, label_count: int) -> None:
        pass
