"""What `drop_label`, `rename_label` and `calibrate` leave in the log and in checkpoints."""

import shutil

import pytest

import amserve
from amserve.api.messages import CalibrateRequest
from amserve.storage.snapshot import read_snapshot
from tests.support.vectors import generate_unit_rows

CENTRES = generate_unit_rows(5, 48)
KEYS = CENTRES[:3].repeat(100, axis=0) + 0.3 * generate_unit_rows(300, 48, 1)


@pytest.mark.parametrize("kind", ["elm", "chain", "switchnet"])
def test_commands_survive_replay_and_a_checkpoint(kind, tmp_path):
    with amserve.open(tmp_path / "data") as db:
        channel = db.create("c", kind, key_dim=48)
        channel.train(KEYS, labels=[name for name in ("old", "secret", "kept") for _ in range(100)])
        if kind != "switchnet":
            channel.store(CENTRES[3], labels="secret")
        channel.drop_label("secret")
        channel.rename_label("old", "new")
        # The labels alternate, because a gradient learner forgets those that it does not see.
        keys = CENTRES[[4, 0, 2] * 100] + 0.3 * generate_unit_rows(300, 48, 2)
        channel.train(keys, labels=["added", "new", "kept"] * 100)
        min_score = channel.calibrate(KEYS[200:], ["kept"] * 100, max_error=0.1)
        expected = channel.recall(CENTRES, min_score=-1).labels
        assert expected[::2] == ["new", "kept", "added"]
        shutil.copytree(tmp_path / "data", tmp_path / "crashed")
        channel.checkpoint()
        channel.snapshot(tmp_path / "snapshot")
    assert b'"vocabulary":["new","added","kept"]' in read_snapshot(tmp_path / "snapshot").document
    for path in (tmp_path / "data").rglob("*"):
        assert path.is_dir() or b"secret" not in path.read_bytes()
    for directory in "data", "crashed":
        with amserve.open(tmp_path / directory) as db:
            assert db["c"].recall(CENTRES, min_score=-1).labels == expected
            assert db["c"].info()["min_score"] == min_score


def test_label_is_renamed_to_one_whose_last_entry_was_deleted():
    channel = amserve.open().create("c", "elm", key_dim=48, max_labels=2)
    channel.store(CENTRES[:2], ids=[0, 1], labels=["a", "b"])
    channel.delete([1])
    channel.rename_label("a", "b")
    channel.store(CENTRES[2], labels="a")
    assert channel.recall(CENTRES[[0, 2]]).labels == ["b", "a"]
    assert channel.drop_label("b") == channel.info()["labels"] == 1


def test_retried_calibration_returns_the_logged_threshold(tmp_path):
    request = CalibrateRequest("c", KEYS[:100], ["a"] * 100, max_error=0.1, request_id="retry")
    with amserve.open(tmp_path) as db:
        db.create("c", "sparse", key_dim=48).store(CENTRES[0], labels="a")
        min_score = db["c"]._backend.execute(request).min_score
        db["c"].store(KEYS[:100], labels=["a"] * 100)
        assert db["c"]._backend.execute(request).min_score == min_score < 1
    with amserve.open(tmp_path) as db:
        assert db["c"]._backend.execute(request).min_score == min_score
