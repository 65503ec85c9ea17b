"""Applying a log that contains racing, renumbered or missing messages."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
import pytest

from amserve.api import messages
from amserve.cluster import applier
from amserve.cluster.jetstream import StreamMessage
from amserve.cluster.message import MessageHeader
from amserve.engine import reads, serialization
from amserve.engine.observer import Observer
from amserve.engine.options import resolve_options
from amserve.engine.quota import MemoryQuota
from amserve.engine.record import LogRecord, encode_record
from amserve.engine.registry import ChannelRegistry
from amserve.engine.state import ChannelState
from amserve.storage.archive import encode_archive
from tests.support.vectors import generate_unit_rows


@pytest.fixture
def registry():
    return ChannelRegistry(MemoryQuota(2**30), Observer(), lambda _: None)


@pytest.fixture
def log_applier(registry, monkeypatch):
    """An applier that has applied the channel's creation, as message 10."""
    empty_state = ChannelState(*resolve_options("sparse", None, {"key_dim": 4}))
    archive = serialization.serialize_state(empty_state, True)()
    monkeypatch.setattr(applier, "download_state", lambda *_: nullcontext(archive))
    compactor = SimpleNamespace(
        get_latest_checkpoint=lambda _: None, commit_checkpoint=lambda _: None
    )
    log_applier = applier.LogApplier(None, compactor, registry)
    apply_message(log_applier, 10, MessageHeader("state", "c", 0, "blob"))
    return log_applier


def apply_message(log_applier, sequence, header, body=()):
    data = b"".join([msgspec.json.encode(header), b"\n", *body])
    log_applier.apply_message(header, StreamMessage(sequence, data))


def apply_store(log_applier, sequence, after):
    write = messages.StoreRequest("c", generate_unit_rows(1, 4, sequence), ids=[sequence])
    body = encode_archive(encode_record(LogRecord([write], time.time(), False, 0)))
    apply_message(log_applier, sequence, MessageHeader("record", "c", after), body)


def test_later_of_two_racing_messages_is_ignored(registry, log_applier):
    for sequence, after in ((12, 10), (13, 10), (15, 12), (16, 13), (17, 16), (19, 17)):
        apply_store(log_applier, sequence, after)
    assert sorted(
        reads.scan_entries(registry.channels["c"].state, messages.ScanRequest("c")).ids
    ) == [
        12,
        17,
        19,
    ]


@pytest.mark.parametrize("after", [9, 11], ids=["renumbered", "missing"])
def test_inconsistent_log_marks_channel_damaged(registry, log_applier, after):
    apply_store(log_applier, 13, after)
    assert "c" in registry.damaged
    assert "c" not in registry.channels
