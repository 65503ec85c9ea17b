"""The guarantees of `chain` that the conformance suite does not cover."""

import time

import numpy as np
import pytest

import amserve
from amserve.memories.base import EntryBatch
from amserve.memories.chain import Chain
from amserve.memories.chain.options import ChainOptions
from tests.support.vectors import compute_relative_errors, generate_unit_rows, normalise_rows

SOLVED_STAGES = ["elm", "elm"]
parametrize_stages = pytest.mark.parametrize(
    "stages", [None, SOLVED_STAGES], ids=["growing", "solved"]
)


def create_chain(key_dim=64, **options):
    return amserve.open().create("c", kind="chain", key_dim=key_dim, **options)


def create_solved_chain(key_dim=64, **options):
    return create_chain(key_dim, stages=SOLVED_STAGES, **options)


def perturb_to_cosine(keys, cosine, seed=50):
    noise = generate_unit_rows(*keys.shape, seed)
    noise = normalise_rows(noise - np.sum(noise * keys, axis=1, keepdims=True) * keys)
    return cosine * keys + np.sqrt(1 - cosine**2, dtype=np.float32) * noise


def compute_accuracy(recalled):
    return np.mean([entry_id == row for row, entry_id in enumerate(recalled.ids)])


@parametrize_stages
def test_full_channel_with_near_duplicates_corrects_noise(stages):
    keys, values = generate_unit_rows(2000, 256), generate_unit_rows(2000, 8, 1)
    keys[0] = perturb_to_cosine(keys[1:2], 0.999)
    channel = create_chain(256, value_dim=8, capacity=2000, stages=stages)
    channel.store(keys, values, ids=range(2000))
    assert channel.info()["details"]["watched"] == 0  # no fallback candidates: all are decoded
    assert compute_accuracy(channel.recall(keys)) == 1
    noisy = channel.recall(perturb_to_cosine(keys, 0.8))
    assert compute_accuracy(noisy) >= 0.998
    assert compute_relative_errors(noisy.values[2:], values[2:]).max() < 1e-4
    assert channel.recall(generate_unit_rows(2000, 256, 9)).found.mean() <= 0.001
    mixtures = channel.recall(keys[2:102] + keys[102:202])
    assert not mixtures.found.any()
    assert np.isnan(mixtures.values).all()


@pytest.mark.parametrize(
    "stages",
    [
        ["elm", "total"],
        ["total", "elm"],
        ["elm", "total", "elm", "elm"],
        [{"kind": "elm", "width": 720, "ridge": 0.1}, {"kind": "elm", "activation": "crelu"}],
        [{"kind": "total", "density": 150}, "total"],
    ],
    ids=str,
)
def test_stage_combinations_recall_and_restore(stages, tmp_path):
    keys, values = generate_unit_rows(48, 64), generate_unit_rows(48, 5, 1)
    db = amserve.open()
    channel = db.create("c", kind="chain", key_dim=64, value_dim=5, capacity=48, stages=stages)
    channel.store(keys, values, ids=range(48))
    channel.delete(47)
    channel.snapshot(tmp_path / "snapshot")
    for instance in channel, db.restore("copy", tmp_path / "snapshot"):
        recalled = instance.recall(perturb_to_cosine(keys, 0.9))
        assert recalled.ids == [*range(47), None]
        assert compute_relative_errors(recalled.values[:47], values[:47]).max() < 1e-3
    assert channel.info()["details"]["stages"].count(",") == len(stages) - 1


def test_stage_name_equals_default_stage_spec():
    db = amserve.open()
    db.create("c", kind="chain", key_dim=40, stages=SOLVED_STAGES)
    db.create("c", kind="chain", key_dim=40, exist_ok=True)  # the default of format 1
    db.create("c", kind="chain", key_dim=40, stages=[{"kind": "elm"}, "elm"], exist_ok=True)
    with pytest.raises(amserve.AlreadyExists):
        db.create("c", kind="chain", key_dim=40, stages=["elm", "total"], exist_ok=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": ["elm"]}, "length >= 2"),
        ({"stages": ["elm", "sparse"]}, "sparse"),
        ({"stages": ["elm", {"kind": "total", "width": 9}]}, "width"),
        ({"stages": ["elm", {"kind": "elm", "ridge": 1}]}, "only the first"),
        ({"stages": ["elm", {"kind": "elm", "width": 128}]}, "width of 256"),
        ({"stages": ["total", "elm"], "capacity": 2000}, "at most 1,024"),
        ({"stages": [{"kind": "total", "density": 2}, "elm"]}, "density"),
        ({"stages": SOLVED_STAGES, "capacity": 10_000}, "at most 8,192"),
        ({"capacity": 1 << 23}, "4194304"),
        ({"positions": 100}, "positions"),
    ],
)
def test_create_rejects_invalid_options(options, message):
    with pytest.raises(amserve.InvalidArgument, match=message):
        create_chain(**options)


@parametrize_stages
def test_value_label_and_payload_are_optional(stages):
    keys, channel = generate_unit_rows(8, 64), create_chain(value_dim=3, capacity=8, stages=stages)
    values = generate_unit_rows(5, 3, 1) * np.float32([[1e-20], [1e-6], [1], [1e14], [0]])
    channel.store(keys[:5], values)
    channel.store(keys[5], labels="label")
    channel.store(keys[6], payloads=b"payload")
    channel.store(keys[7], ids="id_only")
    recalled = channel.recall(perturb_to_cosine(keys, 0.9))
    np.testing.assert_allclose(recalled.values[:5], values, rtol=1e-3)
    assert np.isnan(recalled.values[5:]).all()
    assert recalled.labels[5] == "label"
    assert recalled.payloads[6] == b"payload"
    assert recalled.ids[7] == "id_only"


@parametrize_stages
def test_top_k_is_ordered_by_cosine(stages):
    keys, values = generate_unit_rows(300, 64), generate_unit_rows(300, 4, 1)
    keys[1:4] = [
        perturb_to_cosine(keys[:1], cosine, seed)[0]
        for seed, cosine in enumerate((0.99, 0.9, 0.8), 1)
    ]
    channel = create_chain(value_dim=4, capacity=300, stages=stages)
    channel.store(keys, values, ids=range(300))
    top_5 = channel.recall(keys[0], k=5)
    assert top_5.ids[:4] == [0, 1, 2, 3]
    np.testing.assert_allclose(top_5.scores[:4], [1, 0.99, 0.9, 0.8], atol=1e-3)
    np.testing.assert_allclose(top_5.values[:4], values[:4], atol=1e-4)
    full_ranking = channel.recall(keys[0], k=301, min_score=-1)
    assert full_ranking.ids == [*np.argsort(-keys @ keys[0]).tolist(), None]


def test_single_row_writes_preserve_recall_and_restore(tmp_path):
    rng = np.random.default_rng(0)
    keys, values = generate_unit_rows(700, 128), generate_unit_rows(700, 4, 1)
    db, row_by_id, sizes = amserve.open(), {}, []
    channel = db.create(
        "c", kind="chain", key_dim=128, value_dim=4, capacity=200, stages=SOLVED_STAGES
    )
    for row in range(700):
        entry = row if row < 180 else int(rng.integers(200))
        if row >= 180 and row % 4 == 0:
            channel.delete(entry)
            row_by_id.pop(entry, None)
        else:
            channel.store(keys[row], values[row], ids=entry)
            row_by_id[entry] = row
        sizes.append(channel.info()["bytes"])
        if row % 50 == 49:
            id_by_row = {source: entry for entry, source in row_by_id.items()}
            recalled = channel.recall(perturb_to_cosine(keys, 0.95))
            assert recalled.ids == [id_by_row.get(source) for source in range(700)]
            assert compute_relative_errors(recalled.values, values)[list(id_by_row)].max() < 1e-4
    assert max(sizes[400:]) < 1.2 * max(sizes[:400])
    assert channel.info()["details"]["watched"] < 32
    channel.snapshot(tmp_path / "snapshot")
    restored = db.restore("d", tmp_path / "snapshot")
    expected, actual = channel.recall(keys, min_score=-1), restored.recall(keys, min_score=-1)
    assert actual.ids == expected.ids
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    deleted_row = next(row for row in range(700) if row not in row_by_id.values())
    assert keys[deleted_row].tobytes() not in (tmp_path / "snapshot").read_bytes()


def test_single_row_writes_cross_bank_boundary(tmp_path):
    keys, db = generate_unit_rows(2200, 96), amserve.open()
    channel = db.create("c", kind="chain", key_dim=96, capacity=2100, stages=SOLVED_STAGES)
    channel.store(keys[:1000], ids=range(1000))
    for row in range(1000, 1100):
        channel.store(keys[row], ids=row)
        assert channel.recall(keys[row]).ids == row
    channel.store(keys[1100:2100], ids=range(1100, 2100))
    channel.delete([5, 1500, 2099])
    channel.store(keys[2100:2140], ids=range(1010, 1050))
    keys[1010:1050] = keys[2100:2140]
    channel.snapshot(tmp_path / "snapshot")
    assert channel.info()["details"]["watched"] < 32
    for instance in channel, db.restore("d", tmp_path / "snapshot"):
        recalled = instance.recall(perturb_to_cosine(keys[:2100], 0.9))
        assert recalled.ids == [None if row in (5, 1500, 2099) else row for row in range(2100)]


@parametrize_stages
def test_cue_for_expired_entry_does_not_return_neighbour(monkeypatch, stages):
    key = generate_unit_rows(1, 64)
    keys = np.vstack([key, perturb_to_cosine(key, 0.95), generate_unit_rows(10, 64, 1)])
    channel = create_chain(value_dim=64, capacity=16, stages=stages)
    channel.store(keys, keys, ids=range(12), ttl=[100] + [np.inf] * 11)
    expiry_time = time.time() + 101
    monkeypatch.setattr(time, "time", lambda: expiry_time)
    recalled = channel.recall(keys[:2], k=2)
    assert recalled.ids == [[None, None], [1, None]]
    assert np.isnan(recalled.values[0]).all()


def test_store_rejects_only_keys_equal_up_to_rounding():
    keys, channel = generate_unit_rows(60, 64), create_solved_chain(capacity=200)
    channel.store(keys, ids=range(60))
    near_duplicates = keys + 1e-4 * generate_unit_rows(60, 64, 1)
    channel.store(near_duplicates, ids=range(60, 120))
    with pytest.raises(amserve.KeyTooClose, match=r"row 1 .*\b7\b"):
        channel.store([-keys[0], 3 * keys[7]])
    assert channel.count() == 120
    assert compute_accuracy(channel.recall(np.vstack([keys, near_duplicates]))) == 1


def generate_clustered_keys(count, seed):
    """Return keys in 40 clusters, at widely varying distances from their centres."""
    rng = np.random.default_rng(seed)
    spreads = rng.uniform(0.15, 1.5, (count, 1))
    return normalise_rows(
        generate_unit_rows(40, 96, 99)[rng.integers(40, size=count)]
        + spreads * generate_unit_rows(count, 96, seed)
    )


def generate_pixel_keys(count, seed):
    basis = np.abs(generate_unit_rows(12, 96, 98))
    return normalise_rows(np.random.default_rng(seed).random((count, 12)) ** 3 @ basis)


@pytest.mark.parametrize(
    ("generate_keys", "noise"),
    [
        (lambda count, seed: generate_unit_rows(count, 96, seed), 0.6),
        (generate_clustered_keys, 0.1),
        (
            lambda count, seed: normalise_rows(
                generate_clustered_keys(count, seed) + 3 * generate_unit_rows(1, 96, 97)
            ),
            0.03,
        ),
        (generate_pixel_keys, 0.02),
        (lambda count, seed: generate_unit_rows(count, 6, seed), 0.02),
    ],
    ids=["random", "topics", "offset", "pixels", "short"],
)
def test_default_threshold_adapts_to_key_distribution(generate_keys, noise):
    keys = generate_keys(500, 1)
    channel = create_chain(keys.shape[1], capacity=500)
    for start in range(0, 500, 50):
        channel.store(keys[start : start + 50], ids=range(start, start + 50))
    assert channel.recall(generate_keys(1000, 2)).found.mean() <= 0.05
    assert (
        compute_accuracy(channel.recall(keys + noise * generate_unit_rows(*keys.shape, 3))) >= 0.95
    )


@parametrize_stages
def test_low_dimensional_keys_tolerate_drift(stages):
    rng = np.random.default_rng(0)
    rows = np.c_[1e6 + np.arange(300.0), 1e-3 * rng.random(300), np.ones(300)]
    rows = np.vstack([rows, [[0, 0, 0], [1e9, 1, 1], [2e9, 2, 2]]])
    channel = create_chain(3, capacity=400, stages=stages)
    for start in range(0, 303, 3):
        channel.store(rows[start : start + 3], ids=range(start, start + 3))
    assert compute_accuracy(channel.recall(rows)) == 1


def test_undecodable_keys_become_fallback_candidates():
    keys, channel = np.arange(600.0)[:, None], create_solved_chain(1, capacity=600)
    channel.store(keys, ids=range(600))
    assert channel.info()["details"]["watched"] > 0
    assert compute_accuracy(channel.recall(keys)) == 1


@pytest.mark.parametrize(
    "first_stage", [{"kind": "elm", "width": 1024}, "total"], ids=["elm", "total"]
)
def test_trained_labels_coexist_with_stored_entries(first_stage):
    count = 400 if isinstance(first_stage, dict) else 20
    centres = generate_unit_rows(count, 128)
    channel = create_chain(128, value_dim=2, stages=[first_stage, "elm"])
    channel.store(centres[0], [1, 2], labels="stored", ids="entry")
    for seed in range(3):
        channel.train(perturb_to_cosine(centres, 0.95, seed + 1), labels=range(count))
    channel.train(centres[1], labels="zero_weight", weights=0)
    recalled = channel.recall(centres, k=2)
    assert [labels[0] for labels in recalled.labels] == ["stored", *range(1, count)]
    assert (recalled.ids[0], recalled.labels[0]) == (["entry", None], ["stored", 0])
    assert np.isnan(recalled.values[1:, 0]).all()
    assert "zero_weight" not in channel.recall(centres[1], k=count + 5, min_score=-1).labels
    assert channel.recall(generate_unit_rows(200, 128, 77)).found.mean() <= 0.05


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("slot", lambda array: array + 1),
        ("keys", lambda array: array * np.float32(1e30)),
        ("values", lambda array: array[:, :1]),
        ("is_fitted", lambda array: array[1:]),
        ("damping", lambda array: array - 1),
        ("axis", lambda array: array + 1),
        ("stage0.waiting", lambda array: array.astype(float)),
    ],
)
def test_load_rejects_corrupt_arrays(name, corrupt):
    options, slots = ChainOptions(key_dim=40, value_dim=2, stages=("elm", "elm")), np.arange(4)
    memory = Chain(options)
    batch = EntryBatch(
        slots[:0], slots, generate_unit_rows(4, 40), generate_unit_rows(4, 2), None, 0 * slots
    )
    memory.stage_entries(batch, replay=False)()
    arrays = memory.export_state()
    Chain(options).load_state(arrays, slots, 0)
    with pytest.raises(amserve.CorruptData):
        Chain(options).load_state(arrays | {name: corrupt(arrays[name])}, slots, 0)
