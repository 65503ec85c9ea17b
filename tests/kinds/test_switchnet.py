"""Behaviour of the `switchnet` kind that the conformance suite does not cover."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

import amserve
from amserve.memories.base import Query, TrainBatch
from amserve.memories.switchnet import SwitchNet, SwitchNetOptions
from tests.kernels import oracles
from tests.support.vectors import generate_unit_rows


@pytest.fixture
def create_channel():
    with amserve.open() as db:
        yield lambda key_dim, **options: db.create(
            f"c{len(db.channels())}", kind="switchnet", key_dim=key_dim, **options
        )


def generate_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def train_net(net, keys, targets, weights=None):
    values, labels = (targets, None) if net.returns_estimates else (None, targets)
    net.stage_train(TrainBatch(keys, values, labels, weights), False)()


def compute_reference_outputs(state, weights, key):
    """Run the documented network in float64, with each switch layer as an explicit matrix."""
    depth, tile_count, block, _, _ = weights.shape
    width, centre, gain = 16 * tile_count, state["key_centre"], state["key_gain"]
    signs = oracles.generate_signs(3 + depth, width)
    z = np.pad((key - centre) * gain / np.sqrt(len(key)), (0, width - len(key)))
    z = oracles.compute_wht(signs[1] * oracles.compute_wht(signs[0] * z)) * np.sqrt(width)
    z += 0.5 * oracles.compute_wht(signs[2])
    for layer, layer_signs in zip(weights, signs[3:], strict=True):
        matrix = np.zeros((width, width))
        for unit, mask in np.ndindex(width, block):
            matrix[unit ^ mask, unit] = layer[unit // 16, mask, int(z[unit] < 0), unit % 16]
        z = oracles.compute_wht(layer_signs * (matrix @ z))
    return z


@pytest.mark.parametrize("value_dim", [3, None])
@pytest.mark.parametrize(("block", "depth"), [(1, 3), (4, 1), (4, 3)])
def test_outputs_and_updates_match_reference_and_finite_differences(block, depth, value_dim):
    options = SwitchNetOptions(key_dim=5, value_dim=value_dim, block=block, depth=depth, width=16)
    keys = np.tanh(generate_normal(301, 5))
    targets = generate_normal(301, 3, seed=1) if value_dim else np.arange(301) % 3
    net = SwitchNet(options)
    train_net(net, keys[:300], targets[:300])
    state = net.export_state()
    weights = state["weights"].astype(np.float64)

    def compute_loss(weights):
        outputs = compute_reference_outputs(state, weights, keys[300])[:3]
        if not value_dim:
            return -log_softmax(outputs)[targets[300]]
        centre, gain = state["value_centre"], state["value_gain"]
        return np.sum(((targets[300] - centre) * gain - outputs) ** 2) / 2

    result = net.recall(keys[300:], Query(3, None, 0, None, 0))
    expected = compute_reference_outputs(state, weights, keys[300])[:3]
    if value_dim:
        centre, gain = state["value_centre"], state["value_gain"]
        np.testing.assert_allclose(result.values[0, 0], centre + expected / gain, atol=1e-5)
    else:
        assert result.labels[0].tolist() == np.argsort(-expected).tolist()
        np.testing.assert_allclose(result.scores[0], softmax(expected)[result.labels[0]], 1e-3)

    gradients = np.zeros_like(weights)
    for index in np.ndindex(weights.shape):
        delta = np.zeros_like(weights)
        delta[index] = 1e-6
        gradients[index] = (compute_loss(weights + delta) - compute_loss(weights - delta)) / 2e-6
    # Accumulators of 1e4 dominate this row's squared gradient, so every step size is rate / 100.
    net = SwitchNet(options)
    net.load_state(state | {"squares": np.full((depth, 16), 1e4, np.float32)}, np.arange(0), 3)
    train_net(net, keys[300:], targets[300:])
    rates = [0.35 / np.sqrt(max(depth - 1, 1))] * (depth - 1) + [0.5]
    updates = net.export_state()["weights"] - weights
    for rate, update, gradient in zip(rates, updates, gradients, strict=True):
        assert np.abs(gradient).max() > 0.01
        np.testing.assert_allclose(update * 100 / rate, -gradient, rtol=2e-3, atol=2e-4)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    boundaries=st.lists(st.integers(1, 699), max_size=12, unique=True),
    key_dim=st.sampled_from([1, 40]),
    value_dim=st.sampled_from([None, 2]),
)
def test_state_is_independent_of_batch_boundaries_and_reloads(boundaries, key_dim, value_dim):
    options = SwitchNetOptions(key_dim=key_dim, value_dim=value_dim, width=32)
    keys, weights = generate_normal(700, key_dim), np.maximum(generate_normal(700, seed=2) + 1, 0)
    targets = generate_normal(700, 2, seed=1) if value_dim else np.arange(700) ** 2 % 31
    keys[400:] *= 1000
    reference, net = SwitchNet(options), SwitchNet(options)
    train_net(reference, keys, targets, weights)
    for rows in np.split(np.arange(700), sorted({*boundaries, 300, 301})):
        train_net(net, keys[rows], targets[rows], weights[rows])
        state, net = net.export_state(), SwitchNet(options)
        net.load_state(state, np.arange(0), 31)
    np.testing.assert_equal(net.export_state(), reference.export_state())


@pytest.mark.parametrize("row_count", [1, 500])
def test_staging_has_no_effect_and_exports_are_copies(row_count):
    net, keys = SwitchNet(SwitchNetOptions(key_dim=40, width=32)), generate_normal(800, 40)
    train_net(net, keys[:300], np.arange(300) % 3)
    exported = net.export_state()
    expected = {name: array.copy() for name, array in exported.items()}
    batch = TrainBatch(keys[-row_count:], None, np.full(row_count, 7), None)
    commit = net.stage_train(batch, False)
    np.testing.assert_equal(net.export_state(), expected)
    commit()
    assert net.export_state()["known"][7]
    np.testing.assert_equal(exported, expected)


def generate_streams():
    """Return {name: (keys, values)} of unscaled regression problems."""
    steps, uniform = np.arange(3000), np.random.default_rng(0).random(3000)
    x, embeddings = generate_normal(3000, 8), generate_unit_rows(3000, 64)
    rescaled, with_outliers = x * np.where(steps < 1000, 1, 1e4)[:, None], x.copy()
    with_outliers[[3, 700]] = 1e15
    return {
        "timestamps": (np.c_[1.7e9 + steps, uniform, np.ones(3000)], 9 + 3 * uniform),
        "small_keys": (x * 1e-6, 1e6 * x[:, 0] * x[:, 1]),
        "large_keys": (x * 1e6, 1e-6 * np.abs(x[:, 0]) + 1e-3),
        "scale_change": (rescaled, rescaled[:, 0]),
        "outliers": (with_outliers, with_outliers[:, 0]),
        "concept_drift": (x, x[:, 0] * np.where(steps < 2000, 1, -1)),
        "embeddings": (embeddings, embeddings @ generate_normal(64)),
    }


@pytest.mark.parametrize(("keys", "values"), generate_streams().values(), ids=generate_streams())
def test_default_options_fit_unscaled_streams(create_channel, keys, values):
    channel = create_channel(keys.shape[1], value_dim=1)
    channel.train(keys[:-200], values[:-200])
    errors = channel.train(keys[-200:], values[-200:], errors=True)
    assert np.sqrt(np.mean(errors**2)) < 0.4 * values[-200:].std()


@pytest.mark.parametrize("options", [{"depth": 256}, {"block": 1, "depth": 40}, {"depth": 1}])
def test_maximum_rate_converges_at_any_depth(create_channel, options):
    keys = generate_normal(2100, 8)
    values = keys[:, 0] + np.abs(keys[:, 1])
    channel = create_channel(8, value_dim=1, width=64, rate=1000, **options)
    channel.train(keys[:2000], values[:2000])
    assert np.mean((channel.recall(keys[2000:]).values[:, 0] - values[2000:]) ** 2) < 0.3


@pytest.mark.parametrize("block", [1, 4])
def test_classifier_fits_xor(create_channel, block):
    keys = generate_normal(4500, 2)
    labels = (keys.prod(axis=1) > 0).astype(int)
    channel = create_channel(2, block=block, width=128)
    channel.train(keys[:4000], labels=labels[:4000])
    assert np.mean(channel.recall(keys[4000:]).labels == labels[4000:]) > 0.93


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_row_weights_are_scale_invariant(create_channel, scale):
    keys, values = np.ones((4000, 1)), np.tile([0.0, 1.0], 2000)
    channel = create_channel(1, value_dim=1, width=64, rate=0.1)
    channel.train(keys, values, weights=scale * np.tile([1, 3], 2000))
    channel.train(keys, values + 50, weights=np.zeros(4000))
    assert channel.recall(keys[0]).values[0] == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("offset", [0, 0.1], ids=["zero_mean", "positive_mean"])
def test_novel_cues_miss_until_their_label_is_trained(create_channel, offset):
    centroids, labels = generate_unit_rows(9, 200), np.arange(9100) % 8
    labels[9000:] = 8
    keys = centroids[labels] + 0.6 * generate_unit_rows(9100, 200, 1) + offset
    channel = create_channel(200, width=256)
    channel.train(keys[:8800], labels=labels[:8800])
    assert channel.recall(keys[8800:9000]).labels == labels[8800:9000].tolist()
    assert not channel.recall(keys[9000:]).found.any()
    assert not channel.recall(generate_unit_rows(200, 200, 2) + offset).found.any()
    channel.train(keys[9000:9010], labels=labels[9000:9010])
    assert channel.recall(keys[9010:]).labels == [8] * 90
    assert channel.recall(keys[8800:9000]).labels == labels[8800:9000].tolist()


def test_out_of_range_tabular_cue_misses(create_channel):
    channel, keys = create_channel(3, value_dim=1), generate_normal(500, 3)
    channel.train(keys, keys[:, 0])
    assert channel.recall([[0, 1, 0], [0, 100, 0]]).found.tolist() == [True, False]


def test_limit_errors_name_the_parameter(create_channel):
    channel = create_channel(100, width=16)
    channel.train(generate_normal(16, 100), labels=list(range(16)))
    with pytest.raises(amserve.CapacityExceeded, match="at most 16 labels") as caught:
        channel.train(generate_normal(2, 100), labels=[0, "extra"])
    assert (caught.value.argument, caught.value.limit) == ("labels", 16)
    assert (channel.info()["labels"], channel.info()["details"]["rows_learnt"]) == (16, 16)
    with pytest.raises(amserve.InvalidArgument, match="at least value_dim"):
        create_channel(4, value_dim=17, width=16)
    with pytest.raises(amserve.InvalidArgument, match="block"):
        create_channel(4, block=2)


def test_blocked_recall_matches_small_recall(create_channel):
    channel, cues = create_channel(2, depth=1), generate_normal(4200, 2)
    channel.train(cues[:1024], labels=list(range(1024)))
    blocked, expected = (channel.recall(rows, k=2, min_score=-1) for rows in (cues, cues[-9:]))
    assert blocked.labels[-9:] == expected.labels
    np.testing.assert_array_equal(blocked.scores[-9:], expected.scores)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("weights", 0, np.nan),
        ("squares", 0, -1),
        ("known", 9, 1),
        ("tally", 0, -1),
        ("tally", 1, 0),
        ("label_codes", 0, 1),
        ("prototype_labels", 0, 3),
        ("key_moment_counts", 1, -1),
        ("key_gain", 1, 0),
    ],
)
def test_load_rejects_corrupt_array(name, index, value):
    options = SwitchNetOptions(key_dim=40, width=16)
    train_net(net := SwitchNet(options), generate_normal(50, 40), np.arange(50) % 3)
    state = copy.deepcopy(net.export_state())
    state[name][index] = value
    with pytest.raises(amserve.CorruptData, match=name):
        SwitchNet(options).load_state(state, np.arange(0), 3)


@pytest.mark.parametrize("indices", [[0, 1], [50, 900], [1998, 1999]])
def test_two_corrupt_values_barely_change_the_error(create_channel, indices):
    keys = generate_normal(2500, 4)
    values = 10 + keys[:, 0] + np.abs(keys[:, 1]) + 0.5 * generate_normal(2500, seed=1)
    corrupt_values, errors = values[:2000].copy(), []
    corrupt_values[indices] = 99999
    for targets in (values[:2000], corrupt_values):
        channel = create_channel(4, value_dim=1)
        channel.train(keys[:2000], targets)
        errors.append(np.abs(channel.recall(keys[2000:]).values[:, 0] - values[2000:]).mean())
    assert errors[1] < 1.1 * errors[0]


def test_probabilities_are_calibrated(create_channel):
    keys, channel = generate_normal(8000, 3), create_channel(3, width=128)
    labels = (keys[:, 0] + generate_normal(8000, seed=1) > 0.5).astype(int)
    channel.train(keys[:2000], labels=labels[:2000])
    results = []
    for rows in np.split(np.arange(2000, 8000), 30):  # predict, then learn
        results.append(channel.recall(keys[rows]))
        channel.train(keys[rows], labels=labels[rows])
    probabilities = np.concatenate([result.probabilities for result in results])
    is_correct = np.concatenate([result.labels for result in results]) == labels[2000:]
    for rows in (probabilities > 0.8, probabilities <= 0.8):
        assert probabilities[rows].mean() == pytest.approx(is_correct[rows].mean(), abs=0.03)


def test_reused_label_code_gets_a_new_output_unit():
    net, centroids = SwitchNet(SwitchNetOptions(key_dim=4, width=64)), 4 * np.eye(4, dtype="f4")
    labels, query = np.arange(900) % 3, Query(3, None, 0, None, 0)
    train_net(net, centroids[labels] + generate_normal(900, 4), labels)
    net.stage_drop_label(1)()
    assert 1 not in net.recall(centroids, query).labels
    train_net(net, centroids[[3, 0, 2] * 5], np.array([1, 0, 2] * 5))
    state = net.export_state()
    assert state["label_codes"][state["known"] > 0].tolist() == [0, 2, 1]
    assert net.recall(centroids[[0, 2, 3]], query).labels[:, 0].tolist() == [0, 2, 1]
