"""WordNet-100k under adverse conditions: `python -m benchmarks.sparse.conditions`."""

import multiprocessing
from typing import Any

import numpy as np
import psutil

import amserve
from benchmarks.sparse.common import BATCH_SIZE, Dataset, build_channel, measure_channel, store_keys
from benchmarks.timing import print_table
from examples.sample_data import WordNet, load_wordnet
from tests.support.vectors import normalise_rows


def compute_exact_recall(dataset: Dataset) -> float:
    """Return the recall of an exhaustive search in float64, which tolerates a large offset."""
    keys = dataset.keys.astype(np.float64)
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    nearest = [(cues @ keys.T).argmax(axis=1) for cues in np.array_split(dataset.cues, 8)]
    return float(np.mean(np.concatenate(nearest) == dataset.targets))


def report_conditions(data: WordNet) -> None:
    keys, cues, targets, rows = data.keys, data.test.vectors, data.test.targets, []

    def add_row(name: str, dataset: Dataset, channel: Any = None, **options: Any) -> None:
        channel = build_channel(dataset.keys)[0] if channel is None else channel
        result = measure_channel(channel, dataset, **options)
        recalls = f"{compute_exact_recall(dataset):.4f}", f"{result.recall:.4f}"
        rows.append([name, *recalls, result.batched_us, result.single_us])

    add_row("Baseline", Dataset(keys, cues, targets))
    direction = normalise_rows(np.random.default_rng(0).standard_normal(keys.shape[1]))
    for norm in (3, 100):
        offset = norm * direction
        add_row(f"Offset of norm {norm}", Dataset(keys + offset, cues + offset, targets))
    order = np.argsort(data.topics, kind="stable")
    add_row("Sorted by topic", Dataset(keys[order], cues, np.argsort(order)[targets]))

    channel = build_channel(keys)[0]
    for _ in range(5):
        store_keys(channel, keys)
    add_row("Every entry overwritten five times", Dataset(keys, cues, targets), channel)

    distractors = np.setdiff1d(np.arange(len(keys)), targets)
    for size in (10, 10_000):
        cue_rows = np.flatnonzero(np.isin(targets, targets[: min(size, 1000)]))
        key_rows = np.concatenate([np.unique(targets[cue_rows]), distractors])[:size]
        channel.store(keys[key_rows], ids=np.arange(size), scope=size)
        scope_targets = np.array([np.argmax(key_rows == target) for target in targets[cue_rows]])
        dataset = Dataset(keys[key_rows], cues[cue_rows], scope_targets)
        add_row(f"Additional scope of {size:,}", dataset, channel, scope=size)
    print_table("Conditions", ["Keys", "Exact", "Recall", "Batched, µs", "Single, µs"], rows)


def report_thresholds(data: WordNet) -> None:
    rows = []
    for entry_count in (2000, 20_000, 100_000):
        channel = build_channel(data.keys[:entry_count])[0]
        has_target = data.test.targets < entry_count
        result = channel.recall(data.test.vectors[has_target])
        is_correct = np.array(result.ids) == data.test.targets[has_target]
        masks = channel.recall(data.unseen).found, result.found, is_correct
        rates = [f"{mask.mean():.1%}" for mask in masks]
        rows.append([f"{entry_count:,}", channel.info()["min_score"], *rates])
    header = ["Entries", "min_score", "Unseen found", "Real cues found", "With the correct id"]
    print_table("Default threshold", header, rows)


def measure_resident_memory() -> list[list[object]]:
    """Return rows of RSS bytes per key. Run in a new process, whose heap has no free blocks."""
    keys, process = load_wordnet().keys, psutil.Process()
    build_channel(keys[:300])  # imports the modules before the baseline is read
    baseline_rss = process.memory_info().rss
    channel = amserve.open().create("memory", kind="sparse", key_dim=keys.shape[1])
    sizes = []
    for _ in range(6):
        for start in range(0, len(keys), BATCH_SIZE):
            ids = [f"gloss-{row}" for row in range(start, start + BATCH_SIZE)]
            channel.store(keys[start : start + BATCH_SIZE], ids=ids)
        sizes.append((process.memory_info().rss - baseline_rss) / len(keys))
    for start in range(0, len(keys) * 9 // 10, BATCH_SIZE):
        channel.delete([f"gloss-{row}" for row in range(start, start + BATCH_SIZE)])
    return [
        ["Initial", sizes[0]],
        ["Every entry overwritten five times", sizes[-1]],
        ["90% then deleted", (process.memory_info().rss - baseline_rss) / len(keys)],
    ]


def main() -> None:
    data = load_wordnet()
    report_conditions(data)
    report_thresholds(data)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        rows = pool.apply(measure_resident_memory)
    print_table("Resident memory", ["Channel", "Bytes for each of 100,000 keys"], rows)


if __name__ == "__main__":
    main()
