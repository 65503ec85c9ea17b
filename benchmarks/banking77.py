"""`elm` as an intent classifier on Banking77, against logistic regression and nearest neighbours.

Usage: python -m benchmarks.banking77 DIRECTORY, where DIRECTORY holds train.csv and test.csv.
"""

import sys
import time
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

import amserve
from amserve.arrays import Floats
from benchmarks.timing import format_percent, print_table, time_best
from examples.sample_data import load_banking77

type Labels = NDArray[Any]
BATCH_SIZE = 256
HELD_OUT_INTENTS = 15
CORRECTION_COUNT = 50


def fit_channel(keys: Floats, labels: Labels) -> amserve.Channel:
    """Return a default channel after one pass and one recall, which triggers the solve."""
    channel = amserve.open().create("intents", "elm", key_dim=keys.shape[1])
    for start in range(0, len(keys), BATCH_SIZE):
        channel.train(keys[start : start + BATCH_SIZE], labels=labels[start : start + BATCH_SIZE])
    channel.recall(keys[0])
    return channel


def get_correct_mask(channel: amserve.Channel, cues: Floats, expected: Labels) -> NDArray[np.bool_]:
    return np.array(channel.recall(cues, min_score=-1).labels) == expected


def report_accuracy(keys: Floats, labels: Labels, cues: Floats, expected: Labels) -> float:
    """Print accuracy, fit time and recall latency. Return the seconds of one `elm` fit."""
    peer = LogisticRegression(alpha=1 / 30, max_iter=1000)
    order = np.argsort(labels, kind="stable")
    fits = (partial(fit_channel, keys, labels), partial(peer.fit, keys, labels))
    with threadpool_limits(1):
        serial_times = time_best(*fits)
    # Not interleaved, because one model's idle BLAS threads would spin during the other's fit.
    parallel_times = [time_best(fit)[0] for fit in fits]
    channel, sorted_channel = fit_channel(keys, labels), fit_channel(keys[order], labels[order])
    accuracy = [
        format_percent(get_correct_mask(c, cues, expected)) for c in (channel, sorted_channel)
    ]
    peer_accuracy = format_percent(peer.predict(cues) == expected)
    header = ["Model", "Shuffled, %", "Sorted, %", "Fit on all cores, s", "Fit on 1 BLAS thread, s"]
    rows = [
        ["elm", *accuracy, parallel_times[0], serial_times[0]],
        ["LogisticRegression(alpha=1/30)", peer_accuracy, "", parallel_times[1], serial_times[1]],
    ]
    print_table("One pass", header, rows)
    single, batch = time_best(partial(channel.recall, cues[0]), partial(channel.recall, cues))
    print(f"Recall: {1e6 * single:.0f} µs for one cue, {1e6 * batch / len(cues):.1f} µs batched\n")
    return parallel_times[0]


def report_open_set(keys: Floats, labels: Labels, cues: Floats, expected: Labels) -> None:
    """Print how well scores separate trained intents from held-out ones."""
    rows, intents = [], np.unique(labels)
    for seed in range(5):
        held_out = np.random.default_rng(seed).choice(intents, HELD_OUT_INTENTS, replace=False)
        is_trained, is_known = ~np.isin(labels, held_out), ~np.isin(expected, held_out)
        result = fit_channel(keys[is_trained], labels[is_trained]).recall(cues)
        nearest = (cues @ keys[is_trained].T).max(axis=1)
        aurocs = [f"{roc_auc_score(is_known, scores):.3f}" for scores in (result.scores, nearest)]
        miss_rates = [format_percent(~result.found[mask]) for mask in (is_known, ~is_known)]
        rows.append([seed, *aurocs, *miss_rates])
    header = ["Seed", "AUROC, elm", "AUROC, nearest", "Known missed, %", "Held out missed, %"]
    print_table(f"{HELD_OUT_INTENTS} intents held out of training", header, rows)


def report_corrections(
    channel: amserve.Channel, cues: Floats, expected: Labels, fit_seconds: float
) -> None:
    """Store the correct label for misclassified cues; print the cost and effect on other cues."""
    before = get_correct_mask(channel, cues, expected)
    errors = np.random.default_rng(0).choice(np.flatnonzero(~before), CORRECTION_COUNT, False)
    start_time = time.perf_counter()
    for row in errors:
        channel.store(cues[row], labels=str(expected[row]))
        channel.recall(cues[row])
    seconds = (time.perf_counter() - start_time) / len(errors)
    after = get_correct_mask(channel, cues, expected)
    others = [format_percent(np.delete(correct, errors)) for correct in (before, after)]
    header = [
        "Fixed",
        "Others before, %",
        "Others after, %",
        "Store and recall, ms",
        "Of a full fit",
    ]
    row = [after[errors].sum(), *others, 1e3 * seconds, f"1/{fit_seconds / seconds:.0f}"]
    print_table(f"{CORRECTION_COUNT} sequential corrections", header, [row])


def main(directory: str) -> None:
    train, test = load_banking77(directory, "train"), load_banking77(directory, "test")
    order = np.random.default_rng(0).permutation(len(train.labels))
    keys, labels = train.vectors[order], np.array(train.labels)[order]
    cues, expected = test.vectors, np.array(test.labels)
    fit_seconds = report_accuracy(keys, labels, cues, expected)
    report_corrections(fit_channel(keys, labels), cues, expected, fit_seconds)
    report_open_set(keys, labels, cues, expected)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
