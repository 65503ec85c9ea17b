"""Kill, pause and partition replicas and NATS nodes under writes: python -m tests.stress.cluster"""

import argparse
import signal
import statistics
import tempfile
import threading
import time
import urllib.error
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

import amserve
from amserve.api import messages
from amserve.api.errors import Unavailable
from benchmarks.timing import print_table
from tests.stress.workload import ALL_CASES, LRU_CASES, build_setup_requests, generate_any_write
from tests.support.cluster import Cluster, NatsNode, Replica
from tests.support.reference_model import ChannelView, ReferenceModel
from tests.support.server import fetch_url

# These kinds do not use BLAS, so their replicas must agree bit for bit.
_BIT_EXACT_KINDS = ("sparse", "switchnet")
_WRITE_INTERVAL_SECONDS = 0.2
_TIMEOUT_SECONDS = 40


@contextmanager
def _kill_process(target: Replica | NatsNode) -> Iterator[None]:
    target.kill()
    yield
    target.start()


@contextmanager
def _pause_process(target: Replica | NatsNode) -> Iterator[None]:
    target.process.send_signal(signal.SIGSTOP)
    yield
    target.process.send_signal(signal.SIGCONT)


@contextmanager
def _partition_process(target: Replica | NatsNode) -> Iterator[None]:
    for relay in target.relays:
        relay.disconnect()
    yield
    for relay in target.relays:
        relay.reconnect()


class Fault(NamedTuple):
    """A fault that lasts for a `with` block, and its target: "replica" or "node"."""

    name: str
    inject: Callable[[Any], AbstractContextManager[None]]
    target: str


_INJECTORS = {"kill": _kill_process, "pause": _pause_process, "partition": _partition_process}
FAULTS = [
    Fault(f"{action}_{target}", inject, target)
    for target in ("replica", "node")
    for action, inject in _INJECTORS.items()
]
kill_replica, kill_node = (fault for fault in FAULTS if fault.inject is _kill_process)


def is_serving(replica: Replica) -> bool:
    """Return whether the readiness probe of `replica` succeeds."""
    try:
        fetch_url(f"http://{replica.metrics_address}/readyz")
    except urllib.error.HTTPError:
        return False
    return True


def catch_up(backend: Any, name: str) -> None:
    """Wait until the replica behind `backend` has applied every acknowledged write to `name`."""
    # A rejection is final only on the latest state.
    with suppress(amserve.AlreadyExists):
        backend.execute(messages.CreateRequest(name, "total", None, {"key_dim": 1}))


def assert_replicas_agree(
    backends: Sequence[Any], name: str, case: Any, position: int
) -> ChannelView:
    """Assert that all replicas of a channel are at one log position and give the same results.

    Args:
        backends: One direct connection per replica.
        name: Channel name.
        case: The channel's entry in `CASES`.
        position: Expected log position.

    Returns:
        The first replica's view of the channel.
    """
    views, tolerance = [], 0 if case.options["kind"] in _BIT_EXACT_KINDS else 1e-4
    for backend in backends:
        catch_up(backend, name)
        views.append(view := ChannelView.capture(backend, name))
        assert view.position == position
        view.assert_same(views[0], tolerance)
    return views[0]


class WriterThread(threading.Thread):
    """Writes to one channel through the SDK and checks read-your-writes after each write."""

    def __init__(self, cluster: Cluster, name: str, case_name: str, seed: int) -> None:
        super().__init__(daemon=True)
        self.db = amserve.connect(cluster.addresses, retry_for=_TIMEOUT_SECONDS)
        self.channel_name, self._case_name = name, case_name
        self._model, self._rng = ReferenceModel(), np.random.default_rng(seed)
        assert self._model.send_requests(self.db._backend, build_setup_requests(case_name, name))
        self._alias = f"alias of {name}"  # of any shard
        self.db.set_alias(self._alias, name)
        self.write_intervals: list[tuple[float, float]] = []  # monotonic (start, end) times
        self.stop_event = threading.Event()
        self._error: BaseException | None = None

    def run(self) -> None:
        backend = self.db._backend
        try:
            while not self.stop_event.wait(_WRITE_INTERVAL_SECONDS):
                start_time = time.monotonic()
                request = generate_any_write(self._rng, self._case_name, self.channel_name)
                name = self._alias if self._rng.random() < 0.2 else self.channel_name
                if self._model.send_request(backend, request, alias=name):
                    self.write_intervals.append((start_time, time.monotonic()))
                    info = backend.execute(messages.InfoRequest(name)).info
                    assert info["position"] == self._model.acknowledged[-1][0].position
                    if self._case_name in LRU_CASES:  # reorders the victims on one replica
                        backend.execute(messages.GetRequest(name, [0, "a"]))
                elif self._model.unacknowledged:
                    backend.execute(request)  # raises the error that the model suppressed
        except BaseException as error:
            self._error = error

    def measure_outage(self, fault_time: float) -> float:
        """Return the seconds from `fault_time` until a write started after it is acknowledged."""
        while not (self.write_intervals and self.write_intervals[-1][0] > fault_time):
            if self._error or time.monotonic() > fault_time + _TIMEOUT_SECONDS:
                self.join(_TIMEOUT_SECONDS)  # lets the pending write record its error
                raise self._error or Unavailable(f"no write succeeded in {_TIMEOUT_SECONDS} s")
            time.sleep(0.02)
        return min(end for start, end in self.write_intervals if start > fault_time) - fault_time

    def verify_replicas(self, backends: Sequence[Any]) -> None:
        """Assert that each of `backends` holds exactly the acknowledged writes."""
        if self._error:
            raise self._error
        self._model.retry_unacknowledged(self.db._backend)
        acknowledged, name = self._model.acknowledged, self.channel_name
        case, position = ALL_CASES[self._case_name], acknowledged[-1][0].position
        view = assert_replicas_agree(backends, name, case, position)
        if self._case_name in LRU_CASES:
            return
        # Cluster positions have gaps, whereas the reference model's are consecutive.
        for index, (response, request, _) in enumerate(acknowledged):
            acknowledged[index] = (
                msgspec.structs.replace(response, position=index + 1),
                request,
                None,
            )
        view._replace(position=len(acknowledged)).assert_same(self._model.get_expected_view(name))


@dataclass
class Report:
    """The number of acknowledged writes, and the outage durations in seconds by fault name."""

    write_count: int
    outages: dict[str, list[float]]


def run_cluster_test(cluster: Cluster, faults: Sequence[Fault], rounds: int, seed: int) -> Report:
    """Inject each fault until all writers resume, then verify every replica.

    Args:
        cluster: A running cluster with two replicas per shard.
        faults: Faults to inject. Each targets a replica in use or a shard's NATS leader.
        rounds: Number of times to inject each fault.
        seed: Seed of the workload and of the choice of targets.
    """
    rng, outages = np.random.default_rng(seed), defaultdict(list)
    shard_count = len(cluster.replicas) // 2
    with ExitStack() as stack:
        writers = []
        for index, kind in enumerate(ALL_CASES):
            names, shard = (f"{kind} {seed} {suffix}" for suffix in count()), index % shard_count
            name = next(n for n in names if messages.get_shard_index(n, shard_count) == shard)
            writers.append(writer := WriterThread(cluster, name, kind, seed * 100 + index))
            stack.enter_context(writer.db)
            stack.callback(writer.stop_event.set)
            writer.start()
        for fault in list(faults) * rounds:
            for shard in range(shard_count):
                cluster.wait_for_leader(f"OBJ_amserve_{shard}")
            leaders = [cluster.wait_for_leader(f"amserve_{shard}") for shard in range(shard_count)]
            node, writer = leaders[rng.integers(shard_count)], writers[rng.integers(len(writers))]
            address = writer.db._backend._router.select_address(
                messages.DropRequest(writer.channel_name)
            )
            active_replica = cluster.replicas[cluster.addresses.index(address)]
            with fault.inject(node if fault.target == "node" else active_replica):
                fault_time = time.monotonic()
                outage = max(writer.measure_outage(fault_time) for writer in writers)
            outages[fault.name].append(outage)
            print(f"{fault.name}: writes resumed after {outage:.1f} s", flush=True)
            for address in cluster.addresses:
                # Connecting blocks until the replica follows the stream again.
                amserve.connect(address, retry_for=_TIMEOUT_SECONDS).close()
        for writer in writers:
            writer.stop_event.set()
        backends = [stack.enter_context(amserve.connect(a))._backend for a in cluster.addresses]
        for writer in writers:
            writer.join()
            shard = messages.get_shard_index(writer.channel_name, shard_count)
            writer.verify_replicas(backends[2 * shard : 2 * shard + 2])
    return Report(sum(len(writer.write_intervals) for writer in writers), outages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="injections of each fault")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    flags = ["--checkpoint-seconds", 20]
    with tempfile.TemporaryDirectory() as root, Cluster(Path(root), flags=flags) as cluster:
        try:
            report = run_cluster_test(cluster, FAULTS, args.rounds, args.seed)
        except BaseException:
            for replica in cluster.replicas:
                print(replica.address, "".join(replica.log[-12:]), sep="\n")
            raise
    rows = [
        (name, len(times), statistics.median(times), max(times), sum(t > 10 for t in times))
        for name, times in report.outages.items()
    ]
    header = ("fault", "rounds", "median, s", "max, s", "over 10 s")
    print_table("Time until every writer resumed", header, rows)
    print(
        f"{report.write_count:,} acknowledged writes; none lost or duplicated; all replicas agree"
    )


if __name__ == "__main__":
    main()
