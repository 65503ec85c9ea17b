"""Versions and migrations of a kind's stored state."""

import json

import pytest

import amserve
from amserve.memories import get_memory_type
from amserve.storage.migrations import STATE_MIGRATIONS
from amserve.storage.snapshot import read_snapshot, write_snapshot
from tests.support.kinds import CASES, KEY_DIM
from tests.support.vectors import generate_unit_rows

KEYS = generate_unit_rows(3, KEY_DIM)
MEMORY_TYPE = get_memory_type("sparse")
VERSION = MEMORY_TYPE.state_version


@pytest.fixture
def checkpoint_path(tmp_path):
    with amserve.open(tmp_path) as db:
        CASES["sparse"].create(db, seed=7).store(KEYS, ids=range(3))
    (path,) = tmp_path.glob("channels/*/checkpoint.safetensors")
    return path


def read_document(path):
    return json.loads(read_snapshot(path).document)


def edit_snapshot(path, edit):
    archive, document = read_snapshot(path), read_document(path)
    edit(document, archive.arrays)
    write_snapshot(path, archive._replace(document=json.dumps(document).encode()))


def test_migrations_run_in_order_on_options_and_arrays(checkpoint_path, tmp_path, monkeypatch):
    def downgrade(document, arrays):
        document["options"]["seed_v1"] = document["options"].pop("seed")
        arrays["memory.slot_v1"] = arrays.pop("memory.slot")

    def migrate_first(options, arrays):
        options["seed_v2"], arrays["slot_v2"] = options.pop("seed_v1"), arrays.pop("slot_v1")

    def migrate_second(options, arrays):
        options["seed"], arrays["slot"] = options.pop("seed_v2"), arrays.pop("slot_v2")

    edit_snapshot(checkpoint_path, downgrade)
    monkeypatch.setattr(MEMORY_TYPE, "state_version", VERSION + 2)
    monkeypatch.setitem(STATE_MIGRATIONS, ("sparse", VERSION), migrate_first)
    monkeypatch.setitem(STATE_MIGRATIONS, ("sparse", VERSION + 1), migrate_second)
    with amserve.open(tmp_path) as db:
        db["c"].snapshot(migrated_path := tmp_path / "migrated")
        assert read_document(migrated_path)["state_version"] == VERSION + 2
        for channel in (db["c"], db.restore("d", checkpoint_path), db.restore("e", migrated_path)):
            assert channel.recall(KEYS).ids == [0, 1, 2]
            assert channel.info()["options"]["seed"] == 7


def test_absent_state_version_means_one(checkpoint_path, monkeypatch):
    edit_snapshot(checkpoint_path, lambda document, _: document.pop("state_version"))
    monkeypatch.setattr(MEMORY_TYPE, "state_version", 2)
    monkeypatch.setitem(STATE_MIGRATIONS, ("sparse", 1), lambda opts, _: opts.update(min_score=0.5))
    assert amserve.open().restore("c", checkpoint_path).info()["min_score"] == 0.5


def test_newer_state_version_is_rejected_before_its_options(checkpoint_path, tmp_path):
    newer_fields = {"state_version": VERSION + 1, "options": {"unknown_option": 1}}
    edit_snapshot(checkpoint_path, lambda document, _: document.update(newer_fields))
    message = f"sparse state_version {VERSION + 1} .* newer amserve"
    with amserve.open(tmp_path) as db:
        with pytest.raises(amserve.InvalidArgument, match=message):
            db.restore("d", checkpoint_path)
        with pytest.raises(amserve.InvalidArgument, match=message):
            db["c"]
