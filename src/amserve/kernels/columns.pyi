from collections.abc import Container

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Indices

def measure_objects(
    ids: list[str | int], labels: list[str | int | None], payloads: list[bytes | None]
) -> list[int]: ...

class IndexAllocator:
    def find_free(self, count: int, start: int = 0) -> list[int]: ...
    def update(self, released: list[int], allocated: list[int]) -> None: ...

class EntryColumns:
    ids: NDArray[np.object_]
    labels: NDArray[np.object_]
    payloads: NDArray[np.object_]
    scope_codes: NDArray[np.int32]
    expires: Doubles
    key_digests: Indices
    created: Doubles
    size: int
    count: int
    object_bytes: int
    next_expiry: float
    def __init__(self, size: int) -> None: ...
    def put(
        self,
        slots: list[int],
        ids: list[str | int],
        labels: list[str | int | None],
        payloads: list[bytes | None],
        scope_codes: list[int],
        expires: list[float],
        key_digests: list[int],
        created: list[float] | None = None,
    ) -> None: ...
    def load(
        self,
        slots: Indices,
        ids: list[str | int],
        labels: list[str | int | None],
        payloads: list[bytes | None],
        scope_codes: Indices,
        expires: Doubles,
        key_digests: Indices,
        created: Doubles,
    ) -> None: ...
    def update(
        self,
        slots: list[int],
        labels: list[str | int | None],
        payloads: list[bytes | None],
        expires: list[float],
    ) -> None: ...
    def clear(self, slots: list[int]) -> None: ...
    def reserve(self, slot_count: int) -> None: ...
    def find_id(self, scope: int, entry_id: str | int) -> int: ...
    def find_key(self, scope: int, digest: int, excluded: Container[int], now: float) -> int: ...
    def get_slots_by_age(self) -> Indices: ...
    def list_expired(self, now: float) -> list[int]: ...
    def count_expired(self, now: float, scope: int | None = None) -> int: ...
    def scan_scope(
        self, scope: int, entry_count: int, cursor: int, limit: int, now: float
    ) -> list[int]: ...
    def scan_all_scopes(self, cursor: int, limit: int, now: float) -> list[int]: ...
    def compute_scope_deltas(
        self, removed_slots: list[int], added_codes: list[int]
    ) -> dict[int, int]: ...
