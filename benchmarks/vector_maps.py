"""Held-out error of vector-to-vector maps: `total` and `elm` on defaults, beside ridge regression.

    python -m benchmarks.vector_maps BANKING77_DIRECTORY [--rows 3000]

Each figure is the mean squared error over that of predicting the mean. Banking77 has the sentences
whose embeddings are mapped; its rows are sorted by intent, and one task keeps that order.
"""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.linear_model import RidgeCV

import amserve
from amserve.arrays import Floats
from amserve.memories.base import Query, TrainBatch
from amserve.memories.total import Total, TotalOptions, TotalRecallOptions
from amserve.memories.total.linear import LinearTrainer
from amserve.memories.total.options import Layout
from benchmarks.timing import print_table
from examples.sample_data import E5_MODEL_NAME, load_banking77, load_idx_images

TEST_ROWS = 1000
IMAGE_NOISE = 0.3  # standard deviation, for pixels in [0, 1]


class Task(NamedTuple):
    name: str
    keys: Floats
    values: Floats
    is_sorted: bool = False


def iter_tasks(directory: str, rng: np.random.Generator) -> Iterator[Task]:
    minilm = load_banking77(directory, "train").vectors
    e5 = load_banking77(directory, "train", E5_MODEL_NAME).vectors
    images = load_idx_images("t10k")[0]
    rotation = np.linalg.qr(rng.standard_normal((384, 384)))[0].astype(np.float32)
    noise = IMAGE_NOISE * rng.standard_normal(images.shape, np.float32)
    yield Task("Half of an embedding to the other half", minilm[:, :192], minilm[:, 192:])
    yield Task("The same, sorted by intent", minilm[:, :192], minilm[:, 192:], is_sorted=True)
    yield Task("MiniLM to e5-small", minilm, e5)
    yield Task("Noisy to clean Fashion-MNIST", images + noise, images)
    yield Task("A rotated copy", minilm, minilm @ rotation)
    table, targets = map(np.float32, make_friedman1(len(images), noise=1, random_state=1))
    yield Task("Friedman 1, a non-linear table", np.asarray(table), np.reshape(targets, (-1, 1)))


def predict_channel(keys: Floats, values: Floats, cues: Floats, kind: str, **options: Any) -> Any:
    with amserve.open() as db:
        channel = db.create("c", kind, key_dim=keys.shape[1], value_dim=values.shape[1], **options)
        channel.train(keys, values)
        return channel.recall(cues).values


def predict_linear_term(keys: Floats, values: Floats, cues: Floats) -> Any:
    """Return the predictions of a default `total` whose AMTotal term has a share of zero."""
    options = TotalOptions(key_dim=keys.shape[1], value_dim=values.shape[1])
    trained, linear = Total(options), Total(options)
    trained.stage_train(TrainBatch(keys, values, None, None), False)()
    arrays = trained.export_state() | {"residual_shares": np.zeros(values.shape[1])}
    linear.load_state(arrays, np.empty(0, np.int64), 0)
    return np.squeeze(linear.recall(cues, Query(1, TotalRecallOptions(), 0, None, 0)).values, 1)


def measure_task(task: Task, row_count: int, rng: np.random.Generator) -> list[object]:
    test, train = np.split(rng.permutation(len(task.keys))[: TEST_ROWS + row_count], [TEST_ROWS])
    train = np.sort(train) if task.is_sorted else train
    data = task.keys[train], task.values[train], task.keys[test]
    ridge = RidgeCV(np.logspace(-6, 4, 21)).fit(*(np.float64(array) for array in data[:2]))
    predictions = (
        ridge.predict(data[2]).reshape(TEST_ROWS, -1),
        predict_channel(*data, "total"),
        predict_linear_term(*data),
        predict_channel(*data, "total", linear=False),
        predict_channel(*data, "elm"),
    )
    variance = np.square(task.values[test] - data[1].mean(axis=0)).mean()
    errors = (np.square(task.values[test] - each).mean() / variance for each in predictions)
    return [task.name, *(f"{error:.4f}" for error in errors)]


def list_memory_rows() -> Iterator[list[object]]:
    """Yield the MiB that training an n → n map needs, with and without the linear term."""
    for width in (512, 2048, 8192, 16384, 65536):
        options = TotalOptions(key_dim=width)
        layout = Layout(options)
        sizes = LinearTrainer.estimate_bytes(options), 8 * layout.density * width
        default = "yes" if layout.has_linear_term else "no"
        yield [width, default, *(size / 2**20 for size in sizes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="has Banking77's train.csv")
    parser.add_argument("--rows", type=int, default=3000, help="training rows, from 512 to 9,000")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    print_table(
        f"Held-out MSE over that of the mean, {arguments.rows:,} training pairs",
        ["", "RidgeCV", "total", "its linear term", "linear=False", "elm"],
        [measure_task(task, arguments.rows, rng) for task in iter_tasks(arguments.directory, rng)],
    )
    header = ["n", "linear by default", "with the linear term", "AMTotal weights"]
    print_table("MiB to train an n → n map", header, list_memory_rows())


if __name__ == "__main__":
    main()
