"""Conformance suite: the behaviour that every kind of memory must have."""

import contextlib
import shutil
import threading
import time

import numpy as np
import pytest

import amserve
from amserve.api import messages
from amserve.engine.commands import stage_command
from amserve.engine.embedded import EmbeddedEngine
from amserve.engine.record import LogRecord
from amserve.memories import KINDS
from tests.support.kinds import CASES, KEY_DIM, select_cases
from tests.support.reference_model import ChannelView, build_create_request, generate_write
from tests.support.vectors import assert_results_close, compute_relative_errors, generate_unit_rows

KEYS, UNSEEN_KEYS = generate_unit_rows(12, KEY_DIM), generate_unit_rows(50, KEY_DIM, seed=7)
IDS = list(range(12))


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


@pytest.fixture
def embedded_db():
    with amserve.open() as db:
        yield db


def assert_recalls(channel, keys, targets, **options):
    assert_hits(channel.recall(keys, **options), targets)


def assert_hits(recalled, targets):
    assert recalled.found.all()
    if "values" in targets:
        assert compute_relative_errors(recalled.values, targets["values"]).max() < 1e-3
    else:
        assert recalled.labels == targets["labels"]


def slice_targets(targets, rows):
    return {name: column[rows] for name, column in targets.items()}


def recall_probes(channel):
    return channel.recall(np.concatenate([KEYS, UNSEEN_KEYS]), min_score=-1)


def store_version(channel, case, seed):
    """Store all KEYS with the targets of `seed`, and with `seed` as their payload."""
    channel.store(KEYS, ids=IDS, payloads=[b"%d" % seed] * 12, **case.build_store_targets(12, seed))


def apply_writes(channel, case, seed):
    if case.supports("train"):
        keys = generate_unit_rows(40, KEY_DIM, seed + 100)
        channel.train(keys, **case.build_train_targets(keys))
    if case.supports("store"):
        store_version(channel, case, seed)
        channel.delete([seed, 11])


def test_every_kind_has_a_case():
    assert {case.options["kind"] for case in CASES.values()} == set(KINDS)


@parametrize_cases(select_cases("store"))
def test_store_preserves_all_earlier_entries(db, case):
    channel, targets = case.create(db), case.build_store_targets(12)
    for row in range(4):
        channel.store(KEYS[row : row + 1], ids=[row], **slice_targets(targets, slice(row, row + 1)))
        assert_recalls(channel, KEYS[: row + 1], slice_targets(targets, slice(row + 1)))
    channel.store(KEYS[4:], ids=IDS[4:], **slice_targets(targets, slice(4, None)))
    assert_recalls(channel, KEYS, targets)
    assert channel.recall(KEYS).ids == IDS
    assert channel.count() == 12
    entries = sorted(channel.scan(), key=lambda entry: entry.id)
    assert compute_relative_errors(np.array([entry.key for entry in entries]), KEYS).max() < 0.02
    if case.has_values:
        np.testing.assert_array_equal([entry.value for entry in entries], targets["values"])


@parametrize_cases(select_cases("store"))
def test_overwritten_and_deleted_entries_are_not_recalled(db, case):
    channel = case.create(db)
    first, second = case.build_store_targets(1, 1), case.build_store_targets(1, 2)
    channel.store(KEYS[1:], ids=IDS[1:], **case.build_store_targets(11, 3))
    before = recall_probes(channel)
    channel.store(KEYS[:1], ids=["a"], **first)
    channel.store(KEYS[:1], ids=["a"], **second)
    assert channel.count() == 12
    assert_recalls(channel, KEYS[:1], second)
    assert channel.delete(["a", "a", "unknown"]) == 1
    assert channel.get("a") is None
    after = recall_probes(channel)
    assert (after.ids[:12], after.labels[:12]) == (before.ids[:12], before.labels[:12])
    if case.has_values:
        np.testing.assert_allclose(after.values[:12], before.values[:12], atol=0.01)


@parametrize_cases(select_cases("store"))
def test_identical_key_reuses_its_id(embedded_db, case):
    channel = case.create(embedded_db)
    ids = channel.store(KEYS, **case.build_store_targets(12))
    assert len(set(ids)) == 12
    assert channel.store(KEYS[[3, 3]], **case.build_store_targets(2, 5)) == [ids[3]] * 2
    assert_recalls(channel, KEYS[3:4], slice_targets(case.build_store_targets(2, 5), slice(1, 2)))
    if case.options["kind"] == "sparse":
        channel.store(KEYS[3:4], ids=["duplicate"], **case.build_store_targets(1))
        assert channel.recall(KEYS[3], k=2).ids == ["duplicate", ids[3]]
    else:
        with pytest.raises(amserve.AlreadyExists, match=ids[3]):
            channel.store(KEYS[3:4], ids=["duplicate"], **case.build_store_targets(1))
        assert channel.count() == 12


@parametrize_cases(select_cases("store"))
def test_scaled_key_is_stored_or_rejected_with_conflicting_id(embedded_db, case):
    channel, targets = case.create(embedded_db), case.build_store_targets(2)
    keys = np.array([KEYS[0], 2 * KEYS[0]])
    channel.store(keys[:1], ids=["x"], **slice_targets(targets, slice(1)))
    try:
        channel.store(keys[1:], ids=["2x"], **slice_targets(targets, slice(1, 2)))
    except amserve.AlreadyExists as error:
        assert "'x'" in str(error)
        assert_recalls(channel, keys[:1], slice_targets(targets, slice(1)))
    else:
        assert_recalls(channel, keys, targets)


@parametrize_cases(select_cases("store"))
def test_full_channel_rejects_store_atomically(embedded_db, case):
    channel, targets = case.create(embedded_db, capacity=8), case.build_store_targets(12)
    channel.store(KEYS[:7], ids=IDS[:7], **slice_targets(targets, slice(7)))
    before = recall_probes(channel)
    with pytest.raises(amserve.CapacityExceeded, match="at most 8"):
        channel.store(KEYS[7:9], **slice_targets(targets, slice(7, 9)))
    assert_results_close(recall_probes(channel), before)
    channel.store(KEYS[:8], ids=IDS[:8], **slice_targets(targets, slice(8)))
    assert_recalls(channel, KEYS[:8], slice_targets(targets, slice(8)))


@parametrize_cases(select_cases("store"))
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_recall_is_invariant_to_key_scale(embedded_db, case, scale):
    channel, targets = case.create(embedded_db), case.build_store_targets(12)
    channel.store(KEYS * scale, **targets)
    assert_recalls(channel, KEYS * scale, targets)
    assert channel.recall(UNSEEN_KEYS * scale).found.mean() <= 0.1


@parametrize_cases(select_cases("train"))
def test_train_generalises_and_preserves_entries(db, case):
    channel, targets = case.create(db), case.build_store_targets(3)
    if case.supports("store"):
        channel.store(KEYS[:3], **targets)
    centres = generate_unit_rows(5, KEY_DIM, 4)[np.random.default_rng(3).integers(5, size=900)]
    keys = centres + 0.1 * generate_unit_rows(900, KEY_DIM, 5)
    held_out = keys[800:]
    before = channel.train(keys[:100], errors=True, **case.build_train_targets(keys[:100]))
    channel.train(keys[100:800], **case.build_train_targets(keys[100:800]))
    assert channel.recall(held_out).found.mean() > 0.9
    after = channel.train(held_out, errors=True, **case.build_train_targets(held_out))
    assert after.mean() < 0.3 * before.mean()
    assert channel.count() == (3 if case.supports("store") else 0)
    if case.supports("store"):
        assert_recalls(channel, KEYS[:3], targets)


@parametrize_cases(CASES)
def test_unsupported_features_raise_invalid_argument(embedded_db, case):
    channel = case.create(embedded_db)
    calls = {
        "store": lambda: channel.store(KEYS, **case.build_store_targets(12)),
        "train": lambda: channel.train(KEYS, **case.build_train_targets(KEYS)),
        "ttl": lambda: channel.store(KEYS, ttl=60, **case.build_store_targets(12)),
        "scope": lambda: channel.recall(KEYS, scope="s"),
    }
    for feature, call in calls.items():
        if case.supports(feature):
            call()
        else:
            with pytest.raises(amserve.InvalidArgument):
                call()


@parametrize_cases(CASES)
def test_scores_are_bounded_and_recall_has_no_side_effects(embedded_db, case):
    channel, duplicate = case.create(embedded_db), case.create(embedded_db, "duplicate")
    assert not channel.recall(KEYS).found.any()
    for seed in range(3):
        apply_writes(channel, case, seed)
        recall_probes(channel)
        apply_writes(duplicate, case, seed)
    recalled = recall_probes(channel)
    assert_results_close(recalled, recall_probes(duplicate))
    assert recalled.found.all()
    assert (np.abs(recalled.scores) <= 1).all()
    thresholded = channel.recall(np.concatenate([KEYS, UNSEEN_KEYS]))
    assert (thresholded.found == (recalled.scores >= channel.info()["min_score"])).all()
    single = channel.recall(UNSEEN_KEYS[0], min_score=-1)
    assert single.scores == pytest.approx(recalled.scores[12], abs=1e-4)


@parametrize_cases(CASES)
def test_extreme_and_zero_rows_are_rejected_or_stay_finite(embedded_db, case):
    channel = case.create(embedded_db)
    apply_writes(channel, case, 0)
    for row in (np.zeros(KEY_DIM), np.full(KEY_DIM, 1e15), np.full(KEY_DIM, 1e-30)):
        keys = row[None].astype(np.float32)
        for call in (
            lambda keys=keys: channel.train(keys, **case.build_train_targets(keys)),
            lambda keys=keys: channel.store(keys, **case.build_store_targets(1)),
            lambda keys=keys: channel.recall(keys),
        ):
            with contextlib.suppress(amserve.InvalidArgument, amserve.KeyTooClose):
                call()
        recalled = recall_probes(channel)
        assert recalled.found.all()
        if case.supports("store"):
            targets = slice_targets(case.build_store_targets(12, 0), slice(1, 11))
            assert_recalls(channel, KEYS[1:11], targets)
        elif case.has_values:
            assert np.isfinite(recalled.values).all()


@parametrize_cases(CASES)
def test_log_checkpoint_and_snapshot_restore_same_state(tmp_path, case):
    with amserve.open(tmp_path / "data") as db:
        channel = case.create(db)
        apply_writes(channel, case, 0)
        shutil.copytree(tmp_path / "data", tmp_path / "log")
        channel.snapshot(tmp_path / "snapshot", include_training_rows=True)
        channel.checkpoint()
        shutil.copytree(tmp_path / "data", tmp_path / "checkpoint")
        first, threshold = recall_probes(channel), channel.info()["min_score"]
        apply_writes(channel, case, 1)
        second = recall_probes(channel)
    for source in ("log", "checkpoint", "restored"):
        with amserve.open(tmp_path / source) as db:
            channel = db.restore("c", tmp_path / "snapshot") if source == "restored" else db["c"]
            assert_results_close(recall_probes(channel), first)
            assert channel.info()["min_score"] == pytest.approx(threshold, abs=1e-4)
            apply_writes(channel, case, 1)
            assert_results_close(recall_probes(channel), second)


@parametrize_cases(select_cases("store"))
def test_concurrent_recalls_observe_atomic_writes(embedded_db, case):
    channel, stop, results = case.create(embedded_db), threading.Event(), []
    store_version(channel, case, 0)

    def recall_until_stopped():
        while not stop.is_set():
            results.append(channel.recall(KEYS))
            time.sleep(0)

    readers = [threading.Thread(target=recall_until_stopped) for _ in range(2)]
    for reader in readers:
        reader.start()
    for seed in range(1, 15):
        store_version(channel, case, seed)
        results.append(channel.recall(KEYS))
    stop.set()
    for reader in readers:
        reader.join()
    for recalled in results[:: 1 + len(results) // 300]:
        (payload,) = set(recalled.payloads)
        assert_hits(recalled, case.build_store_targets(12, int(payload)))


@parametrize_cases(select_cases("ttl"))
def test_expired_entries_are_absent_also_after_restart(tmp_path, case, monkeypatch):
    with amserve.open(tmp_path / "data") as db:
        channel = case.create(db, capacity=12)
        channel.store(KEYS, ids=IDS, ttl=[100] * 6 + [np.inf] * 6, **case.build_store_targets(12))
        assert channel.get(0).expires_at == pytest.approx(time.time() + 100, abs=30)
        shutil.copytree(tmp_path / "data", tmp_path / "crashed")
        later = time.time() + 101
        monkeypatch.setattr(time, "time", lambda: later)
        with amserve.open(tmp_path / "crashed") as restarted:
            for instance in (channel, restarted["c"]):
                assert not set(recall_probes(instance).ids) & set(IDS[:6])
                assert instance.recall(KEYS).ids == [None] * 6 + IDS[6:]
                assert (instance.count(), instance.get(0), instance.delete(1)) == (6, None, 0)
                assert sorted(entry.id for entry in instance.scan()) == IDS[6:]
                instance.store(UNSEEN_KEYS[:6], **case.build_store_targets(6, 2))
                assert instance.count() == 12


@parametrize_cases(select_cases("scope"))
def test_scopes_are_isolated(db, case):
    channel, scopes = case.create(db), [None, "a", "1", 1, ""]
    for seed, scope in enumerate(scopes):
        targets = case.build_store_targets(12 - seed, seed)
        channel.store(KEYS[seed:], ids=IDS[seed:], scope=scope, **targets)
    assert channel.delete(IDS, scope="a") == 11
    assert not channel.recall(KEYS, scope="a", min_score=-1).found.any()
    for seed, scope in enumerate(scopes):
        if scope != "a":
            targets = case.build_store_targets(12 - seed, seed)
            assert_recalls(channel, KEYS[seed:], targets, scope=scope)
            ranked_ids = channel.recall(KEYS, k=12, min_score=-1, scope=scope).ids[0]
            assert set(ranked_ids) - {None} == set(IDS[seed:])
            assert channel.count(scope=scope) == len(list(channel.scan(scope=scope))) == 12 - seed
    assert channel.get(0, scope=1) is None


@parametrize_cases(CASES)
def test_discarded_staged_write_leaves_state_unchanged(case):
    """A staged write is discarded when the disk is full, or after a sequence conflict."""
    rng, engines = np.random.default_rng(0), [EmbeddedEngine(), EmbeddedEngine()]
    for engine in engines:
        engine.execute(build_create_request("c", case))
    for _ in range(40):
        discarded, committed = (generate_write(rng, "c", case) for _ in range(2))
        with contextlib.suppress(amserve.AlreadyExists):
            state, record = (
                engines[0].get_channel("c").state,
                LogRecord([discarded], time.time(), False, 0),
            )
            if isinstance(discarded, messages.CommandRequest):
                stage_command(state, record, False)
            else:
                state.stage(record, False)
        if isinstance(committed, messages.StoreRequest):
            committed.ids = committed.ids or ["unnamed", "too"][: committed.row_count]
        for engine in engines:
            engine.execute(committed)
        if rng.random() < 0.3:
            actual, expected = (ChannelView.capture(engine, "c") for engine in engines)
            np.testing.assert_allclose(actual.numbers, expected.numbers, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "disturbance"),
    [({"kind": kind}, "outlier-value") for kind in ("total", "switchnet")]
    + [
        (options, disturbance)
        for options in (
            {"kind": "total"},
            {"kind": "switchnet"},
            {"kind": "elm", "trainer": "gradient"},
        )
        for disturbance in ("outlier-key", "covariate-shift")
    ],
)
def test_gradient_learners_recover_from_outliers_and_drift(options, disturbance):
    keys = np.random.default_rng(0).standard_normal((24_000, 6))
    expected = keys[:, 0] + keys[:, 1]
    values = expected.copy()
    if disturbance == "covariate-shift":
        keys[4000:] += 1000
    else:
        (keys if disturbance == "outlier-key" else values)[3000] = 1e6
    channel = amserve.open().create("c", key_dim=6, value_dim=1, **options)
    channel.train(keys[:-500], values[:-500])
    assert np.abs(channel.recall(keys[-500:]).values[:, 0] - expected[-500:]).mean() < 0.15


@pytest.mark.parametrize("kind", ["elm", "chain"])
def test_rare_labels_compete_with_frequent_labels(kind, tmp_path):
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((25, 8)) @ rng.standard_normal((8, 64))
    labels = np.r_[np.arange(2000) % 20, np.arange(20, 25)]
    cue_labels = np.arange(1000) % 25
    keys = centres[labels] + 2 * rng.standard_normal((len(labels), 64))
    cues = centres[cue_labels] + 2 * rng.standard_normal((len(cue_labels), 64))
    db = amserve.open()
    db.create("c", kind=kind, key_dim=64).train(keys, labels=labels)
    db["c"].snapshot(tmp_path / "c")
    predicted = db.restore("d", tmp_path / "c").recall(cues, min_score=-1).labels
    correct = np.array(predicted) == cue_labels
    assert correct[cue_labels >= 20].mean() > 0.5
    assert correct[cue_labels < 20].mean() > 0.95
