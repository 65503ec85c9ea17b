"""`calibrate`, `drop_label`, `rename_label` and the rolling error, through every client."""

import numpy as np
import pytest

import amserve
from tests.support.vectors import generate_unit_rows

DIM = 48
CENTRES = generate_unit_rows(4, DIM)
NAMES = ["alpha", "beta", "gamma", "delta"]


def generate_rows(row_count, seed, class_count=3, noise=0.4):
    classes = np.arange(row_count) % class_count
    keys = CENTRES[classes] + noise * generate_unit_rows(row_count, DIM, seed)
    return keys, [NAMES[index] for index in classes]


def test_calibrate_by_id_sets_the_threshold_of_one_scope(db):
    channel, keys = db.create("c", "sparse", key_dim=DIM), generate_unit_rows(100, DIM)
    scopes = [None, "a", "b"]
    for scope in scopes:
        channel.store(keys, ids=range(100), scope=scope)
    noisy = keys + 0.6 * generate_unit_rows(100, DIM, 1)
    impostors = keys + 0.9 * generate_unit_rows(100, DIM, 2)
    cues, ids = np.vstack([noisy, impostors]), [*range(100), *[None] * 100]
    for index, scope in enumerate(scopes):
        assert channel.recall(impostors, scope=scope).found.mean() > 0.9
        min_score = channel.calibrate(cues, ids=ids, max_error=0.05, scope=scope)
        result = channel.recall(cues, scope=scope)
        np.testing.assert_array_equal(result.found, result.scores >= min_score)
        assert result.found[:100].mean() > 0.7
        assert result.found[100:].sum() <= 0.05 * result.found.sum()
        if not index:
            assert channel.info()["min_score"] == min_score


def test_calibrate_by_label_rejects_an_untrained_topic(db):
    channel = db.create("c", "elm", key_dim=DIM)
    keys, labels = generate_rows(90, 1)
    channel.train(keys, labels=labels)
    cues, labels = generate_rows(400, 2, class_count=4)
    expected = [None if label == "delta" else label for label in labels]
    assert channel.calibrate(cues, expected, max_error=0.05) == channel.info()["min_score"]
    cues, labels = generate_rows(400, 3, class_count=4)
    result = channel.recall(cues)
    assert result.found.mean() > 0.6
    assert np.not_equal(result.labels, labels)[result.found].mean() <= 0.05


def test_refused_calibration_changes_nothing(db):
    channel, (keys, labels) = db.create("c", "sparse", key_dim=DIM), generate_rows(30, 1)
    with pytest.raises(amserve.InvalidArgument, match="store or train first"):
        channel.calibrate(keys, labels)
    channel.store(keys, labels=labels)
    info = channel.info()
    with pytest.raises(amserve.InvalidArgument, match="338 more examples"):
        channel.calibrate(keys, labels)
    with pytest.raises(amserve.InvalidArgument, match="cues"):
        channel.calibrate(keys[:, 1:], labels)
    assert channel.info() == info


@pytest.mark.parametrize("kind", ["elm", "chain", "switchnet"])
def test_trained_label_is_renamed_and_dropped(db, kind):
    channel, (keys, labels) = db.create("c", kind, key_dim=DIM), generate_rows(300, 1)
    channel.train(keys, labels=labels)
    if entry_count := int(kind != "switchnet"):
        channel.store(CENTRES[3], ids="correction", labels="beta")
    channel.rename_label("beta", 7)
    assert (
        channel.recall(CENTRES[: 3 + entry_count]).labels
        == ["alpha", 7, "gamma", 7][: 3 + entry_count]
    )
    assert channel.drop_label(7) == entry_count
    assert (channel.info()["labels"], channel.info()["entries"]) == (2, 0)
    assert set(channel.recall(keys, min_score=-1).labels) == {"alpha", "gamma"}
    channel.train(CENTRES[3] + 0.4 * generate_unit_rows(100, DIM, 2), labels=["delta"] * 100)
    assert channel.recall(CENTRES[3]).labels == "delta"
    assert channel.recall(CENTRES[1]).labels != "delta"


@pytest.mark.parametrize("kind", ["sparse", "total"])
def test_labels_of_entries_are_renamed_and_dropped_in_every_scope(db, kind):
    channel, (keys, labels) = db.create("c", kind, key_dim=DIM), generate_rows(6, 1)
    scopes = [None, "other"] if kind == "sparse" else [None]
    for scope in scopes:
        channel.store(keys, ids=range(6), labels=labels, scope=scope)
    channel.rename_label("alpha", "first")
    assert channel.drop_label("beta") == 2 * len(scopes)
    for scope in scopes:
        stored = {entry.id: entry.label for entry in channel.scan(scope=scope)}
        assert stored == {0: "first", 2: "gamma", 3: "first", 5: "gamma"}


def test_unknown_label_and_name_in_use_are_refused(db):
    channel, (keys, labels) = db.create("c", "chain", key_dim=DIM), generate_rows(30, 1)
    channel.train(keys, labels=labels)
    channel.store(CENTRES[3], labels="stored")
    position = channel.info()["position"]
    with pytest.raises(amserve.InvalidArgument, match="no label 'stored\\\\x00'"):
        channel.drop_label("stored\0")
    with pytest.raises(amserve.InvalidArgument, match="no label 1"):
        channel.rename_label(1, "new")
    for name in "alpha", "beta", "stored":
        with pytest.raises(amserve.AlreadyExists, match=name):
            channel.rename_label("alpha", name)
    assert channel.info()["position"] == position


def test_rolling_error_follows_the_requested_errors(db):
    channel, (keys, labels) = db.create("c", "elm", key_dim=DIM), generate_rows(1500, 1)
    assert channel.info()["rolling_error"] is None
    channel.train(keys[:30], labels=labels[:30])
    channel.train(keys, labels=labels, errors=True)
    assert channel.info()["rolling_error"] == 0
    channel.train(keys[1:], labels=labels[:-1], errors=True)
    assert 0.9 < channel.info()["rolling_error"] < 1
