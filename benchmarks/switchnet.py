"""Switch Nets against scikit-learn's MLP of equal parameter count, on Fashion-MNIST.

Set AMSERVE_THREADS=1 and OPENBLAS_NUM_THREADS=1. Select settings with --validate, which evaluates
on the last 10,000 training images instead of the test set.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.neural_network import MLPClassifier

import amserve
from amserve.arrays import Floats, Indices
from benchmarks.timing import print_table, time_best
from examples.sample_data import load_idx_images

EPOCHS = 15
CLASSES = np.arange(10)

type Split = tuple[Floats, Indices]  # images and labels


class Classifier(NamedTuple):
    name: str
    parameter_count: int
    train: Callable[[Floats, Indices], object]
    predict: Callable[[Floats], Any]


def create_switchnet(db: amserve.Database, block: int, seed: int) -> Classifier:
    channel = db.create(f"{block}-{seed}", kind="switchnet", key_dim=784, block=block, seed=seed)
    return Classifier(
        f"`switchnet`, block={block}",
        int(channel.info()["details"]["parameters"]),
        lambda keys, labels: channel.train(keys, labels=labels),
        lambda cues: channel.recall(cues).labels,  # a miss counts as an error
    )


def create_mlp(parameter_count: int, seed: int) -> Classifier:
    unit_count = round(parameter_count / (784 + 1 + 10))
    model = MLPClassifier((unit_count,), shuffle=False, random_state=seed)
    train = partial(model.partial_fit, classes=CLASSES)
    return Classifier(f"MLP, {unit_count} units", unit_count * 795 + 10, train, model.predict)


def measure_classifier(model: Classifier, train: Split, test: Split, seed: int) -> list[float]:
    """Return the accuracy in % after each of `EPOCHS` epochs, then four times in µs per row."""
    (keys, labels), (cues, expected_labels) = train, test
    rng, accuracies, epoch_seconds = np.random.default_rng(seed), [], []
    for _ in range(EPOCHS):
        order = rng.permutation(len(keys))
        shuffled = keys[order], labels[order]
        start_time = time.perf_counter()
        model.train(*shuffled)
        epoch_seconds.append(time.perf_counter() - start_time)
        accuracies.append(100 * np.mean(np.array(model.predict(cues)) == expected_labels))

    batched, train_100, predict_100 = time_best(
        partial(model.predict, cues),
        lambda: [model.train(keys[row : row + 1], labels[row : row + 1]) for row in range(100)],
        lambda: [model.predict(cues[row : row + 1]) for row in range(100)],
    )
    seconds = (
        min(epoch_seconds) / len(keys),
        batched / len(cues),
        train_100 / 100,
        predict_100 / 100,
    )
    return [*accuracies, *(1e6 * duration for duration in seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--blocks", type=int, nargs="+", choices=(4, 1), default=(4, 1))
    parser.add_argument("--draws", type=int, default=3, help="number of seeds")
    arguments = parser.parse_args()
    train = keys, labels = load_idx_images("train")
    if arguments.validate:
        train, test = (keys[:50_000], labels[:50_000]), (keys[50_000:], labels[50_000:])
    else:
        test = load_idx_images("t10k")

    results: dict[tuple[str, int], list[list[float]]] = {}
    with amserve.open() as db:
        for seed in range(arguments.draws):
            for block in arguments.blocks:
                net = create_switchnet(db, block, seed)
                for model in (net, create_mlp(net.parameter_count, seed)):
                    result = measure_classifier(model, train, test, seed)
                    results.setdefault(model[:2], []).append(result)
    # The best accuracy of the first MLP, which has as many parameters as the first Switch Net.
    target = np.array(list(results.values())[1])[:, :EPOCHS].mean(axis=0).max()
    rows = []
    for (name, parameter_count), trials in results.items():
        accuracies, times = np.split(np.array(trials), [EPOCHS], axis=1)
        means, final, times = accuracies.mean(axis=0), accuracies[:, -1], times.min(axis=0)
        summary = f"{final.mean():.1f} ({final.min():.1f}–{final.max():.1f})"
        epochs = np.flatnonzero(means >= target) + 1
        seconds = epochs[0] * len(train[0]) * times[0] / 1e6 if len(epochs) else "not reached"
        rows.append((name, f"{parameter_count:,}", means[0], means[4], summary, seconds, *times))
    header = (
        "Model",
        "Parameters",
        "1 epoch",
        "5",
        f"{EPOCHS} (range)",
        f"Seconds to {target:.1f}",
    )
    time_header = ("Train, batched", "Recall, batched", "Train, one", "Recall, one")
    print_table("Accuracy in %, and µs per row", (*header, *time_header), rows)


if __name__ == "__main__":
    main()
