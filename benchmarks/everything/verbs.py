"""Each operation of one kind, embedded and in memory."""

from collections.abc import Iterator

from amserve import Channel
from benchmarks.everything.measure import Measurement, MemoryTimer, RunConfig
from benchmarks.everything.workloads import (
    BATCH_SIZE,
    STRIDE,
    Dataset,
    InstrumentedDatabase,
    Workload,
)


def measure_verbs(workload: Workload, config: RunConfig) -> Iterator[Measurement]:
    """Time every operation that the kind of `workload` supports."""
    data, entry_count = workload.generate_dataset(config), workload.get_entry_count(config)
    with InstrumentedDatabase() as db:
        channel = workload.create_channel(db)
        timer = db.attach_timer(channel, config)
        yield from _time_batches(workload, channel, timer, data, config)
        cues = data.sample_cues(entry_count or BATCH_SIZE)

        def recall_row(i: int) -> None:
            channel.recall(cues[i % BATCH_SIZE])

        def train_row(i: int) -> None:
            channel.train(**workload.get_train_args(data, -1 - i % BATCH_SIZE))

        yield timer.time_mean("recall", recall_row)
        yield timer.time_mean("info", lambda _: channel.info())
        if entry_count:
            yield from _time_entry_reads(channel, timer, data.ids[:entry_count])
            yield from _time_entry_writes(workload, channel, timer, data, entry_count)
        if workload.train_rows:
            recall_row(0)
            yield timer.time_mean("train", train_row)
            yield timer.time_once("recall after many trains", lambda: channel.recall(cues[0]))
            steps = {"train between recalls": train_row, "recall after a train": recall_row}
            yield from timer.time_interleaved(steps)
        yield from _time_administration(workload, channel, timer, data)


def measure_batches(workload: Workload, config: RunConfig) -> list[Measurement]:
    """Time only the batch operations, which can use several threads."""
    with InstrumentedDatabase() as db:
        channel = workload.create_channel(db)
        timer, data = db.attach_timer(channel, config), workload.generate_dataset(config)
        return list(_time_batches(workload, channel, timer, data, config))


def _time_batches(
    workload: Workload, channel: Channel, timer: MemoryTimer, data: Dataset, config: RunConfig
) -> Iterator[Measurement]:
    """Time each write together with the next recall, which may run work that the write deferred."""
    entry_count = workload.get_entry_count(config)
    cues = data.sample_cues(entry_count or BATCH_SIZE)
    if workload.train_rows:
        row_count = config.scale_count(workload.train_rows)
        train_args = workload.get_train_args(data, slice(row_count))
        yield timer.time_once(
            "train all, per row", lambda: (channel.train(**train_args), channel.recall(cues[0]))
        ).divide_by(row_count)
    if entry_count:
        store_args = workload.get_store_args(data, slice(entry_count))
        yield timer.time_once(
            "store all, per row", lambda: (channel.store(**store_args), channel.recall(cues[0]))
        ).divide_by(entry_count)
    result = timer.time_mean("recall 1,000, per row", lambda _: channel.recall(cues))
    yield result.divide_by(BATCH_SIZE)


def _time_entry_reads(
    channel: Channel, timer: MemoryTimer, ids: list[str]
) -> Iterator[Measurement]:
    id_count = len(ids)
    yield timer.time_mean("get", lambda i: channel.get(ids[i * STRIDE % id_count]))
    yield timer.time_mean("get all, per row", lambda _: channel.get(ids)).divide_by(id_count)
    result = timer.time_mean("scan, per row", lambda _: sum(1 for _ in channel.scan()))
    yield result.divide_by(id_count)
    yield timer.time_mean("count", lambda _: channel.count())


def _time_entry_writes(
    workload: Workload, channel: Channel, timer: MemoryTimer, data: Dataset, entry_count: int
) -> Iterator[Measurement]:
    """Time writes to a sliding window of `entry_count` rows, which advances one row per round."""
    row_count, cues = len(data.ids), data.sample_cues(entry_count)

    def store_row(i: int) -> None:
        channel.store(**workload.get_store_args(data, (i + entry_count) % row_count))

    def overwrite_row(i: int) -> None:
        store_args = workload.get_store_args(data, (i + entry_count // 2) % row_count)
        channel.store(**store_args | {"keys": store_args["keys"] + 0.01})

    steps = {
        "store": store_row,
        "overwrite": overwrite_row,
        "delete": lambda i: channel.delete(data.ids[i % row_count]),
        "recall after those three": lambda i: channel.recall(cues[i % BATCH_SIZE]),
    }
    yield from timer.time_interleaved(steps)
    ids = [entry.id for entry in channel.scan()][::2]
    yield timer.time_mean("update", lambda i: channel.update(ids[i % len(ids)], payloads=b"new"))
    payloads = data.payloads[: len(ids)]
    result = timer.time_once("update half, per row", lambda: channel.update(ids, payloads=payloads))
    yield result.divide_by(len(ids))
    yield timer.time_once("delete half, per row", lambda: channel.delete(ids)).divide_by(len(ids))


def _time_administration(
    workload: Workload, channel: Channel, timer: MemoryTimer, data: Dataset
) -> Iterator[Measurement]:
    yield timer.time_mean("configure", lambda i: channel.configure(min_score=i % 2 / 2))
    if "value_dim" in workload.options:
        return
    cues, labels = data.sample_cues(BATCH_SIZE), data.labels[:BATCH_SIZE]
    expected = channel.recall(cues, min_score=-1).labels
    result = timer.time_once("calibrate, per row", lambda: channel.calibrate(cues, expected))
    yield result.divide_by(BATCH_SIZE)
    names = labels[0], "renamed"
    yield timer.time_once("rename_label", lambda: channel.rename_label(*names))
    yield timer.time_once(
        "drop_label, and recall", lambda: (channel.drop_label(names[1]), channel.recall(cues[0]))
    )
