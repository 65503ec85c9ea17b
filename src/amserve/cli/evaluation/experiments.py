"""The error-correction and generalisation experiments, and their results.

The field names of the dataclasses are those of `amserve evaluate --json`.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import amserve
from amserve.arrays import Doubles, Floats
from amserve.cli.evaluation.datasets import Dataset
from amserve.cli.evaluation.learners import FittedModel, Learner, search_inner_product

VALUE_DIM = 64  # of the random values in the error-correction experiment
_CUE_COUNT = 1000  # for each noise level
_Z_95 = 1.96  # two-sided 95% quantile of the normal distribution


@dataclass
class TrialResult:
    """Costs of one learner at one dataset size."""

    name: str
    baseline: bool
    rows: int  # number of rows stored or trained on
    failure: str | None = None  # error message, if the learner could not fit them
    how: str | None = None  # FittedModel.method
    refused: int = 0  # FittedModel.rejected_count
    learn_micros: float | None = None  # per row
    recall_micros: float | None = None  # per cue, in one batch; the minimum over all batches
    bytes: int | None = None

    def time_prediction(self, model: FittedModel, cues: Floats) -> NDArray[Any]:
        """Return the predictions of `model` for `cues` (cue_count, key_dim), and record costs."""
        start_time = time.perf_counter()
        predictions = model.predict(cues)
        micros = (time.perf_counter() - start_time) / len(cues) * 1e6
        self.recall_micros = min(micros, self.recall_micros or micros)
        self.how, self.refused, self.bytes = model.method, model.rejected_count, model.nbytes
        self.learn_micros = model.fit_seconds / self.rows * 1e6
        return predictions


@dataclass
class CorrectionResult(TrialResult):
    """Error-correction metrics. Each list has one item for each noise level."""

    right: list[float] = field(default_factory=list)  # fraction nearest to the expected value
    error: list[float] = field(default_factory=list)  # RMS error; predicting zero gives 1


@dataclass
class GeneralisationResult(TrialResult):
    """Test-set metrics."""

    error: float | None = None  # misclassification rate, or RMS error of values
    margin: float | None = None  # half-width of the 95% confidence interval


@dataclass
class Report:
    """All results of one evaluation, in ascending order of dataset size."""

    source: str
    key_dim: int
    noise: Sequence[float]
    target: str | None = None  # "labels" or "values"
    held_out: int = 0  # number of test rows
    correction: list[CorrectionResult] = field(default_factory=list)
    generalisation: list[GeneralisationResult] = field(default_factory=list)

    @property
    def median_noise_index(self) -> int:
        """Index of the noise level that is shown where only one fits."""
        return len(self.noise) // 2


def select_largest_trials[R: TrialResult](results: Sequence[R]) -> list[R]:
    """Return the `results` for the last, and therefore largest, dataset size."""
    return [result for result in results if result.rows == results[-1].rows]


def evaluate_correction(
    learners: Sequence[Learner], pool: Dataset, loads: list[int], noise: Sequence[float], seed: int
) -> Iterator[CorrectionResult]:
    """Assign random ±1 values to keys, and yield each learner's accuracy on noisy cues.

    Args:
        learners: The learners to compare.
        pool: Distinct keys from which entries are drawn.
        loads: Numbers of entries.
        noise: Standard deviations of the Gaussian cue noise, relative to each column's in `pool`.
        seed: Seed of the entries, values and noise.
    """
    key_std = pool.compute_key_std()
    for load in loads:
        rng = np.random.default_rng([seed, load])
        values = rng.choice(np.array([-1, 1], np.float32), (load, VALUE_DIM))
        entries = Dataset(pool.keys[rng.permutation(len(pool))[:load]], values)
        expected = np.resize(rng.permutation(load), _CUE_COUNT)
        unit_noise = key_std * rng.standard_normal((_CUE_COUNT, len(key_std)), np.float32)
        for learner in learners:
            result = CorrectionResult(learner.name, learner.is_baseline, load)
            try:
                with amserve.open() as db:
                    model = learner.fit(entries, "memorise", db)
                    for level in noise:
                        cues = entries.keys[expected] + np.float32(level) * unit_noise
                        recalled = result.time_prediction(model, cues)
                        is_nearest = search_inner_product(recalled, values) == expected
                        result.right.append(float((is_nearest & recalled.any(axis=1)).mean()))
                        result.error.append(_compute_rms_error(recalled, values[expected])[0])
            except amserve.AmserveError as error:
                result = CorrectionResult(learner.name, learner.is_baseline, load, str(error))
            yield result


def evaluate_generalisation(
    learners: Sequence[Learner], train_set: Dataset, test_set: Dataset, sizes: Sequence[int]
) -> Iterator[GeneralisationResult]:
    """Fit prefixes of `train_set` from scratch, and yield each learner's error on `test_set`.

    Args:
        learners: The learners to compare.
        train_set: Keys and targets to fit.
        test_set: Keys and targets to predict.
        sizes: Prefix lengths, in rows.
    """
    assert test_set.targets is not None
    compute_error = _compute_error_rate if test_set.has_labels else _compute_rms_error
    for size, learner in product(sizes, learners):
        result = GeneralisationResult(learner.name, learner.is_baseline, size)
        try:
            with amserve.open() as db:
                model = learner.fit(train_set[:size], "generalise", db)
                for _ in range(2):  # the first run warms the caches
                    predictions = result.time_prediction(model, test_set.keys)
            result.error, result.margin = compute_error(predictions, test_set.targets)
        except amserve.AmserveError as error:
            result.failure = str(error)
        yield result


def _compute_error_rate(predicted: NDArray[Any], expected: NDArray[Any]) -> tuple[float, float]:
    """Return the misclassification rate and its 95% margin, which is nonzero even with no errors.

    Agresti and Coull, 1998, "Approximate is better than 'exact' for interval estimation of
    binomial proportions".
    """
    error_count, count = int((predicted != expected).sum()), len(expected)
    adjusted_rate = (error_count + 2) / (count + 4)
    return error_count / count, _Z_95 * (adjusted_rate * (1 - adjusted_rate) / (count + 4)) ** 0.5


def _compute_rms_error(predicted: NDArray[Any], expected: NDArray[Any]) -> tuple[float, float]:
    """Return the RMS error and its 95% margin by the delta method."""
    row_mse: Doubles = np.square(predicted - expected, dtype=np.float64).mean(axis=1)
    rms = float(row_mse.mean() ** 0.5)
    return rms, float(_Z_95 * row_mse.std() / len(row_mse) ** 0.5 / (2 * rms)) if rms else 0.0
