"""The trainers, activations and stored entries of `elm`, against float64 NumPy references."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import amserve
from amserve.kernels.hidden import find_nearest_within
from amserve.learning.features import ACTIVATIONS, RandomFeatures
from amserve.learning.scaling import KeyScaler
from amserve.memories.base import EntryBatch, TrainBatch
from amserve.memories.elm.constraints import SoftConstraints
from amserve.memories.elm.memory import Elm
from amserve.memories.elm.options import ElmOptions
from tests.kernels.oracles import compute_wht, generate_signs
from tests.support.vectors import generate_unit_rows

GOLDEN = json.loads((Path(__file__).parent / "elm_golden.json").read_text())


def create_channel(key_dim, **options):
    return amserve.open().create("c", "elm", key_dim=key_dim, **options)


def recall_values(channel, cues):
    return channel.recall(cues).values


def compute_unscaled_features(keys, width):
    """Return the features of a channel with scaling='none' and bias=False."""
    layer = RandomFeatures(keys.shape[1], width, "relu", False, 0)
    return layer(keys, KeyScaler.identity(keys.shape[1]))[0].astype(np.float64)


def predict_ridge(keys, values, weights, cues, width, ridge):
    features = compute_unscaled_features(keys, width)
    normal_matrix = features.T @ (weights[:, None] * features) + ridge * np.eye(width)
    readout = np.linalg.solve(normal_matrix, features.T @ (weights[:, None] * values))
    return compute_unscaled_features(cues, width) @ readout


@pytest.mark.parametrize("preset", GOLDEN)
def test_presets_match_java_listings(preset):
    case = GOLDEN[preset]
    channel = amserve.open().create("c", preset=preset, **case["options"])
    for _ in range(case["epochs"]):
        channel.train(case["keys"], case["values"])
    np.testing.assert_allclose(recall_values(channel, case["cues"]), case["recalled"], atol=1e-5)


def test_lsh_preset_fits_one_pair_in_one_step_and_converges_on_many():
    keys, values = generate_unit_rows(32, 64), generate_unit_rows(32, 4, 1)[:, :1]
    channel = amserve.open().create("c", preset="LSH", key_dim=64)
    channel.train(keys[0], values[0])
    assert recall_values(channel, keys[0]) == pytest.approx(values[0], abs=1e-6)
    channel.train(np.tile(keys, (150, 1)), np.tile(values, (150, 1)))
    np.testing.assert_allclose(recall_values(channel, keys), values, atol=1e-3)


def test_delta_trainer_is_stable_on_large_keys():
    channel = amserve.open().create("c", preset="AMChannelG", key_dim=32, rate=1.3)
    keys = 1000 * generate_unit_rows(4, 32)
    channel.train(np.tile(keys, (200, 1)), np.tile([1.0, 2, 3, 4], 200))
    np.testing.assert_allclose(recall_values(channel, keys)[:, 0], [1, 2, 3, 4], atol=1e-3)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_features_match_activation_formula(activation):
    keys = generate_unit_rows(9, 32)
    z = [keys.astype(np.float64)]
    for sign_row in generate_signs(4, 32):
        z.append(compute_wht(z[-1] * sign_row))
    gate, is_positive = z[2] * 32**0.5, z[2] >= 0
    expected = {
        "relu": np.maximum(gate, 0),
        "shifted_relu": np.maximum(gate - 1, 0),
        "sign": np.sign(gate),
        "crelu": np.hstack([gate * is_positive, gate * ~is_positive]),
        "decoupled": np.hstack([z[4] * is_positive, z[4] * ~is_positive]),
        "binary": np.hstack([is_positive, ~is_positive]) * 1.0,
    }[activation]
    actual, _ = RandomFeatures(32, expected.shape[1], activation, False, 0)(
        keys, KeyScaler.identity(32)
    )
    np.testing.assert_allclose(
        actual / np.linalg.norm(actual), expected / np.linalg.norm(expected), atol=1e-6
    )
    assert 0.7 < np.mean(np.square(actual).sum(axis=1)) < 1.3


@pytest.mark.parametrize("trainer", ["ridge", "gradient"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_learns_xor(activation, trainer):
    keys = np.random.default_rng(0).uniform(-1, 1, (3500, 2))
    labels = (keys[:, 0] * keys[:, 1] > 0).astype(int)
    channel = create_channel(2, activation=activation, trainer=trainer)
    channel.train(keys[500:] * [1000, 0.01] + [5000, 0], labels=labels[500:])
    actual = channel.recall(keys[:500] * [1000, 0.01] + [5000, 0], min_score=-1).labels
    assert np.mean(actual == labels[:500]) > 0.88


@given(
    width=st.sampled_from([21, 128, 138, 520]),
    sizes=st.lists(st.sampled_from([1, 1, 1, 2, 7, 31, 140]), min_size=1, max_size=10),
    seed=st.integers(0, 99),
)
def test_ridge_matches_closed_form_for_any_batching(width, sizes, seed):
    count, rng = width + sum(sizes), np.random.default_rng(seed)
    keys, cues = generate_unit_rows(count, 8, seed), generate_unit_rows(5, 8, seed + 100)
    values, weights = rng.standard_normal((count, 3)), rng.choice([0.5, 1, 4], count)
    channel = create_channel(8, value_dim=3, width=width, ridge=0.1, scaling="none", bias=False)
    for rows in np.split(np.arange(count), np.cumsum([width * (seed % 2), *sizes])):
        channel.train(keys[rows], values[rows], weights=weights[rows])
        actual = recall_values(channel, cues)
    expected = predict_ridge(keys, values, weights, cues, width, 0.1)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_half_life_matches_exponentially_weighted_ridge():
    keys, cues = generate_unit_rows(300, 8), generate_unit_rows(5, 8, 1)
    values = np.random.default_rng(2).standard_normal((300, 1))
    channel = create_channel(
        8, value_dim=1, width=8, ridge=1e-9, half_life=40, scaling="none", bias=False
    )
    channel.train(keys, values)
    expected = predict_ridge(keys, values, 0.5 ** (np.arange(300)[::-1] / 40), cues, 8, 0)
    np.testing.assert_allclose(recall_values(channel, cues), expected, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"half_life": 30}, {"trainer": "gradient"}], ids=str)
@pytest.mark.parametrize("key_dim", [3, 40])
def test_results_are_independent_of_batching_recalls_and_restores(key_dim, options, tmp_path):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((2600, key_dim))
    labels = keys[:, :3].argmax(axis=1) + 3 * (np.arange(2600) > 2000)
    keys[2300:, 0] *= 300  # refits the scaler after the sample has started to drop rows
    single_batch, many_batches = (create_channel(key_dim, width=64, **options) for _ in range(2))
    single_batch.train(keys, labels=labels)
    single_batch.store(keys[:3], labels=["a", "b", 0])
    many_batches.store(keys[:3], labels=["a", "b", 0])
    boundaries = np.unique([*range(20), *rng.integers(0, 2600, 60), *range(2560, 2600)])
    for step, rows in enumerate(np.split(np.arange(2600), boundaries)):
        many_batches.train(keys[rows], labels=labels[rows])
        many_batches.recall(keys[0])
        if step % 25 == 0:
            many_batches.snapshot(tmp_path / "s", include_training_rows=True)
            many_batches = amserve.open().restore("c", tmp_path / "s")
    actual, expected = (
        channel.recall(keys[::13], k=2, min_score=-1) for channel in (many_batches, single_batch)
    )
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    assert [row[0] for row in actual.labels] == [row[0] for row in expected.labels]


def test_zero_weight_row_is_ignored():
    keys = generate_unit_rows(3, 4)
    channel = create_channel(4)
    channel.train(keys, labels=["a", "b", "c"], weights=[1, 0, 1])
    assert set(channel.recall(keys[1], k=3, min_score=-1).labels) == {"a", "c", None}


@pytest.mark.parametrize("trainer", ["ridge", "gradient"])
def test_entry_and_nearby_cues_survive_contradicting_training(trainer):
    rng = np.random.default_rng(0)
    keys = rng.uniform(-1, 1, (500, 6))
    channel = create_channel(6, trainer=trainer)
    channel.train(keys, labels=["old"] * 500)
    channel.store(keys[0], labels="new", ids="fix", payloads=b"why")
    channel.train(np.tile(keys[:1], (100_000, 1)), labels=["old"] * 100_000)
    result = channel.recall(keys[0], k=2)
    assert (result.labels[0], result.ids[0], result.payloads[0]) == ("new", "fix", b"why")
    assert len(set(result.labels)) == 2
    cue_offset = 0.03 if trainer == "ridge" else 0.005
    assert channel.recall(keys[0] + cue_offset, min_score=-1).labels == "new"


@pytest.mark.parametrize("trainer", ["ridge", "gradient"])
@pytest.mark.parametrize("key_dim", [2, 40])
def test_many_noisy_entries_preserve_accuracy(trainer, key_dim):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((6000, key_dim))
    true_labels = (keys[:, 0] > 0).astype(int)
    noisy_labels = true_labels[:4000] ^ (rng.random(4000) < 0.1)
    channel = create_channel(key_dim, trainer=trainer)
    channel.train(keys[:4000], labels=noisy_labels)

    def compute_accuracy():
        return np.mean(
            np.array(channel.recall(keys[4000:], min_score=-1).labels) == true_labels[4000:]
        )

    initial_accuracy, mislabelled = (
        compute_accuracy(),
        np.flatnonzero(noisy_labels != true_labels[:4000]),
    )
    channel.store(keys[mislabelled], labels=noisy_labels[mislabelled])
    assert list(channel.recall(keys[mislabelled]).labels) == noisy_labels[mislabelled].tolist()
    assert compute_accuracy() > initial_accuracy - 0.06


def test_exact_match_radius_shrinks_with_training_row_spacing():
    rng = np.random.default_rng(0)
    keys = np.c_[np.eye(40)[rng.integers(40, size=3000)], rng.random(3000)]
    channel = create_channel(41, value_dim=1)
    channel.train(keys, 100 * keys[:, -1])
    cues = np.c_[np.tile(keys[0, :-1], (3, 1)), [0.4, 0.5, 0.6]]
    channel.store(cues[1], 50.0, ids="entry")
    result = channel.recall(cues)
    assert list(result.ids) == [None, "entry", None]
    assert np.allclose(result.values[:, 0], [40, 50, 60], atol=1)


def test_deleting_entries_restores_previous_outputs():
    keys, values = generate_unit_rows(200, 40), generate_unit_rows(200, 3, 1)
    modified, control = (
        create_channel(40, value_dim=3, width=96),
        create_channel(40, value_dim=3, width=96),
    )
    for channel in (modified, control):
        channel.train(keys[:150], values[:150])
        channel.store(keys[190:], values[190:])
    ids = modified.store(keys[:5], 100 * values[:5])
    assert np.abs(recall_values(modified, keys) - recall_values(control, keys))[5:190].max() > 1
    for channel in (modified, control):
        channel.train(keys[150:160], values[150:160])
        channel.recall(keys[0])
    modified.delete(ids)
    np.testing.assert_allclose(
        recall_values(modified, keys), recall_values(control, keys), atol=1e-5
    )


def test_label_is_unranked_after_its_last_entry_is_deleted():
    keys = generate_unit_rows(3, 40)
    channel = create_channel(40)
    channel.train(keys[:2], labels=["a", "b"])
    entry = channel.store(keys[2], labels="c")
    assert channel.recall(keys[2]).labels == "c"
    channel.delete(entry)
    assert "c" not in channel.recall(keys[2], k=3, min_score=-1).labels


def test_entries_recall_exactly_when_near_duplicate_or_more_than_width():
    keys = np.random.default_rng(0).standard_normal((200, 2)).astype(np.float32)
    keys[1], keys[2], keys[3] = np.nextafter(keys[0], 9), 2 * keys[0], 0
    channel = create_channel(2, value_dim=1, width=16)
    ids = channel.store(keys, np.arange(200.0))
    result = channel.recall(keys)
    assert result.ids == ids
    assert result.found.all()
    assert result.values[:, 0].tolist() == list(range(200))


@pytest.mark.parametrize("removed", [[0], [24], [3, 4, 23], range(5, 24, 2), range(25)])
def test_soft_constraints_match_closed_form_after_updates(removed):
    features, updates = generate_unit_rows(30, 50, 30), generate_unit_rows(3, 50, 3).astype(float)
    constraints, covariance = SoftConstraints(50, 0.01, 30), 4 * np.eye(50)

    def assert_closed_form(row_ids):
        assert sorted(constraints.row_ids) == list(row_ids)
        rows = features[constraints.row_ids].astype(float)
        gains, residuals = rows @ covariance, generate_unit_rows(4, len(rows)).astype(float)
        gram = gains @ rows.T
        expected = residuals @ np.linalg.inv(gram + 0.01 * np.diag(gram.diagonal())) @ gains
        np.testing.assert_allclose(constraints.compute_correction(residuals), expected, atol=1e-10)
        np.testing.assert_allclose(
            constraints.compute_outputs(updates), updates @ rows.T, atol=1e-12
        )

    for row_ids in np.split(np.arange(30), [1, 2, 9, 10, 25]):
        if row_ids[0] == 25:
            constraints.remove_rows(np.array(removed))
        constraints.append_rows(row_ids, features[row_ids], 4.0 * features[row_ids].astype(float))
        assert_closed_form(
            np.setdiff1d(range(row_ids[-1] + 1), removed if row_ids[0] == 25 else [])
        )
    constraints.downdate_covariance(updates)
    covariance -= updates.T @ updates
    assert_closed_form(np.delete(np.arange(30), removed))
    remaining = np.sort(np.delete(constraints.row_ids, 1))
    constraints.remove_rows(np.array([1]))
    assert_closed_form(remaining)


@pytest.mark.parametrize("dim", [3, 13, 70])
def test_find_nearest_within_matches_brute_force_for_any_batch_size(dim):
    keys, gains = generate_unit_rows(37, dim), np.linspace(0.5, 2, dim)
    cues = (
        keys[::-1]
        + generate_unit_rows(37, dim, 5) * np.linspace(0, 0.5, 37, dtype=np.float32)[:, None]
    )
    distances = np.linalg.norm((cues[:, None] - keys) * gains, axis=2)
    expected = np.where(distances.min(axis=1) < 0.3, distances.argmin(axis=1), -1)
    assert 5 < (expected < 0).sum() < 32
    actual = np.empty(37, np.int64)
    for start, stop in ((0, 1), (1, 3), (3, 36), (36, 37)):
        find_nearest_within(cues, keys, gains, 0.3, actual, start, stop)
    assert actual.tolist() == expected.tolist()


def test_untrained_channel_misses_unrelated_cues_with_common_offset():
    keys = np.random.default_rng(0).random((140, 100)) ** 3
    channel = create_channel(100, width=256)
    channel.store(keys[:40], labels=list(range(40)))
    assert not channel.recall(keys[40:]).found.any()
    assert channel.recall(0.8 * keys[:40] + 0.2 * keys[40:80]).labels == list(range(40))


@pytest.mark.parametrize("half_life", [None, 50])
@pytest.mark.parametrize("value_dim", [None, 2])
def test_predict_then_learn_matches_one_batch(value_dim, half_life):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((700, 5), np.float32)
    targets = keys[:, :2] + 3 if value_dim else keys[:, :3].argmax(axis=1)
    if value_dim:
        targets[690] = 1e4  # the outlier guard must weigh it in both paths
    name, options = "values" if value_dim else "labels", {"value_dim": value_dim, "width": 43}
    streamed, batched = (create_channel(5, half_life=half_life, **options) for _ in range(2))
    for key, target in zip(keys, targets, strict=True):
        streamed.recall(key)
        streamed.train(key, **{name: target})
    batched.train(keys, **{name: targets})
    field = "values" if value_dim else "scores"
    actual, expected = (
        getattr(channel.recall(keys[:50], min_score=-1), field) for channel in (streamed, batched)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@given(
    st.lists(
        st.tuples(st.sampled_from(["train", "train", "store", "delete"]), st.integers(1, 40)),
        max_size=14,
    ),
    st.booleans(),
)
def test_interleaved_recalls_do_not_change_results(writes, is_high_dimensional):
    dim = 40 if is_high_dimensional else 5
    with_recalls, without_recalls = create_channel(dim, width=64), create_channel(dim, width=64)
    for step, (operation, size) in enumerate(writes):
        keys = generate_unit_rows(size, dim, step)
        for channel in (with_recalls, without_recalls):
            if operation == "train":
                channel.train(keys, labels=keys[:, :3].argmax(axis=1))
            elif operation == "store":
                channel.store(keys[0], labels=size % 5, ids=size % 3)
            else:
                channel.delete(size % 3)
        with_recalls.recall(keys)
    cues = np.vstack([generate_unit_rows(3, dim, step) for step in range(14)])
    actual, expected = (
        channel.recall(cues, min_score=-1).scores for channel in (with_recalls, without_recalls)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_train_rejects_batch_exceeding_max_labels():
    channel = create_channel(4, max_labels=2)
    with pytest.raises(amserve.CapacityExceeded, match="max_labels=2") as raised:
        channel.train(generate_unit_rows(3, 4), labels=["a", "b", "c"])
    assert (raised.value.argument, raised.value.limit) == ("labels", 2)
    assert channel.info()["details"]["rows_learnt"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0.5}, "rate does not apply"),
        ({"trainer": "gradient", "half_life": 100}, "half_life does not apply"),
        ({"trainer": "gradient", "rate": 2}, "below 2"),
        ({"width": 20_000}, "at most 16384"),
        ({"width": 2, "activation": "crelu"}, "width must be at least 3"),
    ],
)
def test_create_rejects_conflicting_options(options, message):
    with pytest.raises(amserve.InvalidArgument, match=message):
        create_channel(4, **options)


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("recent_targets", lambda array: array + 5),
        ("sample_targets", lambda array: array - 5),
        ("pin_targets", lambda array: array + 5),
        ("pin_slots", lambda array: array + 1),
        ("recent_weights", lambda array: array * 0),
        ("counts", lambda array: array - 1),
        ("gram", lambda array: array[1:]),
        ("moments", lambda array: np.vstack([array, array])),
        ("gain", lambda array: -array),
        ("sample_positions", lambda array: array + 1000),
    ],
)
def test_load_rejects_corrupt_arrays(name, corrupt):
    memory, codes = Elm(ElmOptions(key_dim=4, width=16)), np.arange(540) % 2
    memory.stage_train(TrainBatch(generate_unit_rows(540, 4), None, codes, None), False)()
    batch = EntryBatch(
        codes[:0], codes[:1], generate_unit_rows(1, 4, 1), None, codes[1:2], codes[:1]
    )
    memory.stage_entries(batch, False)()
    arrays = memory.export_state()
    Elm(ElmOptions(key_dim=4, width=16)).load_state(arrays, np.arange(1), 2)
    arrays[name] = corrupt(arrays[name])
    with pytest.raises(amserve.CorruptData):
        Elm(ElmOptions(key_dim=4, width=16)).load_state(arrays, np.arange(1), 2)
