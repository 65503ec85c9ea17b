"""After a removal and the next checkpoint, no file reveals the removed entry."""

import json
import shutil
import time
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import amserve
from amserve.api import messages
from amserve.engine.edit import hash_keys
from amserve.engine.embedded import EmbeddedEngine
from amserve.engine.idempotency import _hash_request
from amserve.engine.options import resolve_options
from amserve.engine.quota import MemoryQuota
from amserve.engine.record import LogRecord, decode_record, encode_record
from amserve.engine.serialization import deserialize_state, serialize_state
from amserve.engine.state import ChannelState
from tests.support.kinds import CASES, KEY_DIM, VALUE_DIM, select_cases
from tests.support.reference_model import build_create_request
from tests.support.vectors import generate_unit_rows

REMOVALS = [
    *((name, removal) for name in select_cases("store") for removal in ("delete", "overwrite")),
    *((name, "expiry") for name in select_cases("ttl")),
    *((name, "replacement") for name in ("sparse", "elm-labels")),
    ("sparse", "eviction"),
]


def build_store_request(case, seed, row_count=1, **fields):
    keys = generate_unit_rows(row_count, KEY_DIM, seed) * np.float32(3)
    fields = case.build_store_targets(row_count, seed) | fields
    return messages.StoreRequest("c", keys, request_id=f"store {seed}", **fields)


def find_sentinels(directory, sentinels):
    contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    return {name for name, data in sentinels.items() if any(data in file for file in contents)}


@pytest.mark.parametrize("name, removal", REMOVALS)
def test_removed_entry_is_in_no_file(name, removal, tmp_path, monkeypatch):
    case = CASES[name]
    if removal == "eviction":
        case = case._replace(options=case.options | {"max_entries": 6})
    scope = "secret scope" if case.supports("scope") and removal != "overwrite" else None
    ttl = np.array([1000.0]) if removal == "expiry" else None
    store = build_store_request(
        case,
        7,
        ids=["secret id"],
        labels=["secret label"],
        payloads=[b"secret payload"],
        scope=scope,
    )
    store.ttl = ttl
    delete = messages.DeleteRequest("c", ["secret id"], scope, request_id="delete")
    sentinels = {
        "key": store.keys[0, 8:12].tobytes(),
        "digest": hash_keys(store.keys)[0].to_bytes(8, "little"),
        "label": b"secret label",
        "payload": b"secret payload",
        "fingerprint": str(_hash_request(store)).encode(),
    }
    if removal != "overwrite":
        sentinels["id"] = b"secret id"
    if scope:
        sentinels["scope"] = scope.encode()
    if case.has_values:
        sentinels["value"] = store.values[0, : VALUE_DIM // 2].tobytes()

    with closing(EmbeddedEngine(tmp_path / "data")) as engine:
        engine.execute(build_create_request("c", case))
        engine.snapshot("c", tmp_path / "empty")
        engine.execute(store)
        engine.execute(build_store_request(case, 1, 5))
        if case.supports("train"):
            keys = generate_unit_rows(20, KEY_DIM, 2)
            engine.execute(messages.TrainRequest("c", keys, **case.build_train_targets(keys)))
        engine.execute(messages.CheckpointRequest("c"))
        assert find_sentinels(tmp_path, sentinels) == set(sentinels)

        match removal:
            case "delete":
                assert engine.execute(delete).deleted == 1
                sentinels["delete fingerprint"] = str(_hash_request(delete)).encode()
            case "overwrite":
                engine.execute(build_store_request(case, 3, ids=["secret id"]))
            case "eviction":
                engine.execute(build_store_request(case, 3))
            case "replacement":
                engine.restore(messages.RestoreRequest("c", replace=True), tmp_path / "empty")
            case "expiry":
                get_time = time.time
                monkeypatch.setattr(time, "time", lambda: get_time() + 2000)
        engine.execute(messages.CheckpointRequest("c"))
        engine.snapshot("c", tmp_path / "snapshot")
        assert find_sentinels(tmp_path, sentinels) == set()


@pytest.mark.parametrize("removal", ["update", "filter", "scope", "limit"])
def test_removed_metadata_is_in_no_file(removal, tmp_path):
    case, scope = CASES["sparse"], "secret scope"
    metadata, where = '{"secret field":"secret value","n":123456789}', '{"n":123456789}'
    requests = [
        messages.ConfigureRequest("c", {"min_score": 0.5}, scope),
        build_store_request(case, 1, ids=["a"], metadata=[metadata], scope=scope),
        build_store_request(case, 2, ids=["b"], metadata=['{"kept":1}'], scope=scope),
    ]
    requests.append(
        {
            "update": messages.UpdateRequest("c", ["a"], metadata=[None], scope=scope),
            "filter": messages.DeleteRequest("c", [], scope, where),
            "scope": messages.DropScopeRequest("c", scope),
            "limit": messages.ConfigureRequest("c", {"max_entries": 1}, scope),
        }[removal]
    )
    sentinels = {"field": b"secret field", "value": b"secret value", "number": b"123456789"}
    for index in (0, 1):
        sentinels[f"fingerprint {index}"] = str(_hash_request(requests[index])).encode()
    if removal == "scope":
        sentinels["scope"] = scope.encode()
    with closing(EmbeddedEngine(tmp_path)) as engine:
        engine.execute(build_create_request("c", case))
        for index, request in enumerate(requests):
            engine.execute(replace(request, request_id=str(index)))
            engine.execute(messages.CheckpointRequest("c"))
            if index == 2:
                assert find_sentinels(tmp_path, sentinels) == set(sentinels)
        sentinels["removal fingerprint"] = str(_hash_request(requests[-1])).encode()
        assert find_sentinels(tmp_path, sentinels) == set()


def test_retries_with_redacted_receipts_are_not_applied(tmp_path):
    case = CASES["sparse"]
    store = build_store_request(case, 1, 2, ids=["secret id", "kept"])
    # A store without ids returns the id of the entry that has its key.
    repeated_store = replace(store, ids=None, request_id="repeated")
    delete = messages.DeleteRequest("c", ["secret id"], request_id="delete")
    later_store = build_store_request(case, 2)
    requests = [store, repeated_store, delete, later_store]
    with closing(EmbeddedEngine(tmp_path)) as engine:
        engine.execute(build_create_request("c", case))
        positions = [engine.execute(request).position for request in requests]
        assert engine.execute(repeated_store).ids == ["secret id", "kept"]
    assert find_sentinels(tmp_path, {"removed": b"secret id", "kept": b"kept"}) == {"kept"}
    with closing(EmbeddedEngine(tmp_path)) as engine:
        responses = [engine.execute(request) for request in requests]
        assert [response.position for response in responses] == positions
        assert responses[1].ids[1] == "kept" and responses[2].deleted == 1
        assert engine.execute(messages.GetRequest("c", responses[1].ids)).ids == ["kept"]
        assert engine.execute(messages.CountRequest("c")).count == 2
        for other_write in (
            replace(delete, request_id="repeated"),
            replace(later_store, ids=["other"]),
        ):
            with pytest.raises(amserve.InvalidArgument, match="used by another write"):
                engine.execute(other_write)


def test_unused_label_does_not_count_towards_max_labels(db):
    channel, keys = db.create("c", kind="elm", key_dim=8, max_labels=3), np.eye(8)
    channel.train(keys[:1], labels=["trained"])
    channel.store(keys[1:4], ids=[1, 2, 3], labels=["trained", "shared", "shared"])
    channel.delete([1, 2])
    for index in range(4):
        channel.store(keys[4], ids="a", labels=f"overwritten {index}")
    with pytest.raises(amserve.CapacityExceeded, match="max_labels=3"):
        channel.store(keys[5], labels="one too many")
    channel.delete("a")
    assert channel.info()["labels"] == 2
    channel.train(keys[5:6], labels=["new"])
    labels = channel.recall(keys[[0, 3, 5]], min_score=-1).labels
    assert list(labels) == ["trained", "shared", "new"]


def create_elm_state():
    return ChannelState(*resolve_options("elm", None, {"key_dim": 8, "width": 16}))


def apply_writes(state, writes, is_format_1=False):
    archive = encode_record(LogRecord(writes, 0.0, False, 0))
    if is_format_1:
        document = json.loads(archive.document)
        del document["reuse_label_codes"]
        archive = archive._replace(document=json.dumps(document).encode())
    state.commit(state.stage(decode_record(archive, "c"), True), state.position + 1)


def build_label_write(verb, index, label):
    key = np.eye(8, dtype=np.float32)[index : index + 1]
    if verb == "store":
        return messages.StoreRequest("c", key, labels=[label], ids=[index])
    if verb == "delete":
        return messages.DeleteRequest("c", [index])
    return messages.TrainRequest("c", key, None, [label], np.float32([verb == "train"]))


label_writes = st.tuples(
    st.sampled_from(["store", "store", "delete", "train", "train with weight 0"]),
    st.integers(0, 2),
    st.integers(0, 5),
)


@given(st.lists(label_writes, max_size=8), st.lists(label_writes, min_size=5, max_size=15))
def test_label_codes_do_not_depend_on_checkpoints(format_1_writes, writes):
    state, entry_labels, trained_labels = create_elm_state(), {}, set()
    for position, (verb, index, label) in enumerate(format_1_writes + writes):
        reloaded_state = deserialize_state(serialize_state(state, True)(), MemoryQuota(1 << 30))
        is_format_1 = position < len(format_1_writes)
        for target in (state, reloaded_state):
            apply_writes(target, [build_label_write(verb, index, label)], is_format_1)
        if verb == "store":
            entry_labels[index] = label
        elif verb == "delete":
            entry_labels.pop(index, None)
        elif verb == "train":
            trained_labels.add(label)
        labels = state.label_encoder.export_labels()
        assert set(labels) - {None} == trained_labels | set(entry_labels.values())
        assert is_format_1 or labels == reloaded_state.label_encoder.export_labels()


def test_format_1_records_keep_their_label_codes():
    state = create_elm_state()
    for write in (("store", 0, "a"), ("delete", 0, ""), ("store", 1, "b"), ("store", 2, "a")):
        apply_writes(state, [build_label_write(*write)], is_format_1=True)
    assert state.label_encoder.export_labels() == ["a", "b"]


def test_recovery_reuses_the_same_label_codes(tmp_path):
    keys = np.eye(8)
    with amserve.open(tmp_path / "data") as db:
        channel = db.create("c", kind="elm", key_dim=8, max_labels=2)
        for index in range(6):
            channel.store(keys[index], ids=index % 2, labels=f"label {index}")
            if index == 2:
                channel.checkpoint()
        shutil.copytree(tmp_path / "data", tmp_path / "crashed")
    with amserve.open(tmp_path / "crashed") as db:
        db["c"].store(keys[6], ids=0, labels="label 6")
        assert list(db["c"].recall(keys[5:7]).labels) == ["label 5", "label 6"]
