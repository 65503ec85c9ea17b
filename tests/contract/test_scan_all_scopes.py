"""`scan(all_scopes=True)`, and the scope of each returned entry."""

import time
from datetime import timedelta

import pytest

from tests.support.kinds import KEY_DIM, select_cases
from tests.support.vectors import generate_unit_rows


def test_scan_yields_every_unexpired_entry_with_its_scope(db):
    channel, scopes = db.create("c", kind="sparse", key_dim=8), [None, "1234", 1234]
    for scope in scopes:
        channel.store(generate_unit_rows(800, 8), ids=range(800), scope=scope)
        channel.delete(range(0, 800, 10), scope=scope)
    channel.store(generate_unit_rows(1, 8), scope="expired", ttl=timedelta(milliseconds=1))
    time.sleep(0.002)
    scanned = [(entry.scope, entry.id) for entry in channel.scan(all_scopes=True)]
    assert len(scanned) == 3 * 720
    assert set(scanned) == {(scope, i) for scope in scopes for i in range(800) if i % 10}
    assert [channel.get(1, scope=scope).scope for scope in scopes] == scopes


@pytest.mark.parametrize("name", select_cases("store"))
def test_every_kind_with_entries_accepts_all_scopes(db, name):
    case = select_cases("store")[name]
    channel = case.create(db)
    assert list(channel.scan(all_scopes=True)) == []
    ids = channel.store(generate_unit_rows(3, KEY_DIM), **case.build_store_targets(3))
    scanned = [(entry.scope, entry.id) for entry in channel.scan(all_scopes=True)]
    assert scanned == [(None, entry_id) for entry_id in ids]
