"""The shared ridge solvers and the jittered Cholesky factorisation, against NumPy."""

import subprocess
import sys

import numpy as np
import pytest

from amserve.learning.cholesky import factorise_with_jitter
from amserve.learning.dual_ridge import DualRidgeSolver
from amserve.learning.primal_ridge import SufficientStatistics
from amserve.learning.refit import get_last_refit, get_next_refit


def create_gram_writer(gram):
    return lambda out, ridge: np.copyto(out, gram + ridge * np.eye(len(gram)))


def test_jitter_grows_until_matrix_is_positive_definite():
    gram = np.array([[1.0, 1.05], [1.05, 1.0]])  # its smallest eigenvalue is -0.05
    lower = np.empty((2, 2))
    ridge = factorise_with_jitter(create_gram_writer(gram), lower, 2**-10)
    assert ridge == 100 * 2**-10
    np.testing.assert_allclose(np.tril(lower), np.linalg.cholesky(gram + ridge * np.eye(2)))


def test_jitter_stops_on_matrix_that_no_ridge_repairs():
    with pytest.raises(FloatingPointError, match="1 rows"):
        factorise_with_jitter(create_gram_writer(np.array([[-np.inf]])), np.empty((1, 1)), 1e-9)


def test_dual_solver_matches_direct_solve_and_refuses_unusable_updates():
    features, targets = np.split(np.random.default_rng(0).standard_normal((22, 12)), [10], axis=1)
    gram, rows = features @ features.T, np.delete(np.arange(22), [3, 7])
    regularised = gram + 0.5 * np.eye(22)
    solver = DualRidgeSolver.factorise(create_gram_writer(gram[:20, :20]), 20, 0.5, 25)
    solver, products = solver.remove_rows(np.array([3, 7])), gram[20:].take(rows[:-2], axis=1)
    assert solver.append_rows(products, rows[:-2], -np.eye(2)) is None  # indefinite
    solver = solver.append_rows(products, rows[:-2], regularised[20:, 20:].copy())
    expected = np.zeros((25, 2))
    expected[rows] = np.linalg.solve(regularised[np.ix_(rows, rows)], targets[rows])
    np.testing.assert_allclose(solver.solve(targets[rows].T, rows), expected.T, atol=1e-10)
    assert solver.remove_rows(rows[:4]) is None  # 2 of the 5 removals are used
    assert solver.append_rows(np.zeros((4, 20)), rows, np.eye(4)) is None  # 22 of 25 rows are used


def test_dual_solver_updates_match_direct_inverse_over_many_overwrites():
    rng = np.random.default_rng(1)
    features = rng.standard_normal((100, 30))
    gram = features @ features.T
    regularised = gram + 0.01 * np.eye(100)

    def invert_rows(rows):
        inverse = np.zeros((100, 100))
        inverse[np.ix_(rows, rows)] = np.linalg.inv(regularised[np.ix_(rows, rows)])
        return inverse

    solver = DualRidgeSolver.factorise(create_gram_writer(gram[:80, :80]), 80, 0.01, 100)
    rows = np.arange(80)
    for count in (1, 3, 1, 5, 2, 8):
        ancestor, old_inverse = solver, invert_rows(rows)
        removed = rng.choice(rows, count, replace=False)
        rows, new = np.setdiff1d(rows, removed), solver.row_count + np.arange(count)
        products, new_gram = gram[np.ix_(new, rows)], regularised[np.ix_(new, new)]
        solver = solver.remove_rows(removed).append_rows(products, rows, new_gram)
        rows, size = np.concatenate([rows, new]), solver.row_count
        vectors, signs = solver.compute_updates(ancestor)
        expected = (invert_rows(rows) - old_inverse)[:size, :size]
        np.testing.assert_allclose(vectors.T * signs @ vectors, expected, atol=1e-7)
        np.testing.assert_allclose(ancestor.solve(np.eye(1), [0])[0], old_inverse[0], atol=1e-7)


@pytest.mark.parametrize("max_interval", [None, 4])
def test_refit_schedule(max_interval):
    counts = [0, 1, 2, 3, 4, 6, 8, 12, 16, *([20, 24, 28, 32] if max_interval else [24, 32])]
    for row_count in range(32):
        assert get_last_refit(row_count, max_interval) == max(c for c in counts if c <= row_count)
        assert get_next_refit(row_count, max_interval) == min(c for c in counts if c > row_count)


def compute_gcv_score(features, targets, weights, ridges):
    """Return the GCV score from the explicit hat matrix."""
    rows, values = (array * np.sqrt(weights)[:, None] for array in (features, targets))
    hat = rows @ np.linalg.solve(rows.T @ rows + np.diag(ridges), rows.T)
    free_degrees = weights.sum() ** 2 / np.square(weights).sum() - hat.trace() - 1
    return np.square(values - hat @ values).sum() / free_degrees**2 if free_degrees > 0 else np.inf


@pytest.mark.parametrize(("row_count", "accumulated_count"), [(15, 0), (15, 5), (90, 0), (90, 90)])
@pytest.mark.parametrize("noise", [0.1, 3])
def test_selected_ridges_minimise_explicit_gcv_score(row_count, accumulated_count, noise):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((row_count, 20)).astype(np.float32)
    targets = features[:, 10:] @ rng.standard_normal((10, 3))
    targets += noise * rng.standard_normal(targets.shape)
    rows = features, targets, rng.uniform(1, 2, row_count)
    statistics = SufficientStatistics(20, 0).copy(3)
    if accumulated_count:
        statistics.add_rows(*(array[:accumulated_count] for array in rows))
    candidates = [np.ones(20), np.repeat([1, 1 / 64], 10)]
    extra_rows = tuple(array[accumulated_count:] for array in rows)
    selected = statistics.select_ridges(candidates, extra_rows, 3)
    best = min(
        compute_gcv_score(*rows, 2.0**i * each) for i in range(-9, 12) for each in candidates
    )
    assert compute_gcv_score(*rows, selected) == pytest.approx(best, rel=1e-3)


def test_blas_kernels_leave_scipy_linalg_unimported_and_importable():
    code = (
        "import sys, amserve.kernels.linalg, amserve.kernels.recursive;"
        "assert 'scipy.linalg' not in sys.modules;"
        "import scipy.linalg.cython_blas, scipy.linalg.cython_lapack;"
        "assert scipy.linalg.cython_blas and scipy.linalg.cython_lapack;"
        "assert scipy.linalg.det([[2.0]]) == 2"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
