import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from amserve.kernels.algebra import compute_gram_matrix, compute_inner_products
from tests.support.vectors import generate_unit_rows


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 200))
def test_inner_products_match_numpy(a_rows, b_rows, dim):
    a, b = generate_unit_rows(a_rows, dim), generate_unit_rows(b_rows, dim, 1)
    np.testing.assert_allclose(compute_inner_products(a, b), a.astype(float) @ b.T, atol=1e-6)


@given(st.lists(st.integers(-1, 9), min_size=1, max_size=12))
def test_gram_matrix_is_bit_identical_with_cached_rows(indices):
    cached_rows, indices = generate_unit_rows(10, 70), np.array(indices)
    new_rows = generate_unit_rows(len(indices), 70, 1)
    rows = np.where(indices[:, None] < 0, new_rows, cached_rows[indices])
    expected, cached = compute_inner_products(rows, rows), compute_gram_matrix(cached_rows)
    np.testing.assert_array_equal(compute_gram_matrix(rows, cached, indices), expected)
    np.testing.assert_array_equal(compute_gram_matrix(rows), expected)
