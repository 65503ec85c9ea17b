"""The default `chain`, which grows: its counters, refits, scopes and snapshots."""

import tracemalloc

import numpy as np
import pytest

import amserve
from amserve.kernels.chain_counters import UNIT_COUNT
from amserve.memories.base import EntryBatch
from amserve.memories.chain import Chain
from amserve.memories.chain.addressing import Addressing
from amserve.memories.chain.counters import CodewordCounters
from amserve.memories.chain.options import ChainOptions
from tests.kinds.test_chain import compute_accuracy, create_chain, perturb_to_cosine
from tests.support.vectors import compute_relative_errors, generate_unit_rows

NO_SLOTS = np.empty(0, np.int64)


def write_entries(memory, removed_slots, slots, keys):
    removed_slots, slots = np.sort(removed_slots).astype(np.int64), np.array(slots, np.int64)
    values = keys[:, :3].copy() if memory.value_dim else None
    batch = EntryBatch(removed_slots, slots, keys, values, None, 0 * slots)
    return memory.stage_entries(batch, False)


def restore_memory(memory, options, arrays=None):
    arrays, copy = arrays or memory.export_state(), Chain(options)
    copy.load_state(arrays, np.sort(arrays["slot"]).astype(np.int64), 0)
    return copy


def get_sums(memory):
    return [(a.sums, a.sample) for a, *_ in memory._entries._scopes[0]._layout.get_segments(0)]


def get_banks(memory):
    return memory._entries._scopes[0]._counters.banks


@pytest.mark.parametrize("positions", [128, 256, 512, 1024])
def test_decoder_identifies_every_codeword_of_a_bank(positions):
    options, keys = ChainOptions(key_dim=64, positions=positions), generate_unit_rows(256, 64)
    addressing = Addressing.fit(options, list(range(256)), keys)
    assert addressing.encoder.width == UNIT_COUNT
    rows = np.random.default_rng(0).choice(np.arange(8192, 16_384), 256, replace=False).tolist()
    counters = CodewordCounters(positions)
    items = [(row, key.tobytes()) for row, key in zip(rows, keys, strict=True)]
    counters.stage_changes([(addressing, 1, items)], 16_384)()
    assert counters.decode_lists(keys, [(addressing, 8192, 16_384)], 1).ravel().tolist() == rows
    lists = counters.decode_lists(keys, [(addressing, 9000, 9100)], 100)
    assert (np.sort(lists) == np.arange(9000, 9100)).all()
    counters.stage_changes([(addressing, -1, items)], 16_384)()
    assert not counters.banks[-1].any()


def test_chain_outgrows_the_capacity_of_solved_stages():
    keys, values = generate_unit_rows(9000, 128), generate_unit_rows(9000, 4, 1)
    channel = create_chain(128, value_dim=4)
    for start in range(0, 9000, 900):
        rows = slice(start, start + 900)
        channel.store(keys[rows], values[rows], ids=range(start, start + 900))
    assert channel.info()["details"]["watched"] == 0
    recalled = channel.recall(perturb_to_cosine(keys[::9], 0.8))
    correct = np.array(recalled.ids) == np.arange(0, 9000, 9)
    assert correct.mean() >= 0.99
    assert compute_relative_errors(recalled.values, values[::9])[correct].max() < 1e-5


def test_cues_at_cosine_one_half_find_their_entries():
    keys, channel = generate_unit_rows(2000, 256), create_chain(256)
    channel.store(keys, ids=range(2000))
    cues = perturb_to_cosine(keys[:1000], 0.5)
    assert compute_accuracy(channel.recall(cues, min_score=-1)) >= 0.95


@pytest.mark.parametrize(
    "keys",
    [
        np.arange(1500.0)[:, None],
        generate_unit_rows(1, 40) + 1e-5 * generate_unit_rows(1500, 40, 1),
        generate_unit_rows(1, 40) * np.arange(1.0, 1501)[:, None],
    ],
    ids=["line", "near-duplicates", "multiples"],
)
def test_stored_keys_recall_their_entries_despite_cross_talk(keys):
    channel = create_chain(keys.shape[1])
    channel.store(keys, ids=range(1500))
    assert channel.recall(keys, min_score=1).ids == list(range(1500))


@pytest.mark.parametrize("key_dim", [8, 48])
def test_incremental_counters_equal_recomputed_ones(monkeypatch, key_dim):
    """Covers growth, gradual refits and shrinking. Each write follows a discarded one."""
    monkeypatch.setattr("amserve.memories.chain.scope._REFIT_RATIO", 1)
    rng, options = np.random.default_rng(0), ChainOptions(key_dim=key_dim, value_dim=3)
    memory, copy, keys_by_slot, layouts = Chain(options), Chain(options), {}, set()
    for step in range(60):
        added_count, removed_count = (120, 20) if step < 30 else (5, 90)
        live_slots = sorted(keys_by_slot)
        removed = rng.choice(live_slots, min(removed_count, len(live_slots)), replace=False)
        for slot in removed:
            del keys_by_slot[slot]
        slots = [slot for slot in range(4000) if slot not in keys_by_slot][:added_count]
        keys = generate_unit_rows(added_count, key_dim, step)
        keys_by_slot |= dict(zip(slots, keys, strict=True))
        write_entries(memory, removed, slots, -keys)
        for instance in memory, copy:
            write_entries(instance, removed, slots, keys)()
        arrays = memory.export_state()
        layouts.add(("scope0.current.axes" in arrays, "scope0.previous.axes" in arrays))
        if step % 6 == 5:
            np.testing.assert_equal(copy.export_state(), arrays)
            copy = restore_memory(memory, options)
            for actual, expected in zip(get_banks(memory), get_banks(copy), strict=True):
                assert np.array_equal(actual, expected)
            sums = (get_sums(instance) for instance in (memory, copy))
            np.testing.assert_equal(*sums)
            slots = np.array(sorted(keys_by_slot))
            keys = np.array([keys_by_slot[slot] for slot in slots])
            np.testing.assert_array_equal(memory.read_entries(slots)[0], keys)
            np.testing.assert_allclose(
                memory._entries.compute_values(slots), keys[:, :3], atol=1e-6
            )
            cues = keys[::20] + 0.01 * generate_unit_rows(len(keys[::20]), key_dim)
            assert np.mean(memory._entries.search(cues, 1, 0)[1][:, 0] == slots[::20]) > 0.97
    assert layouts == {(False, False), (True, False), (True, True)}
    assert not get_banks(memory)


def test_scope_is_unaffected_by_a_large_scope(tmp_path):
    keys, cues = generate_unit_rows(1500, 64), generate_unit_rows(50, 64, 2)
    db = amserve.open()
    alone, shared = (db.create(name, "chain", key_dim=64) for name in ("alone", "shared"))
    shared.store(keys[0] + 0.5 * generate_unit_rows(3000, 64, 1), scope="large")
    for channel in alone, shared:
        channel.store(keys[:20], ids=range(20), scope="small")
        channel.store(keys, ids=range(1500), scope="medium")
    shared.snapshot(tmp_path / "snapshot")
    for channel in shared, db.restore("copy", tmp_path / "snapshot"):
        for scope in "small", "medium":
            for min_score in None, -1:
                expected, actual = (
                    c.recall(keys[:50] + cues, k=3, scope=scope, min_score=min_score)
                    for c in (alone, channel)
                )
                assert actual.ids == expected.ids
                np.testing.assert_array_equal(actual.scores, expected.scores)


def test_solved_stages_reject_a_scope():
    with pytest.raises(amserve.InvalidArgument, match="scope"):
        create_chain(stages=["elm", "elm"]).store(generate_unit_rows(1, 64), scope="s")


def test_keys_sorted_by_cluster_are_found():
    centres = generate_unit_rows(60, 96, 1).repeat(100, axis=0)
    keys, channel = centres + 0.4 * generate_unit_rows(6000, 96), create_chain(96)
    channel.store(keys, ids=range(6000))
    recalled = channel.recall(keys[::20] + 0.3 * generate_unit_rows(300, 96, 2), min_score=-1)
    assert np.mean(np.array(recalled.ids) == np.arange(0, 6000, 20)) >= 0.98


def test_shifted_keys_cause_a_refit():
    memory, offset = Chain(ChainOptions(key_dim=64)), 5 * generate_unit_rows(1, 64, 9)
    write_entries(memory, NO_SLOTS, range(3000), generate_unit_rows(3000, 64))()
    keys = offset + generate_unit_rows(6000, 64, 1)
    for start in range(0, 6000, 100):
        write_entries(memory, NO_SLOTS, range(3000 + start, 3100 + start), keys[start:][:100])()
    _, slots = memory._entries.search(keys[::20] + 0.3 * generate_unit_rows(300, 64, 2), 1, 0)
    assert np.mean(slots[:, 0] == np.arange(3000, 9000, 20)) > 0.95


@pytest.mark.parametrize("batch_size", [1, 300])
def test_no_array_points_at_a_deleted_cluster(batch_size):
    secret, keys = generate_unit_rows(1, 128, 5), generate_unit_rows(1500, 128)
    keys[:300] = secret + 0.05 * keys[:300]
    memory = Chain(ChainOptions(key_dim=128))
    write_entries(memory, NO_SLOTS, range(1500), keys)()

    def compute_max_cosine():
        arrays = [a for name, a in memory.export_state().items() if name.startswith("scope0")]
        rows = np.vstack([array for array in arrays if array.shape[-1] == 128])
        return np.max(np.abs(rows @ secret[0]) / (np.linalg.norm(rows, axis=1) + 1e-9))

    assert compute_max_cosine() > 0.9
    for start in range(0, 300, batch_size):
        write_entries(memory, np.arange(start, start + batch_size), [], keys[:0])()
    assert compute_max_cosine() < 0.5


def test_nbytes_matches_the_allocations():
    keys = generate_unit_rows(1000, 64)
    tracemalloc.start()
    memory = Chain(ChainOptions(key_dim=64, value_dim=3))
    empty_bytes, start_bytes = memory.nbytes, tracemalloc.get_traced_memory()[0]
    write_entries(memory, NO_SLOTS, range(1000), keys)()
    allocated_bytes = tracemalloc.get_traced_memory()[0] - start_bytes
    tracemalloc.stop()
    assert 1 <= (memory.nbytes - empty_bytes) / allocated_bytes < 1.3


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("scope", lambda array: array - 1),
        ("scope0.due", lambda array: array + 1),
        ("scope0.due", lambda array: array[:1]),
        ("scope0.due", lambda array: array - 1),
        ("scope0.current.axes", lambda array: array[:, 1:]),
        ("scope0.current.damping", lambda array: array - 1),
    ],
)
def test_load_rejects_corrupt_arrays(name, corrupt):
    memory = Chain(options := ChainOptions(key_dim=40))
    write_entries(memory, NO_SLOTS, range(1100), generate_unit_rows(1100, 40))()
    arrays = memory.export_state()
    with pytest.raises(amserve.CorruptData):
        restore_memory(memory, options, arrays | {name: corrupt(arrays[name])})


def test_scan_sees_each_write_and_only_its_own_scope():
    keys = generate_unit_rows(3, 64)
    with amserve.open() as db:
        channel = db.create("c", "chain", key_dim=64)
        channel.store(keys[:2], ids=["a", "b"], scope="first")
        channel.store(keys[1::-1], ids=["c", "d"], scope="second")
        cues = keys + 0.01
        assert channel.recall(cues[0], scope="first").ids == "a"
        assert channel.recall(cues[0], scope="second").ids == "d"
        channel.store(keys[2], ids="c", scope="second")
        assert channel.recall(cues[2], scope="second").ids == "c"
