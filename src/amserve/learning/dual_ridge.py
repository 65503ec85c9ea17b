"""Ridge regression in the dual form, with insertion and removal of rows in O(rows²).

The dual coefficients of targets T are PT, where P is the inverse of the regularised Gram matrix of
the rows (Saunders, Gammerman and Vovk, 1998, "Ridge regression learning algorithm in dual
variables"). P is stored as L⁻ᵀ(I − QᵀQ)L⁻¹. L is a Cholesky factor, to which an insertion appends a
row. The rows of Q are an orthonormal basis of L⁻¹e for the unit vectors e of the removed rows, so
the projection constrains their coefficients to 0. Neither change overwrites an element in use.
A caller that never rolls back can instead delete rows from L in place, which keeps Q empty.

When its buffers are full the caller factorises again, which also discards rounding error.
"""

from typing import NamedTuple, Self

import numpy as np

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels import linalg
from amserve.learning.cholesky import GramWriter, factorise_with_jitter

ROWS_PER_UPDATE = 4  # a factorisation of n rows allows n / 4 removals
_MAX_DELETED_ROWS = 8  # for more rows at once, a factorisation is cheaper


class DualRidgeSolver(NamedTuple):
    """The inverse of a regularised Gram matrix. The caller computes the inner products.

    A removed row keeps its index until the next factorisation. `append_rows` and `remove_rows`
    leave this solver valid, so a staged write can be discarded. Their results share its buffers,
    so of two results derived from one solver only the later may be used.

    Attributes:
        ridge: The ridge in the factor, including any jitter.
        row_count: The number of rows, including removed ones.
        removed_count: The number of removed rows.
        lower: (row capacity, row capacity) buffer of L.
        basis: (removal capacity, row capacity) buffer of Q.
    """

    ridge: float
    row_count: int
    removed_count: int
    lower: Doubles
    basis: Doubles

    @classmethod
    def factorise(
        cls, write_gram: GramWriter, row_count: int, ridge: float, row_capacity: int
    ) -> Self:
        """Return a solver for `row_count` rows that `append_rows` can extend to `row_capacity`.

        See `factorise_with_jitter` for `write_gram` and `ridge`.
        """
        lower = np.empty((row_capacity, row_capacity))
        ridge = factorise_with_jitter(write_gram, lower[:row_count, :row_count], ridge)
        basis = np.empty((row_count // ROWS_PER_UPDATE, row_capacity))
        return cls(ridge, row_count, 0, lower, basis)

    @property
    def nbytes(self) -> int:
        return self.lower.nbytes + self.basis.nbytes

    def solve(self, targets: Floats | Doubles, rows: Indices | slice) -> Doubles:
        """Return the dual coefficients `targets` · P.

        Args:
            targets: (outputs, selected rows). The targets of all other rows are 0.
            rows: The row index of each column of `targets`.

        Returns:
            (outputs, row capacity). Removed rows are 0 up to rounding, and unused rows exactly.
        """
        result = self._whiten_rows(targets, rows)
        linalg.solve_lower(self.lower, self.row_count, result, True)
        return result

    def append_rows(self, products: Floats | Doubles, rows: Indices, gram: Doubles) -> Self | None:
        """Return a solver with new rows at the end, or None if a factorisation is needed.

        Args:
            products: (new rows, active rows) inner products with the active rows.
            rows: The row index of each column of `products`.
            gram: (new rows, new rows) regularised Gram matrix of the new rows. Overwritten.
        """
        start, stop = self.row_count, self.row_count + len(gram)
        if stop > len(self.lower):
            return None
        # The products with removed rows are arbitrary. These new rows of L imply the ones that
        # leave Q unchanged.
        new_rows = self._whiten_rows(products, rows)
        linalg.add_product(gram, new_rows, new_rows.T, -1)
        if not linalg.factorise_cholesky(gram):
            return None
        self.lower[start:stop, :start] = new_rows[:, :start]
        self.lower[start:stop, start:stop] = gram
        return type(self)(self.ridge, stop, self.removed_count, self.lower, self.basis)

    def remove_rows(self, rows: Indices) -> Self | None:
        """Return a solver without the active `rows`, or None if a factorisation is needed."""
        start, stop = self.removed_count, self.removed_count + len(rows)
        if stop > len(self.basis):
            return None
        vectors = self._whiten_rows(np.eye(len(rows)), rows)
        gram = linalg.multiply_matrices(vectors, vectors.T)
        if not linalg.factorise_cholesky(gram):
            return None
        columns = vectors.T.copy()
        linalg.solve_lower(gram, len(rows), columns, False)
        self.basis[start:stop] = columns.T
        return type(self)(self.ridge, self.row_count, stop, self.lower, self.basis)

    def delete_rows(self, rows: Indices) -> Self | None:
        """Return a solver in which later rows replace `rows`, or None if a factorisation is needed.

        This overwrites the factor, so this solver becomes invalid. It must have no removed rows.
        """
        if len(rows) > _MAX_DELETED_ROWS:
            return None
        for count, row in enumerate(sorted(rows.tolist(), reverse=True)):
            linalg.delete_factor_row(self.lower, self.row_count - count, row)
        return type(self)(self.ridge, self.row_count - len(rows), 0, self.lower, self.basis)

    def compute_updates(self, ancestor: Self) -> tuple[Doubles, Doubles]:
        """Return the low-rank change of P since `ancestor`, from which this solver was derived.

        Returns:
            Vectors V, (changed rows, `row_count`), and signs s, (changed rows,), such that P has
            increased by Vᵀ·diag(s)·V.
        """
        removed = self.basis[ancestor.removed_count : self.removed_count, : self.row_count]
        appended = np.eye(self.row_count - ancestor.row_count, self.row_count, ancestor.row_count)
        vectors = np.concatenate([removed, appended])
        linalg.solve_lower(self.lower, self.row_count, vectors, True)
        return vectors, np.repeat([-1.0, 1.0], [len(removed), len(appended)])

    def _whiten_rows(self, values: Floats | Doubles, rows: Indices | slice) -> Doubles:
        """Return (I − QᵀQ)L⁻¹x for each vector x that has a row of `values` at indices `rows`."""
        result = np.zeros((len(values), len(self.lower)))
        result[:, rows] = values
        linalg.solve_lower(self.lower, self.row_count, result, False)
        if self.removed_count:
            basis = self.basis[: self.removed_count]
            linalg.add_product(result, linalg.multiply_matrices(result, basis.T), basis, -1)
        return result
