"""Estimates of the default threshold that are spread over many small writes."""

import shutil

import msgspec
import numpy as np
import pytest

import amserve
from amserve.engine import threshold_sample, thresholds
from amserve.storage.snapshot import read_snapshot, write_snapshot
from tests.engine.test_thresholds import add_noise, generate_offset_keys, get_min_score
from tests.support.vectors import generate_unit_rows

KINDS = {"sparse": {}, "chain": {}, "total": {"value_dim": 2}}


def create_channel(db, kind="sparse"):
    return db.create("c", kind, key_dim=128, **KINDS[kind])


def write_randomly(channels, kind, key, rng, id_count):
    """Apply one random store, relabelling or deletion to each of `channels`."""
    entry_id, label, choice = int(rng.integers(id_count)), int(rng.integers(90)), rng.random()
    for channel in channels:
        if choice < 0.8:
            channel.store(key, key[:2] if kind == "total" else None, ids=entry_id, labels=label)
        elif choice < 0.9:
            channel.update([entry_id], labels=[label])
        else:
            channel.delete([entry_id])


def read_threshold_documents(channel, path):
    channel.snapshot(path)
    return msgspec.json.decode(read_snapshot(path).document)["thresholds"]


def store_until_pending(channel, keys, path):
    """Store `keys` until a successor of the threshold is pending. Return how many were stored."""
    channel.store(keys[:200], ids=range(200))
    for row in range(200, len(keys)):
        channel.store(keys[row], ids=row)
        if len(read_threshold_documents(channel, path)) == 2:
            return row + 1
    pytest.fail("no successor was stored")


@pytest.mark.parametrize("kind", KINDS)
def test_prefetched_sample_equals_a_fresh_one(kind, monkeypatch):
    monkeypatch.setattr(threshold_sample, "_MAX_SAMPLE_SIZE", 200)
    draw_prefetched, entry_counts = threshold_sample.SamplePrefetcher.draw_sample, []

    def compare_samples(prefetcher):
        if actual := draw_prefetched(prefetcher):
            expected = prefetcher._sampler.draw_sample(prefetcher._code)
            np.testing.assert_array_equal(actual.slots, expected.slots)
            np.testing.assert_array_equal(actual.vectors[actual.rows], expected.vectors)
            assert actual[4:] == expected[4:]
            entry_counts.append(actual.entry_count)
        return actual

    monkeypatch.setattr(threshold_sample.SamplePrefetcher, "draw_sample", compare_samples)
    channel, rng = create_channel(amserve.open(), kind), np.random.default_rng(0)
    # With an offset, a small chain refits its normaliser too often for the cache to stay valid.
    for key in generate_unit_rows(900, 128):
        write_randomly([channel], kind, key, rng, 4000)
    assert min(entry_counts) < 200 < 300 < max(entry_counts)


def test_prefetched_directions_are_not_used_after_the_memory_changes_them(monkeypatch):
    db = amserve.open()
    channel = create_channel(db)
    channel.store(generate_unit_rows(100, 128))
    samplers, create_prefetcher = [], threshold_sample.SamplePrefetcher
    monkeypatch.setattr(
        thresholds,
        "SamplePrefetcher",
        lambda *args: samplers.append(args) or create_prefetcher(*args),
    )
    for key in generate_unit_rows(40, 128, 1):
        channel.store(key)
    sampler, code = samplers[0]
    prefetcher = create_prefetcher(sampler, code)
    assert prefetcher.draw_sample()
    read_directions = type(sampler.memory).read_directions
    monkeypatch.setattr(
        type(sampler.memory), "read_directions", lambda *args: read_directions(*args) + 1
    )
    assert prefetcher.draw_sample() is None


@pytest.mark.parametrize("kind", KINDS)
def test_snapshots_and_replay_during_an_estimate_change_no_threshold(kind, tmp_path):
    rng, path, pending_count = np.random.default_rng(1), tmp_path / "snapshot", 0
    undisturbed, copies = create_channel(amserve.open(), kind), []
    with amserve.open(tmp_path / "data") as db:
        channel = create_channel(db, kind)
        for row, key in enumerate(generate_offset_keys(330, 0)):
            write_randomly([undisturbed, channel, *copies], kind, key, rng, 400)
            assert len(set(map(get_min_score, [undisturbed, channel, *copies]))) == 1
            if row % 17 == 0 and row > 80:
                pending_count += len(read_threshold_documents(channel, path)) == 2
                copies = [*copies[-2:], amserve.open().restore("c", path)]
        shutil.copytree(tmp_path / "data", tmp_path / "crashed")
    assert pending_count >= 2
    expected = read_threshold_documents(undisturbed, path)
    for directory in "data", "crashed":
        with amserve.open(tmp_path / directory) as db:
            assert read_threshold_documents(db["c"], path) == expected


def test_spread_estimate_equals_a_whole_one_of_the_same_entries(tmp_path):
    keys = generate_unit_rows(400, 128)
    keys[200:212] = add_noise(keys[:12], 0.6, 1)
    channel, expected = (create_channel(amserve.open()) for _ in range(2))
    row = store_until_pending(channel, keys, tmp_path / "snapshot")
    expected.store(keys[:row])
    assert get_min_score(channel) != get_min_score(expected)
    for key in keys[row:300]:
        channel.store(key)
    assert get_min_score(channel) == get_min_score(expected)


def test_successor_forgets_the_deleted_entries_that_raised_it(tmp_path):
    keys, path = generate_unit_rows(400, 128), tmp_path / "snapshot"
    keys[200:212] = add_noise(keys[:12], 0.6, 1)
    channel = create_channel(amserve.open())
    row = store_until_pending(channel, keys, path)
    assert read_threshold_documents(channel, path)[1][1] > 0.7
    for entry_id in range(200, 212):
        channel.delete([entry_id])
    assert all(document[1] < 0.7 for document in read_threshold_documents(channel, path))
    for key in keys[row:]:
        channel.store(key)
        assert get_min_score(channel) < 0.7


def test_successor_without_a_threshold_is_corrupt(tmp_path):
    path = tmp_path / "snapshot"
    store_until_pending(create_channel(amserve.open()), generate_unit_rows(400, 128), path)
    archive = read_snapshot(path)
    document = msgspec.json.decode(archive.document)
    del document["thresholds"][0]
    write_snapshot(path, archive._replace(document=msgspec.json.encode(document)))
    with pytest.raises(amserve.CorruptData, match="thresholds"):
        amserve.open().restore("c", path)
