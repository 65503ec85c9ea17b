"""The default threshold of stored entries, in every kind that has one."""

import shutil

import numpy as np
import pytest

import amserve
from amserve.storage.snapshot import read_snapshot
from tests.support.vectors import generate_unit_rows, normalise_rows

DIM = 128
KINDS = {
    "sparse": {"kind": "sparse"},
    "chain": {"kind": "chain", "capacity": 512},
    "total": {"kind": "total", "capacity": 512, "value_dim": 2},
}
for_each_kind = pytest.mark.parametrize("kind", KINDS)


def create_channel(kind, db=None, name="c"):
    return (db or amserve.open()).create(name, key_dim=DIM, **KINDS[kind])


def store_keys(channel, keys, **columns):
    """Store `keys`, with values that are a smooth function of them if the kind needs any."""
    values = keys[:, :2] if channel.info()["kind"] == "total" else None
    return channel.store(keys, values, **columns)


def get_min_score(channel):
    return channel.info()["min_score"]


def add_noise(keys, norm, seed):
    return normalise_rows(keys + norm * generate_unit_rows(*keys.shape, seed))


def generate_offset_keys(row_count, seed):
    """Return keys whose cosine with one another is about 0.85."""
    offset = 2.4 * generate_unit_rows(1, DIM, 99)
    return normalise_rows(generate_unit_rows(row_count, DIM, seed) + offset)


@for_each_kind
@pytest.mark.parametrize("entry_count", [1, 2, 3, 10, 60])
def test_few_entries_reject_unrelated_cues_with_a_high_baseline_cosine(kind, entry_count):
    channel, keys = create_channel(kind), generate_offset_keys(entry_count, 0)
    store_keys(channel, keys)
    assert channel.recall(keys).found.all()
    assert channel.recall(add_noise(keys, 0.02, 1)).found.all()
    assert channel.recall(generate_offset_keys(500, 2)).found.mean() <= 0.01


@for_each_kind
@pytest.mark.parametrize("column", ["labels", "payloads"])
def test_neighbours_with_the_same_answer_do_not_raise_the_threshold(kind, column):
    topics = generate_unit_rows(60, DIM)
    keys = np.vstack([topics, add_noise(topics, 0.5, 1)])
    shared, distinct, baseline = (create_channel(kind) for _ in range(3))
    answers = [str(row % 60) for row in range(120)]
    store_keys(
        shared, keys, **{column: answers if column == "labels" else [*map(str.encode, answers)]}
    )
    store_keys(distinct, keys, labels=range(120))
    store_keys(baseline, topics)
    assert get_min_score(shared) == pytest.approx(get_min_score(baseline), abs=0.05)
    assert get_min_score(distinct) > 0.8 > get_min_score(shared) + 0.1


def test_entries_with_one_answer_are_no_stricter_than_one_entry():
    channel, keys = create_channel("sparse"), generate_offset_keys(40, 0)
    channel.store(keys[0], labels="a")
    single_entry_score = get_min_score(channel)
    channel.store(keys[1:], labels=["a"] * 39)
    assert get_min_score(channel) <= single_entry_score
    assert not channel.recall(generate_offset_keys(200, 1)).found.any()


def test_dense_low_dimensional_keys_are_not_taken_for_duplicates():
    points = generate_unit_rows(3000, 3) @ generate_unit_rows(3, DIM, 1)
    channel = create_channel("sparse")
    channel.store(points[:2000])
    assert channel.recall(points[2000:]).found.mean() < 0.2


@pytest.mark.parametrize("entry_count", [1, 30, 700, 6000])
def test_threshold_depends_only_on_the_entries_of_its_scope(entry_count):
    keys, dedicated, shared = (
        generate_offset_keys(entry_count, 0),
        *map(create_channel, ["sparse"] * 2),
    )
    dedicated.store(keys)
    shared.store(add_noise(keys[:1].repeat(400, axis=0), 0.1, 1), scope="other")
    shared.store(keys[::-1])
    assert get_min_score(shared) == get_min_score(dedicated)


def test_extrapolation_from_a_sample_keeps_false_hits_rare():
    keys = generate_unit_rows(41_000, 8) @ generate_unit_rows(8, 32, 1)
    channel = amserve.open().create("c", "sparse", key_dim=32)
    channel.store(keys[:40_000])
    assert channel.recall(keys[40_000:]).found.mean() < 0.06
    assert channel.recall(keys[:1000] + 0.01 * generate_unit_rows(1000, 32, 2)).found.mean() > 0.95


@for_each_kind
@pytest.mark.parametrize(("entry_count", "paraphrase_count"), [(12, 1), (100, 8)])
def test_threshold_forgets_the_deleted_entries_that_raised_it(
    kind, entry_count, paraphrase_count, tmp_path
):
    db, keys = amserve.open(), generate_unit_rows(entry_count, DIM)
    channel, expected = create_channel(kind, db), create_channel(kind)
    store_keys(expected, keys, ids=range(entry_count))
    ids = range(entry_count + paraphrase_count)
    store_keys(channel, np.vstack([keys, add_noise(keys[:paraphrase_count], 0.6, 1)]), ids=ids)
    if paraphrase_count > 1:
        assert get_min_score(channel) > get_min_score(expected) + 0.1
    channel.snapshot(tmp_path / "snapshot")
    for copy in channel, db.restore("copy", tmp_path / "snapshot"):
        for entry_id in ids[entry_count:]:
            copy.delete([entry_id])
        assert get_min_score(copy) == get_min_score(expected)


def test_emptied_scope_leaves_no_threshold(tmp_path):
    channel = create_channel("sparse")
    empty_score = get_min_score(channel)
    channel.delete(channel.store(generate_unit_rows(50, DIM), scope="gone"), scope="gone")
    assert get_min_score(channel) == empty_score
    channel.snapshot(tmp_path / "snapshot")
    assert b"gone" not in read_snapshot(tmp_path / "snapshot").document


def test_relabelling_updates_the_threshold():
    topics, channel = generate_unit_rows(60, DIM), create_channel("sparse")
    channel.store(np.vstack([topics, add_noise(topics, 0.5, 1)]), ids=range(120))
    assert get_min_score(channel) > 0.8
    channel.update(range(120), labels=list(range(60)) * 2)
    assert get_min_score(channel) < 0.7


@pytest.mark.parametrize("kind", ["sparse", "chain"])
def test_restore_and_replay_reach_the_same_thresholds(kind, tmp_path):
    keys, rng = generate_offset_keys(150, 0), np.random.default_rng(0)

    def write(channels, rows):
        scores = set()
        for row in rows:
            entry_id = int(rng.integers(60))
            for channel in channels:
                channel.store(keys[row], ids=entry_id, labels=row % 40)
            assert len(set(map(get_min_score, channels))) == 1
            scores.add(get_min_score(channels[0]))
        assert len(scores) > 1

    with amserve.open(tmp_path / "data") as db:
        channel = create_channel(kind, db)
        write([channel], range(50))
        channel.snapshot(tmp_path / "snapshot")
        write([channel, db.restore("copy", tmp_path / "snapshot")], range(50, 150))
        expected = get_min_score(channel)
        shutil.copytree(tmp_path / "data", tmp_path / "crashed")
    for directory in "data", "crashed":
        with amserve.open(tmp_path / directory) as db:
            assert get_min_score(db["c"]) == get_min_score(db["copy"]) == expected


def test_info_follows_the_largest_scope():
    rng = np.random.default_rng(0)
    with amserve.open() as db:
        channel = db.create("c", "sparse", key_dim=16)
        scopes = db._backend.get_channel("c").state.table.scopes
        for _ in range(200):
            scope, entry_id = int(rng.integers(4)), int(rng.integers(5))
            if rng.random() < 0.5:
                channel.store(rng.standard_normal(16), ids=entry_id, scope=scope)
            else:
                channel.delete(entry_id, scope=scope)
            counts = channel.list_scopes()
            code = scopes.find_largest_code()
            assert counts.get(scopes.scopes.get(code), 0) == max(counts.values(), default=0)
            if counts:
                expected = channel.info(scope=scopes.scopes[code])["min_score"]
                assert channel.info()["min_score"] == expected
