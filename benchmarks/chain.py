"""The default `chain` beside its baselines: python -m benchmarks.chain SECTION [BANKING77].

The sections are noise, scale, stores and labels; the last needs the Banking77 directory. All use
the data sets of `examples.sample_data`.
"""

import argparse
import time
from typing import Any

import numpy as np

import amserve
from amserve.arrays import Floats
from benchmarks.timing import format_percent, print_table, time_best, time_once
from examples.sample_data import load_banking77, load_idx_images, load_wordnet
from tests.support.vectors import normalise_rows

KEY_COUNT, KEY_DIM, VALUE_DIM = 2000, 256, 64
rng = np.random.default_rng(1)


def sample_unit_rows(row_count: int, dim: int) -> Floats:
    return normalise_rows(rng.standard_normal((row_count, dim)))


def add_noise(keys: Floats, cosine: float) -> Floats:
    """Return random unit rows, each with cosine similarity `cosine` to its row of `keys`."""
    keys, noise = normalise_rows(keys), rng.standard_normal(keys.shape)
    noise = normalise_rows(noise - np.sum(noise * keys, axis=1, keepdims=True) * keys)
    return normalise_rows(cosine * keys + np.sqrt(1 - cosine**2) * noise)


def create_channel(key_dim: int, kind: str = "chain", **options: Any) -> amserve.Channel:
    return amserve.open().create("c", kind=kind, key_dim=key_dim, **options)


def fill_channel(channel: amserve.Channel, keys: Floats) -> amserve.Channel:
    for start in range(0, len(keys), 5000):
        block = keys[start : start + 5000]
        channel.store(block, ids=range(start, start + len(block)))
    return channel


def scan_keys(keys: Floats, cues: Floats) -> Any:
    """Return the row of the unit `keys` that is nearest to each of `cues`."""
    return np.concatenate(
        [(cues[i : i + 250] @ keys.T).argmax(1) for i in range(0, len(cues), 250)]
    )


def report_noise() -> None:
    keys, ids, rows = sample_unit_rows(KEY_COUNT, KEY_DIM), np.arange(KEY_COUNT), []
    cues = [keys, add_noise(keys, 0.8), add_noise(keys, 0.5), sample_unit_rows(20_000, KEY_DIM)]
    for name, options in ("Default", {}), ("Solved stages", {"stages": ["elm", "elm"]}):
        chain = fill_channel(create_channel(KEY_DIM, **options), keys)
        results = *map(chain.recall, cues[:2]), chain.recall(cues[2], min_score=-1)
        masks = *(np.array(result.ids) == ids for result in results), chain.recall(cues[3]).found
        rows.append([name, *map(format_percent, masks)])
    header = ["Chain", "Clean", "Cosine 0.8", "Cosine 0.5, min_score=-1", "Random cues found"]
    print_table(f"{KEY_COUNT:,} random keys of {KEY_DIM} dimensions, %", header, rows)


def report_scale() -> None:
    data, images = load_wordnet(), normalise_rows(load_idx_images("train")[0][:20_000])
    tasks = [
        ("WordNet-100k", normalise_rows(data.keys), data.test.vectors, data.test.targets),
        ("Fashion-MNIST, 20,000", images, add_noise(images[:1000], 0.9), np.arange(1000)),
    ]
    for title, keys, cues, targets in tasks:
        report_search(title, keys, cues, targets)


def report_search(title: str, keys: Floats, cues: Floats, targets: Any) -> None:
    """Print how well and how fast each system finds the row `targets[i]` from `cues[i]`."""
    searches, sizes = {"Exact scan, NumPy": lambda rows: scan_keys(keys, rows)}, [keys.nbytes]
    for kind in "chain", "sparse":
        channel = fill_channel(create_channel(keys.shape[1], kind), keys)
        searches[kind] = lambda rows, c=channel: np.array(c.recall(rows, min_score=-1).ids)
        sizes.append(channel.info()["bytes"])
    rows = []
    for (name, search), size in zip(searches.items(), sizes, strict=True):
        batched, single = time_best(
            lambda search=search: search(cues[:500]),
            lambda search=search: [search(cue[None]) for cue in cues[:50]],
        )
        correct = format_percent(search(cues) == targets)
        rows.append([name, correct, 1e6 * batched / 500, 1e6 * single / 50, size / 1e6])
    print_table(title, ["System", "Correct, %", "Batched, µs", "One cue, µs", "MB"], rows)


def report_stores() -> None:
    keys, values = load_wordnet().keys, sample_unit_rows(1000, VALUE_DIM)
    chain, seconds = create_channel(keys.shape[1], value_dim=VALUE_DIM), np.empty(len(keys))
    for row, key in enumerate(keys):
        start_time = time.perf_counter()
        chain.store(key, values[row % 1000], ids=row)
        seconds[row] = time.perf_counter() - start_time
    rows = []
    for start, stop in (0, 1000), (1000, 10_000), (10_000, 50_000), (50_000, len(keys)):
        micros = 1e6 * seconds[start:stop]
        quantiles = np.quantile(micros, [0.5, 0.99, 0.999, 1]).tolist()
        rows.append([f"{start:,} to {stop:,}", micros.mean(), *quantiles, int(sum(micros > 500))])
    header = ["Entries", "Mean", "p50", "p99", "p99.9", "Max", "Stores over 500"]
    print_table("One store a call, WordNet-100k, µs", header, rows)
    ids = list(range(0, len(keys), 10))
    recalled = chain.recall(keys[ids])
    error = np.linalg.norm(recalled.values - values[np.array(ids) % 1000], axis=1).max()
    print(f"Stored keys recalled: {np.mean(np.array(recalled.ids) == ids):.2%}, error {error:.1e}")


def classify_by_centroid(keys: Floats, labels: Any, cues: Floats) -> Any:
    names, codes = np.unique(labels, return_inverse=True)
    sums = np.zeros((len(names), keys.shape[1]), np.float32)
    np.add.at(sums, codes, keys)
    return names[scan_keys(normalise_rows(sums), cues)]


def report_classifiers(title: str, keys: Floats, labels: Any, cues: Floats, expected: Any) -> None:
    """Print each learner's results on `cues`. It should miss those whose label is not trained."""
    is_known, rows = np.isin(expected, labels), []
    for kind, options in ("chain", {}), ("elm", {"max_labels": 5000}):
        channel = create_channel(keys.shape[1], kind, **options)
        seconds = time_once(lambda c=channel: (c.train(keys, labels=labels), c.recall(cues[0])))
        correct = np.array(channel.recall(cues, min_score=-1).labels) == expected
        found = channel.recall(cues).found
        shares = [
            format_percent(mask) if len(mask) else ""
            for mask in (correct[is_known], found[is_known], found[~is_known])
        ]
        rows.append([kind, *shares, seconds, channel.info()["bytes"] / 1e6])
    correct = classify_by_centroid(keys, labels, cues) == expected
    rows.append(["Nearest centroid", format_percent(correct[is_known])])
    header = ["System", "Correct, %", "Found, %", "Untrained found, %", "Fit, s", "MB"]
    print_table(title, header, rows)


def report_many_labels() -> None:
    centres, codes = load_wordnet().keys[:3300], np.arange(9000) % 3000
    keys, cues = (
        rows + centres.std() * rng.standard_normal(rows.shape, np.float32)
        for rows in (centres[codes], centres)
    )
    report_classifiers("3,000 labels", keys, codes, cues, np.arange(3300))


def report_intents(directory: str) -> None:
    train, test = load_banking77(directory, "train"), load_banking77(directory, "test")
    order = rng.permutation(len(train.labels))
    keys, labels, expected = (
        train.vectors[order],
        np.array(train.labels)[order],
        np.array(test.labels),
    )
    report_classifiers("Banking77", keys, labels, test.vectors, expected)
    new_labels = rng.choice(np.unique(labels), 15, replace=False)
    is_old, is_new_cue = ~np.isin(labels, new_labels), np.isin(expected, new_labels)
    report_classifiers("15 intents held out", keys[is_old], labels[is_old], test.vectors, expected)
    for count in 1, 3, 10:
        kept = is_old.copy()
        kept[[row for label in new_labels for row in np.flatnonzero(labels == label)[:count]]] = (
            True
        )
        title, cues = f"15 new intents, rows for each: {count}", test.vectors[is_new_cue]
        report_classifiers(title, keys[kept], labels[kept], cues, expected[is_new_cue])


def main() -> None:
    reports = {"noise": report_noise, "scale": report_scale, "stores": report_stores}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=[*reports, "labels"])
    parser.add_argument("banking77", nargs="?", help="the directory of train.csv and test.csv")
    arguments = parser.parse_args()
    if arguments.section in reports:
        reports[arguments.section]()
    elif arguments.banking77:
        report_many_labels()
        report_intents(arguments.banking77)
    else:
        parser.error("the section labels needs the Banking77 directory")


if __name__ == "__main__":
    main()
