"""Model-based test of the engine against a dict, with expiry, restarts and restores."""

import json
import math
import shutil
import tempfile
import time
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from amserve import AlreadyExists, CapacityExceeded, Database
from amserve.api import messages
from amserve.engine.embedded import EmbeddedEngine
from tests.engine.dict_model import DictModel, ExpectedEntry
from tests.support.filter_oracle import filters, metadata_values, passes_filter
from tests.support.kinds import KEY_DIM, select_cases
from tests.support.reference_model import SCOPES
from tests.support.vectors import generate_unit_rows

CAPACITY = 5
KEYS = generate_unit_rows(9, KEY_DIM)
IDS = [0, 1, "1", "", -(1 << 70), "é", "b"]

keys = st.integers(0, len(KEYS) - 1)
ids = st.integers(0, 2 * len(IDS))  # indices beyond IDS select generated ids
scopes = st.sampled_from(SCOPES)
payloads, ttls = st.none() | st.binary(max_size=3), st.sampled_from([math.inf, math.inf, 1, 10])
labels = st.sampled_from(["red", "green", 3])
rows = st.tuples(keys, ids, payloads, ttls, metadata_values, labels)
stores = st.tuples(st.just("store"), scopes, st.lists(rows, max_size=6), st.booleans())
deletes = st.tuples(st.just("delete"), scopes, st.lists(ids, max_size=3))
groups = st.lists(stores | stores | deletes, min_size=1, max_size=4)
limits, min_scores = st.sampled_from([None, 1, 2, 4, 7]), st.sampled_from([None, 0.9, 0.95])
scope_changes = {"min_score": min_scores, "max_entries": limits}
channel_changes = scope_changes | {
    "max_entries_per_scope": limits,
    "eviction": st.sampled_from([None, "fifo", "lru", "lru"]),
}


def encode_json(items):
    return [item and json.dumps(item) for item in items]


class EngineStateMachine(RuleBasedStateMachine):
    def __init__(self, case):
        super().__init__()
        self.case, self.now, self.store_count = case, 2e9, 0
        self.clock = mock.patch.object(time, "time", lambda: self.now)
        self.clock.start()
        self.directory = Path(tempfile.mkdtemp())
        self.open_database(self.directory / "data")
        self.is_cache = case.options["kind"] == "sparse"
        self.scopes = SCOPES if case.supports("scope") else [None]
        self.options = {"max_entries" if self.is_cache else "capacity": CAPACITY}
        case.create(self.db, **self.options)
        self.allows_duplicate_keys = self.engine.get_channel("c").state.memory.allows_duplicate_keys
        self.model, self.snapshot_model, self.ids = DictModel(self.options), None, list(IDS)
        self.request_ids, self.last_command = map(str, count()), None

    def open_database(self, path):
        self.path, self.engine = path, EmbeddedEngine(path)
        self.db = Database(self.engine)

    def teardown(self):
        self.db.close()
        self.clock.stop()
        shutil.rmtree(self.directory)

    @initialize(group=groups, is_lru=st.booleans())
    def fill_channel(self, group, is_lru):
        if self.is_cache and is_lru:
            self.configure_cache(None, {"eviction": "lru"})
        self.apply_writes(group)

    @rule(group=groups)
    def apply_writes(self, group):
        writes = [self.build_request(*spec) for spec in group]
        for spec, write, outcome in zip(group, writes, self.engine.write("c", writes), strict=True):
            if isinstance(write, messages.DeleteRequest):
                deleted_entries = [
                    self.model.entries.pop((write.scope, entry_id), None) for entry_id in write.ids
                ]
                assert outcome.deleted == len(deleted_entries) - deleted_entries.count(None)
                continue
            prediction = self.predict_store(write, spec[2], getattr(outcome, "ids", None))
            if isinstance(prediction, DictModel):
                assert isinstance(outcome, messages.WriteResponse), outcome
                self.model = prediction
                self.ids = [*IDS, *(outcome.ids or ()), *self.ids[len(IDS) :]]
            else:
                assert type(outcome) is prediction

    @rule(
        scope=scopes,
        rows=st.lists(rows, min_size=1, max_size=4),
        names=st.sets(st.sampled_from(["label", "payload", "metadata", "expires"])),
    )
    def update_entries(self, scope, rows, names):
        scope = scope if scope in self.scopes else None
        candidates = [*self.model.select(scope), "absent"]
        _, indices, payloads, ttls, metadata, labels = map(list, zip(*rows, strict=True))
        entry_ids = [candidates[index % len(candidates)] for index in indices]
        columns = {
            "label": labels,
            "payload": payloads,
            "metadata": metadata if self.is_cache else None,
            "expires": self.now + np.array(ttls) if self.case.supports("ttl") else None,
        }
        columns = {name: column if name in names else None for name, column in columns.items()}
        request = messages.UpdateRequest("c", entry_ids, columns["label"], columns["payload"])
        request.metadata, request.scope = columns["metadata"] and encode_json(metadata), scope
        request.ttl = None if columns["expires"] is None else np.array(ttls, float)
        found_ids = [entry_id for entry_id in dict.fromkeys(entry_ids) if entry_id != "absent"]
        assert self.execute_command(request).updated == len(found_ids)
        last_rows = {entry_id: row for row, entry_id in enumerate(entry_ids)}
        for entry_id in found_ids:
            row = last_rows[entry_id]
            fields = {name: items[row] for name, items in columns.items() if items is not None}
            self.model.use_entry((scope, entry_id), **fields)

    @rule(scope=scopes)
    def drop_scope(self, scope):
        scope = scope if scope in self.scopes else None
        deleted = self.execute_command(messages.DropScopeRequest("c", scope)).deleted
        assert deleted == self.model.remove_entries(lambda name, *_: name == scope)
        self.model.settings.pop(scope, None)

    @precondition(lambda self: self.is_cache)
    @rule(scope=scopes, where=filters, all_scopes=st.booleans(), should_delete=st.booleans())
    def apply_filter(self, scope, where, all_scopes, should_delete):
        def is_selected(entry_scope, _, entry):
            return (all_scopes or entry_scope == scope) and passes_filter(entry.metadata, where)

        channel, scope = self.db["c"], None if all_scopes else scope
        names = {name for name, entry in self.model.entries.items() if is_selected(*name, entry)}
        selection = {"scope": scope, "where": where, "all_scopes": all_scopes}
        assert channel.count(**selection) == len(names)
        assert {(entry.scope, entry.id) for entry in channel.scan(**selection)} == names
        result = channel.recall(KEYS[0], k=40, min_score=-1, scope=scope, where=where)
        hits = [
            pair for pair in zip(result.ids, result.metadata, strict=True) if pair[0] is not None
        ]
        assert {(scope, hit[0]) for hit in hits} == {name for name in names if name[0] == scope}
        for entry_id, metadata in hits:
            assert metadata == self.model.entries[scope, entry_id].metadata
            self.model.use_entry((scope, entry_id))
        if should_delete:
            request = messages.DeleteRequest("c", [], scope, json.dumps(where), all_scopes)
            assert self.execute_command(request).deleted == self.model.remove_entries(is_selected)

    @precondition(lambda self: self.is_cache)
    @rule(scope=scopes, changes=st.fixed_dictionaries({}, optional=channel_changes))
    def configure_cache(self, scope, changes):
        if scope is not None:
            changes = {name: changes[name] for name in changes.keys() & scope_changes}
        self.execute_command(messages.ConfigureRequest("c", changes, scope))
        self.model.configure(scope, changes)
        assert self.model.enforce_limits()
        self.case.create(self.db, exist_ok=True, **self.options)

    @rule(min_score=min_scores)
    def configure_min_score(self, min_score):
        self.configure_cache(None, {"min_score": min_score})

    @precondition(lambda self: self.model.entries)
    @rule(index=ids)
    def calibrate_on_entry(self, index):
        scope, entry_id = self.choose_newest_of_key(index)
        cues = KEYS[[self.model.entries[scope, entry_id].key] * 12]
        request = messages.CalibrateRequest("c", cues, None, [entry_id] * 12, 0.5, scope)
        changes = {"min_score": self.execute_command(request).min_score}
        assert changes["min_score"] == pytest.approx(1, abs=0.01)
        if self.engine.get_channel("c").state.memory.supports_scopes:
            self.model.settings[scope] = self.model.settings.get(scope, {}) | changes
        else:
            self.model.options |= changes
        self.model.use_entry((scope, entry_id))

    @precondition(lambda self: self.model.entries)
    @rule(index=ids, new_label=st.none() | labels)
    def drop_or_rename_label(self, index, new_label):
        entries = self.model.entries
        label = entries[self.choose_newest_of_key(index)].label
        if new_label is None:
            deleted = self.execute_command(messages.DropLabelRequest("c", label)).deleted
            assert deleted == self.model.remove_entries(lambda _, __, entry: entry.label == label)
        elif any(entry.label == new_label for entry in entries.values()):
            with pytest.raises(AlreadyExists):
                self.execute_command(messages.RenameLabelRequest("c", label, new_label))
        else:
            self.execute_command(messages.RenameLabelRequest("c", label, new_label))
            for name in [name for name, entry in entries.items() if entry.label == label]:
                self.model.change_entry(name, label=new_label)

    @precondition(lambda self: self.model.entries and self.model.is_lru)
    @rule(index=ids, by_id=st.booleans())
    def read_entry(self, index, by_id):
        channel, (scope, entry_id) = self.db["c"], self.choose_newest_of_key(index)
        if by_id:
            assert channel.get(entry_id, scope=scope).id == entry_id
        else:
            key = KEYS[self.model.entries[scope, entry_id].key]
            assert channel.recall(key, scope=scope).ids == entry_id
        self.model.use_entry((scope, entry_id))

    @rule(seconds=st.sampled_from([0.5, 1, 9]))
    def advance_clock(self, seconds):
        self.now += seconds
        self.purge_expired()

    @rule(crash=st.booleans())
    def reopen_database(self, crash):
        path = self.path
        if crash:
            path = Path(tempfile.mkdtemp(dir=self.directory), "data")
            self.engine.get_channel("c").run_exclusive(lambda: shutil.copytree(self.path, path))
        self.db.close()
        self.open_database(path)
        self.use_every_entry()

    @rule()
    def write_checkpoint(self):
        self.db["c"].checkpoint()

    @rule()
    def snapshot_or_restore(self):
        if self.snapshot_model is None:
            self.db["c"].snapshot(self.directory / "snapshot")
            self.snapshot_model = self.model.copy()
        else:
            self.db.restore("c", self.directory / "snapshot", replace=True)
            self.model, self.snapshot_model = self.snapshot_model, None
            self.purge_expired()
            self.use_every_entry()

    @invariant()
    def check_retry_changes_nothing(self):
        if self.last_command:
            request, response = self.last_command
            assert self.engine.execute(request) == response

    @invariant()
    def check_against_model(self):
        channel, model = self.db["c"], self.model
        assert channel.list_scopes() == model.count_by_scope()
        assert channel.count(all_scopes=True) == len(model.entries)
        for scope in self.scopes:
            expected, scanned = model.select(scope), list(channel.scan(scope=scope))
            assert channel.count(scope=scope) == len(scanned) == len(expected)
            assert {entry.id for entry in scanned} == expected.keys()
            for entry in scanned:
                self.check_entry(entry, expected[entry.id])
            actual_min_score = self.engine.get_channel("c").state.get_min_score(scope)
            if (min_score := model.get_setting(scope, "min_score", "min_score")) is None:
                assert actual_min_score not in (0.9, 0.95)
            else:
                assert actual_min_score == min_score
            if not model.is_lru:  # reading every entry would hide the order of use
                self.check_reads(scope, expected)

    def check_reads(self, scope, expected):
        channel = self.db["c"]
        for entry_id, entry in zip(self.ids, channel.get(self.ids, scope=scope), strict=True):
            assert (entry is None) == (entry_id not in expected)
            if entry:
                self.check_entry(entry, expected[entry_id])
        newest_ids = {entry.key: entry_id for entry_id, entry in expected.items()}
        result = channel.recall(KEYS, scope=scope)
        for key, entry_id in enumerate(result.ids):
            assert entry_id is None or entry_id in expected
            if key in newest_ids:
                assert entry_id == newest_ids[key]
                assert result.labels[key] == expected[entry_id].label

    def check_entry(self, entry, expected):
        np.testing.assert_allclose(entry.key, KEYS[expected.key], atol=0.005)
        assert not self.case.has_values or np.array_equal(entry.value, expected.value)
        assert (entry.label, entry.payload) == (expected.label, expected.payload)
        assert json.dumps(entry.metadata) == json.dumps(expected.metadata)  # true is not 1
        assert (entry.created_at, entry.expires_at or math.inf) == (
            expected.created,
            expected.expires,
        )

    def execute_command(self, request):
        """Execute `request`, and keep it to be retried after each of the next steps."""
        request.request_id = next(self.request_ids)
        self.last_command = request, self.engine.execute(request)
        return self.last_command[1]

    def choose_newest_of_key(self, index):
        newest = {(name[0], entry.key): name for name, entry in self.model.entries.items()}
        return list(newest.values())[index % len(newest)]

    def use_every_entry(self):
        """Define the order of use again, since it is not stored."""
        for scope, entry_id in self.model.entries:
            self.db["c"].get(entry_id, scope=scope)
            self.model.use_entry((scope, entry_id))

    def purge_expired(self):
        self.model.remove_entries(lambda _, __, entry: entry.expires <= self.now)

    def build_request(self, verb, scope, rows, has_ids=True):
        scope = scope if self.case.supports("scope") else None
        if verb == "delete":
            return messages.DeleteRequest(
                "c", [self.ids[row % len(self.ids)] for row in rows], scope
            )
        self.store_count += 1
        return messages.StoreRequest(
            "c",
            KEYS[[row[0] for row in rows]],
            self.case.build_store_targets(len(rows), self.store_count % 5).get("values"),
            labels=[row[5] for row in rows],
            payloads=[row[2] for row in rows],
            ids=[self.ids[row[1] % len(self.ids)] for row in rows] if has_ids else None,
            ttl=np.array([row[3] for row in rows], float) if self.case.supports("ttl") else None,
            scope=scope,
            metadata=encode_json(row[4] for row in rows) if self.is_cache else None,
        )

    def predict_store(self, request, rows, generated_ids):
        """Return the model after this store, or the type of the expected error."""
        model, written_names = self.model.copy(), set()
        for row, (key, _, payload, _, metadata, label) in enumerate(rows):
            matching_ids = [
                entry_id
                for entry_id, entry in model.select(request.scope).items()
                if entry.key == key
            ]
            if request.ids:
                entry_id = request.ids[row]
                if matching_ids and matching_ids != [entry_id] and not self.allows_duplicate_keys:
                    return AlreadyExists
            elif matching_ids:
                entry_id = matching_ids[-1]
                assert generated_ids is None or generated_ids[row] == entry_id
            else:
                entry_id = generated_ids[row] if generated_ids else object()
                assert (request.scope, entry_id) not in model.entries
            model.entries.pop(name := (request.scope, entry_id), None)
            value = request.values[row] if self.case.has_values else None
            expires = math.inf if request.ttl is None else self.now + request.ttl[row]
            metadata = metadata if self.is_cache else None
            model.entries[name] = ExpectedEntry(
                key, value, label, payload, metadata, expires, self.now
            )
            written_names.add(name)
        return model if model.enforce_limits(written_names) else CapacityExceeded


@pytest.mark.parametrize("name", select_cases("store"))
def test_engine_matches_dict_model(name):
    case = select_cases("store")[name]
    example_count = 25 if case.options["kind"] == "sparse" else 6
    run_state_machine_as_test(
        lambda: EngineStateMachine(case),
        settings=settings(max_examples=example_count, stateful_step_count=25),
    )
