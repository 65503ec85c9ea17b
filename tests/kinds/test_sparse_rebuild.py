"""Rebuilds of the `sparse` kind are spread over writes, and reach the same state at any pace."""

import gc
import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

import amserve
from amserve.api.errors import CorruptData, Unavailable
from amserve.memories.sparse.builder import WORK_PER_CHANGE
from amserve.memories.sparse.encoder import SparseEncoder
from amserve.memories.sparse.memory import Sparse, SparseOptions
from amserve.memories.sparse.originals import OriginalKeys
from amserve.memories.sparse.table import EntryTable
from tests.kinds.test_sparse_privacy import (
    DIM,
    MAX_CHANCE_COSINE,
    compute_max_cosine,
    generate_copies,
)
from tests.kinds.test_sparse_state import (
    capture_results,
    create_memory,
    export_arrays,
    recall_cues,
    reload_memory,
    stage_write,
)
from tests.support.vectors import generate_unit_rows


def export_bytes(memory):
    return {name: array.tobytes() for name, array in export_arrays(memory).items()}


def is_refitting(memory):
    return "refit_counts" in memory.export_state()


def start_refit(keys):
    """Return a memory of `keys` whose last write has started an incremental refit."""
    first_count = len(keys) // 3
    memory = create_memory(keys[:first_count])
    for rows in np.split(np.arange(first_count, len(keys)), [2 * first_count - 1]):
        stage_write(memory, keys[rows], rows)()
    return memory


@pytest.fixture
def processed_rows(monkeypatch):
    """Return a list that receives the row count of each copy and each encoding."""
    counts, encode_rows, stage_copies = [], SparseEncoder.encode_rows, EntryTable.stage_copies

    def count_encoded(self, table, start, row_count):
        counts.append(row_count)
        return encode_rows(self, table, start, row_count)

    def count_copied(self, source, rows, read_keys):
        counts.append(len(rows) / 8)
        stage_copies(self, source, rows, read_keys)

    monkeypatch.setattr(SparseEncoder, "encode_rows", count_encoded)
    monkeypatch.setattr(EntryTable, "stage_copies", count_copied)
    return counts


@pytest.mark.parametrize("workload", ["grow", "evict", "drift"])
def test_work_of_each_write_is_bounded(workload, processed_rows):
    keys, batch_size, fits = generate_unit_rows(40_000, 40), 20, set()
    if workload == "drift":
        keys[:, 0] += np.linspace(0, 0.3, len(keys), dtype=np.float32)
    memory = create_memory(keys[:10_000])
    for start in range(10_000, len(keys), batch_size):
        processed_rows.clear()
        slots = np.arange(start, start + batch_size) % (len(keys) if workload == "grow" else 10_000)
        stage_write(memory, keys[start:][:batch_size], slots, [] if workload == "grow" else slots)()
        assert sum(processed_rows) <= 2 * WORK_PER_CHANGE * batch_size
        fits.add(memory._writer.index.encoder)
    assert len(fits) > 1
    assert (recall_cues(memory, keys[-batch_size:]).slots[:, 0] == slots).all()


@pytest.mark.parametrize(("seed", "key_storage"), [(0, "float32"), (1, "int8")])
def test_state_is_independent_of_snapshots_and_discarded_writes(seed, key_storage):
    rng, options = np.random.default_rng(seed), {"key_dim": 40, "key_storage": key_storage}
    memory, replica = (Sparse(SparseOptions(value_dim=2, **options)) for _ in range(2))
    live, cues, refit_reloads = {}, generate_unit_rows(10, 40), 0
    for step in range(330):
        removed = rng.permutation(list(live))[: rng.integers(4)].tolist()
        live = {slot: entry for slot, entry in live.items() if slot not in removed}
        keys, scope = generate_unit_rows(rng.integers(20), 40, step + 1), step * (step % 7 == 0)
        slots = sorted(set(range(len(live) + len(keys))) - live.keys())[: len(keys)]
        live |= {slot: (key, scope) for slot, key in zip(slots, keys, strict=True)}
        stage_write(memory, keys, slots, removed, scope)()
        if rng.random() < 0.2:
            discarded_slots = range(9000, 9000 + rng.choice([1, 100]))
            stage_write(replica, generate_unit_rows(len(discarded_slots), 40), discarded_slots)
        stage_write(replica, keys, slots, removed, scope, replay=True)()
        if rng.random() < 0.1:
            refit_reloads += is_refitting(replica)
            state, replica = replica.export_state(), Sparse(SparseOptions(value_dim=2, **options))
            replica.load_state(state, np.array(sorted(live), np.int64), 0)
        assert capture_results(memory, cues) == capture_results(replica, cues)
    assert refit_reloads
    assert export_bytes(memory) == export_bytes(replica)
    for slot, (key, scope) in live.items():
        assert recall_cues(memory, key[None], 1, scope).slots.item() == slot


def test_export_is_unaffected_by_later_writes():
    memory = create_memory(keys := generate_unit_rows(3000, 40))
    expected, state = export_bytes(memory), memory.export_state()
    for row in range(0, 3000, 10):
        stage_write(memory, -keys[row : row + 10], range(row, row + 10), range(row, row + 10))()
    assert {name: np.asarray(array).tobytes() for name, array in state.items()} == expected


@pytest.mark.parametrize("reload", [False, True])
def test_pending_fit_does_not_reveal_a_removed_cluster(reload):
    keys = generate_unit_rows(9000, DIM)
    keys[8400:8900] = generate_copies(500)
    memory = start_refit(keys)
    assert compute_max_cosine({"": export_arrays(memory)["refit_axes"]}) > MAX_CHANCE_COSINE
    stage_write(memory, keys[:0], [], range(8400, 8900))()
    assert is_refitting(memory)
    assert compute_max_cosine(export_arrays(memory)) < MAX_CHANCE_COSINE
    memory = reload_memory(memory) if reload else memory
    for start in range(9000, 9600, 100):
        stage_write(memory, generate_unit_rows(100, DIM, start), range(start, start + 100))()
    assert not is_refitting(memory)
    assert compute_max_cosine(export_arrays(memory)) < MAX_CHANCE_COSINE


def test_refit_recovers_from_a_failed_read(monkeypatch):
    keys = generate_unit_rows(656, 40)
    memory, reference = create_memory(keys[:256]), create_memory(keys[:256])

    def fail_read(self, slots):
        raise Unavailable("cannot read the key file")

    errors = []
    for rows in np.arange(256, 656).reshape(-1, 10):
        stage_write(reference, keys[rows], rows)()
        try:
            with monkeypatch.context() as patch:
                if not errors:
                    patch.setattr(OriginalKeys, "read_keys", fail_read)
                stage_write(memory, keys[rows], rows)()
        except Unavailable as error:
            errors.append(error)
            stage_write(memory, keys[rows], rows)()
    assert errors
    assert export_bytes(memory) == export_bytes(reference)


def test_replaced_tables_are_freed_without_garbage_collection():
    keys = generate_unit_rows(5000, 40)
    memory, tables = create_memory(keys[:1000]), weakref.WeakSet()
    gc.disable()
    try:
        for start in range(1000, 5000, 5):
            stage_write(memory, keys[start : start + 5], range(start, start + 5))()
            tables.add(memory._writer.index.table)
            assert len(tables) == 1
    finally:
        gc.enable()


def test_load_encodes_no_row_unless_scopes_were_renumbered(processed_rows):
    keys, memory = generate_unit_rows(3000, 40), Sparse(SparseOptions(key_dim=40, value_dim=2))
    stage_write(memory, keys, range(3000), scope=5)()
    cues = keys[:50] + generate_unit_rows(50, 40, 1) / 3
    processed_rows.clear()
    assert capture_results(reload_memory(memory), cues, 5) == capture_results(memory, cues, 5)
    assert not sum(processed_rows)
    renumbered = reload_memory(memory, scope=np.zeros(3000, np.int32))
    assert recall_cues(renumbered, cues).slots[:, 0].tolist() == list(range(50))


def test_load_rejects_invalid_posting_lists():
    memory = create_memory(generate_unit_rows(400, 40))
    state = export_arrays(memory)
    lengths, rows = np.zeros_like(state["list_lengths"]), np.zeros_like(state["list_rows"])
    list_ids = np.arange(len(lengths))
    for invalid_lengths, invalid_rows in [
        (lengths + (list_ids == 0), rows + 400),  # no such row
        (lengths + 2 * (list_ids == 0), rows),  # a repeated row
        (lengths + (list_ids < 200), rows),  # a row in too many lists
        (lengths + (1 << 31), rows),  # past the end
    ]:
        with pytest.raises(CorruptData, match="list_rows"):
            reload_memory(memory, list_lengths=np.uint32(invalid_lengths), list_rows=invalid_rows)


def test_load_rejects_each_corrupt_refit_array():
    memory = start_refit(generate_unit_rows(900, 40))
    state = {name: array for name, array in export_arrays(memory).items() if "refit_" in name}
    assert "refit_axes" in state
    for name, array in state.items():
        with pytest.raises(CorruptData):
            reload_memory(memory, **{name: array[:-1]})
    for counts in [900, 0], [900, 10**6], [1 << 40, 1], [-1, 1], [100, 1]:
        with pytest.raises(CorruptData, match="refit_counts"):
            reload_memory(memory, refit_counts=np.array(counts))


def test_restart_during_a_refit_reaches_the_same_state(tmp_path):
    keys, cues = generate_unit_rows(1100, 80), generate_unit_rows(20, 80, 1)
    reference, refit_count = amserve.open().create("c", "sparse", key_dim=80), 0
    for rows in np.arange(1100).reshape(-1, 10, 10):
        with amserve.open(tmp_path / "data") as db:
            channel = db.create("c", "sparse", key_dim=80, exist_ok=True)
            for index, batch in enumerate(rows):
                for target in channel, reference:
                    target.store(keys[batch], ids=batch)
                if index == 4:  # the remaining writes are replayed
                    channel.checkpoint()
            channel.snapshot(tmp_path / "snapshot")
            refit_count += "memory.refit_counts" in load_file(tmp_path / "snapshot")
            actual, expected = (c.recall(cues, k=3, min_score=-1) for c in (channel, reference))
        assert (actual.ids, actual.scores.tobytes()) == (expected.ids, expected.scores.tobytes())
    assert refit_count
