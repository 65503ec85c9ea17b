"""Filtered recall on WordNet-100k: embedded, and over HTTP beside Redis's `VSIM ... FILTER`.

Each key has a distinct random `rank` and a `tier`, which does not depend on the key. Agreement is
with an exact scan of the keys that pass. The section `network` needs `redis-server` 8 on PATH.
Redis gets its fastest setting that reaches an agreement of 0.95, and in one more row 0.99.
"""

import itertools
import json
import math
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import redis

import amserve
from amserve.arrays import Floats, Indices
from benchmarks.redis_peer import API_KEY, build_vadd, execute_pipelined, run_redis_server
from benchmarks.timing import print_table, time_once
from examples.sample_data import load_wordnet
from tests.support.server import Server
from tests.support.vectors import normalise_rows

SECTIONS = ("embedded", "network")
# The ranks of each tier. They pass 50%, 1% and 0.01% of the keys.
TIERS = {"half": range(25_000, 75_000), "percent": range(1000, 2000), "rare": range(10, 20)}
CUE_COUNT, ROUND_COUNT, BATCH_SIZE = 1000, 10, 1000
# Tiers with the agreement that Redis must reach.
NETWORK_CASES = (("half", 0.95), ("half", 0.99), ("percent", 0.95), ("rare", 0.95))
# The exact scan is first, since it always qualifies and so bounds the time of the others.
REDIS_SETTINGS = [
    ("TRUTH",),
    *(
        ("EF", ef, "FILTER-EF", filter_ef)
        for filter_ef in (100, 1000, 1_000_000)
        for ef in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
    ),
]
# A slow setting is measured on as many cues as it answers in this time.
MAX_SETTING_SECONDS = 1.5


class Workload:
    """The keys with their metadata, the cues, and the exact answers for each tier."""

    def __init__(self) -> None:
        data = load_wordnet()
        self.keys, self.cues = data.keys, data.test.vectors[:CUE_COUNT]
        ranks = np.random.default_rng(0).permutation(len(self.keys))
        self.metadata = [{"rank": rank, "tier": "other"} for rank in ranks.tolist()]
        self.answers: dict[str, Indices] = {}
        for tier, tier_ranks in TIERS.items():
            rows = np.flatnonzero(np.isin(ranks, tier_ranks))
            for row in rows:
                self.metadata[row]["tier"] = tier
            self.answers[tier] = rows[
                (self.cues @ normalise_rows(self.keys[rows]).T).argmax(axis=1)
            ]

    def create_channel(self, db: amserve.Database) -> amserve.Channel:
        channel = db.create("glosses", kind="sparse", key_dim=self.keys.shape[1], min_score=-1)
        for start in range(0, len(self.keys), BATCH_SIZE):
            rows = slice(start, stop := start + BATCH_SIZE)
            channel.store(self.keys[rows], ids=range(start, stop), metadata=self.metadata[rows])
        return channel


def measure_medians(calls: Sequence[Callable[[Floats], float]], cues: Floats) -> list[float]:
    """Return the median µs of each call, which times itself, in interleaved rounds."""
    samples: list[list[float]] = [[] for _ in calls]
    for chunk in np.array_split(cues, ROUND_COUNT):
        for call, times in zip(calls, samples, strict=True):
            times += map(call, chunk)
    return [statistics.median(times) * 1e6 for times in samples]


def time_recall(channel: amserve.Channel, where: Any, cue: Floats) -> float:
    start_time = time.perf_counter()
    channel.recall(cue, where=where)
    return time.perf_counter() - start_time


def measure_embedded(workload: Workload) -> None:
    channel, serial_numbers, rows = workload.create_channel(amserve.open()), itertools.count(1), []

    def time_after_write(where: Any, cue: Floats) -> float:
        row = next(serial_numbers) % len(workload.keys)
        channel.store(workload.keys[row], ids=row, metadata=workload.metadata[row])
        return time_recall(channel, where, cue)

    def time_new_filter(where: Any, cue: Floats) -> float:
        return time_recall(channel, where | {f"f{next(serial_numbers)}": {"$exists": False}}, cue)

    for tier, ranks in TIERS.items():
        for name, where in (
            ("string", {"tier": tier}),
            ("range", {"rank": {"$gte": ranks.start, "$lt": ranks.stop}}),
        ):
            agreement = np.mean(
                channel.recall(workload.cues, where=where).ids == workload.answers[tier]
            )
            calls = [partial(time_recall, channel, None), partial(time_recall, channel, where)]
            calls += [partial(time_new_filter, where), partial(time_after_write, where)]
            plain_us, *times = measure_medians(calls, workload.cues)
            cells = (f"{us:.0f} ({us / plain_us:.1f}x)" for us in times)
            rows.append(
                (f"{len(ranks) / len(workload.keys):.2%}, {name}", agreement, plain_us, *cells)
            )
    header = ("Filter", "Agreement", "Unfiltered", "Repeated", "New each time", "After a store")
    print_table("Embedded, p50 in µs", header, rows)


def search_redis(client: Any, tier: str, setting: Sequence[Any], cue: Floats) -> int:
    command = "VSIM", "glosses", "FP32", cue.tobytes(), "COUNT", 1, "NOTHREAD", *setting
    response = client.execute_command(*command, "FILTER", f'.tier == "{tier}"')
    return int(response[0]) if response else -1


def choose_redis_setting(
    client: Any, tier: str, min_agreement: float, workload: Workload
) -> tuple[Any, float, int]:
    """Return the best setting for `tier`, its agreement, and the number of cues behind that."""
    best_seconds, best = math.inf, ((), 0.0, 0)
    for setting in REDIS_SETTINGS:
        times, error_count = [], 0
        for cue, answer in zip(workload.cues, workload.answers[tier], strict=True):
            start_time = time.perf_counter()
            error_count += search_redis(client, tier, setting, cue) != answer
            times.append(time.perf_counter() - start_time)
            is_hopeless = len(times) == ROUND_COUNT and min(times) > best_seconds
            is_hopeless |= error_count > (1 - min_agreement) * CUE_COUNT
            if is_hopeless or sum(times) > MAX_SETTING_SECONDS:
                break
        agreement, seconds = 1 - error_count / len(times), statistics.median(times)
        if agreement >= min_agreement and seconds < best_seconds:
            best_seconds, best = seconds, (setting, agreement, len(times))
    return best


def start_redis(stack: ExitStack, directory: Path, workload: Workload, dump: Path | None) -> Any:
    """Return a client of a server with the workload, loaded from `dump` or else saved to it."""
    if dump and dump.exists():
        shutil.copy(dump, directory / "dump.rdb")
    client = redis.Redis(
        "127.0.0.1", stack.enter_context(run_redis_server(str(directory))), socket_timeout=None
    )
    if not client.dbsize():
        commands = [
            (*build_vadd(key, row), "SETATTR", json.dumps({"tier": workload.metadata[row]["tier"]}))
            for row, key in enumerate(workload.keys)
        ]
        execute_pipelined(client, commands)
        if dump:
            client.save()
            shutil.copy(directory / "dump.rdb", dump)
    return client


def measure_network(workload: Workload, redis_dump: Path | None) -> None:
    rows = []
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=".")))
        client = start_redis(stack, directory, workload, redis_dump)
        server = Server(str(directory / "amserve"), env={"AMSERVE_API_KEY": API_KEY})
        stack.enter_context(server)
        db = stack.enter_context(amserve.connect(server.http_address, api_key=API_KEY))
        (channel := workload.create_channel(db)).checkpoint()
        for tier, min_agreement in NETWORK_CASES:
            where, ranks = {"tier": tier}, TIERS[tier]
            agreement = np.mean(
                channel.recall(workload.cues, where=where).ids == workload.answers[tier]
            )
            setting, redis_agreement, cue_count = choose_redis_setting(
                client, tier, min_agreement, workload
            )
            search = partial(search_redis, client, tier, setting)
            calls = [
                partial(time_recall, channel, where),
                lambda cue, search=search: time_once(partial(search, cue)),
            ]
            ours, theirs = measure_medians(calls, workload.cues[: max(cue_count, 100)])
            setting_text = " ".join(map(str, setting))
            share = f"{len(ranks) / len(workload.keys):.2%}"
            rows.append(
                (share, agreement, ours, redis_agreement, theirs, setting_text, theirs / ours)
            )
    header = ("Filter", "Agreement", "HTTP", "Agreement", "Redis", "Setting", "Redis / HTTP")
    print_table("Over loopback, p50 in µs", header, rows)


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option(
    "--redis-dump",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An RDB file that caches Redis's vector set, which takes about a minute to build.",
)
def main(sections: tuple[str, ...], redis_dump: Path | None) -> None:
    workload = Workload()
    if "embedded" in (sections or SECTIONS):
        measure_embedded(workload)
    if "network" in (sections or SECTIONS):
        measure_network(workload, redis_dump)


if __name__ == "__main__":
    main()
