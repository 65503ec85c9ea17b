"""Row bookkeeping of the `sparse` entry table, where each NumPy call would cost a microsecond.

`entries` holds an `Entry` for each row, `row_by_slot` is int32 and `scope_sizes` is int64. The
caller guarantees that every row, slot and scope code is within these arrays.
"""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from amserve.kernels.arrays cimport get_index_pointer
from amserve.kernels.sparse_keys cimport TOMBSTONE, Entry

cnp.import_array()


def compute_bound(cnp.ndarray indices):
    """Return one more than the largest of the int64 `indices`, or 0 if there are none."""
    cdef int64_t index, bound = 0
    for index in get_index_pointer(indices)[:indices.shape[0]]:
        bound = max(bound, index + 1)
    return bound


def assign_rows(cnp.ndarray entries, Py_ssize_t first_row, cnp.ndarray slots, cnp.ndarray scopes):
    """Write the int64 slots[i] and scopes[i] to row first_row + i."""
    cdef Entry* records = <Entry*>entries.data + first_row
    cdef Py_ssize_t i
    for i in range(slots.shape[0]):
        records[i].slot = get_index_pointer(slots)[i]
        records[i].scope = get_index_pointer(scopes)[i]


def register_rows(
    cnp.ndarray entries, cnp.ndarray row_by_slot, cnp.ndarray scope_sizes, Py_ssize_t start,
    Py_ssize_t stop,
):
    """Add the rows in [start, stop) to `row_by_slot` and `scope_sizes`."""
    cdef const Entry* records = <Entry*>entries.data
    cdef int64_t* sizes = get_index_pointer(scope_sizes)
    cdef Py_ssize_t row
    for row in range(start, stop):
        (<int32_t*>row_by_slot.data)[records[row].slot] = row
        sizes[records[row].scope] += 1


def tombstone_rows(cnp.ndarray entries, cnp.ndarray scope_sizes, cnp.ndarray rows):
    """Make the distinct live int32 `rows` tombstones, and subtract them from `scope_sizes`."""
    cdef Entry* records = <Entry*>entries.data
    cdef int64_t* sizes = get_index_pointer(scope_sizes)
    cdef int32_t row
    for row in (<int32_t*>rows.data)[:rows.shape[0]]:
        sizes[records[row].scope] -= 1
        records[row].scope = TOMBSTONE
