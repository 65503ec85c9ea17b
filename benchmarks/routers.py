"""`elm` as an intent router on Banking77: new intents, many small channels, and stale recalls.

    python -m benchmarks.routers DIRECTORY [--only new-intents memory staleness]

DIRECTORY holds train.csv and test.csv. Every channel has default options.
"""

import argparse
import resource
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import amserve
from amserve.arrays import Floats, Indices
from benchmarks.timing import print_table, time_once
from examples.sample_data import load_banking77
from tests.support.server import Server

NEW_INTENT_COUNT, SHOTS, SEED_COUNT = 10, (1, 3, 10), 3
ROUTER_COUNT, ROUTER_ROWS, MEMORY_LIMIT = 500, 200, 4 << 30
TRAINER_BATCH_SIZE, TRAINER_PAUSE_SECONDS, RECALL_PAUSE_SECONDS = 32, 0.01, 0.002


class Data(NamedTuple):
    keys: Floats  # shuffled
    labels: Indices
    cues: Floats
    expected: Indices


def predict_centroids(keys: Floats, labels: Indices, cues: Floats) -> Indices:
    """Return the label whose mean key has the highest cosine with each cue."""
    sums = np.eye(labels.max() + 1, dtype=np.float32)[labels].T @ keys
    return np.argmax(cues @ sums.T / np.linalg.norm(sums, axis=1), axis=1)


def report_new_intents(data: Data, _: argparse.Namespace) -> None:
    keys, labels, cues, expected = data
    results = np.zeros((SEED_COUNT, len(SHOTS), 3))
    for seed in range(SEED_COUNT):
        new = np.random.default_rng(seed).choice(labels.max() + 1, NEW_INTENT_COUNT, replace=False)
        rows, is_new = np.flatnonzero(~np.isin(labels, new)), np.isin(expected, new)
        channel = amserve.open().create("router", "elm", key_dim=keys.shape[1])
        channel.train(keys[rows], labels=labels[rows])
        before = channel.recall(cues, min_score=-1).labels == expected
        for index, (start, stop) in enumerate(zip((0, *SHOTS), SHOTS, strict=False)):
            added = np.concatenate([np.flatnonzero(labels == label)[start:stop] for label in new])
            channel.train(keys[added], labels=labels[added])
            rows = np.concatenate([rows, added])
            after = channel.recall(cues, min_score=-1).labels == expected
            peer = predict_centroids(keys[rows], labels[rows], cues) == expected
            cost = before[~is_new].mean() - after[~is_new].mean()
            results[seed, index] = after[is_new].mean(), peer[is_new].mean(), cost
    print_table(
        f"{NEW_INTENT_COUNT} new intents, mean of {SEED_COUNT} draws",
        ["Rows each", "elm, %", "Nearest centroid, %", "Cost to the old intents, points"],
        [[shots, *row] for shots, row in zip(SHOTS, 100 * results.mean(axis=0), strict=True)],
    )


def report_memory(data: Data, _: argparse.Namespace) -> None:
    rng, byte_count = np.random.default_rng(0), 0
    with amserve.open(max_memory=MEMORY_LIMIT) as db:
        for index in range(ROUTER_COUNT):
            rows = rng.choice(len(data.keys), ROUTER_ROWS, replace=False)
            channel = db.create(f"router{index}", "elm", key_dim=data.keys.shape[1])
            channel.train(data.keys[rows], labels=data.labels[rows])
            channel.recall(data.cues[0])
            byte_count += channel.info()["bytes"]
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    title = f"{ROUTER_COUNT} routers of {ROUTER_ROWS} rows under a quota of 4 GiB"
    print_table(title, ["Counted, GiB", "Peak RSS, GiB"], [[byte_count / 2**30, peak_kib / 2**20]])


def measure_recalls(
    channel: amserve.Channel, data: Data, max_staleness: float, seconds: float
) -> list[object]:
    """Return the rows trained per second, and the recall count and latencies in ms beside them."""
    stop, batch_count = threading.Event(), 0
    latencies: list[float] = []

    def train_until_stopped() -> None:
        nonlocal batch_count
        while not stop.wait(TRAINER_PAUSE_SECONDS):
            rows = (batch_count * TRAINER_BATCH_SIZE + np.arange(TRAINER_BATCH_SIZE)) % len(
                data.keys
            )
            channel.train(data.keys[rows], labels=data.labels[rows])
            batch_count += 1

    def recall_one() -> None:
        channel.recall(data.cues[len(latencies) % len(data.cues)], max_staleness=max_staleness)

    channel.recall(data.cues[0])
    trainer, deadline = threading.Thread(target=train_until_stopped), time.monotonic() + seconds
    trainer.start()
    try:
        while time.monotonic() < deadline:
            latencies.append(1e3 * time_once(recall_one))
            time.sleep(RECALL_PAUSE_SECONDS)
    finally:
        stop.set()
        trainer.join()
    percentiles = np.percentile(latencies, [50, 99, 100])
    return [batch_count * TRAINER_BATCH_SIZE / seconds, len(latencies), *percentiles]


def report_staleness(data: Data, arguments: argparse.Namespace) -> None:
    rows = []
    with TemporaryDirectory() as directory, Server(Path(directory)) as server:
        remote = {"gRPC": server.address, "HTTP": server.http_address}
        for name in ("Embedded", *remote):
            with amserve.connect(remote[name]) if name in remote else amserve.open() as db:
                channel = db.create(name, "elm", key_dim=data.keys.shape[1])
                channel.train(data.keys[:2000], labels=data.labels[:2000])
                for staleness, seconds in ((1, arguments.seconds), (0, arguments.seconds / 2)):
                    rows.append(
                        [name, staleness, *measure_recalls(channel, data, staleness, seconds)]
                    )
    header = [
        "Interface",
        "max_staleness",
        "Trained rows/s",
        "Recalls",
        "p50, ms",
        "p99, ms",
        "Max, ms",
    ]
    print_table("Single recalls beside a trainer", header, rows)


REPORTS = {
    "memory": report_memory,
    "new-intents": report_new_intents,
    "staleness": report_staleness,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--only", nargs="+", choices=REPORTS, default=list(REPORTS))
    parser.add_argument("--seconds", type=float, default=6, help="of each run with stale recalls")
    arguments = parser.parse_args()
    train, test = (load_banking77(arguments.directory, split) for split in ("train", "test"))
    codes = np.unique(train.labels + test.labels, return_inverse=True)[1]
    order = np.random.default_rng(0).permutation(len(train.labels))
    data = Data(train.vectors[order], codes[order], test.vectors, codes[len(order) :])
    for name in arguments.only:
        REPORTS[name](data, arguments)


if __name__ == "__main__":
    main()
