import threading

import numpy as np
import pytest

import amserve
from amserve.engine.engine import Engine


@pytest.fixture
def versions(db):
    """Two channels of different dimensions, and an alias of the first."""
    db.create("v1", "sparse", key_dim=2).store([1, 0], labels="old", ids="a")
    db.create("v2", "sparse", key_dim=3).store([1, 0, 0], labels="new", ids="a")
    db.set_alias("faq", "v1")
    return db


def test_an_alias_takes_reads_and_writes_and_can_be_switched(versions):
    faq = versions["faq"]
    faq.store([0, 1], labels="added")
    assert faq.recall([1, 0]).labels == "old"
    assert (faq.info()["name"], versions["v1"].count()) == ("v1", 2)
    versions.set_alias("faq", "v2")
    assert faq.recall([1, 0, 0]).labels == "new"
    assert [entry.label for entry in faq.scan()] == ["new"]
    assert (versions.channels(), versions.list_aliases()) == (["v1", "v2"], {"faq": "v2"})
    versions.drop_alias("faq")
    assert (versions.channels(), versions.list_aliases()) == (["v1", "v2"], {})
    with pytest.raises(amserve.NotFound):
        faq.count()


def test_aliases_and_channels_are_not_confused(versions, tmp_path):
    versions["faq"].snapshot(path := tmp_path / "snapshot")
    for error, call in [
        (amserve.AlreadyExists, lambda: versions.set_alias("v2", "v1")),
        (amserve.AlreadyExists, lambda: versions.create("faq", "sparse", key_dim=2)),
        (amserve.AlreadyExists, lambda: versions.restore("faq", path, replace=True)),
        (amserve.InvalidArgument, lambda: versions.set_alias("other", "faq")),
        (amserve.InvalidArgument, lambda: versions.set_alias("faq", "faq")),
        (amserve.InvalidArgument, lambda: versions.drop("faq")),
        (amserve.InvalidArgument, lambda: versions.create("x", "alias", key_dim=1, target="v1")),
        (amserve.NotFound, lambda: versions.set_alias("faq", "missing")),
        (amserve.NotFound, lambda: versions.drop_alias("v1")),
        (amserve.NotFound, lambda: versions.drop_alias("missing")),
    ]:
        with pytest.raises(error):
            call()
    assert (versions.channels(), versions.list_aliases()) == (["v1", "v2"], {"faq": "v1"})
    assert versions.create("faq", "sparse", key_dim=2, exist_ok=True).get("a").label == "old"
    assert versions.restore("copy", path).get("a").label == "old"


def test_no_read_fails_during_switches(versions):
    faq, labels, is_done = versions["faq"], [], threading.Event()

    def read_labels():
        while not is_done.is_set():
            try:
                labels.append(faq.get("a").label)
            except amserve.AmserveError as error:
                labels.append(error)

    reader = threading.Thread(target=read_labels)
    reader.start()
    try:
        for name, label in [("v2", "new"), ("v1", "old")] * 5:
            versions.set_alias("faq", name)
            assert faq.get("a").label == label
    finally:
        is_done.set()
        reader.join()
    assert labels and set(labels) <= {"old", "new"}


def test_an_alias_survives_a_restart(tmp_path):
    with amserve.open(tmp_path) as db:
        for name in ("v1", "v2"):
            db.create(name, "sparse", key_dim=2)
            db.set_alias("faq", name)
    with amserve.open(tmp_path) as db:
        assert db.list_aliases() == {"faq": "v2"}
        assert "faq" in db


def test_a_backup_restores_channels_aliases_and_training(versions, tmp_path):
    rng = np.random.default_rng(0)
    keys, labels = rng.standard_normal((60, 4)), [0, 1] * 30
    router = versions.create("../a router", "elm", key_dim=4)
    router.train(keys[:40], labels=labels[:40])
    versions.backup(directory := tmp_path / "backups" / "nightly")
    assert versions.backup(directory) == ["../a router", "v1", "v2"]
    assert len(list(directory.iterdir())) == 4

    with amserve.open() as copy:
        copy.restore_backup(directory)
        assert copy.list_aliases() == {"faq": "v1"}
        assert copy["faq"].recall([1, 0]).labels == "old"
        for channel in (router, copy["../a router"]):
            channel.train(keys[40:], labels=labels[40:])
        expected_scores = router.recall(keys).scores
        np.testing.assert_allclose(copy["../a router"].recall(keys).scores, expected_scores, 1e-4)

    versions.set_alias("faq", "v2")
    versions.drop("v1")
    with pytest.raises(amserve.AlreadyExists, match="replace"):
        versions.restore_backup(directory)
    assert "v1" not in versions.channels()
    versions.restore_backup(directory, replace=True)
    assert versions["faq"].recall([1, 0]).labels == "old"


def test_a_restore_that_fails_leaves_nothing(tmp_path):
    with amserve.open() as db:
        db.create("a", "sparse", key_dim=8)
        db.create("b", "sparse", key_dim=256).store(np.random.default_rng(0).random((20_000, 256)))
        db.backup(tmp_path)
    with amserve.open(max_memory=8 << 20) as small, pytest.raises(amserve.CapacityExceeded):
        try:
            small.restore_backup(tmp_path)
        finally:
            assert small.channels() == []
    max(tmp_path.iterdir(), key=lambda path: path.stat().st_size).write_bytes(b"truncated")
    with amserve.open() as db:
        with pytest.raises(amserve.CorruptData, match="'b'"):
            db.restore_backup(tmp_path)
        assert db.channels() == []


def test_a_backup_keeps_a_foreign_manifest(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with amserve.open() as db, pytest.raises(amserve.InvalidArgument, match="manifest"):
        db.backup(tmp_path)
    assert (tmp_path / "manifest.json").read_text() == "{}"


def test_a_scan_stays_on_one_channel_across_a_switch(db):
    for name, row_count in [("v1", 2500), ("v2", 3)]:
        keys = np.random.default_rng(0).standard_normal((row_count, 8))
        db.create(name, "sparse", key_dim=8).store(keys, labels=[name] * row_count)
    db.set_alias("faq", "v1")
    entries = db["faq"].scan()
    first_entry = next(entries)
    db.set_alias("faq", "v2")
    assert [entry.label for entry in [first_entry, *entries]] == ["v1"] * 2500


def test_a_string_subclass_names_an_alias(versions):
    assert versions[np.str_("faq")].recall([1, 0]).labels == "old"


def open_versions():
    db = amserve.open()
    for name in ("v1", "v2"):
        db.create(name, "sparse", key_dim=2).store([1, 0], labels=name, ids="a")
    db.set_alias("faq", "v1")
    return db


def run_before_first_call(monkeypatch, owner, method_name, action):
    method = getattr(owner, method_name)

    def run_action(*arguments):
        monkeypatch.setattr(owner, method_name, method)
        action()
        return method(*arguments)

    monkeypatch.setattr(owner, method_name, run_action)


def test_a_call_follows_a_switch_that_drops_its_channel(monkeypatch):
    with open_versions() as db:
        faq = db["faq"]
        run_before_first_call(
            monkeypatch, Engine, "execute", lambda: (db.set_alias("faq", "v2"), db.drop("v1"))
        )
        assert faq.get("a").label == "v2"


def test_a_backup_never_pairs_an_alias_with_an_earlier_state_of_its_channel(tmp_path, monkeypatch):
    with open_versions() as db:
        snapshot = db._backend.snapshot

        def snapshot_then_switch(name, *arguments):
            snapshot(name, *arguments)
            if name == "v2":
                db["v2"].store([0, 1], ids="last")
                db.set_alias("faq", "v2")

        monkeypatch.setattr(db._backend, "snapshot", snapshot_then_switch)
        db.backup(tmp_path)
    with amserve.open() as copy:
        copy.restore_backup(tmp_path)
        assert copy.list_aliases() == {"faq": "v1"}


def test_a_backup_follows_an_alias_whose_channel_is_replaced(tmp_path, monkeypatch):
    def replace_channel():
        db.create("v3", "sparse", key_dim=2).store([1, 0], labels="v3", ids="a")
        db.set_alias("faq", "v3")
        db.drop("v1")

    with open_versions() as db:
        run_before_first_call(monkeypatch, db._backend, "snapshot", replace_channel)
        assert db.backup(tmp_path) == ["v2", "v3"]
    with amserve.open() as copy:
        copy.restore_backup(tmp_path)
        assert copy["faq"].get("a").label == "v3"


def test_overlapping_backups_leave_a_whole_one(tmp_path, monkeypatch):
    with open_versions() as db, open_versions() as other:
        snapshot = db._backend.snapshot

        def snapshot_after_other_backup(name, *arguments):
            if name == "v2":
                other.backup(tmp_path)
            snapshot(name, *arguments)

        monkeypatch.setattr(db._backend, "snapshot", snapshot_after_other_backup)
        with pytest.raises(amserve.Unavailable, match="concurrent"):
            db.backup(tmp_path)
    with amserve.open() as copy:
        assert copy.restore_backup(tmp_path) == ["v1", "v2"]


def test_a_bad_backup_directory_is_named(tmp_path):
    (tmp_path / "file").touch()
    with amserve.open() as db:
        for directory in (tmp_path / "file", "", "a\0b", "\ud800", None):
            with pytest.raises(amserve.InvalidArgument) as caught:
                db.backup(directory)
            assert caught.value.argument == "directory"
