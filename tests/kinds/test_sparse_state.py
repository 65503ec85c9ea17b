"""Internal state of the `sparse` kind: staging, snapshots and determinism."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amserve.api.errors import CorruptData
from amserve.kernels import SUPPORTED_VARIANTS
from amserve.memories.base import EntryBatch, Query
from amserve.memories.sparse.memory import Sparse, SparseOptions, SparseRecallOptions
from tests.support.vectors import generate_unit_rows


def stage_write(memory, keys, slots, removed=(), scope=0, replay=False):
    """Stage entries whose values are the first two columns of `keys`, and return the commit."""
    keys, scopes = np.ascontiguousarray(keys, np.float32), np.full(len(keys), scope, np.int64)
    removed, slots = np.array(removed, np.int64), np.array(slots, np.int64)
    batch = EntryBatch(removed, slots, keys, keys[:, :2].copy(), None, scopes)
    return memory.stage_entries(batch, replay)


def create_memory(keys):
    memory = Sparse(SparseOptions(key_dim=keys.shape[1], value_dim=2))
    stage_write(memory, keys, range(len(keys)))()
    return memory


def recall_cues(memory, cues, k=3, scope=0, expires=None):
    query = Query(k, SparseRecallOptions(effort=0.2), scope, expires, 1.0)
    return memory.recall(np.ascontiguousarray(cues, np.float32), query)


def capture_results(memory, cues, scope=0):
    result = recall_cues(memory, cues, scope=scope)
    return result.slots.tolist(), result.scores.tobytes()


def export_arrays(memory):
    return {name: np.asarray(array) for name, array in memory.export_state().items()}


def reload_memory(memory, **overrides):
    """Return a copy loaded from the exported arrays. An override of None omits that array."""
    state = memory.export_state()
    arrays = {name: array for name, array in (state | overrides).items() if array is not None}
    restored = Sparse(SparseOptions(key_dim=state["directions"].shape[1], value_dim=2))
    restored.load_state(arrays, np.sort(state["slot"]).astype(np.int64), 0)
    return restored


WRITES = st.tuples(
    st.sampled_from([0, 1, 30, 200, 1500]),  # rows added
    st.sampled_from([0, 0, 0.01, 0.1, 0.9, 1]),  # fraction removed
    st.sampled_from(["uniform", "uniform", "offset", "duplicate"]),
    st.sampled_from([0, 0, 0, 1, 200]),  # scope
    st.booleans(),  # whether the replica is reloaded before the write
)


@settings(max_examples=25)
@given(st.lists(WRITES, min_size=3, max_size=10))
def test_reloads_and_discarded_writes_do_not_change_results(writes):
    rng, initial_keys = np.random.default_rng(0), generate_unit_rows(2000, 40)
    memory = create_memory(initial_keys)
    replica, live = reload_memory(memory), {slot: (key, 0) for slot, key in enumerate(initial_keys)}
    noisy_cues = initial_keys[:20] + generate_unit_rows(20, 40, 1)
    cues = np.concatenate([noisy_cues, np.ones((5, 40)) + initial_keys[:5]])
    for seed, (added_count, removed_fraction, pattern, scope, reload) in enumerate(writes, 2):
        removed = rng.permutation(list(live))[: int(removed_fraction * len(live))].tolist()
        for slot in removed:
            del live[slot]
        slots = sorted(set(range(len(live) + added_count)) - set(live))[:added_count]
        keys = generate_unit_rows(added_count, 40, seed) * (pattern != "duplicate")
        keys += pattern != "uniform"
        live.update({slot: (key, scope) for slot, key in zip(slots, keys, strict=True)})

        expected = capture_results(memory, cues)
        stage_write(memory, cues, range(30_000, 30_025))
        if slots:
            stage_write(memory, cues[:1], slots[:1], removed)
        commit = stage_write(memory, keys, slots, removed, scope)
        assert capture_results(memory, cues) == expected
        commit()
        replica = reload_memory(replica) if reload else replica
        stage_write(replica, keys, slots, removed, scope, replay=True)()

        for code in {0, scope} & {entry_scope for _, entry_scope in live.values()}:
            assert capture_results(memory, cues, code) == capture_results(replica, cues, code)
            members = [slot for slot, (_, entry_scope) in live.items() if entry_scope == code]
            recalled_slots = recall_cues(memory, cues, scope=code).slots[:, : len(members)]
            assert np.isin(recalled_slots, members).all()
            member_keys = np.array([live[slot][0] for slot in members[::50]])
            values = recall_cues(memory, member_keys, 1, code).values[:, 0]
            np.testing.assert_array_equal(values, member_keys[:, :2])


def test_repeated_overwrites_keep_posting_lists_consistent():
    keys = generate_unit_rows(8000, 40)
    memory = create_memory(keys)
    for _ in range(1300):
        stage_write(memory, keys[:1], [0], [0])()
    cues = keys[:1] + generate_unit_rows(20, 40, 1) / 2
    assert (recall_cues(memory, cues).slots[:, 0] == 0).all()
    assert capture_results(memory, cues) == capture_results(reload_memory(memory), cues)


def test_expired_entries_are_filtered_before_ranking():
    keys = generate_unit_rows(5000, 40)
    memory, expires = create_memory(keys), np.ones(5000)
    expires[::500] = np.inf
    slots = recall_cues(memory, keys[1:20], k=11, expires=expires).slots
    assert (np.sort(slots) == [-1, *range(0, 5000, 500)]).all()


def test_snapshot_excludes_removed_entries():
    keys = generate_unit_rows(1000, 40)
    memory = create_memory(keys)
    removed_direction = export_arrays(memory)["directions"][5].tobytes()
    stage_write(memory, keys[:0], [], [5])()
    snapshot_bytes = b"".join(array.tobytes() for array in export_arrays(memory).values())
    assert removed_direction not in snapshot_bytes
    assert keys[5, :2].tobytes() not in snapshot_bytes
    assert keys[6, :2].tobytes() in snapshot_bytes


def test_snapshot_digest_matches_reference_implementation():
    key, expected, mask = np.array([1.5, -0.0, -3], np.float32), 0, (1 << 64) - 1
    for index, bits in enumerate((key + np.float32(0)).view(np.uint32).tolist(), 1):
        mixed = (bits ^ index * 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9 & mask
        mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB & mask
        expected += mixed ^ mixed >> 29
    assert export_arrays(create_memory(key[None]))["digest"].tolist() == [expected & mask]


def test_load_rejects_each_corrupt_array():
    memory = create_memory(generate_unit_rows(400, 40))
    state = export_arrays(memory)
    for name, array in state.items():
        corruptions = [array[:-1], array.astype(np.complex64), None]
        if array.dtype.kind in "if":
            corruptions.append(out_of_range := array.copy())
            out_of_range.flat[-1] = np.inf if array.dtype.kind == "f" else np.iinfo(array.dtype).min
        for corrupt in corruptions:
            with pytest.raises(CorruptData):
                reload_memory(memory, **{name: corrupt})
    for name, value in (("slot", 1), ("scope", 1 << 30), ("counts", 1 << 40)):
        corrupt = state[name].copy()
        corrupt[0] = value
        with pytest.raises(CorruptData, match=name):
            reload_memory(memory, **{name: corrupt})


def compute_fingerprint():
    """Return a SHA-256 hex digest of the results and snapshots of three fixed memories."""
    digest = hashlib.sha256()
    for dim, rank in ((77, 77), (70, 5), (5, 5)):
        # Integer products are exact, so the keys are independent of this process's BLAS.
        rng = np.random.default_rng(dim)
        keys = rng.integers(-99, 99, (3000, rank)) @ rng.integers(-9, 9, (rank, dim)) + 50
        memory = create_memory(keys[:2000])
        stage_write(memory, keys[2000:], range(2000, 3000))()
        cues = keys[::10] + rng.integers(-999, 999, (300, dim))
        digest.update(repr(capture_results(memory, cues)).encode())
        digest.update(b"".join(array.tobytes() for array in export_arrays(memory).values()))
    return digest.hexdigest()


@pytest.mark.parametrize(("thread_count", "variant"), list(enumerate(SUPPORTED_VARIANTS, 1)))
def test_results_are_bit_identical_across_variants_and_thread_counts(thread_count, variant):
    script = "from tests.kinds.test_sparse_state import compute_fingerprint as f; print(f())"
    environment = os.environ | {"AMSERVE_SIMD": variant, "AMSERVE_THREADS": str(thread_count)}
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], text=True
    )
    assert output.strip() == compute_fingerprint()
