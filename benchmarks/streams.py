"""Prequential (test-then-train) evaluation on raw columns: `elm`, River and Vowpal Wabbit."""

import itertools
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import vowpalwabbit
from river import datasets, forest, linear_model, optim, preprocessing

import amserve
from amserve.adapters.river import ElmClassifier, ElmRegressor
from benchmarks.timing import print_table

type Stream = list[tuple[Any, Any]]
type ModelFactory = Callable[[], Any]
DRIFT_ROWS = 12_000


class ChannelModel:
    """River's model interface over a channel, for NumPy rows."""

    def __init__(self, key_dim: int) -> None:
        self._channel = amserve.open().create("stream", "elm", key_dim=key_dim)

    def predict_one(self, x: Any) -> Any:
        return self._channel.recall(x, min_score=-1).labels

    def learn_one(self, x: Any, y: Any) -> None:
        self._channel.train(x, labels=y)


class VowpalWabbitModel:
    """River's model interface over Vowpal Wabbit, for preformatted input lines."""

    def __init__(self, flags: str) -> None:
        self._workspace = vowpalwabbit.Workspace(f"--quiet {flags}")
        self.predict_one = self._workspace.predict

    def learn_one(self, x: str, y: float) -> None:
        self._workspace.learn(f"{y} {x}")


def prepend_scaler(factory: ModelFactory, *args: Any, **kwargs: Any) -> ModelFactory:
    return lambda: preprocessing.StandardScaler() | factory(*args, **kwargs)


def run_prequential(factory: ModelFactory, stream: Stream, repeats: int = 1) -> tuple[Any, float]:
    """Return the predictions, and the minimum µs per row over `repeats` passes."""
    best_seconds = np.inf
    for _ in range(repeats):
        model, predictions = factory(), []
        start_time = time.perf_counter()
        for x, y in stream:
            predictions.append(model.predict_one(x))
            model.learn_one(x, y)
        best_seconds = min(best_seconds, time.perf_counter() - start_time)
    return predictions, 1e6 * best_seconds / len(stream)


def compare_classifiers(name: str, stream: Stream) -> None:
    arrays = [(np.array(list(x.values()), np.float32), str(y)) for x, y in stream]
    models: list[tuple[str, ModelFactory, Stream]] = [
        ("elm", partial(ChannelModel, len(stream[0][0])), arrays),
        ("elm, River adapter", ElmClassifier, stream),
        ("ARFClassifier", partial(forest.ARFClassifier, seed=0), stream),
        ("Scaled softmax", prepend_scaler(linear_model.SoftmaxRegression), stream),
    ]
    rows = []
    for title, factory, inputs in models:
        predictions, microseconds = run_prequential(factory, inputs, repeats=5)
        correct = [label == y for label, (_, y) in zip(predictions, inputs, strict=True)]
        rows.append([title, 100 * float(np.mean(correct)), microseconds])
    print_table(name, ["Model", "Accuracy, %", "µs per row"], rows)


def compare_regressors(name: str, stream: Stream, half_life: int | None = None) -> None:
    """Print each model's error. The linear peers get their best hyperparameters on `stream`."""
    lines = [("|x " + " ".join(f"{k}:{v}" for k, v in x.items()), y) for x, y in stream]
    linear_grid = [
        prepend_scaler(linear_model.LinearRegression, optim.SGD(rate), intercept_lr=intercept_rate)
        for rate, intercept_rate in itertools.product((0.003, 0.01), (0.01, 0.1))
    ]
    flag_grid = itertools.product(("-l 0.5", "-l 2", "-l 10", "--coin"), ("", " -q xx"))
    models: list[tuple[str, Iterable[ModelFactory], Stream]] = [
        ("elm, River adapter", [ElmRegressor], stream),
        ("Scaled ARFRegressor", [prepend_scaler(forest.ARFRegressor, seed=0)], stream),
        ("Scaled LinearRegression", linear_grid, stream),
        ("Vowpal Wabbit", [partial(VowpalWabbitModel, "".join(f)) for f in flag_grid], lines),
    ]
    if half_life:
        factory = partial(ElmRegressor, half_life=half_life)
        models.insert(1, (f"elm, River adapter, half_life={half_life}", [factory], stream))
    targets, rows = np.array([y for _, y in stream]), []
    for title, factories, inputs in models:
        results = (run_prequential(factory, inputs) for factory in factories)
        rows.append([title, *min((float(np.abs(targets - y).mean()), us) for y, us in results)])
    print_table(name, ["Model", "Mean absolute error", "µs per row"], rows)


def main() -> None:
    for dataset in (datasets.Phishing, datasets.Bananas, datasets.ImageSegments):
        compare_classifiers(dataset.__name__, list(dataset()))
    for dataset in (datasets.TrumpApproval, datasets.ChickWeights):
        compare_regressors(dataset.__name__, list(dataset()))
    change_points = (DRIFT_ROWS // 3, 2 * DRIFT_ROWS // 3)
    drift = datasets.synth.FriedmanDrift("gra", position=change_points, seed=0).take(DRIFT_ROWS)
    compare_regressors("FriedmanDrift, two abrupt changes", list(drift), half_life=500)


if __name__ == "__main__":
    main()
