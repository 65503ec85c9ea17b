"""The order and the limits of `FairExecutor`."""

import asyncio
import threading

import pytest

from amserve.server import executor
from amserve.server.executor import FairExecutor


def get_start_order(tasks, monkeypatch):
    """Return the order in which one slot runs `tasks`, which are (lane, client) pairs."""
    monkeypatch.setattr(executor, "LEASE_SECONDS", 3600)
    order = []

    async def run_tasks():
        pool = FairExecutor("test", 1, 1)
        await asyncio.gather(*(pool.run_task(*t, lambda t=t: order.append(t)) for t in tasks))
        assert pool.is_idle
        pool.stop_idle_workers()

    asyncio.run(run_tasks())
    assert sorted(order) == sorted(tasks)
    return order


@pytest.mark.parametrize(
    "backlog",
    [
        pytest.param([(0, 0)] * 50, id="one queue"),
        pytest.param([(lane, 0) for lane in range(50)], id="one client with many lanes"),
        pytest.param([(0, client) for client in range(50)], id="one lane with many clients"),
    ],
)
def test_new_task_overtakes_backlog(backlog, monkeypatch):
    assert get_start_order([*backlog, (99, 99)], monkeypatch).index((99, 99)) <= 4


def test_queue_that_shares_its_lane_and_its_client_is_not_starved(monkeypatch):
    order = get_start_order([(0, 1), (1, 0)] * 25 + [(0, 0)], monkeypatch)
    assert order.index((0, 0)) <= 8


@pytest.mark.parametrize("is_known", [True, False])
def test_blocked_tasks_exhaust_only_their_lanes(is_known, monkeypatch):
    if is_known:
        monkeypatch.setattr(executor, "LEASE_SECONDS", 3600)
    release, lanes = threading.Event(), []

    async def run_tasks():
        pool = FairExecutor("test", 2, 2, lambda lane: is_known and lane != "free")
        for lane in [0, 1, 2] * 10:
            pool.submit(lane, 0, release.wait, lambda _, lane=lane: lanes.append(lane))
        try:
            assert await asyncio.wait_for(pool.run_task("free", 0, lambda: 7), 60) == 7
            assert not lanes
            assert max(pool._running_counts.values()) <= 2
        finally:
            release.set()
        while not pool.is_idle:
            await asyncio.sleep(0.001)
        pool.stop_idle_workers()

    asyncio.run(run_tasks())
    assert sorted(lanes) == sorted([0, 1, 2] * 10)
