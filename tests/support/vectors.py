"""Seeded random vectors and error measures."""

import numpy as np


def normalise_rows(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


def generate_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def generate_unit_rows(row_count, dim, seed=0):
    return normalise_rows(np.random.default_rng(seed).standard_normal((row_count, dim)))


def compute_relative_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def assert_results_close(actual, expected):
    """Assert that two recall results have the same entries, and equal numbers up to rounding."""
    for field in ("ids", "labels", "payloads"):
        assert getattr(actual, field) == getattr(expected, field)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    if actual.values is not None:
        np.testing.assert_allclose(actual.values, expected.values, atol=1e-4)
