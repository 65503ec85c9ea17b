"""Operations whose cost could grow with the number of entries, scopes, labels or channels."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import amserve
from amserve.api.inputs import Where
from benchmarks.everything.disk import write_and_sync
from benchmarks.everything.measure import Measurement, RunConfig, time_mean
from benchmarks.everything.workloads import (
    BATCH_SIZE,
    KEY_DIM,
    STRIDE,
    Dataset,
    InstrumentedDatabase,
    Workload,
)
from benchmarks.timing import time_once


def measure_eviction(config: RunConfig) -> Iterator[Measurement]:
    """Time stores without ids into a `sparse` channel that has reached `max_entries`."""
    entry_count = config.scale_count(20_000)
    data, batch_size = Dataset(entry_count + 20 * BATCH_SIZE), min(BATCH_SIZE, entry_count)
    with InstrumentedDatabase() as db:
        channel = db.create("c", "sparse", key_dim=KEY_DIM, max_entries=entry_count)
        timer = db.attach_timer(channel, config)

        def store_rows(start: int, length: int) -> None:
            rows = slice(start := start % (len(data.ids) - length), start + length)
            channel.store(data.keys[rows], payloads=data.payloads[rows], ttl=3600)

        result = timer.time_once("store all, per row", lambda: store_rows(0, entry_count))
        yield result.divide_by(entry_count)
        yield timer.time_mean("store that evicts", lambda i: store_rows(entry_count + i, 1))
        yield timer.time_mean(
            "batch that evicts, per row",
            lambda i: store_rows(entry_count + (i + 5) * batch_size, batch_size),
        ).divide_by(batch_size)


def measure_expiry(config: RunConfig) -> Iterator[Measurement]:
    """Time operations while entries expire continuously."""
    entry_count = config.scale_count(20_000)
    data = Dataset(entry_count + BATCH_SIZE)
    cues, keys = data.sample_cues(entry_count), data.keys
    ttls = np.random.default_rng(1).uniform(0, 60, entry_count) + 1e-3
    with InstrumentedDatabase() as db:
        channel = db.create("c", "sparse", key_dim=KEY_DIM)
        channel.store(keys[:entry_count], ids=data.ids[:entry_count], ttl=ttls)
        timer = db.attach_timer(channel, config)
        yield timer.time_mean("recall", lambda i: channel.recall(cues[i % BATCH_SIZE]))
        yield timer.time_mean("count", lambda _: channel.count())
        yield timer.time_mean("db[name]", lambda _: db["c"])
        yield timer.time_mean("store", lambda i: channel.store(keys[-1 - i % BATCH_SIZE], ttl=0.01))
    with InstrumentedDatabase() as db:
        channel = db.create("c", "sparse", key_dim=KEY_DIM, capacity=entry_count)
        channel.store(keys[: entry_count - 1], ttl=3600)
        yield db.attach_timer(channel, config).time_mean(
            "store into the slot of an expired entry",
            lambda i: channel.store(keys[-1 - i % BATCH_SIZE], ttl=1e-6),
        )


def measure_scopes(config: RunConfig) -> Iterator[Measurement]:
    """Time operations on a channel with many scopes of 20 entries each."""
    scope_count, scope_size = config.scale_count(1000), 20
    keys = Dataset(scope_count * scope_size).keys
    with InstrumentedDatabase() as db:
        channel = db.create("c", "sparse", key_dim=KEY_DIM)
        timer, cue = db.attach_timer(channel, config), keys[0]

        def populate_scopes() -> None:
            for scope, start in enumerate(range(0, len(keys), scope_size)):
                channel.store(keys[start : start + scope_size], ids=range(scope_size), scope=scope)

        def select_scope(i: int) -> int:
            return i * STRIDE % scope_count

        yield timer.time_once("store 20 in a new scope", populate_scopes).divide_by(scope_count)
        yield timer.time_mean("recall", lambda i: channel.recall(cue, scope=select_scope(i)))
        yield timer.time_mean("count", lambda i: channel.count(scope=select_scope(i)))
        yield timer.time_mean("scan", lambda i: list(channel.scan(scope=select_scope(i))))
        steps = {
            "store in a new scope": lambda i: channel.store(cue, ids=0, scope=f"new {i}"),
            "delete a scope's last entry": lambda i: channel.delete(0, scope=f"new {i}"),
        }
        yield from timer.time_interleaved(steps)
        result = timer.time_mean("list_scopes, per scope", lambda _: channel.list_scopes())
        yield result.divide_by(scope_count)
        scopes = range(0, scope_count, 4)
        result = timer.time_once("drop_scope", lambda: list(map(channel.drop_scope, scopes)))
        yield result.divide_by(len(scopes))


def measure_filters(config: RunConfig) -> Iterator[Measurement]:
    """Time operations with `where` on a `sparse` channel whose entries have metadata."""
    entry_count, document_size = config.scale_count(20_000), 4
    data = Dataset(entry_count)
    cues, document_count = data.sample_cues(entry_count), entry_count // document_size
    metadata = [
        {"document": row // document_size, "topic": label, "time": row * STRIDE % 1000 + row / 1e7}
        for row, label in enumerate(data.labels)
    ]
    with InstrumentedDatabase() as db:
        channel = db.create("c", "sparse", key_dim=KEY_DIM)
        timer = db.attach_timer(channel, config)
        store_all = partial(channel.store, data.keys, ids=data.ids, metadata=metadata)
        yield timer.time_once("store all, per row", store_all).divide_by(entry_count)
        filters: dict[str, Callable[[int], Where]] = {
            "one document": lambda i: {"document": i * STRIDE % document_count},
            "one topic": lambda i: {"topic": data.labels[i % entry_count]},
            "a range": lambda i: {"time": {"$gte": 400 + i % 200}},
        }
        for name, build in filters.items():
            yield timer.time_mean(
                f"recall, {name}", lambda i, b=build: channel.recall(cues[i % 1000], where=b(i))
            )
            yield timer.time_mean(f"count, {name}", lambda i, b=build: channel.count(where=b(i)))
        yield timer.time_mean(
            "update metadata",
            lambda i: channel.update(data.ids[i % entry_count], metadata=metadata[i % entry_count]),
        )
        yield timer.time_mean(
            "delete a document", lambda i: channel.delete(where=filters["one document"](i))
        )


def measure_labels(workload: Workload, config: RunConfig) -> Iterator[Measurement]:
    """Time training and recall on a channel with many labels."""
    label_count = config.scale_count(90)
    keys = Dataset(4 * label_count).keys
    with InstrumentedDatabase() as db:
        channel = db.create("c", workload.kind, key_dim=KEY_DIM)
        timer = db.attach_timer(channel, config)

        def train_and_recall(i: int) -> None:
            channel.train(keys[i % len(keys)], labels=f"label {i % label_count}")
            channel.recall(keys[0])

        yield timer.time_once(
            "train a new label, and recall", lambda: list(map(train_and_recall, range(label_count)))
        ).divide_by(label_count)
        channel.train(keys, labels=[f"label {i % label_count}" for i in range(len(keys))])
        channel.recall(keys[0])
        yield timer.time_mean("train a known label, and recall", train_and_recall)
        yield timer.time_mean("recall the top 5", lambda i: channel.recall(keys[i % 4], k=5))


def measure_channels(config: RunConfig) -> Iterator[Measurement]:
    """Time the life cycle of many small durable channels."""
    names, keys = [f"tenant {i}" for i in range(config.scale_count(50))], Dataset(8).keys
    with tempfile.TemporaryDirectory() as directory:
        write_file = partial(write_and_sync, Path(directory, "baseline"), bytes(4096))
        baseline = "write and sync 4 KiB", time_mean(write_file, config.min_seconds)

        def measure_job(job: str, call: Callable[[], object]) -> Measurement:
            return Measurement(f"{job}, per channel", time_once(call) / len(names), *baseline)

        db, reopened = amserve.open(path := Path(directory, "data")), []
        yield measure_job(
            "create", lambda: [db.create(n, "sparse", key_dim=KEY_DIM) for n in names]
        )
        yield measure_job("first store", lambda: [db[name].store(keys) for name in names])
        yield measure_job("close", db.close)
        yield measure_job("open", lambda: reopened.append(amserve.open(path)))
        with reopened[0] as db:
            yield measure_job("drop", lambda: list(map(db.drop, names)))
