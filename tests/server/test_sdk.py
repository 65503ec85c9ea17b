"""Client behaviour: timeouts, reconnection, batching, forks, signals and imports."""

import asyncio
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import amserve
import amserve.aio
from tests.support.blocking_adapter import BlockingAdapter
from tests.support.server import Server
from tests.support.vectors import generate_unit_rows

KEYS = generate_unit_rows(8, 64)
parametrize_clients = pytest.mark.parametrize(
    "connect", [amserve.connect, BlockingAdapter.connect], ids=["sync", "async"]
)


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)


@parametrize_clients
def test_unreachable_server_raises_unavailable(connect):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(amserve.Unavailable, match=address) as raised:
            connect(address, retry_for=0.1)
    assert raised.type is amserve.Unavailable


@parametrize_clients
def test_unresponsive_server_times_out_and_client_recovers(connect):
    with Server() as server, connect(server.address, timeout=1.5) as db:
        channel = db.create("c", kind="total", key_dim=64)
        channel.store(KEYS, ids=range(8))
        server.process.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor(3) as pool:
            for future in [pool.submit(channel.recall, key) for key in KEYS[:3]]:
                assert type(future.exception()) is amserve.DeadlineExceeded
        server.process.send_signal(signal.SIGCONT)
        assert channel.recall(KEYS[5]).ids == 5


def test_concurrent_tasks_share_batches_and_fsyncs(server, remote):
    remote.create("shared", kind="total", key_dim=64).store(KEYS, ids=range(8))

    async def run_concurrent_tasks():
        async with await amserve.aio.connect(server.address) as db:
            channel = db["shared"]
            recalls = [channel.recall(KEYS[i % 8], min_score=i % 2 / 2) for i in range(2000)]
            assert [result.ids for result in await asyncio.gather(*recalls)] == [
                i % 8 for i in range(2000)
            ]
            trains = [channel.train(KEYS[0] * (np.nan if i == 50 else 1)) for i in range(2000)]
            outcomes = await asyncio.gather(*trains, return_exceptions=True)
            assert [i for i, outcome in enumerate(outcomes) if outcome] == [50]

    sync_count = server.read_metric("amserve_sync_seconds_count")
    asyncio.run(run_concurrent_tasks())
    assert remote["shared"].info()["position"] == 2 + 1999
    assert server.read_metric("amserve_call_seconds_count", call="recall", channel="shared") < 200
    assert server.read_metric("amserve_sync_seconds_count") - sync_count < 500


def test_error_in_merged_recall_has_row_of_own_request(server, remote):
    remote.create("c", kind="total", key_dim=64).store(KEYS, ids=range(8))
    batches = [KEYS[:3].copy() for _ in range(6)]
    batches[2][1, 0] = batches[5][2, 0] = np.nan

    async def recall_concurrently():
        async with await amserve.aio.connect(server.address) as db:
            return await asyncio.gather(*map(db["c"].recall, batches), return_exceptions=True)

    labels = {"call": "recall", "reason": "INVALID_ARGUMENT"}
    error_count = server.read_metric("amserve_errors_total", **labels)
    outcomes = asyncio.run(recall_concurrently())
    assert [(outcomes[i].argument, outcomes[i].row) for i in (2, 5)] == [("cues", 1), ("cues", 2)]
    assert [outcomes[i].ids for i in (0, 1, 3, 4)] == [[0, 1, 2]] * 4
    # The third error is that of the merged batch, which shows that the recalls were merged.
    assert server.read_metric("amserve_errors_total", **labels) == error_count + 3


def test_cancelled_task_does_not_affect_others(server, remote):
    remote.create("c", kind="total", key_dim=64).store(KEYS, ids=range(8))

    async def cancel_alternate_tasks():
        async with await amserve.aio.connect(server.address) as db:
            for yield_count in range(6):
                large_task = asyncio.create_task(db["c"].recall(np.tile(KEYS, (2000, 1))))
                tasks = [asyncio.create_task(db["c"].recall(key)) for key in KEYS]
                for _ in range(yield_count):
                    await asyncio.sleep(0)
                for task in (large_task, *tasks[::2]):
                    task.cancel()
                assert [result.ids for result in await asyncio.gather(*tasks[1::2])] == [1, 3, 5, 7]
            assert [entry.id for entry in await db["c"].scan()] == list(range(8))

    asyncio.run(cancel_alternate_tasks())


def test_forked_worker_succeeds_or_fails_fast(server, remote):
    code = """
import multiprocessing, sys, amserve
def list_channels(_):
    try:
        return amserve.connect(sys.argv[1]).channels() == [] and "worked"
    except amserve.Unavailable as error:
        return str(error)
def run_in_worker():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.map(list_channels, [0]))
run_in_worker()
db = amserve.connect(sys.argv[1])
run_in_worker()
print(db.channels())
"""
    before, after, parent = run_python(code, server.address).stdout.splitlines()
    assert (before, parent) == ("worked", "[]")
    assert "forked" in after


def test_process_exits_cleanly_without_close(server):
    code = "import sys, amserve; db = amserve.connect(sys.argv[1], timeout=30); db.channels()"
    assert run_python(code, server.address).stderr == ""


def test_import_does_not_load_heavy_packages():
    code = "import sys, amserve; print({'grpc', 'numba', 'scipy'} & sys.modules.keys())"
    assert run_python(code).stdout == "set()\n"


def test_clients_work_without_compiled_modules(server, remote, tmp_path):
    remote.create("c", kind="total", key_dim=3).store([1, 2, 3], ids="a")
    code = """
import asyncio, sys
# None in sys.modules makes the import of a package and of its submodules fail.
for name in ("kernels", "engine", "storage", "memories", "learning", "encoders", "jit", "server"):
    sys.modules[f"amserve.{name}"] = None
import amserve, amserve.aio
with amserve.connect(sys.argv[1]) as db:
    db["c"].snapshot(sys.argv[2])
    print(db.restore("d", sys.argv[2]).recall([1, 2, 3]).ids)
async def recall_async():
    async with await amserve.aio.connect(sys.argv[1]) as db:
        print((await db["d"].recall([1, 2, 3])).ids)
asyncio.run(recall_async())
try:
    amserve.open()
except ImportError:
    print("no engine")
"""
    output = run_python(code, server.address, tmp_path / "snapshot").stdout
    assert output.splitlines() == ["a", "a", "no engine"]


def test_interrupt_propagates_and_client_stays_usable(server):
    script = f"""
import random, signal, amserve
channel = amserve.connect({server.address!r}).create("interrupted", "total", key_dim=3)
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
for _ in range(400):
    channel.recall([1, 2, 3])
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
        while True:
            channel.recall([1, 2, 3])
    except KeyboardInterrupt:
        pass
amserve.connect({server.address!r}).drop("interrupted")
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_info_response_over_4_mib_is_received(remote):
    names = [f"{column:04}" * 1000 for column in range(1200)]
    channel = remote.create("c", "sparse", key_dim=1200, key_names=names)
    assert channel.info()["options"]["key_names"] == names
