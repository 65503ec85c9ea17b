"""`amserve evaluate` on real datasets, with a multilayer perceptron as a further baseline.

python -m benchmarks.choosing banking77 DIRECTORY [PLOT]
python -m benchmarks.choosing fashion [PLOT]
"""

import sys
import tempfile
import time
import warnings

import numpy as np
from sklearn.neural_network import MLPClassifier

from amserve.cli import main as run_cli
from amserve.cli.evaluation.datasets import Dataset
from examples.sample_data import load_banking77, load_idx_images

FASHION_ROW_COUNT = 20_000


def compare_learners(train_set: Dataset, test_set: Dataset, plot_path: str | None = None) -> None:
    """Print the tables of `amserve evaluate`, then the perceptron's results on the same rows."""
    with tempfile.TemporaryDirectory() as directory:
        paths = f"{directory}/train.npz", f"{directory}/test.npz"
        for path, dataset in zip(paths, (train_set, test_set), strict=True):
            np.savez(path, keys=dataset.keys, labels=dataset.targets)
        flags = ["--plot", plot_path] if plot_path else []
        run_cli(["evaluate", paths[0], "--test", paths[1], *flags], standalone_mode=False)

    test_set = test_set.drop_keys_of(train_set)
    network = MLPClassifier((256,), max_iter=30, random_state=0)
    start_time = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # ConvergenceWarning after 30 epochs
        network.fit(train_set.keys, train_set.targets)
    fit_end_time = time.perf_counter()
    error = 1 - network.score(test_set.keys, test_set.targets)
    print(
        f"\nscikit-learn MLP, 256 units, 30 epochs: error {100 * error:.1f}%, "
        f"{(fit_end_time - start_time) / len(train_set) * 1e6:.0f} µs to learn, "
        f"{(time.perf_counter() - fit_end_time) / len(test_set) * 1e6:.1f} µs to recall, "
        f"{sum(weights.nbytes for weights in network.coefs_) / 1e6:.2f} MB"
    )


def main(dataset_name: str, *arguments: str) -> None:
    if dataset_name == "banking77":
        splits = (load_banking77(arguments[0], split) for split in ("train", "test"))
        compare_learners(*(Dataset(s.vectors, np.array(s.labels)) for s in splits), *arguments[1:])
    else:
        train_set = Dataset(*load_idx_images("train"))[:FASHION_ROW_COUNT]
        compare_learners(train_set, Dataset(*load_idx_images("t10k")), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
