"""A blocked or busy channel, stream or client delays no other, and abandoned calls are cancelled.

The server runs in this process, so that a test can block a memory with an event.
"""

import asyncio
import gc
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, aclosing
from types import SimpleNamespace

import numpy as np
import pytest

import amserve
import amserve.aio
from amserve import InvalidArgument, Unavailable
from amserve.api.messages import RecallRequest
from amserve.memories.sparse.memory import Sparse
from amserve.server import sliced_recall
from amserve.server.config import ServerConfig
from amserve.server.dispatch import Dispatcher
from amserve.server.run import run_server
from tests.support.vectors import generate_unit_rows
from tests.support.waiting import wait_until

# A batch of 160 cues of this length is too large for the client to merge with another.
BUSY_DIM, QUIET_DIM = 32, 33
SLICE_CUES, TIMEOUT_SECONDS = 16, 60
KEYS, QUIET_KEYS = generate_unit_rows(160, BUSY_DIM), generate_unit_rows(160, QUIET_DIM)
IDS = list(range(160))


@pytest.fixture
def local(monkeypatch):
    """A server with the channels "busy" and "quiet". Every large recall has 16-cue slices."""
    monkeypatch.setattr(sliced_recall, "_SLICE_MILLISECONDS", 1e-9)
    monkeypatch.setattr(Sparse, "max_inline_rows", 1)
    local, initialize = SimpleNamespace(release=threading.Event()), Dispatcher.__init__

    def record_dispatcher(self, *arguments):
        initialize(self, *arguments)
        local.admission, local.engine = self.admission, self.engine

    monkeypatch.setattr(Dispatcher, "__init__", record_dispatcher)
    loop, server_stack = asyncio.new_event_loop(), AsyncExitStack()
    server = run_server(ServerConfig(listen="127.0.0.1:0", metrics=None))
    local.address = loop.run_until_complete(server_stack.enter_async_context(server))["address"]
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    with ExitStack() as stack:
        stack.callback(loop.close)
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        stack.callback(
            lambda: asyncio.run_coroutine_threadsafe(server_stack.aclose(), loop).result()
        )
        local.pool = stack.enter_context(ThreadPoolExecutor(64))
        local.connect = lambda: stack.enter_context(
            amserve.connect(local.address, timeout=TIMEOUT_SECONDS)
        )
        db = local.connect()
        local.busy = db.create("busy", "sparse", key_dim=BUSY_DIM)
        local.quiet = db.create("quiet", "sparse", key_dim=QUIET_DIM)
        local.busy.store(KEYS, ids=IDS)
        local.quiet.store(QUIET_KEYS, ids=IDS)
        yield local
        local.release.set()


def block_method(local, monkeypatch, name, skipped_count=0):
    """Make `Sparse.<name>` wait for `local.release` in channels of BUSY_DIM. Return its calls."""
    method, calls = getattr(Sparse, name), []

    def wait_and_call(self, *arguments):
        if self._options.key_dim == BUSY_DIM:
            calls.append(arguments)
            if len(calls) > skipped_count:
                local.release.wait()
        return method(self, *arguments)

    monkeypatch.setattr(Sparse, name, wait_and_call)
    return calls


def check_quiet_channel(local):
    for cue_count in (1, 2, 160):
        result = local.quiet.recall(QUIET_KEYS[:cue_count], effort=2)
        assert list(result.ids) == IDS[:cue_count]
    assert len(local.quiet.get(IDS * 2)) == 320
    assert local.quiet.store(QUIET_KEYS[0], ids=0) == 0
    assert list(local.quiet.store(QUIET_KEYS, ids=IDS)) == IDS
    local.quiet.checkpoint()


def wait_for_pending(local, count):
    wait_until(lambda: local.admission.request_count == count)


@pytest.mark.parametrize("cue_count", [1, 160])
def test_blocked_recalls_do_not_delay_another_channel(local, monkeypatch, cue_count):
    block_method(local, monkeypatch, "recall")
    channels = [local.connect()["busy"] for _ in range(20)]
    futures = [local.pool.submit(c.recall, KEYS[:cue_count], effort=2) for c in channels]
    wait_for_pending(local, 20)
    check_quiet_channel(local)
    local.release.set()
    assert all(list(future.result().ids) == IDS[:cue_count] for future in futures)


def test_reads_behind_a_commit_do_not_delay_another_channel(local):
    busy, channels = local.engine.get_channel("busy"), [local.connect()["busy"] for _ in range(8)]
    with busy.long_read_lock, busy._read_lock:
        futures = []
        for channel in channels:
            futures += [local.pool.submit(channel.recall, KEYS[:n], k=n) for n in (1, 100)]
            futures += [local.pool.submit(channel.get, IDS * n) for n in (1, 2)]
        wait_for_pending(local, len(futures))
        check_quiet_channel(local)
    assert all(future.exception() is None for future in futures)


@pytest.mark.parametrize("row_count", [1, 160])
def test_blocked_writes_to_many_channels_do_not_delay_another(local, monkeypatch, row_count):
    db = local.connect()
    channels = [db.create(f"c{index}", "sparse", key_dim=BUSY_DIM) for index in range(40)]
    calls = block_method(local, monkeypatch, "stage_entries")
    futures = [
        local.pool.submit(channel.store, KEYS[:row_count], ids=IDS[:row_count])
        for channel in channels
    ]
    wait_until(lambda: len(calls) == 40)
    check_quiet_channel(local)
    db.create("new", "sparse", key_dim=QUIET_DIM)
    local.release.set()
    assert [list(future.result()) for future in futures] == [IDS[:row_count]] * 40


def test_sliced_recall_sees_one_state_and_short_reads_pass_the_waiting_write(local, monkeypatch):
    calls = block_method(local, monkeypatch, "recall", skipped_count=2)
    recall = local.pool.submit(local.busy.recall, KEYS)
    wait_until(lambda: len(calls) == 3)
    delete = local.pool.submit(local.busy.delete, IDS)
    wait_until(lambda: local.engine.get_channel("busy").long_read_lock.has_writer)
    assert local.busy.count() == 160
    local.release.set()
    assert list(recall.result().ids) == IDS
    assert [len(cues) for cues, _ in calls] == [SLICE_CUES] * 10
    assert delete.result() == 160


def test_large_recall_waits_for_a_replica_without_delaying_another_channel(local, monkeypatch):
    def is_current(request):
        return request.channel != "busy" or local.release.is_set()

    def run_read(request, read):
        if not is_current(request):
            local.release.wait()
        return read(request)

    monkeypatch.setattr(local.engine.log, "is_current", is_current)
    monkeypatch.setattr(local.engine.log, "run_read", run_read)
    calls = block_method(local, monkeypatch, "recall")
    futures = [local.pool.submit(local.busy.recall, KEYS) for _ in range(20)]
    wait_for_pending(local, 20)
    check_quiet_channel(local)
    local.release.set()
    assert all(list(future.result().ids) == IDS for future in futures)
    assert {len(cues) for cues, _ in calls} == {SLICE_CUES}


@pytest.mark.parametrize("k", [1, 64, 100])  # 64 fills a whole number of response parts
def test_sliced_response_equals_the_embedded_one(local, k):
    result = local.busy.recall(KEYS, k=k, min_score=-1)
    expected = local.engine.execute(RecallRequest("busy", KEYS, k, -1))
    assert np.ravel(result.ids).tolist() == expected.ids
    np.testing.assert_array_equal(np.ravel(result.scores), expected.scores)


def test_get_behind_a_waiting_commit_does_not_block_the_event_loop(local, monkeypatch):
    monkeypatch.setattr(Sparse, "max_inline_rows", 1000)
    with local.engine.get_channel("busy").long_read_lock:
        get = local.pool.submit(local.connect()["busy"].get, IDS * 2)
        wait_for_pending(local, 1)
        check_quiet_channel(local)
    assert len(get.result()) == 320


def test_recall_overtakes_another_clients_stream(local, monkeypatch):
    calls = block_method(local, monkeypatch, "recall")
    stream = local.pool.submit(list, local.connect()["busy"].recall_stream([KEYS] * 32))
    wait_for_pending(local, 32)
    other = local.pool.submit(local.busy.recall, KEYS[:2], k=2)
    wait_for_pending(local, 33)
    local.release.set()
    assert len(other.result().ids) == 2
    assert len(stream.result()) == 32
    assert [query.k for _, query in calls].index(2) < len(calls) // 2


def test_error_in_a_late_slice_names_the_row_of_the_request(local):
    cues = KEYS.copy()
    cues[150] = 0
    with pytest.raises(InvalidArgument) as raised:
        local.busy.recall(cues)
    assert (raised.value.argument, raised.value.row) == ("cues", 150)
    assert local.busy.delete(0) == 1


@pytest.mark.parametrize("ending", ["close", "collect", "async", "kill"])
def test_abandoned_stream_is_cancelled(local, monkeypatch, ending):
    calls = block_method(local, monkeypatch, "recall", skipped_count=1)
    submitted = []
    submit_call = Dispatcher.submit_call
    monkeypatch.setattr(
        Dispatcher, "submit_call", lambda *a: (submit_call(*a), submitted.append(a[1]))[0]
    )

    def generate_cues():
        yield KEYS[:2]
        wait_until(lambda: calls)
        yield from itertools.repeat(KEYS)

    async def read_first_result():
        async def generate_async():
            yield KEYS[:2]
            await asyncio.to_thread(wait_until, lambda: calls)
            while True:
                yield KEYS

        async with await amserve.aio.connect(local.address) as db:
            async with aclosing(db["busy"].recall_stream(generate_async())) as stream:
                await anext(stream)
                await asyncio.to_thread(wait_for_pending, local, 31)
            await asyncio.to_thread(wait_for_cancellation)

    def wait_for_cancellation():
        wait_until(lambda: all(call.cancelled for call in submitted))

    if ending == "async":
        asyncio.run(read_first_result())
    elif ending == "kill":
        program = (
            f"import amserve, numpy; db = amserve.connect({local.address!r}); "
            f"list(db['busy'].recall_stream(numpy.ones((32, 160, {BUSY_DIM}))))"
        )
        with subprocess.Popen([sys.executable, "-c", program]) as process:
            try:
                wait_for_pending(local, 32)
            finally:
                process.kill()
    else:
        stream = local.busy.recall_stream(generate_cues())
        next(stream)
        wait_for_pending(local, 31)
        if ending == "close":
            stream.close()
        else:
            del stream
            gc.collect()
    wait_for_cancellation()
    started_count = len(calls)
    local.release.set()
    wait_for_pending(local, 0)
    assert local.admission.reserved_bytes == 0
    assert len(calls) < started_count + 32  # completing them would take over 300 slices


@pytest.mark.parametrize("should_close", [True, False])
def test_server_holds_no_unread_response(local, should_close):
    channel = local.connect().create("wide", "sparse", key_dim=QUIET_DIM, value_dim=4096)
    channel.store(QUIET_KEYS, np.ones((160, 4096)))
    stream = channel.recall_stream([QUIET_KEYS] * 32)  # 84 MB of responses
    next(stream)
    if should_close:
        stream.close()
    else:
        wait_until(
            lambda: not channel._backend._pool.get_stream(local.address).multiplexer._incomplete
        )
    wait_for_pending(local, 0)
    assert local.admission.reserved_bytes == 0
    assert sum(1 for _ in stream) == (0 if should_close else 31)
    assert channel.count() == 160


def test_closed_train_stream_leaves_nothing_pending(local):
    channel = local.connect().create("model", "elm", key_dim=BUSY_DIM, value_dim=BUSY_DIM)
    position = channel.info()["position"]
    stream = channel.train_stream(itertools.repeat((KEYS, KEYS)))
    next(stream)
    stream.close()
    wait_for_pending(local, 0)
    assert channel.info()["position"] == position + 1


@pytest.mark.parametrize("loop_state", ["closed", "stopped", "running"])
def test_async_close_from_another_event_loop(local, loop_state):
    stream_count, loop = local.admission.stream_count, asyncio.new_event_loop()
    run = asyncio.run if loop_state == "closed" else loop.run_until_complete
    db = run(amserve.aio.connect(local.address))
    if loop_state == "running":
        running = local.pool.submit(loop.run_forever)
        wait_until(loop.is_running)
    try:
        asyncio.run(db.close())
        wait_until(lambda: local.admission.stream_count == stream_count)
        with pytest.raises(Unavailable, match="closed"):
            asyncio.run(db.channels())
    finally:
        if loop_state == "running":
            loop.call_soon_threadsafe(loop.stop)
            running.result()
        while tasks := asyncio.all_tasks(loop):
            loop.run_until_complete(asyncio.wait(tasks))
        loop.close()
