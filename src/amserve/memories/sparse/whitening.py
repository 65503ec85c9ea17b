"""Partial PCA whitening, which balances the lengths of the posting lists.

A common offset or a few dominant components, as in images, make all keys activate the same units.
Scaling those components down shortens the lists, but lowers a cue's signal-to-noise ratio. Several
transforms are therefore evaluated on a sample, and the one with the lowest estimated search cost is
selected. No BLAS is used, because its rounding differs between machines.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from amserve.arrays import Doubles, Floats
from amserve.kernels.algebra import compute_inner_products, orthonormalise
from amserve.kernels.sparse_encoder import MAX_RANK
from amserve.kernels.transform import aligned_copy, generate_sign_table
from amserve.memories.sparse.baseline import compute_moments, round_vector
from amserve.runtime.steps import Steps, run_steps

_PROBE_COUNT = 48  # held-out keys that serve as cues
_LIST_ACCESS_COST = 30  # in postings
_EPSILON = 1e-16
_PRODUCT_STEPS = 4  # makes a step of a matrix product about as long as the other steps of a fit
_MAX_ROW_SHARE = 1 / 3  # of the sample's energy along an axis
# Without the residual, later keys that differ only in it would be missed.
_TRUNCATION_PENALTY = 1.3


@dataclass
class WhiteningTransform:
    """Scales a direction along orthonormal axes, and keeps or drops the residual.

    Attributes:
        axes: (rank, key_dim): the mean direction, then the principal components.
        gains: (rank,) scale factors in [0, 1].
        keeps_residual: Whether the component orthogonal to `axes` is part of the output.
        fold_frequency: Frequency of a triangle wave applied to the features, or 0 for none. With
            very few effective dimensions, the units of largest norm would otherwise always win.
    """

    axes: Floats
    gains: Floats
    keeps_residual: bool
    fold_frequency: float = 0

    def __post_init__(self) -> None:
        self.axes, self.gains = aligned_copy(self.axes), aligned_copy(self.gains)

    @property
    def output_dim(self) -> int:
        return self.axes.shape[1] if self.keeps_residual else len(self.axes)


def fit_whitening(sample: Floats, entry_count: int) -> WhiteningTransform:
    """Return the best transform for `entry_count` keys, from a shuffled `sample` of directions."""
    return run_steps(fit_whitening_in_steps(sample, entry_count))


def fit_whitening_in_steps(sample: Floats, entry_count: int) -> Steps[WhiteningTransform]:
    """Compute the result of `fit_whitening`."""
    split, dim = len(sample) // 2, sample.shape[1]
    axes = yield from _compute_principal_axes(sample[:split], min(MAX_RANK, dim, split // 4))
    model = _CostModel(sample[split:], entry_count)
    yield from model.project_keys(axes)
    candidates, costs = list(model.generate_candidates()), []
    for candidate in candidates:
        yield
        costs.append(model.estimate_cost(*candidate))
    gains, keeps_residual = candidates[costs.index(min(costs))]
    effective_dim = model.compute_effective_dim(gains, keeps_residual)
    fold_frequency = 20 / max(effective_dim, 1) if effective_dim < 12 else 0
    return WhiteningTransform(axes[: len(gains)], gains, keeps_residual, fold_frequency)


def _compute_principal_axes(sample: Floats, rank: int) -> Steps[Floats]:
    """Return the mean direction, then `rank` − 1 approximate principal components.

    Uses randomised subspace iteration (Halko, Martinsson and Tropp, 2011, "Finding Structure with
    Randomness"). The axes outlive the removal of a single row, so they must not reveal one: the
    mean is rounded to its standard error, and a component that one row dominates is zero.
    """
    exact_mean, variance = compute_moments(sample)
    mean = round_vector(exact_mean, variance / len(sample))[None]
    orthonormalise(mean)
    yield
    # Project out the mean first: the rounding error of a large offset would dominate other axes.
    sample = aligned_copy(sample - compute_inner_products(sample, mean) * mean)
    yield
    columns = aligned_copy(sample.T)
    yield
    coefficients = generate_sign_table(rank, len(sample), 0)
    for _ in range(3):
        axes = yield from multiply_in_steps(coefficients, columns)
        axes[0] = mean
        orthonormalise(axes)
        coefficients = yield from multiply_in_steps(axes, sample)
    energies = np.square(coefficients[1:])
    axes[1:][energies.max(axis=1) > _MAX_ROW_SHARE * energies.sum(axis=1)] = 0
    return axes


def multiply_in_steps(left: Floats, right: Floats) -> Steps[Floats]:
    """Compute the inner product of each row of `left` with each row of `right`."""
    blocks = []
    for block in np.array_split(left, _PRODUCT_STEPS):
        yield
        blocks.append(compute_inner_products(block, right))
    yield
    return aligned_copy(np.concatenate(blocks))


class _CostModel:
    """Evaluates transforms on held-out `keys`, split into coordinates on axes and a residual."""

    def __init__(self, keys: Floats, entry_count: int) -> None:
        self.keys, self.entry_count, self.dim = aligned_copy(keys), entry_count, keys.shape[1]

    def project_keys(self, axes: Floats) -> Steps[None]:
        """Compute the statistics that the other methods need."""
        keys = self.keys
        self.coordinates = coordinates = yield from multiply_in_steps(keys, axes)
        self.variances: Doubles = np.mean(coordinates.astype(np.float64) ** 2, axis=0) + _EPSILON
        projections = yield from multiply_in_steps(coordinates, aligned_copy(axes.T))
        residuals = aligned_copy(keys - projections)
        yield
        self.residual_products = compute_inner_products(residuals[:_PROBE_COUNT], residuals)
        self.residual_energies = np.sum(residuals**2, axis=1)
        self.residual_variance = float(self.residual_energies.mean()) + _EPSILON
        yield
        centred = aligned_copy(keys - keys.mean(axis=0))
        energies = np.sum(centred**2, axis=1)
        yield
        products = compute_inner_products(centred[:_PROBE_COUNT], centred)
        squared_distances = energies[:_PROBE_COUNT, None] + energies - 2 * products
        self.is_duplicate = squared_distances <= 1e-4 * energies[:_PROBE_COUNT, None]
        self.min_squared_distances = np.where(self.is_duplicate, 4, squared_distances).min(axis=1)

    def generate_candidates(self) -> Iterator[tuple[Floats, bool]]:
        """Yield the (gains, keeps_residual) pairs to evaluate."""
        max_rank, variances = len(self.variances), self.variances
        for rank in sorted({min(size, max_rank, self.dim - 1) for size in (1, 16, 64, 128)} - {0}):
            tail_variance = (variances[rank:].sum() + self.residual_variance) / (self.dim - rank)
            yield _compute_gains(variances[:rank], tail_variance), True
        for rank in sorted({min(size, max_rank) for size in (4, 8, 16, 32, 64, 128)}):
            for knee in (rank // 2, 3 * rank // 4):
                yield _compute_gains(variances[:rank], variances[knee]), False

    def compute_effective_dim(self, gains: Floats, keeps_residual: bool) -> float:
        """Return the participation ratio, (Σλ)² / Σλ², of the whitened keys' variances λ."""
        variances = self._compute_axis_weights(gains, keeps_residual) * self.variances
        residual = keeps_residual * self.residual_variance
        residual_dim = max(self.dim - np.count_nonzero(self.variances > _EPSILON), 1)
        sum_of_squares = np.sum(variances**2) + residual * residual / residual_dim
        return float((variances.sum() + residual) ** 2 / sum_of_squares)

    def estimate_cost(self, gains: Floats, keeps_residual: bool) -> float:
        """Return the work, in postings, to separate a cue's entry from its nearest neighbour."""
        weights = self._compute_axis_weights(gains, keeps_residual)
        weighted = self.coordinates * weights
        energies = np.sum(weighted * self.coordinates, axis=1)
        energies = energies + keeps_residual * self.residual_energies
        norms = np.sqrt(energies) + _EPSILON
        products = compute_inner_products(weighted[:_PROBE_COUNT], self.coordinates)
        products = products + keeps_residual * self.residual_products
        cosines = np.where(self.is_duplicate, -1, products / norms[:_PROBE_COUNT, None] / norms)
        # The power gain for white noise, and for noise with the covariance of the keys.
        white_gain = float(weights.sum() + keeps_residual * (self.dim - len(weights))) / self.dim
        passed = np.sum(weights[1:] * self.variances[1:]) + keeps_residual * self.residual_variance
        coloured_gain = float(passed / (self.variances[1:].sum() + self.residual_variance))
        cost: float = len(gains) * self.dim * (1 + keeps_residual) / 60  # applying the transform
        # Model a cue as its key plus as much noise of each type as an exhaustive scan tolerates.
        for gain, tolerance in (white_gain, 8), (coloured_gain, 1):
            noise = gain * np.minimum(tolerance * self.min_squared_distances, 1)
            cue_norms = np.sqrt(energies[:_PROBE_COUNT] + noise) + _EPSILON
            key_cosines = norms[:_PROBE_COUNT] / cue_norms
            overlaps = _estimate_overlap(cosines * key_cosines[:, None])
            margins = np.sqrt(_estimate_overlap(key_cosines)) - np.sqrt(overlaps.max(axis=1))
            list_costs = _LIST_ACCESS_COST + self.entry_count * overlaps.mean(axis=1)
            cost += float(np.mean(np.sqrt(list_costs / (margins * margins + 1e-9)))) ** 2
        return cost if keeps_residual else _TRUNCATION_PENALTY * cost

    def _compute_axis_weights(self, gains: Floats, keeps_residual: bool) -> Floats:
        weights = np.full(len(self.variances), keeps_residual, np.float32)
        weights[: len(gains)] = gains**2
        return weights


def _compute_gains(variances: Doubles, max_variance: float) -> Floats:
    """Return gains that limit each axis to `max_variance`, and the mean axis to a quarter of it.

    The mean coordinate is almost constant. Its remainder distinguishes low-dimensional keys by
    their distance from the mean.
    """
    limits = np.full(len(variances), max_variance)
    limits[0] /= 4
    return np.asarray(np.sqrt(np.minimum(limits / variances, 1)), np.float32)


def _estimate_overlap(cosines: Floats) -> Floats:
    """Return the approximate fraction of units that two codes share: ((1 + cosine) / 2) ** 11."""
    base = (1 + np.maximum(cosines, -0.9)) / 2
    square = base * base
    fourth_power = square * square
    return np.asarray(fourth_power * fourth_power * square * base)
