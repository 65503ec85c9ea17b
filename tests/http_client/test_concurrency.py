"""Merged recalls, pipelining, forks, interrupts and imports."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import amserve
import amserve.aio
from amserve.transport import http_calls
from tests.support.vectors import generate_unit_rows

KEYS = generate_unit_rows(8, 64)


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.fixture
def url(server, remote):
    """The address of a server whose channel "c" holds KEYS under their indices."""
    remote.create("c", kind="sparse", value_dim=64, key_dim=64).store(KEYS, KEYS, ids=range(8))
    return server.http_address


@pytest.fixture
def sent_requests(monkeypatch):
    requests, build_call = [], http_calls.build_call

    def record_request(endpoint, retry):
        requests.append(retry.request)
        return build_call(endpoint, retry)

    monkeypatch.setattr(http_calls, "build_call", record_request)
    return requests


def test_concurrent_recalls_are_merged_and_keep_their_own_results(url, connect, sent_requests):
    def check_recall(index):
        rows = [(index + offset) % 8 for offset in range(1 + index % 3)]
        cues = KEYS[rows]
        if index % 100 == 50:
            cues[-1, 0] = np.nan
            with pytest.raises(amserve.InvalidArgument) as raised:
                channel.recall(cues, k=1)
            assert raised.value.row == len(rows) - 1
        else:
            result = channel.recall(cues, k=1 + index % 2)
            assert [ids[0] for ids in result.ids] == rows and result.values.flags.writeable

    with connect(url) as db, ThreadPoolExecutor(32) as pool:
        channel = db["c"]
        list(pool.map(check_recall, range(400)))
    assert max(request.row_count for request in sent_requests) > 3


def test_stream_merges_requests_and_respects_its_window(url, sent_requests):
    cues, consumed = np.tile(KEYS, (20, 1)), []
    cues[150, 0] = np.nan
    with amserve.connect(url) as db:
        stream = db["c"].recall_stream((consumed.append(0) or cue for cue in cues), window=40)
        for index in range(150):
            assert next(stream).ids == index % 8
            assert len(consumed) == min(index + 40, 160)
        assert len(sent_requests) < 20
        with pytest.raises(amserve.InvalidArgument, match="row 0"):
            next(stream)


def test_thousands_of_tasks_share_a_bounded_pool(url):
    async def run_tasks():
        async with await amserve.aio.connect(url) as db:
            recalls = [asyncio.create_task(db["c"].recall(KEYS[i % 8])) for i in range(2000)]
            counts = asyncio.gather(*(db["c"].count() for _ in range(500)))
            await asyncio.sleep(0)
            for task in recalls[::2]:
                task.cancel()
            results = await asyncio.gather(*recalls[1::2])
            assert [result.ids for result in results] == [1, 3, 5, 7] * 250
            assert await counts == [8] * 500
            assert len(db._backend._pools[url]._open_sockets) <= 64

    asyncio.run(run_tasks())


def test_forked_processes_share_a_database_but_no_socket(url):
    code = """
import multiprocessing, sys, amserve
channel = amserve.connect(sys.argv[1])["c"]
keys = [entry.key for entry in channel.get(range(8))]
def recall_repeatedly(index):
    return {channel.recall(keys[index]).ids for _ in range(100)}
stream = channel.recall_stream(keys * 8)
next(stream)
with multiprocessing.get_context("fork").Pool(2) as pool:
    children = pool.map_async(recall_repeatedly, [1, 2])
    print(recall_repeatedly(0), *children.get())
print([result.ids for result in stream][-3:])
"""
    assert run_python(code, url) == ["{0} {1} {2}", "[5, 6, 7]"]


def test_interrupt_affects_neither_later_calls_nor_other_threads(url):
    code = """
import faulthandler, random, signal, sys, amserve
faulthandler.dump_traceback_later(25, exit=True)
from concurrent.futures import ThreadPoolExecutor
channel = amserve.connect(sys.argv[1])["c"]
keys = [entry.key for entry in channel.get(range(8))]
signal.signal(signal.SIGALRM, signal.default_int_handler)
# A function, because an interrupt at a loop's backward jump can escape a `try` in its own frame.
def recall_forever():
    while True:
        assert channel.recall(keys[1]).ids == 1
        assert [result.ids for result in channel.recall_stream(keys[:2])] == [0, 1]
# An interrupt that lands in a finalizer is discarded, so the timer repeats.
def interrupt_recalls():
    for _ in range(60):
        assert channel.recall(keys[0]).ids == 0
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3), 0.5)
            recall_forever()
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
def recall_until_done(index):
    while not is_done:
        assert channel.recall(keys[index]).ids == index
    return index
random.seed(0)
interrupt_recalls()
is_done = False
with ThreadPoolExecutor(6) as pool:
    results = pool.map(recall_until_done, range(2, 8))
    try:
        interrupt_recalls()
    finally:
        is_done = True
print(*results)
"""
    assert run_python(code, url) == ["2 3 4 5 6 7"]


def test_thin_client_needs_only_its_own_dependencies(url, tmp_path):
    code = """
import asyncio, importlib.metadata, sys, threading
# None in sys.modules makes the import of a package and of its submodules fail.
for name in "kernels engine storage memories learning encoders jit server cli cluster".split():
    sys.modules[f"amserve.{name}"] = None
sys.modules |= dict.fromkeys("grpc numba scipy pyarrow xxhash orjson uvloop psutil click".split())
import amserve, amserve.aio
with amserve.connect([sys.argv[1], sys.argv[1].replace("127.0.0.1", "localhost")]) as db:
    db["c"].snapshot(sys.argv[2])
    print(db.restore("d", sys.argv[2]).count(), threading.active_count())
async def count_async():
    async with await amserve.aio.connect(sys.argv[1]) as db:
        print(await db["d"].count())
asyncio.run(count_async())
importlib.metadata.version = str
print(amserve.__version__)
for action in amserve.open, lambda: amserve.wht, lambda: amserve.connect("127.0.0.1:1"):
    try:
        action()
    except ModuleNotFoundError as error:
        print(str(error).split("pip install ")[1].split("`")[0])
"""
    advice = ["amserve", "amserve", "'amserve-client[grpc]'"]
    assert run_python(code, url, tmp_path / "snapshot") == ["8 1", "8", "amserve-client", *advice]
