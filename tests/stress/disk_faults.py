"""Power loss, EIO and ENOSPC. Each test must be called through `run_with_shim`."""

import asyncio
import logging
import os
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from amserve.api import messages
from amserve.api.errors import Unavailable
from amserve.engine.embedded import EmbeddedEngine
from amserve.server.config import ServerConfig
from amserve.server.run import run_server
from amserve.transport.grpc_connection import GrpcConnection
from tests.stress import Metrics
from tests.stress.workload import (
    CASES,
    build_setup_requests,
    generate_any_write,
    generate_valid_write,
)
from tests.support.connections import open_connection
from tests.support.disk import SimulatedDisk, run_with_shim, write_tree
from tests.support.reference_model import ChannelView, ReferenceModel, build_create_request

_WRITER_COUNT = 8
_EIO_WORKLOAD = ["write", "alias", "write", "checkpoint", "alias", *["write"] * 3]
_EIO_WORKLOAD += ["restore", "write", "write"]


def run_disk_tests(write_count: int, stride: int) -> Metrics:
    """Run the three tests of this module in subprocesses, the EIO test in one per case."""
    calls = [(run_power_loss_test, write_count, True), (run_disk_full_test,)]
    calls += [(run_eio_test, stride, [name]) for name in CASES]
    metrics = Counter[str]()
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for call_metrics in pool.map(lambda call: run_with_shim(*call), calls):
            metrics.update(call_metrics)
    return dict(metrics)


def run_power_loss_test(write_count: int, sync_enabled: bool) -> Metrics:
    """Assert that each of `write_count` concurrent writes is durable when its response arrives.

    `sync_enabled=False` turns syncs into no-ops, which must make this test fail.
    """
    model, crash_images = ReferenceModel(is_concurrent=True), []

    def send_writes(seed: int) -> None:
        rng = np.random.default_rng(seed)
        for _ in range(write_count // _WRITER_COUNT):
            name = list(CASES)[rng.integers(len(CASES))]
            while not model.send_request(client, request := generate_any_write(rng, name)):
                assert not model.unacknowledged
            crash_images.append((request, disk.get_durable_tree()))
            if rng.random() < 0.1:
                client.execute(messages.CheckpointRequest(name))

    with _create_disk() as disk:
        with _serve_in_process(disk) as client, ThreadPoolExecutor(_WRITER_COUNT) as pool:
            for name in CASES:
                assert model.send_requests(client, build_setup_requests(name))
            disk.ignores_syncs = not sync_enabled
            list(pool.map(send_writes, range(_WRITER_COUNT)))
            final_tree = disk.get_durable_tree()
        for request, tree in crash_images:
            # Recover only the request's channel, which is faster.
            name, channels = request.channel, tree["data"]["channels"]
            channels = {k: v for k, v in channels.items() if v.get("name") == name.encode()}
            with _recover_tree({"data": {"channels": channels}}) as engine:
                is_durable = request.request_id in engine.get_channel(name).state.receipts
                assert is_durable, "write acknowledged before sync"
        with _recover_tree(final_tree) as engine:
            model.verify(engine)
    return {"power losses": len(crash_images)}


def run_eio_test(stride: int, case_names: Sequence[str] = tuple(CASES)) -> Metrics:
    """Fail every `stride`-th system call of a workload with EIO, once and then persistently."""
    logging.disable()
    failures = Counter[str]()
    with tempfile.TemporaryDirectory() as directory:
        for case_index, name in enumerate(case_names):
            _write_snapshot(name, snapshot := Path(directory, name))
            call_index = 1 + case_index % stride
            while transient := _inject_eio(name, range(call_index, call_index + 1), snapshot):
                persistent = _inject_eio(name, range(call_index, sys.maxsize), snapshot)
                failures.update(transient + persistent[:1])
                call_index += stride
    return {f"failed {operation}s": count for operation, count in failures.items()}


def run_disk_full_test() -> Metrics:
    """Assert that under ENOSPC writes are rejected, reads work, and retries succeed afterwards."""
    logging.disable()
    model, rng, rejected_count = ReferenceModel(), np.random.default_rng(0), 0

    def write_all_channels() -> list[bool]:
        return [model.send_request(backend, generate_valid_write(rng, name)) for name in CASES]

    with _create_disk() as disk:
        with _serve_in_process(disk) as backend:
            for name in CASES:
                assert model.send_requests(backend, build_setup_requests(name))
            # The first iteration has no open log file; the second has one.
            for _ in range(2):
                disk.is_full = True
                for _ in range(3):
                    assert not any(write_all_channels())
                assert not model.send_request(
                    backend, build_create_request(f"new {rejected_count}", CASES[name])
                )
                for name in CASES:
                    ChannelView.capture(backend, name).assert_same(model.get_expected_view(name))
                rejected_count += len(model.unacknowledged)
                disk.is_full = False
                model.retry_unacknowledged(backend)
                assert all(write_all_channels())
            disk.is_full = True
            assert not _try_checkpoint(backend, name)
            model.verify(backend)
        # Both the shutdown above and this startup run on the full disk.
        with closing(EmbeddedEngine(disk.directory / "data")) as backend:
            model.verify(backend)
            assert not any(write_all_channels())
            disk.is_full = False
            model.retry_unacknowledged(backend)
            with _recover_tree(disk.get_durable_tree()) as engine:
                model.verify(engine)
            disk.is_full = True
            backend.execute(messages.DropRequest(name))
    return {"writes rejected with ENOSPC": rejected_count}


def _inject_eio(name: str, failing_calls: range, snapshot: Path) -> list[str]:
    """Return the failed operations. Acknowledged writes must survive power loss and restart."""
    model, rng = ReferenceModel(), np.random.default_rng(1)
    with _create_disk() as disk:
        with closing(EmbeddedEngine(disk.directory / "data")) as engine:
            disk.call_count, disk.failing_calls = 0, failing_calls
            if model.send_requests(engine, build_setup_requests(name)):
                for step in _EIO_WORKLOAD:
                    if step == "checkpoint":
                        _try_checkpoint(engine, name)
                    elif step == "restore":
                        model.send_request(
                            engine, messages.RestoreRequest(name, replace=True), snapshot
                        )
                    elif step == "alias":
                        model.send_request(engine, messages.SetAliasRequest("alias", name))
                    else:
                        model.send_request(engine, generate_any_write(rng, name))
                ChannelView.capture(engine, name).assert_same(model.get_expected_view(name))
            with _recover_tree(disk.get_durable_tree()) as recovered:
                _retry_and_verify(model.copy(), recovered)
        disk.failing_calls, model = (), model.copy()
        with closing(EmbeddedEngine(disk.directory / "data")) as engine:
            _retry_and_verify(model, engine)
            assert model.send_request(engine, generate_valid_write(rng, name))
            with _recover_tree(disk.get_durable_tree()) as recovered:
                model.verify(recovered)
        return disk.failed_operations


def _retry_and_verify(model: ReferenceModel, engine: EmbeddedEngine) -> None:
    model.retry_unacknowledged(engine)
    model.verify(engine)


def _try_checkpoint(backend: Any, name: str) -> bool:
    try:
        backend.execute(messages.CheckpointRequest(name))
    except Unavailable:
        return False
    return True


def _write_snapshot(name: str, path: Path) -> None:
    with closing(EmbeddedEngine()) as engine:
        for request in build_setup_requests(name):
            engine.execute(request)
        engine.execute(generate_valid_write(np.random.default_rng(2), name))
        engine.snapshot(name, path)


@contextmanager
def _create_disk() -> Iterator[SimulatedDisk]:
    with tempfile.TemporaryDirectory() as directory, SimulatedDisk(Path(directory)) as disk:
        yield disk


@contextmanager
def _recover_tree(tree: dict[str, Any]) -> Iterator[EmbeddedEngine]:
    """Yield an engine recovered from `tree`, the durable contents of a disk."""
    with tempfile.TemporaryDirectory() as directory:
        write_tree(tree, root := Path(directory, "disk"))
        with closing(EmbeddedEngine(root / "data")) as engine:
            yield engine


@contextmanager
def _serve_in_process(disk: SimulatedDisk) -> Iterator[GrpcConnection]:
    """Yield a connection to a server in this process, so that `disk` intercepts its I/O."""
    config = ServerConfig(data=disk.directory / "data", listen="127.0.0.1:0", metrics=None)
    server, loop = run_server(config), asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    server_info = asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result()
    try:
        with open_connection(server_info["address"]) as client:
            yield client
    finally:
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
