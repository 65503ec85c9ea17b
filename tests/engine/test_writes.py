"""Group commit, the write queue, retries and interrupted writes."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

import numpy as np
import pytest
from msgspec.structs import replace

import amserve
from amserve import DeadlineExceeded, InvalidArgument, OutcomeUnknown, Unavailable
from amserve.api import messages
from amserve.engine import idempotency
from amserve.engine.embedded import EmbeddedEngine
from amserve.engine.observer import Observer
from amserve.engine.state import ChannelState
from amserve.engine.write_queue import WriteSubmission
from tests.support.kinds import CASES, KEY_DIM
from tests.support.reference_model import (
    ChannelView,
    ReferenceModel,
    build_create_request,
    generate_write,
)
from tests.support.vectors import generate_unit_rows

TOTAL = CASES["total"]


@pytest.fixture
def engine(tmp_path):
    with closing(EmbeddedEngine(tmp_path / "data")) as engine:
        engine.execute(build_create_request("c", TOTAL))
        yield engine


def build_train_request(request_id="", seed=0, **kwargs):
    keys = generate_unit_rows(1, KEY_DIM, seed)
    return messages.TrainRequest(
        "c", keys, **TOTAL.build_train_targets(keys), request_id=request_id, **kwargs
    )


def patch_clocks(monkeypatch, get_monotonic_time):
    offset = time.time() - time.monotonic()
    monkeypatch.setattr(time, "monotonic", get_monotonic_time)
    monkeypatch.setattr(time, "time", lambda: get_monotonic_time() + offset)


def get_position(engine):
    return engine.execute(messages.InfoRequest("c")).info["position"]


@pytest.mark.parametrize("name", CASES)
def test_grouped_writes_and_snapshots_match_single_writes(name, tmp_path):
    rng, model, engine = np.random.default_rng(0), ReferenceModel(), EmbeddedEngine()
    model.send_request(engine, build_create_request(name, CASES[name]))
    for _ in range(8):
        writes = [generate_write(rng, name, CASES[name]) for _ in range(5)]
        responses = engine.write(name, writes)
        model.acknowledged += zip(responses, writes, [None] * len(writes), strict=True)
        expected = model.get_expected_view(name)
        ChannelView.capture(engine, name).assert_same(expected)
        engine.snapshot(name, tmp_path / "snapshot")
        engine.restore(messages.RestoreRequest("copy", replace=True), tmp_path / "snapshot")
        ChannelView.capture(engine, "copy")._replace(position=expected.position).assert_same(
            expected
        )


def test_queued_writes_share_one_sync(tmp_path):
    group_sizes, all_queued = [], threading.Event()

    class BlockingObserver(Observer):
        def on_log_sync(self, seconds, write_count):
            group_sizes.append(write_count)
            all_queued.wait(30)

    with (
        closing(EmbeddedEngine(tmp_path, observer=BlockingObserver())) as engine,
        ThreadPoolExecutor(9) as pool,
    ):
        engine.execute(build_create_request("c", TOTAL))
        futures = [pool.submit(engine.execute, build_train_request())]
        while not group_sizes:
            time.sleep(0.001)
        futures += [
            pool.submit(engine.execute, build_train_request(seed=seed)) for seed in range(8)
        ]
        while len(engine.write_queue._pending.get("c", ())) < 8:
            time.sleep(0.001)
        assert not any(future.done() for future in futures) and get_position(engine) == 1
        all_queued.set()
        assert sorted(future.result().position for future in futures) == list(range(2, 11))
    assert group_sizes == [1, 8]


def test_submissions_complete_in_order_and_skip_cancelled_writes(engine):
    flushes, outcomes, cancellation = [], [], DeadlineExceeded("cancelled")
    for prepare in (build_train_request, lambda: cancellation, build_train_request):
        submission = WriteSubmission(prepare, outcomes.append, lambda *call: flushes.append(call))
        engine.write_queue.submit("c", [submission])
    ((flush, name),) = flushes
    assert not outcomes
    flush(name)
    assert (outcomes[0].position, outcomes[1], outcomes[2].position) == (2, cancellation, 3)
    assert get_position(engine) == 3


def test_blocking_write_queues_behind_submission(engine):
    scheduled, outcomes = SimpleQueue(), []
    submission = WriteSubmission(
        build_train_request, outcomes.append, lambda *call: scheduled.put(call)
    )
    engine.write_queue.submit("c", [submission])
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(engine.execute, build_train_request())
        while len(engine.write_queue._pending["c"]) < 2:
            time.sleep(0.001)
        flush, name = scheduled.get()
        flush(name)
    assert (outcomes[0].position, future.result().position) == (2, 3)


def test_staging_error_fails_only_its_own_write(engine, monkeypatch):
    stage = ChannelState.stage

    def stage_or_fail(state, record, *arguments):
        if any(write.request_id == "bad" for write in record.writes):
            raise MemoryError
        return stage(state, record, *arguments)

    monkeypatch.setattr(ChannelState, "stage", stage_or_fail)
    outcomes = engine.write(
        "c", [build_train_request("a"), build_train_request("bad"), build_train_request("b")]
    )
    assert list(map(type, outcomes)) == [
        messages.WriteResponse,
        MemoryError,
        messages.WriteResponse,
    ]


def test_failed_commit_closes_channel_until_recovery(engine, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ChannelState, "commit", lambda *_: amserve.wht([1, 2, 3]))
        engine.write("c", [build_train_request("a"), build_train_request("b")])
    with pytest.raises(Unavailable, match="open the database again"):
        get_position(engine)
    engine.close()
    with closing(EmbeddedEngine(tmp_path / "data")) as reopened:
        assert get_position(reopened) == 3


def test_retry_is_deduplicated_after_recovery_and_checkpoint(engine, tmp_path):
    store = messages.StoreRequest(
        "c", generate_unit_rows(2, KEY_DIM), **TOTAL.build_store_targets(2), request_id="store"
    )
    first, retried = engine.write("c", [store, store])
    errors = engine.execute(build_train_request("train", errors=True)).errors
    delete = messages.DeleteRequest("c", first.ids, request_id="delete")
    assert (retried.ids, retried.position, engine.execute(delete).deleted) == (first.ids, 2, 2)
    shutil.copytree(tmp_path / "data", tmp_path / "crashed")
    engine.close()
    for directory in ("crashed", "data"):
        with closing(EmbeddedEngine(tmp_path / directory)) as reopened:
            assert reopened.execute(store).ids == first.ids
            assert reopened.execute(build_train_request("train", errors=True)).errors == errors
            assert (reopened.execute(delete).deleted, get_position(reopened)) == (2, 4)
            with pytest.raises(InvalidArgument, match="used by another write"):
                reopened.execute(build_train_request("train", seed=1))


@pytest.mark.parametrize("limits", [{"MAX_RECEIPTS": 2}, {"MIN_RECEIPTS": 2}])
def test_retry_with_evicted_receipt_is_not_applied(engine, monkeypatch, limits):
    now = time.monotonic() + 10
    patch_clocks(monkeypatch, lambda: now)
    for name, value in limits.items():
        monkeypatch.setattr(idempotency, name, value)
    engine.execute(build_train_request("first"))
    now += 200
    engine.write("c", [build_train_request("second"), build_train_request("third")])
    with pytest.raises(OutcomeUnknown):
        engine.execute(build_train_request("first", retry_age=200))
    assert engine.execute(build_train_request("never arrived", retry_age=5)).position == 5


def test_retry_age_counts_from_arrival(engine, monkeypatch):
    now = time.monotonic() + 10
    patch_clocks(monkeypatch, lambda: now)
    monkeypatch.setattr(idempotency, "MAX_RECEIPTS", 1)
    engine.execute(build_train_request("first"))
    commit = ChannelState.commit

    def commit_slowly(*arguments):
        nonlocal now
        now += 60
        commit(*arguments)

    monkeypatch.setattr(ChannelState, "commit", commit_slowly)
    earlier = messages.DeleteRequest("c", [0], request_id="earlier")
    assert (
        type(engine.write("c", [earlier, build_train_request("first", retry_age=0.1)])[1])
        is OutcomeUnknown
    )


def test_retry_is_not_applied_to_recreated_channel(engine, tmp_path):
    drop = messages.DropRequest("c", request_id="drop")
    engine.execute(drop)
    engine.execute(build_create_request("c", TOTAL))
    engine.execute(drop)
    engine.close()
    with closing(EmbeddedEngine(tmp_path / "data")) as reopened:
        for retry in (replace(drop, retry_age=60), build_train_request("train", retry_age=60)):
            with pytest.raises(OutcomeUnknown, match="created after"):
                reopened.execute(retry)
        assert get_position(reopened) == 1


@pytest.mark.parametrize("durable", [False, True])
def test_sigint_is_deferred_until_write_completes(tmp_path, monkeypatch, durable):
    commit = ChannelState.commit

    def commit_with_sigint(*arguments):
        signal.raise_signal(signal.SIGINT)
        commit(*arguments)

    with closing(EmbeddedEngine(tmp_path if durable else None)) as engine:
        engine.execute(build_create_request("c", TOTAL))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ChannelState, "commit", commit_with_sigint)
            engine.execute(build_train_request())
        assert engine.execute(build_train_request()).position == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_second_sigint_interrupts_write(engine, monkeypatch):
    def raise_sigint_forever(*_, **__):
        while True:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ChannelState, "stage", raise_sigint_forever)
        engine.execute(build_train_request())
    assert engine.execute(build_train_request()).position == 2


def test_sigint_at_random_times_leaves_channel_usable():
    channel = TOTAL.create(amserve.open())
    keys, rng = generate_unit_rows(1, KEY_DIM), np.random.default_rng(0)
    targets = TOTAL.build_train_targets(keys)
    for _ in range(60):
        timer = threading.Timer(rng.uniform(0, 0.001), os.kill, [os.getpid(), signal.SIGINT])
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                channel.recall(keys)
                channel.train(keys, **targets)
        channel.train(keys, **targets)


@pytest.mark.parametrize("names", [["a"], ["a", "a"], ["a", ""], ["a", "b", "c"]])
def test_invalid_key_names_are_rejected(names):
    with pytest.raises(InvalidArgument, match=r"key_names must be key_dim \(2\) different names"):
        amserve.open().create("c", "total", key_dim=2, key_names=names)
