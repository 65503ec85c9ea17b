"""The labels that `chain` learns: beyond the readout's limit, and by codewords."""

import numpy as np
import pytest

import amserve
from amserve.memories.base import TrainBatch
from amserve.memories.chain import Chain
from amserve.memories.chain.options import ChainOptions
from amserve.storage.snapshot import read_snapshot
from tests.kinds.test_chain import create_chain, perturb_to_cosine
from tests.support.vectors import generate_unit_rows

LABEL_COUNT = 1500
CENTRES = generate_unit_rows(LABEL_COUNT, 128)


def train_labels(channel, labels, seeds, cosine=0.7):
    keys = np.vstack([perturb_to_cosine(CENTRES[labels], cosine, seed) for seed in seeds])
    channel.train(keys, labels=list(labels) * len(seeds))
    return keys


def compute_label_accuracy(recalled):
    return np.mean([label == row for row, label in enumerate(recalled.labels)])


def test_labels_from_before_the_readout_limit_are_kept():
    channel = create_chain(128)
    for start in range(0, LABEL_COUNT, 100):
        train_labels(channel, range(start, start + 100), [1, 2, 3])
    assert compute_label_accuracy(channel.recall(perturb_to_cosine(CENTRES, 0.7))) >= 0.95
    assert channel.recall(generate_unit_rows(200, 128, 77)).found.mean() <= 0.05


def test_centroid_probabilities_match_the_accuracy():
    channel = create_chain(128)
    for seed in 1, 4:
        train_labels(channel, range(LABEL_COUNT), range(seed, seed + 3), cosine=0.4)
    recalled = channel.recall(perturb_to_cosine(CENTRES, 0.4), min_score=-1)
    assert 0.2 < (accuracy := compute_label_accuracy(recalled)) < 0.8
    assert recalled.probabilities.mean() == pytest.approx(accuracy, abs=0.1)


def test_centroids_separate_tabular_keys_of_any_scale():
    points = np.indices((40, 40)).reshape(2, -1).T * [1e-3, 1e3] + [5, 1e5]
    channel = create_chain(2)
    channel.train(points, labels=range(1600))
    assert (
        compute_label_accuracy(channel.recall(points + np.array([2e-4, 200]), min_score=-1)) >= 0.99
    )


def test_shared_centroids_hold_no_row_and_go_on_learning(tmp_path):
    db, path = amserve.open(), tmp_path / "snapshot"
    channel = db.create("c", "chain", key_dim=128)
    keys = train_labels(channel, range(1400), [1])
    channel.snapshot(path)
    means = read_snapshot(path).arrays["memory.trained.centroids.means"]
    assert (keys @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T).max() < 0.99
    copy = db.restore("copy", path)
    expected, actual = (c.recall(CENTRES[::5], k=2, min_score=-1) for c in (channel, copy))
    assert actual.labels == expected.labels
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)
    train_labels(copy, range(LABEL_COUNT), [2, 3])
    assert compute_label_accuracy(copy.recall(CENTRES)) >= 0.99


@pytest.mark.parametrize(
    ("options", "label_count"),
    [({}, 20), ({}, LABEL_COUNT), ({"stages": ["total", "elm"]}, 20)],
    ids=["readout", "centroids", "codewords"],
)
def test_new_label_inherits_nothing_from_a_dropped_one(tmp_path, options, label_count):
    db = amserve.open()
    channel = db.create("c", "chain", key_dim=128, **options)
    train_labels(channel, range(label_count), [1, 2, 3], cosine=0.95)
    channel.drop_label(7)
    new_key = generate_unit_rows(1, 128, 9)
    channel.train(np.repeat(new_key, 3, axis=0), labels=["new"] * 3)
    channel.snapshot(tmp_path / "snapshot")
    for instance in channel, db.restore("copy", tmp_path / "snapshot"):
        recalled = instance.recall(np.vstack([CENTRES[6:9], new_key]), min_score=-1)
        assert recalled.labels[1] != 7
        assert recalled.scores[1] < recalled.scores[[0, 2, 3]].min() - 0.1
        assert [recalled.labels[row] for row in (0, 2, 3)] == [6, 8, "new"]


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("labels", lambda array: array // 2),
        ("labels", lambda array: array + 1),
        ("means", lambda array: array * np.nan),
        ("weights", lambda array: array * 0),
    ],
)
def test_load_rejects_corrupt_centroids(name, corrupt):
    memory, name = Chain(options := ChainOptions(key_dim=128)), f"trained.centroids.{name}"
    memory.stage_train(TrainBatch(CENTRES[:4], None, np.arange(1023, 1027), None), False)()
    arrays, slots = memory.export_state(), np.arange(0)
    Chain(options).load_state(arrays, slots, 1027)
    with pytest.raises(amserve.CorruptData):
        Chain(options).load_state(arrays | {name: corrupt(arrays[name])}, slots, 1027)


def test_entries_are_recalled_after_every_trained_label_is_dropped():
    channel = create_chain(128)
    channel.store(CENTRES[0], labels="stored")
    channel.train(CENTRES[1], labels="trained")
    channel.drop_label("trained")
    assert channel.recall(CENTRES[0]).labels == "stored"
    assert not channel.recall(CENTRES[1]).found
