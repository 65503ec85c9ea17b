"""Shareable snapshots, probabilities, dropped labels, stale recalls and memory use of `elm`."""

import threading
import tracemalloc

import numpy as np
import pytest

import amserve
from amserve.memories.base import EntryBatch, Query, TrainBatch
from amserve.memories.elm import Elm
from amserve.memories.elm import memory as elm_memory
from amserve.memories.elm.model import Model
from amserve.memories.elm.options import ElmOptions
from amserve.memories.elm.snapshot import migrate_elm_state
from tests.kinds.test_elm_defaults import create_channel, generate_clusters
from tests.support.vectors import generate_unit_rows

NO_SLOTS = np.zeros(0, np.int64)


def train(memory, keys, targets):
    values, labels = (None, targets) if targets.ndim == 1 else (targets, None)
    memory.stage_train(TrainBatch(keys, values, labels, None), False)()


def recall(memory, cues, max_staleness=0.0):
    return memory.recall(cues, Query(1, None, -1, None, 0, max_staleness=max_staleness))


def find_max_window_correlation(array, keys):
    """Return the highest |correlation| of a key with consecutive elements of a row of `array`."""
    if array.dtype.kind != "f" or not array.size or array.shape[-1] < keys.shape[1]:
        return 0
    rows = np.float64(array.reshape(-1, array.shape[-1])[:, -200:])
    windows = np.lib.stride_tricks.sliding_window_view(rows, keys.shape[1], axis=1)
    windows, keys = (x - x.mean(-1, keepdims=True) for x in (windows, np.float64(keys)))
    norms = np.linalg.norm(windows, axis=-1, keepdims=True) * np.linalg.norm(keys, axis=1)
    return np.abs(windows @ keys.T / np.maximum(norms, 1e-300)).max()


@pytest.mark.parametrize("row_count", [30, 300, 700])
def test_shareable_state_has_no_key_even_of_a_label_with_one_row(row_count):
    keys, labels = generate_clusters(row_count, 5)
    keys[0], labels[0] = generate_unit_rows(1, 64, 7)[0], 5
    memory = Elm(ElmOptions(key_dim=64, width=200))
    train(memory, keys, labels)
    full, shareable = (
        max(find_max_window_correlation(array, keys[:30]) for array in arrays.values())
        for arrays in (memory.export_state(), memory.export_shareable_state())
    )
    assert full > 0.9999
    assert shareable < 0.95


@pytest.mark.parametrize("options", [{}, {"half_life": 300}, {"trainer": "gradient"}], ids=str)
@pytest.mark.parametrize(("key_dim", "value_dim"), [(5, None), (5, 2), (40, None), (40, 2)])
@pytest.mark.parametrize("row_count", [1, 50, 200, 512, 700])
def test_shareable_state_answers_alike_and_goes_on_learning(row_count, key_dim, value_dim, options):
    keys, labels = generate_clusters(3000, 4, key_dim)
    targets = np.sin(3 * keys[:, :2]) if value_dim else labels
    options = ElmOptions(key_dim=key_dim, value_dim=value_dim, width=128, **options)
    original, cues = Elm(options), keys[-200:]
    train(original, keys[:row_count], targets[:row_count])
    restored = original
    for export in (Elm.export_shareable_state, Elm.export_state, Elm.export_shareable_state):
        arrays, restored = export(restored), Elm(options)
        restored.load_state(arrays, NO_SLOTS, 4)
        actual, expected = recall(restored, cues), recall(original, cues)
        for field in ("scores", "values" if value_dim else "probabilities"):
            np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field))
    for rows in np.split(np.arange(row_count, 2800), [1, 2, 80]):
        errors = []
        for memory in (restored, original):
            train(memory, keys[rows], targets[rows])
            result = recall(memory, cues)
            estimates = result.values[:, 0] if value_dim else result.labels[:, 0]
            errors.append(np.minimum(np.abs(estimates - targets[-200:]), 1).mean())
    assert errors[0] < 1.2 * errors[1] + 0.02
    assert restored.get_details() == original.get_details()


@pytest.mark.parametrize("batch_size", [1, 3000])
def test_probabilities_approach_the_true_ones(batch_size):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((4000, 4))
    true_probabilities = 1 / (1 + np.exp(1 - 2 * keys[:, 0]))
    labels = (rng.random(4000) < true_probabilities).astype(int)
    channel = create_channel(4)
    for start in range(0, 3000, batch_size):
        channel.train(keys[start : start + batch_size], labels=labels[start : start + batch_size])
    result = channel.recall(keys[3000:], k=2, min_score=-1)
    actual = np.asarray(result.probabilities)[np.array(result.labels) == 1]
    assert np.abs(actual - true_probabilities[3000:]).mean() < 0.04
    np.testing.assert_allclose(np.sum(result.probabilities, axis=1), 1, atol=1e-5)


def test_probabilities_are_not_confident_about_memorised_noise():
    channel = create_channel(64, width=512, ridge=1e-3)
    channel.train(generate_unit_rows(300, 64), labels=np.arange(300) % 2)
    assert channel.recall(generate_unit_rows(300, 64, 1), min_score=-1).probabilities.mean() < 0.6


@pytest.mark.parametrize("row_count", [100, 900, 3000])
@pytest.mark.parametrize("is_restored", [False, True])
def test_dropped_label_leaves_no_row_and_its_code_is_reusable(row_count, is_restored):
    (keys, labels), options = generate_clusters(row_count, 4), ElmOptions(key_dim=64, width=200)
    memory = Elm(options)
    train(memory, keys, labels)
    if is_restored:
        arrays, memory = memory.export_shareable_state(), Elm(options)
        memory.load_state(arrays, NO_SLOTS, 4)
    recall(memory, keys)
    memory.stage_drop_label(2)()
    result = recall(memory, keys, max_staleness=60)
    assert not memory.is_label_trained(2)
    assert (result.labels[:, 0] == labels).tolist() == (labels != 2).tolist()
    arrays = memory.export_state()
    assert not any(keys[2].tobytes() in array.tobytes() for array in arrays.values())
    memory = Elm(options)
    memory.load_state(arrays, NO_SLOTS, 4)
    new_keys = generate_unit_rows(1, 64, 5) + generate_unit_rows(20, 64, 6) / 2
    train(memory, new_keys, np.full(20, 2))
    assert (recall(memory, new_keys).labels == 2).all()
    assert (recall(memory, keys[labels == 2]).scores < 0.5).mean() > 0.9


def test_stale_recall_does_not_wait_and_is_bounded_in_age(monkeypatch):
    keys, labels = generate_clusters(60, 3)
    memory, clock, may_update = Elm(ElmOptions(key_dim=64, width=512)), [0.0], threading.Event()
    train(memory, keys[labels < 2], labels[labels < 2])
    recall(memory, keys)
    update = Model.update
    monkeypatch.setattr(elm_memory, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Model, "update", lambda *args: may_update.wait(30) and update(*args))
    for clock[0] in (100.0, 100.8):
        train(memory, keys[labels == 2], labels[labels == 2])
    assert 2 not in recall(memory, keys, max_staleness=1).labels
    assert (memory.get_max_inline_rows(1) > 0, memory.max_inline_rows) == (True, 0)
    clock[0] = 101.1  # the older write decides
    assert memory.get_max_inline_rows(1) == 0
    may_update.set()
    assert (recall(memory, keys, max_staleness=1).labels[:, 0] == labels).all()


def test_stale_recall_starts_the_update_and_sees_stored_entries():
    (keys, labels), memory = generate_clusters(60, 3), Elm(ElmOptions(key_dim=64, width=512))
    for rows in (labels < 2, labels == 2):
        train(memory, keys[rows], labels[rows])
        assert 2 not in recall(memory, keys, max_staleness=60).labels
    memory._background_update.result()
    assert 2 in recall(memory, keys, max_staleness=60).labels
    slots = np.zeros(1, np.int64)
    memory.stage_entries(EntryBatch(NO_SLOTS, slots, keys[:1], None, slots + 3, slots), False)()
    assert recall(memory, keys[:1], max_staleness=60).labels == 3


@pytest.mark.parametrize(("key_dim", "row_count"), [(384, 200), (64, 700), (64, 2500), (8, 3000)])
def test_reported_bytes_cover_the_allocated_ones(key_dim, row_count):
    keys, labels = generate_clusters(row_count, 77, key_dim)
    tracemalloc.start()
    memory = Elm(ElmOptions(key_dim=key_dim))
    estimated_bytes = memory.nbytes + memory.estimate_working_bytes(row_count, True)
    train(memory, keys, labels)
    recall(memory, keys[:1])
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes <= memory.nbytes <= min(estimated_bytes, 3 * allocated_bytes)


def test_quota_admits_many_small_routers_and_refuses_one_that_outgrows_it():
    keys, labels = generate_clusters(1100, 77, 384)
    db = amserve.open(max_memory=40 << 20)
    for index in range(4):
        db.create(f"router{index}", "elm", key_dim=384).train(keys[:200], labels=labels[:200])
    with pytest.raises(amserve.AmserveError, match="memory"):
        db["router0"].train(keys[200:], labels=labels[200:])
    assert db["router0"].info()["details"]["rows_learnt"] == 200


@pytest.mark.parametrize("row_count", [3, 600, 3000])
def test_channel_goes_on_after_its_only_label_is_dropped(row_count, tmp_path):
    keys, channel = generate_unit_rows(row_count, 40), create_channel(40, width=128)
    channel.train(keys, labels=["old"] * row_count)
    channel.drop_label("old")
    channel.snapshot(tmp_path / "snapshot")
    for each in (channel, amserve.open().restore("c", tmp_path / "snapshot")):
        assert not each.recall(keys[:3], min_score=-1).found.any()
        each.train(keys[:2], labels=["a", "b"])
        assert each.recall(keys[:2], min_score=-1).labels == ["a", "b"]


def test_version_1_state_of_long_keys_keeps_its_width():
    keys, labels = generate_clusters(20, 2, 1024)
    old = Elm(ElmOptions(key_dim=1024, width=3072, ridge=0.05))
    train(old, keys, labels)
    arrays = old.export_state()  # without a complete block, both versions have the same arrays
    migrate_elm_state({}, arrays)
    for export in (Elm.export_shareable_state, Elm.export_state):
        memory = Elm(ElmOptions(key_dim=1024))
        memory.load_state(arrays, NO_SLOTS, 2)
        np.testing.assert_allclose(recall(memory, keys).scores, recall(old, keys).scores, atol=1e-4)
        arrays = export(memory)


def test_long_keys_have_linear_features():
    rng = np.random.default_rng(0)
    keys = (rng.standard_normal((300, 20)) @ rng.standard_normal((20, 1024))).astype(np.float32)
    memory = Elm(ElmOptions(key_dim=1024, value_dim=5))
    train(memory, keys[:200], keys[:200, :5].copy())
    errors = recall(memory, keys[200:]).values[:, 0] - keys[200:, :5]
    assert np.square(errors).mean() < 1e-4 * keys.var()
