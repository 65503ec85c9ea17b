"""SIGKILL under concurrent writes. After each restart, every channel must match the model."""

import itertools
import math
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

import amserve
from amserve.api import messages
from amserve.client.backup import write_backup
from amserve.transport.grpc_connection import GrpcConnection
from tests.stress import Metrics
from tests.stress.forked_server import ForkedServer
from tests.stress.workload import CASES, build_setup_requests, generate_any_write
from tests.support.connections import open_connection
from tests.support.disk import run_in_subprocess
from tests.support.reference_model import ReferenceModel
from tests.support.server import Server

_WRITER_COUNT = 8
# Per channel and round. A log then spans a few crashes, and its replay stays short.
_CHECKPOINT_PROBABILITY = 0.4
# The server phase that each successive round tries to interrupt.
_PHASES = ("checkpoint", "restore", "recovery", "writes", "backup")
# Files that exist in the data directory only while a phase is in progress.
_MARKER_GLOBS = {
    "checkpoint": "channels/*/.tmp*",
    "restore": "channels/*/.tmp*",
    "recovery": "channels/*/recovering",
}


def run_crash_test(kill_count: int, server_count: int = 1) -> Metrics:
    """Kill and restart `server_count` independent servers, at least `kill_count` times in total."""
    run_worker = partial(run_in_subprocess, run_crash_worker, math.ceil(kill_count / server_count))
    metrics = Counter[str]()
    with ThreadPoolExecutor(server_count) as pool:
        for worker_metrics in pool.map(run_worker, range(server_count)):
            metrics.update(worker_metrics)
    return dict(metrics)


def run_crash_worker(kill_count: int, seed: int) -> Metrics:
    """Kill and restart one server at least `kill_count` times."""
    with (
        tempfile.TemporaryDirectory() as directory,
        ForkedServer(Path(directory, "data")) as server,
        open_connection(server.address, retry_for=3600) as client,
    ):
        test, phases = _CrashTest(Path(directory), server, client, seed), itertools.cycle(_PHASES)
        while test.kill_counts.total() < kill_count:
            test.run_round(next(phases))
    assert not [line for line in server.log if '"error"' in line or "Traceback" in line]
    metrics = {f"kills during {phase}": count for phase, count in test.kill_counts.items()}
    retried = [request.retry_age > 0 for _, request, _ in test.model.acknowledged]
    return metrics | {"writes": len(retried), "retried": sum(retried)}


class _CrashTest:
    def __init__(self, directory: Path, server: Server, client: GrpcConnection, seed: int) -> None:
        self.model = ReferenceModel(is_concurrent=True)
        self.kill_counts = Counter[str]()
        self._directory, self._server, self._client = directory, server, client
        self._rng = np.random.default_rng(seed)
        self._killed = threading.Event()
        self._admin_request_pending = False
        for name in CASES:
            assert self.model.send_requests(client, build_setup_requests(name))

    def run_round(self, phase: str) -> None:
        """Kill the server during `phase`, restart it and verify every channel."""
        self._killed.clear()
        operations = [self._send_write] * _WRITER_COUNT
        if phase in ("checkpoint", "restore", "backup"):
            operations.append(getattr(self, f"_send_{phase}"))
        with ThreadPoolExecutor(len(operations)) as pool:
            results = pool.map(
                self._repeat_until_kill, operations, self._rng.spawn(len(operations))
            )
            try:
                time.sleep(self._rng.uniform(0.02, 0.2))
                self._kill_during("writes" if phase == "recovery" else phase)
                self._killed.set()
                if phase == "recovery":
                    self._server.spawn_process()
                    self._kill_during(phase)
                self._server.start()
            except BaseException:
                self._client.close()
                raise
            list(results)
        assert not self.model.unacknowledged
        self.model.verify(self._client)
        if phase == "backup":  # the one that spanned the crash must be whole
            with amserve.open() as db:
                assert db.restore_backup(self._directory / "backup") == sorted(CASES)
        for name in CASES:
            if self._rng.random() < _CHECKPOINT_PROBABILITY:
                self._client.execute(messages.CheckpointRequest(name))

    def _kill_during(self, phase: str) -> None:
        """Kill the server. The kill counts for `phase` only if it leaves that phase's marker."""

        def is_in_phase() -> bool:
            pattern = _MARKER_GLOBS.get(phase)
            has_marker = pattern is not None and any(self._directory.glob(f"data/{pattern}"))
            return has_marker and (phase == "recovery" or self._admin_request_pending)

        for _ in range(5000 if phase in _MARKER_GLOBS else 0):
            if is_in_phase():
                time.sleep(self._rng.uniform(0, 0.1 if phase == "recovery" else 0.001))
                break
            time.sleep(0.001)
        self._server.kill()
        self.kill_counts[phase if is_in_phase() else "writes"] += 1

    def _repeat_until_kill(self, send: Callable[[Generator, str], None], rng: Generator) -> None:
        while not self._killed.is_set():
            send(rng, list(CASES)[rng.integers(len(CASES))])

    def _send_write(self, rng: Generator, name: str) -> None:
        request = generate_any_write(rng, name)
        if rng.random() < 0.05:
            request = messages.SetAliasRequest("alias", name)
        self.model.send_request(self._client, request)

    def _send_backup(self, rng: Generator, name: str) -> None:
        write_backup(self._client, self._directory / "backup")

    def _send_checkpoint(self, rng: Generator, name: str) -> None:
        self._admin_request_pending = True
        self._client.execute(messages.CheckpointRequest(name))
        self._admin_request_pending = False

    def _send_restore(self, rng: Generator, name: str) -> None:
        snapshot = self._directory / rng.bytes(8).hex()
        self._client.snapshot(name, snapshot, True)
        self._admin_request_pending = True
        self.model.send_request(self._client, messages.RestoreRequest(name, replace=True), snapshot)
        self._admin_request_pending = False
