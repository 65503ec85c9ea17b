"""The calls of a load test, and the verification of their responses."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from amserve import aio
from amserve.arrays import Floats
from amserve.cli.load_generator.plan import Plan

_BLOCK_BYTES = 4 << 20
_MAX_BLOCKS_PER_WORKER = 16
_RMS_TOLERANCE = 0.01  # kinds that solve for their entries guarantee a relative error of 0.001
_READ_AFTER_WRITE_FRACTION = 0.1
_GROUP_COUNT = 97  # a prime, so that every scope has entries of every group


class VerificationError(Exception):
    """A response contradicts the acknowledged writes."""


@dataclass(slots=True)
class Batch:
    """Entries: `ids` (row_count,), `keys` (row_count, key_dim), `values` (row_count, value_dim)."""

    ids: list[int]
    keys: Floats
    values: Floats
    is_stored: bool | None = True  # None after a failed write, which may have been applied
    scope: int | None = None


def _generate_batch(plan: Plan, ids: list[int], rng: np.random.Generator) -> Batch:
    """Return random entries in the scope of the first of `ids`."""
    scope = ids[0] % plan.scopes if plan.scopes > 1 else None
    keys = rng.standard_normal((len(ids), plan.key_dim), np.float32)
    # Values are in [1, 2), so one absolute tolerance applies to all.
    return Batch(ids, keys, 1 + rng.random((len(ids), plan.value_dim), np.float32), True, scope)


def get_store_keywords(plan: Plan, batch: Batch) -> dict[str, Any]:
    """Return the keywords of the `store` call for `batch`."""
    keywords = {"keys": batch.keys, "values": batch.values, "ids": batch.ids, "scope": batch.scope}
    if "filter" in plan.operations:
        keywords["metadata"] = [{"group": entry_id % _GROUP_COUNT} for entry_id in batch.ids]
    return keywords


def generate_train_keywords(plan: Plan, rng: np.random.Generator) -> dict[str, Any]:
    """Return the keywords of one `train` call with `plan.batch` rows drawn from `rng`."""
    batch = _generate_batch(plan, [0] * plan.batch, rng)
    if plan.kind == "chain":  # trains on labels, even if its entries have values
        return {"keys": batch.keys, "labels": batch.keys[:, :10].argmax(axis=1).tolist()}
    return {"keys": batch.keys, "values": batch.values}


def generate_static_entries(plan: Plan, offset: int = 0, stride: int = 1) -> Iterator[Batch]:
    """Yield blocks [offset::stride] of the entries that are preloaded and never modified."""
    block_size = max(_BLOCK_BYTES // plan.row_bytes, 1)
    for start in range(0, plan.entries, block_size)[offset::stride]:
        block = range(start, min(start + block_size, plan.entries))
        rng = np.random.default_rng([0, start])
        for first_index in range(min(plan.scopes, len(block))):
            yield _generate_batch(plan, list(block[first_index :: plan.scopes]), rng)


class Workload:
    """One worker's calls. Each operation is a method that raises VerificationError if it is wrong.

    Writes use a pool of mutable batches. One call at a time holds a batch, so its state is known.

    Args:
        plan: Parameters of the test.
        channel: The channel under test, which has the static entries.
        worker_index: Index of this worker process.
    """

    def __init__(self, plan: Plan, channel: aio.Channel, worker_index: int) -> None:
        self._plan, self._channel = plan, channel
        self._rng = np.random.default_rng([1, worker_index])
        self._draw_uniform = random.Random(worker_index).random
        # To bound memory, each worker reads a strided sample of a large channel.
        stride = 1 + plan.entries * plan.row_bytes // (_BLOCK_BYTES * _MAX_BLOCKS_PER_WORKER)
        blocks_by_scope = defaultdict[int | None, list[Batch]](list)
        for block in generate_static_entries(plan, worker_index % stride, stride):
            blocks_by_scope[block.scope].append(block)
        self._static_entries = list(map(self._shuffle_blocks, blocks_by_scope.values()))
        self._pool: asyncio.Queue[Batch] = asyncio.Queue()
        for caller_index in plan.get_caller_indices(worker_index) if plan.modifies_entries else ():
            start = plan.entries + caller_index * plan.batch
            batch = _generate_batch(plan, list(range(start, start + plan.batch)), self._rng)
            batch.is_stored = False
            self._pool.put_nowait(batch)

    def _shuffle_blocks(self, blocks: list[Batch]) -> Batch:
        """Return the entries shuffled and extended cyclically, so that each slice is a batch."""
        ids = np.concatenate([block.ids for block in blocks])
        order = np.resize(self._rng.permutation(len(ids)), len(ids) + self._plan.batch)
        keys = np.concatenate([block.keys for block in blocks])[order]
        values = np.concatenate([block.values for block in blocks])[order]
        return Batch(ids[order].tolist(), keys, values, True, blocks[0].scope)

    async def recall(self) -> None:
        await self._read_batch(self._verify_recall)

    async def filter(self) -> None:
        await self._read_batch(self._verify_filtered_recall)

    async def update(self) -> None:
        batch = await self._pool.get()
        try:
            payloads = [self._rng.bytes(16)] * len(batch.ids)
            count = await self._channel.update(batch.ids, payloads=payloads, scope=batch.scope)
        finally:
            self._pool.put_nowait(batch)
        if batch.is_stored is not None and count != (expected := batch.is_stored * len(batch.ids)):
            raise VerificationError(f"update changed {count} entries, expected {expected}")

    async def get(self) -> None:
        await self._read_batch(self._verify_get)

    async def store(self) -> None:
        batch = await self._pool.get()
        try:
            batch = _generate_batch(self._plan, batch.ids, self._rng)
            batch.is_stored = None
            await self._channel.store(**get_store_keywords(self._plan, batch))
            batch.is_stored = True
        finally:
            self._pool.put_nowait(batch)

    async def delete(self) -> None:
        batch = await self._pool.get()
        try:
            was_stored, batch.is_stored = batch.is_stored, None
            deleted_count = await self._channel.delete(batch.ids, scope=batch.scope)
            batch.is_stored = False
        finally:
            self._pool.put_nowait(batch)
        if was_stored is not None and deleted_count != (expected := was_stored * len(batch.ids)):
            raise VerificationError(f"delete removed {deleted_count} entries, expected {expected}")

    async def train(self) -> None:
        await self._channel.train(**generate_train_keywords(self._plan, self._rng))

    def create_final_checks(self) -> list[Awaitable[None]]:
        """Drain the pool once all calls have ended, and return a read of each last write."""
        batches = [self._pool.get_nowait() for _ in range(self._pool.qsize())]
        return [self._verify_get(batch) for batch in batches if batch.is_stored is not None]

    async def _read_batch(self, verify: Callable[[Batch], Awaitable[None]]) -> None:
        if not self._pool.empty() and self._draw_uniform() < _READ_AFTER_WRITE_FRACTION:
            batch = self._pool.get_nowait()
            try:
                if batch.is_stored is not None:
                    return await verify(batch)
            finally:
                self._pool.put_nowait(batch)
        entries = self._static_entries[int(self._draw_uniform() * len(self._static_entries))]
        row_count = self._plan.batch
        start = int(self._draw_uniform() * (len(entries.ids) - row_count))
        rows = slice(start, start + row_count)
        columns = entries.ids[rows], entries.keys[rows], entries.values[rows]
        return await verify(Batch(*columns, True, entries.scope))

    async def _verify_recall(self, batch: Batch) -> None:
        result = await self._channel.recall(batch.keys, scope=batch.scope)
        _verify_response("recall", batch, result.ids, result.values)

    async def _verify_filtered_recall(self, batch: Batch) -> None:
        groups = sorted({entry_id % _GROUP_COUNT for entry_id in batch.ids})
        where = {"group": {"$in": groups}}
        result = await self._channel.recall(batch.keys, scope=batch.scope, where=where)
        _verify_response("recall", batch, result.ids, result.values)

    async def _verify_get(self, batch: Batch) -> None:
        entries = await self._channel.get(batch.ids, scope=batch.scope)
        ids = [entry and entry.id for entry in entries]
        _verify_response("get", batch, ids, [entry and entry.value for entry in entries])


def _verify_response(operation: str, batch: Batch, ids: list[Any], values: Any) -> None:
    """Raise VerificationError unless the `ids` and `values` of a read agree with `batch`."""
    if not batch.is_stored:
        # A recall may match another entry by chance, but a get may return nothing at all.
        if stale_ids := set(ids) & set(batch.ids) if operation == "recall" else set(ids) - {None}:
            raise VerificationError(f"{operation} returned id {min(stale_ids)}, expected a miss")
        return
    if ids != batch.ids:
        expected, actual = next((a, b) for a, b in zip(batch.ids, ids, strict=True) if a != b)
        raise VerificationError(f"{operation} returned id {actual!r}, expected id {expected}")
    errors = values - batch.values
    squared_errors = np.vecdot(errors, errors)
    if not squared_errors.max() <= _RMS_TOLERANCE**2 * errors.shape[1]:  # negated, so NaN fails
        entry_id = batch.ids[squared_errors.argmax()]
        raise VerificationError(f"{operation} returned a wrong value for id {entry_id}")
