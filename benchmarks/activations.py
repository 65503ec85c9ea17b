"""Capacity and accuracy of CReLU, decoupled CReLU and binary switching at equal weight counts.

The memories are the `elm` presets AMChannelG, AMChannelSW and AMChannelB. Nothing is timed.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import amserve
from amserve.arrays import Doubles, Floats
from amserve.learning.features import Activation, RandomFeatures
from amserve.learning.scaling import KeyScaler
from benchmarks.timing import print_table
from examples.sample_data import load_idx_images
from tests.support.vectors import normalise_rows

KEY_DIM = 256
SEED_COUNT = 7
MAX_EPOCHS = 3000
TARGET_RMSE = 0.01
LEARNING_RATES = (0.1, 0.25, 0.5, 1.0, 1.3)
PRESETS = {"crelu": "AMChannelG", "decoupled": "AMChannelSW", "binary": "AMChannelB"}
# Takes an activation and a seed.
type Metric = Callable[[Activation, int], float]


def generate_unit_keys(row_count: int, seed: Sequence[int]) -> Floats:
    rng = np.random.default_rng(seed)
    return normalise_rows(rng.standard_normal((row_count, KEY_DIM), np.float32))


def generate_pairs(pair_count: int, seed: int) -> tuple[Floats, Floats]:
    """Return random unit keys and random targets of ±1."""
    targets = np.random.default_rng([seed, 1]).choice(np.float32([-1, 1]), pair_count)
    return generate_unit_keys(pair_count, [seed, 0]), targets


def compute_features(keys: Floats, activation: Activation, seed: int) -> Doubles:
    layer = RandomFeatures(KEY_DIM, 2 * KEY_DIM, activation, bias=False, seed=seed)
    return layer(keys, KeyScaler.identity(KEY_DIM))[0].astype(np.float64)


def count_epochs(
    pair_count: int, rate: float, max_epochs: int, activation: Activation, seed: int
) -> float:
    """Return the epochs of normalised LMS needed to reach `TARGET_RMSE`, within 10%, or inf."""
    keys, targets = generate_pairs(pair_count, seed)
    with amserve.open() as db:
        options = {"trainer": "gradient", "width": 2 * KEY_DIM, "rate": rate, "seed": seed}
        channel = db.create("c", preset=PRESETS[activation], key_dim=KEY_DIM, **options)
        epoch_count = 0
        while epoch_count < max_epochs:
            increment = min(max(epoch_count // 10, 1), max_epochs - epoch_count)
            channel.train(np.tile(keys, (increment, 1)), np.tile(targets, increment))
            epoch_count += increment
            if np.sqrt(np.mean((channel.recall(keys).values[:, 0] - targets) ** 2)) < TARGET_RMSE:
                return epoch_count
    return math.inf


def measure_gradient_capacity(activation: Activation, seed: int) -> float:
    """Return the largest pair count that converges within 100 epochs at some learning rate."""

    def converges(pair_count: int) -> bool:
        epochs = (count_epochs(pair_count, rate, 100, activation, seed) for rate in LEARNING_RATES)
        return any(map(math.isfinite, epochs))

    descending_counts = range(4 * KEY_DIM - 1, 1, -1)
    return descending_counts.start - bisect.bisect_left(descending_counts, True, key=converges)


def measure_exact_capacity(activation: Activation, seed: int) -> float:
    """Return the rank of the feature matrix: the number of pairs that can have any targets."""
    features = compute_features(generate_pairs(4 * KEY_DIM, seed)[0], activation, seed)
    return np.linalg.matrix_rank(features, rtol=1e-5)


def measure_sign_accuracy(
    pair_count: int, cosine: float, activation: Activation, seed: int
) -> float:
    """Return the % of correct signs for noisy cues, with the minimum-norm weights (LMS's limit)."""
    keys, targets = generate_pairs(pair_count, seed)
    weights = np.linalg.lstsq(compute_features(keys, activation, seed), targets)[0]
    noise = generate_unit_keys(8 * pair_count, [seed, 2])
    cues = cosine * np.tile(keys, (8, 1)) + math.sqrt(1 - cosine**2) * noise
    outputs = compute_features(cues, activation, seed) @ weights
    return 100 * np.mean(outputs * np.tile(targets, 8) > 0)


def measure_image_accuracy(splits: Any, trainer: str, activation: Activation, seed: int) -> float:
    """Return the test accuracy in % after one pass over 10,000 training images."""
    (keys, labels), (cues, test_labels) = splits
    rows = np.random.default_rng(seed).permutation(len(keys))[:10_000]
    with amserve.open() as db:
        options = {"activation": activation, "trainer": trainer, "bias": False, "seed": seed}
        channel = db.create("c", kind="elm", key_dim=784, width=2048, **options)
        channel.train(keys[rows], labels=labels[rows])
        return 100 * np.mean(channel.recall(cues, min_score=-1).labels == test_labels)


def summarise_metric(metric: Metric, activation: Activation) -> str:
    """Return the median and range of `metric` over `SEED_COUNT` seeds, as text."""

    def format_value(value: float) -> str:
        if value == math.inf:
            return f">{MAX_EPOCHS:,}"
        return f"{value:,.1f}" if isinstance(value, float) else f"{value:,}"

    values = sorted(metric(activation, seed) for seed in range(SEED_COUNT))
    low, median, high = (format_value(values[index]) for index in (0, SEED_COUNT // 2, -1))
    return median if low == high else f"{median} ({low}–{high})"


def main() -> None:
    splits = load_idx_images("train"), load_idx_images("t10k")
    metrics: dict[str, Metric] = {
        f"Epochs, {count} pairs, rate {rate}": partial(count_epochs, count, rate, MAX_EPOCHS)
        for count, rate in ((64, 0.25), (64, 1.0), *((256, rate) for rate in LEARNING_RATES))
    }
    metrics["Capacity in 100 epochs, at the best rate"] = measure_gradient_capacity
    metrics["Capacity of an exact solve"] = measure_exact_capacity
    for count in (32, 128, 256):
        for cosine in (0.95, 0.8):
            name = f"Correct signs in %, {count} pairs, cue cosine {cosine}"
            metrics[name] = partial(measure_sign_accuracy, count, cosine)
    for trainer in ("gradient", "ridge"):
        metrics[f"Fashion-MNIST in %, `{trainer}`"] = partial(
            measure_image_accuracy, splits, trainer
        )
    rows = [(name, *(summarise_metric(m, a) for a in PRESETS)) for name, m in metrics.items()]
    header = ("", "CReLU", "Decoupled CReLU", "Binary")
    print_table(f"Median (range) of {SEED_COUNT} seeds", header, rows)


if __name__ == "__main__":
    main()
